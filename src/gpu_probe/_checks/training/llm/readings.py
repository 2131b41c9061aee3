"""Defines the settings of `llm`, and what each rank records of its run."""

import functools
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from gpu_probe._checks.compute.throughput import Setting
from gpu_probe._checks.training.llm.sizing import MAX_LAYERS, MIN_LAYERS, STANDARD, Limit, Shape
from gpu_probe._model.config import Config, Seconds
from gpu_probe._model.overrides import check_settings
from gpu_probe._model.quantities import Duration, Elapsed, Size, Tally

NAME = "llm"
VOTE_EVERY = 16
"""The first step, every sixteenth after it and the last are common steps: all ranks compute the same batch."""
WARM_UP, MIN_STEPS = 2, 20
_STANDARD_SECONDS, _SHARE_OF_THE_BURN = 12, 1 / 3

Subject = Literal["shard", "compute", "average", "replica"]


class Settings(msgspec.Struct, frozen=True):
    seconds: Seconds | None = None
    max_width: Annotated[int, Meta(ge=512, le=10**6)] = STANDARD.width
    max_layers: Annotated[int, Meta(ge=MIN_LAYERS, le=MAX_LAYERS)] = MAX_LAYERS


def settings_of(config: Config) -> Settings:
    return _parsed(msgspec.json.encode(config.checks.get(NAME, {})))


@functools.cache  # The judge asks once for each rank.
def _parsed(section: bytes) -> Settings:
    return check_settings(NAME, msgspec.json.decode(section), Settings)


def planned_seconds(config: Config) -> float:
    if seconds := settings_of(config).seconds:
        return seconds
    least = 0 if config.rehearsal else _STANDARD_SECONDS
    return max(least, _SHARE_OF_THE_BURN * config.burn_in_seconds) if config.level == "deep" else least


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    shape: Shape
    limit: Limit
    """What made the model smaller."""
    alone: Shape
    """The shape of the layer that each rank times alone."""
    device: str
    world: Size
    shards: Size
    ranks_per_gpu: Size
    memory_mib: Tally
    seconds_in_node: Elapsed
    """The time that a step's collectives would take within a node, by a short measurement."""
    seconds_across_nodes: Elapsed
    node_step: Duration | None
    """In a run of several nodes: the median time of the same step, with this node on its own."""
    node_fingerprint: str | None
    planned_seconds: Elapsed
    first_step: tuple[str, str]
    """The fingerprint of the first step, and the conditions on which its bits depend."""


class Window(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A few seconds of steps. The first window is the warm-up."""

    last_step: Size
    steps: Size
    checked: Tally
    """The steps that were compared with another GPU's, or with a repeat."""
    ended: Elapsed
    """The seconds since the first step began."""
    seconds: Duration
    """The time of the steps, with their optimizer, votes and repeats."""
    median: Duration
    longest: Duration
    loss: Annotated[float, Meta(gt=0)] | None
    """The mean loss, or None for NaN or infinity. It cannot be 0, because some of the tokens are random."""
    memory_mib: Tally = 0
    """The memory that torch has reserved."""


class Alone(msgspec.Struct, frozen=True):
    """The speed of one layer's forward and backward pass, while no collective is running."""

    tflops: float
    setting: Setting
    fingerprints: Annotated[list[str], Meta(min_length=1)]
    """There is more than one if the passes gave different bits."""


class Dissent(msgspec.Struct, frozen=True, kw_only=True):
    """A step in which this rank's bits were not those of the others. `voting.Difference` describes most fields."""

    step: Size
    subject: Subject
    """What differed: the rank's gathered shard, its results, the averaged gradient, or the weights after the step."""
    operator: str
    place: str
    tries: Size
    wrong_tries: Size
    is_decided: bool
    is_steady: bool
    voters: Size
    agreeing: Tally
    alike: Tally
    is_odd_kind: bool


class End(msgspec.Struct, frozen=True, kw_only=True):
    steps: Size
    is_finite: bool
    is_voter: bool
    """False if the rank, or the replica that it belongs to, was outvoted."""
    outvoted: Tally
    """The number of ranks in the whole job that were no voters at the end."""
    shard: Tally
    replica: tuple[str, str]
    """The fingerprint of this rank's shard of the weights, and the conditions on which its bits may depend."""


class Unsuited(msgspec.Struct, frozen=True):
    """Why the job cannot train the model."""

    reason: str
    is_this_gpu: bool


class Progress(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What is new since the previous reading."""

    unsuited: Unsuited | None = None
    plan: Plan | None = None
    window: Window | None = None
    alone: Alone | None = None
    dissent: Dissent | None = None
    end: End | None = None
