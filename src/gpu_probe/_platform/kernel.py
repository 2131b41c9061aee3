"""Reads the kernel log from /dev/kmsg."""

import os
import time
from collections.abc import Iterator
from types import TracebackType

from gpu_probe._platform import host

_LONGEST_RECORD = 8192


class KernelLog:
    """An open kernel log. Opening raises OSError if it is unreadable. Each `lines` call continues from the last."""

    def __init__(self) -> None:
        self._file = os.open(host.system_path("dev/kmsg"), os.O_RDONLY | os.O_NONBLOCK)
        self._partial = b""

    def __enter__(self) -> "KernelLog":
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        os.close(self._file)

    def skip_to_end(self) -> None:
        os.lseek(self._file, 0, os.SEEK_END)

    def lines(self) -> Iterator[str]:
        while True:
            try:
                chunk = os.read(self._file, _LONGEST_RECORD)
            except BrokenPipeError:  # Records were overwritten; the next read gives the oldest that is left.
                continue
            except BlockingIOError:
                return
            if not chunk:
                return
            *lines, self._partial = (self._partial + chunk).split(b"\n")
            yield from (line.decode(errors="replace") for line in lines)


def uptime() -> float:
    """Returns the seconds since boot, on nearly the same clock as the log's timestamps."""
    return time.monotonic()
