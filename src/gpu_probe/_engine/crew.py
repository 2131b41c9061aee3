"""This node's ranks in the fabric stage: has them forked, sends them checks, and holds them to their deadline."""

import socket
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpu_probe._engine import fork_server, placement
from gpu_probe._engine.channel import Channel, Hello, Listening, Message
from gpu_probe._engine.supervisor import GRACE_SECONDS, LocalRank, Supervisor
from gpu_probe._engine.torchrun import RANK_ENV
from gpu_probe._model.check import Check, PairCheck
from gpu_probe._model.comparisons import Speeds
from gpu_probe._model.records import Gpu, Outcome, Reading, State
from gpu_probe._model.traffic import RankInfo, Traffic
from gpu_probe._parsers import error_text, nccl_log
from gpu_probe._platform import files, processes

_RANKS_A_SECOND = 100  # Allowed for forming a group.
_LONGEST_NCCL_LOG = 1 << 24
_NO_IMPORT = "torch was not imported within {:g} s"


@dataclass(eq=False)
class _Rank:
    local_rank: LocalRank
    channel: Channel
    family: processes.ProcessTree | None = None

    def fileno(self) -> int:
        return self.channel.fileno()


@dataclass(frozen=True)
class WorkerSpec:
    """Who runs a check, and where. Ranks are kept from one check to the next for as long as this stays the same."""

    rank_infos: Mapping[LocalRank, RankInfo | None]
    gpus: Sequence[Gpu]
    env: Mapping[str, str] | None = None
    among: tuple[int, ...] = ()


class Crew:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._ranks: dict[LocalRank, _Rank] = {}
        self._spec: WorkerSpec | None = None
        self._store: _Rank | None = None
        self.generation = 0
        """Counts up whenever ranks are dismissed."""
        self.is_stuck = False
        output = supervisor.plan.attempt.log_path("fabric", supervisor.journal.node)
        self._orders, theirs = socket.socketpair()
        drill = supervisor.plan.attempt.manifest.fault_on(supervisor.journal.node)
        program = ["gpu_probe._drill.fork_server", drill] if drill else ["gpu_probe._engine.fork_server"]
        env = {**placement.variables(None), **RANK_ENV, "OMP_NUM_THREADS": "1", "PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
        with theirs:
            command = [sys.executable, "-m", *program, str(theirs.fileno())]
            self._nursery = supervisor.start(command, output, env, 1, [theirs.fileno()])

    def open_store(self) -> int | Outcome:
        """Its port, or why there is none."""
        self._store, allowed = self._fork(fork_server.STORE, None), self._supervisor.config.timeouts.check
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

    def measure(self, check: Check[Any], spec: WorkerSpec, number: int | None = None) -> list[Outcome]:
        """Ends with an outcome on record for each seat, and with no rank left if one of them did not finish."""
        if spec != self._spec:
            self.terminate()
            self._spec = spec
            self._ranks = {
                local_rank: self._fork(fork_server.NO_LOCAL_RANK if local_rank is None else local_rank, local_rank)
                for local_rank in spec.rank_infos
            }
        for local_rank, rank_info in spec.rank_infos.items():
            request = self._supervisor.request(check, local_rank, spec.gpus)
            logged = {
                "NCCL_DEBUG": "INFO",
                "NCCL_DEBUG_SUBSYS": "INIT,NET",
                "NCCL_DEBUG_FILE": str(self._nccl_log(local_rank)),
            }
            task = replace(request.task, rank_info=rank_info, among=spec.among)
            self._ranks[local_rank].channel.send(replace(request, task=task, env={**logged, **(spec.env or {})}))

        outcomes = self._collect(check, spec, number)
        for local_rank, outcome in outcomes.items():
            text = files.read_tail(self._nccl_log(local_rank), _LONGEST_NCCL_LOG)
            if text and check.reading is Traffic and (check.has_rule(Speeds) or isinstance(check, PairCheck)):
                route = Traffic(route=nccl_log.route(text))
                self._write(Reading.of(route, check=check.name, local_rank=local_rank), number)
            if not has_finished(outcome) and (warnings := nccl_log.warnings(text)):
                outcome = replace(outcome, nccl_warning=warnings[0][:300])
            outcomes[local_rank] = error_text.classified(outcome)
            self._write(outcomes[local_rank], number)
        if not all(map(has_finished, outcomes.values())):
            self.terminate()
        return list(outcomes.values())

    def terminate(self) -> None:
        if self._ranks:
            self.is_stuck |= bool(self._supervisor.stop(rank.family for rank in self._ranks.values() if rank.family))
            for rank in self._ranks.values():
                rank.channel.close()
            self._ranks, self._spec, self.generation = {}, None, self.generation + 1

    def _collect(self, check: Check[Any], spec: WorkerSpec, number: int | None) -> dict[LocalRank, Outcome]:
        size = max(rank_info.size if rank_info else 0 for rank_info in spec.rank_infos.values())
        allowed = self._supervisor.config.fabric.timeout_seconds + size // _RANKS_A_SECOND
        deadline, outcomes, failed = time.monotonic() + allowed, dict[LocalRank, Outcome](), False
        while running := [rank for local_rank, rank in self._ranks.items() if local_rank not in outcomes]:
            if time.monotonic() >= deadline or self._supervisor.interruption("", None):
                return outcomes | self._give_up(check, running, None if failed else allowed)
            for rank in self._supervisor.wait(running):
                if (messages := self._receive(rank)) is None:
                    messages = [self._outcome(check.name, rank.local_rank, "crashed", "the rank died without a word")]
                for message in messages:
                    if isinstance(message, Reading):
                        self._write(message, number)
                        deadline = deadline if failed else time.monotonic() + allowed
                    elif isinstance(message, Outcome):
                        outcomes[rank.local_rank] = message
                        if (
                            not has_finished(message) and not isinstance(check, PairCheck) and not failed
                        ):  # Rails are apart.
                            deadline, failed = time.monotonic() + GRACE_SECONDS, True
        return outcomes

    def _give_up(self, check: Check[Any], ranks: Sequence[_Rank], allowed: float | None) -> dict[LocalRank, Outcome]:
        if self._supervisor.interruption("", None):
            return {
                r.local_rank: outcome
                for r in ranks
                if (outcome := self._supervisor.interruption(check.name, r.local_rank))
            }
        if allowed is None:
            why = "ended because another rank on the node had failed"
            return {rank.local_rank: self._outcome(check.name, rank.local_rank, "cancelled", why) for rank in ranks}
        stacks = self._supervisor.stacks({rank.local_rank: rank.family.pid for rank in ranks if rank.family})
        frozen, late = "the rank is frozen: it does not even react to a signal", f"no progress for {allowed:g} s"
        return {
            local_rank: Outcome(check=check.name, local_rank=local_rank, state="timeout", detail=late, trace=stack)
            if (stack := stacks.get(local_rank))
            else self._outcome(check.name, local_rank, "crashed", frozen)
            for local_rank in (rank.local_rank for rank in ranks)
        }

    def _fork(self, order: int, local_rank: LocalRank) -> _Rank:
        ours, theirs = socket.socketpair()
        with theirs:
            fork_server.order(self._orders, order, theirs)
        return _Rank(local_rank, Channel(ours))

    def _receive(self, rank: _Rank) -> list[Message] | None:
        messages = rank.channel.receive()
        for message in messages or ():
            if isinstance(message, Hello):
                rank.family = processes.ProcessTree(message.pid)
                self._supervisor.children.add(rank.family)
        return messages

    def _write(self, result: Reading | Outcome, number: int | None) -> None:
        self._supervisor.journal.write(replace(result, round=number))

    def _outcome(self, check: str, local_rank: LocalRank, state: State, detail: str) -> Outcome:
        trace = self._nursery.output_tail() if state == "crashed" else ""
        return Outcome(check=check, local_rank=local_rank, state=state, detail=detail, trace=trace)

    def _nccl_log(self, local_rank: LocalRank) -> Path:
        return self._supervisor.scratch / f"nccl-{self.generation}-{local_rank}.log"


def has_finished(outcome: Outcome) -> bool:
    return outcome.state in ("done", "skipped")
