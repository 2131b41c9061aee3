"""nvidia-smi's four layouts. Each reads one printing of it, and says what is missing from that."""

from collections.abc import Iterator
from typing import Protocol

from gpu_probe._parsers.nvidia_smi.cells import Cells
from gpu_probe._parsers.nvidia_smi.query import Query
from gpu_probe._parsers.nvidia_smi.query_csv import Csv
from gpu_probe._parsers.nvidia_smi.query_xml import Xml
from gpu_probe._parsers.nvidia_smi.table import Table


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
    if Query.starts(line):
        return Query()
    return Csv.from_header(line) if "." in line or "," in line else None


def takes(layout: Layout, line: str) -> bool:
    """Feeds it the line, unless that belongs to a later printing."""
    other = begin(line)
    return (other is None or other.name == layout.name) and layout.feed(line)
