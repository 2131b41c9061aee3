"""The GPUs that a stage found on its node. Every stage starts by storing this."""

import msgspec
from msgspec.structs import replace

from gpu_probe._model.config import Config
from gpu_probe._model.gpu_state import Card
from gpu_probe._model.records import Gpu


class BusGpu(msgspec.Struct, frozen=True):
    address: str
    responds: bool


class SilentGpu(msgspec.Struct, frozen=True):
    gpu: Gpu
    error: str
    lost: bool
    """The driver says that it fell off the bus or needs a reset. Other errors can be a container's."""


class BusyGpu(msgspec.Struct, frozen=True):
    gpu: Gpu
    pids: tuple[int, ...]
    """A container may not be shown them."""
    used_mib: int | None


class GpuInventory(msgspec.Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    """Those that answer and that this process may use, in CUDA_VISIBLE_DEVICES' order. Under MIG, the slices."""
    silent: tuple[SilentGpu, ...] = ()
    total: int | None = None
    selection: str | None = None
    """CUDA_VISIBLE_DEVICES."""
    unmatched: tuple[str, ...] = ()
    driver: str | None = None
    error: str | None = None
    """Why NVML could not be asked at all."""
    mig_cards: tuple[Gpu, ...] = ()
    busy: tuple[BusyGpu, ...] = ()
    bus: tuple[BusGpu, ...] = ()
    """Empty where sysfs does not show the real bus."""
    unseen: tuple[BusGpu, ...] = ()
    """On the bus, but not shown by NVML."""
    confined: bool = False
    """Slurm, a container or CUDA_VISIBLE_DEVICES may have left some of the node's GPUs to others."""

    @property
    def cards(self) -> tuple[Gpu, ...]:
        """The whole GPUs behind `gpus`."""
        return (*(gpu for gpu in self.gpus if not gpu.is_slice), *self.mig_cards)


class Inventory(msgspec.Struct, frozen=True):
    gpu_inventory: GpuInventory = msgspec.field(name="survey")
    granted: int | None = None
    machine: str = ""
    cards: dict[str, Card] = {}
    """By UUID. For the speeds of other programs, whose long deadlines must not be spent on NVML."""
    nvlink_domain: str | None = None

    def as_configured(self, config: Config) -> GpuInventory:
        """A site that expects fewer GPUs than the bus has is hiding the others on purpose."""
        hidden = self.gpu_inventory.unseen and (config.gpus_per_node or len(self.gpu_inventory.bus)) < len(
            self.gpu_inventory.bus
        )
        return replace(self.gpu_inventory, confined=True) if hidden else self.gpu_inventory

    def free_gpus(self, config: Config) -> tuple[Gpu, ...]:
        """Those that may be loaded."""
        taken = set() if config.share_gpus else {busy.gpu for busy in self.gpu_inventory.busy}
        return tuple(gpu for gpu in self.gpu_inventory.gpus if gpu not in taken)
