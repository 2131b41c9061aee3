"""A matrix product whose right answer is known exactly."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from gpu_probe._errors import Obstacle

_FP32_EXACT_UP_TO = 2**24


@dataclass(frozen=True)
class Comparison:
    elements: int
    wrong: int
    example: str | None


def verify_product(device: torch.device, size: int, repeats: int, seed: int) -> Comparison:
    """Multiplies two matrices `repeats` times on `device`, and compares every element on the host."""
    # Integers this small keep every partial sum exact in fp32 and tf32, in any order: there is no tolerance to tune.
    largest = math.isqrt(_FP32_EXACT_UP_TO // size)
    random = np.random.default_rng(seed)
    left, right = random.integers(-largest, largest, (2, size, size), endpoint=True)
    truth = left.astype(np.float64) @ right.astype(np.float64)

    # Integer arithmetic bypasses the host's BLAS, whose mistakes must not be blamed on the GPU.
    weights = random.integers(1, 1000, size)
    if not np.array_equal(truth.astype(np.int64) @ weights, left @ (right @ weights)):
        raise Obstacle("the host's reference product is itself wrong", "Check the host's RAM, CPU and numpy build.")

    operands = [torch.from_numpy(matrix.astype(np.float32)).to(device) for matrix in (left, right)]
    wrong, example = 0, None
    for _ in range(repeats):
        result = torch.matmul(*operands).cpu().numpy()
        differs = result != truth  # True for NaN too.
        wrong += int(np.count_nonzero(differs))
        if wrong and not example:
            row, column = np.argwhere(differs)[0]
            example = f"[{row}, {column}] is {result[row, column]:.9g}, not {truth[row, column]:.9g}"
    return Comparison(size * size * repeats, wrong, example)
