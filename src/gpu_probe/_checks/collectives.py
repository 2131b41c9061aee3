"""Every collective gives right values, on groups of 1, 2, ... all of a node's ranks."""

from collections.abc import Iterator

from gpu_probe._checks import seated
from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._records import Finding
from gpu_probe._traffic import Traffic


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._workloads import collectives

    with seated.team(task) as everyone:
        for size in range(1, everyone.size + 1):
            if team := everyone.split([range(size)]):
                yield collectives.check_all(team, seated.large(task))


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    config, largest = evidence.config, evidence.readings[-1].ranks
    groups = f"groups of 1 to {largest} ranks" if largest > 1 else "one rank"
    yield Finding("pass", f"{seated.results(evidence.readings)}, on {groups} with {config.backend}.")
    if largest == 1:
        yield Finding("skip", f"It needs two {'ranks' if config.rehearsal else 'GPUs'}.")
    if config.backend == "gloo" and not config.rehearsal:
        yield Finding("skip", "gloo ran on the CPU, so no collective used a GPU or its links.", "Use nccl.")


CHECK = Check(
    name="collectives",
    proves="Six collectives give right values in every type and shape, on groups of 1 to all of a node's GPUs.",
    level="quick",
    scope="node-ranks",
    stage="fabric",
    reading=Traffic,
    measure=measure,
    judge=judge,
    deadline=seated.deadline,
)
