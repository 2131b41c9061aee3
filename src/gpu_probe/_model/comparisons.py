"""The values that a check provides for comparison with a reference or with its peers.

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
    """The share of `value` under which a speed fails. It is None if a low speed can only warn."""
    is_floor: bool = False
    is_measured: bool = False
    """Whether the value was measured on this exact model, so that healthy GPUs come close to it."""
    is_typical: bool = False
    """Whether the value is a measured or published one, to which a site may hold its GPUs closely."""
    doubt: Code | None = None
    """Set if the reference is too uncertain to fail a GPU. A speed under `fail` is then an `error` with this code."""


class Cause(NamedTuple):
    """A possible explanation for a low speed."""

    message: str
    action: str
    code: str = ""
    """The code for the finding, if this cause has its own."""


class Speed(msgspec.Struct, frozen=True, cache_hash=True):
    """A measured speed, which the judge compares with its reference and with its peers."""

    name: str
    unit: str
    values: Sequence[float]
    """One value for each measurement. `causes`, `confounders` and `times` are empty, or have the same length."""
    reference: Reference | None
    peers: Hashable | None
    """Speeds with an equal key are compared with each other. None means that the speed has no peers."""
    ceiling: float
    """A value above this is physically impossible."""
    depends_on_host: bool = True
    """Whether another mainboard or CPU can change the speed of a healthy GPU."""
    least_on_other_host: float | None = None
    """The share of the speed that a healthy GPU may have left in another machine model, if that is known."""
    assumed_spread: float = 0
    """The standard deviation of healthy speeds, as a share, until enough peers show their own."""
    has_own_floor: bool = False
    """Whether the check applies a minimum itself, so that the judge only compares the speed with its peers."""
    settings: Hashable = None
    """The GPU's settings that affect the speed. A site may have set them differently on some GPUs."""
    has_only_peers: bool = False
    """No fixed reference can show a slow majority, so far faster peers warn even if peers cannot fail the speed."""
    peers_can_fail: bool = True
    causes: Sequence[Cause] = ()
    action: str = RETEST
    """The action to report if there are no `causes`."""
    confounders: Sequence[str] = ()
    """For each value, a reason why a low speed would not be the hardware's fault, or an empty string."""
    times: Sequence[str] = ()
    gpu: Gpu | None = None
    """The GPU that was measured, if the check runs once for the whole node."""
    unjudged: str = ""
    """If set, the speed is reported but not judged, for this reason."""
    fallback: tuple[str, str] | None = None
    """A slower path that the software fell back to, and its fix. If set, a low speed is not blamed on hardware."""


class Fingerprint(NamedTuple):
    """The hash of a result that is bit-identical on all healthy GPUs under equal conditions."""

    case: str
    conditions: str
    digest: str
    wrong: str | None = None
    """Says where the result was outside its error bound, if the host found such an error."""


class Rank(msgspec.Struct, Generic[B], frozen=True):
    """A training rank, with the summary that its check keeps of its readings."""

    node: str
    number: int | None
    gpu: Gpu | None
    is_done: bool
    """A rank that did not finish can fail, but can never pass."""
    summary: B

    def attribute(self, finding: Finding) -> Finding:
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
    are_comparable: Callable[[Evidence[Any], Evidence[Any]], bool] | None = None
    """Whether two nodes of different machine models have the same parts, and so can be compared."""
    across_classes: Callable[[Sequence[Mapping[str, Evidence[Any]]]], Iterable[Finding]] | None = None
    """Judges what must match in the whole run. It gets every class. A node that it names gets no pass from `judge`."""


@dataclass(frozen=True)
class AcrossRanks:
    """Judges the ranks of one training run together, or for a check of the whole node, the nodes of one run."""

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


@dataclass(frozen=True)
class FromOtherChecks:
    """Lets a check judge a stored run that did not have it, by building its reading from those of other checks."""

    of: Callable[[Callable[[Any], Any]], object]
    """Gets a function that returns the node's first reading of a check, or None."""
