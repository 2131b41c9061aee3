"""Runs every collective across all nodes at once, verifies the values, and measures the bus bandwidth by size."""

from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import astuple

from gpu_probe._checks.fabric import group_setup
from gpu_probe._model.check import GroupCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.errors import NotApplicable
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._model.traffic import Traffic, timing_of

MIN_BYTES_PER_RANK = 2**20  # With smaller messages, latency limits the speed.
_MIN_OF_ALL_REDUCE = 0.25  # Trees and SHARP can make all-reduce twice as fast as a ring.

_OK = Code("all-nodes.ok", "Every collective gave correct values across all nodes.")
FAST_ENOUGH = Code("all-nodes.fast-enough", "All-reduce across all nodes is as fast as it should be.")
SLOW = Code(
    "all-nodes.slow",
    "All-reduce across all nodes is too slow.",
    "The pair tests show no cause. Check the switches' uplinks, routing and congestion, or run with --level deep.",
    is_timed=True,
)
_TIMED = Code("all-nodes.collective-timed", "A collective was timed across all nodes, and has no reference.")
_LIKE_ALL_REDUCE = Code("all-nodes.collective-fast-enough", "All-gather or reduce-scatter keeps up with all-reduce.")
_UNLIKE_ALL_REDUCE = Code(
    "all-nodes.collective-slow",
    "All-gather or reduce-scatter reaches less than a quarter of the bus bandwidth of all-reduce.",
    "Unset NCCL_ALGO and NCCL_PROTO, and check the tuner plug-in. Then run with --level deep to test every pair.",
    is_timed=True,
)
NOT_JUDGED = Code("all-nodes.speed-not-judged", "The speed across all nodes has no reference to be compared with.")
OF_THE_WHOLE_GROUP = {code.name for code in (NOT_JUDGED, _TIMED, _LIKE_ALL_REDUCE)}
"""These figures are reported once, and not for each node."""


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._checks.fabric.workloads import bandwidth, collectives

    if group_setup.rank_info(task).nodes < 2:
        raise NotApplicable("it needs two nodes")
    with group_setup.group(task) as group:
        timed = bandwidth.by_size(group, group_setup.largest(task, 4 * group_setup.GIB))
        size = timed.timings[-1].size_bytes
        timed.timings = timed.timings if group.position == 0 else ()  # All ranks have the same timings.
        timed.subjects = len(collectives.TIMED) * task.config.reaches("standard")
        yield timed
        yield collectives.check_all(group, min(group_setup.large(task), size // 16))
        if timed.subjects:
            yield from collectives.time_others(group, size // 64)


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    timed, floor = timing_of(evidence.readings), evidence.config.limits.all_nodes_min_busbw
    if not timed:
        yield group_setup.NO_TIMING
        return
    yield _OK(
        "pass", f"{group_setup.results(evidence.readings)}, on {timed.ranks:,} ranks; {group_setup.latency(timed)}."
    )
    yield from _other_collectives(evidence, timed)
    gbps, name = max(timed.top_gbps), f"All-reduce of {group_setup.amount(timed.timings[-1].size_bytes)} across all"
    message = f"{name} at {gbps:.3g} GB/s"
    figure: dict[str, Any] = {"value": round(gbps, 3), "unit": "GB/s", "speed": name}
    if not floor or evidence.config.rehearsal:
        yield NOT_JUDGED("skip", f"{message}; not judged.", **figure)
        return
    figure |= {"limit": floor, "source": "limits.all_nodes_min_busbw"}
    if gbps < floor:
        yield SLOW("fail", f"{message}, below the site's minimum.", **figure)
    else:
        yield FAST_ENOUGH("pass", f"{message}.", **figure)


def _other_collectives(evidence: Evidence[Traffic], all_reduce: Traffic) -> Iterator[Finding]:
    """All-gather and reduce-scatter use the rings of all-reduce. All-to-all depends on the network's design."""
    for subject, (size, rates) in ((t.subject, astuple(t.throughput)) for t in evidence.readings if t.throughput):
        name = f"{subject.capitalize()} across all"
        message = f"{subject.capitalize()} of {group_setup.amount(size)} across all at {max(rates):.3g} GB/s"
        figure: dict[str, Any] = {"value": max(rates), "unit": "GB/s", "speed": name}
        similar = [timing.bus_gbps(all_reduce.ranks) for timing in all_reduce.timings if timing.size_bytes <= size]
        is_judged = subject != "all-to-all" and size >= MIN_BYTES_PER_RANK * all_reduce.ranks and similar
        if not is_judged or evidence.config.backend == "gloo":
            yield _TIMED("skip", f"{message}; not judged.", **figure)
            continue
        limit = _MIN_OF_ALL_REDUCE * similar[-1]
        figure |= {"expected": round(similar[-1], 2), "limit": round(limit, 2), "source": "derived from all-reduce"}
        yield (
            _LIKE_ALL_REDUCE("pass", f"{message}.", **figure)
            if max(rates) >= limit
            else _UNLIKE_ALL_REDUCE("warn", f"{message}, far below all-reduce.", **figure)
        )


def _is_complete(seen: Sequence[Traffic]) -> bool:
    verified = [traffic for traffic in seen if group_setup.verified([traffic])]
    return len([traffic for traffic in verified if not traffic.subject]) > 1 and group_setup.has_all_subjects(verified)


CHECK = GroupCheck(
    name="all-nodes",
    proves="Six collectives give correct values across all nodes at once, at a bandwidth that fits their links.",
    level="quick",
    reading=Traffic,
    measure=measure,
    judge=judge,
    is_multi_node=True,
    is_complete=lambda seen, local_rank, local_size: _is_complete(seen),
)
