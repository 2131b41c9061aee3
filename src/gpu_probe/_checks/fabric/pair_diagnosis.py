"""Finds the faulty node, rail, path or switch from the trials of pairs. docs/fabric.md describes the rules."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gpu_probe._checks.fabric import link_noise, shared_causes
from gpu_probe._checks.fabric.grading import BAD, FAILED, JUDGED, UNTIMED, Graded, Pair, Place, Thresholds, Trial, grade
from gpu_probe._checks.fabric.rail_evidence import (
    MAX_PARTNERS,
    MIN_PARTNERS,
    RailEvidence,
    grade_of,
    is_far_slow,
    worst,
)

FULL_ROUNDS = 3
"""At most so many rounds test all nodes, unless their results call for more."""
_TRIALS_FOR_LOW = 4  # Fewer are a little low by noise alone.


class Fault(NamedTuple):
    kind: Literal["node", "intermittent", "switch", "shared", "path", "passing", "uneven", "undecided"]
    """A `passing` fault is a path that failed once and then worked. In an `uneven` network many paths are slow."""
    nodes: tuple[str, ...]
    rail: int
    evidence: Graded
    partners: tuple[str, ...] = ()
    switch: str | None = None
    """The switch, or for a `shared` cause the first of its nodes."""
    is_confirmed: bool = True
    """It is False if the trials are too few to rule out congestion."""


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
    faults = _one_cause_for_all_rails([fault for rail in rails for fault in _faults(places, rail, thresholds)])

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
        f for f in faults if f.kind != "undecided" and f.partners and f.evidence.share >= link_noise.CONGESTION_LEAVES
    )
    if not (slow := {fault.nodes[0] for fault in mild}):
        return set()
    by_round = defaultdict[int, set[str]](set)
    for trial in trials:
        by_round[trial.round].update(trial.pair)
    return slow.difference(*(t for at, t in enumerate(by_round.values()) if at >= FULL_ROUNDS or len(t) < nodes - 1))


def _faults(places: Mapping[str, Place], rail: RailEvidence, thresholds: Thresholds) -> Iterator[Fault]:
    own = [fault for node in sorted({*rail.failing, *rail.slow_with}) if (fault := _own_fault(rail, node))]
    # In a tiered network, a node that is as slow as the slow pairs has only not met a partner of its own tier.
    tier = rail.tier_share()
    in_tier = {fault.nodes[0] for fault in own if tier and fault.evidence.share >= thresholds.far_slower * tier}
    causes = shared_causes.find(places, rail, {f.nodes[0]: f.evidence for f in own if f.nodes[0] not in in_tier})
    for fault in (fault for fault in own if fault.nodes[0] not in in_tier):
        cause = causes.get(fault.nodes[0])
        yield fault._replace(kind=cause.kind, switch=cause.name) if cause else fault
    if uneven := (rail.uneven - rail.blamed) | in_tier:
        between = (r for node in uneven for r in rail.results(node, rail.uneven & rail.trials_with[node].keys()))
        if slow := [result for result in between if result.grade == "slow"] or [f.evidence for f in own if in_tier]:
            yield Fault("uneven", tuple(sorted(uneven)), rail.rail, _middle(slow))
    yield from (Fault("intermittent", (node,), rail.rail, _middle(slow)) for node, slow in rail.intermittent())
    yield from _path_faults(rail)
    named = {fault.nodes[0] for fault in own}
    for node in sorted(rail.trials_with.keys() - rail.known_good - rail.failing):
        if (result := _unexplained(rail, node)) and (result.grade in FAILED or node not in named):
            yield Fault("undecided", (node,), rail.rail, result, tuple(rail.trials_with[node]))


def _one_cause_for_all_rails(faults: Sequence[Fault]) -> list[Fault]:
    """If several of a node's rails are equally slow, most of them decide whether that is its own fault."""
    by_node = defaultdict(list)
    for fault in (f for f in faults if f.kind in ("node", "shared", "switch", "uneven") and f.evidence.trial.gbps):
        for node in fault.nodes if fault.evidence.grade not in FAILED else ():
            by_node[node].append(fault)

    def joined(fault: Fault) -> Fault:
        others = by_node[fault.nodes[0]] if fault.kind != "uneven" else ()
        alike = [other for other in others if shared_causes.is_same_speed(other.evidence.share, fault.evidence.share)]
        if fault not in alike:
            return fault
        causes = [other for other in alike if other.kind != "node"]
        if 2 * len(causes) < len(alike):
            return fault._replace(kind="node", switch=None)
        cause = causes[0] if fault.kind == "node" else fault
        return fault._replace(kind=cause.kind, switch=cause.switch, evidence=cause.evidence)

    return list(map(joined, faults))


def _path_faults(rail: RailEvidence) -> Iterator[Fault]:
    for pair, history in rail.bad_paths():
        bad = [result for result in history if result.grade in BAD]
        if worst(bad).grade in FAILED:
            failed_once: Literal["undecided", "passing"] = "undecided" if len(history) == 1 else "passing"
            yield Fault("path" if len(bad) > 1 else failed_once, pair, rail.rail, worst(bad))
        # One mildly slow trial between two good nodes is congestion, unless another try shows otherwise.
        elif not rail.uneven.issuperset(pair) and (len(bad) > 1 or bad[0].share < link_noise.UNDER_HALF):
            yield Fault("path" if len(bad) > 1 else "undecided", pair, rail.rail, _middle(bad))


def _unexplained(rail: RailEvidence, node: str) -> Graded | None:
    """Returns the worst trial of a node that is not known to be good, unless chance explains it."""
    partners = sorted(rail.telling_partners(node))
    result, grades = worst(rail.results(node, partners)), {grade_of(rail.trials_with[node][p]) for p in partners}
    if result.grade in FAILED:
        return result
    if "slow" not in grades or ("good" in grades and node not in rail.slow_with):
        return None
    return result._replace(grade="low") if "low" in grades else result


def _own_fault(rail: RailEvidence, node: str) -> Fault | None:
    if node in rail.failing:
        partners = rail.failed_with(node, rail.trials_with.keys() - rail.failing)
        return Fault("node", (node,), rail.rail, worst(rail.results(node, partners)), partners)
    if len(partners := rail.slow_with[node]) < MIN_PARTNERS:
        return None
    results = [result for result in rail.results(node, partners) if result.weight > 0]
    typical = _middle(results)
    trials = sum(map(len, rail.trials_with[node].values()))
    if typical.grade == "low" and trials < min(_TRIALS_FOR_LOW, len(rail.trials_with) - 1):
        return None
    with_other_kinds = (r for r in rail.results(node, rail.trials_with[node]) if r.grade == "works")
    if any(JUDGED.far_slower * (r.trial.gbps or 0) > (typical.trial.gbps or 0) for r in with_other_kinds):
        return Fault("undecided", (node,), rail.rail, typical, partners)  # The way to all its peers may be slow.
    is_beyond_congestion = all(map(is_far_slow, results))
    was_always_slow = len(partners) > MIN_PARTNERS and trials == sum(result.grade == "slow" for result in results)
    is_sure = node in rail.blamed or typical.grade == "low" or is_beyond_congestion or was_always_slow
    return Fault("node", (node,), rail.rail, typical, partners, is_confirmed=is_sure)


def _middle(results: Sequence[Graded]) -> Graded:
    share = statistics.median_high(result.share for result in results)
    return next(result for result in results if result.share == share)
