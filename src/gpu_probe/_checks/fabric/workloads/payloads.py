"""Generates test data that any rank can compute for any other rank, and counts the results that differ from it."""

from collections.abc import Sequence

import torch

from gpu_probe._checks.workloads import repeatable
from gpu_probe._model.traffic import Traffic

ADDENDS = 8
"""The most ranks that contribute to one element of a sum. With more, 16-bit sums would be rounded."""
# Each type holds whole numbers exactly up to 2 to this power.
_EXACT_BITS = {
    torch.int64: 62,
    torch.int32: 30,
    torch.uint8: 8,
    torch.float64: 53,
    torch.float32: 24,
    torch.float16: 11,
    torch.bfloat16: 8,
}
TYPES = tuple(_EXACT_BITS)
_MIXERS = 0x1D8E4E27C47D124F, 0x2545F4914F6CDD1D, 0x3C79AC492BA7B653
_MAX_SENDERS = 64


def rows(keys: Sequence[int], count: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Returns a different row for each key. No value is 0, so an untouched buffer never passes."""
    mixed = torch.tensor(keys, device=device).unsqueeze(1) * _MIXERS[0] + torch.arange(count, device=device)
    for mixer in _MIXERS[1:]:
        mixed *= mixer
        mixed ^= mixed >> 29
    return mixed.remainder_(2 ** _EXACT_BITS[dtype] // ADDENDS - ADDENDS).add_(1).to(dtype)


def addend_and_sum(
    key: int, count: int, dtype: torch.dtype, device: torch.device, position: int, size: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns this rank's addend and the sum. The sum is exact in any order, and costs the same for any group size."""
    base, addends = rows([key], count, dtype, device)[0].to(torch.int64), min(size, ADDENDS)
    offset = (torch.arange(count, device=device) + position) % size
    return ((base + offset) * (offset < addends)).to(dtype), (base * addends + sum(range(addends))).to(dtype)


def verify(traffic: Traffic, what: str, got: torch.Tensor, expected: torch.Tensor, senders: Sequence[int] = ()) -> None:
    """Compares a result with the expected one. With `senders`, the result has one equal part from each sender."""
    traffic.results += 1
    differs = got != expected
    if not differs.any():
        return
    traffic.wrong += 1
    if senders:
        bad = differs.reshape(len(senders), -1).any(1).nonzero().flatten().tolist()
        traffic.senders = sorted({*traffic.senders, *(senders[part] for part in bad)})[:_MAX_SENDERS]
    if not traffic.example:
        at = repeatable.first_position(differs.cpu().numpy()) if got.dim() else ()
        got_value, expected_value = got[at].item(), expected.expand_as(got)[at].item()
        traffic.example = f"in {what}, {list(at)} is {got_value}, not {expected_value}"
