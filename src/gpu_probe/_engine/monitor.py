"""Runs the telemetry beside a stage's loads. It is told by a file which load is under way."""

import contextlib
import queue
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from gpu_probe._checks.spec import Task
from gpu_probe._checks.telemetry import CHECK
from gpu_probe._engine import worker
from gpu_probe._engine.channel import Request
from gpu_probe._engine.journal import Journal
from gpu_probe._engine.pool import start_worker
from gpu_probe._engine.supervisor import LAST_WORDS_SECONDS, Supervisor
from gpu_probe._records import Gpu, Outcome, Reading
from gpu_probe._system import scratch


def _late(seconds: float) -> Outcome:
    return Outcome(check=CHECK.name, state="timeout", detail=f"the GPUs' readings did not come within {seconds:g} s")


@contextlib.contextmanager
def watching(supervisor: Supervisor, gpus: Sequence[Gpu]) -> Iterator[Path]:
    """In a worker of its own: the readings after a load has crashed or hung are the ones that matter most."""
    cue, allowed = supervisor.scratch / "cue", CHECK.deadline(supervisor.config)
    cue.touch()
    watcher = start_worker(supervisor, "monitor", None, {}, 1)
    task = replace(supervisor.request(CHECK, None, gpus).task, cue=str(cue))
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
            if interruption := supervisor.interruption(CHECK.name, None):
                deadline = min(deadline, time.monotonic() + LAST_WORDS_SECONDS)
            if time.monotonic() >= deadline:
                record(interruption or _late(allowed))
            supervisor.wait([])

    supervisor.background[watcher] = lambda: record(*watcher.receive(CHECK))
    wait_for(Reading)
    yield cue
    cue.unlink()
    wait_for(Outcome)
    watcher.channel.close()
    supervisor.log_findings(CHECK)


@contextlib.contextmanager
def watching_in_a_thread(journal: Journal, task: Task, load: str) -> Iterator[Callable[[], None]]:
    """For a rank with no supervisor. What it yields writes the readings so far: the journal has one writer."""
    cue, allowed = scratch.make_scratch() / "cue", CHECK.deadline(task.config)
    cue.write_text(load)
    results: queue.SimpleQueue[Reading | Outcome] = queue.SimpleQueue()

    def watch() -> None:
        for result in worker.measure(replace(task, check=CHECK.name, slot=None, cue=str(cue))):
            results.put(result)

    def write() -> None:
        while not results.empty():
            journal.write(results.get())

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield write
    finally:
        shutil.rmtree(cue.parent)
    thread.join(allowed)
    write()
    if thread.is_alive():
        journal.write(_late(allowed))
