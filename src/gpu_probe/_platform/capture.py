"""Saves a process's output in a file of bounded size, however much the process prints."""

import contextlib
import os
import select
import threading
import time
from pathlib import Path

from gpu_probe._platform import storage_access

_HEAD_BYTES, _TAIL_BYTES = 16 << 20, 128 << 10
_READ_BYTES = 1 << 20  # All that a pipe can hold.
_SAVE_SECONDS = 1
MAX_BYTES = _HEAD_BYTES + 2 * _TAIL_BYTES
_GAP = b"\n[gpu-probe: the output is too long, so only its start and its end are kept]\n"


class Capture:
    """Appends a process's output to `path`. If the disk is full, the output is lost but the process runs on."""

    def __init__(self, path: Path, named_pipe: Path | None = None) -> None:
        """`named_pipe` is created for a process that opens its output by name."""
        with storage_access.to(path):
            try:
                self._file = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
            except OSError:
                self._file = os.open(os.devnull, os.O_WRONLY)
            self._size = min(os.fstat(self._file).st_size, _HEAD_BYTES)
        self._source, self.inlet = _open_named_pipe(named_pipe) if named_pipe else os.pipe()
        """`inlet` is the end of the pipe that the process writes to. The caller closes it."""
        os.set_blocking(self._source, False)
        self._tail, self._is_saved, self._is_open = b"", True, True
        self._lock = threading.Lock()
        threading.Thread(target=self._follow, daemon=True).start()

    def catch_up(self) -> None:
        """Writes all output so far to the file, unless the storage has stalled."""
        if self._lock.acquire(timeout=_SAVE_SECONDS):
            try:
                if self._is_open:
                    self._read_chunk()
                    self._save_tail()
            finally:
                self._lock.release()

    def _follow(self) -> None:
        poller, due = select.poll(), 0.0
        poller.register(self._source, select.POLLIN)
        while self._is_open:
            poller.poll(1000 * _SAVE_SECONDS)
            with self._lock:
                self._is_open = self._read_chunk()
                if not self._is_open or time.monotonic() >= due:
                    self._save_tail()
                    due = time.monotonic() + _SAVE_SECONDS
        for descriptor in (self._source, self._file):
            with contextlib.suppress(OSError):  # NFS reports a full disk only on close.
                os.close(descriptor)

    def _read_chunk(self) -> bool:
        """Reads one chunk from the pipe, and returns whether more may come."""
        try:
            chunk = os.read(self._source, _READ_BYTES)
        except BlockingIOError:
            return True
        room = _HEAD_BYTES - self._size
        if head := chunk[:room]:
            with contextlib.suppress(OSError):
                self._size += os.pwrite(self._file, head, self._size)
        if rest := chunk[room:]:
            self._tail, self._is_saved = (self._tail + rest)[-_TAIL_BYTES:], False
        return bool(chunk)

    def _save_tail(self) -> None:
        if not self._is_saved:
            self._is_saved = True
            with contextlib.suppress(OSError):
                os.ftruncate(self._file, self._size + os.pwrite(self._file, _GAP + self._tail, self._size))


def _open_named_pipe(path: Path) -> tuple[int, int]:
    os.mkfifo(path, 0o600)
    return os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)
