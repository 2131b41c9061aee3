"""The host's check of the burn's reference products.

A full multiplication would take the host minutes. So the device also computes the product in a wider type, on other
units. The host verifies that one by Freivalds' method, and compares every element of the references with it.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from gpu_probe._checks.compute.workloads.cases import Array
from gpu_probe._checks.compute.workloads.gemm import CHECK_THE_HOST
from gpu_probe._checks.compute.workloads.number_types import TYPES, NumberType, unit
from gpu_probe._checks.workloads import fault_hook, repeatable
from gpu_probe._model.errors import SetupError

_ELEMENTS_AT_ONCE = 2**21
_WIDE_ROWS_AT_ONCE = 2048
_DEVIATIONS = 10


def wide_product(kind: NumberType, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Computes the product in a wider type: fp32 where that is enough, since many GPUs are very slow in fp64."""
    narrow = kind.name in ("bf16", "fp16", "fp8") or left.device.type == "mps"
    wide = TYPES["fp32" if narrow else "fp64"]
    product, wide_right = left.new_zeros(len(left), len(right), dtype=wide.result), right.to(wide.operand)
    for rows, out in zip(left.split(_WIDE_ROWS_AT_ONCE), product.split(_WIDE_ROWS_AT_ONCE), strict=True):
        wide.multiply(rows.to(wide.operand), wide_right, out)
    return fault_hook.tap("reference", product, wide.name)


def check(
    kind: NumberType, left: torch.Tensor, right: torch.Tensor, wide: torch.Tensor, references: Sequence[torch.Tensor]
) -> tuple[str, str | None]:
    """Returns a fingerprint, and the first error if any. Reference n is the product of `left[n:]` and `right`."""
    # On a separate stream, the copies do not wait behind the burn-in's queue.
    with torch.cuda.stream(torch.cuda.Stream(left.device)) if left.is_cuda else contextlib.nullcontext():
        inner = left.shape[1]
        # Rounding to nearest goes both ways, so the error of `inner` sums of size sqrt(inner) grows with `inner`.
        wide_error = _DEVIATIONS * kind.variance * inner * unit(wide.dtype)
        wrong = _freivalds_error(left, right, wide, wide_error)
        for offset, reference in enumerate(references):
            wrong = wrong or _first_mismatch(reference, wide[offset:], kind.sum_error(inner) + wide_error)
        return repeatable.fingerprint(part for matrix in (*references, wide) for part in _parts(matrix)), wrong


def _parts(matrix: torch.Tensor) -> Iterator[torch.Tensor]:
    return (part.cpu() for part in matrix.split(max(1, _ELEMENTS_AT_ONCE // matrix.shape[1])))


def _times(matrix: torch.Tensor, vector: Array) -> Array:
    return np.concatenate([np.einsum("ij,j->i", part.double().numpy(), vector) for part in _parts(matrix)])


def _freivalds_error(left: torch.Tensor, right: torch.Tensor, wide: torch.Tensor, error: float) -> str | None:
    random = np.random.default_rng(0)
    weights = random.uniform(0.5, 1, len(right)) * random.choice((-1, 1), len(right))
    folded, done = np.zeros(right.shape[1]), 0
    for part in _parts(right):
        folded += np.einsum("i,ij->j", weights[done : done + len(part)], part.double().numpy())
        done += len(part)
    off = ~(np.abs(_times(wide, weights) - _times(left, folded)) <= error * math.sqrt(len(right)))
    if not off.any():
        return None

    row = int(off.argmax())
    actual, truth = wide[row].cpu().double().numpy(), _times(right, left[row].cpu().double().numpy())
    column = int(np.abs(actual - truth).argmax())  # argmax picks a NaN first.
    if abs(actual[column] - truth[column]) <= error:
        raise SetupError("the host's two ways of checking a product disagree", CHECK_THE_HOST)
    return repeatable.contrast((row, column), actual[column], truth[column])


def _first_mismatch(reference: torch.Tensor, wide: torch.Tensor, error: float) -> str | None:
    rounding, done = unit(reference.dtype), 0
    for actual, truth in zip(_parts(reference), _parts(wide[: len(reference)]), strict=True):
        allowed = (truth.abs() + error).mul_(rounding).add_(error)
        if not (near := (actual.to(truth.dtype) - truth).abs_() <= allowed).all():
            row, column = repeatable.first_position(~near.numpy())
            return repeatable.contrast((done + row, column), actual[row, column].item(), truth[row, column].item())
        done += len(actual)
    return None
