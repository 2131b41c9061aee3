"""Parses gpu-burn's output. Its last lines and its exit code say too little, so every progress record is read."""

import re
from collections.abc import Iterable

import msgspec

_PROGRESS = re.compile(r"([\d.]+)%\s+proc'd:(.*?)errors:(.*?)(?:temps:(.*))?$")
_WORK = re.compile(r"(-?\d+) \((\S+) Gflop/s\)")
_ERRORS = re.compile(r"(-?\d+) *(\(DIED!\))?")
_TEMPERATURE = re.compile(r"(\d+) C|--")
_DURATION = re.compile(r"Burning for (\d+) seconds")
_COPIES = re.compile(r"thus performing (\d+) iterations")
_TESTED = re.compile(r"Tested (\d+) GPUs")
_VERDICT = re.compile(r"\bGPU (\d+): (OK|FAULTY)\s*$")
_COMPLAINT = re.compile(
    r"(Couldn't init|Failure during|No CUDA devices|No clients are alive|Low mem|terminate called).*"
)
_MAX_COMPLAINTS = 5
_MAX_GPUS = 1024


class BurnedGpu(msgspec.Struct):
    products: int = 0
    gflops: float | None = None
    max_errors: int = 0
    """The largest count printed while the worker lived. Counters are zeroed at each summary, and can overflow."""
    max_temperature_c: int | None = None
    batches: int = 0
    first_batch_percent: float = 0
    last_batch_percent: float = 0
    died: bool = False
    reported: str | None = None


class BurnLog(msgspec.Struct):
    gpus: list[BurnedGpu] = []
    """By position among the GPUs that CUDA showed it, which is not nvidia-smi's numbering."""
    seconds: int | None = None
    copies: int | None = None
    """Results in one batch. They are compared with each other, so one is too few."""
    tested: int | None = None
    complaints: list[str] = []


def parse(lines: Iterable[str]) -> BurnLog:
    """`lines` must be split at carriage returns too, as Python's text files do."""
    log = BurnLog()
    for line in lines:
        if match := _COMPLAINT.search(line):
            complaint = match[0].strip()[:300]
            if complaint not in log.complaints and len(log.complaints) < _MAX_COMPLAINTS:
                log.complaints.append(complaint)
        if "proc'd:" in line and (match := _PROGRESS.search(line)):
            _read_progress(log, match)
        elif match := _DURATION.search(line):
            log.seconds = int(match[1])
        elif match := _COPIES.search(line):
            log.copies = min(int(match[1]), int(match[1]) if log.copies is None else log.copies)
        elif match := _TESTED.search(line):
            log.tested = int(match[1])
        elif (match := _VERDICT.search(line)) and int(match[1]) < _MAX_GPUS:
            _gpu_at(log, int(match[1])).reported = match[2]
    return log


def _gpu_at(log: BurnLog, position: int) -> BurnedGpu:
    log.gpus.extend(BurnedGpu() for _ in range(position + 1 - len(log.gpus)))
    return log.gpus[position]


def _read_progress(log: BurnLog, record: re.Match[str]) -> None:
    temperatures = _TEMPERATURE.findall(record[4] or "")
    cells = zip(_WORK.findall(record[2]), _ERRORS.findall(record[3]), strict=False)
    for position, ((count, gflops), (errors, died)) in enumerate(cells):
        gpu, products = _gpu_at(log, position), int(count)
        gpu.died |= bool(died) or products < 0
        if gpu.died or products == 0:
            continue  # The counter of a worker that is not computing holds garbage.
        gpu.max_errors = max(gpu.max_errors, abs(int(errors)))
        if products > gpu.products:
            gpu.products, gpu.gflops = products, _number(gflops)
            gpu.batches += 1
            gpu.last_batch_percent = _number(record[1]) or 0
            if gpu.batches == 1:
                gpu.first_batch_percent = gpu.last_batch_percent
        if position < len(temperatures) and temperatures[position]:
            gpu.max_temperature_c = max(gpu.max_temperature_c or 0, int(temperatures[position]))


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d+(\.\d+)?", text) else None
