"""Compares results bit for bit between all of a run's GPUs that worked them out under equal conditions."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpu_probe._checks.spec import RETEST, Check, Fingerprint
from gpu_probe._checks.state import against
from gpu_probe._judge.node import NodeRecords, on_the_software
from gpu_probe._limits import is_most, majority
from gpu_probe._records import Finding, Gpu, Manifest

_MOST_NAMED = 4
_BREAK_THE_TIE = "Test these again together with more GPUs of the same model, so that a majority can decide."


class Voter(NamedTuple):
    node: str
    slot: int
    gpu: Gpu | None

    def __str__(self) -> str:
        return f"{self.node} GPU {self.gpu.label} ({self.gpu.uuid})" if self.gpu else f"{self.node} worker {self.slot}"


Ballot = dict[Voter, Fingerprint]


def judge_fingerprints(manifest: Manifest, check: Check[Any], nodes: Sequence[NodeRecords]) -> Iterator[Finding]:
    ballots: dict[tuple[str, str], Ballot] = defaultdict(dict)
    if check.fingerprints:
        for records in nodes:
            for slot, evidence in records.each_evidence(manifest, check):
                voter = Voter(records.node, slot or 0, records.gpu(slot))
                for mark in check.fingerprints(evidence):
                    ballots[mark.case, mark.conditions][voter] = mark
    return (replace(finding, check=check.name) for finding in _count(list(ballots.values())))


def _count(ballots: Sequence[Ballot]) -> Iterator[Finding]:
    wrong: dict[Voter, list[Fingerprint]] = defaultdict(list)
    all_wrong: dict[Voter, list[Fingerprint]] = defaultdict(list)
    outvoted: dict[Voter, list[tuple[str, int]]] = defaultdict(list)
    for ballot in ballots:
        votes = Counter(mark.digest for mark in ballot.values())
        for voter, mark in ballot.items():
            if mark.wrong:
                (all_wrong if is_most(votes[mark.digest], len(ballot)) else wrong)[voter].append(mark)
        right = {voter: mark for voter, mark in ballot.items() if not mark.wrong}
        if len(votes) > 1 and (winner := majority(mark.digest for mark in right.values())):
            for voter in (voter for voter, mark in right.items() if mark.digest != winner):
                outvoted[voter].append((right[voter].case, votes[winner]))

    yield from (_beyond_bounds(voter, marks) for voter, marks in wrong.items())
    yield from (on_the_software(_beyond_bounds(voter, marks)) for voter, marks in all_wrong.items())
    for voter, lost in outvoted.items():
        who = "Its" if voter.gpu else f"Worker {voter.slot}'s"
        message = f"{who} bits differ from those that {lost[0][1]:,} others agree on, in {_some([c for c, _ in lost])}."
        finding = Finding("fail", message, RETEST, node=voter.node, gpu=voter.gpu)
        yield against(finding, len(lost), "results", 0, "the majority")

    convicted = wrong.keys() | outvoted.keys()
    ties = _ties(ballots, convicted)
    for voters, cases in ties.items():
        message = f"{_some(list(map(str, voters)))} give different bits in {_some(cases)}, and there is no majority."
        yield Finding("fail", message, _BREAK_THE_TIE, suspects=tuple(dict.fromkeys(voter.node for voter in voters)))
    yield from _agreement(ballots, {*convicted, *all_wrong, *itertools.chain(*ties)})


def _ties(ballots: Sequence[Ballot], convicted: set[Voter]) -> dict[tuple[Voter, ...], list[str]]:
    """A GPU that is known to be wrong makes no suspect of one that differs from it."""
    ties = defaultdict(list)
    for ballot in ballots:
        left = {voter: mark for voter, mark in ballot.items() if voter not in convicted and not mark.wrong}
        if len({mark.digest for mark in left.values()}) > 1:
            ties[tuple(left)].append(next(iter(left.values())).case)
    return ties


def _agreement(ballots: Sequence[Ballot], troubled: set[Voter]) -> Iterator[Finding]:
    compared = {voter for ballot in ballots if len(ballot) > 1 for voter in ballot}
    if len(agreeing := compared - troubled) > 1:
        yield Finding("pass", f"{len(agreeing):,} {'GPUs' if min(agreeing).gpu else 'workers'} agree bit for bit.")
    for voter in dict.fromkeys(voter for ballot in ballots for voter in ballot if voter not in compared):
        message = "No other GPU has the same model and software, so its bits were not compared with another's."
        yield Finding("skip", message, node=voter.node, gpu=voter.gpu)


def _beyond_bounds(voter: Voter, marks: Sequence[Fingerprint]) -> Finding:
    message = f"Wrong by more than rounding can explain, in {_some([mark.case for mark in marks])}: {marks[0].wrong}."
    finding = Finding("fail", message, RETEST, node=voter.node, gpu=voter.gpu)
    return against(finding, len(marks), "results", 0, "the host's answer")


def _some(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMED
    return ", ".join(names[:_MOST_NAMED]) + (f" and {more:,} more" if more > 0 else "")
