"""Checks that the device multiplies integer matrices exactly as the host does, in every number type that it has."""

from collections.abc import Iterator

import msgspec

from gpu_probe._model.check import GpuCheck
from gpu_probe._model.codes import RETEST, Code, with_limit
from gpu_probe._model.comparisons import SameReadingCount, Symptom
from gpu_probe._model.quantities import Tally
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task

_WRONG_VALUES = Code("matmul.wrong-values", "Integer matrix products are wrong (silent data corruption).", RETEST)
_OK = Code("matmul.ok", "Every product equals the host's exact answer.")
_NOTHING_COMPARED = Code("matmul.nothing-compared", "No element was compared.", "Run again.")
_TYPE_UNSUPPORTED = Code("matmul.type-unsupported", "torch cannot multiply in one number type on this GPU.")


class Products(msgspec.Struct, omit_defaults=True):
    elements: Tally
    wrong: Tally
    example: str | None = None
    number_type: str = "fp32"
    refusal: str | None = None
    """The reason that torch gave for rejecting the number type."""


def measure(task: Task) -> Iterator[Products]:
    from gpu_probe._checks.compute.workloads import gemm, number_types
    from gpu_probe._checks.workloads import devices

    device = devices.open_for_checking(task.config.device, task.gpus)
    kinds, refused = number_types.available(device)
    yield from (Products(0, 0, number_type=name, refusal=why) for name, why in refused.items())
    for kind in kinds:
        results = [gemm.verify_product(device, kind, shape) for shape in gemm.shapes(device)]
        example = next((result.example for result in results if result.example), None)
        yield Products(
            sum(result.elements for result in results), sum(result.wrong for result in results), example, kind.name
        )


def judge(evidence: Evidence[Products]) -> Iterator[Finding]:
    tested = [reading for reading in evidence.readings if not reading.refusal]
    faulty = [reading for reading in tested if reading.wrong or reading.example]

    def count(readings: list[Products]) -> str:
        types = ", ".join(dict.fromkeys(reading.number_type for reading in readings))
        return f"{sum(reading.elements for reading in readings):,} elements of {types} products"

    wrong = sum(reading.wrong for reading in faulty)
    if faulty:
        finding = _WRONG_VALUES("fail", f"{wrong:,} of {count(faulty)} are wrong: {faulty[0].example}.")
    elif tested and all(reading.elements for reading in tested):
        finding = _OK("pass", f"All {count(tested)} equal the host's.")
    else:
        finding = _NOTHING_COMPARED("error")
    yield with_limit(finding, wrong, "wrong elements", 0, "exact arithmetic")
    for reading in (reading for reading in evidence.readings if reading.refusal):
        yield _TYPE_UNSUPPORTED("skip", f"torch cannot multiply in {reading.number_type} here ({reading.refusal}).")


CHECK = GpuCheck(
    name="matmul",
    proves="Integer matrix products equal the host's exact answer, in every type that the GPU has.",
    level="quick",
    reading=Products,
    measure=measure,
    judge=judge,
    rules=[
        Symptom(lambda evidence: tuple((r.number_type, r.example) for r in evidence.readings if r.wrong)),
        SameReadingCount(),
    ],
)
