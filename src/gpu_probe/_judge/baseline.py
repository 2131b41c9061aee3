"""Compares a run's speeds with an accepted run. Unlike peers, this shows when all nodes have become slower."""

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
from gpu_probe._rules.votes import MIN_PEERS
from gpu_probe._slurm.hostlists import fold_hosts

_WARN, _FAIL = 0.95, 0.9

_NODES_ABSENT = Code("baseline.nodes-absent", "Nodes of the baseline are not in this run.")
_NOTHING_IN_COMMON = Code(
    "baseline.nothing-in-common",
    "The run and the baseline have no judged speed in common.",
    "Choose a baseline of the same hardware and checks. A rehearsal has no speeds to compare.",
)
_SPEEDS_NOT_COMPARED = Code("baseline.speeds-not-compared", "Some speeds were measured in only one of the two runs.")
_ALL_SLOWER = Code(
    "baseline.all-slower",
    "Most GPUs or nodes are slower than in the baseline.",
    "Check what has changed since the baseline: driver, firmware, image, power or cooling.",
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
    new_findings = [*_changes(report, baseline), *_speeds(report, baseline)]
    if absent := set(baseline.nodes) - set(report.nodes):
        new_findings.append(_NODES_ABSENT("skip", f"In the baseline, but not in this run: {fold_hosts(absent)}."))
    stage = next(iter(report.stages))
    findings = [
        *report.findings,
        *waivers.applied(config, [replace(f, check=BASELINE, stage=stage) for f in new_findings], today, report.nodes),
    ]
    return verdicts.concluded(report, findings)


def is_steady(name: str) -> bool:
    """Returns whether the check's speeds depend only on the GPU, and not on the host or the network."""
    rule = check.rule(Speeds) if (check := _checks.find(name)) else None
    return rule is not None and rule.is_steady


def _judged_speeds(report: Report) -> dict[SpeedKind, list[Finding]]:
    def is_judged(finding: Finding) -> bool:
        return (finding.status in ("pass", "warn", "fail") or bool(finding.waived)) and not finding.suspects

    return {
        kind: judged for kind, findings in speeds_by_kind(report).items() if (judged := [*filter(is_judged, findings)])
    }


def _speeds(report: Report, baseline: Report) -> Iterator[Finding]:
    before, now = _judged_speeds(baseline), _judged_speeds(report)
    accepted = {
        kind: not_failed
        for kind, findings in before.items()
        if (not_failed := [f for f in findings if (f.waived or f.status) != "fail"])
    }
    if not accepted.keys() & now.keys():
        yield _NOTHING_IN_COMMON("error")
        return
    for kind, findings in now.items():
        yield from _compare_speed(findings, accepted[kind], baseline.created[:10]) if kind in accepted else ()
    if lacking := sorted({check for check, _, _ in accepted.keys() ^ now.keys()}):
        yield _SPEEDS_NOT_COMPARED("skip", f"Some speeds of {', '.join(lacking)} are in only one of the two runs.")


def _compare_speed(findings: Sequence[Finding], accepted: Sequence[Finding], day: str) -> Iterator[Finding]:
    """Compares each GPU or node with its own baseline value, or with the baseline's median if it is new."""

    def owner(finding: Finding) -> str | None:
        return finding.gpu.uuid if finding.gpu else finding.node

    before, first = {owner(f): f.value or 0 for f in accepted}, findings[0]
    baseline_median = statistics.median(before.values())
    shares = [(finding.value or 0) / before.get(owner(finding), baseline_median) for finding in findings]
    median_share, name = statistics.median(shares), f"{first.check}: {first.speed}"
    warn = _WARN if is_steady(first.check) else _FAIL
    if median_share < warn:  # A general slowdown is not the fault of one GPU.
        status: Status = "error" if median_share < warn - (_WARN - _FAIL) else "warn"
        message = f"{name} is {1 - median_share:.0%} under the baseline of {day} (median of {len(findings):,})."
        yield _ALL_SLOWER(status, message)
    else:
        yield _OK("pass", f"{name} is at {median_share:.1%} of the baseline of {day} (median of {len(findings):,}).")
    for finding, share in zip(findings, shares, strict=True):
        expected, has_baseline = (finding.value or 0) / share, owner(finding) in before
        fails = (
            share < _FAIL * min(1, median_share)
            and is_steady(first.check)
            and has_baseline
            and len(findings) >= MIN_PEERS
        )
        if share < warn * min(1, median_share) and (finding.status == "pass" or (finding.status == "warn" and fails)):
            yield replace(
                finding,
                status="fail" if fails else "warn",
                message=f"{name} at {rounded(finding.value or 0)} {finding.unit} is down by {1 - share:.0%}.",
                code=_SLOWER.name,
                action=RETEST if fails else _SLOWER.action,
                limit=round((_FAIL if fails else warn) * expected, 2),
                expected=round(expected, 2),
                source=f"{'its own figure' if has_baseline else 'the median'} on {day}",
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
    if changes := [
        f"{change} on {nodes:,} of {len(report.machines):,} nodes" for change, nodes in (+changed).most_common(8)
    ]:
        yield _CHANGES("pass", f"Changed since: {'; '.join(changes)}.")
