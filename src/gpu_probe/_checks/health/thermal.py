"""Checks temperatures against the GPU's own thresholds, hardware slowdowns, and a lowered power limit or clock."""

import itertools
import time
from collections.abc import Iterator

from gpu_probe._checks.health import site_limits, state
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.config import Limits
from gpu_probe._model.gpu_state import LOWERED_CLOCK, Thermal
from gpu_probe._model.records import Finding, Status
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import gpu_readings
from gpu_probe._rules import tables

_SAMPLE_INTERVAL_SECONDS = 0.1
_HOT_FOR_ANY_GPU_C = 90
_HOT_FOR_ANY_MEMORY_C = 95  # A limit in T.Limit form does not give the memory's top temperature.
COOLING = "Exclude the node, and check its fans, airflow or coolant, and the GPU's heat sink."
POWER = "Exclude the node, and check its power supplies, their cables and the BMC's event log."
CLOCKS = "Restore the clocks (nvidia-smi -rgc; nvidia-smi -rac), or set limits.sm_clock_mhz."

FLAGS_NOT_SHOWN = Code("thermal.flags-not-shown", "Slowdown and power brake flags are not shown.", is_unavailable=True)
POWER_BRAKE = Code(
    "thermal.power-brake", "The power brake is on: the board's power supply has told the GPU to slow down.", POWER
)
_HW_THERMAL_SLOWDOWN = Code(
    "thermal.hw-thermal-slowdown", "The hardware has cut the GPU's clocks because of heat.", COOLING
)
_SW_THERMAL_SLOWDOWN = Code(
    "thermal.sw-thermal-slowdown", "The driver has lowered the GPU's clocks because of heat.", COOLING
)
_HW_SLOWDOWN = Code(
    "thermal.hw-slowdown",
    "The hardware has cut the GPU's clocks, because of heat or power.",
    "Exclude the node, and check its cooling, its power supplies and the BMC's event log.",
)
_TOO_HOT = Code("thermal.too-hot", "The GPU or its memory is too hot.", COOLING)
_CLOCK_NOT_SHOWN = Code("thermal.clock-not-shown", "The GPU's clock setting is not shown.")
_CLOCK_LOW = Code("thermal.clock-low", "The GPU's clock is set low.", CLOCKS, not_cleared_with=(_CLOCK_NOT_SHOWN,))
_POWER_LIMIT_LOW = Code(
    "thermal.power-limit-low",
    "The GPU's power limit is set low.",
    "Restore it (nvidia-smi -pl) and look for a cap from the BMC, or set limits.power_limit_w.",
)
_POWER_LIMIT_NOT_SHOWN = Code(
    "thermal.power-limit-not-shown", "The GPU's power limit is not shown.", is_unavailable=True
)
_NOT_SHOWN = Code(
    "thermal.not-shown",
    "The GPU shows no temperature and no slowdown flags.",
    gap="not-applicable",
    is_unavailable=True,
)
_OK = Code("thermal.ok", "The GPU is cool enough, and nothing slows it down.")


def measure(task: Task) -> Iterator[Thermal]:
    """Samples each GPU twice, because a change of clocks sets the hardware slowdown flag for a moment."""
    sections = [gpu_readings.thermal(gpu) for gpu in task.need_gpus()]
    for pause in (0, _SAMPLE_INTERVAL_SECONDS):
        time.sleep(pause)
        for section in sections:
            section.samples.append(gpu_readings.sample(section.gpu))
    yield from sections


def judge(evidence: Evidence[Thermal]) -> Iterator[Finding]:
    def problems(section: Thermal) -> Iterator[Finding]:
        if not section.errors:
            yield from state.unanswered(sample_errors(section))
        if not sample_errors(section):
            yield from state.missing_value(evidence, section, "temperature", lambda s: peak(s, "temperature_c"))
        yield from slowdowns(section, evidence.config.limits)
        yield from _power_limit(section, evidence.config.limits)
        if evidence.gpu_inventory and not section.errors:  # Saved output often leaves the settings out.
            yield from _settings_in_order(section, evidence.config.limits)
        if peak(section, "temperature_c") is not None and all(s.throttle_reasons is None for s in section.samples):
            yield FLAGS_NOT_SHOWN("skip")

    return state.judge_gpus(evidence.readings, problems, _summary)


def sample_errors(section: Thermal) -> dict[str, str]:
    return {name: text for sample in section.samples if sample.errors for name, text in sample.errors.items()}


def peak(section: Thermal, field: str) -> float | None:
    known: list[float] = [value for sample in section.samples if (value := getattr(sample, field)) is not None]
    return max(known) if known else None


def slowdowns(section: Thermal, limits: Limits) -> Iterator[Finding]:
    """Reports heat and throttling. It ignores the software power cap, which a healthy GPU under load always has."""
    reasons = [sample.throttle_reasons or () for sample in section.samples]
    seen = set().union(*reasons)
    if "power_brake" in seen:
        yield POWER_BRAKE("fail")
    heat = list(_heat(section))
    yield from heat
    if "hw_thermal" in seen and not any(finding.status == "fail" for finding in heat):
        yield _HW_THERMAL_SLOWDOWN("fail")
    elif not heat and "sw_thermal" in seen and any("sw_thermal" in now and "idle" not in now for now in reasons):
        yield _SW_THERMAL_SLOWDOWN("warn")

    if "hw_slowdown" in seen and not seen & {"power_brake", "hw_thermal"}:
        flags = ["hw_slowdown" in now for now in reasons]
        causes = "its cooling, its power supplies and the BMC's event log"
        if any(map(all, itertools.pairwise(flags))):
            yield _HW_SLOWDOWN("fail", action=f"Exclude the node, and check {causes}.")
        elif flags == [True]:
            yield _HW_SLOWDOWN(
                "warn", "The hardware slowdown flag is set.", f"Read it again. If it is still set, check {causes}."
            )
    yield from _clock(section, limits)


def _heat(section: Thermal) -> Iterator[Finding]:
    core, memory = peak(section, "temperature_c"), peak(section, "memory_temperature_c")
    unknown = section.slowdown_c is None and section.max_operating_c is None
    rules: tuple[tuple[float | None, float | None, Status, str, str], ...] = (
        (core, section.slowdown_c, "fail", "GPU", "the card's slowdown temperature"),
        (core, section.max_operating_c, "warn", "GPU", "the card's top operating temperature"),
        (core, _HOT_FOR_ANY_GPU_C if unknown else None, "warn", "GPU", tables.DEFAULT_SOURCE),
        (memory, section.memory_max_c, "warn", "GPU's memory", "the card's top memory temperature"),
        (
            memory,
            None if section.memory_max_c else _HOT_FOR_ANY_MEMORY_C,
            "warn",
            "GPU's memory",
            tables.DEFAULT_SOURCE,
        ),
    )
    for degrees, limit, status, part, source in rules:
        if degrees is not None and limit is not None and degrees >= limit:
            yield with_limit(_TOO_HOT(status, f"The {part} is too hot."), degrees, "C", limit, source)
            return


def _clock(section: Thermal, limits: Limits) -> Iterator[Finding]:
    """Reports a low clock setting. A locked clock shows only as the sole throttle reason of a busy GPU."""
    locked_clocks = [
        sample.sm_clock_mhz
        for sample in section.samples
        if sample.throttle_reasons == ["clock_setting"] and sample.sm_clock_mhz and sample.utilization_percent
    ]
    setting = max(locked_clocks, default=None) or section.clock_setting_mhz
    if limits.sm_clock_mhz:
        floor, source = limits.sm_clock_mhz, "limits.sm_clock_mhz"
    elif section.default_clock_mhz:
        floor, source = section.default_clock_mhz, "the card's default"
    else:
        floor, source = LOWERED_CLOCK * (section.max_clock_mhz or 0), "three quarters of the card's top clock"
    if setting and setting < 0.99 * floor:
        finding = _CLOCK_LOW("fail" if limits.sm_clock_mhz else "warn")
        yield with_limit(finding, setting, "MHz", floor, source)


def _power_limit(section: Thermal, limits: Limits) -> Iterator[Finding]:
    floor = limits.power_limit_w or section.default_power_limit_w
    if floor and section.power_limit_w is not None and section.power_limit_w < 0.99 * floor:
        action = f"Restore it (nvidia-smi -pl {floor:g}) and look for a cap from the BMC, or set limits.power_limit_w."
        finding = _POWER_LIMIT_LOW("fail" if limits.power_limit_w else "warn", action=action)
        source = "limits.power_limit_w" if limits.power_limit_w else "the card's default"
        yield with_limit(finding, section.power_limit_w, "W", floor, source)


def _settings_in_order(section: Thermal, limits: Limits) -> Iterator[Finding]:
    """Reports the settings that are not too low: each is either not shown, or meets the site's limit."""
    if section.power_limit_w is None:
        yield (
            site_limits.unread("power_limit_w", "the GPU's power limit")
            if limits.power_limit_w
            else _POWER_LIMIT_NOT_SHOWN("skip")
        )
    elif limits.power_limit_w and not any(_power_limit(section, limits)):
        yield site_limits.met("power_limit_w", value=section.power_limit_w, unit="W", limit=limits.power_limit_w)
    if any(_clock(section, limits)):
        return
    if not section.clock_setting_mhz:  # This is no error, because a locked clock still shows under load.
        yield _CLOCK_NOT_SHOWN("skip")
    elif limits.sm_clock_mhz:
        yield site_limits.met("sm_clock_mhz", value=section.clock_setting_mhz, unit="MHz", limit=limits.sm_clock_mhz)


def _summary(section: Thermal) -> Finding:
    degrees, top = peak(section, "temperature_c"), section.max_operating_c or section.slowdown_c
    parts = [] if degrees is None else [f"{degrees:g} C" + (f" of at most {top:g}" if top else "")]
    if any(sample.throttle_reasons is not None for sample in section.samples):
        parts.append("no slowdown" if parts else "No slowdown")
    if not parts:
        return _NOT_SHOWN("skip")
    if section.power_limit_w:
        parts.append(f"power limit {section.power_limit_w:g} W")
    return _OK("pass", f"{', '.join(parts)}.")


CHECK = NodeCheck(
    name="thermal",
    proves="No GPU is too hot, slowed by its hardware, or set to a low power limit or clock.",
    level="passive",
    per="gpu",
    reading=Thermal,
    measure=measure,
    judge=judge,
)
