"""Switches all of a node's GPUs between idle and verified full load together, which finds a weak power supply."""

import contextlib
import random
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.compute import sm_votes
from gpu_probe._checks.compute.sm_votes import Dissent
from gpu_probe._checks.health import thermal
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.config import Config
from gpu_probe._model.overrides import check_settings
from gpu_probe._model.quantities import Tally, Watts
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import gpu_readings
from gpu_probe._rules.votes import majority

if TYPE_CHECKING:
    from gpu_probe._checks.compute.kernels.full_load import FullLoad

PERIODS = (2, 0.5, 0.1)
_JITTER = 0.25
_POLL_SECONDS = 0.01
_MIN_SLOWDOWNS = 3  # A change of clocks sets the flag for a moment.
_MIN_SWING = 0.3
_MAX_STORED = 8
_CHECK_POWER = "Exclude the node. Have its power supplies and the GPU's power cables inspected, and test it again."

_OK = Code("pulse.ok", "The GPU computed correctly while the node's load was switched on and off.")
_WRONG_VALUES = Code(
    "pulse.wrong-values", "The GPU gave wrong values while the node's load was switched on and off.", _CHECK_POWER
)
_SLOWDOWN = Code(
    "pulse.hw-slowdown", "The hardware cut the GPU's clocks in several pulses, and gave no reason.", _CHECK_POWER
)
_UNVERIFIED = Code("pulse.unverified", "Some SMs or periods have no verified pulse.", "Run again.")
_SWING_SMALL = Code(
    "pulse.swing-small",
    "The GPU's power changed little between idle and load, so the power supplies were hardly tested.",
    "Check that nothing else uses the GPU, and that its clocks are not locked low.",
)
_SWING_NOT_SHOWN = Code("pulse.swing-not-shown", "The GPU does not report its instant power.")


class Settings(msgspec.Struct, frozen=True):
    seconds: Annotated[float, msgspec.Meta(ge=1, le=86400, extra={"duration": True})] | None = None


class Pulse(NamedTuple):
    period: float
    idle_seconds: float
    load_seconds: float


class Pulses(msgspec.Struct, kw_only=True, omit_defaults=True):
    """What one GPU did at one period."""

    gpu: Gpu
    period: float
    pulses: Tally = 0
    """The number of pulses in which every SM voted."""
    wrong: Tally = 0
    dissents: list[Dissent] = []
    fingerprints: list[str] = []
    """The different results of the fixed work that follows each pulse."""
    power_brakes: Tally = 0
    slowdowns: Tally = 0
    """This and `power_brakes` count pulses."""
    least_w: Watts | None = None
    most_w: Watts | None = None


def seconds(config: Config) -> float:
    settings = check_settings("pulse", config.checks.get("pulse", {}), Settings)
    return settings.seconds or (30 if config.level == "deep" else 6)


def schedule(total_seconds: float, chance: random.Random) -> Iterator[Pulse]:
    """Nodes that pulse in step would swing a whole building's power. So each draws its own order and lengths."""
    delay = chance.uniform(0, max(PERIODS))
    for period in chance.sample(PERIODS, len(PERIODS)):
        spent = 0.0
        while spent < total_seconds / len(PERIODS):
            idle, load = (period / 2 * chance.uniform(1 - _JITTER, 1 + _JITTER) for _ in range(2))
            yield Pulse(period, delay + idle, load)
            spent, delay = spent + idle + load, 0


def measure(task: Task) -> Iterator[Pulses]:
    from gpu_probe._checks.compute.kernels import full_load, loading

    gpus = task.need_gpus()
    readings = {period: [Pulses(gpu=gpu, period=period) for gpu in gpus] for period in PERIODS}
    try:
        with loading.all_opened(gpus, "memory", "full_load") as contexts, contextlib.ExitStack() as cleanup:
            loads = [cleanup.enter_context(full_load.prepared(context)) for context in contexts]
            for load, reading in zip(loads, readings[min(PERIODS)], strict=True):
                _pulse([load], [reading], Pulse(0, 0, 0))  # One GPU at a time learns how much work fills a second.
            for pulse in schedule(seconds(task.config), random.SystemRandom()):
                _pulse(loads, readings[pulse.period], pulse)
    finally:  # What came before a GPU was lost is evidence too.
        yield from (reading for at_period in readings.values() for reading in at_period)


def _pulse(loads: Sequence["FullLoad"], readings: Sequence[Pulses], pulse: Pulse) -> None:
    flags = [set[str]() for _ in loads]

    def watch() -> None:
        for reading, seen in zip(readings, flags, strict=True):
            watts, reasons = gpu_readings.instant_power(reading.gpu)
            seen.update(reasons)
            if watts is not None:
                reading.least_w, reading.most_w = min(watts, reading.least_w or watts), max(watts, reading.most_w or 0)
        time.sleep(_POLL_SECONDS)

    idle_until = time.monotonic() + pulse.idle_seconds
    while time.monotonic() < idle_until:
        watch()
    for load in loads:
        load.start(pulse.load_seconds)
    watch()
    while any(load.is_running() for load in loads):
        watch()
    for load, reading, seen in zip(loads, readings, flags, strict=True):
        count = load.finish()
        dissents = count.dissents(load.unit)
        if fingerprint := load.fingerprint():
            reading.fingerprints = list(dict.fromkeys((*reading.fingerprints, fingerprint)))[:_MAX_STORED]
        reading.pulses += bool(fingerprint) and count.sms == load.sms
        reading.wrong += bool(dissents or (count.ballots and not count.winner))
        reading.dissents = reading.dissents or dissents[:_MAX_STORED]
        reading.power_brakes += "power_brake" in seen
        reading.slowdowns += "hw_slowdown" in seen and not seen & {"power_brake", "hw_thermal"}


def judge(evidence: Evidence[Pulses]) -> Iterator[Finding]:
    by_gpu = {gpu: [reading for reading in evidence.readings if reading.gpu == gpu] for gpu in evidence.gpus}
    results = {gpu: frozenset(f for reading in by_gpu[gpu] for f in reading.fingerprints) for gpu in by_gpu}
    tied = []
    for gpu, readings in by_gpu.items():
        card = evidence.cards.get(gpu.uuid or "")
        peers = [result for other, result in results.items() if other.name == gpu.name and len(result) == 1]
        findings = [*_shared_by_all_sms(results[gpu], majority(peers)), *_problems(readings)]
        if len(set(peers)) > 1 and not majority(peers):
            tied.append(gpu.label)
        elif not findings:
            findings += _without_problems(readings, card.power_limit_w if card else None)
        yield from (replace(finding, gpu=gpu) for finding in findings)
    if tied:
        yield _WRONG_VALUES("fail", f"GPUs {', '.join(tied)} gave different results, and there is no majority.")


def _shared_by_all_sms(own: frozenset[str], usual: frozenset[str] | None) -> Iterator[Finding]:
    if len(own) > 1:
        yield _WRONG_VALUES("fail", "The same work gave different results after different pulses.")
    elif own and usual and own != usual:
        yield _WRONG_VALUES("fail", "The same work gave another result than on most of the node's GPUs.")


def _without_problems(readings: Sequence[Pulses], power_limit_w: float | None) -> Iterator[Finding]:
    verified = {reading.period for reading in readings if reading.pulses and reading.fingerprints}
    if missing := [f"{period:g}" for period in PERIODS if period not in verified]:
        yield _UNVERIFIED("error", f"In no pulse at periods of {', '.join(missing)} s did every SM vote.")
    else:
        summary = f"{sum(reading.pulses for reading in readings):,} pulses at periods of {_periods(readings)} are right"
        if not (watts := [w for reading in readings for w in (reading.least_w, reading.most_w) if w is not None]):
            yield from (_OK("pass", f"{summary}."), _SWING_NOT_SHOWN("skip"))
            return
        swing, least = round(max(watts) - min(watts), 1), round(_MIN_SWING * (power_limit_w or 0), 1)
        message = f"{summary}. The power swung between {min(watts):,.0f} and {max(watts):,.0f} W."
        finding = _OK("pass", message) if swing >= least else _SWING_SMALL("warn", f"{message} That tests little.")
        yield with_limit(finding, swing, "W", least, f"{_MIN_SWING:.0%} of the GPU's power limit")


def _problems(readings: Sequence[Pulses]) -> Iterator[Finding]:
    if faulty := [reading for reading in readings if reading.wrong or reading.dissents]:
        dissents, wrong = [d for reading in faulty for d in reading.dissents], sum(reading.wrong for reading in faulty)
        where = f", on {sm_votes.listed(f'SM {dissent.sm}' for dissent in dissents)}" if dissents else ""
        message = f"The SMs' results differed in {wrong:,} of the pulses at periods of {_periods(faulty)}{where}."
        finding = _WRONG_VALUES("fail", message, parts=sm_votes.parts(dissent.sm for dissent in dissents))
        yield with_limit(finding, wrong, "wrong pulses", 0, "the GPU's other SMs")
    if braked := [reading for reading in readings if reading.power_brakes]:
        brakes = sum(reading.power_brakes for reading in braked)
        message = f"The power brake came on in {brakes:,} of the pulses at periods of {_periods(braked)}."
        yield with_limit(thermal.POWER_BRAKE("fail", message), brakes, "pulses", 0, "a sound power supply")
    elif (slowdowns := sum(reading.slowdowns for reading in readings)) >= _MIN_SLOWDOWNS:
        yield with_limit(_SLOWDOWN("warn"), slowdowns, "pulses", _MIN_SLOWDOWNS - 1, "a sound power supply")


def _periods(readings: Sequence[Pulses]) -> str:
    return f"{sm_votes.listed(f'{reading.period:g}' for reading in readings)} s"


CHECK = NodeCheck(
    name="pulse",
    proves="The GPUs compute correctly, with no power brake, while all of them switch between idle and full load.",
    level="deep",
    reading=Pulses,
    measure=measure,
    judge=judge,
    per="gpu",
    loads_gpus=True,
    settings=Settings,
    duration=seconds,
)
