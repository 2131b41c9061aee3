"""Renders the report as text: the verdict, what to do, what was covered and what was not. It aims at one screen."""

import itertools
import shlex
import textwrap
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from operator import attrgetter

from gpu_probe._checks.health import site_limits
from gpu_probe._model.part_names import name_ranks
from gpu_probe._model.records import BASELINE, Finding
from gpu_probe._model.report import Diagnosis, Explanation, Report
from gpu_probe._report import words
from gpu_probe._report.problems import Problem, not_tested, problems, to_exclude, without_plain_passes
from gpu_probe._report.words import count, in_short, printable

_WIDTH = 100
_HEIGHT = 24
_MIN_SECTION = 3
_MAX_PROBLEMS, _HEIGHT_OF_PROBLEMS = 10, 40
_AFTER_THE_MESSAGE = ("  Do: ", "  Related: ")
_MAX_CLEARED = 8
_MAX_JOBS = 12
_MAX_ACTIONS = 3  # Further ones differ only in a name or a path.
_BLAME = {
    "machine": "the machine ({}).",
    "setup": "the set-up, not the hardware ({}).",
    "program": "the program ({}).",
    "scheduler": "the scheduler ({}).",
    "unknown": "the logs cannot tell whether it is the machine or the program.",
}


def render_in_full(report: Report) -> str:
    return render(report, in_full=True)


def render(report: Report, in_full: bool = False) -> str:
    brief = without_plain_passes(report)
    head = [words.headline(brief), words.scope(brief), f"Run folder: {report.run_folder}"]
    bad, suspects = to_exclude(brief)
    foot = [f"Not failed, but suspect or not fully tested: {words.folded(suspects)}"] if suspects else []
    if untested := not_tested(brief, bad + suspects):
        foot.append(f"Not tested to the end, through no fault of their own: {words.folded(untested)}")
    foot += [f"--exclude={words.for_a_shell(bad + suspects)}"] if bad or suspects else []
    sign_off, describe = list(_sign_off(brief, in_full)), _problem_in_full if in_full else _problem
    return _page(head, problems(brief.findings), report.findings, len(report.nodes), foot, sign_off, describe, in_full)


def render_explanation(explanation: Explanation, in_full: bool = False) -> str:
    from gpu_probe._explain.trouble import NOT_UNDERSTOOD  # Its parsers would slow the start of every other command.

    def is_quote(finding: Finding) -> bool:
        return finding.code == NOT_UNDERSTOOD.name

    def fold(f: Finding) -> Hashable:
        # Saved output may not show which GPUs share a node, so only equal findings are merged.
        return (f.origin or "").rpartition(":")[0] if is_quote(f) else (f.status, f.code, f.parts, f.value)

    def describe(problem: Problem) -> Iterable[str]:
        if not is_quote(problem.findings[0]):
            return _problem_in_full(problem) if in_full else _problem(problem)
        return _quotes(problem.findings, NOT_UNDERSTOOD.meaning, 2 if problem is all_problems[0] else 1)

    head = [
        "INCOMPLETE: the job did not end well, and no hardware is blamed."
        if explanation.jobs and explanation.verdict == "incomplete"
        else words.meaning(explanation.verdict, "the output shows a fault"),
        *_jobs(explanation.jobs),
        *_wrap(f"Read {', '.join(explanation.files[:_WIDTH])}", "", 1),
    ]
    # The diagnoses have a place of their own at the top.
    diagnosed = {(job.code, job.evidence[0].origin if job.evidence else None) for job in explanation.jobs}
    is_shown = [f.check == "job" and (f.code, f.origin) in diagnosed for f in explanation.findings]
    alarms = (f for f, shown in zip(explanation.findings, is_shown, strict=True) if f.is_alarm and not shown)
    ordered = sorted(alarms, key=lambda finding: (words.severity(finding), not is_quote(finding)))
    all_problems = [Problem(group, []) for group in _grouped(ordered, fold)]
    return _page(head, all_problems, explanation.findings, 0, [], [], describe, in_full)


def _jobs(jobs: Sequence[Diagnosis]) -> Iterator[str]:
    for job in jobs[:_MAX_JOBS]:
        yield from _diagnosis(job) if len(jobs) == 1 else _wrap(_in_one_line(job), "", 2, hanging="  ")
    if jobs[_MAX_JOBS:]:
        yield f"... and {len(jobs) - _MAX_JOBS:,} more jobs: `--format json` has them all."
    yield from [""] * bool(jobs)


def _diagnosis(job: Diagnosis) -> Iterator[str]:
    def row(label: str, text: str, max_lines: int) -> list[str]:
        return _wrap(text, f"{label:<8}", max_lines, later_indent=" " * 8)

    yield from row("Why:", f"{job.message} [{job.code}]", 4)
    yield from row("Cause:", _BLAME[job.blame].format(job.confidence), 1)
    if first := _first(job):
        waited = f" {count(job.waiting_ranks, 'other rank')} only waited." if job.waiting_ranks else ""
        yield from row("First:", f"{first}.{waited}", 2)
    for index, quote in enumerate(job.evidence):
        yield from row("" if index else "Lines:", f"{quote.origin}: {quote.text}", 3)
    yield from row("Do:", job.action, 5)
    if job.suspects:
        nodes = f"--nodes={len(job.suspects)} --nodelist={shlex.quote(words.folded(job.suspects))}"
        yield f"Test:   sbatch {nodes} --gpus-per-node=8 submit_gpu_probe.sbatch"  # It stays on one line, to be copied.


def _in_one_line(job: Diagnosis) -> str:
    first = f" First: {first}." if (first := _first(job)) else ""
    return f"Job {job.job}: {job.code} ({job.blame}, {job.confidence}).{first}"


def _first(job: Diagnosis) -> str:
    ranks, nodes = name_ranks(job.ranks) if job.ranks else "", in_short(job.nodes) if job.nodes else ""
    if not nodes and job.suspects and job.ranks:
        return f"{ranks}, probably on {in_short(job.suspects)}"
    return f"{ranks} on {nodes}" if ranks and nodes else nodes or (ranks and f"{ranks}, on an unknown node")


def _quotes(group: Sequence[Finding], meaning: str, max_lines: int) -> Iterator[str]:
    """Lists one file's quoted lines, each with its number."""
    yield from _wrap(f"{_title(group[:1])}: {meaning}", "", 2)
    for finding in group:
        number = (finding.origin or "").rpartition(":")[2]
        yield from _wrap(f"line {number}: {finding.message}", "  ", max_lines, hanging="  ")
    yield from _wrap(f"Do: {group[0].action}", "  ", 3)


def _sign_off(report: Report, in_full: bool) -> Iterator[str]:
    """Yields the waivers, retests and baseline results. They are printed even if the page then exceeds a screen."""
    for use in report.waivers:
        yield from _wrap(words.waiver(use), "", hanging="  ")
    for retest, summary in zip(report.retests, words.retests(report), strict=True):
        yield from _wrap(summary, "", hanging="  ")
        cleared = (
            f"{label}: {_title(problem.findings)}: {problem.findings[0].message}"
            for label, findings in words.retest_results(retest).items()
            for problem in problems(findings)
        )
        entries = [_wrap(line, "  ", None if in_full else 2, hanging="  ") for line in cleared]
        yield from itertools.chain(*entries) if in_full else _fit(entries, 2 * _MAX_CLEARED)
    for finding in report.findings:
        if finding.check == BASELINE and finding.status == "pass":
            yield from _wrap(f"BASELINE {finding.message}", "", hanging="  ")


def _page(
    head: Sequence[str],
    all_problems: Sequence[Problem],
    findings: Sequence[Finding],
    nodes: int,
    foot: Sequence[str],
    sign_off: Sequence[str],
    describe: Callable[[Problem], Iterable[str]],
    in_full: bool = False,
) -> str:
    alarms = [finding for problem in all_problems for finding in (*problem.findings, *problem.effects)]
    alarms += filter(attrgetter("waived"), findings)
    failed_nodes, named = {f.check for f in alarms}, {(f.check, f.node, f.gpu) for f in alarms if f.gpu}
    passes: dict[tuple[str, bool | str], list[Finding]] = defaultdict(list)
    timed, skips = defaultdict(list), []
    for f in findings:
        if f.speed and f.status in ("pass", "skip") and not f.waived:
            timed[f.check, f.speed, f.status, f.source].append(f)
        elif f.status == "skip" and not f.waived:
            skips.append(f)
        elif f.code == site_limits.MET.name:  # The check's own pass says more.
            continue
        elif f.status == "pass" and not (f.check in failed_nodes and (f.check, f.node, f.gpu) in named):
            # Comparisons between GPUs are listed apart from each GPU's own result, and a run's figures separately.
            passes[f.check, f.node is None and f.code].append(f)
    passes = {key: group for key, group in passes.items() if key[0] != BASELINE or key[1] is False}
    passed = [
        (check + " (in part)" * (check in failed_nodes), _passed(group, check in failed_nodes))
        for (check, _), group in passes.items()
    ]
    skipped = list(_not_checked(skips, nodes, {check for check, _ in passes}))
    speeds = [(group[0].check, _passed(group, False)) for group in timed.values()]
    entries = [list(describe(problem)) for problem in all_problems]
    if in_full:
        sections = {"Speeds": speeds, "Passed": passed, "Not checked": skipped}
        listed = (_section_in_full(title, own) for title, own in sections.items() if own)
        blocks = [list(map(printable, head)), *entries, sign_off, [*itertools.chain(*listed), *map(printable, foot)]]
        return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"

    # Problems get space first, even beyond one screen. The checks that passed or did not run are always named.
    room = _HEIGHT - len(head) - len(foot) - 1
    least = _MIN_SECTION * (bool(passed) + bool(skipped))
    body = [*_fit(entries, _HEIGHT_OF_PROBLEMS, f"gpu-probe {'report' if nodes else 'explain'}"), ""] if entries else []
    lead = len(body)
    if (spare := room - len(body) - least) >= _MIN_SECTION:
        body += _section("Speeds", speeds, spare)
    room -= len(body)
    not_checked = _section("Not checked", skipped, max(room - len(passed) - 1, room // 3, _MIN_SECTION))
    tail = [*_section("Passed", passed, max(room - len(not_checked), _MIN_SECTION)), *not_checked]
    body[lead:lead] = [*sign_off, ""] if sign_off else []
    return "\n".join([*map(printable, head), "", *body, *tail, *map(printable, foot)]).rstrip() + "\n"


def _fit(entries: Sequence[list[str]], height: int, rest: str = "gpu-probe report") -> Iterator[str]:
    """Yields the first entry in full, and as many more as fit. The next few keep their message, even beyond that."""
    if sum(map(len, entries)) <= height or len(entries) == 1:
        yield from itertools.chain(*entries)
        return
    shown = [entries[0], *map(_without_action, entries[1:_MAX_PROBLEMS])]
    for position, lines in enumerate(entries[: len(shown)]):
        if sum(map(len, shown)) + len(lines) - len(shown[position]) < height:
            shown[position] = lines
    yield from itertools.chain(*shown)
    more = len(entries) - len(shown)
    yield f"  ... {f'and {more:,} more: ' * bool(more)}`{rest} --full` prints the rest."


def _without_action(lines: Sequence[str]) -> list[str]:
    return list(itertools.takewhile(lambda line: not line.startswith(_AFTER_THE_MESSAGE), lines))


def _grouped(findings: Iterable[Finding], key: Callable[[Finding], Hashable]) -> list[list[Finding]]:
    groups = defaultdict(list)
    for finding in findings:
        groups[key(finding)].append(finding)
    return list(groups.values())


def _title(group: Sequence[Finding]) -> str:
    first, place = group[0], f"{words.where(group)}{words.parts(group)}{_origin(group)}"
    return f"{first.status.upper()} {first.check}{place}"


def _problem(problem: Problem) -> Iterator[str]:
    group, first = problem.findings, problem.findings[0]
    title = _title(group)
    is_list = len({node for finding in group for node in finding.named}) > 1
    yield from [printable(title)] if is_list else _wrap(title, "", 2)  # An unwrapped node list can be copied.
    message = words.message_and_limit(first)
    if any(finding.message != first.message for finding in group):
        message = (
            f"{'The slowest' if first.speed else 'For example'},{words.where([first]).removeprefix(',')}: {message}"
        )
    yield from _wrap(f"{first.code}: {message}" if first.code else message, "  ", 5)
    if problem.effects:
        checks = ", ".join(dict.fromkeys(finding.check for finding in problem.effects))
        yield from _wrap(f"Related: {count(len(problem.effects), 'more finding')} there, in {checks}.", "  ", 1)
    if first.action:
        yield from _wrap(f"Do: {first.action}", "  ", 3)


def _problem_in_full(problem: Problem) -> Iterator[str]:
    """Equal messages are printed once, with all their places."""
    yield printable(_title(problem.findings))
    same_findings = _grouped(problem.findings, words.message_and_limit)
    for same in same_findings:
        place = f"{words.where(same).lstrip(', ')}: ".removeprefix("on ") * (len(same_findings) > 1)
        text = f"{place}{same[0].code}: " if same[0].code else place
        yield from _wrap(text + words.message_and_limit(same[0]), "  ", hanging="  " * (len(same_findings) > 1))
    for same in _grouped(problem.effects, lambda f: (f.status, f.check, f.code, words.message_and_limit(f))):
        yield from _wrap(
            f"Related: {_title(same)}: {same[0].code}: {words.message_and_limit(same[0])}", "  ", hanging="  "
        )
    for action in list(dict.fromkeys(finding.action for finding in problem.findings if finding.action))[:_MAX_ACTIONS]:
        yield from _wrap(f"Do: {action}", "  ")


def _section_in_full(title: str, entries: Sequence[tuple[str, str]]) -> list[str]:
    return [f"{title}:", *(line for _, text in entries for line in _wrap(text, "  ", hanging="  "))]


def _origin(group: Sequence[Finding]) -> str:
    origins = list(dict.fromkeys(finding.origin for finding in group if finding.origin))
    return "" if not origins else f", at {origins[0]}" + (f" and {len(origins) - 1} more" if origins[1:] else "")


def _passed(group: Sequence[Finding], not_everywhere: bool) -> str:
    """Describes a group of passes in one line. If their results differ, it shows the lowest."""
    values = [finding.value or 0 for finding in group]
    lowest = group[values.index(min(values))]
    if not_everywhere:
        return f"{lowest.check} (only {count(len(group), 'other')}): {lowest.message}"
    if len(group) == 1:
        return f"{lowest.check}: {lowest.message}"
    all_equal = all(finding.message == lowest.message for finding in group)
    which = "each" if all_equal else "lowest" if lowest.value else "first"
    return f"{lowest.check} ({which} of {len(group)}): {lowest.message}"


def _not_checked(skips: Iterable[Finding], all_nodes: int, passed: set[str]) -> Iterator[tuple[str, str]]:
    for group in _grouped(skips, lambda finding: finding.message):
        names = dict.fromkeys(finding.check for finding in group)
        checks = ", ".join(names)
        nodes = {finding.node for finding in group if finding.node}
        where = f" on {in_short(nodes)}" if 0 < len(nodes) < all_nodes else ""
        briefly = ", ".join(name + " (in part)" * (name in passed) for name in names)
        yield briefly, f"{checks}{where}: {group[0].message} {group[0].action}"


def _section(title: str, entries: Sequence[tuple[str, str]], height: int) -> list[str]:
    """Formats entries of check names and text. If an entry's text does not fit, its checks are still named."""
    if not entries:
        return []
    for max_lines in (4, 3, 2, 1):
        lines = [line for _, text in entries[:height] for line in _wrap(text, "  ", max_lines, hanging="  ")]
        if len(lines) < height:
            return [f"{title}:", *lines]
    for shown in range(height - 2, -1, -1):
        listed = {name for name, _ in entries[:shown]}
        names = ", ".join(dict.fromkeys(name for name, _ in entries[shown:] if name not in listed))
        rest = _wrap(f"Also {names or 'more of these'}." if shown else f"{names}.", "  ", 2, hanging="  ")
        if shown + len(rest) < height:
            break
    return [f"{title}:", *lines[:shown], *rest]


def _wrap(text: str, indent: str, max_lines: int | None = None, hanging: str = "", later_indent: str = "") -> list[str]:
    return textwrap.wrap(
        printable(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=later_indent or indent + hanging,
        max_lines=max_lines,
        placeholder=" ...",
        break_long_words=False,
        break_on_hyphens=False,
    )
