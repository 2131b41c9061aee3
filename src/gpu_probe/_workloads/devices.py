"""Opens the device that a worker or rank was given, and no other."""

import torch

from gpu_probe._errors import Obstacle
from gpu_probe._records import Gpu


def open_device(kind: str, gpu: Gpu | None, position: int = 0) -> torch.device:
    """`position` is the GPU's place in this process's CUDA_VISIBLE_DEVICES."""
    if kind == "mps" and not torch.backends.mps.is_available():
        raise Obstacle("this torch has no mps device", "Use --device cpu.")
    if kind != "cuda":
        return torch.device(kind)
    if torch.version.cuda is None:
        raise Obstacle(f"torch {torch.__version__} was built without CUDA", "Install a CUDA build of torch.")
    device = torch.device("cuda", position)
    torch.cuda.set_device(device)  # Unlike is_available(), this raises the driver's reason.
    opened = str(getattr(torch.cuda.get_device_properties(device), "uuid", ""))  # torch 2.5 and later
    if gpu and gpu.uuid and not gpu.uuid.endswith(opened):
        raise Obstacle(
            f"CUDA opened device {opened} in place of {gpu.uuid}",
            "MIG slices are not supported. Otherwise, check CUDA_VISIBLE_DEVICES.",
        )
    return device
