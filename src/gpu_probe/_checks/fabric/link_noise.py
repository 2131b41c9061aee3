"""Measures how much the run's healthy links vary, and from that how much one trial says about a link.

Evidence is the natural logarithm of odds: how much more likely the trials are for a slow link than for a healthy one.
The evidence of several trials adds up. A slow trial weighs little where healthy links are often as slow.
"""

import bisect
import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpu_probe._model.quantities import MEDIAN_DEVIATION

CLEARS, WARNS = -2.5, 5.0
"""At or under the first sum a link needs no further trial. From the second on it is reported."""
WITHOUT_PEERS = -1.0
"""A link that can only be compared with its port's rate is tried three times, and its best trial counts."""
CONGESTION_LEAVES = 0.55
"""Congestion seldom leaves less than this share of the speed."""
UNDER_HALF = 0.45
"""Two flows on one route get half of the speed each. A share under this is less than that, even with noise."""

_MOST_FOR_HEALTH, _MOST_FOR_SLOWNESS = 5.0, 8.0
_MIN_SPREAD = 0.015
_GOOD_WITHIN_SPREADS = 1.25
# Until a run has measured its congestion, it is assumed to slow 5% of the trials by 10 to 50%.
_ASSUMED_TRIALS, _ASSUMED_CONGESTED, _ASSUMED_SHARES, _ASSUMED_RAREST = 20, 0.05, (0.5, 0.9), 0.001
_RUNS_FOR_ONE_FALSE_FAIL, _NODES_FOR_ONE_FALSE_FAIL = 1000, 100_000


def convicts(nodes: int, rails: int) -> float:
    """Returns the evidence that proves a link slow. The more links a run has, the more often chance comes near it."""
    return math.log(max(1, rails) * max(_NODES_FOR_ONE_FALSE_FAIL, _RUNS_FOR_ONE_FALSE_FAIL * nodes))


class Noise(NamedTuple):
    line: float
    """The share of the peer median that speaks neither for a link nor against it."""
    slope: float
    """The evidence for each unit of share under the line."""
    healthy: Sequence[float]
    """The shares of the trials between healthy nodes, in rising order."""
    rails: int

    def weigh(self, share: float) -> tuple[float, float]:
        """Returns the trial's evidence, and the most that congestion allows it to have."""
        if share >= self.line:
            return max(-_MOST_FOR_HEALTH, self.slope * (self.line - share)), 0
        lowest, highest = _ASSUMED_SHARES
        assumed = max(_ASSUMED_RAREST, _ASSUMED_CONGESTED * min(1, (share - lowest) / (highest - lowest)))
        # Congestion may slow all rails of a pair together, so they count as one trial.
        as_slow, seen = bisect.bisect_right(self.healthy, share) / self.rails, len(self.healthy) / self.rails
        rarity = min(_MOST_FOR_SLOWNESS, math.log((seen + _ASSUMED_TRIALS) / (as_slow + _ASSUMED_TRIALS * assumed)))
        return min(rarity, self.slope * (self.line - share)), rarity


def spread(shares: Sequence[float]) -> float:
    """Returns the standard deviation of healthy trials. Only those above the median are free of congestion."""
    above = [share - 1 for share in shares if share > 1]
    return max(_MIN_SPREAD, statistics.median(above) / MEDIAN_DEVIATION if len(above) > 2 else 0)


def measure(trials: Sequence[tuple[tuple[str, str], int, float]], good: float, slow: float) -> Noise:
    """Each trial is a pair, a rail and its share of the peer median. `good` and `slow` are the thresholds."""
    balance: Counter[tuple[str, int]] = Counter()
    for (first, second), rail, share in trials:
        balance[first, rail] += (vote := 1 if share >= good else -1)
        balance[second, rail] += vote
    # A node counts as healthy by its other trials. This one would otherwise never be a slow one.
    healthy = sorted(
        share
        for (first, second), rail, share in trials
        if min(balance[first, rail], balance[second, rail]) > (1 if share >= good else -1)
    )
    rails = len({rail for _, rail, _ in trials}) or 1
    if good == slow:  # Such a threshold is so low that noise does not matter.
        return Noise(good - 1e-9, 1e9, healthy, rails)
    deviation = min(1 - slow, spread([share for _, _, share in trials]))
    margin = max(1 - good, _GOOD_WITHIN_SPREADS * deviation)
    return Noise(1 - margin, 2 * margin / deviation**2, healthy, rails)
