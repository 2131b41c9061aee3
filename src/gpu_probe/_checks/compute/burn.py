"""Under sustained tensor-core load every element of every product is right, and the GPU keeps its speed."""

import itertools
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.compute import throughput
from gpu_probe._model.check import GpuCheck
from gpu_probe._model.codes import RETEST, Code, with_limit
from gpu_probe._model.comparisons import CardUnderLoad, Fingerprint, Fingerprints, Speed, Speeds, Symptom
from gpu_probe._model.quantities import Elapsed, Tally, UnixTime
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._rules.tables import speeds as normal

if TYPE_CHECKING:
    from gpu_probe._checks.compute.workloads.burn import Burner

_ROUND_SECONDS, _REHEARSAL_ROUND_SECONDS = 10, 0.3
_SHORTEST_TIMED_SHARE = 0.3
_TIMED_EVERY = 3
_AGAIN = -1
_LATE_HOST = "the host, which did not hand it work fast enough"

_WRONG_VALUES = Code("burn.wrong-values", "Products under sustained load are wrong.", RETEST)
_UNVERIFIED = Code("burn.unverified", "The burn verified no product against a checked reference.", "Run again.")
_OK = Code("burn.ok", "Every element of every product under sustained load is right.")


class Round(msgspec.Struct, kw_only=True, omit_defaults=True):
    """One type, shape and set of data. A round's first fault is stored at once, in a reading of its own."""

    number: int
    number_type: str
    shape: str
    began: UnixTime
    products: Tally = 0
    seconds: Elapsed = 0
    wrong: Tally = 0
    example: str | None = None
    conditions: str = ""
    fingerprint: str | None = None
    wrong_reference: str | None = None
    tflops: float | None = None
    ran_dry: bool = False
    setting: throughput.Setting | None = None


def measure(task: Task) -> Iterator[Round]:
    from gpu_probe._checks.compute.workloads import burn, number_types
    from gpu_probe._checks.workloads import devices

    device = devices.open_for_checking(task.config.device, task.gpus)
    kinds = number_types.available(device)[0]
    longest = _REHEARSAL_ROUND_SECONDS if task.config.rehearsal else _ROUND_SECONDS
    left, turns = task.config.burn_in_seconds, itertools.count()
    end = time.monotonic() + left
    for number in [_AGAIN] if task.again else itertools.count():
        usual = number <= 0 or task.config.level != "deep" or number % _TIMED_EVERY == 0
        kind, shape = (burn.main_type(device), burn.SHAPE) if usual else burn.rotation(next(turns), kinds)
        burner = burn.Burner(device, kind, burn.sized_for(device, kind, shape), seed=number - _AGAIN)
        timed = usual and (number <= 0 or left >= _SHORTEST_TIMED_SHARE * longest)
        yield from _round(task, burner, number, min(longest, left), timed)
        del burner  # The next one needs its memory.
        if (left := min(left - longest, end - time.monotonic())) <= 0:
            return


def _round(task: Task, burner: "Burner", number: int, length: float, timed: bool) -> Iterator[Round]:
    from gpu_probe._checks.compute.workloads import burn
    from gpu_probe._checks.workloads import devices, repeatable

    def fresh() -> Round:
        return Round(number=number, number_type=burner.kind.name, shape=str(burner.shape), began=round(time.time(), 1))

    found, samples = fresh(), []
    windows: list[burn.Window] = []
    for window in burner.burn(length):
        found.products, found.wrong = found.products + window.products, found.wrong + window.wrong
        found.seconds, found.example = round(found.seconds + window.seconds, 3), found.example or window.example
        if window.wrong and not any(earlier.wrong for earlier in windows):
            yield found
            found = fresh()
        windows.append(window)
        if timed and not window.is_last:  # By then the GPU is idle.
            samples.append(throughput.sample(task))
    if timed:
        found.tflops, found.ran_dry = burn.sustained_tflops(burner, windows)
        found.setting = throughput.setting(task, devices.facts(burner.device), samples[1:] or samples)
    found.fingerprint, found.wrong_reference = burner.host_check.result()
    found.conditions = repeatable.conditions(burner.device, burner.shape)
    yield found


def judge(evidence: Evidence[Round]) -> Iterator[Finding]:
    """A wrong reference is left to the comparison of fingerprints, which can tell whether the GPU is alone."""
    rounds = evidence.readings
    products, burned = sum(each.products for each in rounds), sum(each.seconds for each in rounds)
    if faulty := [each for each in rounds if each.wrong or each.example]:
        first, wrong = faulty[0], sum(each.wrong for each in faulty)
        message = (
            f"{wrong:,} of {products:,} products are wrong, in {_types(faulty)}. "
            f"The first was {_when(rounds, first.began + first.seconds)}, in {first.shape}: {first.example}."
        )
        yield with_limit(_WRONG_VALUES("fail", message), wrong, "wrong products", 0, "the reference product")
    elif (
        not products
        or not burned
        or {each.number for each in rounds} != {each.number for each in rounds if each.fingerprint}
    ):
        yield _UNVERIFIED("error")
    elif not any(each.wrong_reference for each in rounds):
        length = f"{burned:.3g}" if burned < 100 else f"{burned:,.0f}"
        finding = _OK("pass", f"Every element of {products:,} products in {length} s of {_types(rounds)} is right.")
        yield with_limit(finding, 0, "wrong products", 0, "the reference product")


def fingerprints(evidence: Evidence[Round]) -> Iterator[Fingerprint]:
    for each in evidence.readings:
        if each.fingerprint:
            wrong = each.wrong_reference and f"{each.wrong_reference}, {_when(evidence.readings, each.began)}"
            name = "the second measurement" if each.number == _AGAIN else f"round {each.number + 1}"
            yield Fingerprint(f"the {each.number_type} products of {name}", each.conditions, each.fingerprint, wrong)


def speeds(evidence: Evidence[Round]) -> Iterator[Speed]:
    if timed := [each for each in evidence.readings if each.tflops is not None or each.setting]:
        measured = [throughput.figure(each.tflops, each.setting) for each in timed]
        card = measured[-1][1].card
        reference, ceiling = normal.burn(card, evidence.config.limits), normal.most_tflops(card)
        speed = throughput.speed(
            evidence, timed[0].number_type, "TFLOP/s", measured, reference, ceiling, timed[0].shape
        )
        yield replace(
            speed,
            depends_on_host=False,
            confounders=[why or _LATE_HOST * each.ran_dry for each, why in zip(timed, speed.confounders, strict=True)],
            times=[_when(evidence.readings, each.began) for each in timed],
        )


def _symptom(evidence: Evidence[Round]) -> str:
    """A library that does not repeat itself spoils most products. Stray errors on many GPUs are still the machine's."""
    return _types([each for each in evidence.readings if 2 * each.wrong > each.products])


def _types(rounds: Sequence[Round]) -> str:
    return ", ".join(dict.fromkeys(each.number_type for each in rounds))


def _when(rounds: Sequence[Round], moment: float) -> str:
    return f"{moment - rounds[0].began:,.0f} s into the burn, at {time.strftime('%H:%M:%S', time.gmtime(moment))} UTC"


CHECK = GpuCheck(
    name="burn",
    proves="Under sustained tensor-core load every element of every product is right, at the GPU's usual speed.",
    level="quick",
    reading=Round,
    measure=measure,
    judge=judge,
    progress_timeout=lambda config: config.timeouts.check + _ROUND_SECONDS,
    duration=lambda config: config.burn_in_seconds,
    rules=[
        Speeds(speeds, is_steady=True),
        Fingerprints(fingerprints),
        Symptom(_symptom),
        CardUnderLoad(lambda first: first.setting and first.setting.card),
    ],
)
