"""Runs the job of a retest. Drained nodes are in service only until it has started, and only under a reservation."""

import contextlib
import logging
import math
import os
import secrets
import shlex
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

from gpu_probe._model.errors import SetupError
from gpu_probe._platform import processes
from gpu_probe._repair import reasons
from gpu_probe._repair.retest_nodes import JOB_PREFIX, RetestNodes
from gpu_probe._slurm import commands, scontrol, squeue
from gpu_probe._slurm.commands import Command
from gpu_probe._slurm.hostlists import fold_hosts

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 2
_START_SECONDS = 300  # A job whose nodes are free starts within one cycle of Slurm's scheduler.
_OUTAGE_SECONDS = 300
_SPARE_MINUTES = 15
_OPEN, _CLOSED, _DONE = b"o", b"c", b"d"
"""What the guardian is told: the drained nodes are in service, they are drained again, and nothing is left to undo."""


class RetestJob:
    def __init__(
        self,
        nodes: RetestNodes,
        config_text: str,
        results: Path,
        batch_file: Path,
        sbatch_args: Sequence[str],
        user: str | None,
        minutes: int,
        wait_seconds: float,
    ) -> None:
        self.name = JOB_PREFIX + secrets.token_hex(4)
        self._nodes, self._results, self._wait_seconds, self._are_open = nodes, results, wait_seconds, False
        folder = results / ".retests"
        config, self.log = folder / f"{self.name}.toml", folder / f"{self.name}.out"
        minutes = min(minutes, (nodes.max_seconds or 60 * minutes) // 60)
        last_minute = math.ceil(wait_seconds / 60) + minutes + _SPARE_MINUTES
        options = [
            *("--parsable", f"--chdir={results}", f"--output={self.log}", f"--time={minutes}"),
            *(f"--deadline=now+{last_minute}minutes", f"--partition={nodes.partition}"),
            *("--gpus-per-node=1", "--exclusive", *sbatch_args),
            *(f"--job-name={self.name}", f"--nodes={len(nodes.all)}", f"--nodelist={fold_hosts(nodes.all)}"),
        ]
        # Only the user writes into the results folder: root may have no rights there, or too many.
        self._prepare = [
            Command(["mkdir", "-p", str(folder)], user=user),
            Command(["dd", "status=none", f"of={config}"], user=user, stdin=config_text),
        ]
        if nodes.drained:
            owner = commands.account_of(user).pw_name
            self._prepare.append(scontrol.create_reservation(self.name, nodes.all, owner, last_minute))
            options.append(f"--reservation={self.name}")
        settings = {"PROBE_ARGS": shlex.quote(f"--config={config}"), "RESULTS_DIR": str(results)}
        settings |= {"TRAIN_ARGS": "", "SWEEP_DIR": "", **_absolute_image()}
        self._submit = Command(["sbatch", *options, str(batch_file)], settings, user)

    def script(self) -> Iterator[str]:
        """Yields what `run` does, as lines for a shell."""
        drained = self._nodes.drained
        yield from map(str, (*self._prepare, self._submit))
        if drained:
            yield "# When no other job is left on the nodes:"
            yield from (str(scontrol.resume(node)) for node in drained)
            yield "# When the job has started:"
            yield from (str(scontrol.drain(node, state.reason)) for node, state in drained.items())
            yield "# When the job has ended:"
            yield str(scontrol.delete_reservation(self.name))

    def run(self) -> Path:
        """Returns the run folder once the job has ended. However this ends, no job and no reservation are left."""
        with self._undone_afterwards() as tell_guardian:
            for command in self._prepare:
                command.run()
            job = self._submit.run().strip().partition(";")[0]
            log.info("submitted job %s on %s; its log is %s", job, fold_hosts(self._nodes.all), self.log)
            if self._nodes.drained:
                self._wait("for other jobs to leave the nodes", self._wait_seconds, self._nodes_are_free)
                self._are_open = True
                tell_guardian(_OPEN)
                for node in self._nodes.drained:
                    scontrol.resume(node).run()
            self._wait("for the job to start", _START_SECONDS if self._are_open else self._wait_seconds, self._started)
            self._drain_again()
            tell_guardian(_CLOSED)
            self._wait("for the job to end", math.inf, lambda: not squeue.job_named(self.name))
        return self._results / job

    def _nodes_are_free(self) -> bool:
        if not squeue.job_named(self.name):
            raise _GaveUp("the job has left the queue before it started", "Run the retest again.")
        self._refuse_changed_nodes()
        return not squeue.has_jobs_on(self._nodes.all)

    def _started(self) -> bool:
        if (job := squeue.job_named(self.name)) and job.state == "PENDING":
            self._refuse_changed_nodes()
            return False
        return True

    def _refuse_changed_nodes(self) -> None:
        states = scontrol.states()
        for node in self._nodes.all:
            before = self._nodes.drained[node].reason if node in self._nodes.drained and not self._are_open else ""
            if (now := states[node].reason if node in states else "it is gone") != before:
                what = f"taken out of service ({now})" if now else "resumed"
                raise _GaveUp(f"{node} was {what} before the job started", "To retest only some nodes, give --nodes.")

    def _wait(self, what: str, seconds: float, is_over: Callable[[], bool]) -> None:
        log.info("waiting %s", what, extra={"activity": True})
        deadline = time.monotonic() + seconds
        while not _patiently(is_over):
            if time.monotonic() > deadline:
                reason = f" (Slurm's reason: {job.reason})" if (job := squeue.job_named(self.name)) else ""
                raise SetupError(f"gave up waiting {what} after {seconds:g} s{reason}", "Try later, or raise --wait.")
            time.sleep(_POLL_SECONDS)

    def _drain_again(self) -> None:
        """A running job goes on, and no other can follow it. A hook's newer reason replaces only one of ours."""
        states = _patiently(scontrol.states) if self._are_open else {}
        for node, before in self._nodes.drained.items():
            if node in states and not (states[node].reason and reasons.is_ours(before.reason)):
                _patiently(scontrol.drain(node, before.reason).run)
        self._are_open = False

    def _undo(self) -> None:
        self._drain_again()  # This comes first, as only the reservation keeps jobs off until then.
        _patiently(self._cancel)
        if self._nodes.drained:
            _patiently(self._delete_reservation)

    def _cancel(self) -> None:
        if squeue.job_named(self.name):
            Command(["scancel", f"--name={self.name}"]).run()

    def _delete_reservation(self) -> None:
        if scontrol.has_reservation(self.name):
            scontrol.delete_reservation(self.name).run()  # Slurm refuses while the job is still ending.

    @contextlib.contextmanager
    def _undone_afterwards(self) -> Iterator[Callable[[bytes], object]]:
        """If this process is killed, a guardian process undoes its changes."""
        news, outlet = os.pipe()
        if os.fork() == 0:
            try:
                os.close(outlet)
                self._guard(news)
            finally:
                os._exit(0)
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(os.close, news)  # While it is open, writing works even if the guardian is gone.
            cleanup.callback(os.close, outlet)
            cleanup.enter_context(processes.on_ending_signals(signal.default_int_handler))
            try:
                yield lambda message: os.write(outlet, message)
            finally:
                self._undo()
                os.write(outlet, _DONE)

    def _guard(self, news: int) -> None:
        os.setsid()
        for number in processes.ENDING_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        for stream in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), stream)
        last = b""
        while message := os.read(news, 1):
            last = message
        if last != _DONE:
            self._are_open = last == _OPEN
            time.sleep(_POLL_SECONDS)  # A command of the killed process may still be on its way to Slurm.
            self._undo()


class _GaveUp(SetupError):
    """Unlike an error of a command, this does not pass if one waits."""


def _patiently(call: Callable[[], T]) -> T:
    """Rides out a restart of slurmctld."""
    deadline = time.monotonic() + _OUTAGE_SECONDS
    while True:
        try:
            return call()
        except SetupError as error:
            if isinstance(error, _GaveUp) or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def image_file() -> Path | None:
    """Returns the image that the batch file will use, if that is a file."""
    image = os.environ.get("DOCKER_IMAGE") or "gpu-probe.sqsh"
    is_a_file = image.startswith(("/", ".")) or image.endswith((".sqsh", ".sif"))
    return Path(image).absolute() if is_a_file and os.environ.get("CONTAINER_RUNTIME") != "none" else None


def _absolute_image() -> dict[str, str]:
    """The job starts in the results folder, which all nodes have."""
    return {"DOCKER_IMAGE": str(image)} if (image := image_file()) and image.exists() else {}
