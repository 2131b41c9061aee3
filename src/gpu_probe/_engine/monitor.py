"""Runs the telemetry beside a stage's loads. It is told by a file which load is under way."""

import contextlib
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpu_probe._engine import worker
from gpu_probe._engine.channel import Request
from gpu_probe._engine.pool import start_worker
from gpu_probe._engine.supervisor import GRACE_SECONDS, Supervisor
from gpu_probe._model.check import Check, Monitor
from gpu_probe._model.records import Gpu, Outcome, Reading
from gpu_probe._model.task import Task
from gpu_probe._platform import scratch
from gpu_probe._store.journal import Journal


@contextlib.contextmanager
def watching(supervisor: Supervisor, check: Monitor[Any], gpus: Sequence[Gpu]) -> Iterator[Path]:
    """In a worker of its own: the readings after a load has crashed or hung are the ones that matter most."""
    phase_file, allowed = supervisor.scratch / "phase", check.deadline(supervisor.config)
    phase_file.touch()
    watcher = start_worker(supervisor, "monitor", None, {}, 1)
    task = replace(supervisor.request(check, None, gpus).task, phase_file=str(phase_file))
    watcher.channel.send(Request(task, str(supervisor.scratch / "stack-monitor")))
    heard: set[type] = set()

    def record(*results: Reading | Outcome) -> None:
        for result in results:
            supervisor.journal.write(result)
            heard.add(type(result))
        if Outcome in heard:
            supervisor.background.pop(watcher, None)

    def wait_for(kind: type) -> None:
        deadline = time.monotonic() + allowed
        while not heard & {kind, Outcome}:
            if interruption := supervisor.interruption(check.name, None):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            if time.monotonic() >= deadline:
                record(interruption or _late(check, allowed))
            supervisor.wait([])

    supervisor.background[watcher] = lambda: record(*watcher.receive(check))
    wait_for(Reading)
    yield phase_file
    phase_file.unlink()
    wait_for(Outcome)
    watcher.channel.close()
    supervisor.log_findings(check)


@contextlib.contextmanager
def watching_in_a_thread(journal: Journal, check: Monitor[Any], task: Task, load: str) -> Iterator[Callable[[], None]]:
    """For a rank with no supervisor. What it yields writes the readings so far: the journal has one writer."""
    phase_file, allowed = scratch.make_scratch() / "phase", check.deadline(task.config)
    phase_file.write_text(load)
    results: queue.SimpleQueue[Reading | Outcome] = queue.SimpleQueue()

    def watch() -> None:
        for result in worker.measure(replace(task, check=check.name, local_rank=None, phase_file=str(phase_file))):
            results.put(result)

    def write() -> None:
        while not results.empty():
            journal.write(results.get())

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield write
    finally:
        shutil.rmtree(phase_file.parent)
    thread.join(allowed)
    write()
    if thread.is_alive():
        journal.write(_late(check, allowed))


def _late(check: Monitor[Any], seconds: float) -> Outcome:
    return Outcome(check=check.name, state="timeout", detail=f"the GPUs' readings did not come within {seconds:g} s")


def planned_in(checks: Sequence[Check[Any]]) -> Monitor[Any] | None:
    return next((check for check in checks if isinstance(check, Monitor)), None)
