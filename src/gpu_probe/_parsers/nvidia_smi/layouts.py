"""Selects among nvidia-smi's four layouts. Each parses one output and reports what is missing from it."""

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
        """Parses a line. Returns False if the line comes after the end of this output."""

    def gaps(self) -> Iterator[str]: ...


def begin(line: str, after: Layout | None = None) -> Layout | None:
    """Returns the layout that this line starts or is part of. `after` is the layout that the line ended, if any."""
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
    """Feeds the line to the layout. Returns False if the line belongs to a later output."""
    other = begin(line)
    return (other is None or other.name == layout.name) and layout.feed(line)
