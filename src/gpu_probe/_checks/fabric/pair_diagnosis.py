"""Finds the faulty node, rail, path or switch from the trials of pairs. docs/fabric.md describes the rules."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpu_probe._checks.fabric.grading import BAD, Grade, Graded, Pair, Place, Thresholds, Trial, grade

_FAILED_TRIALS = 2
_MIN_FOR_LOW, _MAX_PARTNERS = 3, 5


class Fault(NamedTuple):
    kind: Literal["node", "switch", "path", "passing", "uneven", "undecided"]
    """A `passing` fault is a path that failed once and then worked. In an `uneven` network many paths are slow."""
    nodes: tuple[str, ...]
    rail: int
    evidence: Graded
    partners: tuple[str, ...] = ()
    switch: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    faults: list[Fault]
    known_good: set[str]
    """The nodes that were good on every rail that was measured."""
    blamed: set[str]
    open: set[str]
    """The undecided nodes, for which a trial with another known good node could decide."""
    retests: set[Pair]
    """The pairs of known good nodes that had one bad trial with each other."""
    peer_median: dict[Trial, float | None]
    """The peer median that each trial was compared with."""


def diagnose(places: Mapping[str, Place], trials: Sequence[Trial], thresholds: Thresholds) -> Diagnosis:
    """Diagnoses each rail separately. `trials` must be in the order of their rounds."""
    by_rail = defaultdict(list)
    for trial in trials:
        by_rail[trial.rail].append(trial)
    graded = [grade(places, rail_trials, thresholds) for _, rail_trials in sorted(by_rail.items())]
    rails = [_Rail(places, rail_trials, thresholds) for rail_trials in graded]
    measured = {node for rail in rails for node in rail.trials_with}
    return Diagnosis(
        faults=[fault for rail in rails for fault in rail.faults()],
        known_good=measured.difference(*(rail.trials_with.keys() - rail.known_good for rail in rails)),
        blamed=set().union(*(rail.blamed for rail in rails)),
        open=(places.keys() - measured).union(_with_untried_rails(places, trials), *(rail.open() for rail in rails)),
        retests={pair for rail in rails for pair, history in rail.bad_paths() if len(history) == 1},
        peer_median={result.trial: result.peer_median for rail_trials in graded for result in rail_trials},
    )


def testable_rails(places: Mapping[str, Place]) -> dict[str, int]:
    """Returns how many of each node's rails can be tested, because some other node has them too."""
    counts = defaultdict(list)
    for place in places.values():
        counts[place.domain].append(place.rails)
    most = {domain: sorted([0, *rail_counts])[-2] for domain, rail_counts in counts.items()}
    return {node: min(place.rails, most[place.domain]) for node, place in places.items()}


def _with_untried_rails(places: Mapping[str, Place], trials: Sequence[Trial]) -> set[str]:
    """Returns the nodes with an untested rail. That happens when a partner has its own problem on that rail."""
    rails, partners = defaultdict(set), defaultdict(set)
    for trial in trials:
        for node, partner in (trial.pair, trial.pair[::-1]):
            rails[node].add(trial.rail)
            partners[node].add(partner)
    lacking = (node for node, due in testable_rails(places).items() if len(rails[node]) < due)
    return {node for node in lacking if len(partners[node]) < _MAX_PARTNERS}


def is_widespread(count: int, nodes: int) -> bool:
    return count > max(2, nodes / 4)


class _Rail:
    def __init__(self, places: Mapping[str, Place], graded: Sequence[Graded], thresholds: Thresholds) -> None:
        self._places, self._thresholds = places, thresholds
        self.trials_with: dict[str, dict[str, list[Graded]]] = {}
        for result in graded:
            first, second = result.trial.pair
            history = self.trials_with.setdefault(first, {}).setdefault(second, [])
            self.trials_with.setdefault(second, {})[first] = history
            history.append(result)
        good_partners = {node: self._good_partners(node) for node in self.trials_with}
        good_once = {node for node, count in good_partners.items() if count}
        self._uneven = self._in_uneven_network(good_once)
        self._marginal_gbps = {
            node: result.trial.gbps
            for result in graded
            for node in result.trial.pair
            if result.grade == "low" and result.trial.gbps and node not in good_once
        }

        def faulty(nodes: Iterable[str], reference_nodes: Set[str]) -> set[str]:
            tried = (node for node in nodes if len(self.trials_with[node]) >= _FAILED_TRIALS)
            return {
                node
                for node in tried
                if len(self._failed_trials(node, reference_nodes)) >= max(_FAILED_TRIALS, good_partners[node] + 1)
            }

        # A node that was good once and bad ever since is not a reference for its partners.
        candidates = faulty(self.trials_with, good_once)
        self.blamed = faulty(candidates, good_once - candidates)
        self.known_good = good_once - self.blamed

    def open(self) -> set[str]:
        unsettled = self.trials_with.keys() - self.known_good - self.blamed
        return {node for node in unsettled if len(self._reference_nodes(node)) < _MAX_PARTNERS}

    def bad_paths(self) -> Iterator[tuple[Pair, list[Graded]]]:
        for node in sorted(self.known_good):
            for partner, history in self.trials_with[node].items():
                if node < partner and partner in self.known_good and self._is_bad(node, partner, _worst(history).grade):
                    yield (node, partner), history

    def faults(self) -> Iterator[Fault]:
        yield from self._faults_of_blamed()
        if uneven := sorted(self._uneven - self.blamed):
            between = [
                result for node in uneven for result in self._with(node, self._uneven & self.trials_with[node].keys())
            ]
            if slow := [result for result in between if result.grade == "slow"]:
                yield Fault("uneven", tuple(uneven), slow[0].trial.rail, _worst(slow))
        for pair, history in self.bad_paths():
            bad, worst = [result for result in history if result.grade in BAD], _worst(history)
            if len(bad) > 1 or len(history) == 1:
                yield Fault("path" if len(bad) > 1 else "undecided", pair, worst.trial.rail, worst)
            elif worst.grade != "slow":  # One slow trial followed by a good one is congestion.
                yield Fault("passing", pair, worst.trial.rail, worst)
        enough = max(_MIN_FOR_LOW, min(_MAX_PARTNERS, len(self.known_good)))  # Fewer could be low by noise alone.
        for node in sorted(self.trials_with.keys() - self.known_good - self.blamed):
            reference_nodes, worst = self._reference_nodes(node), _worst(self._with(node, self.trials_with[node]))
            with_references = self._with(node, reference_nodes)
            if len(reference_nodes) >= enough and all(result.grade in ("slow", "low") for result in with_references):
                best = max(with_references, key=lambda result: result.trial.gbps or 0)
                yield Fault("node", (node,), best.trial.rail, best._replace(grade="low"), reference_nodes)
            elif worst.grade in BAD:
                marginal = worst.grade == "slow" and any(result.grade == "low" for result in with_references)
                evidence = worst._replace(grade="low") if marginal else worst
                yield Fault("undecided", (node,), worst.trial.rail, evidence, tuple(self.trials_with[node]))

    def _faults_of_blamed(self) -> Iterator[Fault]:
        by_switch = defaultdict(set)
        for node in self.trials_with:
            by_switch[self._places[node].switch].add(node)
        for node in sorted(self.blamed):
            switch, failed_trials = self._places[node].switch, self._failed_trials(node, self.known_good)
            worst, neighbours = _worst(self._with(node, failed_trials)), by_switch[switch] - {node}
            near = self._with(node, neighbours & self.trials_with[node].keys())
            only_beyond = bool(near) and all(result.grade == "good" for result in near)
            if (
                switch
                and len(by_switch) > 1
                and worst.grade != "wrong"
                and neighbours
                and (only_beyond or neighbours <= self.blamed)
            ):
                yield Fault("switch", (node,), worst.trial.rail, worst, failed_trials, switch)
            else:
                yield Fault("node", (node,), worst.trial.rail, worst, failed_trials)

    def _in_uneven_network(self, good_once: Set[str]) -> set[str]:
        """Returns the affected nodes if many are fast with some partners and slow with many, as in a tiered network."""
        slow = {
            node: [
                other
                for other, past in self.trials_with[node].items()
                if other in good_once and _latest_grade(past) == "slow"
            ]
            for node in good_once
        }
        often = sum(3 * len(partners) >= len(self.trials_with[node]) for node, partners in slow.items())
        return (
            {node for node, partners in slow.items() if partners}
            if is_widespread(often, len(self.trials_with))
            else set()
        )

    def _is_bad(self, node: str, partner: str, grade: Grade) -> bool:
        return grade in BAD and not (grade == "slow" and node in self._uneven and partner in self._uneven)

    def _good_partners(self, node: str) -> int:
        """Counts good partners. Those on the same switch or of another kind count only if there was no better test."""
        node_place = self._places[node]
        grades: dict[tuple[bool, bool], list[Grade]] = defaultdict(list)
        for partner, history in self.trials_with[node].items():
            place, latest = self._places[partner], _latest_grade(history)
            test = place.kind == node_place.kind, place.switch != node_place.switch
            if all(test) or latest not in ("wrong", "broken"):
                grades[test].append(latest)
        return sum(latest_grade in ("good", "works") for latest_grade in grades[max(grades, default=(True, True))])

    def _failed_trials(self, node: str, reference_nodes: Set[str]) -> tuple[str, ...]:
        """Returns the reference nodes with which the node was bad, and marginal nodes that were far slower with it."""

        def counts(partner: str, latest: Graded) -> bool:
            far_slower = (latest.trial.gbps or 0) < self._thresholds.slow**2 * self._marginal_gbps.get(partner, 0)
            return partner in reference_nodes or far_slower

        histories = self.trials_with[node].items()
        return tuple(
            partner
            for partner, past in histories
            if self._is_bad(node, partner, _latest_grade(past)) and counts(partner, past[-1])
        )

    def _reference_nodes(self, node: str) -> tuple[str, ...]:
        return tuple(partner for partner in self.trials_with[node] if partner in self.known_good)

    def _with(self, node: str, partners: Iterable[str]) -> list[Graded]:
        return [result for partner in partners for result in self.trials_with[node][partner]]


def _latest_grade(history: Sequence[Graded]) -> Grade:
    """Returns the latest grade, except that wrong values in any trial always count."""
    return "wrong" if len(history) > 1 and any(result.grade == "wrong" for result in history) else history[-1].grade


def _worst(graded: Sequence[Graded]) -> Graded:
    order = (*BAD, "low", "good", "works")
    return min(graded, key=lambda result: (order.index(result.grade), result.trial.gbps or 0))
