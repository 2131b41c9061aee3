"""The types for the fabric stage's measurements: a rank's place in its group, and what it measured."""

from collections.abc import Iterable, Sequence
from typing import Annotated

import msgspec

from gpu_probe._model.quantities import MAX_NVLINK_GBPS, Duration, Size, Tally

TOO_SLOW_TO_GROW = 0.15
"""If one all-reduce takes more seconds than this, no larger size is tried."""
_MIN_LARGEST, _NOT_SLOW = 2**22, TOO_SLOW_TO_GROW / 100


class RankInfo(msgspec.Struct, frozen=True, kw_only=True):
    """A rank's place in a group."""

    rank: int
    size: int
    nodes: int
    key: str
    """The key prefix that separates this group from other groups on the same TCPStore."""
    hosts: tuple[str, ...]
    """The host names of the TCPStore's node, to be tried in order."""
    port: int
    local_size: int
    """The number of ranks on this node."""
    timed: bool
    """Whether the backend is NCCL and every rank has its own GPU. If not, only small sizes are used."""
    concurrent_groups: int = 1
    """The number of groups on this node that must be timed at the same moment."""


class Route(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The path that NCCL used, according to its log."""

    network: str | None = None
    ports: tuple[str, ...] = ()
    gpudirect: bool | None = None
    through_host: bool = False
    """Whether traffic between the GPUs of one node went through the host, because they have no peer access."""
    nvls: bool | None = None


class Timing(msgspec.Struct, frozen=True, array_like=True):
    size_bytes: Size
    seconds: Duration
    """The time of one all-reduce."""

    def bus_gbps(self, ranks: int) -> float:
        """Returns the bus bandwidth in GB/s, as nccl-tests defines it."""
        return self.size_bytes / self.seconds * 2 * (ranks - 1) / ranks / 1e9


class Throughput(msgspec.Struct, frozen=True, array_like=True):
    """The speed of something other than all-reduce, at one size."""

    size_bytes: Size
    gbps: Annotated[list[Annotated[float, msgspec.Meta(gt=0, le=8 * MAX_NVLINK_GBPS)]], msgspec.Meta(min_length=1)]


class Copy(msgspec.Struct, frozen=True, array_like=True):
    """A copy from one of a node's GPUs to another. Both are given by local rank."""

    source: Tally
    target: Tally
    gbps: list[float | None]
    direct: bool
    example: str | None = None
    """An example of a wrong value, if there was one."""


class Traffic(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What one rank measured in one part of a check."""

    subject: str = ""
    subjects: Tally = 0
    """How many readings with a subject are to follow this one."""
    ranks: Tally = 0
    results: Tally = 0
    """How many results were compared with values that the rank computed locally."""
    wrong: Tally = 0
    example: str | None = None
    senders: Sequence[int] = ()
    """The ranks whose data arrived wrong. A wrong sum does not identify a sender."""
    timings: Sequence[Timing] = ()
    """The timings in order of size. The largest size is timed twice."""
    throughput: Throughput | None = None
    seconds: float = 0
    copies: Sequence[Copy] = ()
    route: Route | None = None
    left_out: str | None = None
    """Why the subject does not apply."""

    def __post_init__(self) -> None:
        if self.timings and self.ranks < 2:
            raise ValueError("timings of fewer than two ranks")
        if self.timings and max(self.top_gbps) > MAX_NVLINK_GBPS:
            raise ValueError(f"a bus bandwidth of {max(self.top_gbps):,.0f} GB/s")
        if self.timings and self.timings[-1].size_bytes < _MIN_LARGEST and self.timings[-1].seconds < _NOT_SLOW:
            raise ValueError("timings that end at a small size for no reason")

    @property
    def top_gbps(self) -> list[float]:
        """The bus bandwidths at the largest size that the time allowed."""
        largest = self.timings[-1].size_bytes
        return [timing.bus_gbps(self.ranks) for timing in self.timings if timing.size_bytes == largest]


def timing_of(readings: Iterable[Traffic]) -> Traffic | None:
    return next((traffic for traffic in readings if traffic.timings), None)


def wrong_value_in(readings: Sequence[Traffic]) -> str | None:
    """Returns an example of a wrong value, or None if all values were right."""
    if not any(traffic.example or traffic.wrong or traffic.senders or traffic.copies for traffic in readings):
        return None  # A large run asks this for every rail in every round.
    examples = (
        example for traffic in readings for example in (traffic.example, *(copy.example for copy in traffic.copies))
    )
    unnamed = "no example is recorded" if any(traffic.wrong or traffic.senders for traffic in readings) else None
    return next(filter(None, examples), unnamed)
