"""What a check hands over to be compared with a reference or with its peers.

A check lists the comparisons that it wants in its `rules`. The judge applies each to all checks in the same way.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import msgspec

from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.gpu_state import Card
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._model.task import Evidence

B = TypeVar("B")


class Reference(msgspec.Struct, frozen=True, cache_hash=True):
    value: float
    source: str
    warn: float
    fail: float | None = None
    """None for a figure that can only warn."""
    is_floor: bool = False
    is_measured: bool = False
    """On this very model, so that healthy ones come close to it."""
    doubt: Code | None = None
    """For a reference that can blame no GPU: a figure under `fail` is an `error` with this code."""


class Cause(NamedTuple):
    """What would explain a low speed."""

    message: str
    action: str
    code: str = ""
    """The finding's, if the cause has one of its own."""


class Speed(msgspec.Struct, frozen=True, cache_hash=True):
    """A figure for the judge to hold against its norm and its peers."""

    name: str
    unit: str
    values: Sequence[float]
    """Each time that it was measured. `causes`, `excuses` and `times` are empty, or have as many entries."""
    reference: Reference | None
    peers: Hashable | None
    """Equal for speeds that can be compared. None for one that has no peers."""
    ceiling: float
    """A higher figure cannot be true."""
    depends_on_host: bool = True
    """Another mainboard or CPU may give a healthy GPU another figure."""
    has_own_floor: bool = False
    """Its check holds it against one, so only peers are left to say anything."""
    settings: Hashable = None
    """What a site may have set otherwise on some GPUs."""
    peers_can_fail: bool = True
    causes: Sequence[Cause] = ()
    action: str = RETEST
    """Where there are no `causes`."""
    confounders: Sequence[str] = ()
    """Where not empty, why a low figure would say nothing of the hardware."""
    times: Sequence[str] = ()
    gpu: Gpu | None = None
    """For a check of the whole node."""
    unjudged: str = ""
    """Why it is only reported."""
    fallback: tuple[str, str] | None = None
    """A slower way that the software took, and the cure. With one, a low figure blames no hardware."""


class Fingerprint(NamedTuple):
    """Of a result that every healthy GPU gives bit for bit, under equal conditions."""

    case: str
    conditions: str
    digest: str
    wrong: str | None = None
    """Where the host found it beyond its bound."""


class Rank(msgspec.Struct, Generic[B], frozen=True):
    """A training rank, and what its check keeps of its readings."""

    node: str
    number: int | None
    gpu: Gpu | None
    is_done: bool
    """One that is not can fail, but never pass."""
    summary: B

    def own(self, finding: Finding) -> Finding:
        return msgspec.structs.replace(finding, node=self.node, gpu=self.gpu, rank=self.number)


@dataclass(frozen=True)
class Speeds:
    """Compares each speed with its reference and with the median of its peers."""

    of: Callable[[Evidence[Any]], Iterable[Speed]]
    is_steady: bool = False
    """True for speeds of the GPU alone, which repeat to about 1%. Baselines and trends judge these more strictly."""


@dataclass(frozen=True)
class Fingerprints:
    """Compares results bit for bit between GPUs. The majority decides which GPU is wrong."""

    of: Callable[[Evidence[Any]], Iterable[Fingerprint]]


@dataclass(frozen=True)
class Symptom:
    """Turns a `fail` into an `error` if most GPUs of a model show the same symptom, which points to the software."""

    of: Callable[[Evidence[Any]], Hashable]
    """Returns an empty value for a GPU that shows no symptom."""


@dataclass(frozen=True)
class SameReadingCount:
    """Reports an `error` for a GPU that has fewer readings than the node's other GPUs of the same model."""


@dataclass(frozen=True)
class AcrossNodes:
    """Judges the nodes of one hardware class together."""

    judge: Callable[[Mapping[str, Evidence[Any]]], Iterable[Finding]]
    """Gets each node's evidence by node name. Each finding must name its node."""
    are_alike: Callable[[Evidence[Any], Evidence[Any]], bool] | None = None
    """Whether two nodes of different machine models have the same parts, and so can be compared."""


@dataclass(frozen=True)
class AcrossRanks:
    """Judges the ranks of one training run together."""

    summarize: Callable[[Evidence[Any]], object]
    """Returns the part of a rank's readings that `judge` needs. All ranks' readings would not fit into memory."""
    judge: Callable[[Sequence[Rank[Any]]], Iterable[Finding]]


@dataclass(frozen=True)
class MachineDetails:
    """Adds the node's software versions and its GPUs' serial numbers to the report."""

    of: Callable[[Evidence[Any]], tuple[dict[str, str], dict[str, str]]]


@dataclass(frozen=True)
class CardUnderLoad:
    """Gives other checks the GPU's settings as this check saw them. A locked clock shows only under load."""

    of: Callable[[Any], Card | None]
    """Gets the GPU's first reading."""
