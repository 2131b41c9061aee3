"""Starts, polls, signals and kills the supervisor's processes. The tests replace this with one that has none."""

import contextlib
import os
import select
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpu_probe._engine import fork_server
from gpu_probe._engine.channel import Channel
from gpu_probe._platform import processes

Env = Mapping[str, str | None]
"""Variables for a new process. None unsets one."""


class Transport:
    start = processes.Child
    adopt = processes.ProcessTree
    terminate = staticmethod(processes.stop)

    def spawn(self, module: str, arguments: Sequence[str], env: Env, output: Path) -> tuple[processes.Child, Channel]:
        """Starts one of the engine's modules. Its first argument is the descriptor of its end of the channel."""
        ours, theirs = socket.socketpair()
        with theirs:
            command = [sys.executable, "-m", module, str(theirs.fileno()), *arguments]
            return processes.Child(command, env, output, [theirs.fileno()]), Channel(ours)

    def fork(self, server: Channel, role: int) -> Channel:
        ours, theirs = socket.socketpair()
        with theirs:
            fork_server.request_fork(server.socket, role, theirs)
        return Channel(ours)

    def listen(self, address: Path, backlog: int) -> socket.socket:
        return socket.create_server(str(address), family=socket.AF_UNIX, backlog=backlog)

    def accept(self, listener: socket.socket) -> Channel:
        return Channel(listener.accept()[0])

    def poll(self, sources: Sequence[Any], seconds: float) -> list[Any]:
        """Returns the channels and listeners that can be read, as soon as there is one or after `seconds`."""
        return select.select(sources, [], [], seconds)[0]

    def request_stack(self, pid: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGUSR1)
