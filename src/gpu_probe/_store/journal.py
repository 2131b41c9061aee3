"""Appends one node's records of one stage."""

import os
import socket
import time

import msgspec

from gpu_probe import __version__
from gpu_probe._model.errors import StorageError, UsageError
from gpu_probe._model.records import Alive, Began, Ended, Outcome, Record, Stage
from gpu_probe._parsers import error_text
from gpu_probe._platform import host, storage_access
from gpu_probe._store.checksums import Sealer
from gpu_probe._store.run_folder import Attempt

_LONGEST_QUIET_SECONDS = 10


class Journal:
    def __init__(self, attempt: Attempt, stage: Stage, node: str, writer: str = "") -> None:
        self.attempt, self.stage, self.node = attempt, stage, node
        self.records: list[Record] = []
        self.longest_quiet = min(_LONGEST_QUIET_SECONDS, attempt.manifest.config.timeouts.silence / 4)
        self._path = attempt.record_path(stage, node, writer)
        self._written_at, self._sealer = time.monotonic(), Sealer()
        try:
            with storage_access.to(self._path):
                self._path.touch(exist_ok=False)
        except FileExistsError:
            raise UsageError(f"another process is writing {self._path}: start one task per node") from None
        except OSError as error:
            raise StorageError(self._path, error) from None

    def begin(self) -> None:
        began = Began(hostname=socket.gethostname(), version=__version__, cpus=host.usable_cpus(), pid=os.getpid())
        self.write(msgspec.structs.replace(began, variables=host.recorded_variables()))

    def write(self, record: Record) -> None:
        stamp = {"attempt": self.attempt.manifest.attempt, "node": self.node, "stage": self.stage}
        record = error_text.classified(record) if isinstance(record, Outcome) else record
        record = msgspec.structs.replace(record, **stamp, time=round(time.time(), 3))
        try:
            with storage_access.to(self._path), self._path.open("ab") as file:
                file.write(self._sealer.line(msgspec.json.encode(record)))
                file.flush()
                os.fsync(file.fileno())  # The node may be about to crash, and other nodes read this file.
        except OSError as error:
            raise StorageError(self._path, error) from None
        self.records.append(record)
        self._written_at = time.monotonic()

    def beat(self) -> None:
        if time.monotonic() - self._written_at >= self.longest_quiet:
            self.write(Alive())

    def end(self, abandoned: int = 0) -> None:
        self.write(Ended(lines=len(self.records), abandoned=abandoned))
