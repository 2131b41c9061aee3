"""Opens the device that a worker or rank was given, and no other."""

from collections.abc import Sequence

import torch

from gpu_probe._checks.workloads import repeatable
from gpu_probe._model.errors import SetupError
from gpu_probe._model.records import Gpu
from gpu_probe.device import get_device_from_env


def open_device(kind: str, gpu: Gpu | None, position: int | None = 0) -> torch.device:
    """`position` is the GPU's place in this process's CUDA_VISIBLE_DEVICES. None takes it from LOCAL_RANK."""
    if kind == "mps" and not torch.backends.mps.is_available():
        raise SetupError("this torch has no mps device", "Use --device cpu.")
    if kind != "cuda":
        return torch.device(kind)
    if torch.version.cuda is None:
        raise SetupError(f"torch {torch.__version__} was built without CUDA", "Install a CUDA build of torch.")
    torch.cuda.init()  # Unlike is_available(), this raises the driver's reason.
    device = get_device_from_env() if position is None else torch.device("cuda", position)
    torch.cuda.set_device(device)
    opened = str(getattr(torch.cuda.get_device_properties(device), "uuid", ""))  # torch has the UUID from version 2.5.
    if gpu and gpu.uuid and not gpu.is_slice and not gpu.uuid.endswith(opened):
        raise SetupError(f"CUDA opened device {opened} in place of {gpu.uuid}", "Check CUDA_VISIBLE_DEVICES.")
    return device


def open_for_checking(kind: str, gpus: Sequence[Gpu]) -> torch.device:
    """Opens a worker's device, and makes torch deterministic."""
    repeatable.make_deterministic()
    return open_device(kind, gpus[0] if gpus else None)


def properties(device: torch.device) -> tuple[int | None, str | None, int]:
    """Returns the SM count, the compute capability, and the MiB that are in use outside torch."""
    if device.type != "cuda":
        return None, None, 0
    properties, (free, total) = torch.cuda.get_device_properties(device), torch.cuda.mem_get_info(device)
    outside = total - free - torch.cuda.memory_reserved(device)
    return properties.multi_processor_count, f"{properties.major}.{properties.minor}", outside >> 20


def memory_mib(device: torch.device) -> tuple[int, int]:
    """Returns the memory that torch has reserved, and all of the GPU's memory."""
    if device.type != "cuda":
        return 0, 0
    return torch.cuda.memory_reserved(device) >> 20, torch.cuda.get_device_properties(device).total_memory >> 20
