"""Parses `nvidia-smi -q -x`. It skips the XML prologue, and so any entity that a DOCTYPE could define."""

import re
from collections.abc import Iterator
from xml.etree import ElementTree

from gpu_probe._parsers.nvidia_smi.cells import MAX_GPUS, Cells, lost_lines
from gpu_probe._parsers.nvidia_smi.names import field_of


class Xml:
    name = "nvidia-smi -q -x"
    STARTS = re.compile(
        r"</?nvidia_smi_log>|<attached_gpus>|<gpu id=|<(?:remapped_row|clocks_\w+_reason_|gpu_temp|dram_)"
    )
    _IGNORED = ("mig_devices", "processes", "accounted_processes", "supported_clocks")
    _MAX_DEPTH = 20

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
        if self._broken or not (root >= 0 or line.lstrip().startswith("<")):  # Skip other programs' lines too.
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
        self._broken |= len(self._path) > self._MAX_DEPTH or len(self.gpus) > MAX_GPUS or self._size > 2**24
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
        elif text and len(tags) > 2 and tags[1] == "gpu" and tags[2] not in self._IGNORED and "counters" not in tags[2]:
            for name in ("/".join(tags[-depth:]) for depth in (3, 2, 1)):
                if field := field_of(name):
                    self.gpus[-1].set(field, name, text)
                    break

    def gaps(self) -> Iterator[str]:
        if self._broken or not self._ended:
            yield "the XML is damaged" if self._broken else "it is truncated"
        else:
            yield from lost_lines(self.gpus)
