"""Parses the table of nccl-tests, in its layouts since 2019."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator

import msgspec

_SETTINGS = re.compile(r"minBytes (\d+) maxBytes (\d+) step: (\d+)\((factor|bytes)\)")
_REDUCED = re.compile(r"Reducing maxBytes to (\d+)")
_RANK = re.compile(r"#\s+Rank\s+\d+ .*?Pid\s+\d+ on\s+(\S+) device")
_HEADER = re.compile(r"#\s+size\s+count\s+type\b")
_ROW_START = re.compile(r"\s*\d+\s+\d+\s+[a-z]\w*(\s|$)")
_OUT_OF_BOUNDS = re.compile(r"# Out of bounds values\s*: (\d+)")
_AVERAGE = re.compile(r"# Avg bus bandwidth\s*: (\S+)\s*(FAILED)?")
_NCCL_LOG = re.compile(r":\d+:\d+ \[\d+\] (?:\S+:\d+ )?NCCL (?:INFO|WARN|TRACE)")
_COMPLAINT = re.compile(
    r"(Test (?:NCCL|CUDA) failure|Test timeout|Invalid number of GPUs|NCCL WARN|error while loading).*"
)
_MAX_COMPLAINTS = 5


class Row(msgspec.Struct):
    size_bytes: int
    busbw: float | None
    """GB/s: the better of out-of-place and in-place."""
    wrong: float | None
    """Elements, over both halves. None where they were not counted."""
    checked: bool


class NcclLog(msgspec.Struct):
    hosts: list[str] = []
    """One entry a rank."""
    rows: list[Row] = []
    expected_rows: int | None = None
    broken_rows: int = 0
    out_of_bounds: int | None = None
    average_busbw: float | None = None
    average_too_low: bool = False
    """The tool's own judgement, under NCCL_TESTS_MIN_BW."""
    complaints: list[str] = []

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


def parse(lines: Iterable[str]) -> NcclLog:
    log = NcclLog()
    settings: re.Match[str] | None = None
    columns = ["root", "#wrong"]
    for line in _whole_rows(lines, log):
        if _ROW_START.match(line):
            _read_row(log, line, columns)
        elif match := _SETTINGS.search(line):
            settings = match
            log.expected_rows = _count_sizes(settings, int(settings[2]))
        elif (match := _REDUCED.search(line)) and settings:
            log.expected_rows = _count_sizes(settings, int(match[1]))
        elif match := _RANK.search(line):
            log.hosts.append(match[1])
        elif _HEADER.search(line):
            columns = line.split()
        elif match := _OUT_OF_BOUNDS.search(line):
            log.out_of_bounds = (log.out_of_bounds or 0) + int(match[1])
        elif match := _AVERAGE.search(line):
            log.average_busbw = _number(match[1])
            log.average_too_low |= bool(match[2])
    return log


def _whole_rows(lines: Iterable[str], log: NcclLog) -> Iterator[str]:
    """Yields the lines with each row in one piece: a row is printed in three, and NCCL_DEBUG lands between them."""
    row = ""
    for raw in lines:
        if (match := _COMPLAINT.search(raw)) and len(log.complaints) < _MAX_COMPLAINTS:
            log.complaints.append(match[0].strip()[:300])
        line = _without_nccl_log(raw, log.hosts).rstrip()
        if line.startswith("#") or _ROW_START.match(line):
            yield row
            row = line
        elif _ROW_START.match(row) and len(row) < 1000 and re.fullmatch(r"(?:[\d\s.e+-]|N/A|inf|nan)+", line):
            row += " " + line
    yield row


def _without_nccl_log(line: str, hosts: list[str]) -> str:
    """Cuts off a line of NCCL_DEBUG, which starts with the host's name and no space before it."""
    if "NCCL" not in line or not (match := _NCCL_LOG.search(line)):
        return line
    before = line[: match.start()]
    host = next((host for host in hosts if before.endswith(host)), None)
    return before.removesuffix(host) if host else re.sub(r"[A-Za-z][\w.-]{0,253}$", "", before[-1000:])


def _read_row(log: NcclLog, line: str, columns: list[str]) -> None:
    size, _count, _type, *cells = line.split()
    if cells and cells[0].isalpha():
        del cells[0]  # redop, which old versions leave blank for some collectives
    if "root" in columns:
        del cells[:1]
    halves = list(itertools.takewhile(_is_half, (cells[:4], cells[4:8])))
    speeds = [speed for half in halves if (speed := _number(half[2])) is not None]
    checks = [float(half[3]) for half in halves if half[3] != "N/A"]
    log.broken_rows += len(speeds) < 2
    if halves:
        # The older `error` column is a rounding delta, and above 0 when all is well.
        wrong = sum(checks) if checks and "#wrong" in columns else None
        log.rows.append(Row(int(size), max(speeds, default=None), wrong, checked=bool(checks)))


def _is_half(cells: list[str]) -> bool:
    """Whether `cells` are time, algbw, busbw and the result of checking."""
    return len(cells) == 4 and _number(cells[0]) is not None and (cells[3] == "N/A" or _number(cells[3]) is not None)


def _count_sizes(settings: re.Match[str], largest: int) -> int | None:
    smallest, step = int(settings[1]), int(settings[3])
    if settings[4] == "bytes":
        return (largest - smallest) // step + 1 if step else None
    if smallest == 0 or step < 2:
        return None
    return sum(smallest * step**power <= largest for power in range(64))


def _number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) and number >= 0 else None
