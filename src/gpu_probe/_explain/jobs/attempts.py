"""Keeps the clues of one file, and separates the attempts and steps of a job that went on after a failure."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field, replace
from datetime import datetime

from gpu_probe._explain.jobs import clues
from gpu_probe._explain.jobs.clues import Clue
from gpu_probe._explain.jobs.places import tasks_of
from gpu_probe._parsers import wall_clock

MAX_PER_KIND = 40_000
WENT_ON = 20
"""The number of progress lines after an error which show that the job survived it."""

_MAX_ATTEMPTS = 10
# Python buffers its output, and so a task can print many old lines when it ends.
_WENT_ON_AFTER_THE_END = 500
_ONCE_PER_PROCESS = ("start", "address")
_TEARDOWN = clues.EXITS | {"teardown", "signalled", "launcher-failed", "summary"}
_NOT_OF_A_TEARDOWN = clues.OWN_ERRORS | clues.BY_THE_SCHEDULER | {"timeout", "rank-closed", "worker-exit", "node-lost"}
_OF_A_RUNNING_STEP = clues.OWN_ERRORS | clues.NETWORK | {"ecc-uncorrectable", "nvlink-uncorrectable"}


@dataclass
class Attempt:
    clues: dict[object, Clue] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    progress: int = 0
    """The number of progress lines in the file, up to the end of this attempt. While it is read: up to its start."""
    restarts_at: int | None = None
    """The value of `progress` at which the job must have started again, since it had already failed."""
    ended_sources: set[str | None] = field(default_factory=set)
    is_cancelled: bool = False
    """Whether Slurm has ended the step or the job."""
    next_start: int = 0
    """The first line of a start-up after the end. It can be a slow rank's, until progress or an error follows it."""
    ended_at: datetime | None = None
    """The latest time of its end. Slurm and a container can be in different time zones, so each clock counts."""
    latest_nan: int = 0
    """The value of `progress` at the latest loss that was NaN."""
    went_on_at: int = 0
    """The number of the latest line that says that the job finished, unless many more steps follow."""
    finished_at_progress: int = 0

    @property
    def is_requeued(self) -> bool:
        return bool(self.counts["requeued"] or self.counts["preempted"])


class History:
    def __init__(self) -> None:
        self.attempts: deque[Attempt] = deque([Attempt()], _MAX_ATTEMPTS)
        self.lasting: dict[object, Clue] = {}
        """The clues that hold for all attempts."""
        self.job_ids: dict[str, None] = {}
        self.is_from_slurm = False
        self.progress = 0
        self._latest_step = ""

    def add(self, clue: Clue) -> bool:
        """Returns whether the clue is new."""
        kind = clue.kind
        if job := clue.fields.get("job"):
            self.job_ids.update(dict.fromkeys([job] * (len(self.job_ids) < _MAX_ATTEMPTS)))
        self.is_from_slurm |= bool(job) or kind == "task-exit"
        self._notice_a_restart(clue)
        attempt = self.attempts[-1]
        if kind in ("start", "under-way"):
            attempt.went_on_at = 0  # What has finished was an earlier step.
            return False
        if kind == "ended-well":
            attempt.went_on_at, attempt.finished_at_progress = clue.line, self.progress
            return False
        if kind == "nan-loss":
            attempt.latest_nan = self.progress
        if kind in ("address", "kernel-oom-kill") and len(self.lasting) < MAX_PER_KIND:
            # An address stays with its host, but the next attempt can run the task on another one.
            self.lasting.setdefault((kind, clue.host, clue.pid, *clue.fields.values()), replace(clue, source=None))
        if kind != "kernel-oom-kill" and not _keep(clue, attempt):
            return False
        self._notice_the_end(clue, attempt)
        return True

    def advance(self, lines: int, step: str) -> None:
        """`step` is the start of the latest progress line, which can have its time."""
        self.progress, self._latest_step = self.progress + lines, step
        attempt = self.attempts[-1]
        if self.progress - attempt.finished_at_progress >= WENT_ON:
            attempt.went_on_at = 0
        has_gone_on = attempt.restarts_at is not None and self.progress >= attempt.restarts_at
        is_later = attempt.counts["summary"] and _is_later(self.latest_step_time, attempt.ended_at)
        if attempt.next_start or has_gone_on or is_later:
            self.restart(attempt.next_start or math.inf)

    @property
    def latest_step_time(self) -> datetime | None:
        return wall_clock.time_in(self._latest_step)

    def restart(self, from_line: float = math.inf) -> None:
        """Begins a new attempt, which takes the clues from the given line on."""
        old, new = self.attempts[-1], Attempt(progress=self.progress)
        for key, clue in list(old.clues.items()):
            # After a start-up, the old attempt's last lines can still come.
            if clue.line >= from_line and (clue.kind in clues.FACTS or not old.next_start):
                _keep(old.clues.pop(key), new)
        old.progress = max((clue.progress for clue in old.clues.values()), default=0)
        self.attempts.append(new)

    def drop_a_step_that_lacked_its_input(self) -> None:
        """A script with no `set -e` goes on after a crash, and its next step misses the file that was never written."""
        while len(self.attempts) > 1 and not self.attempts[-2].is_requeued:
            before, last = self.attempts[-2], self.attempts[-1]
            errors = [clue for clue in last.clues.values() if clue.kind in _OF_A_RUNNING_STEP | clues.PROOFS]
            has_trained = last.progress - before.progress >= WENT_ON
            if has_trained or {clue.fields.get("exception") for clue in errors} != {"FileNotFoundError"}:
                return
            self.attempts.pop()

    def _notice_a_restart(self, clue: Clue) -> None:
        attempt = self.attempts[-1]
        has_source_ended = bool(clue.source) and clue.source in attempt.ended_sources
        # A slow node can start after another one has already failed.
        has_run = self.progress > attempt.progress or attempt.counts["requeued"]
        has_failed = attempt.restarts_at is not None
        if clue.kind == "start" and has_failed and (has_run or has_source_ended):
            self.restart()
        elif attempt.next_start and clue.kind in _OF_A_RUNNING_STEP:
            self.restart(attempt.next_start)
        elif attempt.is_requeued and clue.kind in _NOT_OF_A_TEARDOWN and _is_later(clue.time, attempt.ended_at):
            self.restart(attempt.next_start or _after_the_teardown(attempt))
        elif clue.kind in (*_ONCE_PER_PROCESS, "communicator") and not attempt.next_start:
            is_new_process = clue.kind in _ONCE_PER_PROCESS and has_failed and has_run
            if attempt.is_cancelled or has_source_ended or is_new_process:
                attempt.next_start = clue.line

    def _notice_the_end(self, clue: Clue, attempt: Attempt) -> None:
        attempt.is_cancelled |= "scope" in clue.fields
        if clue.kind in ("requeued", "preempted", "signalled", "summary"):
            span = wall_clock.span_of(filter(None, (attempt.ended_at, clue.time, self.latest_step_time)))
            attempt.ended_at = span.end if span else None
        if clue.kind in ("summary", "task-exit", "node-lost"):
            attempt.restarts_at = self.progress + _WENT_ON_AFTER_THE_END
            attempt.ended_sources.add(clue.source)
            if clue.kind == "task-exit" and len(attempt.ended_sources) < MAX_PER_KIND:
                attempt.ended_sources.update(f"task {task}" for task in tasks_of(clue))
        elif clue.kind in ("requeued", "preempted") or (clue.kind == "worker-exit" and not attempt.restarts_at):
            attempt.restarts_at = self.progress + WENT_ON


def _is_later(time: datetime | None, end: datetime | None) -> bool:
    return bool(time and end and wall_clock.seconds_from(end, time) > clues.CLOCKS_MAY_DIFFER_SECONDS)


def _after_the_teardown(attempt: Attempt) -> int:
    """Returns the line from which on the clues, which have no times, belong to the next attempt."""
    end, has_new_error = 0, False
    for clue in attempt.clues.values():
        if clue.time or "scope" in clue.fields:
            end, has_new_error = clue.line, False
        elif clue.kind in _TEARDOWN and not has_new_error:
            end = clue.line
        has_new_error |= clue.is_uncaught and clue.kind in _OF_A_RUNNING_STEP
    return end + 1


def _keep(clue: Clue, attempt: Attempt) -> bool:
    kind = clue.kind
    details = (value for name, value in clue.fields.items() if name not in ("step", "description"))
    occasion = clue.line if kind.startswith("ras-") else attempt.next_start
    key = (kind, clue.source, clue.rank, clue.host, clue.pid, *details, occasion)
    if earlier := attempt.clues.get(key):
        # Only the latest of the errors that the job survived can be the one that ended it.
        if kind in (*clues.FACTS, "nan-loss") or clue.progress - earlier.progress < WENT_ON:
            return False
        del attempt.clues[key]
    elif attempt.counts[kind] >= MAX_PER_KIND:
        return False
    else:
        attempt.counts[kind] += 1
    attempt.clues[key] = clue
    return True
