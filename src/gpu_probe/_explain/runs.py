"""Sorts a file's lines into the runs of the tools that printed them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpu_probe._explain import torchrun
from gpu_probe._explain.text import Line
from gpu_probe._explain.trouble import Trouble
from gpu_probe._parsers import gpu_burn, kernel_log, nccl_log, nccl_tests, nvidia_smi
from gpu_probe._parsers.nvidia_smi import layouts

_MOST_OPEN_RUNS = 4096
_MOST_LISTED = 16
_MOST_LINES_BEFORE_A_RUN = 200
_RANK = re.compile(r"\[rank(\d{1,7})\]")
_COMMAND = re.compile(r"\s*(?:\++|\$|\[?[\w.-]+@[\w.-]+[^$#]{0,200}[$#]) ")
_MISHAP = re.compile(
    r"(?:(?:_perf\w*|gpu.burn): error while loading shared|There are not enough slots available"
    r"|uncorrectable (?:ECC error encountered|NVLink error detected)).*"
)
_OUT_OF_PLACE = re.compile(
    r"\| NVIDIA-SMI \d|NVSMI LOG=|<nvidia_smi_log>"
    r"|(?:temperature\.gpu|ecc\.errors\.[\w.]+|remapped_rows\.\w+)(?:, |$)"
)


@dataclass(frozen=True)
class Stray:
    """A line that is part of no run, but must not be passed over."""

    kind: Literal["headless row", "unknown prefix", "no kernel log", "mishap"]
    text: str = ""
    by_torchrun: bool = False
    """Whether the run's speaker is the host that torchrun gave for the rank."""


@dataclass(frozen=True)
class GpuList:
    gpus: int
    slices: int


Output = (
    gpu_burn.BurnLog
    | nccl_tests.NcclLog
    | nvidia_smi.Printout
    | nvidia_smi.Complaint
    | kernel_log.Parser
    | Stray
    | GpuList
    | nccl_log.PortError
    | Trouble
)


@dataclass(frozen=True)
class Run:
    line: int | None
    speaker: str | None
    output: Output


class _Lists:
    """gpu-burn opens with the list of `nvidia-smi -L`, which is known to be its own only by what follows."""

    def __init__(self) -> None:
        self._latest: dict[str | None, list[str]] = {}

    def note(self, speaker: str | None, text: str) -> None:
        earlier = [] if text.lstrip().startswith("GPU 0:") else self._latest.pop(speaker, [])
        self._latest[speaker] = [*earlier[-_MOST_LISTED:], text[:200]]
        if len(self._latest) > _MOST_OPEN_RUNS:
            self.take(next(iter(self._latest)))

    def take(self, speaker: str | None) -> list[str]:
        return self._latest.pop(speaker, [])


class _Tools:
    """Holds the runs that are under way, by speaker and tool."""

    def __init__(self) -> None:
        self.lists = _Lists()
        self._under_way: dict[tuple[str | None, str], tuple[int, Any]] = {}
        self._ended: list[Run] = []
        self._latest_nccl: nccl_tests.Parser | None = None
        self._early_ways: dict[nccl_log.Way, int] = {}

    def feed(self, line: Line) -> bool:
        """Returns whether a judge will take the line into account."""
        is_burn = self._feed_benchmark(line, "gpu-burn", gpu_burn.Parser)
        is_nccl = self._feed_benchmark(line, "nccl-tests", nccl_tests.Parser)
        self._feed_nvidia_smi(line)
        if (way := nccl_log.way_of(line.text)) and (line.speaker, "nccl-tests") not in self._under_way:
            # Only the first rank prints the table, and the other ranks' lines have labels of their own.
            if (latest := self._latest_nccl) and nccl_log.host_of(line.text) in latest.hosts:
                latest.note(way)
            elif line.speaker is None:
                self._early_ways[way] = line.number
        while len(self._under_way) > _MOST_OPEN_RUNS:
            self._close(next(iter(self._under_way)))
        return is_burn or is_nccl

    def has_begun_at(self, number: int) -> bool:
        return any(start == number for start, _ in self._under_way.values())

    def take_ended(self, at_the_end: bool = False) -> list[Run]:
        for key in list(self._under_way) if at_the_end else ():
            self._close(key)
        ended, self._ended = self._ended, []
        return ended

    def _close(self, key: tuple[str | None, str]) -> None:
        start, parser = self._under_way.pop(key)
        self._ended.append(Run(start, key[0], nvidia_smi.finish(parser) if key[1] == "nvidia-smi" else parser.finish()))

    def _feed_benchmark(self, line: Line, name: str, tool: type[gpu_burn.Parser | nccl_tests.Parser]) -> bool:
        key, under_way = (line.speaker, name), self._under_way
        if key in under_way and under_way[key][1].is_over(line.text):
            self._close(key)
        if key not in under_way:
            if not tool.starts(line.text):
                return False
            under_way[key] = line.number, self._begun(tool(), line)
        return bool(under_way[key][1].feed(line.text))

    def _begun(self, parser: gpu_burn.Parser | nccl_tests.Parser, line: Line) -> gpu_burn.Parser | nccl_tests.Parser:
        """Gives a new parser those earlier lines that belong to its run."""
        if isinstance(parser, gpu_burn.Parser):
            for earlier in self.lists.take(line.speaker):
                parser.feed(earlier)
            return parser
        for way, number in self._early_ways.items():
            if line.number - number <= _MOST_LINES_BEFORE_A_RUN:
                parser.note(way)
        self._latest_nccl, self._early_ways = parser, {}
        return parser

    def _feed_nvidia_smi(self, line: Line) -> None:
        key, text = (line.speaker, "nvidia-smi"), line.text
        earlier = self._under_way[key][1] if key in self._under_way else None
        if earlier and layouts.takes(earlier, text):
            return
        if earlier:
            self._close(key)
        if layout := layouts.begin(text, after=earlier):
            self._under_way[key] = line.number, layout
            layout.feed(text)
        elif nvidia_smi.is_headless_row(text):
            self._ended.append(Run(line.number, line.speaker, Stray("headless row")))


class _OtherLines:
    """Reads the lines that belong to no tool's run."""

    def __init__(self) -> None:
        self._trouble, self._summaries = Trouble(), torchrun.Summaries()
        self._port_errors: list[nccl_log.PortError] = []
        self._by_rank: dict[str, Run] = {}
        """Each rank's first mishap, which waits for torchrun to name the rank's host."""
        self._previous_host: str | None = None

    def feed(self, line: Line, is_system_log: bool, may_be_system_log: bool) -> Run | None:
        previous_host, self._previous_host = self._previous_host, line.host
        if stray := _stray(line.stamped, line.text):
            return self._placed(stray, line, previous_host)
        if error := nccl_log.port_error(line.text):
            if nccl_log.is_new(error, self._port_errors):
                self._port_errors.append(error)
                return Run(line.number, line.speaker, error)
            return None
        self._trouble.feed(line, is_system_log, may_be_system_log)
        failure = self._summaries.feed(line)
        return self._named(failure) if failure else None

    def finish(self) -> Iterator[Run]:
        yield from filter(None, map(self._named, self._summaries.unfinished()))
        yield from self._by_rank.values()
        yield Run(None, None, self._trouble)

    def _placed(self, stray: Stray, line: Line, previous_host: str | None) -> Run | None:
        if stray.kind != "mishap":
            return Run(line.number, line.speaker, stray)
        # pdsh names the host on every line. A plain word before a single line is more likely a program's name.
        if line.host and (line.host == previous_host or any(map(str.isdigit, line.host))):
            return Run(line.number, line.host, stray)
        run = Run(line.number, None if line.speaker == line.host else line.speaker, stray)
        if not (rank := _RANK.search(line.stamped)) or len(self._by_rank) >= _MOST_OPEN_RUNS:
            return run
        earlier = self._by_rank.setdefault(rank[1], run)
        return None if earlier.output == stray else run

    def _named(self, failure: torchrun.Failure) -> Run | None:
        if failure.is_root_cause:
            self._trouble.note(failure)
        run = self._by_rank.pop(failure.rank, None)
        if run and isinstance(run.output, Stray):
            return Run(run.line, failure.host, replace(run.output, by_torchrun=True))
        return None


def split(lines: Iterable[Line]) -> Iterator[Run]:
    """Yields each run as soon as it is over, so that a long file needs no more memory than a short one."""
    kernel, listed = kernel_log.Parser(), {"GPU": 0, "MIG": 0}
    tools, others = _Tools(), _OtherLines()
    for line in lines:
        number, speaker, text, stamped = line[:4]
        # A command can quote the very words that it searches for.
        if "grep " in text or _COMMAND.match(text):
            kernel.end_unstamped()
            # A diff marks a line as `set -x` does.
            if not nvidia_smi.is_query_line(text := text.lstrip("+")):
                continue
            line = line._replace(text=text)
        kernel_lines = kernel.lines - kernel.guessed_lines
        if kernel.feed(stamped, speaker, number):
            continue
        if kind := nvidia_smi.listed(text):
            listed[kind] += 1
            tools.lists.note(speaker, text)
        if complaint := nvidia_smi.complaint(stamped):
            yield Run(number, speaker, complaint)
            continue
        is_understood = tools.feed(line)
        yield from tools.take_ended()
        if kernel.is_unstamped and tools.has_begun_at(number):
            kernel.end_unstamped()
        is_system_log = line.is_journal or kernel.lines - kernel.guessed_lines > kernel_lines
        if is_understood and not _stray(stamped, text):
            continue
        if run := others.feed(line, is_system_log, kernel.is_unstamped):
            yield run

    yield from tools.take_ended(at_the_end=True)
    if kernel.certain:
        yield Run(None, None, kernel)
    if listed["GPU"]:
        yield Run(None, None, GpuList(listed["GPU"], listed["MIG"]))
    yield from others.finish()


def _stray(stamped: str, text: str) -> Stray | None:
    if "dmesg: read kernel buffer failed" in stamped:
        return Stray("no kernel log")
    # gpu-burn's and nccl-tests' own complaints are their parsers' to weigh.
    if (match := _MISHAP.search(stamped)) and not any(
        words in text for words in ("Failure during", "Couldn't init", "Test ")
    ):
        return Stray("mishap", match[0][:200].strip())
    if _OUT_OF_PLACE.search(text) and "--query" not in text and not layouts.begin(text):
        return Stray("unknown prefix")
    return None
