"""Compares results bit for bit between all GPUs of a run that computed them under the same conditions."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpu_probe._model.check import Check
from gpu_probe._model.codes import RETEST, Code, with_limit
from gpu_probe._model.comparisons import Fingerprint, Fingerprints
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._model.task import Evidence
from gpu_probe._rules.outcomes import blamed_on_software
from gpu_probe._rules.votes import is_most, majority

_MAJORITY = "the majority"
_MAX_NAMED = 4

_AGREE = Code("bits.agree", "GPUs of the same model give the same bits.")
_ONLY_IN_NODE = Code(
    "bits.only-in-node",
    "No other node has the same GPUs, software and data, so bits were compared only within this one.",
)
_ALONE = Code(
    "bits.alone", "No other GPU has the same model and software, so its bits were not compared with another's."
)
_OUTVOTED = Code(
    "bits.outvoted",
    "The GPU's bits differ from those that most others agree on.",
    RETEST,
    not_cleared_with=(_ALONE, _ONLY_IN_NODE),
)
_TIE = Code(
    "bits.tie",
    "GPUs give different bits, and there is no majority.",
    "Test these again together with more GPUs of the same model, so that a majority can decide.",
    not_cleared_with=(_ALONE, _ONLY_IN_NODE),
)
_BEYOND_BOUNDS = Code("bits.beyond-bounds", "A result is wrong by more than rounding can explain.", RETEST)


class Voter(NamedTuple):
    node: str
    local_rank: int
    gpu: Gpu | None
    rank: int | None = None

    def attribute(self, finding: Finding) -> Finding:
        return replace(finding, node=self.node, gpu=self.gpu, rank=self.rank)

    def __str__(self) -> str:
        if self.rank is not None:
            return f"{self.node} rank {self.rank}" + (f" (GPU {self.gpu.label}, {self.gpu.uuid})" if self.gpu else "")
        return (
            f"{self.node} GPU {self.gpu.label} ({self.gpu.uuid})"
            if self.gpu
            else f"{self.node} worker {self.local_rank}"
        )


Marks = tuple[Fingerprint, ...]
Ballot = dict[Fingerprint, list[Voter]]
"""The voters for each fingerprint of one case, under one set of conditions."""


def marks(rule: Fingerprints, evidence: Evidence[Any]) -> Marks:
    """Returns the latest fingerprint of each case."""
    return tuple({(mark.case, mark.conditions): mark for mark in rule.of(evidence)}.values())


def judge_fingerprints(check: Check[Any], submitted: Iterable[tuple[Voter, Marks]]) -> Iterator[Finding]:
    voters_by_marks = defaultdict(list)  # Nearly all GPUs agree on every case, so they are handled as a group.
    for voter, fingerprints in submitted:
        voters_by_marks[fingerprints].append(voter)
    ballots: dict[tuple[str, str], Ballot] = defaultdict(lambda: defaultdict(list))
    for fingerprints, voters in voters_by_marks.items():
        for mark in fingerprints:
            ballots[mark.case, mark.conditions][mark] += voters
    shared = {key for key, ballot in ballots.items() if _voter_count(ballot) > 1}
    compared, alone = list[Voter](), list[Voter]()
    for fingerprints, voters in voters_by_marks.items():
        if fingerprints:
            (compared if any((mark.case, mark.conditions) in shared for mark in fingerprints) else alone).extend(voters)
    findings = (*_count_votes(list(ballots.values()), compared, alone), *_isolated_nodes(voters_by_marks, compared))
    return (replace(finding, check=check.name) for finding in findings)


def _isolated_nodes(voters_by_marks: dict[Marks, list[Voter]], compared: Sequence[Voter]) -> Iterator[Finding]:
    """Yields a skip for each node whose GPUs were compared only with each other, and could share the same error."""
    nodes: dict[str, set[str]] = defaultdict(set)
    for fingerprints, voters in voters_by_marks.items():
        for conditions in {mark.conditions for mark in fingerprints}:
            nodes[conditions].update(voter.node for voter in voters)
    if len(set().union(*nodes.values())) > 1:
        with_peers = set().union(*(group for group in nodes.values() if len(group) > 1))
        for node in sorted({voter.node for voter in compared} - with_peers):
            yield _ONLY_IN_NODE("skip", node=node)


def _voter_count(ballot: Ballot) -> int:
    return sum(map(len, ballot.values()))


def _count_votes(ballots: Sequence[Ballot], compared: Sequence[Voter], alone: Sequence[Voter]) -> Iterator[Finding]:
    wrong: dict[Voter, list[Fingerprint]] = defaultdict(list)
    all_wrong: dict[Voter, list[Fingerprint]] = defaultdict(list)
    outvoted: dict[Voter, list[tuple[str, int]]] = defaultdict(list)
    for ballot in ballots:
        votes = Counter[str]()
        for mark, voters in ballot.items():
            votes[mark.digest] += len(voters)
        for mark, voters in ballot.items():
            for voter in voters if mark.wrong else ():
                (all_wrong if is_most(votes[mark.digest], votes.total()) else wrong)[voter].append(mark)
        in_bounds = {mark: voters for mark, voters in ballot.items() if not mark.wrong}
        if len(in_bounds) > 1 and (
            winner := majority(mark.digest for mark, voters in in_bounds.items() for _ in voters)
        ):
            for mark, voters in in_bounds.items():
                for voter in voters if mark.digest != winner else ():
                    outvoted[voter].append((mark.case, votes[winner]))

    yield from (_beyond_bounds(voter, fingerprints) for voter, fingerprints in wrong.items())
    yield from (blamed_on_software(_beyond_bounds(voter, fingerprints)) for voter, fingerprints in all_wrong.items())
    for voter, lost in outvoted.items():
        who = "Its" if voter.gpu or voter.rank is not None else f"Worker {voter.local_rank}'s"
        message = (
            f"{who} bits differ from those that {lost[0][1]:,} others agree on, "
            f"in {_listed([case for case, _ in lost])}."
        )
        finding = voter.attribute(_OUTVOTED("fail", message))
        yield with_limit(finding, len(lost), "results", 0, _MAJORITY)

    faulty = wrong.keys() | outvoted.keys()
    ties = _ties(ballots, faulty)
    for tied, cases in ties.items():
        message = f"{_listed(list(map(str, tied)))} give different bits in {_listed(cases)}, and there is no majority."
        yield _TIE("fail", message, suspects=tuple(dict.fromkeys(voter.node for voter in tied)))
    if len(agreeing := set(compared) - {*faulty, *all_wrong, *itertools.chain(*ties)}) > 1:
        first = min(agreeing)
        who = "ranks" if first.rank is not None else "GPUs" if first.gpu else "workers"
        yield _AGREE("pass", f"{len(agreeing):,} {who} agree bit for bit.")
    for voter in alone:
        yield voter.attribute(_ALONE("skip"))


def _ties(ballots: Sequence[Ballot], faulty: set[Voter]) -> dict[tuple[Voter, ...], list[str]]:
    """Returns the tied voters and their cases. A GPU that is known to be faulty is left out, so it causes no tie."""
    ties = defaultdict(list)
    for ballot in (ballot for ballot in ballots if len(ballot) > 1):
        remaining = {v: mark for mark, voters in ballot.items() if not mark.wrong for v in voters if v not in faulty}
        if len(set(remaining.values())) > 1:
            ties[tuple(sorted(remaining))].append(next(iter(remaining.values())).case)
    return ties


def _beyond_bounds(voter: Voter, wrong: Sequence[Fingerprint]) -> Finding:
    message = f"Wrong by more than rounding can explain, in {_listed([m.case for m in wrong])}: {wrong[0].wrong}."
    finding = voter.attribute(_BEYOND_BOUNDS("fail", message))
    return with_limit(finding, len(wrong), "results", 0, "the host's answer")


def _listed(names: Sequence[str]) -> str:
    more = len(names) - _MAX_NAMED
    return ", ".join(names[:_MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")
