"""Warm workers: one for the node and one for each GPU, all at work at once, each under the check's deadline."""

import socket
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_probe import _checks
from gpu_probe._engine import placement
from gpu_probe._engine.channel import Channel
from gpu_probe._engine.supervisor import LocalRank, Supervisor
from gpu_probe._model.check import Check, GpuCheck, NodeCheck
from gpu_probe._model.records import Gpu, Outcome, Reading
from gpu_probe._platform import processes


@dataclass(frozen=True)
class Worker:
    local_rank: LocalRank
    child: processes.Child
    channel: Channel

    def fileno(self) -> int:
        return self.channel.fileno()

    def receive(self, check: Check[Any]) -> list[Reading | Outcome]:
        """What it has sent or, if it is gone, the outcome that tells how it ended."""
        messages = self.channel.receive()
        if messages is not None:
            return [message for message in messages if isinstance(message, Reading | Outcome)]
        detail, trace = f"the worker {self.child.how_it_ended()}", self.child.output_tail()
        return [Outcome(check=check.name, local_rank=self.local_rank, state="crashed", detail=detail, trace=trace)]


def start_worker(
    supervisor: Supervisor,
    name: str,
    local_rank: LocalRank,
    env: Mapping[str, str | None],
    sharers: int,
    upcoming: Sequence[str] = (),
) -> Worker:
    ours, theirs = socket.socketpair()
    output = supervisor.scratch / f"{name}.log"
    drill = supervisor.plan.attempt.manifest.fault_on(supervisor.journal.node)
    program = ["gpu_probe._drill.worker", drill] if drill and local_rank == 0 else ["gpu_probe._engine.worker"]
    with theirs:
        command = [sys.executable, "-m", *program, str(theirs.fileno()), *upcoming]
        child = supervisor.start(command, output, env, sharers, [theirs.fileno()])
    return Worker(local_rank, child, Channel(ours))


def needs_driver(check: Check[Any]) -> bool:
    return not isinstance(check, NodeCheck) or check.needs_driver


class Pool:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._journal = supervisor.journal
        self._workers: dict[LocalRank, Worker] = {}
        self._stuck: set[LocalRank] = set()
        self._measured: set[str] = set()

    def warm_up(self, gpus: Sequence[Gpu], local_size: int) -> None:
        """The GPUs' workers import torch while the passive checks run."""
        for local_rank in range(local_size):
            self._start(local_rank, gpus, local_size)

    def measure(
        self, check: Check[Any], gpus: Sequence[Gpu], local_size: int, again: Sequence[int] | None = None
    ) -> None:
        """Ends with an outcome on record for every worker that the check needs, or for those to be timed `again`."""
        self._supervisor.announce(check, "measuring its speed again" if again else "")
        if isinstance(check, NodeCheck) and check.loads_gpus:
            # Idle workers hold memory and, in exclusive mode, the GPU itself.
            self.terminate(local_rank for local_rank in self._workers if local_rank is not None)
        busy = []
        for local_rank in [None] if isinstance(check, NodeCheck) else range(local_size) if again is None else again:
            if refusal := self._supervisor.interruption(check.name, local_rank) or self._blocked(check, local_rank):
                self._journal.write(refusal)
                continue
            own = gpus if local_rank is None else gpus[local_rank : local_rank + 1]
            worker = self._workers.get(local_rank) or self._start(local_rank, gpus, local_size)
            worker.channel.send(self._supervisor.request(check, local_rank, own, bool(again)))
            busy.append(worker)
        self.terminate(self._collect(check, busy))
        self._measured.add(check.name)

    def terminate(self, local_size: Iterable[LocalRank]) -> None:
        leaving = [self._workers.pop(local_rank) for local_rank in list(local_size)]
        stuck = self._supervisor.stop(worker.child for worker in leaving)
        for worker in leaving:
            worker.channel.close()
            if worker.child in stuck:
                self._stuck.add(worker.local_rank)

    def _blocked(self, check: Check[Any], local_rank: LocalRank) -> Outcome | None:
        # The node's own worker may have been using any GPU.
        if not (self._stuck if local_rank is None else self._stuck & {local_rank, None}) or not needs_driver(check):
            return None
        detail = "not run, as the process of an earlier check would not die"
        return Outcome(
            check=check.name, local_rank=local_rank, state="blocked", detail=detail, action="Reboot the node."
        )

    def _start(self, local_rank: LocalRank, gpus: Sequence[Gpu], sharers: int) -> Worker:
        plan, kind = self._supervisor.plan, NodeCheck if local_rank is None else GpuCheck
        planned = _checks.planned(plan.attempt.manifest, plan.stage)
        upcoming = [check.name for check in planned if isinstance(check, kind) and check.name not in self._measured]
        gpu = gpus[local_rank] if gpus and local_rank is not None else None
        env = {} if local_rank is None else placement.variables(gpu)
        self._workers[local_rank] = start_worker(
            self._supervisor, f"worker-{local_rank}", local_rank, env, sharers, upcoming
        )
        if gpu:
            placement.bind(self._workers[local_rank].child.pid, gpu, gpus)
        return self._workers[local_rank]

    def _collect(self, check: Check[Any], busy: list[Worker]) -> list[LocalRank]:
        """Records what the workers send. Returns the slots whose worker is not fit for another check."""
        allowed = check.deadline(self._supervisor.config)
        progress_timeout = check.progress_timeout if isinstance(check, GpuCheck) else None
        timeout_seconds = (progress_timeout or check.deadline)(self._supervisor.config)
        heard, deadline = dict.fromkeys(busy, time.monotonic()), time.monotonic() + allowed
        spent: list[LocalRank] = []
        while heard and time.monotonic() < deadline and not self._supervisor.interruption(check.name, None):
            for worker in self._supervisor.wait(heard):
                for result in worker.receive(check):
                    self._journal.write(result)
                    heard[worker] = time.monotonic()
                    if isinstance(result, Outcome):
                        del heard[worker]
                        if result.state in ("raised", "crashed"):  # After a CUDA error every later call fails too.
                            spent.append(worker.local_rank)
            if progress_timeout and (
                quiet := [w for w, last in heard.items() if time.monotonic() - last > timeout_seconds]
            ):
                spent += self._give_up(check, quiet, f"the check made no progress for {timeout_seconds:g} s")
                heard = {worker: last for worker, last in heard.items() if worker not in quiet}
        return spent + self._give_up(check, list(heard), f"the check did not end within its {allowed:g} s")

    def _give_up(self, check: Check[Any], workers: Sequence[Worker], detail: str) -> list[LocalRank]:
        late = [worker for worker in workers if not self._supervisor.interruption(check.name, worker.local_rank)]
        stacks = self._supervisor.stacks({worker.local_rank: worker.child.pid for worker in late})
        for local_rank in (worker.local_rank for worker in workers):
            timeout = Outcome(
                check=check.name,
                local_rank=local_rank,
                state="timeout",
                detail=detail,
                trace=stacks.get(local_rank, ""),
            )
            self._journal.write(self._supervisor.interruption(check.name, local_rank) or timeout)
        return [worker.local_rank for worker in workers]
