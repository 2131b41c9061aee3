"""A Llama-style decoder in plain torch. Every operator runs through a `Trace`."""

import functools
import math
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_probe._checks.training.llm.sizing import Shape
from gpu_probe._checks.training.llm.workloads.trace import Trace

NUMBER_TYPE = torch.bfloat16
_POOL_SIZE = 1_048_573  # A prime, so that no two rows of a matrix start at the same place in the pool.
_ROTARY_BASE, _NORM_EPSILON = 10_000, 1e-5
_REPEATABLE_ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class FirstWeights:
    """Repeats random numbers from the host. A GPU's own generator would give other weights on another GPU model."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.device, self._random = device, np.random.default_rng(seed)
        self._pool = torch.from_numpy(self._random.standard_normal(_POOL_SIZE, dtype=np.float32)).to(device)

    def matrix(self, rows: int, columns: int, deviation: float) -> nn.Parameter:
        pool = self._pool.roll(int(self._random.integers(_POOL_SIZE))) * deviation
        return nn.Parameter(pool.repeat(-(-rows * columns // _POOL_SIZE))[: rows * columns].view(rows, columns))

    def gain(self, width: int) -> nn.Parameter:
        return nn.Parameter(torch.ones(width, device=self.device))


class Unit(nn.Module):
    """A part of the model that FSDP gathers as a whole."""

    def __init__(self, name: str, trace: Trace, weights: Iterable[nn.Parameter]) -> None:
        super().__init__()
        self.name, self._trace, self._run = name, trace, functools.partial(trace.run, name)
        self._names = []
        for number, weight in enumerate(weights):
            self._names.append(f"weight{number}")
            self.register_parameter(self._names[-1], weight)

    @property
    def weights(self) -> list[Tensor]:
        """During a pass, FSDP puts views of the gathered weights in the parameters' place."""
        return [getattr(self, name) for name in self._names]


class Embedding(Unit):
    def __init__(self, shape: Shape, first: FirstWeights, trace: Trace) -> None:
        super().__init__("the embedding", trace, [first.matrix(shape.vocabulary, shape.width, 1)])

    def forward(self, tokens: Tensor) -> Tensor:
        # This is not marked as own work: torch's backward pass of it can make the host wait for a collective.
        return self._run("embedding", functional.embedding, tokens, *self._trace.gathered(self.name, self.weights))


class Layer(Unit):
    def __init__(self, number: int, shape: Shape, first: FirstWeights, trace: Trace) -> None:
        width, hidden, deviation = shape.width, shape.hidden, shape.width**-0.5
        damping = (2 * shape.layers) ** -0.5  # The sum of all branches keeps its size at any depth.
        weights = (
            first.gain(width),
            *(first.matrix(width, width, deviation) for _ in "qkv"),
            first.matrix(width, width, damping * deviation),
            first.gain(width),
            *(first.matrix(hidden, width, deviation) for _ in ("gate", "up")),
            first.matrix(width, hidden, damping * hidden**-0.5),
        )
        super().__init__(f"layer {number}", trace, weights)
        self._heads, self._turns = shape.heads, _turns(shape.length, width // shape.heads, first.device)
        self.attention_kernels = _REPEATABLE_ATTENTION

    def forward(self, hidden: Tensor) -> Tensor:
        return self._trace.own_work(self.name, self._compute, hidden, self.weights)

    def _compute(self, hidden: Tensor, *weights: Tensor) -> Tensor:
        attention_gain, *query_key_value, output, mlp_gain, gate, up, down = weights
        run = self._run
        normed = run("attention-norm", _norm, hidden, attention_gain)
        query, key, value = (run("qkv-projection", functional.linear, normed, weight) for weight in query_key_value)
        query, key = (run("rotary", self._rotate, tensor) for tensor in (query, key))
        hidden = hidden + run(
            "output-projection", functional.linear, run("attention", self._attend, query, key, value), output
        )
        normed = run("mlp-norm", _norm, hidden, mlp_gain)
        gated = run(
            "swiglu", _swiglu, *(run("up-projection", functional.linear, normed, weight) for weight in (gate, up))
        )
        return hidden + run("down-projection", functional.linear, gated, down)

    def _rotate(self, tensor: Tensor) -> Tensor:
        (cosines, sines), heads = self._turns, tensor.unflatten(-1, (self._heads, 2, -1))
        return torch.addcmul(heads * cosines, heads.flip(-2), sines).flatten(-3)

    def _attend(self, *query_key_value: Tensor) -> Tensor:
        query, key, value = (tensor.unflatten(-1, (self._heads, -1)).transpose(1, 2) for tensor in query_key_value)
        with sdpa_kernel(self.attention_kernels):
            return functional.scaled_dot_product_attention(query, key, value, is_causal=True).transpose(1, 2).flatten(2)


class Head(Unit):
    def __init__(self, shape: Shape, first: FirstWeights, trace: Trace) -> None:
        weights = first.gain(shape.width), first.matrix(shape.vocabulary, shape.width, 0.1 * shape.width**-0.5)
        super().__init__("the head", trace, weights)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        def compute(hidden: Tensor, gain: Tensor, weight: Tensor) -> Tensor:
            logits = self._run(
                "head-projection", functional.linear, self._run("head-norm", _norm, hidden, gain), weight
            )
            return self._run("loss", _loss, logits, targets)

        return self._trace.own_work(self.name, compute, hidden, self.weights)


class Decoder(nn.Module):
    def __init__(self, units: Iterable[nn.Module]) -> None:
        super().__init__()
        self.units = nn.ModuleList(units)

    def forward(self, tokens: Tensor) -> Tensor:
        """Returns the loss of predicting each next token."""
        *body, head = self.units
        hidden = tokens[:, :-1].contiguous()
        for unit in body:
            hidden = unit(hidden)
        loss: Tensor = head(hidden, tokens[:, 1:])
        return loss


def units(shape: Shape, first: FirstWeights, trace: Trace) -> Iterator[Unit]:
    """Builds one unit at a time, so that FSDP can shard each before the next takes memory."""
    yield Embedding(shape, first, trace)
    yield from (Layer(number, shape, first, trace) for number in range(1, shape.layers + 1))
    yield Head(shape, first, trace)


def _norm(hidden: Tensor, gain: Tensor) -> Tensor:
    return functional.rms_norm(hidden, list(gain.shape), gain, _NORM_EPSILON)


def _swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return functional.silu(gate) * up


def _loss(logits: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())


@functools.cache
def _turns(length: int, head_width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns the cosines and the signed sines of the rotary embedding, for both halves of a head."""
    rates = torch.exp(torch.arange(0, head_width, 2, dtype=torch.float64) * -math.log(_ROTARY_BASE) / head_width)
    angles = torch.outer(torch.arange(length, dtype=torch.float64), rates)[:, None, None, :]
    cosines, sines = angles.cos(), angles.sin()
    return torch.cat([cosines, cosines], 2).to(device, NUMBER_TYPE), torch.cat([-sines, sines], 2).to(
        device, NUMBER_TYPE
    )
