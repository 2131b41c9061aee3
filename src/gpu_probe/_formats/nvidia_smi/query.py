"""`nvidia-smi -q`. A key belongs to the last heading, since pasting can lose the indentation."""

import re
from collections.abc import Iterator

from gpu_probe._formats.nvidia_smi.cells import ADDRESS, MOST_GPUS, Cells, lost_lines
from gpu_probe._formats.nvidia_smi.names import field_of


class Query:
    name = "nvidia-smi -q"
    _FIRST = re.compile(r"=NVSMI LOG=|^\s*Attached GPUs\s+: ")
    _GPU = re.compile(rf"^\s*GPU ({ADDRESS})\s*$")
    _HEADING = re.compile(r"[A-Z][\w ./-]{2,50}")
    _HAS_A_UNIT = re.compile(r"temp|power limit|width|clocks/")
    _BARE_FIGURE = re.compile(r"-?[\d.]+")

    def __init__(self) -> None:
        self.gpus: list[Cells] = []
        self.attached: int | None = None
        self._heading = self._period = ""
        self._indented = self._ended = False

    @classmethod
    def starts(cls, line: str) -> bool:
        """At its head, or at a reading that no other program has a line for."""
        key = line.partition(" : ")[0].strip().lower()[:80]
        own = " " in key and (field_of(key) or field_of(f"volatile/{key}")) not in (None, "name", "address")
        return own or bool(cls._FIRST.search(line) or cls._GPU.match(line))

    def feed(self, line: str) -> bool:
        text = line.strip()
        if self._FIRST.search(line) and (self.gpus or self.attached is not None):
            return False
        if text.startswith("GPU 0") and (match := self._GPU.match(text)):
            if len(self.gpus) >= MOST_GPUS or any(gpu.address == match[1] for gpu in self.gpus):
                return False
            self.gpus.append(Cells(len(self.gpus), match[1]))
            self._heading, self._period, self._ended = "", "", False
            return True
        key, colon, value = (part.strip() for part in f"{text} ".partition(" : "))
        if self._ended:
            return not self.starts(line) and len(self.gpus) < (self.attached or 0)
        if key == "Attached GPUs":
            self.attached = int(value) if value.isdecimal() and len(value) < 4 else None
        elif key == "Processes":
            self._ended = True
        elif colon:
            self._indented |= line.startswith("  ")
            self._read(key.lower()[:80], value)
        elif (line.startswith("  ") or not self._indented) and self._HEADING.fullmatch(text):
            self._heading = text.lower()
            if self._heading not in ("single bit", "double bit"):
                self._period = {"ecc errors": "volatile", "volatile": "volatile", "aggregate": "aggregate"}.get(
                    self._heading, ""
                )
        return True

    def _read(self, key: str, value: str) -> None:
        if "counters" in self._heading and value.endswith(" us"):
            return
        names = [f"{self._heading}/{key}", key, f"{self._period}/{key}", f"{self._period}/{self._heading}/{key}"]
        if key == "pending" and value in ("Yes", "No") and self._heading != "retired pages":
            names = ["remapped rows/pending"]
        for name in names:
            # Bare "index", "count" and "name" are --query-gpu's. Here they are a MIG slice's or a process's.
            if name not in ("index", "count", "name") and (field := field_of(name)):
                self.gpus = self.gpus or [Cells()]
                # Without its unit a figure may have lost digits too: a threshold of 89 C cut short is 8.
                cut = self._HAS_A_UNIT.search(name) and self._BARE_FIGURE.fullmatch(value)
                self.gpus[-1].set(field, name, "" if cut else value)
                return
        if self.gpus:
            self.gpus[-1].note_loss(value)

    def gaps(self) -> Iterator[str]:
        # With -d it prints chosen sections only, and then neither names nor processes.
        if not self._ended and any(cells.text("name") or cells.text("uuid") for cells in self.gpus):
            yield "it breaks off"
        if self.attached is None:
            yield "its start is missing"
        yield from lost_lines(self.gpus)
