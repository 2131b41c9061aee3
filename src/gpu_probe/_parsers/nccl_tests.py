"""Parses the table that nccl-tests prints, in all its layouts since 2019."""

import itertools
import math
import re
import sys
from collections.abc import Iterable
from typing import Annotated

import msgspec

from gpu_probe._model.quantities import MAX_NVLINK_GBPS, Tally
from gpu_probe._parsers import nccl_log

_SETTINGS = re.compile(r"minBytes (\d{1,20}) maxBytes (\d{1,20}) step: (\d{1,20})\((factor|bytes)\)")
_REDUCED = re.compile(r"Reducing maxBytes to (\d{1,20})")
_RANK = re.compile(r"#\s+Rank\s+(\d{1,7}) .{0,30}?Pid\s+\d+ on\s+(\S+) device(?:\s+\d+ \[[\w:.]+\] (.{1,100}))?")
_HEADER = re.compile(r"#\s+size\s+count\s+type\b")
_ROW_START = re.compile(r"\s*\d{1,20}\s+\d{1,20}\s+(?:b?float\d*|half|double|u?int\d*|char|f8\w+)(\s|$)")
_ROW_PART = re.compile(r"(?:[\d\s.e+-]|N/A|inf|nan)+")
_OUT_OF_BOUNDS = re.compile(r"# Out of bounds values\s*: (\d{1,20})")
_OPENING = re.compile(r"# (?:nThread \d|nccl-tests version|Collective test starting|Using devices)")
_AVERAGE = re.compile(r"# Avg bus bandwidth\s*: (\S+)\s*(FAILED)?")
_NCCL_LOG = re.compile(r":\d+:\d+ \[\d+\] (?:\S+:\d+ )?NCCL (?:INFO|WARN|TRACE)")
_ERROR_LINE = re.compile(
    r"(Test (?:NCCL|CUDA) failure|Test timeout|Invalid number of GPUs|NCCL WARN|error while loading).*"
)
_FAILURE = re.compile(r"Test (?:NCCL|CUDA) failure|Test timeout")
_MAX_COMPLAINTS = 5
_LONGEST_LINE = 1000
_MAX_ROWS = 128
_MAX_RANKS = 2**17
NEVER_ZERO_BYTES = 2**20
"""From this size on, a bandwidth of 0.00 is impossible. For smaller messages, latency can cause it."""


class Row(msgspec.Struct):
    size_bytes: Tally
    busbw: float | None
    """The bus bandwidth in GB/s: the better of the out-of-place and in-place results."""
    wrong: Annotated[float, msgspec.Meta(ge=0)] | None
    """The number of wrong elements, out-of-place and in-place together, or None if they were not counted."""
    checked: bool


class NcclLog(msgspec.Struct):
    hosts: list[str] = []
    """The host of each rank."""
    least_ranks: Tally = 0
    """A lower bound on the number of ranks: the highest rank printed, plus one."""
    rows: list[Row] = []
    expected_rows: Tally | None = None
    broken_rows: Tally = 0
    merged_rows: Tally = 0
    """The number of rows of a very long table that were merged into its last row."""
    out_of_bounds: Tally | None = None
    average_busbw: float | None = None
    average_too_low: bool = False
    """Whether nccl-tests itself reported an average below NCCL_TESTS_MIN_BW."""
    complaints: list[str] = []
    models: list[str] = []
    """The GPU model of the first rank, and of the first rank that has a different one."""
    all_reduce: bool | None = None
    impossible_cell: str | None = None
    """The first impossible value, as printed. A row keeps only its better half, and JSON cannot store NaN."""
    ways: list[nccl_log.Way] = []
    """The transports that NCCL's log names. It prints them only with NCCL_DEBUG=INFO."""
    port_errors: list[nccl_log.PortError] = []

    @property
    def sizes(self) -> int:
        return len(self.rows) + self.merged_rows

    @property
    def peak_busbw(self) -> float | None:
        return max((row.busbw for row in self.rows if row.busbw is not None), default=None)

    @property
    def wrong(self) -> float | None:
        counts = [row.wrong for row in self.rows if row.wrong is not None]
        return sum(counts) if counts else None

    @property
    def checked(self) -> bool:
        return bool(self.rows) and all(row.checked for row in self.rows)


class Parser:
    """Parses one run. A row is printed in three pieces, and NCCL_DEBUG lines can come between them."""

    def __init__(self) -> None:
        self._log = NcclLog()
        self._settings: re.Match[str] | None = None
        self._columns = ["root", "#wrong"]
        self._row = ""
        self.hosts: set[str] = set()

    @staticmethod
    def starts(line: str) -> bool:
        if "# " in line and any(p.search(line) for p in (_OPENING, _RANK, _HEADER, _OUT_OF_BOUNDS, _AVERAGE)):
            return True
        return bool(_ROW_START.match(line) or ("Test " in line and _FAILURE.search(line)))

    def is_over(self, line: str) -> bool:
        """Returns whether the line belongs to another run."""
        log = self._log
        if log.average_busbw is not None:
            return self.starts(line) and not _FAILURE.search(line)
        begun = bool(log.rows or log.broken_rows or self._row or log.out_of_bounds is not None)
        if "minBytes" in line:
            return begun or self._settings is not None
        return begun and "# " in line and bool(_OPENING.search(line) or _RANK.search(line))

    def feed(self, raw: str) -> bool:
        """Returns whether the judge will take the line into account. It ignores most of NCCL's warnings."""
        log, raw = self._log, raw[:_LONGEST_LINE]
        if transport := nccl_log.transport_of(raw):
            self.note(transport)
        if (error := nccl_log.port_error(raw, self.hosts)) and nccl_log.is_new(error, log.port_errors):
            log.port_errors.append(error)
        complaint = _ERROR_LINE.search(raw)
        is_failure = bool(complaint and complaint[1].startswith("Test "))
        # The last place is kept for the tool's own failure, which NCCL's warnings must not crowd out.
        if complaint and len(log.complaints) < _MAX_COMPLAINTS + is_failure:
            log.complaints.append(complaint[0].strip()[:300])
        line = _without_nccl_log(raw, log.hosts)
        if not line.lstrip().startswith("#"):
            line = line.partition("[")[0]  # UCX's lines start with "[", as do NCCL's with timestamps on.
        line = line.rstrip()
        if _ROW_START.match(line):
            self._end_row()
            self._row = line
        elif line.lstrip().startswith("#"):
            self._end_row()
            self._read_comment(line)
        elif self._row and len(self._row) < _LONGEST_LINE and _ROW_PART.fullmatch(line):
            self._row += " " + line
        if "Test failure" in raw:  # It repeats an earlier failure, once for each level of the call stack.
            return bool(log.complaints or log.out_of_bounds or log.average_too_low)
        return bool(error or is_failure or line.lstrip().startswith(("# Out of bounds values", "# Avg bus bandwidth")))

    def note(self, transport: nccl_log.Way) -> None:
        """Records a transport, unless the table has ended: NCCL's lines then come from another program."""
        if transport not in self._log.ways and self._log.average_busbw is None:
            self._log.ways.append(transport)

    def finish(self) -> NcclLog:
        self._end_row()
        return self._log

    def _end_row(self) -> None:
        if self._row:
            _read_row(self._log, self._row, self._columns)
        self._row = ""

    def _read_comment(self, line: str) -> None:
        log = self._log
        if match := _SETTINGS.search(line):
            self._settings = match
            log.expected_rows = _count_sizes(match, int(match[2]))
        elif (match := _REDUCED.search(line)) and self._settings:
            log.expected_rows = _count_sizes(self._settings, int(match[1]))
        elif (match := _RANK.search(line)) and len(log.hosts) < _MAX_RANKS:
            log.hosts.append(sys.intern(match[2]))
            self.hosts.add(match[2])
            log.least_ranks = max(log.least_ranks, int(match[1]) + 1)
            if match[3] and match[3] not in log.models and len(log.models) < 2:
                log.models.append(match[3])
        elif _HEADER.search(line):
            self._columns = line.split()
        elif match := _OUT_OF_BOUNDS.search(line):
            log.out_of_bounds = (log.out_of_bounds or 0) + int(match[1])
        elif match := _AVERAGE.search(line):
            log.average_busbw = _number(match[1])
            if log.average_busbw is None and _is_float(match[1]):
                log.average_busbw, log.impossible_cell = 0, log.impossible_cell or match[1]
            log.average_too_low |= bool(match[2])


def parse(lines: Iterable[str]) -> NcclLog:
    parser = Parser()
    for line in lines:
        parser.feed(line)
    return parser.finish()


def _without_nccl_log(line: str, hosts: list[str]) -> str:
    """Removes NCCL_DEBUG text from the end of a line. It starts with the host name, with no space before it."""
    if "NCCL" not in line or not (match := _NCCL_LOG.search(line)):
        return line
    before = line[: match.start()]
    host = next((host for host in hosts[:1] if before.endswith(host)), None)  # The first rank prints the table.
    return before.removesuffix(host) if host else re.sub(r"[A-Za-z][\w.-]{0,253}$", "", before)


def _read_row(log: NcclLog, line: str, columns: list[str]) -> None:
    size, _count, _type, *cells = line.split()
    # Old versions leave redop blank for some collectives.
    reduces = bool(cells) and cells[0].isalpha() and cells.pop(0) != "none"
    rooted = "root" in columns and bool(cells) and cells.pop(0) != "-1"
    halves = list(itertools.takewhile(_is_half, (cells[:4], cells[4:8])))
    speeds = [speed for half in halves if (speed := _number(half[2])) is not None]
    checks = [count for half in halves if (count := _number(half[3])) is not None]
    log.broken_rows += len(halves) < 2
    for half in halves:
        log.impossible_cell = log.impossible_cell or _impossible_cell(half, int(size))
    if halves and (algbw := _number(halves[0][1])) and (ranks := len(log.hosts)) > 1:
        # Old versions do not name the collective, but all-reduce's ratio of the bandwidths is twice reduce-scatter's.
        ratio = (_number(halves[0][2]) or 0) / algbw
        log.all_reduce = reduces and not rooted and ratio > 1.5 * (ranks - 1) / ranks
    if halves:
        # The older `error` column is a rounding delta, and above 0 when all is well.
        wrong = min(sum(checks), sys.float_info.max) if checks and "#wrong" in columns else None
        log.rows.append(Row(int(size), max(speeds, default=None), wrong, checked=bool(checks)))
    if len(log.rows) > _MAX_ROWS:
        last = NcclLog(rows=log.rows[-2:])
        log.rows[-2:] = [Row(int(size), last.peak_busbw, last.wrong, last.checked)]
        log.merged_rows += 1


def _is_half(cells: list[str]) -> bool:
    """Returns whether `cells` are half of a row: time, algbw, busbw and the result of the data check."""
    return len(cells) == 4 and all(map(_is_float, cells[:3])) and (cells[3] == "N/A" or _is_float(cells[3]))


def _impossible_cell(half: list[str], size: int) -> str | None:
    if (busbw := _number(half[2])) is None or busbw > MAX_NVLINK_GBPS or (not busbw and size >= NEVER_ZERO_BYTES):
        return half[2]
    return next((cell for cell in half if cell != "N/A" and _number(cell) is None), None)


def _count_sizes(settings: re.Match[str], largest: int) -> int | None:
    smallest, step = int(settings[1]), int(settings[3])
    if settings[4] == "bytes":
        return max((largest - smallest) // step + 1, 0) if step else None
    if smallest == 0 or step < 2:
        return None
    return sum(smallest * step**power <= largest for power in range(64))


def _is_float(text: str) -> bool:
    """Returns whether the text is a floating-point number as C prints it, including nan and inf."""
    try:
        float(text)
    except ValueError:
        return False
    return True


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None
