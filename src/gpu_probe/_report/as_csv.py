"""Renders every figure and every problem as a row of a table, which is safe to open in a spreadsheet."""

import csv
import functools
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

from gpu_probe._model.records import Finding, Gpu
from gpu_probe._model.report import Report
from gpu_probe._report import words
from gpu_probe._rules.speed_keys import key_of

COLUMNS = (
    *("node", "gpu", "uuid", "pci_address", "parts", "stage", "check", "key", "speed"),
    *("value", "unit", "limit", "expected", "source", "status", "code", "suspects", "message"),
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\uff1d", "\uff0b", "\uff0d", "\uff20")
_ROWS_AT_ONCE = 4096
_NO_GPU = Gpu(None)

Row = Sequence[str | float | None]


def render(report: Report) -> Iterator[bytes]:
    shown = (f for f in report.findings if f.value is not None or f.source or f.is_alarm or f.waived)
    return table(itertools.chain([COLUMNS], map(_of_finding, shown), _of_links(report)))


def table(rows: Iterable[Row]) -> Iterator[bytes]:
    remaining = iter(rows)
    while some := list(itertools.islice(remaining, _ROWS_AT_ONCE)):
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows(
            [_as_text(cell) if isinstance(cell, str) else cell for cell in row] for row in some
        )
        yield text.getvalue().encode(errors="replace")


@functools.lru_cache(maxsize=4096)
def _as_text(cell: str) -> str:
    """Keeps a spreadsheet from running the cell as a formula. Some locales also split a line at semicolons."""
    pieces = words.printable(cell).split(";")
    return ";".join("'" + piece if piece.lstrip(' "').startswith(_FORMULA_STARTS) else piece for piece in pieces)


def _of_finding(f: Finding) -> Row:
    gpu, status = f.gpu or _NO_GPU, "waived" if f.waived else f.status
    place = f.node, gpu.index, gpu.uuid, gpu.pci_address, " ".join(f.parts)
    figure = f.value, f.unit, f.limit, f.expected, f.source
    return *place, f.stage, f.check, key_of(f), f.speed, *figure, status, f.code, " ".join(f.suspects), f.message


def _of_links(report: Report) -> Iterator[Row]:
    for link in report.links:
        (node, partner), key = link.nodes, f"links.pair-over-{'nvlink' if link.path == 'nvlink' else 'nics'}"
        row = {"node": node, "parts": f"partner:{partner}", "stage": "fabric", "check": "links", "key": key}
        cells: dict[str, str | float | None] = {**row, "value": link.gbps, "unit": "GB/s"}
        yield [cells.get(column) for column in COLUMNS]
