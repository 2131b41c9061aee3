"""Matrix products whose correct answer is known exactly."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from gpu_probe._checks.compute.workloads.number_types import NumberType, Shape
from gpu_probe._checks.workloads import fault_hook, repeatable
from gpu_probe._model.errors import SetupError

CHECK_THE_HOST = "Check the host's RAM, CPU and numpy build."
_REPEATS = 2
# These limits come from the operands' range, the largest sum that fp16 stores, and fp8's short accumulator.
_LARGEST = {"fp16": 31, "bf16": 255, "tf32": 2047, "fp8": 7, "int8": 127}


@dataclass(frozen=True)
class Comparison:
    elements: int
    wrong: int
    example: str | None


def shapes(device: torch.device) -> list[Shape]:
    """Returns the shapes to test. The first has a tile for every SM of any GPU, and the others have partial tiles."""
    if device.type == "cuda":
        return [Shape(2304, 2304, 128), Shape(251, 383, 1021), Shape(1, 77, 3)]
    return [Shape(128, 128, 64), Shape(61, 37, 101), Shape(1, 77, 3)]


def verify_product(device: torch.device, kind: NumberType, shape: Shape) -> Comparison:
    """Multiplies two matrices on `device`, and compares every element on the host."""
    shape = kind.fit(shape)
    # Integers this small keep every partial sum exact, in any order: there is no tolerance to tune.
    exact_up_to = {"fp64": 2**53, "int8": 2**31 - 1}.get(kind.name, 2**24)
    largest = min(math.isqrt(exact_up_to // shape.inner), _LARGEST.get(kind.name, exact_up_to))
    random = np.random.default_rng(shape)
    left, right = (random.integers(-largest, largest, (size, shape.inner), endpoint=True) for size in shape[:2])
    exact = left.astype(np.float64) @ right.astype(np.float64).T

    # Integer arithmetic bypasses the host's BLAS, whose mistakes must not be blamed on the GPU.
    weights = random.integers(1, 1000, shape.columns)
    if not np.array_equal(exact.astype(np.int64) @ weights, left @ (weights @ right)):
        raise SetupError("the host's reference product is itself wrong", CHECK_THE_HOST)
    truth = torch.from_numpy(exact).to(kind.result)  # A 16-bit result is the exact sum, rounded once.

    operands = [torch.from_numpy(matrix).double().to(kind.operand).to(device) for matrix in (left, right)]
    wrong, example = 0, None
    for _ in range(_REPEATS):
        unwritten = torch.full_like(truth, -1 if kind.operand == torch.int8 else math.nan, device=device)
        result = fault_hook.tap("exact", kind.multiply(operands[0], operands[1], unwritten), kind.name).cpu()
        differs = (result != truth).numpy()  # This is true for NaN too.
        wrong += int(np.count_nonzero(differs))
        if wrong and not example:
            at = repeatable.first_position(differs)
            example = f"{repeatable.contrast(at, result[at].item(), truth[at].item())}, in a product of {shape}"
    return Comparison(truth.numel() * _REPEATS, wrong, example)
