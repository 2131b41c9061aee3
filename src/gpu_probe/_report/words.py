"""The phrases that all formats share."""

import re
import shlex
from collections.abc import Iterable, Iterator, Sequence

from gpu_probe._judge.verdicts import AWAITING_REPAIR
from gpu_probe._model.records import CONTROL, Finding, Gpu
from gpu_probe._model.report import Report, Retest, Verdict, WaiverUse
from gpu_probe._slurm.hostlists import fold_hosts

_LONGEST_NODE_LIST = 60
_MAX_GPUS_NAMED = 6
_WORST_FIRST = ("fail", "error", "warn", "pass", "skip")


def printable(text: str) -> str:
    """Replaces control characters, so that text from outside cannot move the cursor or start a new line."""
    return text if text.isprintable() else "".join(character if character.isprintable() else " " for character in text)


def severity(finding: Finding) -> int:
    return _WORST_FIRST.index(finding.status)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def folded(nodes: Iterable[str]) -> str:
    return printable(fold_hosts(sorted(set(nodes))))


def in_short(nodes: Iterable[str]) -> str:
    names = sorted(set(nodes))
    whole = folded(names)
    return whole if len(whole) <= _LONGEST_NODE_LIST or len(names) == 1 else f"{names[0]} and {len(names) - 1:,} more"


def for_a_shell(nodes: Iterable[str]) -> str:
    whole = folded(nodes)
    return whole if re.fullmatch(r"[\w.,\[\]-]+", whole, re.ASCII) else shlex.quote(whole)


def meaning(verdict: Verdict, on_fail: str) -> str:
    text = {
        "pass": "no fault found",
        "warn": "no fault found, but read the warnings",
        "fail": on_fail,
        "incomplete": "the probe could not decide, and blames no hardware",
    }[verdict]
    return f"{verdict.upper()}: {text}."


def headline(report: Report) -> str:
    failed = {finding.node for finding in report.findings if finding.status == "fail" and finding.node}
    line = meaning(report.verdict, f"do not train on {in_short(failed)}" if failed else "do not train here")
    if any(use.findings for use in report.waivers):
        line = line.replace("no fault found", "no fault found beyond what is waived")
    if waiting := [f.node for f in report.findings if f.code == AWAITING_REPAIR.name and f.node and f.is_alarm]:
        line += f" Awaiting repair: {in_short(waiting)}."
    if report.rehearsal:
        line = f"REHEARSAL, no NVIDIA GPU was tested. {line}"
    injected = "no fault" if report.drill == CONTROL else f"the fault {report.drill}"
    return f"DRILL, with {injected}. {line}" if report.drill else line


def scope(report: Report) -> str:
    gpus = f", {count(report.gpus, 'GPU')}" if report.gpus else ""
    return f"{count(len(report.nodes), 'node')}{gpus}, level {report.level}, started {report.created}"


def where(group: Sequence[Finding]) -> str:
    """Returns the nodes, GPUs and ranks of the findings, as text to follow a check's name."""
    if group[0].suspects:
        return f", suspects {folded(node for finding in group for node in finding.suspects)}"
    nodes = {finding.node for finding in group if finding.node}
    gpus = list(dict.fromkeys((finding.node, finding.gpu) for finding in group if finding.gpu))
    ranks = sorted({finding.rank for finding in group if finding.rank is not None})
    parts = [f" on {folded(nodes)}"] if nodes else []
    if len(gpus) == 1 and len(nodes) <= 1 and (gpu := gpus[0][1]):
        parts.append(in_full(gpu))
    elif gpus and len(nodes) <= 1:
        parts.append("GPUs " + ",".join(sorted((gpu.label for _, gpu in gpus if gpu), key=lambda n: (len(n), n))))
    elif 0 < len(gpus) <= _MAX_GPUS_NAMED and all(finding.gpu for finding in group):
        parts = [" on " + ", ".join(sorted(f"{node} GPU {gpu.label}" for node, gpu in gpus if gpu))]
    elif gpus:
        parts.append(count(len(gpus), "GPU"))
    if ranks:
        parts.append(f"rank {ranks[0]}" if len(ranks) == 1 else count(len(ranks), "rank"))
    return ", ".join(parts if nodes or not parts else [f" on {parts[0]}", *parts[1:]])


def parts(group: Sequence[Finding]) -> str:
    """Names the ports, rails or devices of several findings, since the message of only one is shown."""
    names = list(dict.fromkeys(part for finding in group for part in finding.parts)) if len(group) > 1 else []
    return f", {' '.join(names)}" if 1 < len(names) <= _MAX_GPUS_NAMED else ""


def in_full(gpu: Gpu) -> str:
    others = ", ".join(name for name in (gpu.uuid, gpu.pci_address) if name and name != gpu.label)
    return f"GPU {gpu.label}" + (f" ({others})" if others else "")


def message_and_limit(finding: Finding) -> str:
    if finding.value is None or finding.limit is None:
        return finding.message
    limit = f"limit {finding.limit:,.10g}, from {finding.source}".replace("from derived from", "derived from")
    return f"{finding.message} [{finding.value:,.10g} {finding.unit}; {limit}]"


def in_a_line(finding: Finding) -> str:
    status = f"WAIVED {finding.waived}" if finding.waived else finding.status.upper()
    return f"{status} {finding.check}{where([finding])}: {message_and_limit(finding)} {finding.action}".rstrip()


def waiver(use: WaiverUse) -> str:
    what = (
        " ".join(filter(None, (use.check, use.code)))
        + (f" on {use.nodes}" if use.nodes else "")
        + (f", GPU {use.gpu}" if use.gpu else "")
    )
    if use.expired:
        return f"EXPIRED waiver of {what}, which ended on {use.expires}: {use.reason}"
    return f"WAIVED {what}, until {use.expires} ({count(use.findings, 'finding')}): {use.reason}"


def retests(report: Report) -> Iterator[str]:
    for retest in report.retests:
        again = len(retest.found_again)
        result = f"It cleared {count(len(retest.cleared) - again, 'earlier problem')}"
        result += f", and found {again:,} again." if again else "."
        place = f"{in_short(retest.nodes)}, {retest.created}, in {retest.run_folder}"
        yield f"RETEST of {place}. {result} {retest.note}".strip()


def retest_results(retest: Retest) -> dict[str, list[Finding]]:
    """Returns the earlier problems that the retest replaced, under a label that says what became of them."""
    again = set(retest.found_again)
    results = {"Found again": list(retest.found_again), "Cleared": [f for f in retest.cleared if f not in again]}
    return {label: findings for label, findings in results.items() if findings}
