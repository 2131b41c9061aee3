"""Whether the ranks of a training run end with the same parameters and, if not, who is at fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks.spec import RETEST, Rank
from gpu_probe._checks.state import against
from gpu_probe._formats.slurm import fold_hosts
from gpu_probe._limits import majority
from gpu_probe._records import Finding

UNIT = "replicas"

_Marks = Sequence[tuple[Rank[Any], tuple[str, str]]]
"""Each rank's fingerprint, and the conditions on which it may depend."""


def judge(marks: _Marks) -> Iterator[Finding]:
    votes = Counter(digest for _, (digest, _) in marks)
    if len(marks) < 2:
        yield Finding("skip", "Replicas were not compared, which takes the parameters of two ranks.")
        return
    if len(votes) == 1:
        yield Finding("pass", f"{len(marks):,} replicas end bit-identical.")
        return
    kinds, winner = {mark for _, mark in marks}, majority(votes.elements())
    is_by_kind = len(kinds) == len({conditions for _, conditions in kinds})
    for finding in _blame(marks, votes, winner):
        found = against(finding, len(marks) - votes.most_common(1)[0][1], UNIT, 0, "the majority")
        yield _excused(found) if is_by_kind else found


def _blame(marks: _Marks, votes: Counter[str], winner: str | None) -> Iterator[Finding]:
    everyone = tuple(dict.fromkeys(rank.node for rank, _ in marks))
    if not winner:
        message = f"{len(marks):,} replicas end with different parameters, and there is no majority."
        yield Finding("fail", message, "Train these again with more ranks, so that one stands out.", suspects=everyone)
        return
    message = f"Its parameters end different from those that {votes[winner]:,} other ranks agree on."
    yield from (rank.own(Finding("fail", message, RETEST)) for rank, (digest, _) in marks if votes[digest] == 1)
    # GPUs do not go wrong alike, but all that are behind one bad link do. They may even be the majority.
    if alike := [rank for rank, (digest, _) in marks if digest != winner and votes[digest] > 1]:
        nodes = tuple(dict.fromkeys(rank.node for rank in alike))
        message = f"{len(alike):,} ranks on {fold_hosts(nodes)} end with parameters that differ alike from the others'."
        action = "An all-reduce has carried wrong values: run `gpu-probe fabric --level deep` on all these nodes."
        yield Finding("fail", message, action, suspects=nodes if len(nodes) == 1 else everyone)


def _excused(fail: Finding) -> Finding:
    message = f"{fail.message} The hardware or software differs too."
    return replace(fail, status="error", message=message, action="Put nodes of one kind, with one image, into a job.")
