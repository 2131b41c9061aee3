"""Reads the summary that torchrun prints when a rank fails. It is what ties a rank's number to a host."""

import re
from typing import NamedTuple

from gpu_probe._explain.text import Line

_FIELD = re.compile(r"\b(host|rank|exitcode) +: ([\w.-]{1,253})")
_MOST_OPEN = 4096


class Failure(NamedTuple):
    line: int
    """The number of the line that names the host."""
    host: str
    rank: str = ""
    exit_code: str = ""
    is_root_cause: bool = False


class Summaries:
    """Several nodes can print their summaries at once, each under its own label."""

    def __init__(self) -> None:
        self._at_root_cause: set[str | None] = set()
        self._open: dict[str | None, Failure] = {}

    def feed(self, line: Line) -> Failure | None:
        """Returns a failure at the last line that is needed of it."""
        speaker = line.speaker
        if "Root Cause (first observed" in line.text and len(self._at_root_cause) < _MOST_OPEN:
            self._at_root_cause.add(speaker)
        if " : " not in line.text or not (match := _FIELD.search(line.text, 0, 500)):
            return None
        field, value = match.groups()
        if field == "host" and (speaker in self._open or len(self._open) < _MOST_OPEN):
            self._open[speaker] = Failure(line.number, value, is_root_cause=speaker in self._at_root_cause)
            self._at_root_cause.discard(speaker)
        elif field == "rank" and speaker in self._open:
            self._open[speaker] = self._open[speaker]._replace(rank=value)
        elif field == "exitcode" and speaker in self._open:
            return self._open.pop(speaker)._replace(exit_code=value)
        return None

    def unfinished(self) -> list[Failure]:
        """Returns those at which the file breaks off."""
        return [each._replace(rank=each.rank or "unknown", exit_code="unknown") for each in self._open.values()]
