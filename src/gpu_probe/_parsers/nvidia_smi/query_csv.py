"""Parses one round of `nvidia-smi --query-gpu=... --format=csv`, also in the form that a spreadsheet saves."""

import csv
import re
from collections.abc import Iterator

from gpu_probe._parsers.nvidia_smi.cells import MAX_GPUS, Cells, is_value
from gpu_probe._parsers.nvidia_smi.names import field_of


class Csv:
    name = "nvidia-smi --query-gpu"
    _HEADER = re.compile(r'(?:"? *[a-z][\w.]{1,80}(?: \[\S{1,5}\])? *"?(?:[,;\t]+|$))+')
    _TEXT_FIELDS = ("name", "uuid", "address", "recovery_action", "inforom", "reasons")

    def __init__(self, header: list[str], delimiter: str) -> None:
        self.gpus: list[Cells] = []
        self.attached: int | None = None
        self._header, self._delimiter = header, delimiter
        self._columns = [(at, field, name) for at, name in enumerate(header) if (field := field_of(name))]
        self._started = self._cut = False
        self.goes_on = False
        """Whether the line that ended this round of a loop starts the next round."""

    @classmethod
    def from_header(cls, line: str) -> "Csv | None":
        line = line.strip().lower()
        if not cls._HEADER.fullmatch(line):
            return None
        delimiter = max(",;\t", key=line.count)
        header = [name.partition(" [")[0] for name in _split(line, delimiter)]
        known = any("." in name and field_of(name) for name in header) or "gpu_recovery_action" in header
        return cls(header, delimiter) if known else None

    def next_round(self) -> "Csv":
        following = Csv(self._header, self._delimiter)
        following._started = True
        return following

    def feed(self, line: str) -> bool:
        if not self._started or not line.strip(self._delimiter + " "):
            self._started = True
            return True
        if Csv.from_header(line):
            return False
        values = _split(line, self._delimiter)
        if not self._is_row(values):
            return True
        is_complete = len(values) == len(self._header)
        self._cut |= not is_complete
        cells = Cells()
        for at, field, name in self._columns:
            if at < len(values) - (not is_complete):
                cells.set(field, name, values[at])
        gpu = cells.gpu()
        known = (gpu.index, gpu.uuid, gpu.pci_address) != (None,) * 3
        self.goes_on = len(self.gpus) >= MAX_GPUS or (known and any(gpu == other.gpu() for other in self.gpus))
        if not self.goes_on:
            self.gpus.append(cells)
            self.attached = cells.count("count") or self.attached
        return not self.goes_on

    def _is_row(self, values: list[str]) -> bool:
        """Returns whether the values are a row of this table, complete or truncated."""
        if len(values) == 1 < len(self._header):
            return False
        reached = [(field, values[at]) for at, field, _ in self._columns if at < len(values)]
        are_values = [
            is_value(text) for field, text in reached if field not in self._TEXT_FIELDS and "fabric" not in field
        ]
        if not are_values and len(values) <= len(self._header):
            return len(values) == len(self._header) or any(
                text.startswith(("NVIDIA", "Tesla", "GPU-")) for text in values
            )
        return len(values) <= len(self._header) and 2 * sum(are_values) >= len(are_values)

    def gaps(self) -> Iterator[str]:
        if self._cut:
            yield "a row is truncated"


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []
