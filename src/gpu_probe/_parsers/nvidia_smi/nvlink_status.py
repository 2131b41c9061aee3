"""Reads the output of `nvidia-smi nvlink --status`. Its lines for the GPUs are those of `nvidia-smi -L`."""

import re
from typing import NamedTuple

from gpu_probe._model.gpu_state import NvLinks
from gpu_probe._model.records import Gpu

_GPU = re.compile(r"\s*GPU (\d{1,3}): (.{1,100}) \(UUID: (GPU-[\w-]{1,64})\)$")
_LINK = re.compile(r"\s*Link (\d{1,3}): (?:(<inactive>|0 GB/s)|([1-9]\d{0,4}(?:\.\d{1,9})?) GB/s)$")
_ALL_INACTIVE = "as all links are inActive"


class NvLinkStatus(NamedTuple):
    gpus: list[NvLinks]
    """`up` is None for a GPU with no line below it."""
    gbps: dict[Gpu, set[float]]
    """The different speeds of each GPU's active links."""


class Parser:
    def __init__(self) -> None:
        self._gpus: list[NvLinks] = []
        self._gbps: dict[Gpu, set[float]] = {}

    @staticmethod
    def starts(line: str) -> bool:
        return "(UUID: " in line and bool(_GPU.match(line.rstrip()))

    def is_over(self, line: str) -> bool:
        if gpu := _GPU.match(line := line.rstrip()):
            return any(known.gpu.index == int(gpu[1]) for known in self._gpus)
        if link := _LINK.match(line):
            return int(link[1]) in (*(self._gpus[-1].up or ()), *self._gpus[-1].down)
        return bool(line) and _ALL_INACTIVE not in line

    def feed(self, line: str) -> bool:
        if gpu := _GPU.match(line := line.rstrip()):
            self._gpus.append(NvLinks(gpu=Gpu(int(gpu[1]), gpu[3], None, gpu[2]), down=[]))
            return False
        if line:
            links = self._gpus[-1]
            links.up = links.up or []
            if link := _LINK.match(line):
                (links.down if link[2] else links.up).append(int(link[1]))
                self._gbps.setdefault(links.gpu, set()).update(map(float, filter(None, [link[3]])))
        return bool(line)

    def finish(self) -> NvLinkStatus | None:
        """Returns None if the lines were only a list of GPUs."""
        return NvLinkStatus(self._gpus, self._gbps) if any(links.up is not None for links in self._gpus) else None
