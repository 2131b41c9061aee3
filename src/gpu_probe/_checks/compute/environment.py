"""This Python can use the GPU: torch and its libraries are there, have kernels for it, and leak no memory."""

import re
from collections.abc import Iterator

import msgspec

from gpu_probe._model.check import GpuCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.comparisons import SameReadingCount
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task

_OLDEST_CAPABILITY = (6, 0)
_MOST_DRIVER_MIB = 64  # The driver's own bookkeeping moves a little.
_NGC = "nvcr.io/nvidia/pytorch"

_OK = Code("environment.ok", "torch and its libraries can use the GPU, and memory is freed.")
_LIBRARY_MISSING = Code(
    "environment.library-missing",
    "torch cannot use CUDA, NCCL or cuDNN.",
    "Install a CUDA build of torch, take other builds of its libraries off LD_LIBRARY_PATH, or use the image.",
)
_GPU_TOO_OLD = Code("environment.gpu-too-old", "The GPU's compute capability is too low.", "Use a newer GPU.")
_NO_KERNELS = Code(
    "environment.no-kernels",
    "This torch has no kernels for the GPU.",
    "Build the image from a base image that supports the GPU.",
)
_LEAK_NOT_TESTED = Code("environment.leak-not-tested", "There is no record of the test for leaks.", "Run again.")
_MEMORY_LEAK = Code(
    "environment.memory-leak",
    "Memory that was allocated and freed did not all come back.",
    "Check that nothing else has started on the GPU. If not, try another build of torch or driver.",
)


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    versions: dict[str, str | None]
    """Of torch and the libraries that this device needs. None for one that is not available."""
    model: str | None = None
    capability: tuple[int, int] | None = None
    architectures: list[str] = []
    memory_mib: dict[str, float] = {}
    """Total, allocated and cached."""


class Leak(msgspec.Struct, frozen=True):
    torch_mib: float
    driver_mib: float


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """The leak comes apart, so that the rest is on record if the first kernel fails."""

    environment: Environment | None = None
    leak: Leak | None = None


def measure(task: Task) -> Iterator[Part]:
    from gpu_probe._checks.compute.workloads import software
    from gpu_probe._checks.workloads import devices

    versions = software.versions(task.config.device)
    if task.config.rehearsal or not versions["CUDA"]:
        yield Part(Environment(versions=versions))
        return
    device = devices.open_device(task.config.device, task.gpus[0])
    found = Environment(versions=versions, **software.describe(device))
    yield Part(found)
    if _has_kernels(found):
        yield Part(leak=Leak(*software.leaked_mib(device)))


def judge(evidence: Evidence[Part]) -> Iterator[Finding]:
    found = next((part.environment for part in evidence.readings if part.environment), None)
    leak = next((part.leak for part in evidence.readings if part.leak), None)
    if not found:
        return
    if problems := list(_problems(found, leak)):
        yield from problems
        return
    told = ", ".join(name if version == "yes" else f"{name} {version}" for name, version in found.versions.items())
    if found.capability:
        sizes = ", ".join(f"{size:,.0f} {name}" for name, size in found.memory_mib.items())
        told += f"; {found.model}, capability {_dotted(found.capability)}, MiB: {sizes}; no leak"
    yield _OK("pass", f"{told}.")


def _problems(found: Environment, leak: Leak | None) -> Iterator[Finding]:
    missing = [name for name, version in found.versions.items() if not version]
    if missing and (not found.capability or _has_kernels(found)):
        yield _LIBRARY_MISSING("error", f"torch {found.versions['torch']} has no usable {', '.join(missing)}.")
    if not found.capability:
        return
    has = f"The {found.model} has compute capability {_dotted(found.capability)}"
    if found.capability < _OLDEST_CAPABILITY:
        yield _GPU_TOO_OLD("error", f"{has}, and {_dotted(_OLDEST_CAPABILITY)} is the least that works.")
    elif not _has_kernels(found):
        message = f"{has}, but this torch has kernels only for {' '.join(found.architectures)}."
        yield _NO_KERNELS("error", message, f"Build the image with BASE_IMAGE={_image(found.capability)}.")
    elif leak is None:
        yield _LEAK_NOT_TESTED("error")
    elif leak.torch_mib > 0 or leak.driver_mib > _MOST_DRIVER_MIB:
        value, limit, whose = (
            (leak.torch_mib, 0, "torch") if leak.torch_mib > 0 else (leak.driver_mib, _MOST_DRIVER_MIB, "the driver")
        )
        yield _MEMORY_LEAK("error", value=value, unit="MiB", limit=limit, source=f"{whose}'s count before")


def _has_kernels(found: Environment) -> bool:
    """Machine code serves later minor versions too, unless marked "a". PTX does not count: NCCL and cuDNN need more."""
    built = (re.fullmatch(r"sm_(\d+)(\d)([a-z]?)", name) for name in found.architectures)
    major, minor = found.capability or (0, 0)
    return any(
        int(code[1]) == major and (int(code[2]) == minor if code[3] == "a" else int(code[2]) <= minor)
        for code in built
        if code
    )


def _image(capability: tuple[int, int]) -> str:
    if capability < (10, 0):
        return f"{_NGC}:24.07-py3"
    return f"{_NGC}:25.05-py3" if capability in ((10, 0), (12, 0)) else f"{_NGC}:25.12-py3 or later"


def _dotted(capability: tuple[int, int]) -> str:
    return "{}.{}".format(*capability)


CHECK = GpuCheck(
    name="environment",
    proves="torch, CUDA, NCCL and cuDNN are there and have kernels for the GPU, and memory is freed.",
    level="quick",
    reading=Part,
    measure=measure,
    judge=judge,
    rules=[SameReadingCount()],
)
