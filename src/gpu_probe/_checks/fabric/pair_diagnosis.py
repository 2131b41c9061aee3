"""Says what the trials of pairs have shown so far, and which nodes and pairs need more."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gpu_probe._checks.fabric import link_faults, link_noise, shared_causes
from gpu_probe._checks.fabric.grading import FAILED, UNTIMED, Graded, Pair, Place, Thresholds, Trial, grade
from gpu_probe._checks.fabric.link_faults import Fault
from gpu_probe._checks.fabric.rail_evidence import (
    MAX_PARTNERS,
    RailEvidence,
    is_far_slow,
)

FULL_ROUNDS = 3
"""At most so many rounds test all nodes, unless their results call for more."""


@dataclass(frozen=True)
class Diagnosis:
    faults: list[Fault]
    known_good: set[str]
    """The nodes that were good on every rail that was measured."""
    blamed: set[str]
    open: dict[str, float]
    """The nodes for which another trial could decide, with the evidence against each. A failure counts as infinite."""
    urgent: set[str]
    """The open nodes that failed, or were slower than congestion can explain."""
    need_their_switch: set[str]
    """The open nodes whose next partner must be on the same switch."""
    retests: set[Pair]
    """The pairs that could show a bad path, or a cause that two nodes share."""
    faster: set[str]
    """The nodes that were far faster than the peer median. The others may all be slow."""
    graded: dict[Trial, Graded]
    is_timed: bool


def diagnose(places: Mapping[str, Place], trials: Sequence[Trial], thresholds: Thresholds) -> Diagnosis:
    """Diagnoses each rail separately. `trials` must be in the order of their rounds."""
    graded, by_rail, is_timed = grade(places, trials, thresholds), defaultdict(list), thresholds != UNTIMED
    for result in graded:
        by_rail[result.trial.rail].append(result)
    convicts = link_noise.convicts(len(places), len(by_rail))
    rails = [RailEvidence(places, results, thresholds, convicts) for _, results in sorted(by_rail.items())]
    measured, blamed = {node for rail in rails for node in rail.trials_with}, set().union(*(r.blamed for r in rails))
    faults = link_faults.find(places, rails, thresholds)

    doubts, urgent = dict.fromkeys(_with_untried_rails(places, trials) | (places.keys() - measured), 0.0), set()
    for rail in rails:
        for node in rail.open(min_trials=1 + is_timed):
            has_failed = node not in rail.known_good and rail.has_failed(node)
            if has_failed or rail.evidence[node] > 0 or node not in blamed:
                doubts[node] = max(doubts.get(node, -math.inf), math.inf if has_failed else rail.evidence[node])
            if has_failed or (
                node not in rail.known_good and any(map(is_far_slow, rail.results(node, rail.trials_with[node])))
            ):
                urgent.add(node)
    doubts |= dict.fromkeys(_not_yet_tried_alone(faults, trials, len(places)) - doubts.keys(), convicts)
    return Diagnosis(
        faults=faults,
        known_good=measured.difference(*(rail.trials_with.keys() - rail.known_good for rail in rails)),
        blamed=blamed,
        open=doubts,
        urgent=urgent,
        need_their_switch={n for n in doubts for r in rails if n in r.trials_with and r.needs_its_own_switch(n)},
        retests={pair for rail in rails for pair in (*rail.retests(), *shared_causes.pairs_to_try(places, rail))},
        faster={n for r in graded if r.grade == "good" and r.share * thresholds.far_slower > 1 for n in r.trial.pair},
        graded=dict(zip(trials, graded, strict=True)),
        is_timed=is_timed,
    )


def testable_rails(places: Mapping[str, Place]) -> dict[str, int]:
    """Returns how many of each node's rails can be tested, because some other node has them too."""
    counts = defaultdict(list)
    for place in places.values():
        counts[place.domain].append(place.rails)
    most = {domain: sorted([0, *rail_counts])[-2] for domain, rail_counts in counts.items()}
    return {node: min(place.rails, most[place.domain]) for node, place in places.items()}


def _with_untried_rails(places: Mapping[str, Place], trials: Sequence[Trial]) -> set[str]:
    """Returns the nodes with an untested rail. That happens when a partner has its own problem on that rail."""
    by_meeting, rails, meetings = defaultdict(set), defaultdict[str, set[int]](set), Counter[str]()
    for trial in trials:
        by_meeting[trial.pair, trial.round].add(trial.rail)
    for (pair, _), tried in by_meeting.items():
        for node in pair:
            rails[node] |= tried
            meetings[node] += 1
    lacking = (node for node, due in testable_rails(places).items() if len(rails[node]) < due)
    return {node for node in lacking if meetings[node] < MAX_PARTNERS}


def _not_yet_tried_alone(faults: Sequence[Fault], trials: Sequence[Trial], nodes: int) -> set[str]:
    """Returns the slow nodes that were tried only while all nodes were sending. That traffic may be the cause."""
    mild = (
        f
        for f in faults
        if f.kind != "undecided"
        and f.evidence.grade not in FAILED
        and f.partners
        and f.evidence.share >= link_noise.CONGESTION_LEAVES
    )
    if not (slow := {fault.nodes[0] for fault in mild}):
        return set()
    by_round = defaultdict[int, set[str]](set)
    for trial in trials:
        by_round[trial.round].update(trial.pair)
    return slow.difference(*(t for at, t in enumerate(by_round.values()) if at >= FULL_ROUNDS or len(t) < nodes - 1))
