"""The kinds of check. A check is a value with a `measure` function that runs in a worker, and a pure `judge`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Literal, TypeVar

from gpu_probe._model import part_names
from gpu_probe._model.config import Config, Level
from gpu_probe._model.records import Finding, Stage
from gpu_probe._model.task import Evidence, Task

R = TypeVar("R", covariant=True)
T = TypeVar("T")

NEEDS_WHOLE_GPUS = "MIG is on, and this check needs whole GPUs"


@dataclass(frozen=True, eq=False, kw_only=True)
class Check(Generic[R]):
    """The fields that all kinds of check have. The engine and the judge decide on the kind, and never on the name."""

    name: str
    proves: str
    """One sentence that says what a pass proves. `gpu-probe checks` lists it."""
    level: Level = "quick"
    """The lowest level that includes the check."""
    reading: type[R]
    """The type of what `measure` yields. It is stored as JSON."""
    measure: Callable[[Task], Iterable[R]]
    """Each reading is stored as soon as it is yielded. Raises `SetupError` or `NotApplicable` if it cannot measure."""
    judge: Callable[[Evidence[R]], Iterable[Finding]]
    """Gets the readings of one worker or rank. The caller fills in each finding's check, node, GPU and rank."""
    timeout: float | Callable[[Config], float] | None = None
    """The seconds that `measure` may take beyond `duration`. Each kind has a default."""
    duration: Callable[[Config], float] | None = None
    """The seconds for which the check holds a load on purpose."""
    settings: type[Any] | None = None
    """The type of the check's own `[checks.NAME]` section in the config."""
    rules: Sequence[object] = ()
    """The comparisons that the judge is to make besides calling `judge`. Most are in `comparisons.py`."""

    stage: ClassVar[Stage] = "node"

    # These are facts about a kind. Some kinds let each check choose.
    loads_gpus = True
    runs_on_slices = False
    runs_on_each_gpu = True
    runs_on_ranks = False
    is_multi_node = False

    @property
    def part_kind(self) -> part_names.Kind:
        """The kind of part for which the check owes a result."""
        return "gpu"

    def rule(self, kind: type[T]) -> T | None:
        for rule in self.rules:
            if isinstance(rule, kind):
                return rule
        return None

    def has_rule(self, kind: type) -> bool:
        return self.rule(kind) is not None

    def load_seconds(self, config: Config) -> float:
        return self.duration(config) if self.duration else 0

    def deadline(self, config: Config) -> float:
        """Returns the seconds after which the engine ends the check's processes."""
        timeout = self.timeout(config) if callable(self.timeout) else self.timeout or self._default_timeout(config)
        return timeout + self.load_seconds(config)

    def _default_timeout(self, config: Config) -> float:
        return config.timeouts.check


@dataclass(frozen=True, eq=False, kw_only=True)
class NodeCheck(Check[R]):
    """Runs once on each node, in a process that sees all of the job's GPUs."""

    per: Literal["node", "gpu", "port"] = "node"
    """With "gpu", each GPU owes a finding that names it."""
    loads_gpus: bool = False
    """A check that loads the GPUs gets only those that no other process uses, and the telemetry watches it."""
    runs_on_slices: bool = False
    """Whether a check that loads the GPUs can also run on MIG slices."""
    needs_driver: bool = True
    """False for a check that is to run even when no GPU answers, or when a process is stuck in the driver."""
    prepare: Callable[[Task], object] | None = None
    """Slow set-up that the worker may do in the background, while earlier checks run."""

    runs_on_each_gpu = False

    @property
    def part_kind(self) -> part_names.Kind:
        return self.per


@dataclass(frozen=True, eq=False, kw_only=True)
class GpuCheck(Check[R]):
    """Runs on all of a node's GPUs at once. Each GPU has a worker process that sees only that GPU."""

    runs_on_slices: bool = True
    """Whether the check can run on MIG slices."""
    progress_timeout: Callable[[Config], float] | None = None
    """For a long check: the most seconds between two readings."""
    prepare: Callable[[Task], object] | None = None
    """Slow set-up that the worker may do in the background, while earlier checks run."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PairCheck(Check[R]):
    """Runs between two nodes at a time, in rounds. Local rank N of both nodes forms a process group: rail N.

    `judge` gets one end of one rail in one round. A `fail` marks that trial as bad. Further rounds with known good
    nodes then show which node, path or switch is at fault.
    """

    bandwidth: Callable[[Evidence[R]], float | None] | None = None
    """Returns the GB/s that one end measured, to be compared with the other pairs."""

    stage = "fabric"
    runs_on_each_gpu = False
    runs_on_ranks = True
    is_multi_node = True

    @property
    def part_kind(self) -> part_names.Kind:
        return "rail"

    def _default_timeout(self, config: Config) -> float:
        return config.timeouts.check + 3 * config.fabric.timeout_seconds


@dataclass(frozen=True, eq=False, kw_only=True)
class GroupCheck(Check[R]):
    """Runs in one process group, which has the ranks of one node or of all nodes.

    `judge` gets the first rank's readings, and only if all ranks finished with right values.
    """

    is_multi_node: bool = False
    is_complete: Callable[[Sequence[R], int, int], bool] | None = None
    """Whether a rank's readings are complete, given its local rank and the node's number of ranks."""
    gpu_sets: Callable[[int], Sequence[tuple[int, ...]]] | None = None
    """If given, one process with several GPUs takes the group's place. Returns the sets of GPUs to take in turn."""

    stage = "fabric"

    def __post_init__(self) -> None:
        object.__setattr__(self, "runs_on_ranks", not self.gpu_sets)
        object.__setattr__(self, "runs_on_each_gpu", not self.gpu_sets and not self.is_multi_node)

    @property
    def part_kind(self) -> part_names.Kind:
        return "gpu-pair" if self.gpu_sets else "gpu"

    def _default_timeout(self, config: Config) -> float:
        # Each of 16 ranks may add a reading, and a long load spends time between its windows that it does not count.
        return config.timeouts.check + 20 * config.fabric.timeout_seconds + self.load_seconds(config)


@dataclass(frozen=True, eq=False, kw_only=True)
class TrainingCheck(Check[R]):
    """Runs in every rank of the torchrun job. Its timeout ends at the first reading; then `timeouts.step` applies."""

    per: Literal["node", "gpu"] = "gpu"
    clean_up: Callable[[Path], None] | None = None
    """Removes what a killed rank may have left in the attempt's folder."""
    progress: Callable[[Any], str] | None = None
    """For a check with a `duration`: says how far a reading shows it to be, for the job's log."""

    stage = "train"
    runs_on_ranks = True

    @property
    def is_a_load_of_its_own(self) -> bool:
        """Such a check builds its own model, so its timeout applies even if it is not the stage's first."""
        return self.duration is not None

    def deadline(self, config: Config) -> float:
        return super().deadline(config) - self.load_seconds(config)

    @property
    def part_kind(self) -> part_names.Kind:
        return self.per


@dataclass(frozen=True, eq=False, kw_only=True)
class Monitor(Check[R]):
    """Runs in a process of its own, beside the loads of every stage."""

    loads_gpus = False
    runs_on_each_gpu = False
