"""Parses the summary that torchrun prints when a rank fails, which gives the host of that rank."""

import re
from typing import NamedTuple

from gpu_probe._explain.text import Line

_FIELD = re.compile(r"\b(host|rank|exitcode) +: ([\w.-]{1,253})")
_MAX_OPEN = 4096


class Failure(NamedTuple):
    line: int
    """The number of the line that names the host."""
    host: str
    rank: str = ""
    exit_code: str = ""
    is_root_cause: bool = False


class Summaries:
    """Parses failure summaries. Several nodes can print theirs at once, each under its own label."""

    def __init__(self) -> None:
        self._at_root_cause: set[str | None] = set()
        self._open: dict[str | None, Failure] = {}

    def feed(self, line: Line) -> Failure | None:
        """Returns a failure once its last needed line, the exit code, has been read."""
        source = line.source
        if "Root Cause (first observed" in line.text and len(self._at_root_cause) < _MAX_OPEN:
            self._at_root_cause.add(source)
        if " : " not in line.text or not (match := _FIELD.search(line.text, 0, 500)):
            return None
        field, value = match.groups()
        if field == "host" and (source in self._open or len(self._open) < _MAX_OPEN):
            self._open[source] = Failure(line.number, value, is_root_cause=source in self._at_root_cause)
            self._at_root_cause.discard(source)
        elif field == "rank" and source in self._open:
            self._open[source] = self._open[source]._replace(rank=value)
        elif field == "exitcode" and source in self._open:
            return self._open.pop(source)._replace(exit_code=value)
        return None

    def unfinished(self) -> list[Failure]:
        """Returns the failures whose summaries are truncated by the end of the file."""
        return [
            failure._replace(rank=failure.rank or "unknown", exit_code="unknown") for failure in self._open.values()
        ]
