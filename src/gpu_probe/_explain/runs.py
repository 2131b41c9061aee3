"""Groups a file's lines into the runs of the tools that printed them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Protocol

from gpu_probe._explain import trouble
from gpu_probe._explain.jobs.kernel import Sightings
from gpu_probe._explain.jobs.log import JobLog
from gpu_probe._explain.text import Line, Text, excerpt
from gpu_probe._parsers import (
    dcgm_diag,
    gpu_burn,
    ibstat,
    job_lines,
    kernel_log,
    kernel_stamps,
    nccl_log,
    nccl_tests,
    nvidia_smi,
    wall_clock,
)
from gpu_probe._parsers.nvidia_smi import layouts, nvlink_status

_MAX_OPEN_RUNS = 4096
_MAX_LISTED = 16
_MAX_LINES_BEFORE_A_RUN = 200
_ORDINARY_BEFORE_SKIPPING = 200
_COMMAND = re.compile(r"\s*(?:\++|\$|\[?[\w.-]+@[\w.-]+[^$#]{0,200}[$#]) ")
_PROGRAM_ERROR = re.compile(
    r"(?:(?:_perf\w*|gpu.burn): error while loading shared|There are not enough slots available).*"
)
_OWN_ERRORS_OF_TOOLS = ("Failure during", "Couldn't init", "Test ")
_OUT_OF_PLACE = re.compile(
    r"\| NVIDIA-SMI \d|NVSMI LOG=|<nvidia_smi_log>"
    r"|(?:temperature\.gpu|ecc\.errors\.[\w.]+|remapped_rows\.\w+)(?:, |$)"
)


@dataclass(frozen=True)
class Stray:
    """A line that is part of no run, but must still be reported."""

    kind: Literal["headless row", "unknown prefix", "no kernel log", "program error"]
    text: str = ""


@dataclass(frozen=True)
class GpuList:
    gpus: int
    slices: int


Output = (
    gpu_burn.BurnLog
    | nccl_tests.NcclLog
    | nvidia_smi.Printout
    | nvidia_smi.ErrorMessage
    | Stray
    | GpuList
    | nccl_log.PortError
    | dcgm_diag.Diag
    | ibstat.Ibstat
    | nvlink_status.NvLinkStatus
)


class _Parser(Protocol):
    """Reads one run of a tool, line by line."""

    @staticmethod
    def starts(line: str, /) -> bool: ...
    def is_over(self, line: str, /) -> bool: ...
    def feed(self, line: str, /) -> object: ...
    def finish(self) -> Output | None: ...


_PARSERS: dict[str, type[_Parser]] = {
    "gpu-burn": gpu_burn.Parser,
    "nccl-tests": nccl_tests.Parser,
    "dcgmi diag": dcgm_diag.TableParser,
    "dcgmi diag --json": dcgm_diag.JsonParser,
    "dcgmi diag --iterations": dcgm_diag.IterationsParser,
    "ibstat": ibstat.Parser,
    "nvidia-smi nvlink": nvlink_status.Parser,
}


@dataclass(frozen=True)
class Run:
    line: int | None
    source: str | None
    output: Output


class _GpuLists:
    """Keeps each source's latest `nvidia-smi -L` list. gpu-burn starts with one, which only later lines reveal."""

    def __init__(self) -> None:
        self._latest: dict[str | None, list[str]] = {}

    def note(self, source: str | None, text: str) -> None:
        earlier = [] if text.lstrip().startswith("GPU 0:") else self._latest.pop(source, [])
        self._latest[source] = [*earlier[-_MAX_LISTED:], text[:200]]
        if len(self._latest) > _MAX_OPEN_RUNS:
            self.take(next(iter(self._latest)))

    def take(self, source: str | None) -> list[str]:
        return self._latest.pop(source, [])


class _Tools:
    """Holds the runs that have not ended yet, by source and tool."""

    def __init__(self) -> None:
        self.lists = _GpuLists()
        self._open_runs: dict[tuple[str | None, str], tuple[int, Any]] = {}
        self._ended: list[Run] = []
        self._latest_nccl: nccl_tests.Parser | None = None
        self._early_transports: dict[nccl_log.Way, int] = {}
        self.has_taken_line = False
        """Whether the latest line meant something to one of the parsers."""

    def feed(self, line: Line) -> bool:
        """Returns whether a judge will take the line into account."""
        is_taken = sum(self._feed_tool(line, name, tool) for name, tool in _PARSERS.items()) > 0
        self.has_taken_line = self._feed_nvidia_smi(line) or is_taken
        if (transport := nccl_log.transport_of(line.text)) and (line.source, "nccl-tests") not in self._open_runs:
            self.has_taken_line = True
            # Only the first rank prints the table, and the other ranks' lines have labels of their own.
            if (latest := self._latest_nccl) and nccl_log.host_of(line.text) in latest.hosts:
                latest.note(transport)
            elif line.source is None:
                self._early_transports[transport] = line.number
        while len(self._open_runs) > _MAX_OPEN_RUNS:
            self._close(next(iter(self._open_runs)))
        return is_taken

    def has_begun_at(self, number: int) -> bool:
        return any(start == number for start, _ in self._open_runs.values())

    def take_ended(self, at_the_end: bool = False) -> list[Run]:
        for key in list(self._open_runs) if at_the_end else ():
            self._close(key)
        ended, self._ended = self._ended, []
        return ended

    def _close(self, key: tuple[str | None, str]) -> None:
        start, parser = self._open_runs.pop(key)
        output = nvidia_smi.finish(parser) if key[1] == "nvidia-smi" else parser.finish()
        if output is not None:
            self._ended.append(Run(start, key[0], output))

    def _feed_tool(self, line: Line, name: str, tool: type[_Parser]) -> bool:
        key, open_runs = (line.source, name), self._open_runs
        if key in open_runs and open_runs[key][1].is_over(line.text):
            self._close(key)
        if key not in open_runs:
            if not tool.starts(line.text):
                return False
            open_runs[key] = line.number, self._with_earlier_lines(tool(), line)
        return bool(open_runs[key][1].feed(line.text))

    def _with_earlier_lines(self, parser: _Parser, line: Line) -> _Parser:
        """Feeds a new parser the earlier lines that belong to its run, and returns it."""
        if isinstance(parser, gpu_burn.Parser):
            for earlier in self.lists.take(line.source):
                parser.feed(earlier)
        if not isinstance(parser, nccl_tests.Parser):
            return parser
        for transport, number in self._early_transports.items():
            if line.number - number <= _MAX_LINES_BEFORE_A_RUN:
                parser.note(transport)
        self._latest_nccl, self._early_transports = parser, {}
        return parser

    def _feed_nvidia_smi(self, line: Line) -> bool:
        key, text = (line.source, "nvidia-smi"), line.text
        earlier = self._open_runs[key][1] if key in self._open_runs else None
        gpus = len(earlier.gpus) if earlier else 0
        if earlier and layouts.takes(earlier, text):
            # A layout passes over the lines of other programs.
            return len(earlier.gpus) != gpus or " : " in text or text.lstrip().startswith(("|", "+", "<"))
        if earlier:
            self._close(key)
        if layout := layouts.begin(text, after=earlier):
            self._open_runs[key] = line.number, layout
            layout.feed(text)
        elif nvidia_smi.is_headless_row(text):
            self._ended.append(Run(line.number, line.source, Stray("headless row")))
        return bool(layout)


class Splitter:
    """Hands each line of a file to the parser that it belongs to."""

    def __init__(self, job_log: JobLog) -> None:
        self.job_log = job_log
        self.kernel = kernel_log.Parser()
        self.sightings: dict[int, Sightings] = {}
        """They are keyed by the `id` of the kernel's event."""
        self.error_lines = trouble.ErrorLines()
        self._tools = _Tools()
        self._listed = {"GPU": 0, "MIG": 0}
        self._port_errors: list[nccl_log.PortError] = []
        self._is_ordinary = False

    def split(self, text: Text) -> Iterator[Run]:
        """Yields each run as soon as it is over, so that a long file needs no more memory than a short one."""
        ordinary_lines = 0
        for line in text:
            if line.skipped:
                self.job_log.skip(line.skipped, text.latest_skipped)
            self._is_ordinary = False
            runs = self._feed(line)
            yield from runs
            # What a line means can depend on the lines before it. So lines are skipped only after a quiet stretch.
            if runs or not self._is_ordinary:
                ordinary_lines = 0
                text.stop_skipping()
            elif (ordinary_lines := ordinary_lines + 1) > _ORDINARY_BEFORE_SKIPPING and _is_ordinary(text.form):
                text.skip_lines_of_this_form()
        self.job_log.skip(text.skipped_at_the_end, text.latest_skipped)
        self.job_log.finish()
        yield from self._tools.take_ended(at_the_end=True)
        if self._listed["GPU"]:
            yield Run(None, None, GpuList(self._listed["GPU"], self._listed["MIG"]))

    def _feed(self, line: Line) -> list[Run]:
        number, source, text, raw = line[:4]
        kernel, tools = self.kernel, self._tools
        # A command can quote the very words that it searches for.
        if "grep " in text or _COMMAND.match(text):
            kernel.end_unstamped()
            # A diff marks a line with "+", just as `set -x` marks a command.
            if not nvidia_smi.is_query_line(text := text.lstrip("+")):
                return []
            line = line._replace(text=text)
        all_kernel_lines, kernel_lines = kernel.lines, kernel.lines - kernel.guessed_lines
        is_surely_the_kernels = kernel.feed(raw, source, number)
        self._note_sighting(line)
        if is_surely_the_kernels:
            if "Killed process" in raw:
                self.job_log.feed(line, is_system_log=True)
            return []
        if kind := nvidia_smi.listed(text):
            self._listed[kind] += 1
            tools.lists.note(source, text)
        if (complaint := nvidia_smi.complaint(raw)) and "pyxis: " not in raw:
            return [Run(number, source, complaint)]
        is_understood = tools.feed(line)
        runs = tools.take_ended()
        if kernel.is_unstamped and tools.has_begun_at(number):
            kernel.end_unstamped()
        is_system_log = line.is_journal or kernel.lines - kernel.guessed_lines > kernel_lines
        stray = _stray(raw, text)
        is_a_tools_error = any(words in text for words in _OWN_ERRORS_OF_TOOLS) and "rror: " not in raw
        is_for_the_job = not is_understood or "NCCL " in raw or "uncorrectable" in raw
        is_news = not stray and not is_a_tools_error and is_for_the_job and self.job_log.feed(line, is_system_log)
        if stray:
            runs.append(Run(number, source, stray))
        elif not is_understood:
            runs += self._feed_other(line, is_system_log)
        self._is_ordinary = not (is_news or kind or tools.has_taken_line or kernel.lines > all_kernel_lines)
        return runs

    def _note_sighting(self, line: Line) -> None:
        if event := self.kernel.take_latest_event():
            if id(event) not in self.sightings:
                self.sightings[id(event)] = Sightings(excerpt(line.raw, 0), event.host)
            self.sightings[id(event)].note(line.raw)
        elif "Linux version " in line.raw:
            host, time = kernel_stamps.read(line.raw, line.source).host, wall_clock.time_in(line.raw)
            for sightings in self.sightings.values():
                if sightings.host == host:
                    sightings.next_boot = sightings.next_boot or time

    def _feed_other(self, line: Line, is_system_log: bool) -> Iterator[Run]:
        if not (error := nccl_log.port_error(line.text)):
            self.error_lines.feed(line, is_system_log, self.kernel.is_unstamped)
        elif nccl_log.is_new(error, self._port_errors):
            self._port_errors.append(error)
            yield Run(line.number, line.source, error)


def _is_ordinary(form: str) -> bool:
    """Returns whether the line would mean nothing with other numbers either, such as with 1 error instead of 0."""
    return trouble.is_ordinary(form) and not job_lines.match(form)


def _stray(raw: str, text: str) -> Stray | None:
    if "dmesg: read kernel buffer failed" in raw:
        return Stray("no kernel log")
    if (match := _PROGRAM_ERROR.search(raw)) and not any(words in text for words in _OWN_ERRORS_OF_TOOLS):
        return Stray("program error", match[0][:200].strip())
    if _OUT_OF_PLACE.search(text) and "--query" not in text and not layouts.begin(text):
        return Stray("unknown prefix")
    return None
