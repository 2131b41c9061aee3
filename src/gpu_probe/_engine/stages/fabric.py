"""This node's part of the fabric stage: its own checks, and then the rounds in which it meets others."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks.fabric import across_nodes, groups
from gpu_probe._engine.crew import Crew, WorkerSpec, has_finished
from gpu_probe._engine.round_coordinator import RoundCoordinator
from gpu_probe._engine.supervisor import Supervisor
from gpu_probe._model.check import NEEDS_WHOLE_GPUS, Check, GroupCheck
from gpu_probe._model.records import Finding, NodeReady, Outcome, Rendezvous, Round, RoundDone
from gpu_probe._model.traffic import RankInfo
from gpu_probe._platform import addresses, sysfs
from gpu_probe._rules.outcomes import is_secondary_failure
from gpu_probe._slurm import slurm_env

log = logging.getLogger(__name__)

_LEFT_OUT = Outcome(
    check="", state="skipped", cause="node-left-out", detail="left out, because of an earlier problem on the node"
)
_GIVEN_UP = Outcome(
    check="",
    state="blocked",
    detail="the other nodes went on without it, as it came too late or was silent for too long",
    action="Run again. If containers are slow to start, raise --distributed-timeout-minutes.",
)


def run(supervisor: Supervisor, crew: Crew, checks: Sequence[Check[Any]], phase_file: Path | None) -> list[Finding]:
    """Ends with an outcome on record for each check. Returns what the other nodes' records show of this one."""
    return _Part(supervisor, crew, checks, phase_file).run()


class _Part:
    def __init__(
        self, supervisor: Supervisor, crew: Crew, checks: Sequence[Check[Any]], phase_file: Path | None
    ) -> None:
        self._supervisor, self._crew, self._checks, self._phase_file = supervisor, crew, checks, phase_file
        self._node, self._devices = supervisor.journal.node, supervisor.records().devices
        self._timed = supervisor.config.backend == "nccl" and self._devices.local_size <= len(self._devices.gpus)
        self._port = 0
        self._why_not: Outcome | None = None
        """The outcome of every further check, once the node cannot go on."""

    def run(self) -> list[Finding]:
        supervisor = self._supervisor
        supervisor.journal.longest_quiet = min(
            supervisor.journal.longest_quiet, supervisor.config.fabric.timeout_seconds / 4
        )
        self._get_ready()
        for check in self._checks:
            if isinstance(check, GroupCheck) and not check.meets_other_nodes:
                self._run_own(check)
        if len(supervisor.plan.node_list.nodes) > 1:
            self._crew.terminate()
        supervisor.journal.write(self._arrival())

        shared, board = [check for check in self._checks if check.meets_other_nodes], RoundCoordinator(supervisor)
        while (
            (current := board.next_round() if shared else None) and current.purpose and self._node not in current.gone
        ):
            if meeting := next((meeting for meeting in current.meetings if self._node in meeting.nodes), None):
                self._take_turn(current, meeting)
        self._crew.terminate()
        for check in shared:
            given_up = _GIVEN_UP if current and self._node in current.gone else None
            ending = supervisor.interruption("", None) or given_up or self._why_not
            supervisor.leave_out(check, ending or Outcome(check="", state="done"))
            self._why_not = self._why_not and self._after(self._why_not)
        manifest = supervisor.plan.attempt.manifest
        return (
            list(across_nodes.own_share(manifest, current, shared, supervisor.records())) if manifest.nodes[1:] else []
        )

    def _get_ready(self) -> None:
        if not self._devices.local_size:
            self._why_not = _LEFT_OUT
        elif any(gpu.is_slice for gpu in self._devices.gpus):
            self._why_not = Outcome(check="", state="skipped", detail=NEEDS_WHOLE_GPUS)
        elif isinstance(opened := self._crew.open_store(), int):
            self._port = opened
        else:
            self._why_not = opened

    def _run_own(self, check: GroupCheck[Any]) -> None:
        supervisor, gpus = self._supervisor, self._devices.gpus
        if why := supervisor.interruption("", None) or self._why_not:
            supervisor.leave_out(check, why)
            self._why_not = self._after(why)
        else:
            self._announce(check)
            if not check.gpu_sets:
                self._crew.measure(check, self._own_spec())
            else:
                for among in check.gpu_sets(len(gpus)):
                    if not all(
                        map(has_finished, self._crew.measure(check, WorkerSpec({None: None}, gpus, among=among)))
                    ):
                        break
                self._crew.terminate()
            stalled = groups.ends_the_stage(check, supervisor.records())
            self._why_not = _LEFT_OUT if stalled or self._crew.is_stuck else None
        supervisor.log_findings(check)

    @staticmethod
    def _after(why: Outcome) -> Outcome:
        """A problem is told once."""
        return why if has_finished(why) else _LEFT_OUT

    def _own_spec(self) -> WorkerSpec:
        local_size, key = self._devices.local_size, f"own-{self._crew.generation}"
        rank_info = RankInfo(
            rank=0,
            size=local_size,
            nodes=1,
            key=key,
            hosts=(),
            port=self._port,
            local_size=local_size,
            timed=self._timed,
        )
        return WorkerSpec(
            {local_rank: replace(rank_info, rank=local_rank) for local_rank in range(local_size)}, self._devices.gpus
        )

    def _arrival(self) -> NodeReady:
        records = self._supervisor.records()
        miscounts = groups.has_wrong_collectives(records)
        if miscounts and len(self._supervisor.plan.node_list.nodes) > 1:
            self._why_not = _LEFT_OUT  # Its partners would see wrong values too.
        inventory = records.inventory
        models = sorted({str(gpu.name) for gpu in self._devices.gpus})
        return NodeReady(
            fit=not self._why_not,
            hosts=addresses.names(),
            port=self._port,
            timed=self._timed,
            hardware=", ".join([inventory.machine if inventory else "", *models, f"{self._devices.local_size} ranks"]),
            switch=slurm_env.leaf_switch(),
            nvlink_domain=inventory.nvlink_domain if inventory else None,
            adapters=sysfs.adapters(),
        )

    def _take_turn(self, current: Round, meeting: Rendezvous) -> None:
        assert current.purpose
        position, in_pairs = meeting.nodes.index(self._node), current.purpose != "all"
        partner = meeting.nodes[1 - position] if in_pairs else None
        spec = self._spec(current, meeting, position) if len(meeting.nodes) > 1 else self._own_spec()
        outcomes: list[Outcome] = []
        for check in self._checks:
            is_due = (
                check.name == current.check if in_pairs else isinstance(check, GroupCheck) and check.meets_other_nodes
            )
            if is_due and all(map(has_finished, outcomes)):
                self._announce(check, f"round {current.number}, with {partner}" if partner else "")
                outcomes += self._crew.measure(check, spec, current.number)
        self._crew.terminate()
        if self._supervisor.plan.attempt.round(current.number + 1):
            return  # The others have gone on. That it waited for them in vain says nothing about a link.
        fit = not self._crew.is_stuck and all(
            has_finished(outcome) or is_secondary_failure(outcome) for outcome in outcomes
        )
        turn = RoundDone(
            round=current.number, purpose=current.purpose, fit=fit, nodes=len(meeting.nodes), partner=partner
        )
        turn = replace(turn, check=current.check) if current.check else turn
        self._supervisor.journal.write(replace(turn, first_rank=0 if in_pairs else sum(meeting.local_size[:position])))

    def _spec(self, current: Round, meeting: Rendezvous, position: int) -> WorkerSpec:
        first, rails = sum(meeting.local_size[:position]), min(meeting.local_size)
        rank_info = RankInfo(
            rank=position,
            size=2,
            nodes=len(meeting.nodes),
            key=f"round-{current.number}",
            hosts=meeting.hosts,
            port=meeting.port,
            local_size=self._devices.local_size,
            timed=meeting.timed,
        )
        if current.purpose == "all":
            everyone = replace(rank_info, size=sum(meeting.local_size))
            return WorkerSpec(
                {local_rank: replace(everyone, rank=first + local_rank) for local_rank in range(rank_info.local_size)},
                self._devices.gpus,
            )
        rank_infos = {rail: replace(rank_info, key=f"{rank_info.key}/{rail}", beside=rails) for rail in range(rails)}
        env = {"NCCL_MNNVL_ENABLE": "0"} if current.purpose == "adapters" else {}
        return WorkerSpec(dict(rank_infos.items()), self._devices.gpus, env)

    def _announce(self, check: Check[Any], detail: str = "") -> None:
        self._supervisor.announce(check, detail)
        if self._phase_file:
            self._phase_file.write_text(check.name)
