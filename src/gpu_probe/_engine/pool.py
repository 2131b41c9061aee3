"""Warm workers: one for the node and one for each GPU, all at work at once, each under the check's deadline."""

import socket
import sys
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from gpu_probe._checks import inventory
from gpu_probe._checks.spec import Check
from gpu_probe._engine.channel import Channel
from gpu_probe._engine.supervisor import Supervisor
from gpu_probe._records import Gpu, Outcome, Reading, Record
from gpu_probe._system import host, processes

Slot = int | None


@dataclass(frozen=True)
class _Worker:
    slot: Slot
    child: processes.Child
    channel: Channel
    output: Path

    def fileno(self) -> int:
        return self.channel.fileno()


def gpus_found(records: Iterable[Record]) -> tuple[Gpu, ...]:
    """The usable GPUs, by the inventory's reading."""
    for record in records:
        if isinstance(record, Reading) and record.check == inventory.CHECK.name:
            return msgspec.convert(record.data, inventory.Inventory).survey.gpus
    return ()


class Pool:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._journal = supervisor.journal
        self._workers: dict[Slot, _Worker] = {}
        self._stuck: set[Slot] = set()

    def take_inventory(self) -> tuple[Gpu, ...]:
        self.measure(inventory.CHECK, (), 1)
        return gpus_found(self._journal.records)

    def measure(self, check: Check[Any], gpus: Sequence[Gpu], slots: int) -> None:
        """Ends with an outcome on record for every worker that the check needs."""
        self._supervisor.announce(check)
        if check.scope == "node" and check.loads_gpus:
            # Idle workers hold memory and, in exclusive mode, the GPU itself.
            self.dismiss(slot for slot in self._workers if slot is not None)
        busy = []
        for slot in [None] if check.scope == "node" else range(slots):
            if refusal := self._supervisor.interruption(check.name, slot) or self._blocked(check, slot):
                self._journal.write(refusal)
                continue
            own = gpus if slot is None else gpus[slot : slot + 1]
            worker = self._workers.get(slot) or self._start(slot, own, slots)
            worker.channel.send(self._supervisor.request(check, slot, own))
            busy.append(worker)
        self.dismiss(self._collect(check, busy))

    def dismiss(self, slots: Iterable[Slot]) -> None:
        leaving = [self._workers.pop(slot) for slot in list(slots)]
        stuck = self._supervisor.stop(worker.child for worker in leaving)
        for worker in leaving:
            worker.channel.close()
            if worker.child in stuck:
                self._stuck.add(worker.slot)

    def _blocked(self, check: Check[Any], slot: Slot) -> Outcome | None:
        # The node's own worker may have been using any GPU.
        if not (self._stuck if slot is None else self._stuck & {slot, None}):
            return None
        detail = "not run, as the process of an earlier check would not die"
        return Outcome(check=check.name, slot=slot, state="blocked", detail=detail, action="Reboot the node.")

    def _start(self, slot: Slot, gpus: Sequence[Gpu], sharers: int) -> _Worker:
        ours, theirs = socket.socketpair()
        env = {"CUDA_VISIBLE_DEVICES": gpus[0].uuid or ""} if gpus and slot is not None else {}
        output = self._supervisor.scratch / f"worker-{slot}.log"
        with theirs:
            command = [sys.executable, "-m", "gpu_probe._engine.worker", str(theirs.fileno())]
            child = self._supervisor.start(command, output, env, sharers, [theirs.fileno()])
        self._workers[slot] = _Worker(slot, child, Channel(ours), output)
        return self._workers[slot]

    def _collect(self, check: Check[Any], busy: list[_Worker]) -> list[Slot]:
        """Records what the workers send. Returns the slots whose worker is not fit for another check."""
        allowed = check.deadline(self._supervisor.config)
        deadline = time.monotonic() + allowed
        spent = []
        while busy and time.monotonic() < deadline and not self._supervisor.interruption(check.name, None):
            for worker in self._supervisor.wait(busy):
                messages = worker.channel.receive()
                for result in [self._crash(check, worker)] if messages is None else messages:
                    assert isinstance(result, Reading | Outcome)
                    self._journal.write(result)
                    if isinstance(result, Outcome):
                        busy.remove(worker)
                        if result.state in ("raised", "crashed"):  # After a CUDA error every later call fails too.
                            spent.append(worker.slot)

        late = [worker for worker in busy if not self._supervisor.interruption(check.name, worker.slot)]
        stacks = self._supervisor.stacks({worker.slot: worker.child.pid for worker in late})
        for slot in (worker.slot for worker in busy):
            detail = f"the check did not end within its {allowed:g} s"
            timeout = Outcome(check=check.name, slot=slot, state="timeout", detail=detail, trace=stacks.get(slot, ""))
            self._journal.write(self._supervisor.interruption(check.name, slot) or timeout)
            spent.append(slot)
        return spent

    @staticmethod
    def _crash(check: Check[Any], worker: _Worker) -> Outcome:
        detail = f"the worker {worker.child.how_it_ended()}"
        return Outcome(
            check=check.name, slot=worker.slot, state="crashed", detail=detail, trace=host.read_tail(worker.output)
        )
