"""Describes this machine as this process sees it."""

import contextlib
import os
import socket
from collections.abc import Sequence
from pathlib import Path

from gpu_probe._parsers.host_names import as_known_names

_ASSETS = Path(__file__).parent.parent / "_assets"
_NAME_IN_THE_RUN = "GPU_PROBE_NAME_IN_THE_RUN"

# People share run folders, so only these variables are recorded, never the whole environment.
_RECORDED_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "NCCL_SOCKET_IFNAME",
    "NCCL_IB_HCA",
    "NCCL_IB_DISABLE",
    "NCCL_NET",
    "NCCL_P2P_DISABLE",
    "NCCL_NVLS_ENABLE",
    "SLURM_JOB_ID",
    "SLURM_STEP_ID",
    "SLURM_GPUS_ON_NODE",
    "GPU_PROBE_HOST_ROOT",
)


def node_name() -> str:
    """Returns Slurm's name for this node, so that findings can go straight into `--exclude`."""
    return os.environ.get(_NAME_IN_THE_RUN) or os.environ.get("SLURMD_NODENAME") or _short(socket.gethostname())


def adopt_name_from(nodes: Sequence[str]) -> None:
    """Makes this process and its children use the form of the node's name that `nodes` has, if it has any."""
    name, hostname = node_name(), socket.gethostname()
    # The domain is kept if known, or the node could match one of the same name in another domain.
    full_name = hostname if _short(hostname) == name else name
    if name not in nodes and (form := as_known_names([full_name], nodes)[0]) in nodes:
        os.environ[_NAME_IN_THE_RUN] = form


def _short(name: str) -> str:
    return name.partition(".")[0]


def recorded_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ}


def usable_cpus() -> float:
    """Returns the smallest of the affinity mask's size, Slurm's CPU allocation and the container's quota."""
    counts: list[float] = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with contextlib.suppress(KeyError, ValueError):
        counts.append(int(os.environ["SLURM_CPUS_ON_NODE"]))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        counts.append(int(quota) / int(period))
    return min(counts)


def system_path(name: str) -> Path:
    """Returns a path in /sys, /proc or /dev. A container may have the host's directories mounted elsewhere."""
    return Path(os.environ.get("GPU_PROBE_HOST_ROOT") or "/", name)


def memory_limit() -> int | None:
    """Returns the lowest memory limit of this process's cgroup and its ancestors, in bytes."""
    limits = []
    with contextlib.suppress(OSError):
        for line in system_path("proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                for folder in (Path(group), *Path(group).parents):
                    with contextlib.suppress(OSError, ValueError):
                        limits.append(int(system_path(f"sys/fs/cgroup/{controllers}/{folder}/{name}").read_text()))
    return min(limits, default=None)


def loaded_libraries(prefixes: tuple[str, ...]) -> list[tuple[str, int]]:
    """Returns each loaded library's name and size. A wheel's libraries have only the major version in the name."""
    libraries = set()
    with contextlib.suppress(OSError):
        for path in {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}:
            if path.name.startswith(prefixes):
                libraries.add((path.name, path.stat().st_size if path.exists() else 0))
    return sorted(libraries)


def in_shipped_image() -> bool:
    return os.environ.get("GPU_PROBE_IMAGE") == "1"


def asset(name: str) -> Path:
    """Returns the path of a script or template that ships with the package."""
    return _ASSETS / name


def cache_folder() -> Path:
    if chosen := os.environ.get("GPU_PROBE_CACHE"):
        return Path(chosen).absolute()
    # os.path leaves "~" alone for a user with no home, where pathlib raises.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gpu-probe"  # noqa: PTH111
