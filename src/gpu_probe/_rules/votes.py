"""Decides what most peers agree on."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
MIN_PEERS = 3


def majority(values: Iterable[T]) -> T | None:
    """Returns the value that more than half of the peers have. Returns None if there is none, or under three peers."""
    counts = Counter(values)
    if counts.total() < MIN_PEERS:
        return None
    [(value, count)] = counts.most_common(1)
    return value if 2 * count > counts.total() else None


def is_most(count: int, total: int) -> bool:
    """Returns whether `count` is more than half of `total`, and more than one."""
    return 2 * count > max(total, 2)


def plurality(values: Iterable[T]) -> T | None:
    """Returns the value that is more common than any other, or None if there is none."""
    (value, count), *runner_up = Counter(values).most_common(2)
    return None if runner_up and runner_up[0][1] == count else value
