"""Makes results repeat bit for bit, describes the conditions under which they do, and compares them."""

import hashlib
import os
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from gpu_probe import __version__
from gpu_probe._platform import host, sysfs

_SETTINGS = ("CUBLAS", "CUDNN", "TORCH_CUDNN", "TORCH_BLAS", "TORCH_LINALG", "CUDA_MPS", "MKL_", "ONEDNN_", "DNNL_")
_LIBRARIES = ("libcublas", "libcuda.so")
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def make_deterministic() -> None:
    """Turns on deterministic algorithms, and turns off autotuning and any rounding that the error bounds exclude."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # A rank that no supervisor started lacks this.
    # The public switch also imports torch's compiler, which takes seconds.
    torch._C._set_deterministic_algorithms(True)
    torch._C._set_deterministic_fill_uninitialized_memory(False)
    torch._C._set_mkldnn_enabled(False)  # On some CPUs its int8 sums overflow.
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_fp16_reduced_precision_reduction = False
    torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction = False
    torch.set_float32_matmul_precision("highest")


def conditions(device: torch.device, *more: object) -> str:
    """Returns a hash of everything that a healthy device's results depend on. `more` adds inputs such as the seed."""
    hardware: tuple[object, ...]
    if device.type == "cuda":
        properties = torch.cuda.get_device_properties(device)
        hardware = properties.name, properties.multi_processor_count, torch.version.cuda, torch.backends.cudnn.version()
    else:
        hardware = device.type, sysfs.machine(), torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    settings = sorted(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    everything = hardware, str(torch.__version__), host.loaded_libraries(_LIBRARIES), settings, __version__, more
    return hashlib.sha256(repr(everything).encode()).hexdigest()[:12]


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """Views a tensor as integers, so that NaN equals itself and 0 differs from -0."""
    return tensor.view(_INTEGERS[tensor.element_size()])


def fingerprint(tensors: Iterable[torch.Tensor], earlier: str = "") -> str:
    digest = hashlib.sha256(earlier.encode())
    for tensor in tensors:
        digest.update(bits_of(tensor).cpu().contiguous().numpy().data)
    return digest.hexdigest()[:12]


def checksum(tensor: torch.Tensor) -> int:
    """Returns the sum of the tensor's bit patterns. It runs on the device, so it is cheap enough for every step."""
    return int(bits_of(tensor).sum())


def first_position(marked: NDArray[np.bool_]) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(int(marked.argmax()), marked.shape)))


def contrast(position: Iterable[int], actual: float, expected: float) -> str:
    """Describes a wrong element, with enough digits to show the difference."""
    digits = 9 if f"{actual:.9g}" != f"{expected:.9g}" else 17
    return f"{list(position)} is {actual:.{digits}g}, not {expected:.{digits}g}"
