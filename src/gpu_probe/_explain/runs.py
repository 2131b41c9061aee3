"""Groups a file's lines into the runs of the tools that printed them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpu_probe._explain import torchrun
from gpu_probe._explain.text import Line
from gpu_probe._explain.trouble import ErrorLines
from gpu_probe._parsers import gpu_burn, kernel_log, nccl_log, nccl_tests, nvidia_smi
from gpu_probe._parsers.nvidia_smi import layouts

_MAX_OPEN_RUNS = 4096
_MAX_LISTED = 16
_MAX_LINES_BEFORE_A_RUN = 200
_RANK = re.compile(r"\[rank(\d{1,7})\]")
_COMMAND = re.compile(r"\s*(?:\++|\$|\[?[\w.-]+@[\w.-]+[^$#]{0,200}[$#]) ")
_PROGRAM_ERROR = re.compile(
    r"(?:(?:_perf\w*|gpu.burn): error while loading shared|There are not enough slots available"
    r"|uncorrectable (?:ECC error encountered|NVLink error detected)).*"
)
_OUT_OF_PLACE = re.compile(
    r"\| NVIDIA-SMI \d|NVSMI LOG=|<nvidia_smi_log>"
    r"|(?:temperature\.gpu|ecc\.errors\.[\w.]+|remapped_rows\.\w+)(?:, |$)"
)


@dataclass(frozen=True)
class Stray:
    """A line that is part of no run, but must still be reported."""

    kind: Literal["headless row", "unknown prefix", "no kernel log", "program error"]
    text: str = ""
    by_torchrun: bool = False
    """Whether the run's source is the host that torchrun reported for the rank."""


@dataclass(frozen=True)
class GpuList:
    gpus: int
    slices: int


Output = (
    gpu_burn.BurnLog
    | nccl_tests.NcclLog
    | nvidia_smi.Printout
    | nvidia_smi.ErrorMessage
    | kernel_log.Parser
    | Stray
    | GpuList
    | nccl_log.PortError
    | ErrorLines
)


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

    def feed(self, line: Line) -> bool:
        """Returns whether a judge will take the line into account."""
        is_burn = self._feed_benchmark(line, "gpu-burn", gpu_burn.Parser)
        is_nccl = self._feed_benchmark(line, "nccl-tests", nccl_tests.Parser)
        self._feed_nvidia_smi(line)
        if (transport := nccl_log.transport_of(line.text)) and (line.source, "nccl-tests") not in self._open_runs:
            # Only the first rank prints the table, and the other ranks' lines have labels of their own.
            if (latest := self._latest_nccl) and nccl_log.host_of(line.text) in latest.hosts:
                latest.note(transport)
            elif line.source is None:
                self._early_transports[transport] = line.number
        while len(self._open_runs) > _MAX_OPEN_RUNS:
            self._close(next(iter(self._open_runs)))
        return is_burn or is_nccl

    def has_begun_at(self, number: int) -> bool:
        return any(start == number for start, _ in self._open_runs.values())

    def take_ended(self, at_the_end: bool = False) -> list[Run]:
        for key in list(self._open_runs) if at_the_end else ():
            self._close(key)
        ended, self._ended = self._ended, []
        return ended

    def _close(self, key: tuple[str | None, str]) -> None:
        start, parser = self._open_runs.pop(key)
        self._ended.append(Run(start, key[0], nvidia_smi.finish(parser) if key[1] == "nvidia-smi" else parser.finish()))

    def _feed_benchmark(self, line: Line, name: str, tool: type[gpu_burn.Parser | nccl_tests.Parser]) -> bool:
        key, open_runs = (line.source, name), self._open_runs
        if key in open_runs and open_runs[key][1].is_over(line.text):
            self._close(key)
        if key not in open_runs:
            if not tool.starts(line.text):
                return False
            open_runs[key] = line.number, self._with_earlier_lines(tool(), line)
        return bool(open_runs[key][1].feed(line.text))

    def _with_earlier_lines(
        self, parser: gpu_burn.Parser | nccl_tests.Parser, line: Line
    ) -> gpu_burn.Parser | nccl_tests.Parser:
        """Feeds a new parser the earlier lines that belong to its run, and returns it."""
        if isinstance(parser, gpu_burn.Parser):
            for earlier in self.lists.take(line.source):
                parser.feed(earlier)
            return parser
        for transport, number in self._early_transports.items():
            if line.number - number <= _MAX_LINES_BEFORE_A_RUN:
                parser.note(transport)
        self._latest_nccl, self._early_transports = parser, {}
        return parser

    def _feed_nvidia_smi(self, line: Line) -> None:
        key, text = (line.source, "nvidia-smi"), line.text
        earlier = self._open_runs[key][1] if key in self._open_runs else None
        if earlier and layouts.takes(earlier, text):
            return
        if earlier:
            self._close(key)
        if layout := layouts.begin(text, after=earlier):
            self._open_runs[key] = line.number, layout
            layout.feed(text)
        elif nvidia_smi.is_headless_row(text):
            self._ended.append(Run(line.number, line.source, Stray("headless row")))


class _OtherLines:
    """Reads the lines that belong to no tool's run."""

    def __init__(self) -> None:
        self._error_lines, self._summaries = ErrorLines(), torchrun.Summaries()
        self._port_errors: list[nccl_log.PortError] = []
        self._by_rank: dict[str, Run] = {}
        """Each rank's first error, kept until torchrun names the rank's host."""
        self._previous_host: str | None = None

    def feed(self, line: Line, is_system_log: bool, may_be_system_log: bool) -> Run | None:
        previous_host, self._previous_host = self._previous_host, line.host
        if stray := _stray(line.raw, line.text):
            return self._attribute(stray, line, previous_host)
        if error := nccl_log.port_error(line.text):
            if nccl_log.is_new(error, self._port_errors):
                self._port_errors.append(error)
                return Run(line.number, line.source, error)
            return None
        self._error_lines.feed(line, is_system_log, may_be_system_log)
        failure = self._summaries.feed(line)
        return self._with_torchrun_host(failure) if failure else None

    def finish(self) -> Iterator[Run]:
        yield from filter(None, map(self._with_torchrun_host, self._summaries.unfinished()))
        yield from self._by_rank.values()
        yield Run(None, None, self._error_lines)

    def _attribute(self, stray: Stray, line: Line, previous_host: str | None) -> Run | None:
        if stray.kind != "program error":
            return Run(line.number, line.source, stray)
        # pdsh names the host on every line. A plain word before a single line is more likely a program's name.
        if line.host and (line.host == previous_host or any(map(str.isdigit, line.host))):
            return Run(line.number, line.host, stray)
        run = Run(line.number, None if line.source == line.host else line.source, stray)
        if not (rank := _RANK.search(line.raw)) or len(self._by_rank) >= _MAX_OPEN_RUNS:
            return run
        earlier = self._by_rank.setdefault(rank[1], run)
        return None if earlier.output == stray else run

    def _with_torchrun_host(self, failure: torchrun.Failure) -> Run | None:
        if failure.is_root_cause:
            self._error_lines.note(failure)
        run = self._by_rank.pop(failure.rank, None)
        if run and isinstance(run.output, Stray):
            return Run(run.line, failure.host, replace(run.output, by_torchrun=True))
        return None


def split(lines: Iterable[Line]) -> Iterator[Run]:
    """Yields each run as soon as it is over, so that a long file needs no more memory than a short one."""
    kernel, listed = kernel_log.Parser(), {"GPU": 0, "MIG": 0}
    tools, others = _Tools(), _OtherLines()
    for line in lines:
        number, source, text, raw = line[:4]
        # A command can quote the very words that it searches for.
        if "grep " in text or _COMMAND.match(text):
            kernel.end_unstamped()
            # A diff marks a line with "+", just as `set -x` marks a command.
            if not nvidia_smi.is_query_line(text := text.lstrip("+")):
                continue
            line = line._replace(text=text)
        kernel_lines = kernel.lines - kernel.guessed_lines
        if kernel.feed(raw, source, number):
            continue
        if kind := nvidia_smi.listed(text):
            listed[kind] += 1
            tools.lists.note(source, text)
        if complaint := nvidia_smi.complaint(raw):
            yield Run(number, source, complaint)
            continue
        is_understood = tools.feed(line)
        yield from tools.take_ended()
        if kernel.is_unstamped and tools.has_begun_at(number):
            kernel.end_unstamped()
        is_system_log = line.is_journal or kernel.lines - kernel.guessed_lines > kernel_lines
        if is_understood and not _stray(raw, text):
            continue
        if run := others.feed(line, is_system_log, kernel.is_unstamped):
            yield run

    yield from tools.take_ended(at_the_end=True)
    if kernel.certain:
        yield Run(None, None, kernel)
    if listed["GPU"]:
        yield Run(None, None, GpuList(listed["GPU"], listed["MIG"]))
    yield from others.finish()


def _stray(raw: str, text: str) -> Stray | None:
    if "dmesg: read kernel buffer failed" in raw:
        return Stray("no kernel log")
    # The parsers of gpu-burn and nccl-tests handle those tools' own errors.
    if (match := _PROGRAM_ERROR.search(raw)) and not any(
        words in text for words in ("Failure during", "Couldn't init", "Test ")
    ):
        return Stray("program error", match[0][:200].strip())
    if _OUT_OF_PLACE.search(text) and "--query" not in text and not layouts.begin(text):
        return Stray("unknown prefix")
    return None
