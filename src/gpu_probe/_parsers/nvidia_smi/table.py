"""Parses the default table of `nvidia-smi`, which has two lines of values for each GPU."""

import re
from collections.abc import Iterator

from gpu_probe._parsers.nvidia_smi.cells import ADDRESS, MAX_GPUS, Cells


class Table:
    name = "nvidia-smi"
    _TITLE = re.compile(r"\|\s+NVIDIA-SMI \d")
    _FIRST = re.compile(rf"\|\s+(\d{{1,3}})\s+(\S.{{0,60}}?)\s+\S+\s*\|\s+({ADDRESS})\s+\S+\s*\|\s+(\S+)\s*\|")
    _SECOND = re.compile(r"\|\s*(\d+%|N/A|ERR!)\s+(\d+C|N/A|ERR!)\s+\S+\s+(\S+)\s*/\s*(\S+)\s*\|([^|]*)\|\s*(\S+)")
    _SLICE = re.compile(r"\|\s+(\d{1,3})\s+(\d+)\s+\d+\s+\d+\s*\|[^|]*MiB[^|]*\|\s*\d+\s+(\S+)\s*\|")
    STARTS = re.compile("|".join(pattern.pattern for pattern in (_TITLE, _FIRST, _SECOND, _SLICE)))

    def __init__(self) -> None:
        self.gpus: list[Cells] = []
        self.attached: int | None = None
        self._titled = self._waiting = self._open = self._has_gap = self._ended = False

    def feed(self, line: str) -> bool:
        line = line.strip()[:200]
        if self._ended or len(self.gpus) >= MAX_GPUS or (self._TITLE.match(line) and (self._titled or self.gpus)):
            return False
        if self._TITLE.match(line):
            self._titled = True
        elif match := self._FIRST.match(line):
            self._has_gap |= self._waiting
            self._waiting = self._open = True
            self.gpus.append(cells := Cells(int(match[1]), match[3]))
            cells.set("name", "name", match[2])
            # With MIG on, this cell is "On", and the ECC counts are in the slices' rows.
            mode = {"Off": "Disabled", "On": "Enabled"}.get(match[4].rstrip("*"))
            cells.set(*(("ecc", "ecc", mode) if mode else ("uncorrected", "ecc", match[4])))
        elif match := self._SLICE.match(line):
            for cells in (cells for cells in self.gpus if cells.index == int(match[1])):
                cells.set("mig", "mig", "Enabled")
                cells.set("uncorrected", f"instance {match[2]}", match[3])
        elif match := self._SECOND.match(line):
            if not self._waiting:
                self._has_gap = True
                self.gpus.append(Cells())
            self._waiting = False
            self.gpus[-1].note_loss(match[5])
            for field, at in (("fan", 1), ("temperature", 2), ("power", 3), ("power_limit", 4), ("utilization", 6)):
                self.gpus[-1].set(field, field, match[at])
        elif line.startswith("+-") and line.endswith("-+"):
            self._open = False
        elif line.startswith("| Processes:"):
            self._ended = True
        return True

    def gaps(self) -> Iterator[str]:
        if self._has_gap or self._waiting or self._open:
            yield "a GPU's lines are incomplete"
        elif missing := [at for at, cells in enumerate(self.gpus) if self.gpus[0].index == 0 and cells.index != at]:
            yield f"GPU {missing[0]} is missing"
        elif not self._titled:
            yield "its start is missing"
