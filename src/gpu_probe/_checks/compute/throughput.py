"""What the checks that time a GPU have in common: what to note beside a speed, and what that says of its cause."""

import functools
import statistics
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.health import discovery
from gpu_probe._checks.health.thermal import CLOCKS, COOLING, POWER
from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.comparisons import Cause, Reference, Speed
from gpu_probe._model.gpu_state import Card, Sample
from gpu_probe._model.task import OTHER_PROCESS, Evidence, Task
from gpu_probe._platform import gpu_readings

_OWN_CONTEXT_MIB = 2048  # CUDA's context and libraries take about 800.

_BY_POWER_BRAKE = Code("speed.low-by-power-brake", "A GPU is slow, and its power brake is on.", POWER)
_BY_HEAT = Code("speed.low-by-heat", "A GPU is slow, and is throttled for heat.", COOLING)
_BY_SLOWDOWN = Code(
    "speed.low-by-hw-slowdown",
    "A GPU is slow, and the hardware has cut its clocks.",
    f"{COOLING} Check its power supplies too.",
)
_BY_POWER_LIMIT = Code(
    "speed.low-by-power-limit",
    "A GPU is slow, and its power limit is set low.",
    "Restore the limit (nvidia-smi -pl), and look for a cap from the BMC.",
)
_BY_CLOCK = Code("speed.low-by-clock", "A GPU is slow, and its clock is set low.", CLOCKS)


class Setting(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The GPU, and its state while it was timed."""

    card: Card
    throttle_reasons: list[str] = []
    """Of any sample."""
    sm_clock_mhz: float | None = None
    power_w: float | None = None
    temperature_c: float | None = None
    processes: int = 0
    outside_torch_mib: int = 0

    @property
    def shows_a_neighbour(self) -> bool:
        """By its memory too, since a container may not be shown others' processes. Grace keeps page cache there."""
        return self.processes > 1 or (self.outside_torch_mib > _OWN_CONTEXT_MIB and not self.card.c2c)


def sample(task: Task) -> Sample:
    return gpu_readings.sample(task.gpus[0]) if task.gpus else Sample()


def setting(task: Task, facts: tuple[int | None, str | None, int], samples: Sequence[Sample] = ()) -> Setting:
    """`facts` are torch's: the SMs, the compute capability, and the MiB in use that are not its own."""
    if not task.gpus:
        return Setting(card=Card())

    def middle(field: str) -> float | None:
        values = [value for each in samples if (value := getattr(each, field)) is not None]
        return statistics.median(values) if values else None

    sms, capability, outside = facts
    card = replace(gpu_readings.card(task.gpus[0]), sms=sms, capability=capability)
    if samples and all(each.throttle_reasons == ["clock_setting"] for each in samples):
        card = replace(card, clock_setting_mhz=middle("sm_clock_mhz"))  # A locked clock shows only so.
    return Setting(
        card=card,
        throttle_reasons=sorted({reason for each in samples for reason in each.throttle_reasons or ()}),
        sm_clock_mhz=middle("sm_clock_mhz"),
        power_w=middle("power_w"),
        temperature_c=middle("temperature_c"),
        processes=sum(len(set(busy.pids)) for busy in discovery.busy_gpus(task.gpus)),
        outside_torch_mib=outside,
    )


def figure(value: float | None, setting: Setting | None) -> tuple[float, Setting]:
    """A figure that is null, or has lost its setting, counts as 0. The judge then calls it impossible."""
    return (value or 0, setting) if setting else (0, Setting(card=Card()))


def speed(
    evidence: Evidence[msgspec.Struct],
    name: str,
    unit: str,
    measured: Sequence[tuple[float, Setting]],
    reference: Reference | None,
    ceiling: float,
    *alike: object,
) -> Speed:
    """`alike` is what peers must have in common, beside the model."""
    values, settings = zip(*measured, strict=True)
    card = settings[-1].card
    busy = evidence.was_busy(evidence.gpu)
    return Speed(
        name=name,
        unit=unit,
        values=values,
        reference=reference,
        ceiling=ceiling,
        peers=(card.model, card.sms, *alike),
        settings=card.settings,
        peers_can_fail=not card.is_slice,  # Slices of one card share its power, and its host link.
        causes=[_cause(each, within_its_means=not reference or value >= reference.warn) for value, each in measured],
        confounders=[OTHER_PROCESS if busy or each.shows_a_neighbour else "" for each in settings],
    )


@functools.lru_cache(maxsize=64)
def _state(*readings: float | None) -> str:
    known = [
        f"{value:,.0f} {unit}" for value, unit in zip(readings, ("MHz", "W", "C"), strict=True) if value is not None
    ]
    return f" ({', '.join(known)})" if known else ""


def _cause(setting: Setting, within_its_means: bool) -> Cause:
    """A lowered limit or clock is no cause of a speed that is low even for that setting."""
    card, reasons = setting.card, set(setting.throttle_reasons)
    state = _state(setting.sm_clock_mhz, setting.power_w, setting.temperature_c)
    if "power_brake" in reasons:
        return _by(_BY_POWER_BRAKE, f"The cause is the power brake{state}.")
    if reasons & {"hw_thermal", "sw_thermal"}:
        return _by(_BY_HEAT, f"The cause is heat{state}.")
    if "hw_slowdown" in reasons:
        return _by(_BY_SLOWDOWN, f"The hardware cut the clocks, for heat or for power{state}.")
    full = card.default_power_limit_w
    if within_its_means and full and card.power_limit_w and card.power_limit_w < 0.99 * full:
        message = f"Its power limit is set to {card.power_limit_w:g} W, not {full:g}{state}."
        action = f"Restore the limit (nvidia-smi -pl {full:g}), and look for a cap from the BMC."
        return Cause(message, action, _BY_POWER_LIMIT.name)
    if within_its_means and card.lowered_clock_mhz:
        return _by(_BY_CLOCK, f"Its clock is set to {card.lowered_clock_mhz:,.0f} MHz.")
    if "power_cap" in reasons:
        return Cause(f"It shows no cause but the power cap, which every loaded GPU has{state}.", RETEST)
    return Cause(f"It shows no cause{state}." if state else "", RETEST)


def _by(code: Code, message: str) -> Cause:
    return Cause(message, code.action, code.name)
