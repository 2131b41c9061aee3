"""Reads what a node is built of, as an order lists it, and the numbers by which a vendor finds its parts."""

from collections.abc import Sequence

import msgspec
import psutil

from gpu_probe._model.quantities import LinkSetting, Size
from gpu_probe._model.records import Gpu
from gpu_probe._platform import host, nvml, sysfs
from gpu_probe._platform.sysfs import Hca

_PLACEHOLDERS = ("to be filled", "default string", "not specified", "none", "0123456789")


class GpuPlace(msgspec.Struct, frozen=True, omit_defaults=True):
    module: int | None = None
    """The GPU's position on its board, as printed there. It differs from the index."""
    slot: str | None = None
    part_number: str | None = None


class Hardware(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A value that could not be read is None."""

    gpu_memory_mib: tuple[Size | None, ...] = ()
    pcie_generations: tuple[LinkSetting | None, ...] = ()
    """For each GPU, the highest generation that both it and its slot support."""
    cpu_model: str | None = None
    cpu_cores: Size | None = None
    ram_bytes: Size | None = None
    hcas: tuple[Hca, ...] = ()
    chassis_serial: str | None = None
    gpu_places: dict[str, GpuPlace] = {}
    """The key is the GPU's UUID."""


def read(gpus: Sequence[Gpu], devices: Sequence[nvml.Device]) -> Hardware:
    memories = (device.get("MemoryInfo", nvml.constant("nvmlMemory_v2")) for device in devices)
    slots = _slots() if gpus else {}
    return Hardware(
        gpu_memory_mib=tuple((memory.total >> 20 or None) if memory else None for memory in memories),
        pcie_generations=tuple(device.get("MaxPcieLinkGeneration") or None for device in devices),
        cpu_model=sysfs.cpu_model(),
        cpu_cores=psutil.cpu_count(logical=False),
        ram_bytes=psutil.virtual_memory().total,
        hcas=sysfs.hcas(),
        chassis_serial=_chassis_serial(),
        gpu_places={
            gpu.uuid or "": GpuPlace(
                device.get("ModuleId"),
                slots.get((gpu.pci_address or "").partition(".")[0]),
                device.get("BoardPartNumber") or None,
            )
            for gpu, device in zip(gpus, devices, strict=True)
        },
    )


def _chassis_serial() -> str | None:
    """Only root can read these, unless the site has changed the files' mode."""
    serials = (sysfs.read(host.system_path(f"sys/class/dmi/id/{part}_serial")) for part in ("product", "chassis"))
    return next((serial for serial in serials if serial and not serial.lower().startswith(_PLACEHOLDERS)), None)


def _slots() -> dict[str | None, str]:
    """Returns the firmware's name for each PCI slot, by the address of its device without the function."""
    folder = host.system_path("sys/bus/pci/slots")
    return {sysfs.read(folder / name / "address"): name for name in sysfs.names_in(folder)}
