"""Imports torch once, and forks the fabric stage's ranks from that process.

Each round gets new ranks, because NCCL reads its settings once per process, and a rank that hangs can only be killed.
This process must never touch CUDA, which does not survive a fork.
"""

import contextlib
import os
import resource
import signal
import socket
import sys

from gpu_probe._engine import worker
from gpu_probe._engine.channel import Channel, Hello, Listening
from gpu_probe._platform import imports, processes

STORE, NO_LOCAL_RANK = -2, -1
"""The roles of a forked process that is no rank: it holds the node's TCPStore, or it uses several GPUs."""
_ROLE_BYTES = 2


def request_fork(server: socket.socket, role: int, channel: socket.socket) -> None:
    """Asks for a process that serves `channel`. Its `role` is a local rank, `STORE` or `NO_LOCAL_RANK`."""
    with contextlib.suppress(ConnectionError):  # If the fork server is dead, the channel closes and so reports it.
        socket.send_fds(server, [role.to_bytes(_ROLE_BYTES, "big", signed=True)], [channel.fileno()])


def main(descriptor: int) -> None:
    requests = socket.socket(fileno=descriptor)
    with contextlib.suppress(Exception):  # The store's process will get the same error, and report it.
        imports.import_without_gc("gpu_probe._checks.fabric.workloads.features")
    with contextlib.suppress(ValueError, OSError):  # The store needs a socket for every rank.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (message := socket.recv_fds(requests, _ROLE_BYTES, 1))[0]:
        with socket.socket(fileno=message[1][0]) as connection:
            if os.fork() == 0:
                try:
                    requests.close()
                    _run_child(int.from_bytes(message[0], "big", signed=True), Channel(connection))
                finally:
                    os._exit(1)
    processes.kill_own_process_tree()


def _run_child(role: int, channel: Channel) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel.send(Hello(role, role, os.getpid()))
    if role == STORE:
        _hold_store(channel)
    else:
        for _ in worker.serve(channel):
            pass


def _hold_store(channel: Channel) -> None:
    try:
        from gpu_probe._checks.fabric.workloads import rendezvous

        store = rendezvous.open_store()
        channel.send(Listening(store.port))
    except Exception as error:
        channel.send(worker.outcome_of(error, ""))
    channel.receive()  # This blocks until the supervisor is gone.


if __name__ == "__main__":
    main(int(sys.argv[1]))
