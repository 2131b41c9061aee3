"""Parses gpu-burn's output. Its summary and its exit code are not enough, so every progress record is read."""

import math
import re
import statistics
from collections.abc import Iterable
from typing import Annotated

import msgspec

from gpu_probe._model.quantities import Tally

# Copying from a browser drops the carriage returns between records.
_RECORD_START = re.compile(r"(?<![\d.])(\d{1,3}(?:\.\d{1,3})?)% {1,9}proc'd:")
_WORK = re.compile(r"(?<![\d-])(-?\d{1,20}) \((\S{1,40}) Gflop/s\)")
_ERRORS = re.compile(r"(-?\d{1,20}) *(\(DIED!\))?")
_TEMPERATURE = re.compile(r"(\d{1,4}) C|--")
_DURATION = re.compile(r"Burning for (\d{1,9}) seconds")
_COPIES = re.compile(r"thus performing (\d{1,20}) iterations")
_RESULT_BYTES = re.compile(r"Results are (\d{1,20}) bytes each")
_MODE = re.compile(r"of it\), using (FLOATS|DOUBLES)(, using Tensor Cores)?")
_MODEL = re.compile(r"\s*(GPU \d{1,3}:|MIG) (.{1,100}?) +(?:Device +\d+: )?\(UUID: ")
_TESTED = re.compile(r"Tested (\d{1,3}) GPUs")
_VERDICT = re.compile(r"\bGPU (\d{1,3}): (OK|FAULTY)\s*$")
_FIRST_LINE = re.compile(r"\s*GPU 0: .{1,100}\(UUID: ")
_GPU_BURN_LINE = re.compile(
    r"proc'd:|Burning for \d|Tested \d+ GPUs|GPU \d+: (?:OK|FAULTY)\s*$|Couldn't init (?:CUDA|a GPU test)"
    r"|No clients are alive|Initialized device \d+ with|Using compare file"
)
_ERROR_LINE = re.compile(
    r"(Couldn't init|Failure during|No CUDA devices|No clients are alive|Low mem|terminate called).*"
)
_MAX_COMPLAINTS = 5
_MAX_GPUS = 1000
_MAX_MODELS = 8
_MAX_RATES = 25

_Percent = Annotated[float, msgspec.Meta(ge=0, lt=1000)]


class BurnedGpu(msgspec.Struct):
    products: Tally = 0
    gflops: float | None = None
    max_errors: Tally = 0
    """The largest count printed while the worker ran. Counters are zeroed at each summary, and can overflow."""
    max_temperature_c: int | None = None
    batches: Tally = 0
    first_batch_percent: _Percent = 0
    last_batch_percent: _Percent = 0
    died: bool = False
    reported: str | None = None
    rates: list[float] = []
    """The rates of the last batches, in GFLOP/s. The first batch is left out, because it includes start-up."""
    max_gflops: float | None = None
    """The highest rate of any batch."""
    impossible_rate: str | None = None
    """The first rate of a finished batch that was zero, negative or not a number, as it was printed."""

    @property
    def median_gflops(self) -> float | None:
        return statistics.median_high(self.rates) if self.rates else None


class BurnLog(msgspec.Struct):
    gpus: list[BurnedGpu] = []
    """The GPUs in CUDA's order, which differs from nvidia-smi's numbering."""
    seconds: Tally | None = None
    copies: Tally | None = None
    """The number of results in one batch. They are compared with each other, so at least two are needed."""
    tested: Tally | None = None
    records: Tally = 0
    complaints: list[str] = []
    models: list[str] = []
    """The distinct models that nvidia-smi lists, whether tested or not. A MIG slice is listed as "MIG"."""
    mode: str | None = None
    """The precision, such as "fp32" or "fp64 -tc". It is None if the workers were killed before they flushed it."""
    result_bytes: Tally | None = None

    @property
    def matrix_size(self) -> int | None:
        width = 8 if (self.mode or "").startswith("fp64") else 4
        return math.isqrt(self.result_bytes // width) if self.result_bytes else None


class Parser:
    """Parses one run. Lines must also be split at carriage returns, as Python's text files do."""

    def __init__(self) -> None:
        self._log = BurnLog()
        self._percent = 0.0

    @staticmethod
    def starts(line: str) -> bool:
        return bool(_GPU_BURN_LINE.search(line))

    def is_over(self, line: str) -> bool:
        """Returns whether the line is from another run. "Burning for" is no proof: each worker repeats it at exit."""
        if match := _VERDICT.search(line):
            return int(match[1]) < len(self._log.gpus) and self._log.gpus[int(match[1])].reported is not None
        if self._log.tested is not None and (self.starts(line) or "terminate called" in line):
            return True
        record = _RECORD_START.search(line) if "proc'd" in line else None
        if record:
            return float(record[1]) < self._percent
        # On a terminal the list of GPUs comes after "Burning for".
        return bool(_FIRST_LINE.match(line) and (self._log.gpus or self._log.complaints or self._log.copies))

    def feed(self, line: str) -> bool:
        """Returns whether the judge will take the line into account."""
        log = self._log
        if error_match := _ERROR_LINE.search(line):
            complaint = error_match[0].strip()[:300]
            if complaint not in log.complaints and len(log.complaints) < _MAX_COMPLAINTS:
                log.complaints.append(complaint)
        if "proc'd:" in line:
            _, *records = _RECORD_START.split(line)
            for percent, record in zip(records[::2], records[1::2], strict=True):
                self._percent = float(percent)
                _read_progress(log, self._percent, record)
        elif match := _DURATION.search(line):
            log.seconds = log.seconds or int(match[1])
        elif match := _COPIES.search(line):
            log.copies = min(int(match[1]), int(match[1]) if log.copies is None else log.copies)
            log.result_bytes = int(size[1]) if (size := _RESULT_BYTES.search(line)) else log.result_bytes
        elif match := _MODE.search(line):
            log.mode = {"FLOATS": "fp32", "DOUBLES": "fp64"}[match[1]] + " -tc" * bool(match[2])
        elif "(UUID: " in line and (match := _MODEL.match(line)):
            model = "MIG" if match[1] == "MIG" else match[2]
            if model not in log.models and len(log.models) < _MAX_MODELS:
                log.models.append(model)
        elif match := _TESTED.search(line):
            log.tested = int(match[1])
        elif match := _VERDICT.search(line):
            _gpu_at(log, int(match[1])).reported = match[2]
        # Any C++ program can say "terminate called".
        return "proc'd:" in line or bool(error_match and error_match[1] != "terminate called")

    def finish(self) -> BurnLog:
        return self._log


def parse(lines: Iterable[str]) -> BurnLog:
    parser = Parser()
    for line in lines:
        parser.feed(line)
    return parser.finish()


def _gpu_at(log: BurnLog, position: int) -> BurnedGpu:
    log.gpus.extend(BurnedGpu() for _ in range(position + 1 - len(log.gpus)))
    return log.gpus[position]


def _read_progress(log: BurnLog, percent: float, record: str) -> None:
    log.records += 1
    work, _, rest = record.partition("errors:")
    counts, _, heat = rest.partition("temps:")
    temperatures = _TEMPERATURE.findall(heat)
    cells = zip(_WORK.findall(work)[:_MAX_GPUS], _ERRORS.findall(counts), strict=False)
    for position, ((count, gflops), (errors, died)) in enumerate(cells):
        gpu, products = _gpu_at(log, position), int(count)
        gpu.died |= bool(died) or products < 0
        if gpu.died or products == 0:
            continue  # The counter of a worker that is not computing holds garbage.
        gpu.max_errors = max(gpu.max_errors, abs(int(errors)))
        if rate := _number(gflops):
            gpu.max_gflops = max(gpu.max_gflops or 0, rate)
        else:
            gpu.impossible_rate = gpu.impossible_rate or gflops
        if products > gpu.products:
            gpu.products, gpu.gflops = products, rate
            gpu.batches += 1
            gpu.last_batch_percent = percent
            if gpu.batches == 1:
                gpu.first_batch_percent = gpu.last_batch_percent
            elif gpu.gflops:
                gpu.rates = [*gpu.rates[1 - _MAX_RATES :], gpu.gflops]
        if position < len(temperatures) and temperatures[position]:
            gpu.max_temperature_c = max(gpu.max_temperature_c or 0, int(temperatures[position]))


def _number(text: str) -> float | None:
    return float(text) if re.fullmatch(r"\d+(\.\d+)?(e\+?\d\d?)?", text) else None
