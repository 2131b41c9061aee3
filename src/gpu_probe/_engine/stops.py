"""Works out from a run folder why its run has not reached its end."""

import socket
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from gpu_probe._model.records import Began, Ended
from gpu_probe._model.stops import Stop
from gpu_probe._store import stop_notes
from gpu_probe._store.run_folder import Attempt

_RECENT_SECONDS = 45  # The batch file and the supervisors show that they are alive far more often.
_NODES_TO_ASK = 8


def of(attempt: Attempt, may_be_running: bool = False) -> list[Stop]:
    """Returns the known stops. The caller says whether the run can still be going, which it knows if it is the run."""
    stops = stop_notes.read(attempt)
    job_causes = sorted(stop.cause for stop in stops if not stop.node)
    state = stop_notes.job_state(attempt) if may_be_running else None
    if state and (state.name != "running" or _is_recent(state.time)):
        job_causes.append("still-running" if state.name == "running" else state.name)
    if not job_causes and not may_be_running:
        return stops

    files = attempt.record_files()
    begun = {stage for stage, _ in files}
    stage = next((stage for stage in reversed(attempt.manifest.stages) if stage in begun), attempt.manifest.stages[0])
    of_stage = {node: paths for (its_stage, node), paths in files.items() if its_stage == stage}
    # The storage's own clock dates all files, so these times can be compared.
    written = {node: stop_notes.last_written(paths) for node, paths in of_stage.items()}
    if not job_causes and not attempt.manifest.granted_gpus:
        newest = sorted(written, key=written.__getitem__)[-_NODES_TO_ASK:]
        job_causes += ["still-running"] * any(_is_at_work(attempt, stage, node, of_stage[node]) for node in newest)
    silent_before = max(written.values(), default=0) - attempt.manifest.config.timeouts.silence
    spared = frozenset(_lost(attempt, stage, of_stage)) | {node for node, at in written.items() if at < silent_before}
    return [*(stop for stop in stops if stop.node), *(Stop(cause, stage, None, spared) for cause in job_causes[:1])]


def _lost(attempt: Attempt, stage: str, files: dict[str, list[Path]]) -> Iterator[str]:
    return (node for node, paths in files.items() if attempt.record_path(stage, node, "batch") in paths)


def _is_at_work(attempt: Attempt, stage: str, node: str, files: list[Path]) -> bool:
    records = attempt.read(stage, node, files)
    began = next((record for record in records if isinstance(record, Began)), None)
    if not began or not began.pid or isinstance(records[-1], Ended) or not _is_recent(records[-1].time):
        return False
    return began.hostname != socket.gethostname() or _is_alive(began.pid)


def _is_alive(pid: int) -> bool:
    try:
        return bool(psutil.Process(pid).status() != psutil.STATUS_ZOMBIE)
    except (psutil.Error, ValueError, OverflowError):
        return False


def _is_recent(when: float) -> bool:
    return abs(time.time() - when) < _RECENT_SECONDS
