"""On random numbers the device stays within derived bounds of the host, and gives the same bits every time."""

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
_NO_CASES = Code("arithmetic.no-cases", "No case was tried.", "Run again.")
_OK = Code("arithmetic.ok", "Every case is within its bounds, and repeats bit for bit.")


class Trials(msgspec.Struct, kw_only=True, omit_defaults=True):
    """The keys are groups of cases, such as "bf16 attention"."""

    conditions: str
    cases: Tally = 0
    fingerprints: dict[str, str] = {}
    wrong: dict[str, str] = {}
    unsteady: dict[str, str] = {}


def measure(task: Task) -> Iterator[Trials]:
    """A reading for each type with a fault, so that it is on record if the GPU then fails altogether."""
    from gpu_probe._checks.compute.workloads import arithmetic, cases, number_types
    from gpu_probe._checks.workloads import devices, repeatable

    device = devices.open_for_checking(task.config.device, task.gpus)
    normal, small = cases.Normal(_SEED), device.type != "cuda"
    by_type = [list(cases.of_type(kind, normal, small)) for kind in number_types.available(device)[0]]
    found = Trials(conditions=repeatable.conditions(device, normal.fingerprint()))
    for own in by_type:
        for case in own:
            trial, group = arithmetic.try_case(device, case), f"{case.kind.name} {case.family}"
            found.cases += 1
            found.fingerprints[group] = repeatable.fingerprint([trial.result], found.fingerprints.get(group, ""))
            for faults, example in ((found.wrong, trial.wrong), (found.unsteady, trial.unsteady)):
                if example:
                    faults.setdefault(group, example)
        if found.wrong or found.unsteady or own is by_type[-1]:
            yield found
            found = Trials(conditions=found.conditions)


def judge(evidence: Evidence[Trials]) -> Iterator[Finding]:
    """A result beyond its bound is left to the comparison of fingerprints, which can tell whether the GPU is alone."""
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
    proves="Products, functions, reductions, convolution, attention and inverses are right, and the same on all GPUs.",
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
