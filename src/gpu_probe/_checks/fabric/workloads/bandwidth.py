"""Times all-reduce at growing sizes for as long as the time allows, so that a very slow link is measured too."""

import statistics
import time

import torch
import torch.distributed as dist

from gpu_probe._checks.fabric import size_sweep
from gpu_probe._checks.fabric.workloads import payloads
from gpu_probe._checks.fabric.workloads.rendezvous import RankGroup
from gpu_probe._checks.workloads import fault_hook
from gpu_probe._model.traffic import Traffic
from gpu_probe._platform.scratch import LocalBarriers

_PERIOD = 1 << 16
_VERIFIED_AT_ONCE = 1 << 12


def by_size(group: RankGroup, largest: int, rails: LocalBarriers | None = None) -> Traffic:
    """Times all-reduce up to `largest` bytes, which must be 1,024 times a power of four."""
    if group.device.type == "cuda":
        usable_bytes = -group.highest(-torch.cuda.mem_get_info(group.device)[0]) / 2
        while largest > max(usable_bytes, size_sweep.SECOND):
            largest //= size_sweep.GROWTH
    traffic, buffer, answer = Traffic(ranks=group.size), torch.empty(0), 0.0
    steps = size_sweep.steps(largest, rails.size if rails else 1)
    step = next(steps)
    while True:
        match step:
            case size_sweep.Verify(size):
                del buffer
                torch.cuda.empty_cache()
                buffer = _verified(group, size, traffic)
            case size_sweep.Time(repeats):
                answer = _timed(group, buffer, repeats)
            case size_sweep.Highest(value):
                answer = group.highest(value)
            case size_sweep.Arrive(point, count) if rails:
                answer = rails.arrive(point, count, size_sweep.RAIL_WAIT_SECONDS)
        try:
            step = steps.send(answer)
        except StopIteration as end:
            traffic.timings = end.value
            return traffic


def _verified(group: RankGroup, size: int, traffic: Traffic) -> torch.Tensor:
    """Verifies and warms up one size. It uses integers, because rounding could hide a wrong bit in a float sum."""
    count = size // 4
    period = min(count, _PERIOD)
    share, total = payloads.addend_and_sum(size, period, torch.int32, group.device, group.position, group.size)
    buffer = fault_hook.tap("sent", share.repeat(count // period))
    dist.all_reduce(buffer, group=group.handle)
    for part in buffer.view(-1, period).split(_VERIFIED_AT_ONCE):
        payloads.verify(traffic, f"all-reduce of {size:,} bytes", part, total)
    return buffer.view(torch.float32).zero_()


def _timed(group: RankGroup, buffer: torch.Tensor, repeats: int) -> float:
    batches = []
    for _ in range(size_sweep.BATCHES):
        group.wait()
        began = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(fault_hook.tap("timed", buffer), group=group.handle)
        group.wait()
        batches.append((time.perf_counter() - began) / repeats)
    # On a CPU, other processes only add time. On a GPU, the best batch may have had a shared NIC to itself.
    return float(f"{statistics.median(batches) if group.device.type == 'cuda' else min(batches):.4g}")
