"""Reads the fabric stage's rounds back out of the nodes' records."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpu_probe import _parts
from gpu_probe._checks import CHECKS, links, node_bandwidth, validity
from gpu_probe._checks.ports import is_named
from gpu_probe._conclusions import Link
from gpu_probe._config import Config
from gpu_probe._fabric import grading
from gpu_probe._fabric.grading import Place, Trial
from gpu_probe._fabric.inference import Diagnosis, diagnose
from gpu_probe._fabric.kinds import Build, kinds
from gpu_probe._judge.groups import Group, Part, own_group
from gpu_probe._judge.records import NodeRecords
from gpu_probe._quantities import MOST_RAIL_GBPS
from gpu_probe._records import Adapter, Arrival, Finding, Outcome, Purpose, Reading, Transport, Turn
from gpu_probe._traffic import Route, timing_of

PATHS: tuple[Purpose, ...] = ("adapters", "nvlink")
_RDMA = ("InfiniBand", "RoCE", "EFA")
_MOST_OF_A_PORTS_RATE = 2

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
        kind = kinds({node: self._build(node) for node in arrivals})
        places = {node: Place(kind[node], rails=self.nodes[node].devices.slots) for node in arrivals}
        return {
            "adapters": {node: places[node]._replace(switch=arrival.switch) for node, arrival in arrivals.items()},
            "nvlink": {
                node: places[node]._replace(domain=arrival.nvlink_domain)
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

    @functools.cached_property
    def best(self) -> dict[Purpose, dict[str, dict[int, Trial]]]:
        """By path, node and rail: the fastest trial that got through."""
        found: dict[Purpose, dict[str, dict[int, Trial]]] = {path: {} for path in PATHS}
        for path, trials in self.trials.items():
            for trial in trials:
                for own in (found[path].setdefault(node, {}) for node in trial.pair if trial.gbps):
                    own[trial.rail] = max(trial, own.get(trial.rail, trial), key=lambda each: each.gbps or 0)
        return found

    def rdma(self, node: str) -> list[Adapter]:
        """Where the site names its ports, the others may serve storage or the NVSwitches."""
        named, adapters = self.config.limits.ports, self.arrivals[node].adapters
        return [each for each in adapters if each.kind in _RDMA and (not named or is_named(each.name, named))]

    def transport(self, node: str, path: Purpose) -> Transport:
        """What the node's rails should go over. It is an error of its own if NCCL took a slower way."""
        if self.config.backend == "gloo":
            return "gloo"
        return "nvlink" if path == "nvlink" else "rdma" if self.rdma(node) else "socket"

    def is_alone_with_its_gpus(self, node: str) -> bool:
        models = self._build(node).gpu_models
        return all(self._build(other).gpu_models != models for other in self.arrivals if other != node)

    def _build(self, node: str) -> Build:
        arrival, devices = self.arrivals[node], self.nodes[node].devices
        models = frozenset(gpu.name for gpu in devices.gpus)
        return Build(arrival.hardware, models, devices.slots, self.rdma(node) or arrival.adapters)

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
            readings, outcome = self._readings.get(key, ()), self._outcomes.get(key)
            self._parts[key] = Part.of(self.nodes[node], CHECKS[check], slot, readings, outcome)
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

    def rail_problems(self) -> Iterator[Finding]:
        """Yields what went wrong at one end of a rail, and says nothing about the link."""
        yield from (replace(problem, parts=_parts.rails([key[2]])) for key, problem in self._rail_problems.items())

    @functools.cached_property
    def _rail_problems(self) -> dict[tuple[str, int, int], Finding]:
        """By node, round and rail. A node that has finished a round owes a result for each rail of the pair."""
        ends = [(node, number, rail) for node, number, check, rail in self._outcomes if check == links.CHECK.name]
        for (number, node), turn in self.turns.items():
            if turn.partner in self.nodes:
                rails = min(self.nodes[each].devices.slots for each in (node, turn.partner))
                ends += ((node, number, rail) for rail in range(rails))
        return {end: problem for end in dict.fromkeys(ends) if (problem := self._rail_problem(*end))}

    def _rail_problem(self, node: str, number: int, rail: int) -> Finding | None:
        end, turn = self.part(node, number, links.CHECK.name, rail), self.turns.get((number, node))
        if (problem := end.own_problem) or not turn:
            return problem
        timed = timing_of(end.seen) if turn.purpose == "adapters" and self.lines == grading.JUDGED else None
        if timed and not validity.is_possible(gbps := max(timed.top_gbps), self._ceiling(node, number, rail)):
            problem = validity.impossible_speed(f"Rail {rail}", gbps, "GB/s")
        elif not end.outcome:
            problem = validity.MISSING("error", f"There is no record of how rail {rail} ended in round {number}.")
        return problem and replace(problem, node=node, gpu=end.records.gpu(rail))

    def _ceiling(self, node: str, number: int, rail: int) -> float:
        """A rail that is far faster than the ports that NCCL names has not gone through them."""
        rates = {adapter.name: adapter.gbps for adapter in self.arrivals[node].adapters if adapter.kind in _RDMA}
        known = [rates.get(port) or 0 for port in self._routes(node, number)[rail].ports]
        return _MOST_OF_A_PORTS_RATE * sum(known) / 8 if known and all(known) else MOST_RAIL_GBPS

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
            is_cut_short = any((number, node) not in self.turns for node in pair)
            if any((node, number, rail) in self._rail_problems for node in pair):
                gbps, is_cut_short = None, True
            if gbps or wrong or not is_cut_short:
                yield Trial(number, pair, rail, gbps, wrong)
