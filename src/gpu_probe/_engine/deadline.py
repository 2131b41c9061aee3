"""Keeps the time limits of running workers, by a clock that the tests can replace."""

import math
from typing import Protocol

GRACE_SECONDS = 2
"""When a check is given up, messages that are already on their way get this long to arrive."""


class Clock(Protocol):
    """The part of the `time` module that the engine uses. A supervisor's clock leaves out the time of a suspension."""

    def monotonic(self) -> float: ...

    def sleep(self, seconds: float, /) -> None: ...


class Deadline:
    """Passes after `seconds` in all, or after `progress_timeout` seconds without progress, whichever comes first."""

    def __init__(self, clock: Clock, seconds: float = math.inf, progress_timeout: float = math.inf) -> None:
        self._clock, self.seconds, self.progress_timeout = clock, seconds, progress_timeout
        self._end, self._last_progress = clock.monotonic() + seconds, clock.monotonic()
        self.is_in_grace = False

    def note_progress(self) -> None:
        if not self.is_in_grace:
            self._last_progress = self._clock.monotonic()

    def start_grace(self) -> None:
        """Makes the deadline pass `GRACE_SECONDS` from now, even if it would have passed sooner."""
        self._end, self._last_progress, self.is_in_grace = self._clock.monotonic() + GRACE_SECONDS, math.inf, True

    def shorten(self) -> None:
        """Makes the deadline pass `GRACE_SECONDS` from now at the latest."""
        self._end = min(self._end, self._clock.monotonic() + GRACE_SECONDS)

    def has_passed(self) -> bool:
        return self._clock.monotonic() >= min(self._end, self._last_progress + self.progress_timeout)

    def describe(self) -> str:
        """Says which of the two limits was missed."""
        if self._end <= self._last_progress + self.progress_timeout:
            return f"the check did not end within its {self.seconds:g} s"
        return f"the check made no progress for {self.progress_timeout:g} s"
