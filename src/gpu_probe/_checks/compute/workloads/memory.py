"""Fills nearly all free memory with patterns and reads them back, and times a copy."""

import contextlib
import functools
import os
import statistics
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from types import ModuleType

import torch

from gpu_probe._checks.compute.workloads import patterns
from gpu_probe._checks.compute.workloads.patterns import ADDRESS, FIXED, RANDOM, WALKING, Mismatch, Pattern
from gpu_probe._checks.workloads import fault_hook
from gpu_probe._checks.workloads.timing import Mark
from gpu_probe._model.errors import NotApplicable, SetupError, in_one_line

_MIB = 2**20
_REHEARSAL_BYTES = 8 * _MIB
_SPARE_BYTES = 160 * _MIB  # The plain torch code needs this much for its temporary tensors.
_SHARES = (0.99, 0.97, 0.955, 0.8, 0.5)
_COPY_BYTES = 2048 * _MIB
_COPIES = 15
_compiling = threading.Lock()


@dataclass(frozen=True)
class Sweep:
    seconds: float
    mismatch: Mismatch | None
    written_to: int | None
    """The index that the first wrong word's value was written to, if two addresses are aliased."""


def all_patterns(thorough: bool) -> Iterator[Pattern]:
    """Yields each pattern and then its inverse, so that every bit takes both values and no stale value can pass."""
    originals = [
        Pattern("zeros", FIXED),
        Pattern("alternating bits", FIXED, flip=0x5555555555555555),
        *(Pattern("walking bit", WALKING, shift) for shift in range(64 if thorough else 1)),
        Pattern("addresses", ADDRESS),
        *(Pattern("random", RANDOM, seed << 40) for seed in range(1, 33 if thorough else 2)),
    ]
    return (variant for pattern in originals for variant in (pattern, pattern.inverse()))


def sweeper(device: torch.device) -> tuple[ModuleType, str | None]:
    """Returns the fused kernel if it agrees with torch and finds a planted fault, else plain torch and the reason."""
    with _compiling:
        return _sweeper(device)


@functools.cache
def _sweeper(device: torch.device) -> tuple[ModuleType, str | None]:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return patterns, "Triton does not support this device"
    # The default is in the home folder, which may be read-only, or shared with thousands of compiling processes.
    os.environ.setdefault("TRITON_CACHE_DIR", tempfile.gettempdir() + "/triton")
    try:
        from gpu_probe._checks.compute.workloads import fused_patterns

        if all(_agrees(fused_patterns, pattern, device) for pattern in all_patterns(thorough=False)):
            return fused_patterns, None
        return patterns, "the fused kernel disagrees with torch"
    # Triton, a C compiler or Python's headers may be missing. A GPU fault will show again later.
    except Exception as error:
        return patterns, in_one_line(error)[:120]


def _agrees(fused: ModuleType, pattern: Pattern, device: torch.device) -> bool:
    memory = torch.empty(2 * fused.BLOCK, dtype=torch.int64, device=device)
    fused.write(memory, pattern)
    memory[-1] ^= 1 << 40
    return bool(fused.verify(memory, pattern) == patterns.verify(memory, pattern) == (1, len(memory) - 1, 1 << 40))


@contextlib.contextmanager
def allocate_free_memory(device: torch.device) -> Iterator[tuple[torch.Tensor, int]]:
    """Allocates nearly all free memory as one tensor of words. Yields it, and the number of bytes that were free."""
    words, free = _allocate(device)
    try:
        yield words, free
    finally:
        words.untyped_storage().resize_(0)  # This frees it even if a reference remains. Libraries need the memory.
        torch.cuda.empty_cache()


def _allocate(device: torch.device) -> tuple[torch.Tensor, int]:
    if device.type != "cuda":
        return torch.empty(_REHEARSAL_BYTES // 8, dtype=torch.int64, device=device), _REHEARSAL_BYTES
    if torch.cuda.get_device_properties(device).is_integrated:
        raise NotApplicable("this GPU has no memory of its own")
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info(device)[0]
    for share in _SHARES:
        if (mib := int(min(share * free, free - _SPARE_BYTES)) // _MIB) > 0:
            try:
                return torch.empty(mib * _MIB // 8, dtype=torch.int64, device=device), free
            except torch.cuda.OutOfMemoryError:
                continue
    raise SetupError(
        f"could not allocate even half of the {free // _MIB:,} MiB that are free", "Stop other processes on the GPU."
    )


def sweep(memory: torch.Tensor, pattern: Pattern, by: ModuleType) -> Sweep:
    """Writes the whole pattern and then reads it in the same order, so that no word is read from a cache."""
    began = Mark(memory.device)
    by.write(memory, pattern)
    mismatch = by.verify(fault_hook.tap("memory", memory), pattern)
    seconds, source = Mark(memory.device).seconds_since(began), None
    if mismatch:
        expected = int(pattern.words(mismatch.first, mismatch.first + 1, torch.device("cpu")))
        source = pattern.index_of(expected ^ mismatch.bits)
    return Sweep(seconds, mismatch, source if source is not None and source < len(memory) else None)


def copy_gbps(device: torch.device) -> float:
    """Returns the bandwidth of a copy within the device, counting both the bytes read and the bytes written."""
    size = _REHEARSAL_BYTES
    if device.type == "cuda":
        torch.cuda.empty_cache()
        size = min(_COPY_BYTES, torch.cuda.mem_get_info(device)[0] >> 22 << 20)
    source, target = torch.empty(2, size // 8, dtype=torch.int64, device=device).random_()
    marks = []
    for _ in range(_COPIES + 1):
        target.copy_(source)
        marks.append(Mark(device))
    return 2 * size / statistics.median(map(Mark.seconds_since, marks[1:], marks)) / 1e9
