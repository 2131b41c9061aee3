"""How the nodes agree on each round, through the run folder, with no node that the others depend on.

Every node waits for the round's file. A few also follow the others' records, and write it once all have finished or
fallen silent. The first to write it decides.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, wait

from gpu_probe import _checks
from gpu_probe._checks.fabric import scheduler
from gpu_probe._engine.supervisor import Supervisor
from gpu_probe._model.check import Monitor
from gpu_probe._model.records import Alive, Ended, NodeReady, Reading, Record, Round, RoundDone
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._slurm import slurm_env
from gpu_probe._slurm.hostlists import fold_hosts

log = logging.getLogger(__name__)

_ALL_PLAN_UP_TO, _PLANNERS = 16, 3
_LOOKS_A_SECOND = 1000  # By all nodes together at the round's file, and by each planner at records.
_LEAST_SILENCE = 15  # A healthy supervisor can be this long in ending a process.
_SECONDS_TO_SPARE = 300


class RoundCoordinator:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._attempt = supervisor, supervisor.plan.attempt
        self._config, self._nodes = supervisor.plan.node_list.config, supervisor.plan.node_list.nodes
        self._silence = max(self._config.fabric.timeout_seconds, _LEAST_SILENCE)
        self._rounds: list[Round] = []
        self._records: dict[str, list[Record]] = defaultdict(list)
        self._offsets: dict[str, int] = defaultdict(int)
        self._sweep_ends = math.inf
        self._checks = _checks.planned(self._attempt.manifest, "fabric")

    def next_round(self) -> Round | None:
        """None if the stage is interrupted."""
        number, began, look_at = len(self._rounds) + 1, time.monotonic(), 0.0
        gone = set(self._rounds[-1].gone if self._rounds else ())
        plan_from = began + self._delay([node for node in self._nodes if node not in gone])
        heard: dict[str, float] | None = None
        while not self._supervisor.interruption("", None):
            if (now := time.monotonic()) >= look_at:
                look_at = now + len(self._nodes) / _LOOKS_A_SECOND
                if agreed := self._attempt.round(number):
                    return self._adopt(agreed)
                if now >= plan_from:
                    heard = dict.fromkeys(self._awaited(), now) if heard is None else heard
                    gone |= self._listen(heard, number - 1)
                    if not heard:
                        return self._adopt(self._attempt.agree_on_round(self._propose(gone)))
            self._supervisor.wait([])
        return None

    def _delay(self, present: Sequence[str]) -> float:
        """Before this node plans too. The planners are far apart, and if all are lost ever more nodes step in."""
        position, apart = present.index(self._supervisor.journal.node), math.ceil(len(present) / _PLANNERS)
        if len(present) <= _ALL_PLAN_UP_TO or position % apart == 0:
            return 0
        return self._silence * (3 + math.log2(position))

    def _awaited(self) -> Sequence[str]:
        return (
            [node for meeting in self._rounds[-1].meetings for node in meeting.nodes] if self._rounds else self._nodes
        )

    def _listen(self, heard: dict[str, float], number: int) -> set[str]:
        """Takes those that have finished out of `heard`, and those that never will, which it returns."""
        gone = set()
        for node in list(heard):
            if self._read(node):
                heard[node] = time.monotonic()
            last = self._records[node][::-1]
            if any(
                isinstance(r, RoundDone) and r.round == number if number else isinstance(r, NodeReady) for r in last
            ):
                del heard[node]
            elif time.monotonic() - heard[node] > self._silence or (last and isinstance(last[0], Ended)):
                del heard[node]
                gone.add(node)
        return gone

    def _read(self, node: str) -> bool:
        records, self._offsets[node] = self._attempt.read_on("fabric", node, self._offsets[node])
        monitors = {check.name for check in self._checks if isinstance(check, Monitor)}
        for record in records:
            if not isinstance(record, Alive) and not (isinstance(record, Reading) and record.check in monitors):
                self._records[node].append(record)
        self._supervisor.journal.beat()
        return bool(records)

    def _propose(self, gone: set[str]) -> Round:
        for node in self._nodes:  # A node that has only now begun to plan has missed the earlier rounds.
            self._read(node)
        nodes = [NodeRecords(node, self._records[node]) for node in self._nodes]
        may_sweep = time.monotonic() < self._sweep_ends
        facts = self._attempt.manifest, self._checks, self._config, nodes, self._rounds, gone, may_sweep
        with ThreadPoolExecutor(1) as aside:  # Among thousands it takes so long that this node would seem silent.
            proposal = aside.submit(scheduler.next_round, *facts)
            while wait([proposal], timeout=1).not_done:
                self._supervisor.journal.beat()
        return proposal.result()

    def _adopt(self, agreed: Round) -> Round:
        if lost := set(agreed.gone) - set(self._rounds[-1].gone if self._rounds else ()):
            log.info("fabric: going on without %s", fold_hosts(lost))
        if agreed.sweep and self._sweep_ends == math.inf:
            self._sweep_ends = time.monotonic() + self._budget()
        self._rounds.append(agreed)
        return agreed

    def _budget(self) -> float:
        """Less than the config's, if what comes after would not fit into the job."""
        left = slurm_env.seconds_left()
        spare = _SECONDS_TO_SPARE + sum(check.load_seconds(self._config) for check in self._checks)
        return min(self._config.fabric.pairs_budget, math.inf if left is None else max(left - spare, left / 4))
