"""The report on one screen: the verdict, what to do, what was covered and what was not."""

import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from pathlib import Path

from gpu_probe._formats.slurm import fold_hosts
from gpu_probe._records import Explanation, Finding, Gpu, Report, Verdict

_WIDTH = 100
_HEIGHT = 24
_LONGEST_NODE_LIST = 60
_MOST_GPUS_NAMED = 6
_LEAST_SECTION = 3


def printable(text: str) -> str:
    """Outside text must not move the cursor or start a line of its own."""
    return "".join(character if character.isprintable() else " " for character in text)


def render(report: Report, folder: Path) -> str:
    failed = {finding.node for finding in report.findings if finding.status == "fail" and finding.node}
    headline = _headline(report.verdict, f"do not train on {_hosts(failed)}" if failed else "do not train here")
    if report.rehearsal:
        headline = f"REHEARSAL, no NVIDIA GPU was tested. {headline}"
    if report.drill:
        headline = f"DRILL, with the fault {report.drill}. {headline}"
    return _page([headline, _scope(report)], report.findings, len(report.nodes), [f"Run folder: {folder}"])


def render_explanation(explanation: Explanation) -> str:
    head = [
        _headline(explanation.verdict, "the output shows a fault"),
        *_wrap(f"Read {', '.join(explanation.files)}", "", 1),
    ]
    return _page(head, explanation.findings, 0, [])


def _page(head: Sequence[str], findings: Sequence[Finding], nodes: int, foot: Sequence[str]) -> str:
    def having(*statuses: str) -> list[Finding]:
        return [finding for status in statuses for finding in findings if finding.status == status]

    problems = [list(_problem(group)) for group in _grouped(having("fail", "error", "warn"), _kind)]
    troubled = {finding.check for finding in having("fail", "error", "warn")}
    untimed = [finding for finding in having("pass", "skip") if not finding.speed]
    named = {(f.check, f.node, f.gpu) for f in having("fail", "error", "warn") if f.gpu}
    clean = (f for f in untimed if f.status == "pass" and (f.check, f.node, f.gpu) not in named)
    # What holds between GPUs is told apart from what each GPU showed.
    passes = _grouped(clean, lambda f: (f.check, f.node is None))
    passed = [
        (group[0].check + " (in part)" * (group[0].check in troubled), _passed(group, group[0].check in troubled))
        for group in passes
    ]
    skipped = list(
        _not_checked((f for f in untimed if f.status == "skip"), nodes, {group[0].check for group in passes})
    )
    timed = _grouped((f for f in having("pass", "skip") if f.speed), lambda f: (f.check, f.speed, f.status, f.source))
    speeds = [(group[0].check, _passed(group, False)) for group in timed]

    # Problems get the room first, but the rest is always named.
    room = _HEIGHT - len(head) - len(foot) - 1
    least = _LEAST_SECTION * (bool(passed) + bool(skipped) + bool(speeds))
    body = [*_fit(problems, room - least - 1), ""] if problems else []
    body += _section("Speeds", speeds, max(room - len(body) - least + _LEAST_SECTION, _LEAST_SECTION))
    room -= len(body)
    not_checked = _section("Not checked", skipped, max(room - len(passed) - 1, room // 3, _LEAST_SECTION))
    tail = [*_section("Passed", passed, max(room - len(not_checked), _LEAST_SECTION)), *not_checked]
    return "\n".join([*map(printable, head), "", *body, *tail, *map(printable, foot)]).rstrip() + "\n"


def _fit(entries: Sequence[list[str]], height: int) -> Iterator[str]:
    """The lines of as many entries as fit, and of the first in any case."""
    for shown, lines in enumerate(entries):
        if shown and len(lines) + (shown < len(entries) - 1) > height:
            yield f"  ... and {len(entries) - shown} more: `--format json` lists every finding."
            return
        yield from lines
        height -= len(lines)


def _headline(verdict: Verdict, on_fail: str) -> str:
    meaning = {
        "pass": "no fault found",
        "warn": "no fault found, but read the warnings",
        "fail": on_fail,
        "incomplete": "the probe could not tell, and blames no hardware",
    }[verdict]
    return f"{verdict.upper()}: {meaning}."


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
    yield from _wrap(f"{first.status.upper()} {first.check}{_where(group)}{_origin(group)}", "", 2)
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
        parts.append(_in_full(gpu))
    elif gpus and len(nodes) <= 1:
        parts.append("GPUs " + ",".join(gpu.label for _, gpu in gpus if gpu))
    elif 0 < len(gpus) <= _MOST_GPUS_NAMED:
        parts = [" on " + ", ".join(f"{node} GPU {gpu.label}" for node, gpu in gpus if gpu)]
    elif gpus:
        parts.append(_count(len(gpus), "GPU"))
    if ranks:
        parts.append(f"rank {ranks[0]}" if len(ranks) == 1 else _count(len(ranks), "rank"))
    return ", ".join(parts if nodes or not parts else [f" on {parts[0]}", *parts[1:]])


def _in_full(gpu: Gpu) -> str:
    others = ", ".join(name for name in (gpu.uuid, gpu.pci_address) if name and name != gpu.label)
    return f"GPU {gpu.label}" + (f" ({others})" if others else "")


def _origin(group: Sequence[Finding]) -> str:
    origins = list(dict.fromkeys(finding.origin for finding in group if finding.origin))
    return "" if not origins else f", at {origins[0]}" + (f" and {len(origins) - 1} more" if origins[1:] else "")


def _passed(group: Sequence[Finding], not_everywhere: bool) -> str:
    """Where results differ, the lowest speaks for all."""
    lowest = min(group, key=lambda finding: finding.value or 0)
    if not_everywhere:
        return f"{lowest.check} (only {_count(len(group), 'other')}): {lowest.message}"
    if len(group) == 1:
        return f"{lowest.check}: {lowest.message}"
    alike = all(finding.message == lowest.message for finding in group)
    which = "each" if alike else "lowest" if lowest.value else "first"
    return f"{lowest.check} ({which} of {len(group)}): {lowest.message}"


def _not_checked(skips: Iterable[Finding], all_nodes: int, passed: set[str]) -> Iterator[tuple[str, str]]:
    for group in _grouped(skips, lambda finding: finding.message):
        names = dict.fromkeys(finding.check for finding in group)
        checks = ", ".join(names)
        nodes = {finding.node for finding in group if finding.node}
        where = f" on {_hosts(nodes)}" if 0 < len(nodes) < all_nodes else ""
        in_short = ", ".join(name + " (in part)" * (name in passed) for name in names)
        yield in_short, f"{checks}{where}: {group[0].message} {group[0].action}"


def _section(title: str, entries: Sequence[tuple[str, str]], height: int) -> list[str]:
    """Each entry is its checks' names and its text. Those whose text does not fit are still named."""
    if not entries:
        return []
    for most_lines in (4, 3, 2, 1):
        lines = [line for _, text in entries[:height] for line in _wrap(text, "  ", most_lines, hanging="  ")]
        if len(lines) < height:
            return [f"{title}:", *lines]
    for shown in range(height - 2, -1, -1):
        names = ", ".join(dict.fromkeys(name for name, _ in entries[shown:]))
        rest = _wrap(f"Also {names}." if shown else f"{names}.", "  ", 2, hanging="  ")
        if shown + len(rest) < height:
            break
    return [f"{title}:", *lines[:shown], *rest]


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
