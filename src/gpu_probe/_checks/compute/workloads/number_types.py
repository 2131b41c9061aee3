"""The number types that a device can multiply in, and the error bounds of their products."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple

import torch

_UNSUPPORTED = re.compile(r"not.?(?:implemented|supported)|only supported|could not run|not compiled", re.IGNORECASE)
_FP8_TERMS, _FP8_UNIT = 128, 2.0**-14  # Hopper adds this many fp8 products in 14 bits before it moves on to fp32.
_INT8_SPREAD = 32


class Shape(NamedTuple):
    rows: int
    columns: int
    inner: int

    def __str__(self) -> str:
        return " x ".join(map(str, self))


@dataclass(frozen=True)
class NumberType:
    name: str
    operand: torch.dtype
    result: torch.dtype
    since: tuple[int, int] = (0, 0)
    """The lowest compute capability on which torch supports the type."""
    multiple: int = 1
    """Every matrix dimension must be a multiple of this."""

    @property
    def variance(self) -> int:
        """Returns the variance of the numbers that `from_normal` produces."""
        return _INT8_SPREAD**2 if self.operand == torch.int8 else 1

    def fit(self, shape: Shape) -> Shape:
        return Shape(*(-(-size // self.multiple) * self.multiple for size in shape))

    def from_normal(self, normal: torch.Tensor) -> torch.Tensor:
        """Rounds to numbers that the type holds exactly, so that the host's answer starts from the same inputs."""
        if self.operand == torch.int8:
            return (normal * _INT8_SPREAD).round_().clamp_(-127, 127).to(torch.int8)
        held = normal.to(self.operand)
        return (held.view(torch.int32) & -(1 << 13)).view(torch.float32) if self.name == "tf32" else held

    def multiply(self, left: torch.Tensor, right: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
        """Returns `left @ right.T`. A layer's weights have this layout, and 8-bit types accept no other."""
        if self.operand == torch.int8:
            return torch._int_mm(left, right.T, out=out)
        if self.name == "fp8":
            one = torch.ones((), device=left.device)
            if torch.__version__ < "2.5.0a0":  # Older versions also return the largest element.
                return out.copy_(torch._scaled_mm(left, right.T, scale_a=one, scale_b=one, out_dtype=self.result)[0])
            return torch._scaled_mm(left, right.T, scale_a=one, scale_b=one, out_dtype=self.result, out=out)
        torch.set_float32_matmul_precision("high" if self.name == "tf32" else "highest")
        try:
            return torch.matmul(left, right.T, out=out)
        finally:
            torch.set_float32_matmul_precision("highest")

    def sum_error(self, terms: int) -> float:
        """Returns the largest rounding error in a sum of `terms` products of normal numbers, before it is stored."""
        if self.operand == torch.int8:
            return 0
        error = _sum_error(terms, unit(torch.float64 if self.operand == torch.float64 else torch.float32))
        if self.name == "fp8":  # The errors of the groups are independent, and have no bias.
            error += _sum_error(_FP8_TERMS, _FP8_UNIT) * math.sqrt(math.ceil(terms / _FP8_TERMS))
        return error


TYPES = {
    kind.name: kind
    for kind in (
        NumberType("fp32", torch.float32, torch.float32),
        NumberType("fp64", torch.float64, torch.float64),
        NumberType("tf32", torch.float32, torch.float32, since=(8, 0)),
        NumberType("fp16", torch.float16, torch.float16),
        NumberType("bf16", torch.bfloat16, torch.bfloat16, since=(8, 0)),
        NumberType("fp8", torch.float8_e4m3fn, torch.float32, since=(8, 9), multiple=32),
        NumberType("int8", torch.int8, torch.int32, since=(7, 5), multiple=32),
    )
}


def unit(dtype: torch.dtype) -> float:
    """Returns the unit roundoff: the largest relative change from rounding a number to `dtype`."""
    return torch.finfo(dtype).eps / 2 if dtype.is_floating_point else 0


def largest_partial_sum(terms: int) -> float:
    """Bounds a sum of products of normal numbers: 8 standard deviations, plus room for the long tails of short sums."""
    return 8 * math.sqrt(terms) + 32


def _sum_error(terms: int, rounding: float) -> float:
    """Returns the error if every addition rounds the same way.

    Tensor cores truncate, which doubles the error, but they do so only once for four or more terms.
    """
    return terms * rounding * largest_partial_sum(terms)


def available(device: torch.device) -> tuple[list[NumberType], dict[str, str]]:
    """Returns the types to test, and torch's reason for each type that the device has but torch cannot use."""
    if device.type == "cuda":
        supported = [kind for kind in TYPES.values() if torch.cuda.get_device_capability(device) >= kind.since]
    else:
        supported = (
            [kind for kind in TYPES.values() if kind.name != "tf32"] if device.type == "cpu" else [TYPES["fp32"]]
        )
    refused = {kind.name: why for kind in supported if kind.multiple > 1 and (why := _refusal(kind, device))}
    return [kind for kind in supported if kind.name not in refused], refused


def _refusal(kind: NumberType, device: torch.device) -> str | None:
    operand = torch.ones(kind.multiple, kind.multiple).to(kind.operand).to(device)
    try:
        kind.multiply(operand, operand, torch.empty_like(operand, dtype=kind.result))
    except RuntimeError as error:
        if not isinstance(error, NotImplementedError) and not _UNSUPPORTED.search(str(error)):
            raise
        return " ".join(str(error).split())[:120]
    return None
