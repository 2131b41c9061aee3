"""Times all-reduce at growing sizes for as long as the time allows, so that a very slow link is measured too."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from gpu_probe._checks.fabric.workloads import payloads
from gpu_probe._checks.fabric.workloads.rendezvous import RankGroup
from gpu_probe._checks.workloads import fault_hook
from gpu_probe._model.traffic import TOO_SLOW_TO_GROW, Timing, Traffic

_SMALLEST, _SECOND, _GROWTH = 8, 1024, 4
_PERIOD = 1 << 16
_VERIFIED_AT_ONCE = 1 << 12
_BATCH_SECONDS, _LAST_BATCH_SECONDS = 0.005, 0.04
_MAX_IN_A_BATCH = 20
_BATCHES = 3


def by_size(group: RankGroup, largest: int, before_the_largest: Callable[[], object] = lambda: None) -> Traffic:
    """Times all-reduce up to `largest` bytes, which must be 1,024 times a power of four."""
    if group.device.type == "cuda":
        usable_bytes = -group.highest(-torch.cuda.mem_get_info(group.device)[0]) / 2
        while largest > max(usable_bytes, _SECOND):
            largest //= _GROWTH
    traffic, size, expected = Traffic(ranks=group.size), _SMALLEST, 0.0
    while True:
        if size == largest:
            before_the_largest()
        buffer = _verified(group, size, traffic)
        batch = _LAST_BATCH_SECONDS if size == largest else _BATCH_SECONDS
        repeats = max(1, min(_MAX_IN_A_BATCH, int(batch / expected))) if expected else 1
        seconds = _timed(group, buffer, repeats)
        traffic.timings.append(Timing(size, seconds))
        agreed = group.highest(seconds)
        if size == largest or agreed > TOO_SLOW_TO_GROW:
            traffic.timings.append(Timing(size, _timed(group, buffer, repeats)))
            return traffic
        size, expected = max(size * _GROWTH, _SECOND), agreed * 2
        del buffer
        torch.cuda.empty_cache()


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
    for _ in range(_BATCHES):
        group.wait()
        began = time.perf_counter()
        for _ in range(repeats):
            dist.all_reduce(fault_hook.tap("timed", buffer), group=group.handle)
        group.wait()
        batches.append((time.perf_counter() - began) / repeats)
    # On a CPU, other processes only add time. On a GPU, the best batch may have had a shared NIC to itself.
    return float(f"{statistics.median(batches) if group.device.type == 'cuda' else min(batches):.4g}")
