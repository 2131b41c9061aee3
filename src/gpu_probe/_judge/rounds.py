"""Reads the fabric stage's rounds back out of the nodes' records."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from gpu_probe._checks import links, node_bandwidth
from gpu_probe._conclusions import Link
from gpu_probe._config import Config
from gpu_probe._fabric import grading
from gpu_probe._fabric.grading import Place, Trial
from gpu_probe._fabric.inference import Diagnosis, diagnose
from gpu_probe._judge.groups import Group, Part, own_group
from gpu_probe._judge.records import NodeRecords
from gpu_probe._records import Arrival, Outcome, Purpose, Reading, Turn
from gpu_probe._traffic import Route, timing_of

PATHS: tuple[Purpose, ...] = ("adapters", "nvlink")

_Key = tuple[str, int, str, int]
"""Node, round, check and slot."""


class Rounds:
    def __init__(self, config: Config, nodes: Sequence[NodeRecords]) -> None:
        self.config = config
        self.arrivals = {records.node: arrival for records in nodes for arrival in records.all(Arrival)}
        self.nodes = {records.node: records for records in nodes if records.node in self.arrivals}
        self.turns = {(turn.round, node): turn for node, records in self.nodes.items() for turn in records.all(Turn)}
        self._readings: dict[_Key, list[Reading]] = defaultdict(list)
        self._outcomes: dict[_Key, Outcome] = {}
        self._parts: dict[_Key, Part] = {}
        self._known_routes: dict[tuple[str, int], list[Route]] = {}
        self._users: dict[tuple[str, int], Counter[str]] = {}
        for node, records in self.nodes.items():
            for result in (*records.all(Reading), *records.all(Outcome)):
                if result.round is not None and result.slot is not None:
                    key = node, result.round, result.check, result.slot
                    if isinstance(result, Reading):
                        self._readings[key].append(result)
                    elif isinstance(result, Outcome):
                        self._outcomes[key] = result

    @functools.cached_property
    def fit(self) -> set[str]:
        """Those with no problem of their own."""
        unfit = {node for (_, node), turn in self.turns.items() if not turn.fit}
        return {node for node, arrival in self.arrivals.items() if arrival.fit} - unfit

    @functools.cached_property
    def lines(self) -> grading.Lines:
        if self.config.backend == "gloo":
            return grading.REHEARSED
        return grading.JUDGED if all(each.timed for each in self.arrivals.values() if each.fit) else grading.UNTIMED

    @functools.cached_property
    def places(self) -> dict[Purpose, dict[str, Place]]:
        arrivals = {node: arrival for node, arrival in self.arrivals.items() if arrival.fit}
        joined = Counter(arrival.nvlink_domain for arrival in arrivals.values() if self.config.backend == "nccl")
        return {
            "adapters": {node: Place(arrival.hardware, arrival.switch) for node, arrival in arrivals.items()},
            "nvlink": {
                node: Place(arrival.hardware, domain=arrival.nvlink_domain)
                for node, arrival in arrivals.items()
                if arrival.nvlink_domain and joined[arrival.nvlink_domain] > 1
            },
        }

    @functools.cached_property
    def trials(self) -> dict[Purpose, list[Trial]]:
        found: dict[Purpose, list[Trial]] = {path: [] for path in PATHS}
        for (number, node), turn in sorted(self.turns.items()):
            both = (number, turn.partner) in self.turns
            if turn.partner in self.places.get(turn.purpose, ()) and turn.partner and (node < turn.partner or not both):
                first, second = sorted((node, turn.partner))
                found[turn.purpose] += self._trials(number, (first, second))
        return found

    @functools.cached_property
    def diagnoses(self) -> dict[Purpose, Diagnosis]:
        return {path: diagnose(self.places[path], self.trials[path], self.lines) for path in PATHS}

    def links(self) -> Iterator[Link]:
        for path in PATHS:
            latest = {trial.pair: trial.round for trial in self.trials[path]}
            rates = defaultdict(list)
            for trial in (trial for trial in self.trials[path] if trial.round == latest[trial.pair]):
                rates[trial.pair].append(0 if trial.wrong else trial.gbps or 0)
            for pair, own in rates.items():
                yield Link(nodes=pair, path=path, gbps=float(f"{min(own):.4g}") or None)

    def part(self, node: str, number: int, check: str, slot: int) -> Part:
        key = node, number, check, slot
        if key not in self._parts:
            self._parts[key] = Part.of(self.nodes[node], slot, self._readings.get(key, ()), self._outcomes.get(key))
        return self._parts[key]

    def within(self, node: str) -> float | None:
        """The bus bandwidth among the node's own GPUs."""
        timed = timing_of(own_group(node_bandwidth.CHECK, self.nodes[node])[0].seen)
        return max(timed.top_gbps) if timed else None

    def end(self, node: str, trial: Trial) -> Part:
        return self.part(node, trial.round, links.CHECK.name, trial.rail)

    def route(self, node: str, trial: Trial) -> Route:
        return self._routes(node, trial.round)[trial.rail]

    def users(self, node: str, number: int) -> Counter[str]:
        """How many of the node's rails went through each port, in that round."""
        if (node, number) not in self._users:
            self._users[node, number] = Counter(port for route in self._routes(node, number) for port in route.ports)
        return self._users[node, number]

    def _routes(self, node: str, number: int) -> list[Route]:
        if (node, number) not in self._known_routes:
            ends = (self.part(node, number, links.CHECK.name, rail) for rail in range(self.nodes[node].devices.slots))
            self._known_routes[node, number] = [next((s.route for s in end.seen if s.route), Route()) for end in ends]
        return self._known_routes[node, number]

    def rail_problems(self) -> Iterator[Part]:
        for (node, number, check, slot), outcome in self._outcomes.items():
            if check == links.CHECK.name and outcome.state != "done":
                yield self.part(node, number, check, slot)

    def tries(self) -> list[int]:
        """The rounds in which all nodes were one group."""
        return sorted({number for (number, _), turn in self.turns.items() if turn.purpose == "all"})

    def group(self, number: int, check: str) -> tuple[Group, bool]:
        """And whether every node of it saw the round through."""
        turns = {node: self.turns[number, node] for node in self.nodes if (number, node) in self.turns}
        group = {
            turn.first_rank + slot: self.part(node, number, check, slot)
            for node, turn in turns.items()
            for slot in range(self.nodes[node].devices.slots)
        }
        return group, all(turn.nodes == len(turns) for turn in turns.values())

    def all_finished(self, number: int) -> bool:
        turns = [turn for (each, _), turn in self.turns.items() if each == number]
        states = {outcome.state for (_, each, _, _), outcome in self._outcomes.items() if each == number}
        return bool(turns) and turns[0].nodes == len(turns) and states <= {"done", "skipped"}

    def _trials(self, number: int, pair: tuple[str, str]) -> Iterator[Trial]:
        for rail in range(min(self.nodes[node].devices.slots for node in pair)):
            ends = [self.part(node, number, links.CHECK.name, rail) for node in pair]
            timed = [timing_of(end.seen) for end in ends if end.state == "done"]
            gbps = min(max(each.top_gbps) for each in timed if each) if len(timed) == 2 and all(timed) else None
            wrong = any(end.example for end in ends)
            # With a node that died or had a problem of its own, a stall says nothing about the link.
            says_nothing = any((number, end.records.node) not in self.turns or end.own_problem for end in ends)
            if gbps or wrong or not says_nothing:
                yield Trial(number, pair, rail, gbps, wrong)
