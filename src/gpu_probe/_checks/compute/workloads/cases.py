"""Test cases on full-mantissa random numbers, each with the host's answer and an error bound.

The host works in fp64 with numpy. docs/compute.md derives the bounds.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_probe._checks.compute.workloads.number_types import TYPES, NumberType, Shape, largest_partial_sum, unit
from gpu_probe._checks.workloads import repeatable

Array = NDArray[np.float64]
Answer = tuple[Array, Array | float]

# cuDNN's backend is left out, because it is compiled on first use.
_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
_FUNCTION_ROUNDINGS = 16  # This is 8 ulps. CUDA documents at most 2 for these functions, and numpy 4.
_STEPS = 3  # Some builds of torch round each of these intermediate steps to the result's type.
_UNARY: dict[str, Callable[[Array], Array]] = {
    "exp": np.exp,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
_OF_POSITIVES: dict[str, Callable[[Array], Array]] = {
    "log": np.log,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}
_BINARY = {"add": np.add, "mul": np.multiply, "div": np.divide}


@dataclass(frozen=True)
class Case:
    family: str
    name: str
    kind: NumberType
    inputs: Sequence[torch.Tensor]
    run: Callable[..., torch.Tensor]
    answer: Callable[..., Answer]
    """Returns the exact answer, and the largest error of a correct result before it is rounded to its type."""


class Normal:
    """Normally distributed random numbers, drawn on the host and shared by all number types."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._drawn: dict[tuple[int, ...], torch.Tensor] = {}

    def __call__(self, *shape: int) -> torch.Tensor:
        if shape not in self._drawn:
            self._drawn[shape] = torch.from_numpy(np.random.default_rng([self._seed, *shape]).standard_normal(shape))
        return self._drawn[shape]

    def fingerprint(self) -> str:
        """Returns a hash of the numbers drawn, since another numpy or libm may draw others from the same seed."""
        return repeatable.fingerprint(self._drawn.values())


def of_type(kind: NumberType, normal: Normal, small: bool) -> Iterator[Case]:
    yield from _products(kind, normal, small)
    if kind.name in ("fp64", "fp32", "fp16", "bf16"):
        yield from _functions(kind, normal, small)
        yield from _reductions(kind, normal, small)
    if kind.name in ("fp32", "fp16", "bf16"):
        yield _convolution(kind, normal, small)
        yield _attention(kind, normal, small)
    if kind.name in ("fp64", "fp32"):
        yield _inverse(kind, normal, small)


def _working_unit(kind: NumberType) -> float:
    """Returns the unit roundoff. torch computes 16-bit results in fp32. The host's rounding matters only in fp64."""
    return 2 * unit(torch.float64) if kind.name == "fp64" else unit(torch.float32)


def _products(kind: NumberType, normal: Normal, small: bool) -> Iterator[Case]:
    def run(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        return kind.multiply(left, right, left.new_zeros(len(left), len(right), dtype=kind.result))

    def answer(left: Array, right: Array) -> Answer:
        inner = left.shape[1]
        return left @ right.T, kind.sum_error(inner) + kind.variance * TYPES["fp64"].sum_error(inner)

    for shape in (Shape(96, 128, 64), Shape(31, 53, 67)) if small else (Shape(1024, 1024, 256), Shape(251, 127, 509)):
        rows, columns, inner = kind.fit(shape)
        both = kind.from_normal(normal(rows + columns, inner))
        yield Case("products", f"a product of {kind.fit(shape)}", kind, (both[:rows], both[rows:]), run, answer)


def _functions(kind: NumberType, normal: Normal, small: bool) -> Iterator[Case]:
    def answer(function: Callable[..., Array], *inputs: Array) -> Answer:
        truth = function(*inputs)
        return truth, (_FUNCTION_ROUNDINGS * _working_unit(kind) + _STEPS * unit(kind.result)) * np.abs(truth)

    first, second = normal(2, 4099 if small else 2**18 + 3)
    signed, positive = kind.from_normal(first), kind.from_normal(second.abs() + 2**-6)
    groups: Any = (_UNARY, [signed]), (_OF_POSITIVES, [positive]), (_BINARY, [signed, positive])
    for functions, inputs in groups:
        for name, function in functions.items():
            yield Case("functions", name, kind, inputs, getattr(torch, name), functools.partial(answer, function))


def _reductions(kind: NumberType, normal: Normal, small: bool) -> Iterator[Case]:
    rows = kind.from_normal(normal(17 if small else 1031, 257))
    rounding = rows.shape[1] * _working_unit(kind)

    def total(x: Array) -> Answer:
        return x.sum(1), rounding * np.abs(x).sum(1)

    def softmax(x: Array) -> Answer:
        truth = _softmax(x)
        return truth, (2 * rounding + _STEPS * unit(kind.result)) * truth

    def layer_norm(x: Array) -> Answer:
        truth = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5)
        return truth, (2 * rounding + _STEPS * unit(kind.result)) * (1 + np.abs(truth))

    case = functools.partial(Case, "reductions", kind=kind, inputs=[rows])
    yield case("sum", run=lambda x: x.sum(1), answer=total)
    yield case("max", run=lambda x: x.amax(1), answer=lambda x: (x.max(1), 0))
    yield case("softmax", run=lambda x: x.softmax(1), answer=softmax)
    yield case("layer norm", run=lambda x: functional.layer_norm(x, x.shape[1:], eps=1e-5), answer=layer_norm)


def _softmax(x: Array) -> Array:
    powers: Array = np.exp(x - x.max(-1, keepdims=True))
    powers /= powers.sum(-1, keepdims=True)
    return powers


def _convolution(kind: NumberType, normal: Normal, small: bool) -> Case:
    """Returns a strided convolution. The stride rules out the Winograd and FFT algorithms, whose errors are larger."""

    def answer(images: Array, filters: Array) -> Answer:
        patches = np.lib.stride_tricks.sliding_window_view(images, (3, 3), (2, 3))[:, :, ::2, ::2]
        terms = filters[0].size
        # A library may store one partial sum in the result's type.
        bound = kind.sum_error(terms) + unit(kind.result) * largest_partial_sum(terms)
        return np.tensordot(patches, filters, ((1, 4, 5), (1, 2, 3))).transpose(0, 3, 1, 2), bound

    shapes = ((2, 8, 11, 9), (8, 8, 3, 3)) if small else ((16, 32, 57, 45), (64, 32, 3, 3))
    inputs = [kind.from_normal(normal(*shape)) for shape in shapes]
    return Case("convolution", "convolution", kind, inputs, functools.partial(functional.conv2d, stride=2), answer)


def _attention(kind: NumberType, normal: Normal, small: bool) -> Case:
    def run(queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        with sdpa_kernel(_ATTENTION):
            return functional.scaled_dot_product_attention(queries, keys, values)

    def answer(queries: Array, keys: Array, values: Array) -> Answer:
        tokens, width = keys.shape[2:]
        scores = queries @ keys.swapaxes(2, 3) / np.sqrt(width)
        weights = _softmax(scores)
        # Scores and weights may be stored in the narrow type. A score's error becomes a relative error in its weight.
        rounding = unit(kind.result) + (tokens + width) * _working_unit(kind)
        relative = rounding * (4 + 2 * np.abs(scores).max(-1, keepdims=True))
        return weights @ values, relative * (weights @ np.abs(values))

    queries, keys, values = normal(3, 1, *((2, 37, 16) if small else (40, 131, 64)))
    # Values centred on 0 would average to almost 0.
    inputs = [kind.from_normal(part) for part in (queries, keys, values + 1)]
    return Case("attention", "attention", kind, inputs, run, answer)


def _inverse(kind: NumberType, normal: Normal, small: bool) -> Case:
    def answer(matrix: Array) -> Answer:
        truth = np.linalg.inv(matrix).astype(np.float64)
        condition = 3  # Its singular values lie between 1/2 and 3/2.
        return truth, 3 * len(matrix) * _working_unit(kind) * condition * np.abs(truth).max()

    size = 31 if small else 257
    # The large entries are off the diagonal, so rows must be swapped.
    matrix = (torch.eye(size) + normal(size, size) / (5 * size**0.5)).flip(0)
    return Case("inverse", "a matrix inverse", kind, [kind.from_normal(matrix)], torch.linalg.inv, answer)
