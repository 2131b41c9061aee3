"""Runs sustained, verified all-reduce and all-to-all across all nodes, while the telemetry watches port counters."""

from collections.abc import Iterator

from gpu_probe._checks.fabric import group_setup
from gpu_probe._model.check import GroupCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.config import Config
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._model.traffic import Traffic

_SHARE_OF_THE_BURN = 1 / 6

_OK = Code("fabric-load.ok", "Every value stayed correct under sustained traffic across all nodes.")


def seconds(config: Config) -> float:
    return config.fabric.hold or max(1, config.burn_in_seconds * _SHARE_OF_THE_BURN)


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._checks.fabric.workloads import collectives

    with group_setup.group(task, needs_two=True) as group:
        yield from collectives.hold(
            group, 4 * group_setup.large(task), seconds(task.config), task.config.fabric.timeout_seconds / 3
        )


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    duration, ranks = sum(traffic.seconds for traffic in evidence.readings), evidence.readings[0].ranks
    load = f"{duration:,.0f} s of all-reduce and all-to-all on {ranks:,} ranks"
    yield _OK("pass", f"{group_setup.results(evidence.readings)}, in {load}.")


CHECK = GroupCheck(
    name="fabric-load",
    proves="Under sustained all-reduce and all-to-all across all nodes, every value stays correct.",
    level="deep",
    reading=Traffic,
    measure=measure,
    judge=judge,
    is_multi_node=True,
    is_complete=lambda seen, local_rank, local_size: 0 < len(group_setup.verified(seen)) == len(seen),
    duration=seconds,
)
