"""Holds what every stage needs while it watches other processes: a journal, scratch space, signals and stacks."""

import contextlib
import logging
import math
import os
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._engine.channel import Channel, Request
from gpu_probe._engine.deadline import Clock
from gpu_probe._engine.planning import StagePlan
from gpu_probe._engine.transport import Env, Transport
from gpu_probe._judge import waivers
from gpu_probe._judge.peers import judge_alone
from gpu_probe._model.check import Check, NodeCheck
from gpu_probe._model.config import Limits
from gpu_probe._model.errors import StorageError
from gpu_probe._model.records import Alive, Gpu, NvmlCall, Outcome
from gpu_probe._model.stops import Stop
from gpu_probe._model.task import Task
from gpu_probe._platform import awake_clock, files, host, processes, progress_marker, scratch, storage_access
from gpu_probe._rules import node_groups
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._slurm import slurm_env
from gpu_probe._store import stop_notes
from gpu_probe._store.journal import Journal

log = logging.getLogger(__name__)

LocalRank = int | None
"""The number of a worker or rank on its node. None stands for the worker of the whole node."""

_POLL_SECONDS = 0.2
_LOG_INTERVAL_SECONDS = 55  # A long check reports its progress once a minute.
_STACK_SECONDS = 1
_TICK_SECONDS = 0.004
_MAX_THREADS = 8
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}  # A queue.py in the working folder must not be imported.


class Supervisor:
    def __init__(self, plan: StagePlan, journal: Journal, scratch: Path, transport: Transport, clock: Clock) -> None:
        self.plan, self.config, self.journal, self.scratch = plan, plan.config, journal, scratch
        self.transport, self.clock = transport, clock
        self.children: set[processes.ProcessTree] = set()
        self.abandoned = 0
        self.background: dict[Channel, Callable[[], None]] = {}
        """Every `wait` also polls these channels, and calls the function of each one that can be read."""
        self._signal: int | None = None
        self._waited_for_signal_at = -math.inf
        self._check, self._paused_seconds = _checks.FIRST_CHECK.name, 0.0
        # One node's view of a job is partial, and thousands of nodes would flood its log.
        self._is_of_a_job = len(plan.attempt.manifest.nodes) > 1 or "GPU_PROBE_BATCH_JOB" in os.environ
        self._next_log = clock.monotonic() + _LOG_INTERVAL_SECONDS

    @property
    def speaks_for_the_job(self) -> bool:
        return self.journal.node == self.plan.node_list.nodes[0]

    def on_signal(self, number: int, _frame: object) -> None:
        self._signal = number

    def interruption(self, check: str = "", local_rank: LocalRank = None) -> Outcome | None:
        """Returns the outcome to record if a signal has asked the stage to end."""
        if self._signal is None:
            return None
        detail = f"the probe was interrupted by {signal.Signals(self._signal).name}"
        return Outcome(check=check, local_rank=local_rank, state="interrupted", detail=detail, action="Run again.")

    def interruption_after_a_death(self, check: str = "", local_rank: LocalRank = None) -> Outcome | None:
        """Like `interruption`, but waits for a signal that reached a child first. Deaths in a row share one wait."""
        if self.clock.monotonic() >= self._waited_for_signal_at + processes.SIGNAL_LAG_SECONDS:
            processes.wait_for_own_signal(self.interruption, self.clock.sleep)
            self._waited_for_signal_at = self.clock.monotonic()
        return self.interruption(check, local_rank)

    def request(self, check: Check[Any], local_rank: LocalRank, gpus: Sequence[Gpu], drill_rank: int = 0) -> Request:
        """Builds a worker's request, with no limits in it. A drill's fault goes to `drill_rank`, and to node loads."""
        attempt, node = self.plan.attempt, self.journal.node
        task = Task(
            check=check.name,
            config=replace(
                self.config, limits=Limits(ports=node_groups.config_of(self.config, node).limits.ports), groups=()
            ),
            gpus=tuple(gpus),
            local_rank=local_rank,
            log=str(attempt.log_path(check.name, node)),
            folder=str(attempt.path),
        )
        gets_fault = local_rank == drill_rank or (isinstance(check, NodeCheck) and check.loads_gpus)
        fault = attempt.manifest.fault_on(node) if gets_fault else None
        return Request(task, str(self._stack_file(local_rank)), str(self._progress_file(local_rank)), fault=fault)

    def environment(self, local_size: int) -> Env:
        """Returns the variables for a child that is one of `local_size` which share the node's CPUs."""
        threads = max(1, min(_MAX_THREADS, int(host.usable_cpus() / max(1, local_size))))
        omp_threads = os.environ.get("OMP_NUM_THREADS") or str(threads)
        network = {"NCCL_NET": "Socket"} if self.config.uses_tcp else {}
        return {"TMPDIR": str(self.scratch), "OMP_NUM_THREADS": omp_threads, **_SAFE_PATH, **network}

    def terminate(self, children: Iterable[processes.ProcessTree]) -> set[processes.ProcessTree]:
        """Ends the process trees, and returns those that survived SIGKILL."""
        ending = set(children)
        stuck = self.transport.terminate(ending)
        self.children -= ending
        self.abandoned += len(stuck)
        return stuck

    def wait(self, sources: Iterable[object] = ()) -> list[object]:
        """Writes a heartbeat if one is due, waits briefly, and returns those of `sources` that can be read."""
        self.journal.beat()
        readable = self.transport.poll([*sources, *self.background], _POLL_SECONDS)
        self.record_pause()
        wanted = [source for source in readable if source not in self.background]
        for serve in [self.background[source] for source in readable if source in self.background]:
            serve()
        return wanted

    def stacks(self, pids: Mapping[LocalRank, int]) -> dict[LocalRank, str]:
        """Returns the current stack of each process. It is empty for a process that does not react to a signal."""
        for pid in pids.values():
            self.transport.request_stack(pid)
        self.clock.sleep(_STACK_SECONDS if pids else 0)
        return {local_rank: self.last_stack(local_rank) for local_rank in pids}

    def last_stack(self, local_rank: LocalRank) -> str:
        return files.read_tail(self._stack_file(local_rank), 8000)

    def stack_time(self, local_rank: int) -> float:
        """Returns the latest time at which the last stack can have been written. A file's time can lag by a tick."""
        return self._stack_file(local_rank).stat().st_mtime + _TICK_SECONDS

    def progress(self, local_rank: LocalRank) -> progress_marker.Progress | None:
        return progress_marker.read(self._progress_file(local_rank))

    def pending_nvml_call(self, local_rank: LocalRank) -> NvmlCall | None:
        if not (progress := self.progress(local_rank)) or not progress.nvml_call:
            return None
        return replace(progress.nvml_call, seconds=round(time.monotonic() - progress.since, 1))

    def record_pause(self) -> None:
        """Records that this process has been stopped, if it has been since the last call."""
        total = self.clock.paused_seconds() if isinstance(self.clock, awake_clock.AwakeClock) else 0
        if seconds := round(total - self._paused_seconds, 1):
            self._paused_seconds = total
            if self.speaks_for_the_job:
                log.info("%s: going on after being suspended for %.0f s", self._check, seconds)
            self.journal.write(Alive(paused=seconds, during=self._check))

    def announce(self, check: Check[Any], detail: str = "") -> None:
        self.record_pause()
        self._check = check.name
        if self._is_of_a_job:
            if not self.speaks_for_the_job or self.clock.monotonic() < self._next_log:
                return
            self._next_log = self.clock.monotonic() + _LOG_INTERVAL_SECONDS
        log.info("%s: %s", check.name, detail or "running", extra={"activity": True})

    def records(self) -> NodeRecords:
        checks = _checks.planned(self.plan.attempt.manifest, self.plan.stage)
        return NodeRecords(self.journal.node, self.journal.records, checks)

    def leave_out(self, check: Check[Any], why: Outcome) -> None:
        """Records `why` as the outcome of every worker or rank that would have run the check."""
        for local_rank in self.records().local_ranks(check):
            self.journal.write(replace(why, check=check.name, local_rank=local_rank))

    def log_findings(self, check: Check[Any]) -> None:
        if self._is_of_a_job:
            return
        manifest, gpus_by_finding = self.plan.attempt.manifest, defaultdict(list)
        findings = judge_alone(manifest, self.plan.stage, check, self.records())
        for finding in waivers.applied(manifest.config, findings, waivers.today(), manifest.nodes):
            gpus_by_finding["waived" if finding.waived else finding.status, finding.message, finding.rank].append(
                finding.gpu
            )
        for (status, message, rank), gpus in gpus_by_finding.items():
            numbers = ",".join(gpu.label for gpu in gpus if gpu)
            where = (f" GPU {numbers}" if numbers else "") + ("" if rank is None else f" rank {rank}")
            log.info("%s%s: %s: %s", check.name, where, status, message)

    def _stack_file(self, local_rank: LocalRank) -> Path:
        return self.scratch / f"stack-{local_rank}"

    def _progress_file(self, local_rank: LocalRank) -> Path:
        return self.scratch / f"progress-{local_rank}"


@contextlib.contextmanager
def supervise(plan: StagePlan, transport: Transport, clock: Clock | None = None) -> Iterator[Supervisor]:
    """Runs a stage's supervisor, and leaves no process behind. Only a stage that completes gets its end record."""
    node = host.node_name()
    storage_access.allow(plan.config.timeouts.silence)
    slurm_env.use_all_granted_cpus()
    with contextlib.ExitStack() as cleanup:
        folder, clock = cleanup.enter_context(scratch.folder()), clock or cleanup.enter_context(awake_clock.running())
        try:
            supervisor = Supervisor(plan, Journal(plan.attempt, plan.stage, node), folder, transport, clock)
            cleanup.enter_context(processes.on_ending_signals(supervisor.on_signal))
            supervisor.journal.begin()
            try:
                yield supervisor
            finally:
                supervisor.terminate(supervisor.children)
            supervisor.journal.end(supervisor.abandoned)
        except StorageError as error:
            stop_notes.write(plan.attempt, Stop(error.cause, plan.stage, node))
            raise
        if supervisor.interruption() and slurm_env.has_reached_time_limit():
            stop_notes.write(plan.attempt, Stop("time-limit", plan.stage, node))
