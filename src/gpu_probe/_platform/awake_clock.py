"""A clock that stands still while this process is stopped, as it is in a job that Slurm has suspended."""

import contextlib
import threading
import time
from collections.abc import Iterator

_TICK_SECONDS = 0.5
_SHORTEST_PAUSE = 3  # A shorter gap between two ticks can come from a busy CPU.


class AwakeClock:
    sleep = staticmethod(time.sleep)

    def __init__(self) -> None:
        self._paused, self._last_tick, self._lock = 0.0, time.monotonic(), threading.Lock()

    def monotonic(self) -> float:
        with self._lock:
            now = time.monotonic()
            if now - self._last_tick > _SHORTEST_PAUSE:
                self._paused += now - self._last_tick
            self._last_tick = now
            return now - self._paused

    def paused_seconds(self) -> float:
        self.monotonic()
        return self._paused


@contextlib.contextmanager
def running() -> Iterator[AwakeClock]:
    """A thread keeps the clock going while the caller is busy or blocked. Only a pause stops both."""
    clock, is_over = AwakeClock(), threading.Event()

    def tick() -> None:
        while not is_over.wait(_TICK_SECONDS):
            clock.monotonic()

    threading.Thread(target=tick, daemon=True).start()
    try:
        yield clock
    finally:
        is_over.set()
