"""Compares the ranks' flight-recorder dumps, to find the ranks for which all others were waiting."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from gpu_probe._parsers.flight_recorder import Dump, Operation

DEFAULT_GROUP = "0"


class Mismatch(NamedTuple):
    ranks: tuple[int, ...]
    """The ranks that differ from the majority. It is empty if there is no majority."""
    calls: dict[str, list[int]]
    """The ranks that made each call."""
    operation: Operation


class Laggards(NamedTuple):
    ranks: tuple[int, ...]
    """The ranks whose own dump shows that they held up the others."""
    without_dump: tuple[int, ...]
    """The ranks that left no dump, and may have held up the others."""
    waiting: frozenset[int]
    example: tuple[int, Operation] | None
    """A waiting rank, and the operation in which it waits."""


@functools.lru_cache(maxsize=1024)
def _ranks_in(printed_list: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,7}", printed_list)))


def world_size(dumps: Mapping[int, Dump]) -> int:
    lists = {members for dump in dumps.values() for members in dump.members.values()}
    return max((*dumps, *(max(_ranks_in(members), default=0) for members in lists)), default=-1) + 1


def odd_ones(calls: Mapping[str, Sequence[int]]) -> tuple[int, ...]:
    largest, second = sorted(calls.values(), key=len, reverse=True)[:2]
    others = (rank for ranks in calls.values() if ranks is not largest for rank in ranks)
    return tuple(sorted(others)) if len(largest) > len(second) else ()


def mismatch(dumps: Mapping[int, Dump]) -> Mismatch | None:
    calls: dict[tuple[int, str], dict[int, Operation]] = defaultdict(dict)
    for rank, dump in dumps.items():
        for operation in dump.operations:
            if not operation.is_p2p and "coalesced" not in operation.name:
                calls[operation.number, operation.group][rank] = operation
    for _, by_rank in sorted(calls.items()):
        kinds = defaultdict(list)
        for rank, operation in by_rank.items():
            kinds[f"{operation.name} {operation.arguments}".rstrip()].append(rank)
        # A collective that NCCL has completed on all ranks did not stop the job.
        if len(kinds) > 1 and any(call.is_open or dumps[rank].is_gloo for rank, call in by_rank.items()):
            return Mismatch(odd_ones(kinds), kinds, operation)
    return None


class _Groups:
    """How far each rank has come in each process group."""

    def __init__(self, dumps: Mapping[int, Dump], world: int) -> None:
        self._dumps = dumps
        self.latest: dict[str, dict[int, int]] = defaultdict(dict)
        self.open: dict[tuple[str, int], dict[int, Operation]] = defaultdict(dict)
        self._oldest_open: dict[str, dict[int, int]] = defaultdict(dict)
        listed = {name: members for dump in dumps.values() for name, members in dump.members.items()}
        for rank, dump in dumps.items():
            for operation in (operation for operation in dump.operations if not operation.is_p2p):
                self.latest[operation.group][rank] = operation.number
                if operation.is_open:
                    self.open[operation.group, operation.number][rank] = operation
                    self._oldest_open[operation.group].setdefault(rank, operation.number)
        self.members: dict[str, Sequence[int]] = {name: list(ranks) for name, ranks in self.latest.items()}
        self.members[DEFAULT_GROUP] = range(world)
        self.members |= {name: _ranks_in(members) for name, members in listed.items() if _ranks_in(members)}
        self.behind = functools.cache(self._behind)
        self.is_done_by_all_but_one = functools.cache(self._is_done_by_all_but_one)

    def _behind(self, group: str, number: int) -> frozenset[int]:
        """Returns the ranks whose dumps show that they never enqueued the collective."""
        latest = self.latest[group]
        return frozenset(rank for rank in self.members[group] if rank in self._dumps and latest.get(rank, -1) < number)

    def _is_done_by_all_but_one(self, group: str, number: int) -> bool:
        unfinished = sum(oldest <= number for oldest in self._oldest_open[group].values())
        return unfinished == 1 and len(self.latest[group]) > 2 and not self.behind(group, number)

    def peer(self, operation: Operation) -> int | None:
        members = self.members.get(operation.group, ())
        return members[operation.peer] if operation.peer is not None and operation.peer < len(members) else None

    def awaited(self, rank: int, operation: Operation) -> frozenset[int]:
        """Returns the ranks that have a dump, and whose absence keeps the operation from ending."""
        if not operation.is_p2p:
            return self.behind(operation.group, operation.number)
        if (peer := self.peer(operation)) not in self._dumps or peer is None:
            return frozenset()
        answers = (other for other in self._dumps[peer].operations if other.is_open and other.is_p2p)
        return frozenset() if any(self.peer(other) == rank for other in answers) else frozenset([peer])


def laggards(dumps: Mapping[int, Dump], world: int, known_to_wait: Collection[int]) -> Laggards:
    """A rank that is behind is only a victim if its own oldest unfinished operation waits for another rank."""
    groups = _Groups(dumps, world)
    stuck = {rank: operation for rank, dump in dumps.items() if (operation := _stuck_at(dump, groups))}
    awaited = {rank: groups.awaited(rank, operation) for rank, operation in stuck.items()}
    behind = set().union(*set(awaited.values()), *(groups.behind(*collective) for collective in groups.open))
    missing = set(range(world)).difference(dumps, known_to_wait)
    roots = {rank for rank in behind if not awaited.get(rank) and not _needs(stuck.get(rank), missing, groups)}
    if missing:  # gloo records a collective that timed out as completed, so only the log shows that its rank waited.
        roots -= {rank for rank in known_to_wait if rank in roots and dumps[rank].is_gloo}
    roots = roots or _stuck_on_the_gpu(stuck, groups)

    blocking = {operation.group for operation in stuck.values() if not operation.is_p2p}
    silent = {rank for group in blocking for rank in groups.members[group] if rank in missing}
    if roots:
        # A missing dump is common. It counts beside a laggard only in a group that nothing else holds up.
        explained = {group for group, number in groups.open if groups.behind(group, number)}
        unexplained = {group for group, _ in groups.open} - explained
        silent &= {rank for group in unexplained for rank in groups.members[group]}
    else:
        silent |= missing.intersection(groups.peer(operation) for operation in stuck.values() if operation.is_p2p)
    waiting = frozenset(stuck.keys() - roots)
    direct = (rank for rank in sorted(waiting) if not roots.isdisjoint(awaited[rank]))
    example = next(direct, min(waiting, default=None))
    return Laggards(
        tuple(sorted(roots)), tuple(sorted(silent)), waiting, None if example is None else (example, stuck[example])
    )


def _stuck_at(dump: Dump, groups: _Groups) -> Operation | None:
    if oldest := next((operation for operation in dump.operations if operation.is_open), None):
        return oldest
    last = dump.operations[-1] if dump.is_gloo and dump.operations else None
    return last if last and not last.is_p2p and groups.behind(last.group, last.number) else None


def _needs(operation: Operation | None, missing: Collection[int], groups: _Groups) -> bool:
    """Returns whether the operation may be waiting for a rank that left no dump."""
    if not operation or not missing:
        return False
    if operation.is_p2p:
        return groups.peer(operation) in missing
    is_unfinished_everywhere = len(groups.open[operation.group, operation.number]) == len(
        groups.latest[operation.group]
    )
    return is_unfinished_everywhere and any(rank in missing for rank in groups.members[operation.group])


def _stuck_on_the_gpu(stuck: Mapping[int, Operation], groups: _Groups) -> set[int]:
    """Returns the ranks that enqueued a collective which their GPU never started, or alone never finished."""
    collectives = {rank: operation for rank, operation in stuck.items() if not operation.is_p2p}
    started = Counter(
        (operation.group, operation.number) for operation in collectives.values() if operation.has_started
    )
    return {
        rank
        for rank, operation in collectives.items()
        if (started[operation.group, operation.number] and not operation.has_started)
        or (len(collectives) > 1 and groups.is_done_by_all_but_one(operation.group, operation.number))
    }
