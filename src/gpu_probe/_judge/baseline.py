"""Holds a run's speeds against those of an accepted run. That shows what peers cannot: that all have slowed alike."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import date

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._judge import verdicts, waivers
from gpu_probe._judge.renaming import renamed
from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.comparisons import Speeds
from gpu_probe._model.config import Config
from gpu_probe._model.records import BASELINE, Finding, Status
from gpu_probe._model.report import Report, SpeedKind, speeds_by_kind
from gpu_probe._rules.speeds import rounded
from gpu_probe._rules.votes import FEWEST_PEERS
from gpu_probe._slurm.hostlists import fold_hosts

_WARN, _FAIL = 0.95, 0.9

_NODES_ABSENT = Code("baseline.nodes-absent", "Nodes of the baseline are not in this run.")
_NOTHING_IN_COMMON = Code(
    "baseline.nothing-in-common",
    "The two runs have no judged speed in common.",
    "Choose a baseline of the same hardware and checks. A rehearsal has no speeds to compare.",
)
_SPEEDS_NOT_COMPARED = Code("baseline.speeds-not-compared", "Only one of the two runs has some speeds.")
_ALL_SLOWER = Code(
    "baseline.all-slower",
    "Most GPUs or nodes are slower than in the baseline.",
    "Look at what has changed since: driver, firmware, image, power or cooling.",
)
_OK = Code("baseline.ok", "A speed is in line with the baseline.")
_CHANGES = Code("baseline.changes", "Versions or GPUs have changed since the baseline.")
_SLOWER = Code(
    "baseline.slower",
    "A GPU or a node is slower than it was in the baseline.",
    "Test it again, and compare with `gpu-probe history`.",
)


def compared(report: Report, baseline: Report, config: Config, today: date) -> Report:
    baseline = renamed(baseline, report.nodes)
    found = [*_changes(report, baseline), *_speeds(report, baseline)]
    if absent := set(baseline.nodes) - set(report.nodes):
        found.append(_NODES_ABSENT("skip", f"In the baseline, but not in this run: {fold_hosts(absent)}."))
    stage = next(iter(report.stages))
    findings = [
        *report.findings,
        *waivers.applied(config, [replace(f, check=BASELINE, stage=stage) for f in found], today, report.nodes),
    ]
    return verdicts.concluded(report, findings)


def is_steady(name: str) -> bool:
    """Whether the check's speeds are of the GPU alone. Others depend on the host or the network too."""
    rule = check.rule(Speeds) if (check := _checks.find(name)) else None
    return rule is not None and rule.is_steady


def _judged_speeds(report: Report) -> dict[SpeedKind, list[Finding]]:
    def is_judged(finding: Finding) -> bool:
        return (finding.status in ("pass", "warn", "fail") or bool(finding.waived)) and not finding.suspects

    return {kind: judged for kind, found in speeds_by_kind(report).items() if (judged := [*filter(is_judged, found)])}


def _speeds(report: Report, baseline: Report) -> Iterator[Finding]:
    before, now = _judged_speeds(baseline), _judged_speeds(report)
    accepted = {
        kind: sound
        for kind, found in before.items()
        if (sound := [f for f in found if (f.waived or f.status) != "fail"])
    }
    if not accepted.keys() & now.keys():
        yield _NOTHING_IN_COMMON("error")
        return
    for kind, found in now.items():
        yield from _one_speed(found, accepted[kind], baseline.created[:10]) if kind in accepted else ()
    if lacking := sorted({check for check, _, _ in accepted.keys() ^ now.keys()}):
        yield _SPEEDS_NOT_COMPARED("skip", f"Only one of the two runs has some speeds of {', '.join(lacking)}.")


def _one_speed(found: Sequence[Finding], accepted: Sequence[Finding], day: str) -> Iterator[Finding]:
    """Each against its own figure, or a newcomer against the baseline's median."""

    def whose(finding: Finding) -> str | None:
        return finding.gpu.uuid if finding.gpu else finding.node

    own, first = {whose(f): f.value or 0 for f in accepted}, found[0]
    usual = statistics.median(own.values())
    shares = [(finding.value or 0) / own.get(whose(finding), usual) for finding in found]
    typical, name = statistics.median(shares), f"{first.check}: {first.speed}"
    warn = _WARN if is_steady(first.check) else _FAIL
    if typical < warn:  # No GPU is to blame for that.
        status: Status = "error" if typical < warn - (_WARN - _FAIL) else "warn"
        message = f"{name} is {1 - typical:.0%} under the baseline of {day}, by the median of {len(found):,}."
        yield _ALL_SLOWER(status, message)
    else:
        yield _OK("pass", f"{name} is at {typical:.1%} of the baseline of {day}, by the median of {len(found):,}.")
    for finding, share in zip(found, shares, strict=True):
        then, is_own = (finding.value or 0) / share, whose(finding) in own
        blames = share < _FAIL * min(1, typical) and is_steady(first.check) and is_own and len(found) >= FEWEST_PEERS
        if share < warn * min(1, typical) and (finding.status == "pass" or (finding.status == "warn" and blames)):
            yield replace(
                finding,
                status="fail" if blames else "warn",
                message=f"{name} at {rounded(finding.value or 0)} {finding.unit} has lost {1 - share:.0%}.",
                code=_SLOWER.name,
                action=RETEST if blames else _SLOWER.action,
                limit=round((_FAIL if blames else warn) * then, 2),
                expected=round(then, 2),
                source=f"{'its own figure' if is_own else 'the median'} on {day}",
                speed=None,
            )


def _changes(report: Report, baseline: Report) -> Iterator[Finding]:
    before, changed = {machine.node: machine for machine in baseline.machines}, Counter[str]()
    for machine in (machine for machine in report.machines if machine.node in before):
        old = before[machine.node]
        for name in sorted(machine.versions.keys() & old.versions.keys()):
            changed[f"{name} {old.versions[name]} to {machine.versions[name]}"] += (
                old.versions[name] != machine.versions[name]
            )
        changed["other GPUs"] += {gpu.uuid for gpu in machine.gpus} != {gpu.uuid for gpu in old.gpus}
    if told := [
        f"{change} on {nodes:,} of {len(report.machines):,} nodes" for change, nodes in (+changed).most_common(8)
    ]:
        yield _CHANGES("pass", f"Changed since: {'; '.join(told)}.")
