"""Runs every collective across all nodes at once, verifies the values, and measures the bus bandwidth by size."""

from collections.abc import Iterator
from typing import Any

from gpu_probe._checks.fabric import group_setup
from gpu_probe._model.check import GroupCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.errors import NotApplicable
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._model.traffic import Traffic, timing_of

_OK = Code("all-nodes.ok", "Every collective gave correct values across all nodes.")
FAST_ENOUGH = Code("all-nodes.fast-enough", "All-reduce across all nodes is as fast as it should be.")
SLOW = Code(
    "all-nodes.slow",
    "All-reduce across all nodes is too slow.",
    "The pair tests show no cause. Check the switches' uplinks, routing and congestion, or run with --level deep.",
    is_timed=True,
)
_NOT_JUDGED = Code("all-nodes.speed-not-judged", "The speed across all nodes has no reference to be compared with.")


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._checks.fabric.workloads import bandwidth, collectives

    if group_setup.rank_info(task).nodes < 2:
        raise NotApplicable("it needs two nodes")
    with group_setup.group(task) as group:
        timed = bandwidth.by_size(group, group_setup.largest(task, 4 * group_setup.GIB))
        size = timed.timings[-1].size_bytes
        timed.timings = timed.timings if group.position == 0 else []  # All ranks have the same timings.
        yield timed
        yield collectives.check_all(group, min(group_setup.large(task), size // 16))


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    timed, floor = timing_of(evidence.readings), evidence.config.limits.all_nodes_min_busbw
    if not timed:
        yield group_setup.NO_TIMING
        return
    yield _OK(
        "pass", f"{group_setup.results(evidence.readings)}, on {timed.ranks:,} ranks; {group_setup.latency(timed)}."
    )
    gbps, name = max(timed.top_gbps), f"All-reduce of {group_setup.amount(timed.timings[-1].size_bytes)} across all"
    message = f"{name} at {gbps:.3g} GB/s"
    figure: dict[str, Any] = {"value": round(gbps, 3), "unit": "GB/s", "speed": name}
    if not floor or evidence.config.rehearsal:
        yield _NOT_JUDGED("skip", f"{message}; not judged.", **figure)
        return
    figure |= {"limit": floor, "source": "limits.all_nodes_min_busbw"}
    if gbps < floor:
        yield SLOW("fail", f"{message}, below the site's minimum.", **figure)
    else:
        yield FAST_ENOUGH("pass", f"{message}.", **figure)


CHECK = GroupCheck(
    name="all-nodes",
    proves="Six collectives give correct values across all nodes at once, at a bandwidth that fits their links.",
    level="quick",
    reading=Traffic,
    measure=measure,
    judge=judge,
    is_multi_node=True,
    is_complete=lambda seen, local_rank, local_size: len(group_setup.verified(seen)) > 1,
)
