"""The order in which a rank verifies and times all-reduce at growing sizes. `workloads/bandwidth.py` does the steps.

Rails that share a NIC must share its bandwidth while they are timed, although they start at different moments and may
stop at different sizes. So they wait for each other, and each keeps sending until all have been timed.
"""

from collections.abc import Generator
from typing import NamedTuple

from gpu_probe._model.traffic import TOO_SLOW_TO_GROW, Timing

SMALLEST, SECOND, GROWTH = 8, 1024, 4
BATCHES = 3
RAIL_WAIT_SECONDS = 5
"""The longest time that a rail waits for the node's other rails, at each of three points."""

_BATCH_SECONDS, _LAST_BATCH_SECONDS = 0.005, 0.04
_MAX_IN_A_BATCH = 20


class Verify(NamedTuple):
    """Verifies and warms up a new size."""

    size_bytes: int


class Time(NamedTuple):
    """Runs `BATCHES` batches at the last verified size. The answer is the seconds of one all-reduce."""

    repeats: int


class Highest(NamedTuple):
    """The answer is the maximum over the group's ranks, for decisions on which all must agree."""

    value: float


class Arrive(NamedTuple):
    """Waits until this many of the node's rails have come to the point. The answer is how many have."""

    point: str
    wait_for: int


Step = Verify | Time | Highest | Arrive


def steps(largest: int, rails: int = 1) -> Generator[Step, float, list[Timing]]:
    """Grows the size up to `largest` for as long as the time allows, so that a very slow link is measured too."""
    timings, size, expected = list[Timing](), SMALLEST, 0.0
    while True:
        yield Verify(size)
        if size == SMALLEST and rails > 1:  # NCCL has now connected. A rail that has not is not awaited again.
            rails = int((yield Arrive("connected", rails)))
        batch = _LAST_BATCH_SECONDS if size == largest else _BATCH_SECONDS
        time = Time(max(1, min(_MAX_IN_A_BATCH, int(batch / expected))) if expected else 1)
        if size == largest:
            break
        timings.append(Timing(size, (yield time)))
        if (agreed := (yield Highest(timings[-1].seconds))) > TOO_SLOW_TO_GROW:
            break
        size, expected = max(size * GROWTH, SECOND), agreed * 2

    # The two ends may have seen different numbers of rails, but must take the same steps.
    is_shared = yield Highest(rails > 1)
    if is_shared:
        timings = [timing for timing in timings if timing.size_bytes < size]
        rails = int((yield Arrive("sized", rails)))
    while len(timings) < 2 or timings[-2].size_bytes < size:
        timings.append(Timing(size, (yield time)))
    busy_seconds = 0.0
    while is_shared and (yield Highest((yield Arrive("timed", 0)) < rails and busy_seconds < RAIL_WAIT_SECONDS)):
        busy_seconds += BATCHES * (yield Time(1))
    return timings
