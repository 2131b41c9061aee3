"""What the host gives this process: cores, memory, /dev/shm, locked memory and room for results."""

import resource
import shutil
from collections.abc import Iterator
from pathlib import Path

import msgspec
import psutil

from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.quantities import Size, Tally
from gpu_probe._model.records import Finding
from gpu_probe._model.task import CPUS_PER_GPU, Evidence, Task
from gpu_probe._platform import host, sysfs
from gpu_probe._rules import tables

_GIB = 2**30
_RAM_GIB_PER_GPU = 2
_LEAST_GIB = 1

_OK = Code("host.ok", "The host gives the job enough CPUs, RAM and space.")
_SPACE_UNKNOWN = Code("host.space-unknown", "The free space of /dev/shm or of the results folder is unknown.")
_CPUS_LOW = Code("host.cpus-low", "There are too few CPUs to feed the GPUs.", "Ask for more: --cpus-per-gpu=4.")
_SWAPPING = Code("host.swapping", "The host is swapping.", "End what is using its memory.")
_RAM_LOW = Code("host.ram-low", "Little RAM is free.", "Ask for more (--mem-per-gpu=16G), or end what is using it.")
_SHM_LOW = Code(
    "host.shm-low",
    "/dev/shm is too small for NCCL and for data loaders.",
    "Enlarge it or empty it; for Docker, add --ipc=host.",
)
_MEMLOCK_LOW = Code(
    "host.memlock-low",
    "The limit on locked memory is too low for RDMA.",
    "Set LimitMEMLOCK=infinity for slurmd and `ulimit -l unlimited`; for Docker, add --ulimit memlock=-1.",
)
_RESULTS_SPACE_LOW = Code("host.results-space-low", "There is little room for results.", "Free some, or move --out.")


class Resources(msgspec.Struct, frozen=True, kw_only=True):
    """Sizes are in bytes."""

    gpus: int
    rdma: bool
    ram: Size
    ram_available: Tally
    ram_allowed: int | None = None
    swap: Tally
    swap_used: Tally
    shm_free: Tally | None
    memlock: int | None
    """None for no limit."""
    results_free: Tally | None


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
        yield _OK("pass", f"{evidence.cpus:g} CPUs, {told}." if evidence.cpus else f"{told}.")
    if unknown := [
        name for name, size in (("/dev/shm", have.shm_free), ("results", have.results_free)) if size is None
    ]:
        yield _SPACE_UNKNOWN("skip", f"The free space for {' and '.join(unknown)} is unknown.")


def _usable_ram(have: Resources) -> int:
    return min(have.ram_available, have.ram_allowed or have.ram_available)


def _shortages(have: Resources, evidence: Evidence[Resources]) -> Iterator[Finding]:
    """Warnings all: these are settings and other people's work, not broken parts."""

    def under(size: int | None, gib: float, code: Code) -> Iterator[Finding]:
        if size is not None and size < gib * _GIB:
            yield with_limit(code("warn"), round(size / _GIB, 3), "GiB", gib, tables.OURS)

    # A passive run can be given a single core and little memory on purpose.
    if evidence.loading and evidence.cpus and evidence.starved:
        finding = _CPUS_LOW("warn")
        yield with_limit(finding, evidence.cpus, "CPUs", CPUS_PER_GPU * len(evidence.gpus), tables.OURS)
    ram, gpus = (_usable_ram(have), have.gpus) if evidence.loading else (have.ram_available, 0)
    yield from under(ram, max(_LEAST_GIB, _RAM_GIB_PER_GPU * gpus), _RAM_LOW)
    if have.swap_used > have.swap / 2 and have.ram_available < have.ram / 10:
        finding = _SWAPPING("warn")
        yield with_limit(finding, round(100 * have.swap_used / have.swap), "% of swap", 50, tables.OURS)
    if have.gpus:
        yield from under(have.shm_free, _LEAST_GIB, _SHM_LOW)
    if have.rdma:
        yield from under(have.memlock, _LEAST_GIB, _MEMLOCK_LOW)
    yield from under(have.results_free, _LEAST_GIB, _RESULTS_SPACE_LOW)


CHECK = NodeCheck(
    name="host",
    proves="The host gives the job enough cores, RAM, /dev/shm, locked memory and room for results.",
    level="passive",
    reading=Resources,
    measure=measure,
    judge=judge,
)
