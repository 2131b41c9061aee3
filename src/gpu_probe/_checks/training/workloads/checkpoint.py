"""Stores a replica's state as its plain bytes, since another node reads it and nothing from a peer is unpickled."""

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
    """The seconds until the storage has it."""
    began = time.perf_counter()
    with path.open("wb") as file:
        file.write(content.numpy().data)
        file.flush()
        os.fsync(file.fileno())
        seconds = time.perf_counter() - began
        with contextlib.suppress(OSError, AttributeError):  # So that a reader on this node goes to the storage too.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return seconds


def read(path: Path) -> tuple[torch.Tensor, float]:
    """And the seconds that it took."""
    deadline = time.monotonic() + _SHARED_FILE_LAG_SECONDS
    # Listing, unlike a look-up, gets past NFS's memory of a name that was missing.
    while path not in path.parent.iterdir() and time.monotonic() < deadline:
        time.sleep(0.5)
    began = time.perf_counter()
    with path.open("rb") as file:
        content = torch.empty(os.fstat(file.fileno()).st_size, dtype=torch.uint8)
        content = content[: file.readinto(content.numpy().data)]
    seconds = time.perf_counter() - began
    return fault_hook.tap("checkpoint", content), seconds


def next_losses(replica: Replica, resumed_from: torch.Tensor | None = None) -> tuple[float, ...]:
    with replica.aside():
        if resumed_from is not None:
            replica.start_over()  # So that all that it goes on from has come out of the file.
            parts = resumed_from.split([tensor.nbytes for tensor in replica.state])
            for tensor, part in zip(replica.state, parts, strict=True):
                tensor.reshape(-1).view(torch.uint8).copy_(part)
        return tuple(replica.step_alone(replica.steps_taken + ahead).loss for ahead in range(_NEXT_STEPS))
