"""Shows progress on stderr: a live line on a terminal, and plain timestamped lines anywhere else."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator

from gpu_probe._platform import host
from gpu_probe._report.words import printable


class _PlainLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {host.node_name()} {record.getMessage()}")


class _LiveLine(logging.Handler):
    """A record marked as `activity` becomes the spinner's text. Any other ends the spinner and is printed."""

    def __init__(self) -> None:
        from rich.console import Console
        from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

        super().__init__()
        columns = SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn()
        self._progress = Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False)
        self._task = self._progress.add_task("")

    def emit(self, record: logging.LogRecord) -> None:
        text = printable(record.getMessage())
        if getattr(record, "activity", False):
            self._progress.reset(self._task, description=text)
            self._progress.start()
        else:
            self.flush()
            self._progress.console.print(text, markup=False, highlight=False, emoji=False, style="dim")

    def flush(self) -> None:
        if self._progress.live.is_started:
            self._progress.stop()


@contextlib.contextmanager
def shown() -> Iterator[None]:
    logger = logging.getLogger("gpu_probe")
    handler: logging.Handler
    if sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        handler = _LiveLine()
    else:
        handler = logging.StreamHandler()
        handler.setFormatter(_PlainLines())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        handler.flush()
        logger.removeHandler(handler)


def pause() -> None:
    """Clears the live line, before results are printed."""
    for handler in logging.getLogger("gpu_probe").handlers:
        handler.flush()
