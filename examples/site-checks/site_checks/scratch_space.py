"""Checks that the node's scratch file system has enough free space for a job."""

import shutil
from collections.abc import Iterator
from dataclasses import dataclass

from gpu_probe.api import Code, Evidence, Finding, NodeCheck, SetupError, Task

OK = Code("scratch-space.ok", "The scratch file system has enough free space.")
LOW = Code("scratch-space.low", "The scratch file system is nearly full.", "Delete what earlier jobs have left.")


@dataclass(frozen=True)
class Settings:
    path: str = "/tmp"
    min_free_gib: float = 1


@dataclass(frozen=True)
class Space:
    path: str
    free_gib: float


def measure(task: Task) -> Iterator[Space]:
    path = task.settings(Settings).path
    try:
        yield Space(path, round(shutil.disk_usage(path).free / 2**30, 1))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}", "Mount the scratch file system.") from error


def judge(evidence: Evidence[Space]) -> Iterator[Finding]:
    limit = evidence.settings(Settings).min_free_gib
    for space in evidence.readings:
        message = f"{space.path} has {space.free_gib:.1f} GiB free."
        if space.free_gib >= limit:
            yield OK("pass", message)
        else:
            yield LOW("fail", message, value=space.free_gib, unit="GiB", limit=limit, source="min_free_gib")


CHECK = NodeCheck(
    name="scratch-space",
    proves="The scratch file system has enough free space for a job.",
    level="passive",
    reading=Space,
    settings=Settings,
    measure=measure,
    judge=judge,
)
