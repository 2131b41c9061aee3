"""Starts processes, and terminates each with all that it has started. One that survives SIGKILL is abandoned."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from gpu_probe._platform import files
from gpu_probe._platform.capture import Capture

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
SIGNAL_LAG_SECONDS = 1
"""Slurm signals a job's processes one by one. This is how much later than a child its parent may get the signal."""

_GRACE_SECONDS = 2
_STEPS_OF_THE_LAG = 16
_TEARDOWN_SECONDS = 10  # A healthy driver can take seconds to free a killed process's memory.


class ProcessTree:
    """A process that leads a session, and all that it has started."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._members: set[psutil.Process] = set()
        self.adopt(pid)

    def adopt(self, pid: int) -> None:
        """Counts `pid` as a member of the tree from now on, even if it is orphaned in another session."""
        with contextlib.suppress(psutil.Error):
            self._members.add(psutil.Process(pid))

    def living(self) -> set[psutil.Process]:
        self._members = _with_descendants(self._members | _session_members(self.pid))
        return self._members

    def environments(self) -> Iterator[tuple[dict[str, str], float]]:
        """Yields the environment of each process, and the seconds since it started."""
        for process in self.living():
            with contextlib.suppress(psutil.Error):
                yield process.environ(), time.time() - process.create_time()


class Child(ProcessTree):
    """A child of this process, whose output is kept in a file. None in `env` unsets a variable."""

    def __init__(
        self,
        command: Sequence[str],
        env: Mapping[str, str | None],
        output: Path,
        pass_fds: Sequence[int] = (),
        stdout: IO[bytes] | None = None,
    ) -> None:
        """With `stdout`, only the standard error goes to `output`."""
        self._output, self._capture = output, Capture(output)
        with os.fdopen(self._capture.inlet, "wb") as sink:
            self._popen = subprocess.Popen(
                command,
                env={name: value for name, value in {**os.environ, **env}.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=stdout or sink,
                stderr=sink,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        super().__init__(self._popen.pid)

    def exit_code(self) -> int | None:
        return self._popen.poll()

    def output_tail(self, size: int = 4000) -> str:
        """Returns the end of what the process tree has printed so far."""
        self._capture.catch_up()
        return files.read_tail(self._output, size)

    def how_it_ended(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._popen.wait(_GRACE_SECONDS)
        code = self.exit_code()
        if code is None:
            return "stopped answering"
        return f"exited with code {code}" if code >= 0 else f"was killed by signal {-code} ({signal.strsignal(-code)})"

    def living(self) -> set[psutil.Process]:
        self.exit_code()  # This reaps the child.
        if not (members := super().living()):
            self._capture.catch_up()  # The caller may be about to exit, and the output must be stored first.
        return members


def stop(children: Iterable[ProcessTree]) -> set[ProcessTree]:
    """Sends SIGTERM and then SIGKILL. Returns the trees that survive both, as a process stuck in the driver does."""
    remaining = set(children)
    # A stopped process acts on SIGTERM only once it is continued.
    for signals, timeout_seconds in (
        ((signal.SIGTERM, signal.SIGCONT), _GRACE_SECONDS),
        ((signal.SIGKILL,), _TEARDOWN_SECONDS),
    ):
        signalled: set[psutil.Process] = set()
        deadline = time.monotonic() + timeout_seconds
        while remaining and time.monotonic() < deadline:
            trees = {child: child.living() for child in remaining}
            remaining = {child for child, members in trees.items() if members}
            fresh = set().union(*trees.values()) - signalled
            _send(fresh, *signals)
            signalled |= fresh
            time.sleep(0.02 if remaining else 0)
    return remaining


@contextlib.contextmanager
def on_ending_signals(handler: Callable[[int, Any], object]) -> Iterator[None]:
    """An ignored signal stays ignored, as under nohup."""
    with contextlib.ExitStack() as restore:
        for number in ENDING_SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:
                restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def wait_for_own_signal(
    has_come: Callable[[], object] = lambda: False, sleep: Callable[[float], None] = time.sleep
) -> None:
    """Call this before blaming a child for its end, which may be the end of the whole job.

    The exit code does not tell: a script whose own child was signalled can exit with any code.
    A process that has no handler for the signal dies here, and so reports nothing.
    """
    for _ in range(_STEPS_OF_THE_LAG):
        if has_come():
            return
        sleep(SIGNAL_LAG_SECONDS / _STEPS_OF_THE_LAG)


def wait_until_orphaned(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.5)


def kill_own_process_tree() -> None:
    """Ends this process and all that it started. It must lead its session, or be one of torchrun's."""
    me = psutil.Process()
    _send(_with_descendants({me} | _session_members(me.pid)) - {me}, signal.SIGKILL)
    os._exit(1)


def _send(processes: Iterable[psutil.Process], *signals: int) -> None:
    for process in processes:
        for number in signals:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def _session_members(leader: int) -> set[psutil.Process]:
    members = set()
    for pid in psutil.pids():
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader:
                members.add(psutil.Process(pid))
    return members


def _with_descendants(roots: set[psutil.Process]) -> set[psutil.Process]:
    members = set(roots)
    for process in roots:
        with contextlib.suppress(psutil.Error):
            members.update(process.children(recursive=True))
    return set(filter(_is_alive, members))


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose other threads are stuck in the driver shows as a zombie too, and still holds its GPU.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
