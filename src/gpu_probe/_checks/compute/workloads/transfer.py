"""Times and verifies copies between pinned host memory and the device."""

from dataclasses import dataclass
from typing import Literal

import torch

from gpu_probe._checks.compute.workloads import patterns
from gpu_probe._checks.compute.workloads.patterns import Mismatch, Pattern
from gpu_probe._checks.workloads import fault_hook
from gpu_probe._checks.workloads.timing import Mark

Direction = Literal["to device", "to host"]
DIRECTIONS: tuple[Direction, ...] = ("to device", "to host")
COPIES = 8

_PATTERN = Pattern("random", patterns.RANDOM, 1 << 50)


@dataclass(frozen=True)
class Copies:
    bytes_each: int
    gbps: float
    """The bandwidth of the fastest copy, since other traffic can only slow a copy down."""
    corrupted: list[Mismatch | None]
    """One entry for each corrupted copy. None marks a difference that was gone when it was read again."""


class Buffers:
    """Host and device each generate the data themselves, so that corruption can be traced to one direction."""

    def __init__(self, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        words = 2**23 if on_gpu else 2**17
        self._device = device
        self._host = torch.empty(3, words, dtype=torch.int64, pin_memory=on_gpu)
        self._on_device = torch.empty(3, words, dtype=torch.int64, device=device)
        for data, inverse, landing in (self._host, self._on_device):
            patterns.write(data, _PATTERN)
            torch.bitwise_not(data, out=inverse)
            landing.zero_()

    def copy(self, direction: Direction) -> Copies:
        source, target = (self._host, self._on_device) if direction == "to device" else (self._on_device, self._host)
        landing, times, corrupted = target[2], [], []
        for number in range(COPIES):
            which = number % 2  # The data and its inverse alternate, so a copy that does nothing cannot pass.
            began = Mark(self._device)
            landing.copy_(source[which], non_blocking=self._device.type == "cuda")
            times.append(Mark(self._device).seconds_since(began))
            if not torch.equal(fault_hook.tap(direction, landing), target[which]):
                # The corruption may be in the buffer that the copy was compared with.
                wanted = _PATTERN.inverse() if which else _PATTERN
                corrupted.append(patterns.verify(landing, wanted) or patterns.verify(target[which], wanted))
        return Copies(landing.nbytes, landing.nbytes / min(times) / 1e9, corrupted)
