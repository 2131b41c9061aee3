"""Handles closed, broken or full standard streams, so that they cannot stop a command or change its verdict."""

import codecs
import contextlib
import errno
import io
import os
import select
import sys
from collections.abc import Iterator
from typing import Any, TextIO


class Outlet(io.RawIOBase):
    """An output stream that records its first error, and discards all later output."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self.error: OSError | None = None

    @property
    def has_no_reader(self) -> bool:
        """Whether the reader is gone. Unlike with a full disk, nobody can then mistake partial output for all of it."""
        return bool(self.error and self.error.errno in (errno.EPIPE, errno.EBADF, errno.ECONNRESET))

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        while not self.error:
            try:
                return os.write(self._descriptor, data)
            except BlockingIOError:  # Another user of the pipe has made it non-blocking.
                select.select([], [self._descriptor], [])
            except OSError as error:
                self.error = error
        return len(data)


@contextlib.contextmanager
def made_safe() -> Iterator[Outlet]:
    """Wraps stdout and stderr, unless a caller has replaced them, and yields the raw stream under stdout."""
    # Otherwise a socket or a record file could get a closed stream's descriptor, and receive its output.
    while (spare := os.open(os.devnull, os.O_RDONLY)) <= 2:
        os.set_inheritable(spare, True)
    os.close(spare)
    results = Outlet(1)
    with contextlib.ExitStack() as undo:
        if sys.stdout is sys.__stdout__:
            undo.callback(undo.enter_context(contextlib.redirect_stdout(_text(results, "surrogateescape"))).flush)
        if sys.stderr is sys.__stderr__:
            undo.callback(undo.enter_context(contextlib.redirect_stderr(_text(Outlet(2), "backslashreplace"))).flush)
        yield results


def _text(outlet: Outlet, errors: str) -> TextIO:
    """Wraps the stream in the file system's encoding, so that a printed path can be used as it is."""
    encoding = codecs.lookup(sys.getfilesystemencoding()).name
    return io.TextIOWrapper(
        io.BufferedWriter(outlet), "utf-8" if encoding == "ascii" else encoding, errors, line_buffering=True
    )
