"""Tests each GPU's rail between two nodes at a time, for correct values and for a bandwidth like that of its peers.

One pair cannot show which end is at fault. `__init__.py` in this folder describes how the rounds find that out.
"""

from collections.abc import Iterator

from gpu_probe._checks.fabric import group_setup
from gpu_probe._checks.fabric.port_rates import PortRates
from gpu_probe._model.check import PairCheck
from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._model.traffic import Traffic, timing_of, wrong_value_in
from gpu_probe._platform.scratch import LocalBarriers
from gpu_probe._rules import validity

_OK = Code("links.ok", "The node's rails carried correct values to other nodes.")
_WRONG_VALUES = Code("links.wrong-values", "A node's rail carried wrong values to several known good nodes.", RETEST)


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._checks.fabric.workloads import bandwidth, collectives

    rank_info = group_setup.rank_info(task)
    rails = LocalBarriers(rank_info.key.partition("/")[0], task.local_rank or 0, rank_info.concurrent_groups)
    with group_setup.group(task) as group:
        timed = bandwidth.by_size(group, group_setup.largest(task, group_setup.GIB), rails)
        yield timed
        # The size is limited to what the link has shown that it can carry in time.
        yield collectives.check_all(
            group, min(group_setup.large(task), timed.timings[-1].size_bytes // 64), small_too=False
        )


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    """Judges one end of one rail in one round."""
    timed = timing_of(evidence.readings)
    if example := wrong_value_in(evidence.readings):
        yield _WRONG_VALUES("fail", f"Wrong values arrived: {example}.")
    if not timed or len(group_setup.verified(evidence.readings)) < 2:
        yield validity.MISSING("error", "Some of the rank's results are not recorded.")
    elif not example:
        yield _OK("pass", f"All values are correct; {group_setup.latency(timed)}.")


def bandwidth(evidence: Evidence[Traffic]) -> float | None:
    timed = timing_of(evidence.readings)
    return max(timed.top_gbps) if timed else None


CHECK = PairCheck(
    name="links",
    proves="Every GPU's rail carries correct values between nodes, at its peers' speed and near its port's rate.",
    level="quick",
    reading=Traffic,
    measure=measure,
    judge=judge,
    bandwidth=bandwidth,
    rules=[PortRates()],
)
