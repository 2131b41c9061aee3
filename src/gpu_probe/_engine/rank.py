"""Runs one training rank under a supervisor."""

import contextlib
import os
import socket
import sys
from typing import NoReturn

from gpu_probe._engine import worker
from gpu_probe._engine.channel import Channel, Hello


def run(address: str) -> NoReturn:
    connection = socket.socket(socket.AF_UNIX)
    connection.connect(address)
    channel, rank = Channel(connection), int(os.environ["RANK"])
    channel.send(Hello(int(os.environ["LOCAL_RANK"]), rank, os.getpid()))
    for outcome in worker.serve(channel, rank):
        if outcome.state != "done":
            print(outcome.trace, end="", file=sys.stderr)
            leave(1)
    destroy_process_group()
    leave(0)


def leave(code: int) -> NoReturn:
    """Exits at once, because a broken process group can hang in its destructor."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(code)


def destroy_process_group() -> None:
    from gpu_probe._checks.workloads import group

    with contextlib.suppress(RuntimeError):  # All results are recorded, and a peer may be gone by now.
        group.leave()
