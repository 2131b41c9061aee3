"""Decides what most peers agree on."""

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import TypeVar

T = TypeVar("T", bound=Hashable)
FEWEST_PEERS = 3


def majority(values: Iterable[T]) -> T | None:
    """What more than half of three or more peers have in common."""
    counts = Counter(values)
    if counts.total() < FEWEST_PEERS:
        return None
    [(value, count)] = counts.most_common(1)
    return value if 2 * count > counts.total() else None


def is_most(count: int, total: int) -> bool:
    """More than half, and more than one."""
    return 2 * count > max(total, 2)
