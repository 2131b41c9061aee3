"""Small helpers for training code: pick the device, move data to it, and read how busy the machine is.

    device = get_device_from_env()
    batch = copy_data_to_device(batch, device, non_blocking=True)
    print(get_gpu_stats(device), get_cpu_stats())

An unknown reading is None, never 0. Only the first two functions need torch.
"""

import copy
import dataclasses
import os
import sys
from collections.abc import Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from gpu_probe._model.gpu_state import Sample
from gpu_probe._platform import usage

if TYPE_CHECKING:
    import torch

__all__ = ["copy_data_to_device", "get_cpu_stats", "get_device_from_env", "get_gpu_stats"]

_T = TypeVar("_T")


def get_device_from_env() -> "torch.device":
    """Returns cuda:LOCAL_RANK and makes it the current CUDA device. Without CUDA, returns mps or else cpu.

    Raises RuntimeError if LOCAL_RANK is not the number of a visible GPU.
    """
    import torch

    if not torch.cuda.is_available():
        return torch.device("mps" if torch.backends.mps.is_available() else "cpu")
    rank, gpus = os.environ.get("LOCAL_RANK", "").strip() or "0", torch.cuda.device_count()
    if not rank.isdecimal():
        raise RuntimeError(f"LOCAL_RANK is {rank!r}, which is not a GPU's number")
    if int(rank) >= gpus:
        raise RuntimeError(
            f"LOCAL_RANK is {rank}, but this process sees {gpus} GPU{'s' * (gpus != 1)}: "
            "start fewer ranks on the node, or check CUDA_VISIBLE_DEVICES"
        )
    device = torch.device("cuda", int(rank))
    torch.cuda.set_device(device)
    return device


def copy_data_to_device(data: _T, device: "torch.device | str | int", *args: Any, **kwargs: Any) -> _T:
    """Returns `data` with `.to(device, *args, **kwargs)` applied to everything in it that has a `to` method.

    Lists, tuples, named tuples, mappings and dataclasses are copied, and keep their types. Other objects are unchanged.
    """

    def move(item: Any) -> Any:
        if isinstance(item, type):
            return item
        # Ask the type: a mapping that exposes its keys as attributes may have a key "to", or raise KeyError.
        if callable(getattr(type(item), "to", None)):
            return item.to(device, *args, **kwargs)
        if isinstance(item, tuple):
            # This bypasses the constructor of a named tuple or other subclass, which may take any arguments.
            try:
                return tuple.__new__(type(item), map(move, item))
            except TypeError:  # The type is written in C, as torch.Size is.
                return type(item)([move(part) for part in item])
        if isinstance(item, Mapping) and not isinstance(item, dict) and not dataclasses.is_dataclass(item):
            return _rebuilt(item, {key: move(value) for key, value in item.items()})
        if not isinstance(item, list | dict) and not dataclasses.is_dataclass(item):
            return item.to(device, *args, **kwargs) if callable(getattr(item, "to", None)) else item
        return _refilled(item, move)

    moved: _T = move(data)
    return moved


def _rebuilt(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """Returns a new mapping with `items`. A shallow copy of a dict wrapper would share its dict with the original."""
    if isinstance(mapping, MutableMapping) and hasattr(type(mapping), "__copy__"):
        duplicate = copy.copy(mapping)
        duplicate.update(items)
        return duplicate
    return type(mapping)(items)  # type: ignore[call-arg]


def _refilled(item: Any, move: Any) -> Any:
    """Returns a copy with moved contents. A constructor would lose a default factory, or a non-init field."""
    try:
        duplicate = copy.copy(item)
    except (TypeError, KeyError):  # Python 3.10 asks a dict whose keys are attributes for `__getstate__`.
        duplicate = dict.__new__(type(item))
        vars(duplicate).update(vars(item))
    moved: dict[int, Any] = {}

    def once(value: Any) -> Any:
        """Moves each value only once, since some classes hold it both under a key and in a field."""
        if id(value) not in moved:
            moved[id(value)] = move(value)
        return moved[id(value)]

    if isinstance(item, list):
        duplicate[:] = map(move, item)
    elif isinstance(item, dict):
        for key, value in item.items():
            duplicate[key] = once(value)
    for field in dataclasses.fields(item) if dataclasses.is_dataclass(item) else ():
        if hasattr(item, field.name):
            object.__setattr__(duplicate, field.name, once(getattr(item, field.name)))
    return duplicate


def get_gpu_stats(device: "torch.device | str | int") -> dict[str, Any]:
    """Returns a GPU's current readings, from NVML or else from nvidia-smi. The keys are listed in the manual.

    `device` is a torch device, "cuda:1", 1, or a UUID. "errors" gives the reason for each failed reading.
    """
    kind, _, number = ("cuda", "", str(device)) if isinstance(device, int) else str(device).partition(":")
    if kind.startswith(("GPU-", "MIG-")):
        sample = usage.sample_gpu(kind)
    elif kind == "cuda" and (number.isdecimal() or not number):
        sample = usage.sample_gpu(_identify(int(number) if number else None))
    elif kind == "cuda" or not kind.isalpha():
        raise ValueError(f"{device!r} is not a device")
    else:
        sample = Sample(errors={"device": f"{device} is not an NVIDIA GPU"})
    return msgspec.structs.asdict(sample)


def _identify(position: int | None) -> str:
    """Returns the GPU's UUID or index for NVML. CUDA numbers GPUs differently, so an active torch is asked first."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    if cuda and cuda.is_initialized():
        position = cuda.current_device() if position is None else position
        if position < cuda.device_count() and (uuid := getattr(cuda.get_device_properties(position), "uuid", None)):
            return f"GPU-{uuid}"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return str(position or 0)
    return dict(enumerate(visible.split(","))).get(position or 0, "").strip()


def get_cpu_stats() -> dict[str, float | None]:
    """Returns the host's "cpu_percent" since the last call, its "ram_percent" and its "swap_percent"."""
    return usage.sample_host()
