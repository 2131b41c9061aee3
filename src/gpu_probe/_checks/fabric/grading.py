"""Grades each measurement between two nodes by comparing it with the median of its peers."""

import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

Pair = tuple[str, str]
Grade = Literal["wrong", "broken", "slow", "low", "good", "works"]
"""`low` is between the two thresholds. `works` means that the pair finished, but has no peers to compare with."""
BAD: tuple[Grade, ...] = ("wrong", "broken", "slow")
"""The bad grades, from worst to best."""

_MAX_OVERSUBSCRIBED = 4


class Place(NamedTuple):
    kind: str = ""
    """Only nodes of the same kind are each other's peers."""
    switch: str | None = None
    domain: str = ""
    """The NVLink domain. Only nodes of the same domain are paired."""
    rails: int = 0


class Trial(NamedTuple):
    """One rail between two nodes, in one round."""

    round: int
    pair: Pair
    rail: int
    gbps: float | None
    """It is None if the trial did not finish."""
    wrong: bool = False


class Thresholds(NamedTuple):
    """The lowest shares of the peer median at which a trial is good, and at which it is not yet slow."""

    good: float
    slow: float


JUDGED, REHEARSED, UNTIMED = Thresholds(0.95, 0.9), Thresholds(0.25, 0.25), Thresholds(0, 0)


class Graded(NamedTuple):
    trial: Trial
    grade: Grade
    peer_median: float | None


def grade(places: Mapping[str, Place], trials: Sequence[Trial], thresholds: Thresholds) -> list[Graded]:
    """Grades the trials, which must all be of the same rail."""

    def link(trial: Trial) -> tuple[str | None, bool]:
        first, second = (places[node] for node in trial.pair)
        return first.kind if first.kind == second.kind else None, first.switch != second.switch

    by_link = defaultdict(list)
    for trial in trials:
        by_link[link(trial)].append(trial)
    peer_median = {key: _peer_median(peers, thresholds) for key, peers in by_link.items() if key[0] is not None}

    def graded(trial: Trial) -> Graded:
        kind, crosses_switches = link(trial)
        near, far = peer_median.get((kind, False), 0), peer_median.get((kind, True), 0)
        reference = (max(far, near / _MAX_OVERSUBSCRIBED) if crosses_switches else max(near, far)) or None
        if trial.wrong or trial.gbps is None:
            return Graded(trial, "wrong" if trial.wrong else "broken", reference)
        if not reference:
            return Graded(trial, "works", None)
        share = trial.gbps / reference
        return Graded(
            trial, "good" if share >= thresholds.good else "low" if share >= thresholds.slow else "slow", reference
        )

    return list(map(graded, trials))


def _peer_median(trials: Sequence[Trial], thresholds: Thresholds) -> float:
    """Returns the median of the trials that are not slow. One bad node in four would spoil half of all trials."""
    rates = [(trial.pair, trial.gbps) for trial in trials if trial.gbps]
    best: dict[str, float] = {}
    for pair, gbps in rates:
        for node in pair:
            best[node] = max(gbps, best.get(node, 0))
    if not best:
        return 0
    upper_quartile = sorted(best.values())[3 * len(best) // 4]
    return statistics.median(gbps for _, gbps in rates if gbps >= thresholds.slow * upper_quartile)
