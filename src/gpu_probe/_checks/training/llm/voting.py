"""Decides which ranks compute the same batch, and finds those whose bits differ. It needs no torch."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_probe._rules.votes import plurality

_MAX_STREAMS, _MIN_TEAM = 8, 4

Checksums = tuple[int, ...]
"""One checksum for each operator, in the order in which they ran."""
Tries = Sequence[Sequence[Checksums]]
"""The result of each try, for each rank."""


class Difference(NamedTuple):
    """How one rank's tries differ from its team's."""

    position: int
    """The first operator that differs."""
    wrong_tries: int
    is_decided: bool
    """False if no result was more common than the others. All members of the team then have a difference."""
    is_steady: bool
    """Whether the rank's own tries agree with each other."""
    voters: int
    agreeing: int
    """The members of the team that were right in every try."""
    alike: int = 0
    """The other ranks, of any team, that have the same wrong bits."""
    is_odd_kind: bool = False
    """For replicas: whether the difference may come from other hardware or software."""


class Electorate:
    """Ranks vote in teams, which have the same hardware and software and get the same batch. Every rank keeps a copy.

    A rank that was outvoted stays in the job, so that the other ranks are still tested, but it votes no more.
    """

    def __init__(self, conditions: Sequence[Hashable], shards: int) -> None:
        numbers = {kind: number for number, kind in enumerate(dict.fromkeys(conditions))}
        self.kinds, self.shards = [numbers[kind] for kind in conditions], shards
        self.team_count = _MAX_STREAMS * len(numbers)
        self.voters = set(range(len(conditions)))
        self.replica_voters = set(self.voters)
        """The ranks whose shard group still has the same weights as the others."""
        self._form_teams()

    def stream(self, rank: int, is_common: bool) -> int:
        """Returns the number of the rank's batch. In a common step, all ranks have the same."""
        return 0 if is_common else self._streams.get(rank, 0)

    def team(self, rank: int, is_common: bool) -> int | None:
        return _MAX_STREAMS * self.kinds[rank] + self.stream(rank, is_common) if rank in self.voters else None

    def shard(self, rank: int) -> int | None:
        return rank % self.shards if rank in self.replica_voters else None

    @property
    def is_uniform(self) -> bool:
        """Returns whether all ranks should have the same gradient in a common step."""
        return self.team_count == _MAX_STREAMS and len(self.voters) == len(self.kinds)

    def compare(self, tries: Tries, is_common: bool, right: Checksums | None = None) -> dict[int, Difference]:
        """Returns the voters whose results differ, and takes their vote away."""
        found = _differences(tries, {rank: self.team(rank, is_common) for rank in self.voters}, right)
        self._exclude(found)
        return found

    def compare_replicas(self, weights: Tries) -> dict[int, Difference]:
        """Returns the ranks whose shard differs from the other replicas'. Their whole replicas lose their vote."""
        found = _differences(weights, {rank: self.shard(rank) for rank in self.replica_voters})
        if known_faulty := found.keys() - self.voters:  # Such a rank must not tie with a healthy one.
            self._exclude_replicas(known_faulty)
            return self.compare_replicas(weights)
        kinds, agreeing_kinds = defaultdict[object, set[int]](set), defaultdict[object, set[int]](set)
        for rank in self.replica_voters:
            kinds[self.shard(rank)].add(self.kinds[rank])
            agreeing_kinds[self.shard(rank)].update(() if rank in found else [self.kinds[rank]])
        for rank, difference in found.items():
            is_odd = len(kinds[self.shard(rank)]) > 1 and self.kinds[rank] not in agreeing_kinds[self.shard(rank)]
            found[rank] = difference._replace(is_odd_kind=is_odd)
        self._exclude_replicas(found)
        return found

    def _exclude_replicas(self, ranks: Iterable[int]) -> None:
        replicas = {rank // self.shards for rank in ranks}
        members = {rank for rank in self.replica_voters if rank // self.shards in replicas}
        self.replica_voters -= members
        self._exclude(members)

    def _exclude(self, ranks: Iterable[int]) -> None:
        self.voters.difference_update(ranks)
        self._form_teams()

    def _form_teams(self) -> None:
        """Deals the ranks out in turn, so that a team spans the nodes and a faulty node cannot outvote a good one."""
        by_kind = defaultdict(list)
        for rank in sorted(self.voters):
            by_kind[self.kinds[rank]].append(rank)
        self.lone = {ranks[0] for ranks in by_kind.values() if len(ranks) == 1}
        self._streams: dict[int, int] = {}
        for ranks in by_kind.values():
            streams = _MAX_STREAMS
            while streams > 1 and len(ranks) < streams * _MIN_TEAM:
                streams //= 2
            self._streams |= {rank: at % streams for at, rank in enumerate(ranks)}


def _differences(tries: Tries, teams: Mapping[int, Hashable], right: Checksums | None = None) -> dict[int, Difference]:
    """Returns the ranks whose tries differ from `right`, or else from the most common result of their team."""
    members = defaultdict(list)
    for rank, team in teams.items():
        members[team].append(rank)
    found = {
        rank: (difference, checksum)
        for ranks in members.values()
        for rank, difference, checksum in _within_team({rank: tries[rank] for rank in ranks}, right)
    }
    counts = Counter((difference.position, checksum) for difference, checksum in found.values())
    return {
        rank: difference._replace(alike=counts[difference.position, checksum] - 1)
        for rank, (difference, checksum) in found.items()
    }


def _within_team(
    tries: Mapping[int, Sequence[Checksums]], right: Checksums | None
) -> Iterator[tuple[int, Difference, int]]:
    results = [result for own in tries.values() for result in own]
    right = right or plurality(results)
    if not right:
        position = next((at for at, sums in enumerate(zip(*results, strict=True)) if len(set(sums)) > 1), None)
        for rank, own in tries.items() if position is not None else ():
            yield (
                rank,
                Difference(position or 0, len(own), False, len(set(own)) == 1, len(tries), 0),
                own[0][position or 0],
            )
        return
    wrong = {rank: [result for result in own if result != right] for rank, own in tries.items()}
    agreeing = sum(not results for results in wrong.values())
    for rank, results in wrong.items():
        if results:
            position, checksum = min(_first_difference(result, right) for result in results)
            is_steady = len(set(tries[rank])) == 1
            yield rank, Difference(position, len(results), True, is_steady, len(tries), agreeing), checksum


def _first_difference(result: Checksums, right: Checksums) -> tuple[int, int]:
    return next((at, own) for at, (own, other) in enumerate(zip(result, right, strict=True)) if own != other)
