"""This node's ranks in the fabric stage: has them forked, sends them checks, and holds them to their deadline."""

import socket
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks.spec import Check
from gpu_probe._engine import nursery, placement
from gpu_probe._engine.channel import Channel, Hello, Listening, Message
from gpu_probe._engine.supervisor import LAST_WORDS_SECONDS, Slot, Supervisor
from gpu_probe._engine.torchrun import RANK_ENV
from gpu_probe._formats import errors, nccl_log
from gpu_probe._records import Gpu, Outcome, Reading, State
from gpu_probe._system import files, processes
from gpu_probe._traffic import Seat, Traffic

_RANKS_A_SECOND = 100  # Allowed for forming a group.
_LONGEST_NCCL_LOG = 1 << 24
_NO_IMPORT = "torch was not imported within {:g} s"


@dataclass(eq=False)
class _Rank:
    slot: Slot
    channel: Channel
    family: processes.Family | None = None

    def fileno(self) -> int:
        return self.channel.fileno()


@dataclass(frozen=True)
class Bout:
    """Who runs a check, and where. Ranks are kept from one check to the next for as long as this stays the same."""

    seats: Mapping[Slot, Seat | None]
    gpus: Sequence[Gpu]
    env: Mapping[str, str] | None = None
    among: tuple[int, ...] = ()


class Crew:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._ranks: dict[Slot, _Rank] = {}
        self._bout: Bout | None = None
        self._store: _Rank | None = None
        self.generation = 0
        """Counts up whenever ranks are dismissed."""
        self.is_stuck = False
        output = supervisor.plan.attempt.log_path("fabric", supervisor.journal.node)
        self._orders, theirs = socket.socketpair()
        drill = supervisor.plan.attempt.manifest.fault_on(supervisor.journal.node)
        program = ["gpu_probe._drill.nursery", drill] if drill else ["gpu_probe._engine.nursery"]
        env = {**placement.variables(None), **RANK_ENV, "OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with theirs:
            command = [sys.executable, "-m", *program, str(theirs.fileno())]
            self._nursery = supervisor.start(command, output, env, 1, [theirs.fileno()])

    def open_store(self) -> int | Outcome:
        """Its port, or why there is none."""
        self._store, allowed = self._fork(nursery.STORE, None), self._supervisor.config.timeouts.check
        deadline = time.monotonic() + allowed
        while time.monotonic() < deadline and not self._supervisor.interruption("", None):
            if self._supervisor.wait([self._store]):
                if (messages := self._receive(self._store)) is None:
                    return self._outcome("", None, "crashed", "the process that imports torch died")
                for message in messages:
                    if isinstance(message, Listening | Outcome):
                        return message.port if isinstance(message, Listening) else message
        late = self._outcome("", None, "crashed", _NO_IMPORT.format(allowed))
        return self._supervisor.interruption("", None) or late

    def measure(self, check: Check[Any], bout: Bout, number: int | None = None) -> list[Outcome]:
        """Ends with an outcome on record for each seat, and with no rank left if one of them did not finish."""
        if bout != self._bout:
            self.dismiss()
            self._bout = bout
            self._ranks = {slot: self._fork(nursery.NO_SLOT if slot is None else slot, slot) for slot in bout.seats}
        for slot, seat in bout.seats.items():
            request = self._supervisor.request(check, slot, bout.gpus)
            logged = {
                "NCCL_DEBUG": "INFO",
                "NCCL_DEBUG_SUBSYS": "INIT,NET",
                "NCCL_DEBUG_FILE": str(self._nccl_log(slot)),
            }
            task = replace(request.task, seat=seat, among=bout.among)
            self._ranks[slot].channel.send(replace(request, task=task, env={**logged, **(bout.env or {})}))

        outcomes = self._collect(check, bout, number)
        for slot, outcome in outcomes.items():
            text = files.read_tail(self._nccl_log(slot), _LONGEST_NCCL_LOG)
            if text and (check.speeds or check.scope == "pairs"):
                route = Traffic(route=nccl_log.route(text))
                self._write(Reading.of(route, check=check.name, slot=slot), number)
            if not has_finished(outcome) and (warnings := nccl_log.warnings(text)):
                outcome = replace(outcome, nccl_warning=warnings[0][:300])
            outcomes[slot] = errors.classified(outcome)
            self._write(outcomes[slot], number)
        if not all(map(has_finished, outcomes.values())):
            self.dismiss()
        return list(outcomes.values())

    def dismiss(self) -> None:
        if self._ranks:
            self.is_stuck |= bool(self._supervisor.stop(rank.family for rank in self._ranks.values() if rank.family))
            for rank in self._ranks.values():
                rank.channel.close()
            self._ranks, self._bout, self.generation = {}, None, self.generation + 1

    def _collect(self, check: Check[Any], bout: Bout, number: int | None) -> dict[Slot, Outcome]:
        size = max(seat.size if seat else 0 for seat in bout.seats.values())
        allowed = self._supervisor.config.fabric.patience + size // _RANKS_A_SECOND
        deadline, outcomes, failed = time.monotonic() + allowed, dict[Slot, Outcome](), False
        while running := [rank for slot, rank in self._ranks.items() if slot not in outcomes]:
            if time.monotonic() >= deadline or self._supervisor.interruption("", None):
                return outcomes | self._give_up(check, running, None if failed else allowed)
            for rank in self._supervisor.wait(running):
                if (messages := self._receive(rank)) is None:
                    messages = [self._outcome(check.name, rank.slot, "crashed", "the rank died without a word")]
                for message in messages:
                    if isinstance(message, Reading):
                        self._write(message, number)
                        deadline = deadline if failed else time.monotonic() + allowed
                    elif isinstance(message, Outcome):
                        outcomes[rank.slot] = message
                        if not has_finished(message) and check.scope != "pairs" and not failed:  # Rails are apart.
                            deadline, failed = time.monotonic() + LAST_WORDS_SECONDS, True
        return outcomes

    def _give_up(self, check: Check[Any], ranks: Sequence[_Rank], allowed: float | None) -> dict[Slot, Outcome]:
        if self._supervisor.interruption("", None):
            return {r.slot: outcome for r in ranks if (outcome := self._supervisor.interruption(check.name, r.slot))}
        if allowed is None:
            why = "ended because another rank on the node had failed"
            return {rank.slot: self._outcome(check.name, rank.slot, "cancelled", why) for rank in ranks}
        stacks = self._supervisor.stacks({rank.slot: rank.family.pid for rank in ranks if rank.family})
        frozen, late = "the rank is frozen: it does not even react to a signal", f"no progress for {allowed:g} s"
        return {
            slot: Outcome(check=check.name, slot=slot, state="timeout", detail=late, trace=stack)
            if (stack := stacks.get(slot))
            else self._outcome(check.name, slot, "crashed", frozen)
            for slot in (rank.slot for rank in ranks)
        }

    def _fork(self, order: int, slot: Slot) -> _Rank:
        ours, theirs = socket.socketpair()
        with theirs:
            nursery.order(self._orders, order, theirs)
        return _Rank(slot, Channel(ours))

    def _receive(self, rank: _Rank) -> list[Message] | None:
        messages = rank.channel.receive()
        for message in messages or ():
            if isinstance(message, Hello):
                rank.family = processes.Family(message.pid)
                self._supervisor.children.add(rank.family)
        return messages

    def _write(self, result: Reading | Outcome, number: int | None) -> None:
        self._supervisor.journal.write(replace(result, round=number))

    def _outcome(self, check: str, slot: Slot, state: State, detail: str) -> Outcome:
        trace = self._nursery.last_words() if state == "crashed" else ""
        return Outcome(check=check, slot=slot, state=state, detail=detail, trace=trace)

    def _nccl_log(self, slot: Slot) -> Path:
        return self._supervisor.scratch / f"nccl-{self.generation}-{slot}.log"


def has_finished(outcome: Outcome) -> bool:
    return outcome.state in ("done", "skipped")
