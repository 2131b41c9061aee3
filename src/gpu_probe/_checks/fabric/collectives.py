"""Checks that every collective gives correct values, on groups of 1, 2, ... up to all of a node's ranks."""

from collections.abc import Iterator

from gpu_probe._checks.fabric import group_setup
from gpu_probe._model.check import GroupCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._model.traffic import Traffic
from gpu_probe._rules.outcomes import ON_CPU

_OK = Code("collectives.ok", "Every collective gave correct values among the node's ranks.")
_ONE_RANK = Code("collectives.one-rank", "The node has one rank, so no data passed between ranks.")


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._checks.fabric.workloads import collectives

    with group_setup.group(task) as world:
        for size in range(1, world.size + 1):
            if group := world.split([range(size)]):
                yield collectives.check_all(group, group_setup.large(task))


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    config, largest = evidence.config, evidence.readings[-1].ranks
    groups = f"groups of 1 to {largest} ranks" if largest > 1 else "one rank"
    yield _OK("pass", f"{group_setup.results(evidence.readings)}, on {groups} with {config.backend}.")
    if largest == 1:
        yield _ONE_RANK("skip", f"It needs two {'ranks' if config.rehearsal else 'GPUs'}.")
    if config.backend == "gloo" and not config.rehearsal:
        yield ON_CPU("skip")


CHECK = GroupCheck(
    name="collectives",
    proves="Six collectives give correct values in every dtype and shape, on groups of 1 to all of a node's GPUs.",
    level="quick",
    reading=Traffic,
    measure=measure,
    judge=judge,
    is_complete=lambda seen, local_rank, local_size: (
        group_setup.verified(seen) == list(range(local_rank + 1, local_size + 1))
    ),
)
