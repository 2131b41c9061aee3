"""Every collective gives right values, on groups of 1, 2, ... all of a node's ranks."""

from collections.abc import Iterator

from gpu_probe._checks import seated
from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._codes import Code
from gpu_probe._records import Finding
from gpu_probe._traffic import Traffic

_OK = Code("collectives.ok", "Every collective gave right values among the node's ranks.")
_ONE_RANK = Code("collectives.one-rank", "The node has one rank, so no data passed between ranks.")
ON_CPU = Code("collectives.on-cpu", "gloo ran on the CPU, so no collective used a GPU or its links.", "Use nccl.")


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._workloads import collectives

    with seated.team(task) as everyone:
        for size in range(1, everyone.size + 1):
            if team := everyone.split([range(size)]):
                yield collectives.check_all(team, seated.large(task))


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    config, largest = evidence.config, evidence.readings[-1].ranks
    groups = f"groups of 1 to {largest} ranks" if largest > 1 else "one rank"
    yield _OK("pass", f"{seated.results(evidence.readings)}, on {groups} with {config.backend}.")
    if largest == 1:
        yield _ONE_RANK("skip", f"It needs two {'ranks' if config.rehearsal else 'GPUs'}.")
    if config.backend == "gloo" and not config.rehearsal:
        yield ON_CPU("skip")


CHECK = Check(
    name="collectives",
    proves="Six collectives give right values in every type and shape, on groups of 1 to all of a node's GPUs.",
    level="quick",
    scope="node-ranks",
    stage="fabric",
    reading=Traffic,
    measure=measure,
    judge=judge,
    has_all=lambda seen, slot, slots: seated.verified(seen) == list(range(slot + 1, slots + 1)),
    deadline=seated.deadline,
)
