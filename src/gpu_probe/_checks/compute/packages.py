"""Checks that the Python modules that the site's jobs need can be imported."""

import functools
import threading
from collections.abc import Iterator

import msgspec

from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.errors import NotApplicable
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import imports

_importing = threading.Lock()
_failures = functools.cache(imports.failures)

_IMPORT_FAILED = Code(
    "packages.import-failed", "A required Python module does not import.", "Install it, or remove it from `packages`."
)
_OK = Code("packages.ok", "Every required Python module imports.")


class Imports(msgspec.Struct, frozen=True):
    tried: tuple[str, ...]
    failed: dict[str, str]


def prepare(task: Task) -> dict[str, str]:
    """Tries the imports in advance. torchvision alone takes seconds, and no GPU should wait for that."""
    with _importing:
        return _failures(task.config.packages)


def measure(task: Task) -> Iterator[Imports]:
    if not task.config.packages:
        raise NotApplicable("`packages` is empty")
    yield Imports(task.config.packages, prepare(task))


def judge(evidence: Evidence[Imports]) -> Iterator[Finding]:
    reading = evidence.readings[0]
    if failures := [f"{name} does not import ({error})." for name, error in reading.failed.items()]:
        yield _IMPORT_FAILED("error", " ".join(failures))
    else:
        yield _OK("pass", f"Imported {', '.join(reading.tried)}.")


CHECK = NodeCheck(
    name="packages",
    proves="The Python modules in `packages` can be imported.",
    level="quick",
    reading=Imports,
    measure=measure,
    judge=judge,
    prepare=prepare,
)
