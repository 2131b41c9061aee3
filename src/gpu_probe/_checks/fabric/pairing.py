"""Chooses each round's disjoint pairs."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set

from gpu_probe._checks.fabric.grading import Pair, Place, Trial
from gpu_probe._checks.fabric.pair_diagnosis import Diagnosis

_FEW_NODES = 8
_BLIND_ROUNDS = 3


def next_pairs(places: Mapping[str, Place], trials: Sequence[Trial], found: Diagnosis, present: Set[str]) -> list[Pair]:
    """None once no further round would settle anything."""
    nodes = sorted(
        (node for node in places if node in present),
        key=lambda node: (places[node].domain, places[node].kind, places[node].switch or ""),
    )
    draw = _Draw(places, trials, nodes)
    unsettled = [node for node in nodes if node in found.open]
    draw.match(unsettled, [node for node in nodes if node in found.known_good])
    for pair in sorted(found.retests):
        draw.take(pair)
    if len({place.switch for place in places.values()}) > 1:
        _within_switches(draw, places, [node for node in nodes if node in found.blamed], nodes, found.known_good)

    # With no proven partner to be had, as at first, they try each other. So do a few nodes, whose pairs could all
    # be slow alike by chance.
    sizes, early = Counter(_pool(places[node]) for node in nodes), len({t.round for t in trials}) < _BLIND_ROUNDS
    blind = [
        node
        for node in nodes
        if (node in found.open and len(draw.met[node]) < _BLIND_ROUNDS)
        or (early and 1 < sizes[_pool(places[node])] < _FEW_NODES and node not in found.blamed)
    ]
    for _, group in itertools.groupby(draw.still_free(blind), key=lambda node: _pool(places[node])):
        members = list(group)
        half = len(members) // 2  # So that pairs cross switches, even where the topology is not known.
        draw.match(members, [*members[half:], *members[:half]])
    draw.match(blind, blind)
    return draw.pairs


def unmet_pairs(places: Mapping[str, Place], trials: Sequence[Trial], present: Set[str]) -> list[Pair]:
    """The next round of a tournament in which all meet all."""
    draw = _Draw(places, trials, [node for node in places if node in present])
    domains = defaultdict(list)
    for node, place in places.items():
        domains[place.domain].append(node)
    for members in domains.values():
        for pairs in _tournament(members):
            if [pair for pair in pairs if pair[1] not in draw.met[pair[0]] and draw.take(pair)]:
                break
    return draw.pairs


def neighbours(places: Mapping[str, Place], trials: Sequence[Trial], present: Set[str]) -> list[Pair]:
    """Pairs each node with the next. A pair is as slow as its slower node, so fast nodes show only with each other."""
    nodes = [node for node in places if node in present]
    draw = _Draw(places, trials, nodes)
    for node, other in itertools.pairwise(sorted(nodes, key=lambda node: _pool(places[node]))):
        if _pool(places[node]) == _pool(places[other]) and other not in draw.met[node]:
            draw.take((node, other))
    return draw.pairs


def _pool(place: Place) -> tuple[str, str]:
    return place.domain, place.kind


def _tournament(nodes: Sequence[str]) -> Iterator[list[Pair]]:
    """The circle method: positions whose sum is the round's number meet, and the one left over meets the last node."""
    count = len(nodes) - 1 + len(nodes) % 2
    for total in range(count):
        positions = ((first, (total - first) % count) for first in range(count))
        meetings = ((first, second if first != second else count) for first, second in positions)
        yield [(nodes[first], nodes[second]) for first, second in meetings if first < second < len(nodes)]


def _within_switches(
    draw: "_Draw", places: Mapping[str, Place], blamed: Sequence[str], nodes: Sequence[str], known_good: Set[str]
) -> None:
    """A node that is good with a neighbour on its own switch is not the one at fault."""

    def near(node: str, other: str) -> bool:
        return bool(places[node].switch) and places[node] == places[other]

    untried = [node for node in blamed if not any(near(node, other) for other in draw.met[node])]
    draw.match(untried, [*(node for node in nodes if node in known_good), *untried], near)


class _Draw:
    def __init__(self, places: Mapping[str, Place], trials: Iterable[Trial], nodes: Sequence[str]) -> None:
        self.pairs: list[Pair] = []
        self.met: dict[str, set[str]] = defaultdict(set)
        for first, second in {trial.pair for trial in trials}:
            self.met[first].add(second)
            self.met[second].add(first)
        self._places, self._free = places, set(nodes)
        self._pools = defaultdict(set)
        for node in nodes:
            self._pools[_pool(places[node])].add(node)

    def still_free(self, nodes: Iterable[str]) -> list[str]:
        return [node for node in nodes if node in self._free]

    def take(self, pair: Pair) -> bool:
        if free := self._free.issuperset(pair):
            self._free.difference_update(pair)
            self.pairs.append(pair)
        return free

    def match(
        self, seekers: Sequence[str], candidates: Sequence[str], suits: Callable[[str, str], bool] | None = None
    ) -> None:
        """Gives each seeker a candidate that it has not met: of its kind while any is left, and of another switch."""
        left = dict.fromkeys(self.still_free(candidates))
        has_switches = len({self._places[node].switch for node in left}) > 1
        for node in seekers:
            if node not in self._free:
                continue
            own, met, pool = self._places[node], self.met[node], self._pools[_pool(self._places[node])]
            any_kind, chosen = len(pool & met) + 1 == len(pool), None
            for other in left:
                place = self._places[other]
                if other == node or other in met or place.domain != own.domain or (suits and not suits(node, other)):
                    continue
                if any_kind or place.kind == own.kind:
                    chosen = chosen or other
                    if suits or not has_switches or place.switch != own.switch:
                        chosen = other
                        break
            if chosen and self.take((node, chosen)):
                left.pop(node, None)
                del left[chosen]
