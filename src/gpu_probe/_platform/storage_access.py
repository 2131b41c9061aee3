"""Marks each call to the results storage, so that another process can see that one does not return."""

import contextlib
import mmap
import os
import struct
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_DEFAULT_SECONDS, _MIN_SECONDS = 60, 5
_PROGRESS, _TIMEOUT, _PATH = struct.Struct("Q"), struct.Struct("d"), struct.Struct("1024s")
_TIMEOUT_AT, _PATH_AT = _PROGRESS.size, _PROGRESS.size + _TIMEOUT.size

_shared: mmap.mmap | None = None
_caller: tuple[int, int] | None = None
"""The process and the thread that is watched. Any other one that uses the storage only shows progress."""


class Access(NamedTuple):
    progress: int
    """It changes whenever a call begins or ends."""
    timeout: float
    path: str


def share() -> None:
    """Makes the marks of a child that is forked later visible to this process."""
    global _shared
    _shared = mmap.mmap(-1, _PATH_AT + _PATH.size)
    allow(_DEFAULT_SECONDS)


def watch_this_thread() -> None:
    global _caller
    _caller = os.getpid(), threading.get_ident()


def allow(seconds: float) -> None:
    """Sets how long one call may take."""
    if _shared:
        _TIMEOUT.pack_into(_shared, _TIMEOUT_AT, max(seconds, _MIN_SECONDS))


@contextlib.contextmanager
def to(path: Path) -> Iterator[None]:
    """Encloses calls that block for as long as the storage of `path` does not answer."""
    if not _shared:
        yield
        return
    is_watched, [outer] = _caller == (os.getpid(), threading.get_ident()), _PATH.unpack_from(_shared, _PATH_AT)
    _mark(_shared, os.fsencode(path) if is_watched else None)
    try:
        yield
    finally:
        _mark(_shared, outer if is_watched else None)


def current() -> Access | None:
    """Returns the call that the watched thread is in, if any."""
    if not _shared or not (path := _PATH.unpack_from(_shared, _PATH_AT)[0].rstrip(b"\0")):
        return None
    return Access(_PROGRESS.unpack_from(_shared)[0], _TIMEOUT.unpack_from(_shared, _TIMEOUT_AT)[0], os.fsdecode(path))


def _mark(shared: mmap.mmap, path: bytes | None) -> None:
    _PROGRESS.pack_into(shared, 0, _PROGRESS.unpack_from(shared)[0] + 1)
    if path is not None:
        _PATH.pack_into(shared, _PATH_AT, path)
