"""JSON lines over a local socket, between the supervisor and one worker or rank."""

import contextlib
import socket

import msgspec

from gpu_probe._model.records import Outcome, Reading
from gpu_probe._model.task import Task


class Hello(msgspec.Struct, frozen=True, tag_field="kind", tag="hello"):
    """A rank's first words, since another process started it and not the supervisor."""

    local_rank: int
    rank: int
    pid: int


class Request(msgspec.Struct, frozen=True, tag_field="kind", tag="request"):
    task: Task
    stack_file: str
    """Where to write the stack on SIGUSR1 or SIGTERM."""
    progress_file: str = ""
    """For a training rank."""
    is_last: bool = False
    env: dict[str, str] = {}
    """For a process that was forked, and so could not be started with them."""


class Listening(msgspec.Struct, frozen=True, tag_field="kind", tag="listening"):
    """The node's store is open."""

    port: int


Message = Hello | Listening | Request | Reading | Outcome
_MESSAGE = msgspec.json.Decoder(Message)


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        self._socket = connection
        self._partial = b""

    def fileno(self) -> int:
        return self._socket.fileno()

    def send(self, message: Message) -> None:
        with contextlib.suppress(ConnectionError):  # `receive` tells of a dead peer.
            self._socket.sendall(msgspec.json.encode(message) + b"\n")

    def receive(self) -> list[Message] | None:
        """The messages that one read completes, or None once the other end is gone."""
        try:
            chunk = self._socket.recv(1 << 20)
        except ConnectionError:
            return None
        *lines, self._partial = (self._partial + chunk).split(b"\n")
        return [_MESSAGE.decode(line) for line in lines] if chunk else None

    def close(self) -> None:
        self._socket.close()
