"""The Python modules that the site's jobs need can be imported."""

import functools
import threading
from collections.abc import Iterator

import msgspec

from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._errors import NotApplicable
from gpu_probe._records import Finding
from gpu_probe._system import imports

_importing = threading.Lock()
_failures = functools.cache(imports.failures)


class Imports(msgspec.Struct, frozen=True):
    tried: tuple[str, ...]
    failed: dict[str, str]


def prepare(task: Task) -> dict[str, str]:
    """torchvision alone takes seconds, for which no GPU should wait."""
    with _importing:
        return _failures(task.config.packages)


def measure(task: Task) -> Iterator[Imports]:
    if not task.config.packages:
        raise NotApplicable("`packages` is empty")
    yield Imports(task.config.packages, prepare(task))


def judge(evidence: Evidence[Imports]) -> Iterator[Finding]:
    found = evidence.readings[0]
    for name, error in found.failed.items():
        yield Finding("error", f"{name} does not import ({error}).", "Install it, or take it out of `packages`.")
    if not found.failed:
        yield Finding("pass", f"Imported {', '.join(found.tried)}.")


CHECK = Check(
    name="packages",
    proves="The Python modules in `packages` can be imported.",
    level="quick",
    scope="node",
    reading=Imports,
    measure=measure,
    judge=judge,
    prepare=prepare,
    loads_gpus=False,
)
