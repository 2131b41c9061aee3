"""Checks that all ranks end training with the same parameters and, if they do not, finds which are at fault."""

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

_Fingerprints = Sequence[tuple[Rank[Any], tuple[str, str]]]
"""Each rank with its fingerprint, and the hardware and software conditions that the fingerprint may depend on."""

_REPLICAS_NOT_COMPARED = Code(
    "train.replicas-not-compared", "These records have the parameters of only one rank, so no replicas were compared."
)
_REPLICAS_AGREE = Code("train.replicas-agree", "All replicas end with the same parameters.")
_REPLICAS_TIE = Code(
    "train.replicas-tie",
    "The replicas end with different parameters, and there is no majority.",
    "Train on these nodes again with more ranks, so that a majority can decide.",
    cleared_by=_REPLICAS_AGREE,
)
_REPLICA_DIFFERS = Code(
    "train.replica-differs",
    "One rank ends with parameters that differ from the majority's.",
    RETEST,
    cleared_by=_REPLICAS_AGREE,
)
_REPLICAS_SPLIT = Code(
    "train.replicas-split",
    "Several ranks end with the same wrong parameters.",
    "An all-reduce delivered wrong values: run `gpu-probe fabric --level deep` on all these nodes.",
    cleared_by=_REPLICAS_AGREE,
)


def judge(fingerprints: _Fingerprints) -> Iterator[Finding]:
    votes = Counter(digest for _, (digest, _) in fingerprints)
    if len(fingerprints) < 2:
        yield _REPLICAS_NOT_COMPARED("skip")
        return
    if len(votes) == 1:
        yield _REPLICAS_AGREE("pass", f"{len(fingerprints):,} replicas end bit-identical.")
        return
    kinds, winner = {fingerprint for _, fingerprint in fingerprints}, majority(votes.elements())
    follows_conditions = len(kinds) == len({conditions for _, conditions in kinds})
    for finding in _blame(fingerprints, votes, winner):
        limited = with_limit(finding, len(fingerprints) - votes.most_common(1)[0][1], UNIT, 0, "the majority")
        yield _blamed_on_mixed_nodes(limited) if follows_conditions else limited


def _blame(fingerprints: _Fingerprints, votes: Counter[str], winner: str | None) -> Iterator[Finding]:
    all_nodes = tuple(dict.fromkeys(rank.node for rank, _ in fingerprints))
    if not winner:
        message = f"{len(fingerprints):,} replicas end with different parameters, and there is no majority."
        yield _REPLICAS_TIE("fail", message, suspects=all_nodes)
        return
    message = f"Its parameters differ at the end from those that {votes[winner]:,} other ranks agree on."
    yield from (
        rank.attribute(_REPLICA_DIFFERS("fail", message)) for rank, (digest, _) in fingerprints if votes[digest] == 1
    )
    # Faulty GPUs do not give identical errors, but all GPUs behind one bad link do. They may even be the majority.
    if same_wrong := [rank for rank, (digest, _) in fingerprints if digest != winner and votes[digest] > 1]:
        nodes = tuple(dict.fromkeys(rank.node for rank in same_wrong))
        message = f"{len(same_wrong):,} ranks on {fold_hosts(nodes)} end with the same wrong parameters."
        yield _REPLICAS_SPLIT("fail", message, suspects=nodes if len(nodes) == 1 else all_nodes)


def _blamed_on_mixed_nodes(fail: Finding) -> Finding:
    message = f"{fail.message} The hardware or software differs too."
    return replace(
        fail, status="error", message=message, action="Use nodes of one type, with the same image, in a job."
    )
