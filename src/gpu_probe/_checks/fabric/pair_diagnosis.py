"""From measurements of pairs to the node, rail, path or switch at fault. docs/fabric.md gives the rules in words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpu_probe._checks.fabric.grading import BAD, Grade, Graded, Pair, Place, Thresholds, Trial, grade

_FAILED_TRIALS = 2
_FEWEST_FOR_LOW, _MOST_PARTNERS = 3, 5


class Fault(NamedTuple):
    kind: Literal["node", "switch", "path", "passing", "uneven", "undecided"]
    """A `passing` fault is a path's that did not show again. In an `uneven` network many paths are slow."""
    nodes: tuple[str, ...]
    rail: int
    evidence: Graded
    partners: tuple[str, ...] = ()
    switch: str | None = None


@dataclass(frozen=True)
class Diagnosis:
    faults: list[Fault]
    known_good: set[str]
    """On every rail that was measured."""
    blamed: set[str]
    open: set[str]
    """Another proven partner could settle them."""
    retests: set[Pair]
    """Bad once, between two proven nodes."""
    peer_median: dict[Trial, float | None]
    """What each was held against."""


def diagnose(places: Mapping[str, Place], trials: Sequence[Trial], thresholds: Thresholds) -> Diagnosis:
    """`trials` are in the order of their rounds."""
    by_rail = defaultdict(list)
    for trial in trials:
        by_rail[trial.rail].append(trial)
    graded = [grade(places, own, thresholds) for _, own in sorted(by_rail.items())]
    rails = [_Rail(places, own, thresholds) for own in graded]
    measured = {node for rail in rails for node in rail.met}
    return Diagnosis(
        faults=[fault for rail in rails for fault in rail.faults()],
        known_good=measured.difference(*(rail.met.keys() - rail.known_good for rail in rails)),
        blamed=set().union(*(rail.blamed for rail in rails)),
        open=(places.keys() - measured).union(_with_untried_rails(places, trials), *(rail.open() for rail in rails)),
        retests={pair for rail in rails for pair, history in rail.bad_paths() if len(history) == 1},
        peer_median={each.trial: each.peer_median for own in graded for each in own},
    )


def due_rails(places: Mapping[str, Place]) -> dict[str, int]:
    """How many of each node's rails some other node has too, so that they can be tested."""
    counts = defaultdict(list)
    for place in places.values():
        counts[place.domain].append(place.rails)
    most = {domain: sorted([0, *own])[-2] for domain, own in counts.items()}
    return {node: min(place.rails, most[place.domain]) for node, place in places.items()}


def _with_untried_rails(places: Mapping[str, Place], trials: Sequence[Trial]) -> set[str]:
    """A partner's own problem on one rail leaves that rail of this node untested."""
    rails, partners = defaultdict(set), defaultdict(set)
    for trial in trials:
        for node, partner in (trial.pair, trial.pair[::-1]):
            rails[node].add(trial.rail)
            partners[node].add(partner)
    lacking = (node for node, due in due_rails(places).items() if len(rails[node]) < due)
    return {node for node in lacking if len(partners[node]) < _MOST_PARTNERS}


def is_widespread(count: int, nodes: int) -> bool:
    return count > max(2, nodes / 4)


class _Rail:
    def __init__(self, places: Mapping[str, Place], graded: Sequence[Graded], thresholds: Thresholds) -> None:
        self._places, self._thresholds = places, thresholds
        self.met: dict[str, dict[str, list[Graded]]] = {}
        for each in graded:
            first, second = each.trial.pair
            history = self.met.setdefault(first, {}).setdefault(second, [])
            self.met.setdefault(second, {})[first] = history
            history.append(each)
        proofs = {node: self._proofs(node) for node in self.met}
        sound = {node for node, count in proofs.items() if count}
        self._uneven = self._unevenly_joined(sound)
        self._nearly = {
            node: each.trial.gbps
            for each in graded
            for node in each.trial.pair
            if each.grade == "low" and each.trial.gbps and node not in sound
        }

        def faulty(nodes: Iterable[str], reference_nodes: Set[str]) -> set[str]:
            tried = (node for node in nodes if len(self.met[node]) >= _FAILED_TRIALS)
            return {
                node
                for node in tried
                if len(self._failed_trials(node, reference_nodes)) >= max(_FAILED_TRIALS, proofs[node] + 1)
            }

        # A node that was good once and bad ever since is no witness against its partners.
        accused = faulty(self.met, sound)
        self.blamed = faulty(accused, sound - accused)
        self.known_good = sound - self.blamed

    def open(self) -> set[str]:
        unsettled = self.met.keys() - self.known_good - self.blamed
        return {node for node in unsettled if len(self._reference_nodes(node)) < _MOST_PARTNERS}

    def bad_paths(self) -> Iterator[tuple[Pair, list[Graded]]]:
        for node in sorted(self.known_good):
            for partner, history in self.met[node].items():
                if node < partner and partner in self.known_good and self._is_bad(node, partner, _worst(history).grade):
                    yield (node, partner), history

    def faults(self) -> Iterator[Fault]:
        yield from self._of_the_blamed()
        if uneven := sorted(self._uneven - self.blamed):
            between = [each for node in uneven for each in self._with(node, self._uneven & self.met[node].keys())]
            if slow := [each for each in between if each.grade == "slow"]:
                yield Fault("uneven", tuple(uneven), slow[0].trial.rail, _worst(slow))
        for pair, history in self.bad_paths():
            bad, worst = [each for each in history if each.grade in BAD], _worst(history)
            if len(bad) > 1 or len(history) == 1:
                yield Fault("path" if len(bad) > 1 else "undecided", pair, worst.trial.rail, worst)
            elif worst.grade != "slow":  # Slow once and then good is congestion.
                yield Fault("passing", pair, worst.trial.rail, worst)
        enough = max(_FEWEST_FOR_LOW, min(_MOST_PARTNERS, len(self.known_good)))  # Or noise alone would do, among many.
        for node in sorted(self.met.keys() - self.known_good - self.blamed):
            reference_nodes, worst = self._reference_nodes(node), _worst(self._with(node, self.met[node]))
            steady = self._with(node, reference_nodes)
            if len(reference_nodes) >= enough and all(each.grade in ("slow", "low") for each in steady):
                best = max(steady, key=lambda each: each.trial.gbps or 0)
                yield Fault("node", (node,), best.trial.rail, best._replace(grade="low"), reference_nodes)
            elif worst.grade in BAD:
                marginal = worst.grade == "slow" and any(each.grade == "low" for each in steady)
                evidence = worst._replace(grade="low") if marginal else worst
                yield Fault("undecided", (node,), worst.trial.rail, evidence, tuple(self.met[node]))

    def _of_the_blamed(self) -> Iterator[Fault]:
        below = defaultdict(set)
        for node in self.met:
            below[self._places[node].switch].add(node)
        for node in sorted(self.blamed):
            switch, failed_trials = self._places[node].switch, self._failed_trials(node, self.known_good)
            worst, mates = _worst(self._with(node, failed_trials)), below[switch] - {node}
            near = self._with(node, mates & self.met[node].keys())
            only_beyond = bool(near) and all(each.grade == "good" for each in near)
            if switch and len(below) > 1 and worst.grade != "wrong" and mates and (only_beyond or mates <= self.blamed):
                yield Fault("switch", (node,), worst.trial.rail, worst, failed_trials, switch)
            else:
                yield Fault("node", (node,), worst.trial.rail, worst, failed_trials)

    def _unevenly_joined(self, sound: Set[str]) -> set[str]:
        """Where many nodes are fast with some partners and slow with many, it is the network that has tiers."""
        slow = {
            node: [other for other, past in self.met[node].items() if other in sound and _latest_grade(past) == "slow"]
            for node in sound
        }
        often = sum(3 * len(partners) >= len(self.met[node]) for node, partners in slow.items())
        return {node for node, partners in slow.items() if partners} if is_widespread(often, len(self.met)) else set()

    def _is_bad(self, node: str, partner: str, grade: Grade) -> bool:
        return grade in BAD and not (grade == "slow" and node in self._uneven and partner in self._uneven)

    def _proofs(self, node: str) -> int:
        """Good partners. Those of its own switch, or of another kind, count only where it has had no better test."""
        own = self._places[node]
        grades: dict[tuple[bool, bool], list[Grade]] = defaultdict(list)
        for partner, history in self.met[node].items():
            place, latest = self._places[partner], _latest_grade(history)
            test = place.kind == own.kind, place.switch != own.switch
            if all(test) or latest not in ("wrong", "broken"):
                grades[test].append(latest)
        return sum(each in ("good", "works") for each in grades[max(grades, default=(True, True))])

    def _failed_trials(self, node: str, reference_nodes: Set[str]) -> tuple[str, ...]:
        """A partner that has only come near its peers counts too, where it was far slower still with this node."""

        def counts(partner: str, latest: Graded) -> bool:
            far_slower = (latest.trial.gbps or 0) < self._thresholds.slow**2 * self._nearly.get(partner, 0)
            return partner in reference_nodes or far_slower

        met = self.met[node].items()
        return tuple(
            partner
            for partner, past in met
            if self._is_bad(node, partner, _latest_grade(past)) and counts(partner, past[-1])
        )

    def _reference_nodes(self, node: str) -> tuple[str, ...]:
        return tuple(partner for partner in self.met[node] if partner in self.known_good)

    def _with(self, node: str, partners: Iterable[str]) -> list[Graded]:
        return [each for partner in partners for each in self.met[node][partner]]


def _latest_grade(history: Sequence[Graded]) -> Grade:
    """The latest grade, but that wrong values are never forgiven."""
    return "wrong" if len(history) > 1 and any(each.grade == "wrong" for each in history) else history[-1].grade


def _worst(graded: Sequence[Graded]) -> Graded:
    order = (*BAD, "low", "good", "works")
    return min(graded, key=lambda each: (order.index(each.grade), each.trial.gbps or 0))
