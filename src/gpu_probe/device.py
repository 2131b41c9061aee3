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
    """cuda:LOCAL_RANK, which also becomes the current CUDA device; else mps; else cpu.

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
    """`data` with `.to(device, *args, **kwargs)` applied to all in it that has a `to`.

    Lists, tuples, named tuples, mappings and dataclasses are copied, and keep their types. All else is left as it is.
    """

    def move(item: Any) -> Any:
        if isinstance(item, type):
            return item
        # On the type: a mapping that gives its keys as attributes may have a key "to", or raise KeyError.
        if callable(getattr(type(item), "to", None)):
            return item.to(device, *args, **kwargs)
        if isinstance(item, tuple):
            # Past the constructor of a named tuple or other subclass, which may take any arguments.
            try:
                return tuple.__new__(type(item), map(move, item))
            except TypeError:  # A type written in C, such as torch.Size.
                return type(item)([move(part) for part in item])
        if isinstance(item, Mapping) and not isinstance(item, dict) and not dataclasses.is_dataclass(item):
            return _rebuilt(item, {key: move(value) for key, value in item.items()})
        if not isinstance(item, list | dict) and not dataclasses.is_dataclass(item):
            return item.to(device, *args, **kwargs) if callable(getattr(item, "to", None)) else item
        return _refilled(item, move)

    moved: _T = move(data)
    return moved


def _rebuilt(mapping: Mapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A shallow copy of a mapping that wraps a dict would share that dict with the original."""
    if isinstance(mapping, MutableMapping) and hasattr(type(mapping), "__copy__"):
        duplicate = copy.copy(mapping)
        duplicate.update(items)
        return duplicate
    return type(mapping)(items)  # type: ignore[call-arg]


def _refilled(item: Any, move: Any) -> Any:
    """A copy keeps what a constructor would lose: a default factory, or a field that is not an argument."""
    try:
        duplicate = copy.copy(item)
    except (TypeError, KeyError):  # Python 3.10 asks a dict whose keys are attributes for `__getstate__`.
        duplicate = dict.__new__(type(item))
        vars(duplicate).update(vars(item))
    moved: dict[int, Any] = {}

    def once(value: Any) -> Any:
        """Some classes hold each value both as a key and as a field."""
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
    """A GPU's readings at this moment, from NVML or else from nvidia-smi. The keys are listed in the manual.

    `device` is a torch device, "cuda:1", 1, or a UUID. "errors" says why a reading that should be known is not.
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
    """CUDA and NVML number GPUs differently, so a torch that is using CUDA is asked for the UUID."""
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
    """The host's "cpu_percent" since the last call, "ram_percent" and "swap_percent"."""
    return usage.sample_host()
