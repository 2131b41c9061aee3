"""Reports the libraries that torch is built with, and what torch sees of a GPU."""

from typing import Any

import torch
import torch.distributed as dist

_MIB = 2**20
_BLOCKS_MIB = (1, 7, 64, 256)
_ROUNDS = 4


def versions(kind: str) -> dict[str, str | None]:
    distributed = dist.is_available()
    common = {"torch": str(torch.__version__), "torch.distributed": "yes" if distributed else None}
    if kind != "cuda":
        return {**common, "gloo": "yes" if distributed and dist.is_gloo_available() else None}
    nccl = torch.cuda.nccl.version() if distributed and dist.is_nccl_available() else None
    try:
        cudnn = torch.backends.cudnn.version() if torch.backends.cudnn.is_available() else None
    except RuntimeError:  # This cuDNN is not the one that torch was built with, or no longer supports this GPU.
        cudnn = None
    return {
        **common,
        "CUDA": torch.version.cuda,
        "NCCL": ".".join(map(str, nccl)) if nccl else None,
        "cuDNN": _cudnn_version(cudnn) if cudnn else None,
    }


def _cudnn_version(number: int) -> str:
    """Formats cuDNN's version number: 8902 is 8.9.2, and 91900 is 9.19.0."""
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def describe(device: torch.device) -> dict[str, Any]:
    properties = torch.cuda.get_device_properties(device)
    sizes = {
        "total": properties.total_memory,
        "allocated": torch.cuda.memory_allocated(device),
        "cached": torch.cuda.memory_reserved(device),
    }
    return {
        "model": properties.name,
        "capability": (properties.major, properties.minor),
        "architectures": torch.cuda.get_arch_list(),
        "memory_mib": {name: size / _MIB for name, size in sizes.items()},
    }


def leaked_mib(device: torch.device) -> tuple[float, float]:
    """Returns the memory leaked over several rounds, as torch and the driver count it. Round 1 only loads kernels."""

    def one_round() -> tuple[int, int]:
        for mib in _BLOCKS_MIB:
            torch.ones(mib * _MIB, dtype=torch.uint8, device=device)
        torch.cuda.synchronize(device)
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)[0]

    (held_before, free_before), *_, (held_after, free_after) = (one_round() for _ in range(1 + _ROUNDS))
    return (held_after - held_before) / _MIB, (free_before - free_after) / _MIB
