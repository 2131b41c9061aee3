"""Processes that can be ended with all that they started, or abandoned when they will not die."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import psutil

from gpu_probe._platform import files
from gpu_probe._platform.capture import Capture

_GRACE_SECONDS = 2
_TEARDOWN_SECONDS = 10  # A healthy driver can take seconds to free a killed process's memory.


class ProcessTree:
    """A process that leads a session, and all that it has started."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._family: set[psutil.Process] = set()
        self.adopt(pid)

    def adopt(self, pid: int) -> None:
        """Counts `pid` as one of the family from now on, even if it is orphaned in another session."""
        with contextlib.suppress(psutil.Error):
            self._family.add(psutil.Process(pid))

    def living(self) -> set[psutil.Process]:
        self._family = _with_descendants(self._family | _session_members(self.pid))
        return self._family

    def environments(self) -> Iterator[tuple[dict[str, str], float]]:
        """Of each process, with the seconds since it started."""
        for process in self.living():
            with contextlib.suppress(psutil.Error):
                yield process.environ(), time.time() - process.create_time()


class Child(ProcessTree):
    """One of this process's own, with its output kept in a file. None in `env` unsets a variable."""

    def __init__(
        self, command: Sequence[str], env: Mapping[str, str | None], output: Path, pass_fds: Sequence[int] = ()
    ) -> None:
        self._output, self._capture = output, Capture(output)
        with os.fdopen(self._capture.inlet, "wb") as sink:
            self._popen = subprocess.Popen(
                command,
                env={name: value for name, value in {**os.environ, **env}.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=sink,
                pass_fds=pass_fds,
                start_new_session=True,
            )
        super().__init__(self._popen.pid)

    def exit_code(self) -> int | None:
        return self._popen.poll()

    def output_tail(self, size: int = 4000) -> str:
        """The end of what the family has printed so far."""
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
        self.exit_code()  # Reaps it.
        if not (family := super().living()):
            self._capture.catch_up()  # This process may be about to end too.
        return family


def stop(children: Iterable[ProcessTree]) -> set[ProcessTree]:
    """TERM, then KILL. Returns the children that are abandoned: a process stuck in the driver outlives both."""
    remaining = set(children)
    # A stopped process acts on TERM only once it is continued.
    for signals, timeout_seconds in (
        ((signal.SIGTERM, signal.SIGCONT), _GRACE_SECONDS),
        ((signal.SIGKILL,), _TEARDOWN_SECONDS),
    ):
        signalled: set[psutil.Process] = set()
        deadline = time.monotonic() + timeout_seconds
        while remaining and time.monotonic() < deadline:
            families = {child: child.living() for child in remaining}
            remaining = {child for child, family in families.items() if family}
            fresh = set().union(*families.values()) - signalled
            _send(fresh, *signals)
            signalled |= fresh
            time.sleep(0.02 if remaining else 0)
    return remaining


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
    family = set(roots)
    for process in roots:
        with contextlib.suppress(psutil.Error):
            family.update(process.children(recursive=True))
    return set(filter(_is_alive, family))


def _is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose other threads are stuck in the driver shows as a zombie too, and still holds its GPU.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    except psutil.Error:
        return False
