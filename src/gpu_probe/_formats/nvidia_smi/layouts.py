"""nvidia-smi's four layouts. Each reads one printing of it, and says what is missing from that."""

import csv
import re
from collections.abc import Iterator
from typing import Protocol
from xml.etree import ElementTree

from gpu_probe._formats.nvidia_smi.cells import Cells, field_of, is_value

ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.\d"
_MOST_GPUS = 64


class Layout(Protocol):
    name: str
    gpus: list[Cells]
    attached: int | None

    def feed(self, line: str) -> bool:
        """Returns False for a line that comes after this printing."""

    def gaps(self) -> Iterator[str]: ...


def begin(line: str, after: Layout | None = None) -> Layout | None:
    """The layout that starts with this line, or that it shows to be under way. `after` is one that the line ended."""
    if isinstance(after, Csv) and after.goes_on:
        return after.next_round()
    if line.lstrip().startswith("|"):
        return Table() if Table.STARTS.search(line) else None
    if "<" in line and Xml.STARTS.search(line):
        return Xml()
    if ("NVSMI" in line or " : " in line or "GPU 0" in line) and Query.starts(line):
        return Query()
    return Csv.from_header(line) if "." in line or "," in line else None


def takes(layout: Layout, line: str) -> bool:
    """Feeds it the line, unless that belongs to a later printing."""
    other = begin(line)
    return (other is None or other.name == layout.name) and layout.feed(line)


class Query:
    """`nvidia-smi -q`. A key belongs to the last heading, since pasting can lose the indentation."""

    name = "nvidia-smi -q"
    _FIRST = re.compile(r"=NVSMI LOG=|^\s*Attached GPUs\s+: ")
    _GPU = re.compile(rf"^\s*GPU ({ADDRESS})\s*$")
    _HEADING = re.compile(r"[A-Z][\w ./-]{2,50}")

    def __init__(self) -> None:
        self.gpus: list[Cells] = []
        self.attached: int | None = None
        self._heading = self._period = ""
        self._indented = self._ended = False

    @classmethod
    def starts(cls, line: str) -> bool:
        """At its head, or at a reading that no other program has a line for."""
        key = line.partition(" : ")[0].strip().lower()
        own = " " in key and (field_of(key) or field_of(f"volatile/{key}")) not in (None, "name", "address")
        return own or bool(cls._FIRST.search(line) or cls._GPU.match(line))

    def feed(self, line: str) -> bool:
        text = line.strip()
        if self._FIRST.search(line) and (self.gpus or self.attached is not None):
            return False
        if text.startswith("GPU 0") and (match := self._GPU.match(text)):
            if len(self.gpus) >= _MOST_GPUS or any(gpu.address == match[1] for gpu in self.gpus):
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
            self._read(key.lower(), value)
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
                self.gpus[-1].set(field, name, value)
                return

    def gaps(self) -> Iterator[str]:
        # With -d it prints chosen sections only, and then neither names nor processes.
        if not self._ended and any(cells.text("name") or cells.text("uuid") for cells in self.gpus):
            yield "it breaks off"
        if self.attached is None:
            yield "its start is missing"
        yield from _lost_lines(self.gpus)


class Xml:
    """`nvidia-smi -q -x`. The prologue is left out, and with it any entity that a DOCTYPE could define."""

    name = "nvidia-smi -q -x"
    STARTS = re.compile(
        r"</?nvidia_smi_log>|<attached_gpus>|<gpu id=|<(?:remapped_row|clocks_\w+_reason_|gpu_temp|dram_)"
    )
    _FOREIGN = ("mig_devices", "processes", "accounted_processes", "supported_clocks")
    _DEEPEST = 20

    def __init__(self) -> None:
        self.gpus: list[Cells] = []
        self.attached: int | None = None
        self._parser: ElementTree.XMLPullParser[ElementTree.Element] | None = None
        self._path: list[ElementTree.Element] = []
        self._ended = self._broken = False
        self._size = 0

    def feed(self, line: str) -> bool:
        root = line.find("<nvidia_smi_log>")
        if self._ended or (self._parser and root >= 0):
            return False
        if self._broken or not (root >= 0 or line.lstrip().startswith("<")):  # Or another program's line.
            self._ended = "</nvidia_smi_log>" in line
            return True
        if not self._parser:
            self._parser = ElementTree.XMLPullParser(("start", "end"))
            line = line[root:] if root >= 0 else f"<nvidia_smi_log>{line}"
        self._size += len(line)
        try:
            self._parser.feed(
                line.partition("</nvidia_smi_log>")[0] + "</nvidia_smi_log>" * ("</nvidia_smi_log>" in line)
            )
            for event in self._parser.read_events():
                self._read(event[0], event[-1])  # type: ignore[arg-type]
        except (ElementTree.ParseError, ValueError):
            self._broken = True
        self._broken |= len(self._path) > self._DEEPEST or len(self.gpus) > _MOST_GPUS or self._size > 2**24
        return True

    def _read(self, event: str, element: ElementTree.Element) -> None:
        if event == "start":
            self._path.append(element)
            if element.tag == "gpu" and len(self._path) == 2:
                self.gpus.append(Cells(len(self.gpus), element.get("id")))
            return
        tags, text = [step.tag for step in self._path], (element.text or "").strip()
        self._path.pop()
        self._ended = not self._path
        if self._path:
            self._path[-1].remove(element)
        if element.tag == "attached_gpus" and text.isdecimal() and len(text) < 4:
            self.attached = int(text)
        elif text and len(tags) > 2 and tags[1] == "gpu" and tags[2] not in self._FOREIGN and "counters" not in tags[2]:
            for name in ("/".join(tags[-depth:]) for depth in (3, 2, 1)):
                if field := field_of(name):
                    self.gpus[-1].set(field, name, text)
                    break

    def gaps(self) -> Iterator[str]:
        if self._broken or not self._ended:
            yield "the XML is damaged" if self._broken else "it breaks off"
        else:
            yield from _lost_lines(self.gpus)


class Csv:
    """`nvidia-smi --query-gpu=... --format=csv`, also as a spreadsheet saves it. One round of a loop at a time."""

    name = "nvidia-smi --query-gpu"
    _HEADER = re.compile(r'(?:"? *[a-z][\w.]{1,80}(?: \[\S{1,5}\])? *"?(?:[,;\t]+|$))+')
    _WORDS = ("name", "uuid", "address", "recovery_action", "inforom", "reasons")

    def __init__(self, header: list[str], delimiter: str) -> None:
        self.gpus: list[Cells] = []
        self.attached: int | None = None
        self._header, self._delimiter = header, delimiter
        self._columns = [(at, field, name) for at, name in enumerate(header) if (field := field_of(name))]
        self._started = self._cut = False
        self.goes_on = False
        """The line that ended this round starts the next."""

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
            # Only a wide table can tell its rows from other programs' lines well enough to go on after them.
            return len(self._header) > 4
        whole = len(values) == len(self._header)
        self._cut |= not whole
        cells = Cells()
        for at, field, name in self._columns:
            if at < len(values) - (not whole):
                cells.set(field, name, values[at])
        gpu = cells.gpu()
        known = (gpu.index, gpu.uuid, gpu.pci_address) != (None,) * 3
        self.goes_on = len(self.gpus) >= _MOST_GPUS or (known and any(gpu == other.gpu() for other in self.gpus))
        if not self.goes_on:
            self.gpus.append(cells)
            self.attached = cells.count("count") or self.attached
        return not self.goes_on

    def _is_row(self, values: list[str]) -> bool:
        """Whole or cut short."""
        reached = [(field, values[at]) for at, field, _ in self._columns if at < len(values)]
        figures = [is_value(text) for field, text in reached if field not in self._WORDS and "fabric" not in field]
        if not figures:
            return 1 < len(values) <= len(self._header) or len(values) == len(self._header)
        return len(values) <= len(self._header) and 2 * sum(figures) >= len(figures)

    def gaps(self) -> Iterator[str]:
        if self._cut:
            yield "a row is cut short"


class Table:
    """Plain `nvidia-smi`, with two lines of figures a GPU."""

    name = "nvidia-smi"
    _TITLE = re.compile(r"\|\s+NVIDIA-SMI \d")
    _FIRST = re.compile(rf"\|\s+(\d{{1,3}})\s+(\S.{{0,60}}?)\s+\S+\s*\|\s+({ADDRESS})\s+\S+\s*\|\s+(\S+)\s*\|")
    _SECOND = re.compile(r"\|\s*(\d+%|N/A|ERR!)\s+(\d+C|N/A|ERR!)\s+\S+\s+(\S+)\s*/\s*(\S+)\s*\|([^|]*)\|\s*(\S+)")
    STARTS = re.compile("|".join(pattern.pattern for pattern in (_TITLE, _FIRST, _SECOND)))

    def __init__(self) -> None:
        self.gpus: list[Cells] = []
        self.attached: int | None = None
        self._titled = self._waiting = self._open = self._holed = self._ended = False

    def feed(self, line: str) -> bool:
        line = line.strip()[:200]
        if self._ended or len(self.gpus) >= _MOST_GPUS or (self._TITLE.match(line) and (self._titled or self.gpus)):
            return False
        if self._TITLE.match(line):
            self._titled = True
        elif match := self._FIRST.match(line):
            self._holed |= self._waiting
            self._waiting = self._open = True
            self.gpus.append(cells := Cells(int(match[1]), match[3]))
            cells.set("name", "name", match[2])
            cells.set(*(("ecc", "ecc", "Disabled") if match[4].startswith("Off") else ("uncorrected", "ecc", match[4])))
        elif match := self._SECOND.match(line):
            if not self._waiting:
                self._holed = True
                self.gpus.append(Cells())
            self._waiting = False
            for field, at in (("fan", 1), ("temperature", 2), ("power", 3), ("power_limit", 4), ("utilization", 6)):
                self.gpus[-1].set(field, field, match[at])
        elif line.startswith("+-") and line.endswith("-+"):
            self._open = False
        elif line.startswith(("| Processes:", "| MIG devices:")):
            self._ended = True
        return True

    def gaps(self) -> Iterator[str]:
        if self._holed or self._waiting or self._open:
            yield "a GPU's lines are not whole"
        elif not self._titled:
            yield "its start is missing"


def _split(line: str, delimiter: str) -> list[str]:
    try:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
    except csv.Error:
        return []


def _lost_lines(gpus: list[Cells]) -> Iterator[str]:
    for cells in gpus:
        if lost := list(cells.lost_lines()):
            yield f"GPU {cells.gpu().label} has no line for {', '.join(lost)}"
