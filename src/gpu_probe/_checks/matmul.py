"""The device multiplies matrices correctly, by the host's account. At `deep` it keeps doing so on fresh data."""

import itertools
import time
from collections.abc import Iterator

import msgspec

from gpu_probe._checks.spec import RETEST, Check, Evidence, Task
from gpu_probe._records import Finding

_REPEATS = 8
_SECONDS_A_READING = 10


class Products(msgspec.Struct):
    elements: int
    wrong: int
    example: str | None = None


def measure(task: Task) -> Iterator[Products]:
    from gpu_probe._workloads import devices, gemm

    device = devices.open_device(task.config.device, task.gpus[0] if task.gpus else None)
    largest = 512 if task.config.rehearsal else 2048
    began = stored = time.monotonic()
    tally = Products(0, 0)
    for seed in itertools.count():
        result = gemm.verify_product(device, largest - seed * 37 % 256, _REPEATS, seed)
        tally = Products(tally.elements + result.elements, result.wrong, result.example)
        now = time.monotonic()
        last = result.wrong > 0 or now - began >= task.config.burn_in_seconds
        if last or now - stored >= _SECONDS_A_READING:
            yield tally
            tally, stored = Products(0, 0), now
        if last:
            return


def judge(evidence: Evidence[Products]) -> Iterator[Finding]:
    elements = sum(reading.elements for reading in evidence.readings)
    wrong = sum(reading.wrong for reading in evidence.readings)
    if wrong:
        example = next(reading.example for reading in evidence.readings if reading.wrong)
        finding = Finding("fail", f"{wrong:,} of {elements:,} elements of fp32 products are wrong: {example}.", RETEST)
    elif elements:
        finding = Finding("pass", f"All {elements:,} elements of fp32 products equal the host's.")
    else:
        finding = Finding("error", "No element was compared.", "Run again.")
    yield msgspec.structs.replace(finding, value=wrong, unit="wrong elements", limit=0, source="exact arithmetic")


CHECK = Check(
    name="matmul",
    proves="fp32 matrix products equal the host's exact answer, element for element.",
    level="quick",
    scope="gpu",
    reading=Products,
    measure=measure,
    judge=judge,
    runs_on_slices=True,
    deadline=lambda config: config.timeouts.check + config.burn_in_seconds,
)
