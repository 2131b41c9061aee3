"""What every stage needs while it watches other processes: a journal, scratch space, signals and stacks."""

import contextlib
import logging
import os
import select
import shutil
import signal
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._engine.channel import Request
from gpu_probe._engine.planning import StagePlan
from gpu_probe._judge.peers import judge_alone
from gpu_probe._model.check import Check
from gpu_probe._model.config import Limits
from gpu_probe._model.records import Gpu, Outcome
from gpu_probe._model.task import Task
from gpu_probe._platform import files, host, processes
from gpu_probe._platform.scratch import make_scratch
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._store.journal import Journal

log = logging.getLogger(__name__)

Source = TypeVar("Source")
LocalRank = int | None
"""A worker or a local rank. None for the whole node."""

GRACE_SECONDS = 2
"""For news that is on its way when a check is given up."""
_POLL_SECONDS = 0.2
_STACK_SECONDS = 1
_TICK_SECONDS = 0.004
_MAX_THREADS = 8
_SAFE_PATH = {"PYTHONSAFEPATH": "1"}  # A queue.py in the working folder must not be imported.


class Supervisor:
    def __init__(self, plan: StagePlan, journal: Journal, scratch: Path) -> None:
        self.plan, self.config, self.journal, self.scratch = plan, plan.config, journal, scratch
        self.children: set[processes.ProcessTree] = set()
        self.abandoned = 0
        self.background: dict[Any, Callable[[], None]] = {}
        """Sources that are served during every wait."""
        self._signal: int | None = None

    def on_signal(self, number: int, _frame: object) -> None:
        self._signal = number

    def interruption(self, check: str, local_rank: int | None) -> Outcome | None:
        """The outcome to record, once a signal has asked the stage to end."""
        if self._signal is None:
            return None
        detail = f"the probe was interrupted by {signal.Signals(self._signal).name}"
        return Outcome(check=check, local_rank=local_rank, state="interrupted", detail=detail, action="Run again.")

    def request(self, check: Check[Any], local_rank: int | None, gpus: Sequence[Gpu], again: bool = False) -> Request:
        raw_log = self.plan.attempt.log_path(check.name, self.journal.node)
        blind = replace(self.config, limits=Limits())
        folder = str(self.plan.attempt.path)
        task = Task(
            check=check.name,
            config=blind,
            gpus=tuple(gpus),
            local_rank=local_rank,
            log=str(raw_log),
            folder=folder,
            again=again,
        )
        return Request(task, str(self._stack_file(local_rank)))

    def start(
        self,
        command: Sequence[str],
        output: Path,
        env: Mapping[str, str | None],
        sharers: int,
        pass_fds: Sequence[int] = (),
    ) -> processes.Child:
        """`sharers` is how many processes like it share the node's CPUs."""
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, min(_MAX_THREADS, int(host.usable_cpus() / sharers))))
        child = processes.Child(
            command, {"TMPDIR": str(self.scratch), "OMP_NUM_THREADS": threads, **_SAFE_PATH, **env}, output, pass_fds
        )
        self.children.add(child)
        return child

    def stop(self, children: Iterable[processes.ProcessTree]) -> set[processes.ProcessTree]:
        """Returns those that would not die."""
        stopping = set(children)
        stuck = processes.stop(stopping)
        self.children -= stopping
        self.abandoned += len(stuck)
        return stuck

    def wait(self, sources: Iterable[Source]) -> list[Source]:
        """Those of `sources` that can be read, after a short wait at most."""
        self.journal.beat()
        everything: list[Any] = [*sources, *self.background]
        readable = select.select(everything, [], [], _POLL_SECONDS)[0]
        asked = [source for source in readable if source not in self.background]
        for serve in [self.background[source] for source in readable if source in self.background]:
            serve()
        return asked

    def stacks(self, pids: Mapping[int | None, int]) -> dict[int | None, str]:
        """Where each slot's process is now. Empty for one that does not react."""
        for pid in pids.values():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR1)
        time.sleep(_STACK_SECONDS if pids else 0)
        return {local_rank: self.last_stack(local_rank) for local_rank in pids}

    def last_stack(self, local_rank: int | None) -> str:
        return files.read_tail(self._stack_file(local_rank), 8000)

    def stack_time(self, local_rank: int) -> float:
        """When the last stack was written, at the latest: a file's time can lag by a clock tick."""
        return self._stack_file(local_rank).stat().st_mtime + _TICK_SECONDS

    def announce(self, check: Check[Any], detail: str = "") -> None:
        log.info("%s: %s", check.name, detail or "running", extra={"activity": True})

    def records(self) -> NodeRecords:
        return NodeRecords(
            self.journal.node, self.journal.records, _checks.planned(self.plan.attempt.manifest, self.plan.stage)
        )

    def leave_out(self, check: Check[Any], why: Outcome) -> None:
        for local_rank in self.records().local_ranks(check):
            self.journal.write(replace(why, check=check.name, local_rank=local_rank))

    def log_findings(self, check: Check[Any]) -> None:
        said = defaultdict(list)
        for finding in judge_alone(self.plan.attempt.manifest, self.plan.stage, check, self.records()):
            said[finding.status, finding.message, finding.rank].append(finding.gpu)
        for (status, message, rank), gpus in said.items():
            numbers = ",".join(gpu.label for gpu in gpus if gpu)
            where = (f" GPU {numbers}" if numbers else "") + ("" if rank is None else f" rank {rank}")
            log.info("%s%s: %s: %s", check.name, where, status, message)

    def _stack_file(self, local_rank: int | None) -> Path:
        return self.scratch / f"stack-{local_rank}"


@contextlib.contextmanager
def supervise(plan: StagePlan) -> Iterator[Supervisor]:
    """Leaves no process behind. The records get their end only if the stage ran to its own."""
    with contextlib.ExitStack() as cleanup:
        scratch = make_scratch()
        cleanup.callback(shutil.rmtree, scratch, ignore_errors=True)
        supervisor = Supervisor(plan, Journal(plan.attempt, plan.stage, host.node_name()), scratch)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup.
                cleanup.callback(signal.signal, number, signal.signal(number, supervisor.on_signal))
        supervisor.journal.begin()
        try:
            yield supervisor
        finally:
            supervisor.stop(supervisor.children)
        supervisor.journal.end(supervisor.abandoned)
