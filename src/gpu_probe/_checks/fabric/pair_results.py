"""Works out what one pair check measured in its rounds: each end of each rail, the trials, and their diagnosis."""

import functools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpu_probe._checks.fabric import grading
from gpu_probe._checks.fabric.grading import Trial
from gpu_probe._checks.fabric.nic_test import NicTest
from gpu_probe._checks.fabric.pair_diagnosis import Diagnosis, diagnose
from gpu_probe._checks.fabric.peer_classes import main_nics
from gpu_probe._checks.fabric.rounds import PATHS, RDMA_KINDS, UNPAIRED, Rounds
from gpu_probe._model import part_names
from gpu_probe._model.check import PairCheck
from gpu_probe._model.quantities import MAX_RAIL_GBPS
from gpu_probe._model.records import Finding, Outcome, Purpose, Status
from gpu_probe._model.report import Link
from gpu_probe._model.task import Evidence
from gpu_probe._model.traffic import Route
from gpu_probe._rules import validity
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.outcomes import is_secondary_failure, judge_outcome

_MAX_OF_A_PORTS_RATE = 2
_MAX_PORTS_IN_A_BOND = 4  # Some drivers give a bond the rate of one of its ports.
_MIN_OF_A_FAIR_SHARE = 0.5
_UNMEASURED_GBPS = 1.0
"""For a check that measures no bandwidth, all trials that finish count as equally fast."""
_NO_ROUTE = Route()


class End(NamedTuple):
    """One node's end of one rail in one round."""

    outcome: Outcome | None
    findings: tuple[Finding, ...]
    """The findings of the check's `judge`, and an error if a reading is impossible or missing."""
    gbps: float | None
    route: Route
    readings: Sequence[Any] = ()
    """These are kept only for a `NicTest`, to save memory."""

    @property
    def is_done(self) -> bool:
        return self.outcome is not None and self.outcome.state == "done"

    def first(self, status: Status) -> Finding | None:
        return next((finding for finding in self.findings if finding.status == status), None)


class PairResults:
    def __init__(self, rounds: Rounds, check: PairCheck[Any]) -> None:
        self.rounds, self.check = rounds, check
        self.config, self.nodes = rounds.config, rounds.nodes
        self.thresholds = rounds.thresholds if check.bandwidth else grading.UNTIMED
        self.nic_test = check.rule(NicTest)
        of_the_check = {key: done for key, done in rounds.rounds_done.items() if check.name in (done.check, *done.also)}
        self._rounds_done = {key: done for key, done in of_the_check.items() if done.partner}
        self.looped_back = [key for key, done in of_the_check.items() if not done.partner and self.nic_test]
        """The rounds and the nodes in which a node was its own partner."""
        self._ends: dict[tuple[str, int, int], End] = {}
        self._rails_by_port: dict[tuple[str, int], Counter[str]] = {}

    def floor(self, node: str, *partners: str) -> float | None:
        """Returns the site's floor for a rail of the node. A partner in a group with a lower one lowers it."""
        floors = [self.rounds.limits(end).rail_min_gbytes_per_s for end in (node, *partners)]
        return floors[0] and min(filter(None, floors))

    @functools.cached_property
    def places(self) -> dict[Purpose, dict[str, grading.Place]]:
        """If the job has only some of a node's GPUs, chance decides whether they share a NIC. Each way is a kind."""
        ready, places = self.rounds.ready_nodes, self.rounds.places
        adapters = {
            node: place for node, place in places["adapters"].items() if self.check.name not in ready[node].skips
        }
        for node, sharing in self.port_sharing.items():
            if node in adapters:
                adapters[node] = adapters[node]._replace(kind=f"{adapters[node].kind}, rails on a port: {sharing}")
        if self.thresholds == grading.JUDGED:  # A site's floor says how slow its uplinks may be.
            lone = (node for node in grading.lone_nodes(adapters) if not self.floor(node))
            adapters |= {node: adapters[node]._replace(is_lone=True) for node in lone}
        return {"adapters": adapters, "nvlink": {} if self.nic_test else places["nvlink"]}

    @functools.cached_property
    def port_sharing(self) -> dict[str, tuple[int, ...]]:
        """For each rail, the number of rails on its port. Only for nodes where the job's share of GPUs causes that."""
        first_rounds = {node: number for number, node in sorted(self._rounds_done, reverse=True)}
        partial = (node for node in first_rounds if node in self.nodes and self.rounds.is_partial(node))
        sharing = {node: self._rails_on_each_rails_port(node, first_rounds[node]) for node in partial}
        return {node: counts for node, counts in sharing.items() if max(counts, default=1) > 1}

    def _rails_on_each_rails_port(self, node: str, number: int) -> tuple[int, ...]:
        rounds, by_port = self.rounds, self.rails_by_port(node, number)
        if by_port:
            routes = (self._end(node, number, rail).route for rail in range(self.nodes[node].devices.local_size))
            ports = (rounds.physical_ports(node, route.ports) for route in routes)
            return tuple(max((by_port[port] for port in own), default=1) for own in ports)
        # The network plug-in names no ports. With fewer NICs than GPUs, neighbours on the PCI bus share one.
        nics, gpus = len(main_nics(rounds.rdma(node))), rounds.all_gpus(node)
        nearest = [(position or 0) * nics // gpus for position in rounds.positions(node)] if 0 < nics < gpus else []
        return tuple(map(nearest.count, nearest))

    def rails_on_the_port(self, trial: Trial) -> int:
        """Returns by how much `port_sharing` divides the rail's bandwidth, at the end where that is more."""
        return max(max(self.port_sharing.get(node, ())[trial.rail :][:1], default=1) for node in trial.pair)

    @functools.cached_property
    def trials(self) -> dict[Purpose, list[Trial]]:
        trials: dict[Purpose, list[Trial]] = {path: [] for path in PATHS}
        for (number, node), done in sorted(self._rounds_done.items()):
            if not done.partner or done.partner not in self.places.get(done.purpose, ()):
                continue
            if node < done.partner or (number, done.partner) not in self._rounds_done:
                first, second = sorted((node, done.partner))
                trials[done.purpose] += self._with_shared_ports_evened(list(self._trials(number, (first, second))))
        return trials

    @functools.cached_property
    def diagnoses(self) -> dict[Purpose, Diagnosis]:
        return {path: diagnose(self.places[path], self.trials[path], self.thresholds) for path in PATHS}

    @functools.cached_property
    def best(self) -> dict[Purpose, dict[str, dict[int, Trial]]]:
        """The fastest trial that finished, by path, node and rail.

        A trial beside a stalled rail counts last, as it may have had that rail's share of a port too.
        """
        best: dict[Purpose, dict[str, dict[int, Trial]]] = {path: {} for path in PATHS}
        for path, trials in self.trials.items():
            stalled = {(trial.pair, trial.round) for trial in trials if not trial.gbps}
            finished = [trial for trial in reversed(trials) if trial.gbps]
            best[path] = {node: {} for trial in reversed(finished) for node in trial.pair}
            for trial in sorted(finished, key=lambda t: ((t.pair, t.round) not in stalled, t.gbps)):
                best[path][trial.pair[0]][trial.rail] = best[path][trial.pair[1]][trial.rail] = trial
        return best

    @property
    def not_applicable(self) -> set[str]:
        """The nodes on which the check reported that it does not apply."""
        return {node for (node, _, _), problem in self._end_problems.items() if problem.status == "skip"}

    @property
    def with_own_problems(self) -> set[str]:
        return {node for node, _, _ in self._end_problems}

    def finished_ends(self) -> Iterator[tuple[str, int, str | None, End]]:
        """Yields the node, the rail, the partner and the end, for each end over the NICs that has a valid result."""
        for trial in (trial for trial in self.trials["adapters"] if trial.gbps):
            for node, partner in (trial.pair, trial.pair[::-1]):
                yield node, trial.rail, partner, self.end(node, trial)
        for number, node in self.looped_back:
            for rail in range(self.nodes[node].devices.local_size):
                if (end := self._end(node, number, rail)).gbps and (node, number, rail) not in self._end_problems:
                    yield node, rail, None, end

    def end(self, node: str, trial: Trial) -> End:
        return self._end(node, trial.round, trial.rail)

    def route(self, node: str, trial: Trial) -> Route:
        return self.end(node, trial).route

    def rails_by_port(self, node: str, number: int) -> Counter[str]:
        """Counts how many of the node's rails went through each physical port in that round."""
        if (node, number) not in self._rails_by_port:
            routes = (self._end(node, number, rail).route for rail in range(self.nodes[node].devices.local_size))
            ports = [port for route in routes for port in self.rounds.physical_ports(node, route.ports)]
            self._rails_by_port[node, number] = Counter(ports)
        return self._rails_by_port[node, number]

    def end_problems(self) -> Iterator[Finding]:
        """Yields the problems that belong to one end of a rail, and so show nothing about the link."""
        for (_, _, rail), problem in self._end_problems.items():
            yield replace(problem, parts=part_names.rails([rail]))

    def unpaired_problems(self) -> Iterator[Finding]:
        """Yields an error for each node whose results no trial can show, because its partner is in doubt."""
        errors: dict[str, str] = {}
        for (number, node), done in self._rounds_done.items():
            other = self._rounds_done.get((number, done.partner or ""))
            if done.partner and other and (other.partner, other.purpose) != (node, done.purpose):
                message = f"The records of {node} and {done.partner} disagree about the pairs of round {number}."
                errors |= dict.fromkeys((node, done.partner), message)
        in_trials = {(node, t.round, t.rail) for trials in self.trials.values() for t in trials for node in t.pair}
        for node, number, check, rail in self.rounds.readings:
            is_unpaired = check == self.check.name and (node, number, rail) not in in_trials
            if is_unpaired and (failure := self._end(node, number, rail).first("fail")):
                errors[node] = f"The check failed in round {number}, and its partner is not known. {failure.message}"
        return (UNPAIRED("error", message, node=node) for node, message in errors.items())

    def links(self) -> Iterator[Link]:
        for path in PATHS:
            latest = {trial.pair: trial.round for trial in self.trials[path]}
            rates = defaultdict(list)
            for trial in (trial for trial in self.trials[path] if trial.round == latest[trial.pair]):
                rates[trial.pair].append(0 if trial.wrong else trial.gbps or 0)
            for pair, by_rail in rates.items():
                yield Link(nodes=pair, path=path, gbps=float(f"{min(by_rail):.4g}") or None)

    def _trials(self, number: int, pair: tuple[str, str]) -> Iterator[Trial]:
        for rail in range(min(self.nodes[node].devices.local_size for node in pair)):
            ends = [self._end(node, number, rail) for node in pair]
            gbps = min(end.gbps or 0 for end in ends) or None
            wrong = any(end.first("fail") for end in ends)
            # If a node crashed or had its own problem, a stall shows nothing about the link.
            is_cut_short = any((number, node) not in self._rounds_done for node in pair)
            if any((node, number, rail) in self._end_problems for node in pair):
                gbps, is_cut_short = None, True
            if gbps or wrong or not is_cut_short:
                yield Trial(number, pair, rail, gbps, wrong)

    def _with_shared_ports_evened(self, trials: list[Trial]) -> list[Trial]:
        """Rails do not divide a shared port evenly, so each gets their median, unless it is far below that."""
        for end in (0, 1):
            by_ports = defaultdict(list)
            for at, trial in enumerate(trials):
                if trial.gbps and (ports := self.route(trial.pair[end], trial).ports):
                    by_ports[ports].append(at)
            for sharing in (sharing for sharing in by_ports.values() if len(sharing) > 1):
                median = statistics.median(trials[at].gbps or 0 for at in sharing)
                for at in (at for at in sharing if (trials[at].gbps or 0) >= _MIN_OF_A_FAIR_SHARE * median):
                    trials[at] = trials[at]._replace(gbps=median)
        return trials

    def _end(self, node: str, number: int, rail: int) -> End:
        if (node, number, rail) not in self._ends:
            self._ends[node, number, rail] = self._judge_end(self.nodes[node], number, rail)
        return self._ends[node, number, rail]

    def _judge_end(self, records: NodeRecords, number: int, rail: int) -> End:
        check, key = self.check, (records.node, number, self.check.name, rail)
        outcome = self.rounds.outcomes.get(key)
        readings, flaw = validity.decoded_or_salvaged(self.rounds.readings.get(key, ()), check.reading)
        evidence = Evidence(readings, self.config, records.devices.gpus, gpu=records.gpu(rail), check=check.name)
        findings = tuple(check.judge(evidence)) if readings else ()
        routes = (getattr(seen, "route", None) for seen in readings)
        route = next((route for route in routes if isinstance(route, Route)), _NO_ROUTE)
        if flaw or not outcome or outcome.state != "done":  # Such readings can fail a link, but not pass it.
            failures = [finding for finding in findings if finding.status == "fail"]
            return End(outcome, (*failures, *filter(None, [flaw])), None, route)
        if all(finding.status == "skip" for finding in findings):
            return End(outcome, (validity.MISSING("error", "The check ended with no result."),), None, route)
        gbps = check.bandwidth(evidence) if check.bandwidth else _UNMEASURED_GBPS
        if not (gbps and 0 < gbps < math.inf):
            return End(outcome, (*findings, validity.impossible_speed(f"Rail {rail}", gbps, "GB/s")), None, route)
        return End(outcome, findings, gbps, route, readings if self.nic_test else ())

    @functools.cached_property
    def _end_problems(self) -> dict[tuple[str, int, int], Finding]:
        """The problems by node, round and rail. A node that finished a round must have a result for each rail."""
        ends = [(node, number, rail) for node, number, check, rail in self.rounds.outcomes if check == self.check.name]
        for (number, node), done in self._rounds_done.items():
            if done.partner in self.nodes:
                rails = min(self.nodes[member].devices.local_size for member in (node, done.partner))
                ends += ((node, number, rail) for rail in range(rails))
        ends += (
            (node, at, rail) for at, node in self.looped_back for rail in range(self.nodes[node].devices.local_size)
        )
        return {
            (node, number, rail): replace(problem, node=node, gpu=self.nodes[node].gpu(rail))
            for node, number, rail in dict.fromkeys(ends)
            if (problem := self._end_problem(node, number, rail))
        }

    def _end_problem(self, node: str, number: int, rail: int) -> Finding | None:
        end, done = self._end(node, number, rail), self._rounds_done.get((number, node))
        is_alone = (number, node) in self.looped_back
        if end.outcome and not end.is_done and (is_alone or not is_secondary_failure(end.outcome)):
            return judge_outcome(end.outcome)
        if (error := end.first("error")) or not (done or is_alone):
            return error
        if not end.outcome:
            return validity.MISSING("error", f"There is no record of how rail {rail} ended in round {number}.")
        is_rated = done and done.purpose == "adapters" and self.thresholds == grading.JUDGED
        if is_rated and end.gbps and end.gbps > self._ceiling(node, end.route):
            return validity.impossible_speed(f"Rail {rail}", end.gbps, "GB/s")
        return None

    def _ceiling(self, node: str, route: Route) -> float:
        """Returns the highest plausible GB/s. A rail far faster than the ports that NCCL names did not use them."""
        nics, total = self.rounds.nics[node], 0.0
        for port in route.ports:
            if not (nic := nics.get(port)) or nic.kind not in RDMA_KINDS or not nic.gbps:
                return MAX_RAIL_GBPS
            total += nic.gbps * (_MAX_PORTS_IN_A_BOND if "_bond" in port else 1)
        return _MAX_OF_A_PORTS_RATE * total / 8 or MAX_RAIL_GBPS
