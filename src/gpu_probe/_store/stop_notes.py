"""Stores why a run stopped. A note is an empty file with a telling name, which a full disk can usually still take."""

import contextlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from gpu_probe._model.stops import Stop
from gpu_probe._platform import storage_access
from gpu_probe._platform.files import read_regular_file
from gpu_probe._store.run_folder import Attempt

_NOTE = re.compile(r"stopped\.([a-z-]+)(?:\.([a-z]+)\.(.+)\.note)?")
_JOB_STATE = re.compile(rb"([a-z-]+) +(\d{1,12})\s*")
_MAX_STATE_BYTES = 1 << 20


class JobState(NamedTuple):
    name: str
    time: float


def write(attempt: Attempt, stop: Stop) -> None:
    """If the note cannot be stored, it still counts for the reports that this process makes."""
    attempt.unstored_stops.append(stop)
    place = f".{stop.stage}.{quote(stop.node, safe='')}.note" if stop.node else ""
    with contextlib.suppress(OSError), storage_access.to(attempt.path):
        (attempt.path / f"stopped.{stop.cause}{place}").touch()
        attempt.unstored_stops.remove(stop)


def read(attempt: Attempt) -> list[Stop]:
    notes = filter(None, map(_NOTE.fullmatch, attempt.file_names()))
    return [*(Stop(note[1], note[2], note[3] and unquote(note[3])) for note in notes), *attempt.unstored_stops]


def job_state(attempt: Attempt) -> JobState | None:
    """Returns what the batch file last said of itself. It removes the file when it ends."""
    if attempt.manifest.granted_gpus:  # Otherwise the file is from an earlier run in the same folder.
        with contextlib.suppress(OSError):
            if state := _JOB_STATE.fullmatch(read_regular_file(attempt.folder.path / "job.state", _MAX_STATE_BYTES)):
                return JobState(state[1].decode(), int(state[2]))
    return None


def last_written(files: Iterable[Path]) -> float:
    times = [0.0]
    for path in files:
        with contextlib.suppress(OSError), storage_access.to(path):
            times.append(path.stat().st_mtime)
    return max(times)
