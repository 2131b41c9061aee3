"""Times work by the device's own clock."""

import time

import torch


class Mark:
    """The moment at which the device finishes all work that has been queued so far."""

    def __init__(self, device: torch.device) -> None:
        self._event = torch.cuda.Event(enable_timing=True, blocking=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()
        elif device.type == "mps":
            torch.mps.synchronize()
        self._time = time.perf_counter()

    def ran_dry(self) -> bool:
        """Returns whether a GPU has already reached this mark, and so has emptied its queue."""
        return bool(self._event and self._event.query())

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        """Waits for the device to reach this mark, and returns the seconds since `earlier`."""
        if not self._event or not earlier._event:
            return self._time - earlier._time
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) / 1000
