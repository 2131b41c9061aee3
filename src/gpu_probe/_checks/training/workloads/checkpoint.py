"""Stores a replica's state as plain bytes, because another node reads it and data from a peer is never unpickled."""

import contextlib
import hashlib
import os
import time
from pathlib import Path

import torch

from gpu_probe._checks.training.workloads.replica import Replica
from gpu_probe._checks.workloads import fault_hook

_NEXT_STEPS = 2  # The second loss depends on the optimizer's state too.
_SHARED_FILE_LAG_SECONDS = 10


def packed(replica: Replica) -> torch.Tensor:
    return torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in replica.state]).cpu()


def digest(content: torch.Tensor) -> str:
    return hashlib.sha256(content.numpy().data).hexdigest()


def write(path: Path, content: torch.Tensor) -> float:
    """Writes and syncs the file, and returns the seconds that this took."""
    began = time.perf_counter()
    with path.open("wb") as file:
        file.write(content.numpy().data)
        file.flush()
        os.fsync(file.fileno())
        seconds = time.perf_counter() - began
        # Dropping the cache makes a reader on this node use the storage too.
        with contextlib.suppress(OSError, AttributeError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds


def read(path: Path) -> tuple[torch.Tensor, float]:
    """Returns the file's content, and the seconds that the read took."""
    deadline = time.monotonic() + _SHARED_FILE_LAG_SECONDS
    # Listing the folder, unlike a lookup, bypasses NFS's cache of missing names.
    while path not in path.parent.iterdir() and time.monotonic() < deadline:
        time.sleep(0.5)
    began = time.perf_counter()
    with path.open("rb") as file:
        content = torch.empty(os.fstat(file.fileno()).st_size, dtype=torch.uint8)
        content = content[: file.readinto(content.numpy().data)]
    seconds = time.perf_counter() - began
    return fault_hook.tap("checkpoint", content), seconds


def next_losses(replica: Replica, resumed_from: torch.Tensor | None = None) -> tuple[float, ...]:
    with replica.rolled_back():
        if resumed_from is not None:
            replica.start_over()  # After this reset, the resumed state can only come from the file.
            parts = resumed_from.split([tensor.nbytes for tensor in replica.state])
            for tensor, part in zip(replica.state, parts, strict=True):
                tensor.reshape(-1).view(torch.uint8).copy_(part)
        return tuple(replica.step_alone(replica.steps_taken + ahead).loss for ahead in range(_NEXT_STEPS))
