"""Checks that torch and its libraries are installed, have kernels for the GPU, and leak no memory."""

import re
from collections.abc import Iterator

import msgspec

from gpu_probe._model.check import GpuCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.comparisons import SameReadingCount
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task

_OLDEST_CAPABILITY = (6, 0)
_MAX_DRIVER_MIB = 64  # The driver's own memory use varies a little.
_NGC = "nvcr.io/nvidia/pytorch"

_OK = Code("environment.ok", "torch and its libraries can use the GPU, and memory is freed.")
_LIBRARY_MISSING = Code(
    "environment.library-missing",
    "torch cannot use CUDA, NCCL or cuDNN.",
    "Install a CUDA build of torch, remove other builds of its libraries from LD_LIBRARY_PATH, or use the image.",
)
_GPU_TOO_OLD = Code("environment.gpu-too-old", "The GPU's compute capability is too low.", "Use a newer GPU.")
_NO_KERNELS = Code(
    "environment.no-kernels",
    "This torch has no kernels for the GPU.",
    "Build the image from a base image that supports the GPU.",
)
_LEAK_NOT_TESTED = Code("environment.leak-not-tested", "The memory leak test has no recorded result.", "Run again.")
_MEMORY_LEAK = Code(
    "environment.memory-leak",
    "Some GPU memory was still in use after it was freed.",
    "Check that nothing else has started on the GPU. If not, try another build of torch or driver.",
)


class Environment(msgspec.Struct, frozen=True, kw_only=True):
    versions: dict[str, str | None]
    """The versions of torch and of the libraries that this device needs. None marks one that is not available."""
    model: str | None = None
    capability: tuple[int, int] | None = None
    architectures: list[str] = []
    memory_mib: dict[str, float] = {}
    """The total, allocated and cached memory."""


class Leak(msgspec.Struct, frozen=True):
    torch_mib: float
    driver_mib: float


class Part(msgspec.Struct, frozen=True, omit_defaults=True):
    """One reading. The leak test has its own, so that the environment is stored even if the first kernel fails."""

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
    environment = Environment(versions=versions, **software.describe(device))
    yield Part(environment)
    if _has_kernels(environment):
        yield Part(leak=Leak(*software.leaked_mib(device)))


def judge(evidence: Evidence[Part]) -> Iterator[Finding]:
    environment = next((part.environment for part in evidence.readings if part.environment), None)
    leak = next((part.leak for part in evidence.readings if part.leak), None)
    if not environment:
        return
    if problems := list(_problems(environment, leak)):
        yield from problems
        return
    summary = ", ".join(
        name if version == "yes" else f"{name} {version}" for name, version in environment.versions.items()
    )
    if environment.capability:
        sizes = ", ".join(f"{size:,.0f} {name}" for name, size in environment.memory_mib.items())
        summary += f"; {environment.model}, capability {_dotted(environment.capability)}, MiB: {sizes}; no leak"
    yield _OK("pass", f"{summary}.")


def _problems(environment: Environment, leak: Leak | None) -> Iterator[Finding]:
    missing = [name for name, version in environment.versions.items() if not version]
    if missing and (not environment.capability or _has_kernels(environment)):
        yield _LIBRARY_MISSING("error", f"torch {environment.versions['torch']} has no usable {', '.join(missing)}.")
    if not environment.capability:
        return
    capability_text = f"The {environment.model} has compute capability {_dotted(environment.capability)}"
    if environment.capability < _OLDEST_CAPABILITY:
        yield _GPU_TOO_OLD("error", f"{capability_text}, and the minimum is {_dotted(_OLDEST_CAPABILITY)}.")
    elif not _has_kernels(environment):
        message = f"{capability_text}, but this torch has kernels only for {' '.join(environment.architectures)}."
        yield _NO_KERNELS("error", message, f"Build the image with BASE_IMAGE={_image(environment.capability)}.")
    elif leak is None:
        yield _LEAK_NOT_TESTED("error")
    elif leak.torch_mib > 0 or leak.driver_mib > _MAX_DRIVER_MIB:
        value, limit, counter = (
            (leak.torch_mib, 0, "torch") if leak.torch_mib > 0 else (leak.driver_mib, _MAX_DRIVER_MIB, "the driver")
        )
        yield _MEMORY_LEAK("error", value=value, unit="MiB", limit=limit, source=f"{counter}'s count before")


def _has_kernels(environment: Environment) -> bool:
    """Returns whether torch has machine code for the GPU. PTX does not count, because NCCL and cuDNN need more.

    Machine code also runs on later minor versions, unless its name ends in "a".
    """
    built = (re.fullmatch(r"sm_(\d+)(\d)([a-z]?)", name) for name in environment.architectures)
    major, minor = environment.capability or (0, 0)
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
    proves="torch, CUDA, NCCL and cuDNN are installed and have kernels for the GPU, and memory is freed.",
    level="quick",
    reading=Part,
    measure=measure,
    judge=judge,
    rules=[SameReadingCount()],
)
