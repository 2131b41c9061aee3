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
_SPARE_BYTES = 160 * _MIB  # For the plain path's temporaries.
_SHARES = (0.99, 0.97, 0.955, 0.8, 0.5)
_COPY_BYTES = 2048 * _MIB
_COPIES = 15
_compiling = threading.Lock()


@dataclass(frozen=True)
class Sweep:
    seconds: float
    mismatch: Mismatch | None
    written_to: int | None
    """The word whose value the first wrong one holds."""


def all_patterns(thorough: bool) -> Iterator[Pattern]:
    """Each is followed by its inverse, so every bit holds both values, and no word's last value can pass."""
    upright = [
        Pattern("zeros", FIXED),
        Pattern("alternating bits", FIXED, flip=0x5555555555555555),
        *(Pattern("walking bit", WALKING, shift) for shift in range(64 if thorough else 1)),
        Pattern("addresses", ADDRESS),
        *(Pattern("random", RANDOM, seed << 40) for seed in range(1, 33 if thorough else 2)),
    ]
    return (each for pattern in upright for each in (pattern, pattern.inverse()))


def sweeper(device: torch.device) -> tuple[ModuleType, str | None]:
    """The fused kernel, once it has been seen to agree with plain torch and to find a fault. Else plain, and why."""
    with _compiling:
        return _sweeper(device)


@functools.cache
def _sweeper(device: torch.device) -> tuple[ModuleType, str | None]:
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < (8, 0):
        return patterns, "Triton does not support this device"
    # Its default is in the home folder, which may be read-only, or shared with thousands of others that compile.
    os.environ.setdefault("TRITON_CACHE_DIR", tempfile.gettempdir() + "/triton")
    try:
        from gpu_probe._checks.compute.workloads import fused_patterns

        if all(_agrees(fused_patterns, pattern, device) for pattern in all_patterns(thorough=False)):
            return fused_patterns, None
        return patterns, "the fused kernel disagrees with torch"
    except Exception as error:  # No Triton, no C compiler, no Python headers. A GPU's own fault will show again.
        return patterns, in_one_line(error)[:120]


def _agrees(fused: ModuleType, pattern: Pattern, device: torch.device) -> bool:
    memory = torch.empty(2 * fused.BLOCK, dtype=torch.int64, device=device)
    fused.write(memory, pattern)
    memory[-1] ^= 1 << 40
    return bool(fused.verify(memory, pattern) == patterns.verify(memory, pattern) == (1, len(memory) - 1, 1 << 40))


@contextlib.contextmanager
def nearly_all(device: torch.device) -> Iterator[tuple[torch.Tensor, int]]:
    """Of the free memory, as one run of words, and how many bytes were free."""
    words, free = _take(device)
    try:
        yield words, free
    finally:
        words.untyped_storage().resize_(0)  # Whoever still holds the tensor: libraries need room of their own.
        torch.cuda.empty_cache()


def _take(device: torch.device) -> tuple[torch.Tensor, int]:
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
        f"not even half of the {free // _MIB:,} MiB that are free could be had", "End other work on the GPU."
    )


def sweep(memory: torch.Tensor, pattern: Pattern, by: ModuleType) -> Sweep:
    """All is written before any is read, and in the same order, so each word has long left the caches."""
    began = Mark(memory.device)
    by.write(memory, pattern)
    mismatch = by.verify(fault_hook.tap("memory", memory), pattern)
    seconds, source = Mark(memory.device).seconds_since(began), None
    if mismatch:
        right = int(pattern.words(mismatch.first, mismatch.first + 1, torch.device("cpu")))
        source = pattern.index_of(right ^ mismatch.bits)
    return Sweep(seconds, mismatch, source if source is not None and source < len(memory) else None)


def copy_gbps(device: torch.device) -> float:
    """Bytes read plus bytes written."""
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
