"""Learns what all ranks have, and so agrees on the shards and on the model's size."""

import math
import os
import time
from typing import NamedTuple

import torch
import torch.distributed as dist

from gpu_probe._checks.training.llm import sizing
from gpu_probe._checks.training.llm.readings import Settings, Unsuited
from gpu_probe._checks.training.llm.sizing import Limit, Room, Shape
from gpu_probe._checks.training.llm.workloads.alone import LoneLayer
from gpu_probe._checks.workloads import repeatable
from gpu_probe._checks.workloads.group import Group

_BF16_CAPABILITY = (8, 0)
_TIMED_PARAMETERS = 2**22
_MILLIONTHS = 10**6


class Layout(NamedTuple):
    shape: Shape
    limit: Limit
    lone_layer: LoneLayer
    node: dist.ProcessGroup
    across: dist.ProcessGroup | None
    conditions: list[int]
    """Ranks with equal conditions give equal bits."""
    ranks_per_gpu: int
    seconds_in_node: float
    seconds_across_nodes: float


def agree(group: Group, gpus: int, seed: int, settings: Settings, fills_memory: bool) -> Layout | Unsuited:
    device, local_size = group.device, int(os.environ["LOCAL_WORLD_SIZE"])
    is_cuda, ranks_per_gpu = device.type == "cuda", math.ceil(local_size / gpus) if gpus else 1
    is_old = is_cuda and torch.cuda.get_device_capability(device) < _BF16_CAPABILITY
    own_bytes = _free_bytes(group, ranks_per_gpu)
    facts = [local_size, ranks_per_gpu, is_old, own_bytes]
    local_sizes, sharing, are_old, free = zip(*group.gather_numbers(facts, "the GPUs"), strict=True)
    # Nodes with unequal numbers of GPUs get the largest shard group that divides them all.
    room = Room(min(free), shards=math.gcd(*local_sizes))
    if any(are_old):
        return Unsuited(f"The GPU of rank {are_old.index(1)} is too old for bf16.", is_old)
    if not (widest := sizing.widest(room) if is_cuda else sizing.ON_THE_CPU):
        reason = f"The GPU of rank {free.index(min(free))} has only {min(free) >> 20:,} MiB free for it."
        return Unsuited(reason, not sizing.widest(room._replace(free_bytes=own_bytes)))

    lone_layer, shards = LoneLayer(widest, seed, device), room.shards
    node = group.split(range(first, first + shards) for first in range(0, group.size, shards))
    across = group.split(range(first, group.size, shards) for first in range(shards)) if group.size > shards else None
    # Two all-gathers in bf16 and a reduce-scatter in fp32 carry as much as one all-reduce in fp32.
    measured = lone_layer.saved_bytes() if is_cuda else 0, _seconds(group, node), _seconds(group, across) / shards
    saved_bytes, in_node, across_nodes = (
        value / _MILLIONTHS for value in group.highest([round(_MILLIONTHS * m) for m in measured], "the links")
    )
    in_node, across_nodes = in_node / _TIMED_PARAMETERS, across_nodes / _TIMED_PARAMETERS
    # NCCL has now taken its buffers.
    [negated_free] = group.highest([-_free_bytes(group, ranks_per_gpu)], "the free memory")
    room = Room(-negated_free, shards, saved_bytes, seconds_per_parameter=in_node + across_nodes)
    shape, limit = (
        sizing.choose(room, fills_memory, settings.max_width, settings.max_layers) if is_cuda else (widest, "")
    )
    # Libraries load at their first use, so the conditions are known only now.
    conditions = group.gather_numbers([int(repeatable.conditions(device, shape, seed), 16)], "the software")
    return Layout(
        shape,
        limit,
        lone_layer,
        node,
        across,
        [row[0] for row in conditions],
        max(sharing),
        in_node * shape.parameters,
        across_nodes * shape.parameters,
    )


def _free_bytes(group: Group, ranks_per_gpu: int) -> int:
    torch.cuda.empty_cache()
    group.highest([0], "the free memory")  # After this, ranks that share a GPU have all given back theirs.
    return torch.cuda.mem_get_info(group.device)[0] // ranks_per_gpu if group.device.type == "cuda" else 0


def _seconds(group: Group, ranks: dist.ProcessGroup | None) -> float:
    """Returns the best time of an all-reduce. The first one also connects the ranks."""
    if not ranks or ranks.size() == 1 or group.device.type != "cuda":
        return 0
    gradient, times = torch.zeros(_TIMED_PARAMETERS, device=group.device), []
    for _ in range(3):
        began = time.perf_counter()
        with group.waiting("the timing of an all-reduce"):
            dist.all_reduce(gradient, group=ranks)
        times.append(time.perf_counter() - began)
    return min(times)
