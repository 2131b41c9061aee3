"""What the host gives this process: cores, memory, /dev/shm, locked memory and room for results."""

import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from gpu_probe import _limits
from gpu_probe._checks.spec import CPUS_PER_GPU, Check, Evidence, Task
from gpu_probe._checks.state import against
from gpu_probe._records import Finding
from gpu_probe._system import host, sysfs

_GIB = 2**30
_RAM_GIB_PER_GPU = 2
_LEAST_GIB = 1


class Resources(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes are in bytes."""

    gpus: int
    rdma: bool
    ram: int
    ram_available: int
    ram_allowed: int | None = None
    swap: int
    swap_used: int
    shm_free: int | None
    memlock: int | None
    """None for no limit."""
    results_free: int | None


def measure(task: Task) -> Iterator[Resources]:
    ram, swap, memlock = psutil.virtual_memory(), psutil.swap_memory(), resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    yield Resources(
        gpus=len(task.gpus),
        rdma=any(port.active for port in sysfs.ports()),
        ram=ram.total,
        ram_available=ram.available,
        ram_allowed=host.memory_limit(),
        swap=swap.total,
        swap_used=swap.used,
        shm_free=_free(Path("/dev/shm")),
        memlock=None if memlock == resource.RLIM_INFINITY else memlock,
        results_free=_free(Path(task.log).parent),
    )


def _free(folder: Path) -> int | None:
    """A file system that does not count its blocks says that it has none."""
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return usage.free if usage.total else None


def judge(evidence: Evidence[Resources]) -> Iterator[Finding]:
    have = evidence.readings[0]
    if problems := list(_shortages(have, evidence)):
        yield from problems
    else:
        sizes = {"RAM free": _usable_ram(have), "/dev/shm": have.shm_free, "for results": have.results_free}
        told = ", ".join(f"{size / _GIB:,.3g} GiB {what}" for what, size in sizes.items() if size is not None)
        yield Finding("pass", f"{evidence.cpus:g} CPUs, {told}." if evidence.cpus else f"{told}.")
    if unknown := [
        name for name, size in (("/dev/shm", have.shm_free), ("results", have.results_free)) if size is None
    ]:
        yield Finding("skip", f"The free space for {' and '.join(unknown)} is unknown.")


def _usable_ram(have: Resources) -> int:
    return min(have.ram_available, have.ram_allowed or have.ram_available)


def _shortages(have: Resources, evidence: Evidence[Resources]) -> Iterator[Finding]:
    """Warnings all: these are settings and other people's work, not broken parts."""

    def under(size: int | None, gib: float, message: str, action: str) -> Iterator[Finding]:
        if size is not None and size < gib * _GIB:
            yield against(Finding("warn", message, action), round(size / _GIB, 3), "GiB", gib, _limits.OURS)

    # A passive run can be given a single core and little memory on purpose.
    if evidence.loading and evidence.cpus and evidence.starved:
        finding = Finding("warn", "There are too few CPUs to feed the GPUs.", "Ask for more: --cpus-per-gpu=4.")
        yield against(finding, evidence.cpus, "CPUs", CPUS_PER_GPU * len(evidence.gpus), _limits.OURS)
    ram, gpus = (_usable_ram(have), have.gpus) if evidence.loading else (have.ram_available, 0)
    action = "Ask for more (--mem-per-gpu=16G), or end what is using it."
    yield from under(ram, max(_LEAST_GIB, _RAM_GIB_PER_GPU * gpus), "Little RAM is free.", action)
    if have.swap_used > have.swap / 2 and have.ram_available < have.ram / 10:
        finding = Finding("warn", "The host is swapping.", "End what is using its memory.")
        yield against(finding, round(100 * have.swap_used / have.swap), "% of swap", 50, _limits.OURS)
    if have.gpus:
        action = "Enlarge it or empty it; for Docker, add --ipc=host."
        yield from under(have.shm_free, _LEAST_GIB, "/dev/shm is too small for NCCL and for data loaders.", action)
    if have.rdma:
        action = "Set LimitMEMLOCK=infinity for slurmd and `ulimit -l unlimited`; for Docker, add --ulimit memlock=-1."
        yield from under(have.memlock, _LEAST_GIB, "The limit on locked memory is too low for RDMA.", action)
    yield from under(have.results_free, _LEAST_GIB, "There is little room for results.", "Free some, or move --out.")


CHECK = Check(
    name="host",
    proves="The host gives the job enough cores, RAM, /dev/shm, locked memory and room for results.",
    level="passive",
    scope="node",
    reading=Resources,
    measure=measure,
    judge=judge,
    loads_gpus=False,
)
