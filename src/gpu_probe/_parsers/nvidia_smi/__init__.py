"""Parses what nvidia-smi prints: `-q`, `-q -x`, `--query-gpu`, the default table, `-L`, and its error messages."""

import re
from collections.abc import Iterable

import msgspec

from gpu_probe._model.gpu_state import GpuState, pci_address
from gpu_probe._model.records import Gpu
from gpu_probe._parsers.nvidia_smi import layouts
from gpu_probe._parsers.nvidia_smi.cells import ADDRESS
from gpu_probe._parsers.nvidia_smi.layouts import Layout
from gpu_probe._parsers.nvidia_smi.query import Query

_ERROR_LINE = re.compile(
    r"(?:Unable to (?:determine|detect) the device handle for|Failed to initialize NVML"
    r"|NVIDIA-SMI (?:has failed|couldn)|No devices were found"
    r"|nvidia-smi: (?:command )?not found|infoROM is corrupted).*"
)
_LISTED = re.compile(r"\s*(GPU|MIG) .{1,100}\(UUID: (?:GPU|MIG)-")
_HEADLESS_ROW = re.compile(
    r"(?:^|, )(?:(?:Not )?Active|0x[0-9A-F]{16}|\[(?:GPU requires reset|Unknown Error)\])(?:,|$)"
)


class Printout(msgspec.Struct):
    layout: str = ""
    gpus: list[GpuState] = []
    attached: int | None = None
    gaps: list[str] = []
    lacks_values: bool = False
    """Whether readings may be missing for the GPUs that the output does show."""


class ErrorMessage(msgspec.Struct, frozen=True):
    text: str
    gpu: Gpu | None


def complaint(line: str) -> ErrorMessage | None:
    if not (match := _ERROR_LINE.search(line)):
        return None
    address = re.search(ADDRESS, match[0][:200])
    return ErrorMessage(match[0][:200].strip(), Gpu(None, pci_address=pci_address(address[0])) if address else None)


def listed(line: str) -> str | None:
    """Returns "GPU" or "MIG" for a line of `nvidia-smi -L`, and None for any other line."""
    return match[1] if "(UUID: " in line and (match := _LISTED.match(line)) else None


def is_headless_row(line: str) -> bool:
    """Returns whether the line is a row of `--format=csv,noheader` with health readings."""
    return ", " in line and bool(_HEADLESS_ROW.search(line))


def is_query_line(line: str) -> bool:
    return Query.starts(line)


def finish(layout: Layout) -> Printout:
    """Returns the parsed output. It has no GPUs and no gaps if the lines turned out to be another program's."""
    if isinstance(layout, Query):
        if layout.is_empty:
            return Printout()
        layout.settle()
    gpus = [cells.state() for cells in layout.gpus]
    gaps = list(layout.gaps())
    lacks_values = bool(gaps) or any(cells.unreadable for cells in layout.gpus)
    if not gpus or (layout.attached or len(gpus)) != len(gpus):
        gaps.insert(0, f"it has {len(gpus)} of {layout.attached} GPUs" if layout.attached else "it has no GPU")
    if unreadable := [field for cells in layout.gpus for field in cells.unreadable]:
        gaps.append(f"the value of {unreadable[0].replace('_', ' ')} cannot be read")
    return Printout(layout.name, gpus, layout.attached, gaps, lacks_values)


def parse(lines: Iterable[str]) -> Printout:
    """Parses the first output of nvidia-smi in the lines."""
    layout = None
    for line in lines:
        layout = layout or layouts.begin(line)
        if layout and not layouts.takes(layout, line):
            break
    return finish(layout) if layout else Printout()
