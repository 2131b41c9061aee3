"""What a check's `measure` and `judge` functions are given."""

from collections.abc import Mapping, Sequence
from typing import Generic, TypeVar

import msgspec

from gpu_probe._model.config import Config
from gpu_probe._model.errors import NotApplicable
from gpu_probe._model.gpu_inventory import GpuInventory
from gpu_probe._model.gpu_state import Card
from gpu_probe._model.records import Gpu
from gpu_probe._model.traffic import RankInfo

R = TypeVar("R", covariant=True)
S = TypeVar("S")

OTHER_PROCESS = "a neighbour: another process was using the GPU"
CPUS_PER_GPU = 2


class Task(msgspec.Struct, frozen=True, kw_only=True):
    """All that `measure` is told."""

    check: str
    config: Config
    """With no limits in it."""
    gpus: tuple[Gpu, ...] = ()
    """The worker's own GPU, or all of the node's. A check that loads none gets busy ones too, and no MIG slices."""
    local_rank: int | None = None
    log: str = ""
    """A file in the run folder for raw output."""
    folder: str = ""
    """The attempt's own, in the run folder."""
    phase_file: str = ""
    """For a watcher: a file that names the load under way, and is removed when the last has ended."""
    again: bool = False
    """The check has run, and only its speeds are to be measured once more."""
    rank_info: RankInfo | None = None
    """For a rank of the fabric stage."""
    among: tuple[int, ...] = ()
    """For a check between a node's GPUs: the slots of those to take."""

    def settings(self, layout: type[S]) -> S:
        """Returns the check's own `[checks.NAME]` section."""
        return self.config.settings_of(self.check, layout)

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
    gpu_inventory: GpuInventory | None = None
    """The inventory's. None in a rehearsal, and for saved output."""
    loading: bool = False
    """Whether the stage has a check that loads the GPUs."""
    gpu: Gpu | None = None
    """The worker's or rank's own."""
    cards: Mapping[str, Card] = {}
    """By UUID."""
    local_size: int = 0
    """The node's workers or ranks."""
    loaded_seconds: float = 0
    """How long the stage's loads took on the node."""

    check: str = ""

    def settings(self, layout: type[S]) -> S:
        """Returns the check's own `[checks.NAME]` section."""
        return self.config.settings_of(self.check, layout)

    @property
    def starved(self) -> bool:
        """With too few CPUs to feed the GPUs, a low speed says nothing about them."""
        return self.cpus is not None and self.cpus < CPUS_PER_GPU * len(self.gpus)

    def was_busy(self, *gpus: Gpu | None) -> bool:
        return bool(
            self.gpu_inventory and self.gpu_inventory.busy and any(busy.gpu in gpus for busy in self.gpu_inventory.busy)
        )

    def tool_confounder(self, *gpus: Gpu) -> str:
        """Why a low speed of another program would say nothing about these GPUs. Empty if it would."""
        return OTHER_PROCESS if self.was_busy(*gpus) else "too few CPUs to feed the GPUs" if self.starved else ""
