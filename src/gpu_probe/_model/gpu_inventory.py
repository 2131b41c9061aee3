"""The GPUs that a stage found on its node. Every stage starts by storing this."""

from collections.abc import Sequence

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
    """Whether the driver reports that the GPU fell off the bus or needs a reset. A container can cause other errors."""


class BusyGpu(msgspec.Struct, frozen=True):
    gpu: Gpu
    pids: tuple[int, ...]
    """The processes that use the GPU. Inside a container they may be hidden."""
    used_mib: int | None


class GpuInventory(msgspec.Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    """The GPUs that respond and that this process may use, in CUDA_VISIBLE_DEVICES order. Under MIG, the slices."""
    silent: tuple[SilentGpu, ...] = ()
    total: int | None = None
    selection: str | None = None
    """The value of CUDA_VISIBLE_DEVICES."""
    unmatched: tuple[str, ...] = ()
    driver: str | None = None
    error: str | None = None
    """Why NVML could not be queried at all."""
    mig_cards: tuple[Gpu, ...] = ()
    busy: tuple[BusyGpu, ...] = ()
    bus: tuple[BusGpu, ...] = ()
    """The GPUs on the PCI bus. It is empty if sysfs does not show the real bus."""
    unseen: tuple[BusGpu, ...] = ()
    """The GPUs that are on the PCI bus, but that NVML does not list."""
    confined: bool = False
    """Whether Slurm, a container or CUDA_VISIBLE_DEVICES may be hiding some of the node's GPUs."""

    @property
    def cards(self) -> tuple[Gpu, ...]:
        """The physical GPUs: those in `gpus`, and those that its MIG slices belong to."""
        return (*(gpu for gpu in self.gpus if not gpu.is_slice), *self.mig_cards)

    def positions(self, gpus: Sequence[Gpu]) -> tuple[int | None, ...]:
        """Returns where each GPU is among all GPUs on the PCI bus. A cgroup renumbers the index, but not this."""
        addresses = {device.address: position for position, device in enumerate(self.bus)}
        return tuple(addresses.get(gpu.pci_address or "", gpu.index) for gpu in gpus)


class Inventory(msgspec.Struct, frozen=True):
    gpu_inventory: GpuInventory = msgspec.field(name="survey")
    granted: int | None = None
    machine: str = ""
    cards: dict[str, Card] = {}
    """Each GPU's properties by UUID, so that external tools need not spend their long timeouts on NVML calls."""
    nvlink_domain: str | None = None

    def as_configured(self, config: Config) -> GpuInventory:
        """Returns the inventory, as `confined` if the site expects fewer GPUs than the bus has and so hides some."""
        hidden = self.gpu_inventory.unseen and (config.gpus_per_node or len(self.gpu_inventory.bus)) < len(
            self.gpu_inventory.bus
        )
        return replace(self.gpu_inventory, confined=True) if hidden else self.gpu_inventory

    def free_gpus(self, config: Config) -> tuple[Gpu, ...]:
        """Returns the GPUs that a check may load."""
        taken = set() if config.share_gpus else {busy.gpu for busy in self.gpu_inventory.busy}
        return tuple(gpu for gpu in self.gpu_inventory.gpus if gpu not in taken)
