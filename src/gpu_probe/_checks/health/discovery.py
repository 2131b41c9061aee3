"""Finds which GPUs are on the bus, which answer NVML, which this process may use, and who else is using them."""

import os
from typing import Any

from msgspec.structs import replace

from gpu_probe._model.gpu_inventory import BusyGpu, GpuInventory, SilentGpu
from gpu_probe._model.gpu_state import pci_address
from gpu_probe._model.records import Gpu
from gpu_probe._platform import gpu_readings, nvml, sysfs
from gpu_probe._slurm import slurm_env

_MAX_IDLE_MIB = 256  # Any CUDA context takes more than this.


def gpu_inventory() -> GpuInventory:
    selection, bus = os.environ.get("CUDA_VISIBLE_DEVICES"), sysfs.gpus_on_bus()
    try:
        nvml.start()
        total, driver = nvml.call("DeviceGetCount"), nvml.call("SystemGetDriverVersion")
    except nvml.NvmlError as error:
        confined = _is_confined(len(bus))
        return GpuInventory(selection=selection, error=str(error), bus=bus, unseen=bus, confined=confined)
    # NVML numbers GPUs in bus order, which gives the address of a GPU that can no longer report its own.
    addresses: list[str | None] = [gpu.address for gpu in bus] if len(bus) == total else [None] * total
    answers = [answer for index in range(total) if (answer := _identify(index, addresses[index]))]
    shown = {_gpu(answer).pci_address for answer in answers} - {None}
    if not shown <= {gpu.address for gpu in bus}:
        bus = ()

    slices = {answer: parts for answer in answers if isinstance(answer, Gpu) and (parts := _slices(answer)) is not None}
    everything = [device for answer in answers for device in _devices(answer, slices)]
    chosen, unmatched = (everything, []) if selection is None else _select(answers, slices, selection)
    gpus = [answer for answer in chosen if isinstance(answer, Gpu)]
    usable = tuple(gpu for gpu in gpus if gpu not in slices)
    return GpuInventory(
        gpus=usable,
        silent=tuple(answer for answer in chosen if isinstance(answer, SilentGpu)),
        total=total,
        selection=selection,
        unmatched=tuple(unmatched),
        driver=driver,
        mig_cards=tuple(card for card in slices if any(gpu.index == card.index for gpu in gpus)),
        busy=busy_gpus(usable),
        bus=bus,
        unseen=tuple(gpu for gpu in bus if gpu.address not in shown),
        confined=len(chosen) < len(everything)
        or len(answers) < total
        or (len(bus) != total and _is_confined(max(len(bus), total))),
    )


def busy_gpus(gpus: tuple[Gpu, ...]) -> tuple[BusyGpu, ...]:
    """Returns the GPUs that others use. Ignores display servers, and utilisation, which lingers after work ends."""
    busy = []
    for gpu in gpus:
        device = nvml.Device.of(gpu)
        computing = device.first_known("ComputeRunningProcesses", "ComputeRunningProcesses_v2")
        pids = tuple(process.pid for process in computing or ())
        used, _ = gpu_readings.memory_mib(device)
        displays = device.get("GraphicsRunningProcesses") or ()
        # On Grace the kernel keeps its page cache in the GPU's memory.
        unexplained = (used or 0) > _MAX_IDLE_MIB and not displays and not gpu_readings.has_c2c(device)
        if pids or unexplained:
            busy.append(BusyGpu(gpu, pids, used))
    return tuple(busy)


def _is_confined(on_node: int) -> bool:
    """Returns whether GPUs may be hidden from NVML. Only CUDA_VISIBLE_DEVICES reveals a scheduler other than Slurm."""
    granted = slurm_env.granted_gpus()
    if granted is not None:
        return granted != on_node
    in_a_job = slurm_env.job_id() or "CUDA_VISIBLE_DEVICES" in os.environ
    return bool(in_a_job) or os.environ.get("NVIDIA_VISIBLE_DEVICES", "all") != "all"


def _identify(index: int, address: str | None) -> Gpu | SilentGpu | None:
    """Identifies the GPU at an NVML index. Returns None if access to it is denied, as for another job's GPU."""
    uuid = None

    def ask(name: str, argument: object) -> Any:
        return nvml.call(name, argument, gpu=Gpu(index, uuid, address))

    try:
        handle = ask("DeviceGetHandleByIndex", index)
        uuid = ask("DeviceGetUUID", handle)
        try:
            address = pci_address(nvml.text(ask("DeviceGetPciInfo", handle).busId))
        except nvml.NvmlError as error:
            if error.code not in nvml.UNAVAILABLE:
                raise
        return Gpu(index, uuid, address, ask("DeviceGetName", handle))
    except nvml.NvmlError as error:
        if error.code == nvml.NO_PERMISSION and not uuid:
            return None
        return SilentGpu(Gpu(index, uuid, address), str(error), error.lost)


def _slices(card: Gpu) -> list[Gpu] | None:
    """Returns the GPU's MIG slices, or None if MIG is off."""
    device = nvml.Device.of(card)
    if not (device.get("MigMode") or [0])[0]:
        return None
    positions = range(device.get("MaxMigDeviceCount") or 0)
    handles = (device.get("MigDeviceHandleByIndex", position, absent=[nvml.NOT_FOUND]) for position in positions)
    devices = (nvml.Device(handle, card) for handle in handles)
    parts = [replace(card, uuid=part.get("UUID"), name=part.get("Name")) for part in devices]
    return [gpu for gpu in parts if gpu.is_slice]


def _devices(answer: Gpu | SilentGpu, slices: dict[Gpu, list[Gpu]]) -> list[Gpu | SilentGpu]:
    return [*slices[answer]] if isinstance(answer, Gpu) and slices.get(answer) else [answer]


def _select(
    answers: list[Gpu | SilentGpu], slices: dict[Gpu, list[Gpu]], selection: str
) -> tuple[list[Gpu | SilentGpu], list[str]]:
    """Applies CUDA_VISIBLE_DEVICES, which NVML ignores. Its indices are read in PCI order, as Slurm means them."""
    candidates = [*answers, *(part for parts in slices.values() for part in parts)]
    chosen: list[Gpu | SilentGpu] = []
    unmatched = []
    for entry in filter(None, (entry.strip() for entry in selection.split(","))):
        matches = [answer for index, answer in enumerate(answers) if entry == str(index)]
        if entry.startswith(("GPU-", "MIG-")):
            matches = [answer for answer in candidates if (_gpu(answer).uuid or "").startswith(entry)]
        if len(matches) == 1:
            chosen += _devices(matches[0], slices)
        else:
            unmatched.append(entry)
    return list(dict.fromkeys(chosen)), unmatched


def _gpu(answer: Gpu | SilentGpu) -> Gpu:
    return answer if isinstance(answer, Gpu) else answer.gpu
