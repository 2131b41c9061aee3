"""This machine, as this process sees it."""

import contextlib
import fcntl
import ipaddress
import os
import socket
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from gpu_probe._errors import Obstacle
from gpu_probe._formats.host_names import in_terms_of

_ASSETS = Path(__file__).parent.parent / "_assets"
_MAX_SCRATCH_ROOT = 60  # A socket's whole path must fit in about 100 bytes.
_READ_AHEAD_BYTES = 16 << 20
_NAME_IN_THE_RUN = "GPU_PROBE_NAME_IN_THE_RUN"

# The run folder gets sent around, so it holds these and never the whole environment.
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
    """Slurm's name for this node, so that findings can go straight into `--exclude`."""
    return os.environ.get(_NAME_IN_THE_RUN) or os.environ.get("SLURMD_NODENAME") or _short(socket.gethostname())


def take_name_from(nodes: Sequence[str]) -> None:
    """From now on this process and its children call the node as `nodes` do, if those have it in any form."""
    name, hostname = node_name(), socket.gethostname()
    # With its domain where that is known, or it could pass for its namesake in another.
    fullest = hostname if _short(hostname) == name else name
    if name not in nodes and (form := in_terms_of([fullest], nodes)[0]) in nodes:
        os.environ[_NAME_IN_THE_RUN] = form


def _short(name: str) -> str:
    return name.partition(".")[0]


def recorded_variables() -> dict[str, str]:
    return {name: os.environ[name] for name in _RECORDED_VARIABLES if name in os.environ}


def usable_cpus() -> float:
    """The least of the affinity mask, Slurm's grant and the container's quota."""
    counts: list[float] = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    with contextlib.suppress(KeyError, ValueError):
        counts.append(int(os.environ["SLURM_CPUS_ON_NODE"]))
    with contextlib.suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        counts.append(int(quota) / int(period))
    return min(counts)


def system_path(name: str) -> Path:
    """A path in /sys, /proc or /dev. A container may have the host's own mounted elsewhere."""
    return Path(os.environ.get("GPU_PROBE_HOST_ROOT") or "/", name)


def memory_limit() -> int | None:
    """The least that this process's cgroup and those above it allow, in bytes."""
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
    """By name and size, since a wheel's libraries have only their major version in the name."""
    found = set()
    with contextlib.suppress(OSError):
        for path in {Path(line.split(maxsplit=5)[-1]) for line in Path("/proc/self/maps").read_text().splitlines()}:
            if path.name.startswith(prefixes):
                found.add((path.name, path.stat().st_size if path.exists() else 0))
    return sorted(found)


def in_shipped_image() -> bool:
    return os.environ.get("GPU_PROBE_IMAGE") == "1"


def asset(name: str) -> Path:
    """A script or template that ships with the package."""
    return _ASSETS / name


def cache_folder() -> Path:
    if chosen := os.environ.get("GPU_PROBE_CACHE"):
        return Path(chosen).absolute()
    # os.path leaves "~" alone for a user with no home, where pathlib raises.
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gpu-probe"  # noqa: PTH111


def make_scratch() -> Path:
    """A new private folder on local storage. A read-only container may have only /dev/shm."""
    for root in (os.environ.get("TMPDIR"), "/tmp", "/dev/shm"):
        if root and root.isprintable() and len(os.fsencode(Path(root).absolute())) <= _MAX_SCRATCH_ROOT:
            with contextlib.suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="gpu-probe-", dir=Path(root).absolute()))
    raise Obstacle("neither TMPDIR, /tmp nor /dev/shm is writable", "Set TMPDIR to a short, writable, local path.")


@contextlib.contextmanager
def turn(name: str, patience: float) -> Iterator[bool]:
    """One worker of a stage at a time. Goes on regardless, with False, if another keeps its turn too long."""
    deadline, mine = time.monotonic() + patience, False
    with Path(tempfile.gettempdir(), f"{name}.turn").open("w") as lock:
        while not mine and time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                mine = True
            except BlockingIOError:
                time.sleep(0.01)
            except OSError:  # A file system without locks.
                break
        yield mine


def wait_for_siblings(name: str, slot: int, count: int, patience: float) -> None:
    """Until `count` of a stage's processes have got here. Goes on regardless if one does not."""
    folder, deadline = Path(tempfile.gettempdir(), name), time.monotonic() + patience
    (folder / str(slot)).mkdir(parents=True)
    while len(list(folder.iterdir())) < count and time.monotonic() < deadline:
        time.sleep(0.002)


def names() -> tuple[str, ...]:
    """By which other nodes may find this one. The last serves where only the node itself knows its name."""
    found = [socket.gethostname(), node_name()]
    with contextlib.suppress(OSError, UnicodeError):
        found.append(socket.gethostbyname(found[0]))
    return tuple(dict.fromkeys(found))


def resolve(name: str) -> str | None:
    """IPv4 if there is a choice."""
    try:
        return str(min(socket.getaddrinfo(name, None), key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    except (OSError, UnicodeError):
        return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return int(listener.getsockname()[1])


def read_tail(path: Path, size: int = 4000) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return file.read(size).decode(errors="replace").strip()
    except OSError:
        return ""


def read_ahead(files: Iterable[Path]) -> None:
    """Has the kernel fetch them while this process works on."""
    for path in files:
        # macOS cannot. Opening a pipe would wait for its writer.
        with (
            contextlib.suppress(OSError, AttributeError),
            os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as file,
        ):
            os.posix_fadvise(file.fileno(), 0, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
