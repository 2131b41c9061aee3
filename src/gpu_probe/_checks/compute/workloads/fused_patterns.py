"""Writes and verifies the same patterns as `patterns`, in one Triton kernel with no temporary tensors."""

import torch
import triton
import triton.language as tl

from gpu_probe._checks.compute.workloads import patterns
from gpu_probe._checks.compute.workloads.patterns import Mismatch, Pattern

BLOCK = 2048
WARPS = 8

_NOWHERE = 2**63 - 1
_WALKING, _ADDRESS, _RANDOM = map(tl.constexpr, (patterns.WALKING, patterns.ADDRESS, patterns.RANDOM))
_SPREAD, _STIR = tl.constexpr(patterns.SPREAD), tl.constexpr(patterns.STIR)


@triton.jit  # type: ignore[untyped-decorator]
def _sweep(memory, orders, tally, block: tl.constexpr):  # type: ignore[no-untyped-def]  # noqa: ANN001, ANN202
    # The pattern is passed in a tensor, because Triton would recompile for different scalar arguments.
    form, key, flip, verifying = tl.load(orders), tl.load(orders + 1), tl.load(orders + 2), tl.load(orders + 3)
    index = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    words = tl.zeros([block], tl.int64)
    if form == _WALKING:
        words = (words + 1) << ((index + key) & 63)
    if form >= _ADDRESS:
        words = (index + key) * _SPREAD
    if form == _RANDOM:
        words = (words ^ (words.to(tl.uint64) >> 32).to(tl.int64)) * _STIR
        words = words ^ (words.to(tl.uint64) >> 32).to(tl.int64)
    words = words ^ flip
    if verifying == 0:
        tl.store(memory + index, words)
    else:
        wrong_bits = tl.load(memory + index) ^ words
        wrong = tl.sum((wrong_bits != 0).to(tl.int32), 0)
        if wrong != 0:
            first = tl.min(tl.where(wrong_bits != 0, index, index + block), 0)
            bits = tl.sum(tl.where(index == first, wrong_bits, 0), 0)
            tl.atomic_add(tally, wrong.to(tl.int64))
            tl.atomic_min(tally + 1, first)
            # The index is in the high bits, so the minimum belongs to the first wrong word, in any order of blocks.
            for part in tl.static_range(4):
                tl.atomic_min(tally + 2 + part, (first << 16) | ((bits >> (16 * part)) & 0xFFFF))


def write(memory: torch.Tensor, pattern: Pattern) -> None:
    _launch(memory, pattern, verifying=False)


def verify(memory: torch.Tensor, pattern: Pattern) -> Mismatch | None:
    words, first, *parts = _launch(memory, pattern, verifying=True).tolist()
    return Mismatch(words, first, sum((part & 0xFFFF) << 16 * at for at, part in enumerate(parts))) if words else None


def _launch(memory: torch.Tensor, pattern: Pattern, verifying: bool) -> torch.Tensor:
    assert len(memory) % BLOCK == 0
    orders = torch.tensor([pattern.form, pattern.key, pattern.flip, verifying], device=memory.device)
    tally = torch.tensor([0, *[_NOWHERE] * 5], device=memory.device)
    _sweep[(len(memory) // BLOCK,)](memory, orders, tally, BLOCK, num_warps=WARPS)
    return tally
