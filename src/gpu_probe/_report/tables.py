"""Builds the HTML page's tables. Each stays small however many nodes there are."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpu_probe._checks import CHECKS
from gpu_probe._model.records import Finding
from gpu_probe._model.report import Report, SpeedKind
from gpu_probe._report import charts, words
from gpu_probe._rules.speeds import rounded

CELLS = {"fail": "X", "suspect": "S", "error": "?", "warn": "!", "waived": "W", "pass": "\u2713", "skip": "\u2013"}
"""The symbol for each kind of cell, from worst to best."""
_RANK = {name: rank for rank, name in enumerate(CELLS)}
_MAX_ROWS, _MAX_ALONE = 300, 16
_MAX_ACROSS, _MAX_WITH_FIGURES = 48, 16
_MAX_OUTLIERS = 6
_SLOW = 0.9


class HeatMap(NamedTuple):
    checks: list[str]
    rows: list[tuple[str, int, list[str]]]
    """Each row has the host list, the number of nodes, and a cell for each check."""
    nodes_left_out: int


class Matrix(NamedTuple):
    title: str
    labels: list[str]
    cells: list[list[tuple[str, str, str]]]
    """Each cell has a CSS class, a symbol and a value."""
    note: str


class Distribution(NamedTuple):
    chart: charts.Chart
    note: str
    outliers: list[Finding]
    more: int


def heat_map(report: Report) -> HeatMap:
    """Builds the table of nodes and checks. If there are many nodes, those with equal results share a row."""
    worst: dict[str, dict[str, int]] = {node: {} for node in report.nodes}
    for finding in report.findings:
        is_suspect = finding.suspects and finding.is_alarm
        rank = _RANK["waived" if finding.waived else "suspect" if is_suspect else finding.status]
        for node in finding.named:
            if (row := worst.get(node)) is not None and rank < row.get(finding.check, len(_RANK)):
                row[finding.check] = rank
    seen = set().union(*worst.values())
    checks = [*(name for name in CHECKS if name in seen), *sorted(seen - set(CHECKS))]
    by_cells = defaultdict(list)
    for node, row in worst.items():
        cells = tuple(row.get(check, len(_RANK)) for check in checks)
        by_cells[cells, len(worst) <= _MAX_ALONE and node].append(node)
    ordered = sorted(by_cells.items(), key=lambda item: min(item[0][0], default=0))
    names = [*CELLS, ""]
    rows = [(words.folded(nodes), len(nodes), [names[at] for at in cells]) for (cells, _), nodes in ordered[:_MAX_ROWS]]
    return HeatMap(checks, rows, sum(len(nodes) for _, nodes in ordered[_MAX_ROWS:]))


def distributions(speeds: Mapping[SpeedKind, list[Finding]], only_node: str | None = None) -> Iterator[Distribution]:
    """With `only_node`, no other node is named, and speeds that it lacks are left out."""
    for (check, speed, model), findings in speeds.items():
        own = [finding for finding in findings if only_node in (None, finding.node)]
        if not own:
            continue
        unit = findings[0].unit or ""
        values = [finding.value or 0 for finding in findings]
        outliers = sorted(
            (f for f in own if f.status != "pass" and (f.is_alarm or f.waived)),
            key=lambda finding: finding.value or 0,
        )
        strictest = max(outliers or own, key=lambda finding: finding.limit or 0)
        chart = charts.histogram(f"{check}: {speed}", unit, values, strictest.limit, strictest.expected)
        span = f"{rounded(min(values))} to {rounded(max(values))}, median " * (len(values) > 1)
        limit = f"Source of the limit: {strictest.source}." if strictest.limit else "It has no limit of its own."
        figures = words.count(len(values), "value") + (f" of {model}" if model else "")
        note = f"{figures}: {span}{rounded(statistics.median(values))} {unit}. {limit}"
        yield Distribution(chart, note, outliers[:_MAX_OUTLIERS], len(outliers[_MAX_OUTLIERS:]))


def link_matrices(report: Report) -> Iterator[Matrix]:
    at = {node: position for position, node in enumerate(report.nodes)}
    for path, name in (("adapters", "NICs"), ("nvlink", "NVLink")):
        pairs = (
            (link.nodes[::direction], link.gbps) for link in report.links if link.path == path for direction in (1, -1)
        )
        rates = {(at[one], at[other]): gbps for (one, other), gbps in pairs}
        if table := matrix(f"The slowest rail between two nodes, over {name}", report.nodes, rates):
            yield table


def matrix(title: str, labels: Sequence[str], rates: Mapping[tuple[int, int], float | None]) -> Matrix | None:
    """Builds a table of rates, where None means failed. With many labels, a cell shows the lowest of a block."""
    if not rates or not labels:
        return None
    block, lowest = math.ceil(len(labels) / _MAX_ACROSS), dict[tuple[int, int], float]()
    for (row, column), gbps in rates.items():
        key = row // block, column // block
        lowest[key] = min(gbps or 0, lowest.get(key, math.inf))
    median = statistics.median([gbps for gbps in rates.values() if gbps] or [0])
    names = [words.in_short(labels[first : first + block]) for first in range(0, len(labels), block)]

    def cell(gbps: float | None) -> tuple[str, str, str]:
        if gbps is None:
            return "", "", ""
        kind = "fail" if not gbps else "warn" if gbps < _SLOW * median else "pass"
        figure = f"{rounded(gbps)} GB/s" if gbps else "failed"
        has_room = gbps and len(names) <= _MAX_WITH_FIGURES
        return kind, rounded(gbps) + " !" * (kind == "warn") if has_room else CELLS[kind], figure

    cells = [[cell(lowest.get((row, column))) for column in range(len(names))] for row in range(len(names))]
    note = (
        f"GB/s, with a median of {rounded(median)}. ! is more than 10% below that, X failed, and empty was not tested."
    )
    return Matrix(title, names, cells, note + f" A cell shows the lowest between two blocks of {block}." * (block > 1))
