"""Checks the torch features that training uses. A failure blames hardware only if plain collectives fail too."""

from collections.abc import Iterator

from gpu_probe._checks.fabric import group_setup
from gpu_probe._model.check import GroupCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._model.traffic import Traffic

_FEATURES = 4

_OK = Code("framework.ok", "DDP and the other features of torch gave the expected results.")
_FEATURE_LEFT_OUT = Code("framework.feature-left-out", "One feature of torch cannot be tested here.")


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._checks.fabric.workloads import features

    with group_setup.group(task) as group:
        for name, feature in features.FEATURES.items():
            seen = Traffic(subject=name, ranks=group.size)
            feature(group, seen)
            yield seen


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    tried, ranks = [traffic.subject for traffic in evidence.readings if traffic.results], evidence.readings[0].ranks
    yield _OK("pass", f"Correct on {ranks} rank{'s' * (ranks > 1)}: {', '.join(tried)}.")
    yield from (
        _FEATURE_LEFT_OUT("skip", f"{traffic.subject}: {traffic.left_out}.")
        for traffic in evidence.readings
        if traffic.left_out
    )


CHECK = GroupCheck(
    name="framework",
    proves="SyncBatchNorm, sparse gradients, DDP and forked data loaders give the expected results on a node.",
    level="quick",
    reading=Traffic,
    measure=measure,
    judge=judge,
    is_complete=lambda seen, local_rank, local_size: (
        sum(bool(part.ranks and (part.results or part.left_out)) for part in seen) >= _FEATURES
    ),
)
