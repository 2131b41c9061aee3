"""Copies between each two GPUs of a node arrive whole, and no GPU is slower at it than the others."""

import itertools
import os
from collections.abc import Iterator
from operator import itemgetter

from gpu_probe import _limits
from gpu_probe._checks import seated
from gpu_probe._checks.nccl_tests import CHECK_LINKS
from gpu_probe._checks.spec import Check, Evidence, Speed, Task
from gpu_probe._errors import NotApplicable
from gpu_probe._records import Finding
from gpu_probe._traffic import Copy, Traffic

_MOST_AT_ONCE = 8  # Over PCIe a GPU can have 8 peers mapped, and torch never unmaps one.
_NO_PEER_ACCESS = (
    "The cause is that it has no peer access, so copies go through the host.",
    "Check `nvidia-smi topo -p2p r`, ACS and the IOMMU.",
)


def batches(gpus: int) -> list[tuple[int, ...]]:
    """The slots for one process after another, so that every two meet."""
    if gpus <= _MOST_AT_ONCE:
        return [tuple(range(gpus))]
    half = _MOST_AT_ONCE // 2
    blocks = [range(first, min(first + half, gpus)) for first in range(0, gpus, half)]
    return [(*one, *other) for one, other in itertools.combinations(blocks, 2)]


def measure(task: Task) -> Iterator[Traffic]:
    if len(task.need_gpus()) < 2:
        raise NotApplicable("it needs two GPUs")
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(task.gpus[slot].uuid or "" for slot in task.among)
    from gpu_probe._workloads import devices, peer_copies

    opened = {slot: devices.open_device("cuda", task.gpus[slot], at) for at, slot in enumerate(task.among)}
    yield from peer_copies.between_all(opened)


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    copies = {(copy.source, copy.target): copy for each in evidence.readings for copy in each.copies}
    if len(copies) < (ways := len(evidence.gpus) * (len(evidence.gpus) - 1)):
        yield Finding("error", f"Only {len(copies)} of {ways} ways between the GPUs are recorded.", "Run again.")
    else:
        rates, direct = [max(copy.gbps) for copy in copies.values()], sum(copy.direct for copy in copies.values())
        span = f"{min(rates):,.0f} to {max(rates):,.0f} GB/s"
        yield Finding("pass", f"Right on all {ways} ways, {direct} of them with peer access, at {span}.")


def speeds(evidence: Evidence[Traffic]) -> Iterator[Speed]:
    """The slower of each GPU's best way out and best way in, since a node's ways may differ by design."""
    ways: dict[tuple[int, str], tuple[float, Copy]] = {}
    for copy in (copy for each in evidence.readings for copy in each.copies):
        rate = max(copy.gbps)
        for way in ((copy.source, "out"), (copy.target, "in")):
            if way not in ways or rate > ways[way][0]:
                ways[way] = rate, copy
    excuse = evidence.excuse_for_a_tool(*evidence.gpus)
    for slot, gpu in enumerate(evidence.gpus):
        if (slot, "out") not in ways or (slot, "in") not in ways:
            continue
        _, best = min(ways[slot, "out"], ways[slot, "in"], key=itemgetter(0))
        on_a_board = bool(_limits.model(gpu.name).nvlinks) and len(evidence.gpus) >= _MOST_AT_ONCE
        yield Speed(
            name="Copies between GPUs",
            unit="GB/s",
            values=best.gbps,
            norm=None,
            # Off a whole board, a GPU's place decides: its peers are those in the same place on other nodes.
            peers=(gpu.name, None if on_a_board else (slot, tuple(each.index for each in evidence.gpus))),
            action=CHECK_LINKS,
            excuses=[excuse] * len(best.gbps),
            gpu=gpu,
            fallback=None if best.direct else _NO_PEER_ACCESS,
        )


CHECK = Check(
    name="peer-copies",
    proves="Copies between each two GPUs of a node arrive whole, at their peers' bandwidth.",
    level="quick",
    scope="between-gpus",
    stage="fabric",
    reading=Traffic,
    measure=measure,
    judge=judge,
    speeds=speeds,
    deadline=seated.deadline,
)
