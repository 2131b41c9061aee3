"""Diagnoses each job, and lists the nodes on which several jobs went wrong first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from gpu_probe._explain.jobs import clues, first_cause, kernel
from gpu_probe._explain.jobs.causes import CHECK, Cause, name_hosts
from gpu_probe._explain.jobs.clues import Clue, of_kind
from gpu_probe._explain.jobs.evidence import Evidence
from gpu_probe._explain.jobs.grouping import SAME_CRASH_SECONDS, JobFiles
from gpu_probe._model.codes import Code
from gpu_probe._model.part_names import name_ranks
from gpu_probe._model.records import Finding
from gpu_probe._model.report import Diagnosis
from gpu_probe._parsers import wall_clock
from gpu_probe._parsers.flight_recorder import Dump
from gpu_probe._parsers.wall_clock import Span, span_of
from gpu_probe._slurm.past_jobs import PastJob

_EARLIER_ATTEMPT = Code("job.earlier-attempt", "An earlier step or attempt failed, and the job went on after it.")
_COMPLETED = Code("job.completed", "Slurm says that the job completed, and its logs show no crash.")
_END_NOT_SHOWN = Code(
    "job.end-not-shown",
    "The log shows that training began, and not how the job ended.",
    "Add `--job ID` to ask Slurm. A log also just stops if the job hangs, or if its batch host is lost.",
)
_DUMPS_LEFT_OUT = Code("job.dumps-left-out", "Flight-recorder dumps from another day than the crash were left out.")
_NO_HANG = Code("job.nothing-pending", "The flight-recorder dumps show no collective that a rank was waiting in.")
_RAS_MISMATCH = Code(
    "job.ras-mismatch",
    "NCCL's RAS shows ranks that are behind, which is normal while a job runs.",
    "Run ncclras again after a minute, and give both outputs. The job hangs if the counts have not changed.",
)
_REPEAT_NODE = Code(
    "job.repeat-node",
    "Several jobs went wrong first on the same node.",
    "Test the node. If it passes, check whether these jobs gave it a special role, such as that of rank 0.",
)
_BY_STATE = {
    "TIMEOUT": "time-limit",
    "DEADLINE": "time-limit",
    "PREEMPTED": "preempted",
    "REQUEUED": "requeued",
    "CANCELLED": "cancelled",
    "NODE_FAIL": "node-lost",
    "BOOT_FAIL": "node-lost",
    "OUT_OF_MEMORY": "oom-kill",
    "FAILED": "failed",
}


@dataclass
class Result:
    diagnosis: Diagnosis | None = None
    findings: list[Finding] = field(default_factory=list)
    span: Span | None = None
    nodes: tuple[str, ...] = ()
    explained_from: dict[str, int] = field(default_factory=dict)
    """For each file, the line from which on the diagnosis explains all errors."""
    open_end: Finding | None = None
    """It keeps the healthy output of other tools from passing a job whose log just stops."""


def diagnose(
    files: JobFiles, kernel_clues: Sequence[Clue], events: Sequence[kernel.KernelEvent], past: PastJob | None
) -> Result:
    lasting = [*(clue for log in files.logs for clue in log.lasting.values()), *kernel_clues]
    for log in files.logs:
        log.drop_a_step_that_lacked_its_input()
    attempts = {log.name: log.attempts[-1] for log in files.logs}
    times = [clue.time for attempt in attempts.values() for clue in attempt.clues.values() if clue.time][:1]
    dumps = {rank: named for rank, named in files.dumps.items() if not _is_from_another_job(named[1], times)}
    job = Evidence(attempts, [*lasting, *_clues_of(past)], dumps, past.nodes if past else ())
    result = Result(findings=list(_earlier_attempts(files)), nodes=job.places.nodes)
    if stale := sorted(files.dumps.keys() - dumps.keys()):
        result.findings.append(_DUMPS_LEFT_OUT("skip", check=CHECK, origin=files.dumps[stale[0]][0]))
    if not (causes := first_cause.causes(job)):
        result.findings += _without_a_crash(job, past, files.name)
        result.span = _span(files, job, past) if past else None
        result.open_end = None if past and past.state == "COMPLETED" else _open_end(files)
        return result
    result.span = _span(files, job, past)
    steps = span_of(filter(None, (log.latest_step_time for log in files.logs)))
    causes[0] = cause = kernel.join(causes[0], job, events, result.span, steps)
    result.findings[:0] = (finding for each in causes for finding in each.findings(job.places))
    result.diagnosis = Diagnosis(
        job=files.name,
        code=cause.code.name,
        blame=cause.blame,
        confidence=cause.confidence,
        message=cause.message,
        action=cause.action or cause.code.action,
        ranks=cause.ranks,
        nodes=cause.nodes,
        suspects=cause.suspects,
        evidence=cause.evidence,
        waiting_ranks=len(job.waiting_ranks.difference(cause.ranks)),
        all_nodes=job.places.nodes,
    )
    if cause.code.name != "job.cause-unknown":
        failures = (clue for clue in job.clues if clue.kind not in (*clues.FACTS, "nan-loss") or clue is cause.start)
        result.explained_from = {clue.file: clue.line for clue in clues.first_of_each_file(failures)}
    return result


def _is_from_another_job(dump: Dump, times: Sequence[datetime]) -> bool:
    return bool(dump.time and times and abs(wall_clock.seconds_from(dump.time, times[0])) > SAME_CRASH_SECONDS)


def _clues_of(past: PastJob | None) -> Iterator[Clue]:
    if past and (kind := _BY_STATE.get(past.state)):
        fields = {"nodes": past.failed_node} if past.failed_node else {}
        yield Clue(kind, "Slurm", 0, f"job {past.id} has the state {past.state}", fields=fields)


def _earlier_attempts(files: JobFiles) -> Iterator[Finding]:
    for log in files.logs:
        for attempt in list(log.attempts)[:-1]:
            job = Evidence({log.name: attempt}, log.lasting.values())
            for cause in first_cause.causes(job):
                if cause.status == "fail":
                    yield from replace(cause, ranks=()).findings(job.places)
                else:
                    yield _EARLIER_ATTEMPT(
                        "warn",
                        f"{_EARLIER_ATTEMPT.meaning} {cause.message}{_place(cause)}",
                        check=CHECK,
                        origin=cause.evidence[0].origin if cause.evidence else log.name,
                    )


def _place(cause: Cause) -> str:
    places = [*[name_ranks(cause.ranks)] * bool(cause.ranks), *[name_hosts(cause.nodes)] * bool(cause.nodes)]
    return f" It began on {', '.join(places)}." if places else ""


def _without_a_crash(job: Evidence, past: PastJob | None, name: str) -> Iterator[Finding]:
    if (behind := of_kind(job.clues, "ras-behind")) and len(of_kind(job.clues, "ras-query")) < 2:
        yield _RAS_MISMATCH("error", check=CHECK, origin=behind[0].origin)
    if job.dumps:
        yield _NO_HANG("error", action="Give the job's log too.", check=CHECK, origin=name)
    if past and past.state == "COMPLETED":
        yield _COMPLETED("pass", check=CHECK)


def _open_end(files: JobFiles) -> Finding | None:
    if any(log.attempts[-1].went_on_at for log in files.logs):
        return None
    begun = (log for log in files.logs if log.has_begun_training)
    return next((_END_NOT_SHOWN("error", check=CHECK, origin=log.name) for log in begun), None)


def _span(files: JobFiles, job: Evidence, past: PastJob | None) -> Span | None:
    times = [clue.time for clue in job.clues if clue.time]
    if not times and not (past and past.start and past.end):
        return None  # The start alone does not show how long the job ran.
    times += filter(None, [*(log.first_time for log in files.logs), *((past.start, past.end) if past else ())])
    return span_of(times)


def repeat_nodes(results: Sequence[Result]) -> Iterator[Finding]:
    took_part = Counter(node for result in results for node in result.nodes)
    came_first = defaultdict(list)
    for diagnosis in filter(None, (result.diagnosis for result in results)):
        # If a job fails on all its nodes at once, none of them came first.
        is_on_few = len(diagnosis.nodes) == 1 or len(diagnosis.nodes) < len(diagnosis.all_nodes)
        # Rank 0 runs code that no other rank does, and Slurm tends to give it the same node.
        if is_on_few and (diagnosis.code, diagnosis.ranks) != ("job.exception", (0,)):
            for node in diagnosis.nodes:
                came_first[node].append(diagnosis)
    for node, jobs in sorted(came_first.items(), key=lambda item: (-len(item[1]), item[0])):
        if len(jobs) > 1:
            codes = ", ".join(f"{count} x {code}" for code, count in Counter(job.code for job in jobs).most_common(3))
            message = f"{node} went wrong first in {len(jobs)} of the {took_part[node]} jobs that name it ({codes})."
            yield _REPEAT_NODE(
                "warn", message, check=CHECK, node=node, value=len(jobs), unit="jobs", expected=took_part[node]
            )
