"""Warm workers: one for the node and one for each GPU, all at work at once, each under the check's deadline."""

import socket
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpu_probe._checks import kernel_log, of_stage
from gpu_probe._checks.spec import Check
from gpu_probe._engine import placement
from gpu_probe._engine.channel import Channel
from gpu_probe._engine.supervisor import Slot, Supervisor
from gpu_probe._records import Gpu, Outcome, Reading
from gpu_probe._system import processes


@dataclass(frozen=True)
class Worker:
    slot: Slot
    child: processes.Child
    channel: Channel

    def fileno(self) -> int:
        return self.channel.fileno()

    def receive(self, check: Check[Any]) -> list[Reading | Outcome]:
        """What it has sent or, if it is gone, the outcome that tells how it ended."""
        messages = self.channel.receive()
        if messages is not None:
            return [message for message in messages if isinstance(message, Reading | Outcome)]
        detail, trace = f"the worker {self.child.how_it_ended()}", self.child.last_words()
        return [Outcome(check=check.name, slot=self.slot, state="crashed", detail=detail, trace=trace)]


def start_worker(
    supervisor: Supervisor,
    name: str,
    slot: Slot,
    env: Mapping[str, str | None],
    sharers: int,
    upcoming: Sequence[str] = (),
) -> Worker:
    ours, theirs = socket.socketpair()
    output = supervisor.scratch / f"{name}.log"
    drill = supervisor.plan.attempt.manifest.fault_on(supervisor.journal.node)
    program = ["gpu_probe._drill.worker", drill] if drill and slot == 0 else ["gpu_probe._engine.worker"]
    with theirs:
        command = [sys.executable, "-m", *program, str(theirs.fileno()), *upcoming]
        child = supervisor.start(command, output, env, sharers, [theirs.fileno()])
    return Worker(slot, child, Channel(ours))


class Pool:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._journal = supervisor.journal
        self._workers: dict[Slot, Worker] = {}
        self._stuck: set[Slot] = set()
        self._measured: set[str] = set()

    def warm_up(self, gpus: Sequence[Gpu], slots: int) -> None:
        """The GPUs' workers import torch while the passive checks run."""
        for slot in range(slots):
            self._start(slot, gpus, slots)

    def measure(self, check: Check[Any], gpus: Sequence[Gpu], slots: int, again: Sequence[int] | None = None) -> None:
        """Ends with an outcome on record for every worker that the check needs, or for those to be timed `again`."""
        self._supervisor.announce(check, "measuring its speed again" if again else "")
        if check.scope == "node" and check.loads_gpus:
            # Idle workers hold memory and, in exclusive mode, the GPU itself.
            self.dismiss(slot for slot in self._workers if slot is not None)
        busy = []
        for slot in [None] if check.scope == "node" else range(slots) if again is None else again:
            if refusal := self._supervisor.interruption(check.name, slot) or self._blocked(check, slot):
                self._journal.write(refusal)
                continue
            own = gpus if slot is None else gpus[slot : slot + 1]
            worker = self._workers.get(slot) or self._start(slot, gpus, slots)
            worker.channel.send(self._supervisor.request(check, slot, own, bool(again)))
            busy.append(worker)
        self.dismiss(self._collect(check, busy))
        self._measured.add(check.name)

    def dismiss(self, slots: Iterable[Slot]) -> None:
        leaving = [self._workers.pop(slot) for slot in list(slots)]
        stuck = self._supervisor.stop(worker.child for worker in leaving)
        for worker in leaving:
            worker.channel.close()
            if worker.child in stuck:
                self._stuck.add(worker.slot)

    def _blocked(self, check: Check[Any], slot: Slot) -> Outcome | None:
        # The node's own worker may have been using any GPU.
        if not (self._stuck if slot is None else self._stuck & {slot, None}) or check is kernel_log.CHECK:
            return None
        detail = "not run, as the process of an earlier check would not die"
        return Outcome(check=check.name, slot=slot, state="blocked", detail=detail, action="Reboot the node.")

    def _start(self, slot: Slot, gpus: Sequence[Gpu], sharers: int) -> Worker:
        plan, scope = self._supervisor.plan, "node" if slot is None else "gpu"
        planned = of_stage(plan.attempt.manifest.checks, plan.stage)
        upcoming = [check.name for check in planned if check.scope == scope and check.name not in self._measured]
        gpu = gpus[slot] if gpus and slot is not None else None
        env = {} if slot is None else placement.variables(gpu)
        self._workers[slot] = start_worker(self._supervisor, f"worker-{slot}", slot, env, sharers, upcoming)
        if gpu:
            placement.bind(self._workers[slot].child.pid, gpu, gpus)
        return self._workers[slot]

    def _collect(self, check: Check[Any], busy: list[Worker]) -> list[Slot]:
        """Records what the workers send. Returns the slots whose worker is not fit for another check."""
        allowed = check.deadline(self._supervisor.config)
        patience = (check.patience or check.deadline)(self._supervisor.config)
        heard, deadline = dict.fromkeys(busy, time.monotonic()), time.monotonic() + allowed
        spent: list[Slot] = []
        while heard and time.monotonic() < deadline and not self._supervisor.interruption(check.name, None):
            for worker in self._supervisor.wait(heard):
                for result in worker.receive(check):
                    self._journal.write(result)
                    heard[worker] = time.monotonic()
                    if isinstance(result, Outcome):
                        del heard[worker]
                        if result.state in ("raised", "crashed"):  # After a CUDA error every later call fails too.
                            spent.append(worker.slot)
            if check.patience and (quiet := [w for w, last in heard.items() if time.monotonic() - last > patience]):
                spent += self._give_up(check, quiet, f"the check made no progress for {patience:g} s")
                heard = {worker: last for worker, last in heard.items() if worker not in quiet}
        return spent + self._give_up(check, list(heard), f"the check did not end within its {allowed:g} s")

    def _give_up(self, check: Check[Any], workers: Sequence[Worker], detail: str) -> list[Slot]:
        late = [worker for worker in workers if not self._supervisor.interruption(check.name, worker.slot)]
        stacks = self._supervisor.stacks({worker.slot: worker.child.pid for worker in late})
        for slot in (worker.slot for worker in workers):
            timeout = Outcome(check=check.name, slot=slot, state="timeout", detail=detail, trace=stacks.get(slot, ""))
            self._journal.write(self._supervisor.interruption(check.name, slot) or timeout)
        return [worker.slot for worker in workers]
