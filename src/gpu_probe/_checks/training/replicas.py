"""Whether the ranks of a training run end with the same parameters and, if not, who is at fault."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._model.codes import RETEST, Code, with_limit
from gpu_probe._model.comparisons import Rank
from gpu_probe._model.records import Finding
from gpu_probe._rules.votes import majority
from gpu_probe._slurm.hostlists import fold_hosts

UNIT = "replicas"

_Marks = Sequence[tuple[Rank[Any], tuple[str, str]]]
"""Each rank's fingerprint, and the conditions on which it may depend."""

_REPLICAS_NOT_COMPARED = Code(
    "train.replicas-not-compared", "Replicas were not compared, which takes the parameters of two ranks."
)
_REPLICAS_AGREE = Code("train.replicas-agree", "All replicas end with the same parameters.")
_REPLICAS_TIE = Code(
    "train.replicas-tie",
    "The replicas end with different parameters, and there is no majority.",
    "Train these again with more ranks, so that one stands out.",
    cleared_by=_REPLICAS_AGREE,
)
_REPLICA_DIFFERS = Code(
    "train.replica-differs",
    "One rank ends with other parameters than the majority.",
    RETEST,
    cleared_by=_REPLICAS_AGREE,
)
_REPLICAS_SPLIT = Code(
    "train.replicas-split",
    "Several ranks end with the same wrong parameters.",
    "An all-reduce has carried wrong values: run `gpu-probe fabric --level deep` on all these nodes.",
    cleared_by=_REPLICAS_AGREE,
)


def judge(marks: _Marks) -> Iterator[Finding]:
    votes = Counter(digest for _, (digest, _) in marks)
    if len(marks) < 2:
        yield _REPLICAS_NOT_COMPARED("skip")
        return
    if len(votes) == 1:
        yield _REPLICAS_AGREE("pass", f"{len(marks):,} replicas end bit-identical.")
        return
    kinds, winner = {mark for _, mark in marks}, majority(votes.elements())
    is_by_kind = len(kinds) == len({conditions for _, conditions in kinds})
    for finding in _blame(marks, votes, winner):
        found = with_limit(finding, len(marks) - votes.most_common(1)[0][1], UNIT, 0, "the majority")
        yield _excused(found) if is_by_kind else found


def _blame(marks: _Marks, votes: Counter[str], winner: str | None) -> Iterator[Finding]:
    everyone = tuple(dict.fromkeys(rank.node for rank, _ in marks))
    if not winner:
        message = f"{len(marks):,} replicas end with different parameters, and there is no majority."
        yield _REPLICAS_TIE("fail", message, suspects=everyone)
        return
    message = f"Its parameters end different from those that {votes[winner]:,} other ranks agree on."
    yield from (rank.own(_REPLICA_DIFFERS("fail", message)) for rank, (digest, _) in marks if votes[digest] == 1)
    # GPUs do not go wrong alike, but all that are behind one bad link do. They may even be the majority.
    if alike := [rank for rank, (digest, _) in marks if digest != winner and votes[digest] > 1]:
        nodes = tuple(dict.fromkeys(rank.node for rank in alike))
        message = f"{len(alike):,} ranks on {fold_hosts(nodes)} end with parameters that differ alike from the others'."
        yield _REPLICAS_SPLIT("fail", message, suspects=nodes if len(nodes) == 1 else everyone)


def _excused(fail: Finding) -> Finding:
    message = f"{fail.message} The hardware or software differs too."
    return replace(fail, status="error", message=message, action="Put nodes of one kind, with one image, into a job.")
