"""Lets a rank note whether it is working or waiting. After a stall, that tells the hung rank from its victims."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

_MARKER_BYTES = 400


class Progress(msgspec.Struct, frozen=True):
    activity: str
    is_waiting: bool
    since: float
    """The time is that of the monotonic clock, which all processes of a node share."""
    last_collective: str = ""


_progress = Progress("its start-up", False, time.monotonic())
_file: int | None = None


def write_to(path: Path) -> None:
    """Keeps the marker in a file from now on, because a file can be read even if its writer is stuck."""
    global _file
    if _file is None:
        _file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        working("its start-up")


def read(path: Path) -> Progress | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Progress)
    except (OSError, msgspec.DecodeError):
        return None


def current() -> Progress:
    return _progress


def working(activity: str) -> None:
    """Notes that the rank begins work for which it needs no other rank."""
    _note(activity, False, _progress.last_collective)


@contextlib.contextmanager
def waiting(collective: str, ends: bool = True) -> Iterator[None]:
    """Encloses code that another rank can delay. `ends` is False if the code only queues the collective on the GPU."""
    before = _progress
    _note(collective, True, before.last_collective)
    yield
    _note(before.activity, False, collective if ends else before.last_collective)


def _note(activity: str, is_waiting: bool, last_collective: str) -> None:
    global _progress
    _progress = Progress(activity, is_waiting, time.monotonic(), last_collective)
    if _file is not None:
        os.pwrite(_file, msgspec.json.encode(_progress).ljust(_MARKER_BYTES), 0)
