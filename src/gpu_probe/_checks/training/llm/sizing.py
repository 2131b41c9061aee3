"""Chooses the model's size from the GPUs' memory and the speed of their links, and counts its operations."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

import msgspec
from msgspec.structs import replace

Limit = Literal["", "memory", "network", "settings"]
_Dimension = Annotated[int, msgspec.Meta(ge=1, le=10**6)]


class Shape(msgspec.Struct, frozen=True):
    """The proportions are those of Llama 2 7B, whose width is 4096."""

    width: _Dimension
    layers: _Dimension
    length: _Dimension
    batch: _Dimension
    """The number of sequences that each GPU takes in a step."""
    vocabulary: _Dimension

    @property
    def hidden(self) -> int:
        return self.width * 43 // 16

    @property
    def heads(self) -> int:
        return max(2, self.width // 128)

    @property
    def tokens(self) -> int:
        return self.length * self.batch

    @property
    def layer_parameters(self) -> int:
        return self.width * (4 * self.width + 3 * self.hidden + 2)

    @property
    def parameters(self) -> int:
        return self.layers * self.layer_parameters + (2 * self.vocabulary + 1) * self.width

    @property
    def layer_flop_per_token(self) -> int:
        return 6 * self.layer_parameters + 12 * self.width * self.length

    @property
    def flop_per_token(self) -> int:
        """The formula of PaLM and llm-foundry. It leaves out the embedding, which multiplies nothing."""
        return self.layers * self.layer_flop_per_token + 6 * self.vocabulary * self.width

    def __str__(self) -> str:
        return f"{self.layers} layers of width {self.width}"


STANDARD = Shape(width=4096, layers=6, length=2048, batch=8, vocabulary=8192)
ON_THE_CPU = Shape(width=64, layers=2, length=32, batch=2, vocabulary=64)
_WIDEST_FIRST = (
    STANDARD,
    replace(STANDARD, width=2048),
    replace(STANDARD, width=1024, batch=4),
    replace(STANDARD, width=512, length=1024, batch=4),
)
MIN_LAYERS, MAX_LAYERS = 2, 200

_USABLE_SHARE = 0.92  # The rest is for gaps in torch's allocator.
_MOST_SAVED_BYTES = 56
_STATE_BYTES = 16  # The weight, its gradient and AdamW's two moments, all in fp32.
_BYTES_IN_FLIGHT = 20  # FSDP holds the gathered weights and the whole gradients of a few layers at a time.
_BYTES_PER_LOGIT = 12


class Room(NamedTuple):
    """What the least capable rank has."""

    free_bytes: int
    shards: int = 1
    saved_bytes: float = _MOST_SAVED_BYTES
    """What a layer keeps for its backward pass, for each token and unit of width. It depends on torch's version."""
    seconds_per_parameter: float = 0
    """The time that a step's collectives take, for each parameter."""

    def holds(self, shape: Shape) -> bool:
        activations = (shape.layers + 0.5) * shape.tokens * shape.width * self.saved_bytes
        in_flight = _BYTES_IN_FLIGHT * shape.layer_parameters + _BYTES_PER_LOGIT * shape.tokens * shape.vocabulary
        return (
            _STATE_BYTES * shape.parameters / self.shards + activations + in_flight <= _USABLE_SHARE * self.free_bytes
        )


def _largest_first(most_layers: int) -> Iterator[Shape]:
    return (replace(shape, layers=layers) for shape in _WIDEST_FIRST for layers in range(most_layers, 1, -1))


def widest(room: Room) -> Shape | None:
    """Returns the widest shape of which the memory holds two layers, or None if it holds none."""
    return next(filter(room.holds, _largest_first(MIN_LAYERS)), None)


def choose(room: Room, fills_memory: bool, max_width: int, max_layers: int) -> tuple[Shape, Limit]:
    """Returns the largest model that fits, and what made it smaller than it would be on a large, well-connected GPU.

    On a slow network the full model's gradients would take so long that a step would look like a hang.
    """
    most_seconds = 3 if fills_memory else 1
    limit: Limit = ""
    for shape in _largest_first(MAX_LAYERS if fills_memory else STANDARD.layers):
        if not room.holds(shape):
            limit = limit or ("" if fills_memory and shape.layers > STANDARD.layers else "memory")
        elif shape.width > max_width or shape.layers > max_layers:
            limit = "settings"
        elif shape.parameters * room.seconds_per_parameter > most_seconds:
            limit = "network"
        else:
            break
    return shape, limit
