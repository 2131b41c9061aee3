"""This node's part of the fabric stage: its own checks, and then the rounds in which it meets others."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks import collectives, peer_copies
from gpu_probe._checks.spec import NEEDS_WHOLE_GPUS, Check
from gpu_probe._engine.board import Board
from gpu_probe._engine.crew import Bout, Crew, has_finished
from gpu_probe._engine.supervisor import Supervisor
from gpu_probe._judge import across, groups
from gpu_probe._judge.collective import is_stranded
from gpu_probe._records import Arrival, Finding, Meeting, Outcome, Round, Turn
from gpu_probe._system import addresses, slurm, sysfs
from gpu_probe._traffic import Seat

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


def run(supervisor: Supervisor, crew: Crew, checks: Sequence[Check[Any]], cue: Path | None) -> list[Finding]:
    """Ends with an outcome on record for each check. Returns what the other nodes' records show of this one."""
    return _Part(supervisor, crew, checks, cue).run()


class _Part:
    def __init__(self, supervisor: Supervisor, crew: Crew, checks: Sequence[Check[Any]], cue: Path | None) -> None:
        self._supervisor, self._crew, self._checks, self._cue = supervisor, crew, checks, cue
        self._node, self._devices = supervisor.journal.node, supervisor.records().devices
        self._timed = supervisor.config.backend == "nccl" and self._devices.slots <= len(self._devices.gpus)
        self._port = 0
        self._why_not: Outcome | None = None
        """The outcome of every further check, once the node cannot go on."""

    def run(self) -> list[Finding]:
        supervisor = self._supervisor
        supervisor.journal.longest_quiet = min(supervisor.journal.longest_quiet, supervisor.config.fabric.patience / 4)
        self._get_ready()
        for check in (check for check in self._checks if not check.meets_other_nodes):
            self._run_own(check)
        if len(supervisor.plan.roster.nodes) > 1:
            self._crew.dismiss()
        supervisor.journal.write(self._arrival())

        shared, board = [check for check in self._checks if check.meets_other_nodes], Board(supervisor)
        while (
            (current := board.next_round() if shared else None) and current.purpose and self._node not in current.gone
        ):
            if meeting := next((meeting for meeting in current.meetings if self._node in meeting.nodes), None):
                self._take_turn(current, meeting)
        self._crew.dismiss()
        for check in shared:
            given_up = _GIVEN_UP if current and self._node in current.gone else None
            ending = supervisor.interruption("", None) or given_up or self._why_not
            supervisor.leave_out(check, ending or Outcome(check="", state="done"))
            self._why_not = self._why_not and self._after(self._why_not)
        manifest = supervisor.plan.attempt.manifest
        return list(across.own_share(manifest, current, shared, supervisor.records())) if manifest.nodes[1:] else []

    def _get_ready(self) -> None:
        if not self._devices.slots:
            self._why_not = _LEFT_OUT
        elif any(gpu.is_slice for gpu in self._devices.gpus):
            self._why_not = Outcome(check="", state="skipped", detail=NEEDS_WHOLE_GPUS)
        elif isinstance(opened := self._crew.open_store(), int):
            self._port = opened
        else:
            self._why_not = opened

    def _run_own(self, check: Check[Any]) -> None:
        supervisor, gpus = self._supervisor, self._devices.gpus
        if why := supervisor.interruption("", None) or self._why_not:
            supervisor.leave_out(check, why)
            self._why_not = self._after(why)
        else:
            self._announce(check)
            if check.scope == "node-ranks":
                self._crew.measure(check, self._own_bout())
            else:
                for among in peer_copies.batches(len(gpus)):
                    if not all(map(has_finished, self._crew.measure(check, Bout({None: None}, gpus, among=among)))):
                        break
                self._crew.dismiss()
            parts = groups.own_group(check, supervisor.records()).values()
            stalled = check is collectives.CHECK and any(part.state != "done" for part in parts)
            self._why_not = _LEFT_OUT if stalled or self._crew.is_stuck else None
        supervisor.log_findings(check)

    @staticmethod
    def _after(why: Outcome) -> Outcome:
        """A problem is told once."""
        return why if has_finished(why) else _LEFT_OUT

    def _own_bout(self) -> Bout:
        slots, key = self._devices.slots, f"own-{self._crew.generation}"
        seat = Seat(rank=0, size=slots, nodes=1, key=key, hosts=(), port=self._port, slots=slots, timed=self._timed)
        return Bout({slot: replace(seat, rank=slot) for slot in range(slots)}, self._devices.gpus)

    def _arrival(self) -> Arrival:
        records = self._supervisor.records()
        miscounts = groups.has_wrong_values(groups.own_group(collectives.CHECK, records))
        if miscounts and len(self._supervisor.plan.roster.nodes) > 1:
            self._why_not = _LEFT_OUT  # Its partners would see wrong values too.
        stock = records.inventory
        models = sorted({str(gpu.name) for gpu in self._devices.gpus})
        return Arrival(
            fit=not self._why_not,
            hosts=addresses.names(),
            port=self._port,
            timed=self._timed,
            hardware=", ".join([stock.machine if stock else "", *models, f"{self._devices.slots} ranks"]),
            switch=slurm.leaf_switch(),
            nvlink_domain=stock.nvlink_domain if stock else None,
            adapters=sysfs.adapters(),
        )

    def _take_turn(self, current: Round, meeting: Meeting) -> None:
        assert current.purpose
        position, in_pairs = meeting.nodes.index(self._node), current.purpose != "all"
        partner = meeting.nodes[1 - position] if in_pairs else None
        bout = self._bout(current, meeting, position) if len(meeting.nodes) > 1 else self._own_bout()
        outcomes: list[Outcome] = []
        for check in (check for check in self._checks if check.scope == ("pairs" if in_pairs else "all-ranks")):
            if all(map(has_finished, outcomes)):
                self._announce(check, f"round {current.number}, with {partner}" if partner else "")
                outcomes += self._crew.measure(check, bout, current.number)
        self._crew.dismiss()
        if self._supervisor.plan.attempt.round(current.number + 1):
            return  # The others have gone on. That it waited for them in vain says nothing about a link.
        fit = not self._crew.is_stuck and all(has_finished(outcome) or is_stranded(outcome) for outcome in outcomes)
        turn = Turn(round=current.number, purpose=current.purpose, fit=fit, nodes=len(meeting.nodes), partner=partner)
        self._supervisor.journal.write(replace(turn, first_rank=0 if in_pairs else sum(meeting.slots[:position])))

    def _bout(self, current: Round, meeting: Meeting, position: int) -> Bout:
        first, rails = sum(meeting.slots[:position]), min(meeting.slots)
        seat = Seat(
            rank=position,
            size=2,
            nodes=len(meeting.nodes),
            key=f"round-{current.number}",
            hosts=meeting.hosts,
            port=meeting.port,
            slots=self._devices.slots,
            timed=meeting.timed,
        )
        if current.purpose == "all":
            everyone = replace(seat, size=sum(meeting.slots))
            return Bout({slot: replace(everyone, rank=first + slot) for slot in range(seat.slots)}, self._devices.gpus)
        seats = {rail: replace(seat, key=f"{seat.key}/{rail}", beside=rails) for rail in range(rails)}
        env = {"NCCL_MNNVL_ENABLE": "0"} if current.purpose == "adapters" else {}
        return Bout(dict(seats.items()), self._devices.gpus, env)

    def _announce(self, check: Check[Any], detail: str = "") -> None:
        self._supervisor.announce(check, detail)
        if self._cue:
            self._cue.write_text(check.name)
