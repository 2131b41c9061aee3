"""Lets a worker note what it is doing. After a stall, that tells a hung rank from its victims, or names a hung GPU."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpu_probe._model.records import Gpu, NvmlCall

_MARKER_BYTES = 600


class Progress(msgspec.Struct, frozen=True):
    activity: str
    is_waiting: bool
    since: float
    """The time is that of the monotonic clock, which all processes of a node share."""
    last_collective: str = ""
    nvml_call: NvmlCall | None = None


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


def may_wait(collectives: str) -> None:
    """Notes that other ranks can delay this one, until it next calls `working`."""
    _note(collectives, True, _progress.last_collective)


@contextlib.contextmanager
def waiting(collective: str, ends: bool = True) -> Iterator[None]:
    """Encloses code that another rank can delay. `ends` is False if the code only queues the collective on the GPU."""
    before = _progress
    _note(collective, True, before.last_collective)
    yield
    _note(before.activity, False, collective if ends else before.last_collective)


@contextlib.contextmanager
def calling_driver(name: str, gpu: Gpu | None) -> Iterator[None]:
    if _file is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    _store(msgspec.structs.replace(_progress, since=time.monotonic(), nvml_call=NvmlCall(name, gpu)))
    try:
        yield
    finally:
        _store(_progress)


def _note(activity: str, is_waiting: bool, last_collective: str) -> None:
    global _progress
    _progress = Progress(activity, is_waiting, time.monotonic(), last_collective)
    _store(_progress)


def _store(progress: Progress) -> None:
    if _file is not None:
        with contextlib.suppress(OSError):  # A full scratch folder must not fail a check.
            os.pwrite(_file, msgspec.json.encode(progress).ljust(_MARKER_BYTES), 0)
