"""Runs a monitor beside a stage's loads. A phase file tells the monitor which load is running."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpu_probe._engine import worker
from gpu_probe._engine.channel import Request
from gpu_probe._engine.deadline import Deadline
from gpu_probe._engine.supervisor import Supervisor
from gpu_probe._engine.worker_group import Worker, WorkerGroup
from gpu_probe._model.check import Check, Monitor
from gpu_probe._model.records import Gpu, Outcome, Reading
from gpu_probe._model.task import Task
from gpu_probe._platform import scratch
from gpu_probe._store.journal import Journal


def spawn(supervisor: Supervisor) -> Worker:
    """A monitor has a worker of its own, because the readings after a load has crashed or hung matter most."""
    return WorkerGroup(supervisor).spawn(None, supervisor.environment(1), supervisor.scratch / "monitor.log")


@contextlib.contextmanager
def running(supervisor: Supervisor, process: Worker, check: Monitor[Any], gpus: Sequence[Gpu]) -> Iterator[Path]:
    """Runs the monitor, and yields its phase file. Its deadline applies to its first reading, and again to its end."""
    phase_file, timeout = supervisor.scratch / "phase", check.deadline(supervisor.config)
    phase_file.touch()
    task = replace(supervisor.request(check, None, gpus).task, phase_file=str(phase_file))
    process.channel.send(Request(task, str(supervisor.scratch / "stack-monitor")))
    received: set[type] = set()

    def record(result: Reading | Outcome) -> None:
        supervisor.journal.write(result)
        received.add(type(result))
        if Outcome in received:
            supervisor.background.pop(process.channel, None)

    def receive() -> None:
        if (messages := process.channel.receive()) is None:
            record(supervisor.interruption_after_a_death(check.name) or process.crash(check.name))
        for message in messages or ():
            if isinstance(message, Reading | Outcome):
                record(message)

    def wait_for(kind: type) -> None:
        deadline = Deadline(supervisor.clock, timeout)
        while not received & {kind, Outcome}:
            if interruption := supervisor.interruption(check.name):
                deadline.shorten()
            if deadline.has_passed():
                record(interruption or _late(check, timeout))
            supervisor.wait()

    supervisor.background[process.channel] = receive
    wait_for(Reading)
    yield phase_file
    phase_file.unlink()
    wait_for(Outcome)
    process.channel.close()
    supervisor.log_findings(check)


@contextlib.contextmanager
def running_in_a_thread(
    journal: Journal, check: Monitor[Any], task: Task, load: str
) -> Iterator[Callable[[str | None], None]]:
    """Runs the monitor in a rank that has no supervisor.

    It yields a function that stores the readings so far, because only one thread may write to the journal.
    The function also takes the name of the current load, if that is no longer `load`.
    """
    timeout = check.deadline(task.config)
    results: queue.SimpleQueue[Reading | Outcome] = queue.SimpleQueue()

    def watch(phase_file: Path) -> None:
        for result in worker.measure(replace(task, check=check.name, local_rank=None, phase_file=str(phase_file))):
            results.put(result)

    def write(current_load: str | None = None) -> None:
        if current_load:
            (folder / "phase").write_text(current_load)
        while not results.empty():
            journal.write(results.get())

    with scratch.folder() as folder:
        (folder / "phase").write_text(load)
        thread = threading.Thread(target=watch, args=(folder / "phase",), daemon=True)
        thread.start()
        yield write
    thread.join(timeout)
    write()
    if thread.is_alive():
        journal.write(_late(check, timeout))


def _late(check: Monitor[Any], seconds: float) -> Outcome:
    return Outcome(check=check.name, state="timeout", detail=f"the GPUs' readings did not come within {seconds:g} s")


def planned_in(checks: Sequence[Check[Any]]) -> Monitor[Any] | None:
    return next((check for check in checks if isinstance(check, Monitor)), None)
