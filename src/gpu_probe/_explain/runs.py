"""Sorts a file's lines into the runs of the tools that printed them."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from gpu_probe._explain.text import Line
from gpu_probe._formats import gpu_burn, kernel_log, nccl_tests, nvidia_smi
from gpu_probe._formats.nvidia_smi import layouts

_MOST_OPEN_RUNS = 4096
_MOST_LISTED = 16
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


def split(lines: Iterable[Line]) -> Iterator[Run]:
    """Each run as soon as it is over, so that a long file needs no more memory than a short one."""
    kernel, listed = kernel_log.Parser(), {"GPU": 0, "MIG": 0}
    lists = _Lists()
    under_way: dict[tuple[str | None, str], tuple[int, Any]] = {}

    def close(key: tuple[str | None, str]) -> Run:
        start, parser = under_way.pop(key)
        return Run(start, key[0], nvidia_smi.finish(parser) if key[1] == "nvidia-smi" else parser.finish())

    for number, speaker, text, stamped in lines:
        # A command can quote the very words that it searches for.
        if "grep " in text or _COMMAND.match(text) or kernel.feed(stamped, speaker, number):
            continue
        if kind := nvidia_smi.listed(text):
            listed[kind] += 1
            lists.note(speaker, text)
        if complaint := nvidia_smi.complaint(stamped):
            yield Run(number, speaker, complaint)
            continue

        for name, tool in (("gpu-burn", gpu_burn.Parser), ("nccl-tests", nccl_tests.Parser)):
            key = speaker, name
            if key in under_way and under_way[key][1].is_over(text):
                yield close(key)
            if key not in under_way and tool.starts(text):
                under_way[key] = number, tool()
                for earlier in lists.take(speaker) if tool is gpu_burn.Parser else ():
                    under_way[key][1].feed(earlier)
            if key in under_way:
                under_way[key][1].feed(text)

        key = speaker, "nvidia-smi"
        if key not in under_way or not layouts.takes(under_way[key][1], text):
            ended = under_way[key][1] if key in under_way else None
            if ended:
                yield close(key)
            if layout := layouts.begin(text, after=ended):
                under_way[key] = number, layout
                layout.feed(text)
            elif nvidia_smi.is_headless_row(text):
                yield Run(number, speaker, Stray("headless row"))
        if stray := _stray(stamped, text):
            yield Run(number, speaker, stray)
        while len(under_way) > _MOST_OPEN_RUNS:
            yield close(next(iter(under_way)))

    yield from map(close, list(under_way))
    if kernel.certain:
        yield Run(None, None, kernel)
    if listed["GPU"]:
        yield Run(None, None, GpuList(listed["GPU"], listed["MIG"]))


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
