"""Creates a stage's local scratch folder, through which its processes also synchronize."""

import contextlib
import fcntl
import os
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpu_probe._model.errors import SetupError

_MAX_SCRATCH_ROOT = 60  # A socket's whole path must fit in about 100 bytes.


def make_scratch() -> Path:
    """Creates a private folder on local storage. A read-only container may have only /dev/shm."""
    for root in (os.environ.get("TMPDIR"), "/tmp", "/dev/shm"):
        if root and root.isprintable() and len(os.fsencode(Path(root).absolute())) <= _MAX_SCRATCH_ROOT:
            with contextlib.suppress(OSError):
                return Path(tempfile.mkdtemp(prefix="gpu-probe-", dir=Path(root).absolute()))
    raise SetupError("neither TMPDIR, /tmp nor /dev/shm is writable", "Set TMPDIR to a short, writable, local path.")


@contextlib.contextmanager
def local_lock(name: str, timeout_seconds: float) -> Iterator[bool]:
    """Holds a lock shared by a stage's workers. Yields False, and runs anyway, if the lock cannot be had in time."""
    deadline, acquired = time.monotonic() + timeout_seconds, False
    with Path(tempfile.gettempdir(), f"{name}.turn").open("w") as lock:
        while not acquired and time.monotonic() < deadline:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                acquired = True
            except BlockingIOError:
                time.sleep(0.01)
            except OSError:  # The file system has no locks.
                break
        yield acquired


class LocalBarriers(NamedTuple):
    """Lets `size` of a stage's processes wait for each other. All of them must use the same `name`."""

    name: str
    local_rank: int
    size: int

    def arrive(self, point: str, count: int, timeout_seconds: float) -> int:
        """Waits until `count` processes have reached the point, or until the timeout. Returns how many have."""
        folder, deadline = Path(tempfile.gettempdir(), self.name, point), time.monotonic() + timeout_seconds
        (folder / str(self.local_rank)).mkdir(parents=True, exist_ok=True)
        while (arrived := len(list(folder.iterdir()))) < count and time.monotonic() < deadline:
            time.sleep(0.002)
        return arrived
