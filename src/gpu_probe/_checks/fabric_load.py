"""All-reduce and all-to-all across all nodes, held and verified, while the telemetry watches the ports' counters."""

from collections.abc import Iterator

from gpu_probe._checks import burn, seated
from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._codes import Code
from gpu_probe._config import Config
from gpu_probe._records import Finding
from gpu_probe._traffic import Traffic

_SHARE_OF_THE_BURN = 1 / 6

_OK = Code("fabric-load.ok", "Every value stayed right under sustained traffic across all nodes.")


def seconds(config: Config) -> float:
    return config.fabric.hold or max(1, burn.seconds(config) * _SHARE_OF_THE_BURN)


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._workloads import collectives

    with seated.team(task, needs_two=True) as team:
        yield from collectives.hold(team, 4 * seated.large(task), seconds(task.config), task.config.fabric.patience / 3)


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    held, ranks = sum(each.seconds for each in evidence.readings), evidence.readings[0].ranks
    load = f"{held:,.0f} s of all-reduce and all-to-all on {ranks:,} ranks"
    yield _OK("pass", f"{seated.results(evidence.readings)}, in {load}.")


CHECK = Check(
    name="fabric-load",
    proves="Under sustained all-reduce and all-to-all across all nodes, every value stays right.",
    level="deep",
    scope="all-ranks",
    stage="fabric",
    reading=Traffic,
    measure=measure,
    judge=judge,
    has_all=lambda seen, slot, slots: 0 < len(seated.verified(seen)) == len(seen),
    deadline=lambda config: seated.deadline(config) + seconds(config),
)
