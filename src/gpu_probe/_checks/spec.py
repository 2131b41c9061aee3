"""What a check is: a value that names its needs, a `measure` that runs in a worker, and a pure `judge`."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import msgspec

from gpu_probe import _parts
from gpu_probe._codes import Code
from gpu_probe._config import Config, Level
from gpu_probe._errors import NotApplicable
from gpu_probe._gpu_state import Card
from gpu_probe._limits.speeds import Norm
from gpu_probe._records import Finding, Gpu, Stage, Status
from gpu_probe._system.survey import Survey
from gpu_probe._traffic import Seat

R = TypeVar("R", bound=msgspec.Struct, covariant=True)
B = TypeVar("B")

Scope = Literal[
    "node",  # Measured once a node,
    "gpu",  # by each GPU's worker,
    "rank",  # by each training rank,
    "watch",  # beside all of any stage's loads,
    "between-gpus",  # by one process with several of a node's GPUs,
    "node-ranks",  # by a node's ranks as a group,
    "pairs",  # by two nodes' ranks of one slot, in rounds,
    "all-ranks",  # or by all nodes' ranks as a group.
]
_PARTS_BY_SCOPE: dict[Scope, _parts.Kind] = {"node": "node", "between-gpus": "gpu-pair", "pairs": "rail"}

RETEST = "Exclude the node and test it again. If this repeats, send the report and its logs to the vendor."
NEIGHBOUR = "a neighbour: another process was using the GPU"
NEEDS_WHOLE_GPUS = "MIG is on, and this check needs whole GPUs"
CPUS_PER_GPU = 2
TEST_AGAIN = "Test it again together with good nodes, and give `gpu-probe report` both run folders."
HELD_UP = Code("run.held-up", "Could not finish, because of a problem elsewhere.", gap="owed")
_DISTURBED = Code(
    "speed.disturbed",
    "A speed is low, but another process or a lack of CPUs may be the cause.",
    "Run again with the GPU to itself and --cpus-per-gpu=4.",
)


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """All that `measure` is told."""

    check: str
    config: Config
    """With no limits in it."""
    gpus: tuple[Gpu, ...] = ()
    """The worker's own GPU, or all of the node's. A check that loads none gets busy ones too, and no MIG slices."""
    slot: int | None = None
    log: str = ""
    """A file in the run folder for raw output."""
    folder: str = ""
    """The attempt's own, in the run folder."""
    cue: str = ""
    """For a watcher: a file that names the load under way, and is removed when the last has ended."""
    again: bool = False
    """The check has run, and only its speeds are to be measured once more."""
    seat: Seat | None = None
    """For a rank of the fabric stage."""
    among: tuple[int, ...] = ()
    """For a check between a node's GPUs: the slots of those to take."""

    def need_gpus(self) -> tuple[Gpu, ...]:
        """`gpus`, for a check that has nothing to measure in a rehearsal."""
        if self.config.rehearsal:
            raise NotApplicable("a rehearsal uses no NVIDIA GPU")
        return self.gpus


class Evidence(msgspec.Struct, Generic[R], frozen=True):
    """All that `judge` is told about one node, worker or rank."""

    readings: Sequence[R]
    """At least one. If the check was cut short, they may not be all."""
    config: Config
    gpus: tuple[Gpu, ...] = ()
    """All of the node's."""
    granted_gpus: int | None = None
    cpus: float | None = None
    survey: Survey | None = None
    """The inventory's. None in a rehearsal, and for saved output."""
    loading: bool = False
    """Whether the stage has a check that loads the GPUs."""
    gpu: Gpu | None = None
    """The worker's or rank's own."""
    cards: Mapping[str, Card] = {}
    """By UUID."""
    slots: int = 0
    """The node's workers or ranks."""
    loaded_seconds: float = 0
    """How long the stage's loads took on the node."""

    @property
    def starved(self) -> bool:
        """With too few CPUs to feed the GPUs, a low speed says nothing about them."""
        return self.cpus is not None and self.cpus < CPUS_PER_GPU * len(self.gpus)

    def was_busy(self, *gpus: Gpu | None) -> bool:
        return bool(self.survey and self.survey.busy and any(busy.gpu in gpus for busy in self.survey.busy))

    def excuse_for_a_tool(self, *gpus: Gpu) -> str:
        """Why a low speed of another program would say nothing about these GPUs. Empty if it would."""
        return NEIGHBOUR if self.was_busy(*gpus) else "too few CPUs to feed the GPUs" if self.starved else ""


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
    norm: Norm | None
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
    excuses: Sequence[str] = ()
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
    brief: B

    def own(self, finding: Finding) -> Finding:
        return msgspec.structs.replace(finding, node=self.node, gpu=self.gpu, rank=self.number)


def disturbed(slow: Finding, excuse: str, config: Config) -> Finding:
    """Turns the finding of a low speed into one that blames no hardware."""
    message = f"{slow.message} Not judged, because of {excuse}."
    status: Status = "skip" if config.share_gpus else "error"
    return msgspec.structs.replace(slow, status=status, message=message, action=_DISTURBED.action, code=_DISTURBED.name)


def usual_deadline(config: Config) -> float:
    return config.timeouts.check


@dataclass(frozen=True, eq=False)
class Check(Generic[R]):
    name: str
    proves: str
    level: Level
    """The lowest level that includes it."""
    scope: Scope
    reading: type[R]
    measure: Callable[[Task], Iterable[R]]
    """Each reading is stored as it is yielded. Raises `Obstacle` or `NotApplicable` where it cannot measure."""
    judge: Callable[[Evidence[R]], Iterable[Finding]] = lambda evidence: ()
    """The caller fills in each finding's check, node, rank and, for one GPU's check, the GPU.

    In the fabric stage it is given a group's first rank, and only if all finished with right values.
    """
    deadline: Callable[[Config], float] = usual_deadline
    patience: Callable[[Config], float] | None = None
    """For a long check: the most time between two readings."""
    compare: Callable[[Mapping[str, Evidence[R]]], Iterable[Finding]] | None = None
    """Judges the nodes of one class of hardware against each other. Its findings name their node."""
    are_alike: Callable[[Evidence[R], Evidence[R]], bool] | None = None
    """Whether a node has the same parts as a node of another machine model, and so can be compared with it."""
    has_all: Callable[[Sequence[R], int, int], bool] | None = None
    """For a group's check: whether a rank's readings are complete, given its slot and the number of slots."""
    per: _parts.Kind | None = None
    """The parts that each owe a result, if they do not follow from the scope."""
    brief: Callable[[Evidence[R]], object] | None = None
    together: Callable[[Sequence[Rank[Any]]], Iterable[Finding]] | None = None
    """Judges the ranks of one training run, or those of one node, by the `brief` of each."""
    speeds: Callable[[Evidence[R]], Iterable[Speed]] | None = None
    fingerprints: Callable[[Evidence[R]], Iterable[Fingerprint]] | None = None
    symptom: Callable[[Evidence[R]], Hashable] | None = None
    """What a GPU's `fail` looks like, for one that software could cause too. Empty for none."""
    prepare: Callable[[Task], object] | None = None
    """Slow set-up that its worker may do in the background, during earlier checks."""
    by_readings_alone: bool = False
    """Healthy GPUs store the very same, and nothing else of the evidence is looked at. So each is judged once."""
    loads_gpus: bool = True
    runs_on_slices: bool = False
    """Whether a load can be given MIG slices."""
    stage: Stage = "node"

    @property
    def meets_other_nodes(self) -> bool:
        return self.scope in ("pairs", "all-ranks")

    @property
    def runs_on_ranks(self) -> bool:
        return self.scope in ("rank", "node-ranks", "pairs", "all-ranks")

    @property
    def part_kind(self) -> _parts.Kind:
        return self.per or _PARTS_BY_SCOPE.get(self.scope, "gpu")
