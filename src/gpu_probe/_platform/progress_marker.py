"""A rank notes whether it works or waits. When all have stopped, that tells the one that hangs from its victims."""

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

_NOTE_BYTES = 400


class Place(msgspec.Struct, frozen=True):
    doing: str
    waits: bool
    since: float
    """By the monotonic clock, which a node's processes share."""
    last_collective: str = ""


_place = Place("its start", False, time.monotonic())
_file: int | None = None


def keep_in(path: Path) -> None:
    """A file can be read however stuck its writer is."""
    global _file
    if _file is None:
        _file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        working("its start")


def read(path: Path) -> Place | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=Place)
    except (OSError, msgspec.DecodeError):
        return None


def own() -> Place:
    return _place


def working(doing: str) -> None:
    """On something for which it needs no other rank."""
    _note(doing, False, _place.last_collective)


@contextlib.contextmanager
def waiting(collective: str, ends: bool = True) -> Iterator[None]:
    """Around all that another rank can hold up. A GPU works from a queue, so a call need not be what `ends` one."""
    before = _place
    _note(collective, True, before.last_collective)
    yield
    _note(before.doing, False, collective if ends else before.last_collective)


def _note(doing: str, waits: bool, last_collective: str) -> None:
    global _place
    _place = Place(doing, waits, time.monotonic(), last_collective)
    if _file is not None:
        os.pwrite(_file, msgspec.json.encode(_place).ljust(_NOTE_BYTES), 0)
