"""Gives findings their true cause if the job was stopped or suspended, or is still running."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._judge import catalogue
from gpu_probe._judge.verdicts import STILL_RUNNING
from gpu_probe._model.check import Check
from gpu_probe._model.codes import Code
from gpu_probe._model.config import Config
from gpu_probe._model.records import STAGES, Alive, Finding, Outcome, Stage
from gpu_probe._model.stops import Stop
from gpu_probe._rules.node_records import NodeRecords

_SUSPENDED = Code(
    "run.suspended",
    "The job was suspended during the test, so times and timeouts say nothing about the node.",
    "Run again, in a partition or QOS whose jobs are not suspended.",
    is_of_the_job=True,
)
_BY_CAUSE = {
    "time-limit": Code(
        "run.time-limit",
        "The job reached its time limit before the test had ended.",
        "Run again with a longer --time, or with a lower level or a shorter duration.",
        is_of_the_job=True,
    ),
    "cancelled": Code(
        "run.cancelled", "The job was cancelled before the test had ended.", "Run again.", is_of_the_job=True
    ),
    "preempted": Code(
        "run.preempted",
        "Slurm preempted the job before the test had ended.",
        "Run again, in a partition or QOS whose jobs are not preempted.",
        is_of_the_job=True,
    ),
    "batch-host-lost": Code(
        "run.batch-host-lost",
        "The node that ran the batch file stopped responding, so the job was cancelled to free the other nodes.",
        "Check the job's first node, and run again without it.",
        is_of_the_job=True,
    ),
    "disk-full": Code(
        "run.disk-full",
        "The results storage or its quota was full, so the test could not go on.",
        "Free some space or raise the quota, and run again.",
        is_of_the_job=True,
    ),
    "storage-failed": Code(
        "run.storage-failed",
        "The results storage could not be written, so the test could not go on.",
        "Read the error in the job's log, check the node's mount of that storage, and run again.",
    ),
    "storage-stalled": Code(
        "run.storage-stalled",
        "The results storage stopped answering, so the test could not go on.",
        "Check the node's mount of that storage and its servers, and run again.",
    ),
    "suspended": _SUSPENDED,
    "still-running": STILL_RUNNING,
}
_LEAST_LOAD = 0.9
_WHILE_SUSPENDED = "Slurm suspended the job, and the test has not gone on since."


def explained(findings: Sequence[Finding], stops: Sequence[Stop]) -> list[Finding]:
    """Replaces each error that only says that a test did not end, if one of the stops accounts for it."""
    known = [stop for stop in stops if stop.cause in _BY_CAUSE and stop.stage in STAGES]
    if not known:
        return list(findings)
    of_nodes = {(stop.stage, stop.node): stop for stop in known if stop.node}
    of_the_job = [stop for stop in known if not stop.node]

    def stop_of(stage: Stage, node: str) -> Stop | None:
        later = (stop for stop in of_the_job if stop.stage in STAGES[: STAGES.index(stage) + 1])
        return of_nodes.get((stage, node)) or next((stop for stop in later if node not in stop.spared), None)

    def explain(finding: Finding) -> Iterator[Finding]:
        is_gap = finding.status == "error" and catalogue.code_of(finding).is_cut_short and finding.stage
        found = [stop_of(finding.stage, node) for node in finding.named] if is_gap and finding.stage else []
        if stop := next(filter(None, found), None):
            yield from _caused_by(finding, _BY_CAUSE[stop.cause], _WHILE_SUSPENDED * (stop.cause == "suspended"))
        else:
            yield finding

    return _once(new for finding in findings for new in explain(finding))


def after_suspension(
    findings: Sequence[Finding], stage: Stage, paused_checks: Mapping[str, frozenset[str]]
) -> list[Finding]:
    """Withdraws the problems that a pause can have caused. `paused_checks` has an entry for every node."""
    paused = {node for node, checks in paused_checks.items() if checks}
    if not paused:
        return list(findings)

    def was_paused(finding: Finding) -> bool:
        if stage != "node":  # Slurm suspends all nodes. One that freezes alone is a problem of its own.
            return 2 * len(paused) > len(paused_checks)
        checks = paused_checks.get(finding.node or "", ())
        return finding.check in checks or (bool(checks) and catalogue.code_of(finding).is_cut_short)

    def withdraw(finding: Finding) -> Iterator[Finding]:
        is_timed = finding.is_alarm and (finding.speed or catalogue.code_of(finding).is_timed)
        yield from _caused_by(finding, _SUSPENDED) if is_timed and was_paused(finding) else [finding]

    return _once(new for finding in findings for new in withdraw(finding))


def shortened_load(check: Check[Any], config: Config, records: NodeRecords) -> Iterator[Finding]:
    """Yields an error if a pause has used up a part of the time for which the check was to load the node."""
    paused = sum(beat.paused for beat in records.all(Alive) if beat.during == check.name)
    if paused and paused > (1 - _LEAST_LOAD) * (planned := check.load_seconds(config)):
        took = [o.seconds for o in records.all(Outcome) if o.check == check.name and o.state == "done" and o.seconds]
        if took and (awake := max(0, max(took) - paused)) < _LEAST_LOAD * planned:
            message = f"The job was suspended, so the load ran for only {awake:.0f} of its {planned:.0f} s."
            yield _SUSPENDED("error", message, check=check.name, stage=check.stage, node=records.node)


def _caused_by(finding: Finding, code: Code, message: str = "") -> Iterator[Finding]:
    cause = code("error", message, check=finding.check, stage=finding.stage)
    return (replace(cause, node=node) for node in finding.named or [None])


def _once(findings: Iterator[Finding]) -> list[Finding]:
    """Keeps one finding of a stop for each check on a node, and not one for each GPU."""
    names, seen, kept = {code.name for code in _BY_CAUSE.values()}, set[Finding](), []
    for finding in findings:
        if finding.code not in names or finding not in seen:
            kept.append(finding)
            seen.update([finding] if finding.code in names else ())
    return kept
