"""Lets the nodes agree on each round of the fabric stage through the run folder. No node is a single point of failure.

Every node waits for the round's file. A few nodes, the planners, also follow the others' records. They write the file
once all nodes have finished the last round or fallen silent. The first planner to write it decides.
"""

import logging
import math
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
_POLLS_PER_SECOND = 1000  # This limits all nodes' polls of the round's file, and each planner's reads of records.
_MIN_SILENCE = 15  # A healthy supervisor can need this many seconds to terminate a process.
_SECONDS_TO_SPARE = 300


class RoundCoordinator:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._attempt, self._clock = supervisor, supervisor.plan.attempt, supervisor.clock
        self._config, self._nodes = supervisor.plan.node_list.config, supervisor.plan.node_list.nodes
        self._silence = max(self._config.fabric.timeout_seconds, _MIN_SILENCE)
        self._rounds: list[Round] = []
        self._records: dict[str, list[Record]] = defaultdict(list)
        self._offsets: dict[str, int] = defaultdict(int)
        self._sweep_ends = math.inf
        self._checks = _checks.planned(self._attempt.manifest, "fabric")

    def next_round(self) -> Round | None:
        """Waits for the next round and returns it, or returns None if the stage is interrupted."""
        number, began, poll_at = len(self._rounds) + 1, self._clock.monotonic(), 0.0
        gone = set(self._rounds[-1].gone if self._rounds else ())
        plan_from = began + self._delay([node for node in self._nodes if node not in gone])
        last_seen: dict[str, float] | None = None
        while not self._supervisor.interruption():
            if (now := self._clock.monotonic()) >= poll_at:
                poll_at = now + len(self._nodes) / _POLLS_PER_SECOND
                if agreed := self._attempt.round(number):
                    return self._adopt(agreed)
                if now >= plan_from:
                    last_seen = dict.fromkeys(self._awaited(), now) if last_seen is None else last_seen
                    gone |= self._follow_records(last_seen, number - 1)
                    if not last_seen:
                        return self._adopt(self._attempt.agree_on_round(self._propose(gone)))
            self._supervisor.wait()
        return None

    def _delay(self, present: Sequence[str]) -> float:
        """Returns the seconds after which this node plans too.

        The planners are far apart in the node list. If all of them are lost, more and more nodes take over.
        """
        position, apart = present.index(self._supervisor.journal.node), math.ceil(len(present) / _PLANNERS)
        if len(present) <= _ALL_PLAN_UP_TO or position % apart == 0:
            return 0
        return self._silence * (3 + math.log2(position))

    def _awaited(self) -> Sequence[str]:
        return [node for group in self._rounds[-1].groups for node in group.nodes] if self._rounds else self._nodes

    def _follow_records(self, last_seen: dict[str, float], number: int) -> set[str]:
        """Removes from `last_seen` the nodes that have finished round `number` or never will. Returns the latter."""
        gone = set()
        for node in list(last_seen):
            if self._read(node):
                last_seen[node] = self._clock.monotonic()
            last = self._records[node][::-1]
            if any(
                isinstance(r, RoundDone) and r.round == number if number else isinstance(r, NodeReady) for r in last
            ):
                del last_seen[node]
            elif self._clock.monotonic() - last_seen[node] > self._silence or (last and isinstance(last[0], Ended)):
                del last_seen[node]
                gone.add(node)
        return gone

    def _read(self, node: str) -> bool:
        records, self._offsets[node] = self._attempt.read_new_records("fabric", node, self._offsets[node])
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
        may_sweep = self._clock.monotonic() < self._sweep_ends
        facts = self._attempt.manifest, self._checks, self._config, nodes, self._rounds, gone, may_sweep
        # With thousands of nodes, planning takes so long that this node would seem silent without its heartbeats.
        with ThreadPoolExecutor(1) as executor:
            proposal = executor.submit(scheduler.next_round, *facts)
            while wait([proposal], timeout=1).not_done:
                self._supervisor.journal.beat()
        return proposal.result()

    def _adopt(self, agreed: Round) -> Round:
        if lost := set(agreed.gone) - set(self._rounds[-1].gone if self._rounds else ()):
            log.log(
                logging.INFO if self._supervisor.speaks_for_the_job else logging.DEBUG,
                "fabric: going on without %s",
                fold_hosts(lost),
            )
        if agreed.sweep and self._sweep_ends == math.inf:
            self._sweep_ends = self._clock.monotonic() + self._budget()
        self._rounds.append(agreed)
        return agreed

    def _budget(self) -> float:
        """Returns the seconds for trying all pairs: `fabric.pairs_budget`, or less if the job's time limit is near."""
        left = slurm_env.seconds_left()
        spare = _SECONDS_TO_SPARE + sum(check.load_seconds(self._config) for check in self._checks)
        return min(self._config.fabric.pairs_budget, math.inf if left is None else max(left - spare, left / 4))
