"""The report on one screen: the verdict, what to do, what was covered and what was not."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from gpu_probe._formats.slurm import fold_hosts
from gpu_probe._records import Finding, Report

_WIDTH = 100
_HEIGHT = 24
_LONGEST_NODE_LIST = 60
_MOST_GPUS_NAMED = 6


def printable(text: str) -> str:
    """Outside text must not move the cursor or start a line of its own."""
    return "".join(character if character.isprintable() else " " for character in text)


def render(report: Report, folder: Path) -> str:
    def having(*statuses: str) -> list[Finding]:
        return [finding for status in statuses for finding in report.findings if finding.status == status]

    problems = [list(_problem(group)) for group in _grouped(having("fail", "error", "warn"), _kind)]
    head = [printable(_headline(report)), printable(_scope(report)), ""]
    troubled = {finding.check for finding in having("fail", "error", "warn")}
    passed = (_passed(group, group[0].check in troubled) for group in _grouped(having("pass"), lambda f: f.check))
    # Problems get the room first.
    most_lines, height = (1, 4) if problems else (4, 9)
    tail = [
        *_section("Passed", passed, most_lines, height),
        *_section("Not checked", _not_checked(having("skip"), report), most_lines, height),
        f"Run folder: {printable(str(folder))}",
    ]
    body = [*_fit(problems, _HEIGHT - len(head) - len(tail) - 1), ""] if problems else []
    return "\n".join([*head, *body, *tail]) + "\n"


def _fit(entries: Sequence[list[str]], height: int) -> Iterator[str]:
    """The lines of as many entries as fit, and of the first in any case."""
    for shown, lines in enumerate(entries):
        if shown and len(lines) + (shown < len(entries) - 1) > height:
            yield f"  ... and {len(entries) - shown} more: `gpu-probe report --format json` lists every finding."
            return
        yield from lines
        height -= len(lines)


def _headline(report: Report) -> str:
    failed = {finding.node for finding in report.findings if finding.status == "fail" and finding.node}
    meaning = {
        "pass": "no fault found",
        "warn": "no fault found, but read the warnings",
        "fail": f"do not train on {_hosts(failed)}" if failed else "do not train here",
        "incomplete": "the probe could not tell, and blames no hardware",
    }[report.verdict]
    verdict = f"{report.verdict.upper()}: {meaning}."
    return f"REHEARSAL, no NVIDIA GPU was tested. {verdict}" if report.rehearsal else verdict


def _scope(report: Report) -> str:
    gpus = f", {_count(report.gpus, 'GPU')}" if report.gpus else ""
    return f"{_count(len(report.nodes), 'node')}{gpus}, level {report.level}, started {report.created}"


def _kind(finding: Finding) -> Hashable:
    return finding.status, finding.check, finding.action, finding.message


def _grouped(findings: Iterable[Finding], key: Callable[[Finding], Hashable]) -> list[list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[key(finding)].append(finding)
    return list(groups.values())


def _problem(group: Sequence[Finding]) -> Iterator[str]:
    first = group[0]
    yield from _wrap(f"{first.status.upper()} {first.check}{_where(group)}", "", 2)
    message = first.message
    if first.value is not None and first.limit is not None:
        message += f" [{first.value:,.10g} {first.unit}; limit {first.limit:,.10g}, from {first.source}]"
    yield from _wrap(message, "  ", 5)
    if first.action:
        yield from _wrap(f"Do: {first.action}", "  ", 3)


def _where(group: Sequence[Finding]) -> str:
    if group[0].suspects:
        return f", suspects {_hosts(node for finding in group for node in finding.suspects)}"
    nodes = {finding.node for finding in group if finding.node}
    gpus = list(dict.fromkeys((finding.node, finding.gpu) for finding in group if finding.gpu))
    ranks = sorted({finding.rank for finding in group if finding.rank is not None})
    parts = [f" on {_hosts(nodes)}"] if nodes else []
    if len(gpus) == 1 and (gpu := gpus[0][1]):
        names = ", ".join(filter(None, (gpu.uuid, gpu.pci_address)))
        parts.append(f"GPU {gpu.index}" + (f" ({names})" if names else ""))
    elif gpus and len(nodes) == 1:
        parts.append("GPUs " + ",".join(str(gpu.index) for _, gpu in gpus if gpu))
    elif 0 < len(gpus) <= _MOST_GPUS_NAMED:
        parts = [" on " + ", ".join(f"{node} GPU {gpu.index}" for node, gpu in gpus if gpu)]
    elif gpus:
        parts.append(_count(len(gpus), "GPU"))
    if ranks:
        parts.append(f"rank {ranks[0]}" if len(ranks) == 1 else _count(len(ranks), "rank"))
    return ", ".join(parts)


def _passed(group: Sequence[Finding], not_everywhere: bool) -> str:
    """Where results differ, the lowest speaks for all."""
    lowest = min(group, key=lambda finding: finding.value or 0)
    if not_everywhere:
        return f"{lowest.check} (only {_count(len(group), 'other')}): {lowest.message}"
    if len(group) == 1:
        return f"{lowest.check}: {lowest.message}"
    alike = all(finding.message == lowest.message for finding in group)
    return f"{lowest.check} ({'each' if alike else 'lowest'} of {len(group)}): {lowest.message}"


def _not_checked(skips: Iterable[Finding], report: Report) -> Iterator[str]:
    for group in _grouped(skips, lambda finding: finding.message):
        checks = ", ".join(dict.fromkeys(finding.check for finding in group))
        nodes = {finding.node for finding in group if finding.node}
        where = f" on {_hosts(nodes)}" if 0 < len(nodes) < len(report.nodes) else ""
        yield f"{checks}{where}: {group[0].message} {group[0].action}"


def _section(title: str, entries: Iterable[str], most_lines: int, height: int) -> list[str]:
    wrapped = [_wrap(entry, "  ", most_lines, hanging="  ") for entry in entries]
    return [f"{title}:", *_fit(wrapped, height)] if wrapped else []


def _wrap(text: str, indent: str, most_lines: int | None = None, hanging: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + hanging,
        max_lines=most_lines,
        placeholder=" ...",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _hosts(nodes: Iterable[str]) -> str:
    names = sorted(set(nodes))
    folded = fold_hosts(names)
    return folded if len(folded) <= _LONGEST_NODE_LIST or len(names) == 1 else f"{names[0]} and {len(names) - 1} more"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
