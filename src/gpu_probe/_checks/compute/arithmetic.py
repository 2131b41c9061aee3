"""Checks that results on random numbers stay within derived bounds of the host's, and repeat bit for bit."""

from collections.abc import Iterator

import msgspec

from gpu_probe._model.check import GpuCheck
from gpu_probe._model.codes import RETEST, Code, with_limit
from gpu_probe._model.comparisons import Fingerprint, Fingerprints, SameReadingCount, Symptom
from gpu_probe._model.quantities import Tally
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task

_SEED = 1

_UNSTEADY = Code("arithmetic.unsteady", "Repeats of the same calculation give different bits.", RETEST)
_NO_CASES = Code("arithmetic.no-cases", "No test case was run.", "Run again.")
_OK = Code("arithmetic.ok", "Every case is within its bounds, and repeats bit for bit.")


class Trials(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The results of the test cases. Each dict is keyed by a group of cases, such as "bf16 attention"."""

    conditions: str
    cases: Tally = 0
    fingerprints: dict[str, str] = {}
    wrong: dict[str, str] = {}
    unsteady: dict[str, str] = {}


def measure(task: Task) -> Iterator[Trials]:
    """Yields a reading after each number type with a fault, so that the fault is stored even if the GPU then dies."""
    from gpu_probe._checks.compute.workloads import arithmetic, cases, number_types
    from gpu_probe._checks.workloads import devices, repeatable

    device = devices.open_for_checking(task.config.device, task.gpus)
    normal, small = cases.Normal(_SEED), device.type != "cuda"
    by_type = [list(cases.of_type(kind, normal, small)) for kind in number_types.available(device)[0]]
    reading = Trials(conditions=repeatable.conditions(device, normal.fingerprint()))
    for type_cases in by_type:
        for case in type_cases:
            trial, group = arithmetic.try_case(device, case), f"{case.kind.name} {case.family}"
            reading.cases += 1
            reading.fingerprints[group] = repeatable.fingerprint([trial.result], reading.fingerprints.get(group, ""))
            for faults, example in ((reading.wrong, trial.wrong), (reading.unsteady, trial.unsteady)):
                if example:
                    faults.setdefault(group, example)
        if reading.wrong or reading.unsteady or type_cases is by_type[-1]:
            yield reading
            reading = Trials(conditions=reading.conditions)


def judge(evidence: Evidence[Trials]) -> Iterator[Finding]:
    """Leaves an out-of-bounds result to the fingerprint comparison, which shows whether other GPUs have it too."""
    readings = evidence.readings
    cases = sum(reading.cases for reading in readings)
    if unsteady := {group: example for reading in readings for group, example in reading.unsteady.items()}:
        message = f"Repeats give different bits in {', '.join(unsteady)}: {next(iter(unsteady.values()))}."
        yield with_limit(_UNSTEADY("fail", message), len(unsteady), "groups of cases", 0, "its own first result")
    elif not cases or not any(reading.fingerprints for reading in readings):
        yield _NO_CASES("error")
    elif not any(reading.wrong for reading in readings):
        types = dict.fromkeys(group.split()[0] for reading in readings for group in reading.fingerprints)
        yield _OK("pass", f"{cases} cases in {', '.join(types)} are within their bounds, and repeat bit for bit.")


def fingerprints(evidence: Evidence[Trials]) -> Iterator[Fingerprint]:
    for reading in evidence.readings:
        for group, digest in reading.fingerprints.items():
            if group not in reading.unsteady:
                yield Fingerprint(group, reading.conditions, digest, reading.wrong.get(group))


CHECK = GpuCheck(
    name="arithmetic",
    proves="Products, functions, reductions, convolution, attention and inverses are correct, and equal on all GPUs.",
    level="quick",
    reading=Trials,
    measure=measure,
    judge=judge,
    rules=[
        Fingerprints(fingerprints),
        Symptom(lambda evidence: tuple(group for reading in evidence.readings for group in reading.unsteady)),
        SameReadingCount(),
    ],
)
