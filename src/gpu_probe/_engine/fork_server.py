"""Imports torch once, and forks the fabric stage's ranks from that.

Each round gets fresh ranks: NCCL reads its settings once a process, and one that hangs can only be killed.
This process must never touch CUDA, which does not survive a fork.
"""

import contextlib
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable

from gpu_probe._engine import worker
from gpu_probe._engine.channel import Channel, Hello, Listening
from gpu_probe._platform import imports, processes

STORE, NO_LOCAL_RANK = -2, -1
_ORDER_BYTES = 2


def order(nursery: socket.socket, local_rank: int, channel: socket.socket) -> None:
    """Asks for a process that serves `channel`."""
    with contextlib.suppress(ConnectionError):  # The channel's end tells of a dead nursery.
        socket.send_fds(nursery, [local_rank.to_bytes(_ORDER_BYTES, "big", signed=True)], [channel.fileno()])


def main(descriptor: int, at_birth: Callable[[int], None] = lambda local_rank: None) -> None:
    orders = socket.socket(fileno=descriptor)
    with contextlib.suppress(Exception):  # The store will meet the same trouble, and report it.
        imports.quickly("gpu_probe._checks.fabric.workloads.features")
    with contextlib.suppress(ValueError, OSError):  # The store has a socket for every rank.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while (message := socket.recv_fds(orders, _ORDER_BYTES, 1))[0]:
        with socket.socket(fileno=message[1][0]) as connection:
            if os.fork() == 0:
                try:
                    orders.close()
                    _live(int.from_bytes(message[0], "big", signed=True), Channel(connection), at_birth)
                finally:
                    os._exit(1)
    processes.kill_own_process_tree()


def _live(local_rank: int, channel: Channel, at_birth: Callable[[int], None]) -> None:
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    channel.send(Hello(local_rank, local_rank, os.getpid()))
    if local_rank == STORE:
        _keep_the_store(channel)
    else:
        at_birth(local_rank)
        for _ in worker.serve(channel):
            pass


def _keep_the_store(channel: Channel) -> None:
    try:
        from gpu_probe._checks.fabric.workloads import rendezvous

        store = rendezvous.open_store()
        channel.send(Listening(store.port))
    except Exception as error:
        channel.send(worker.outcome_of(error, ""))
    channel.receive()  # Until the supervisor is gone.


if __name__ == "__main__":
    main(int(sys.argv[1]))
