"""Chooses the pairs of nodes for each round. A node is in at most one pair of a round."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set

from gpu_probe._checks.fabric.grading import Pair, Place, Trial
from gpu_probe._checks.fabric.pair_diagnosis import Diagnosis

_FEW_NODES = 8
_ROUNDS_WITHOUT_REFERENCE = 3


def next_pairs(
    places: Mapping[str, Place], trials: Sequence[Trial], diagnosis: Diagnosis, present: Set[str]
) -> list[Pair]:
    """Returns the pairs for the next round, or an empty list if no further round would decide anything."""
    nodes = sorted(
        (node for node in places if node in present),
        key=lambda node: (places[node].domain, places[node].kind, places[node].switch or ""),
    )
    matcher = _Matcher(places, trials, nodes)
    undecided = [node for node in nodes if node in diagnosis.open]
    matcher.match(undecided, [node for node in nodes if node in diagnosis.known_good])
    for pair in sorted(diagnosis.retests):
        matcher.take(pair)
    if len({place.switch for place in places.values()}) > 1:
        _within_switches(
            matcher, places, [node for node in nodes if node in diagnosis.blamed], nodes, diagnosis.known_good
        )

    # If no known good partner is available, as in the first round, undecided nodes are paired with each other.
    # So are the nodes of a small pool, whose first pairs could all be equally slow by chance.
    sizes, early = (
        Counter(_pool(places[node]) for node in nodes),
        len({t.round for t in trials}) < _ROUNDS_WITHOUT_REFERENCE,
    )
    without_reference = [
        node
        for node in nodes
        if (node in diagnosis.open and len(matcher.partners[node]) < _ROUNDS_WITHOUT_REFERENCE)
        or (early and 1 < sizes[_pool(places[node])] < _FEW_NODES and node not in diagnosis.blamed)
    ]
    for _, group in itertools.groupby(matcher.still_free(without_reference), key=lambda node: _pool(places[node])):
        members = list(group)
        half = len(members) // 2  # This makes pairs cross switches, even if the topology is not known.
        matcher.match(members, [*members[half:], *members[:half]])
    matcher.match(without_reference, without_reference)
    return matcher.pairs


def unmet_pairs(places: Mapping[str, Place], trials: Sequence[Trial], present: Set[str]) -> list[Pair]:
    """Returns the next round of a round-robin tournament, in which every pair of nodes is tested."""
    matcher = _Matcher(places, trials, [node for node in places if node in present])
    domains = defaultdict(list)
    for node, place in places.items():
        domains[place.domain].append(node)
    for members in domains.values():
        for pairs in _tournament(members):
            if [pair for pair in pairs if pair[1] not in matcher.partners[pair[0]] and matcher.take(pair)]:
                break
    return matcher.pairs


def neighbours(places: Mapping[str, Place], trials: Sequence[Trial], present: Set[str]) -> list[Pair]:
    """Pairs each node with the next. A pair is as slow as its slower node, so only two fast nodes show their speed."""
    nodes = [node for node in places if node in present]
    matcher = _Matcher(places, trials, nodes)
    for node, other in itertools.pairwise(sorted(nodes, key=lambda node: _pool(places[node]))):
        if _pool(places[node]) == _pool(places[other]) and other not in matcher.partners[node]:
            matcher.take((node, other))
    return matcher.pairs


def _pool(place: Place) -> tuple[str, str]:
    return place.domain, place.kind


def _tournament(nodes: Sequence[str]) -> Iterator[list[Pair]]:
    """Uses the circle method: positions that add up to the round number pair up, and the odd one gets the last node."""
    count = len(nodes) - 1 + len(nodes) % 2
    for total in range(count):
        positions = ((first, (total - first) % count) for first in range(count))
        matches = ((first, second if first != second else count) for first, second in positions)
        yield [(nodes[first], nodes[second]) for first, second in matches if first < second < len(nodes)]


def _within_switches(
    matcher: "_Matcher", places: Mapping[str, Place], blamed: Sequence[str], nodes: Sequence[str], known_good: Set[str]
) -> None:
    """Pairs blamed nodes within their switch. A node that is good with such a neighbour is not at fault."""

    def near(node: str, other: str) -> bool:
        return bool(places[node].switch) and places[node] == places[other]

    untried = [node for node in blamed if not any(near(node, other) for other in matcher.partners[node])]
    matcher.match(untried, [*(node for node in nodes if node in known_good), *untried], near)


class _Matcher:
    def __init__(self, places: Mapping[str, Place], trials: Iterable[Trial], nodes: Sequence[str]) -> None:
        self.pairs: list[Pair] = []
        self.partners: dict[str, set[str]] = defaultdict(set)
        for first, second in {trial.pair for trial in trials}:
            self.partners[first].add(second)
            self.partners[second].add(first)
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
        self, seekers: Sequence[str], candidates: Sequence[str], is_allowed: Callable[[str, str], bool] | None = None
    ) -> None:
        """Pairs each seeker with a new candidate: of its kind while any is left, and preferably on another switch."""
        left = dict.fromkeys(self.still_free(candidates))
        has_switches = len({self._places[node].switch for node in left}) > 1
        for node in seekers:
            if node not in self._free:
                continue
            node_place, partners, pool = self._places[node], self.partners[node], self._pools[_pool(self._places[node])]
            any_kind, chosen = len(pool & partners) + 1 == len(pool), None
            for other in left:
                place = self._places[other]
                if (
                    other == node
                    or other in partners
                    or place.domain != node_place.domain
                    or (is_allowed and not is_allowed(node, other))
                ):
                    continue
                if any_kind or place.kind == node_place.kind:
                    chosen = chosen or other
                    if is_allowed or not has_switches or place.switch != node_place.switch:
                        chosen = other
                        break
            if chosen and self.take((node, chosen)):
                left.pop(node, None)
                del left[chosen]
