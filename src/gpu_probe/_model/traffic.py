"""The vocabulary of the fabric stage's measurements: where a rank sits, and what it saw."""

from collections.abc import Iterable, Sequence

import msgspec

from gpu_probe._model.quantities import MOST_NVLINK_GBPS, Duration, Size, Tally

TOO_SLOW_TO_GROW = 0.15
"""Seconds of one all-reduce, after which no larger size is tried."""
_LEAST_LARGEST, _NOT_SLOW = 2**22, TOO_SLOW_TO_GROW / 100


class RankInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A rank's place in a group."""

    rank: int
    size: int
    nodes: int
    key: str
    """Sets the group apart from all others that meet at the same store."""
    hosts: tuple[str, ...]
    """Names of the store's node, to be tried in turn."""
    port: int
    local_size: int
    """Ranks on this node."""
    timed: bool
    """Whether every rank has a GPU to itself, and NCCL. If not, sizes are small."""
    beside: int = 1
    """Groups on this node that are to be timed at the same moment."""


class Route(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The way that NCCL took, by its own log."""

    network: str | None = None
    ports: tuple[str, ...] = ()
    gpudirect: bool | None = None
    through_host: bool = False
    """Between GPUs of one node, for want of peer access."""
    nvls: bool | None = None


class Timing(msgspec.Struct, frozen=True, array_like=True):
    size_bytes: Size
    seconds: Duration
    """Of one all-reduce."""

    def bus_gbps(self, ranks: int) -> float:
        """As nccl-tests defines it."""
        return self.size_bytes / self.seconds * 2 * (ranks - 1) / ranks / 1e9


class Copy(msgspec.Struct, frozen=True, array_like=True):
    """From one of a node's GPUs to another, each by its slot."""

    source: Tally
    target: Tally
    gbps: list[float | None]
    direct: bool
    example: str | None = None
    """Of a wrong value."""


class Traffic(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What one rank saw of one part of a check."""

    subject: str = ""
    ranks: Tally = 0
    results: Tally = 0
    """How many were held against what the rank worked out by itself."""
    wrong: Tally = 0
    example: str | None = None
    senders: list[int] = []
    """Ranks whose data arrived wrong. A wrong sum names none."""
    timings: list[Timing] = []
    """By rising size, and the last size twice."""
    seconds: float = 0
    copies: list[Copy] = []
    route: Route | None = None
    left_out: str | None = None
    """Why the subject does not apply."""

    def __post_init__(self) -> None:
        if self.timings and self.ranks < 2:
            raise ValueError("timings of fewer than two ranks")
        if self.timings and max(self.top_gbps) > MOST_NVLINK_GBPS:
            raise ValueError(f"a bus bandwidth of {max(self.top_gbps):,.0f} GB/s")
        if self.timings and self.timings[-1].size_bytes < _LEAST_LARGEST and self.timings[-1].seconds < _NOT_SLOW:
            raise ValueError("timings that end at a small size for no reason")

    @property
    def top_gbps(self) -> list[float]:
        """At the largest size that the time allowed."""
        largest = self.timings[-1].size_bytes
        return [each.bus_gbps(self.ranks) for each in self.timings if each.size_bytes == largest]


def timing_of(readings: Iterable[Traffic]) -> Traffic | None:
    return next((seen for seen in readings if seen.timings), None)


def wrong_value_in(readings: Sequence[Traffic]) -> str | None:
    """Returns an example of a wrong value, or None if all values were right."""
    examples = (example for seen in readings for example in (seen.example, *(copy.example for copy in seen.copies)))
    unnamed = "no example is recorded" if any(seen.wrong or seen.senders for seen in readings) else None
    return next(filter(None, examples), unnamed)
