"""Reduces one rank's readings to what the rules for the whole job need."""

import itertools
import statistics
from collections.abc import Sequence

import msgspec

from gpu_probe._checks.training.llm import readings
from gpu_probe._checks.training.llm.readings import Dissent, End, Plan, Progress, Unsuited, Window
from gpu_probe._model.config import Limits
from gpu_probe._model.gpu_state import Card
from gpu_probe._model.task import Evidence

_LEAST_OF_THE_TIME = 0.9


class RankRun(msgspec.Struct, frozen=True):
    limits: Limits
    is_rehearsal: bool
    is_disturbed: bool
    """Whether another process, or a lack of CPUs, can have slowed the rank."""
    unsuited: Unsuited | None
    plan: Plan | None
    dissent: Dissent | None
    """The first one. A rank that was outvoted can have a second, if its weights then drift."""
    end: End | None
    steps: int = 0
    checked: int = 0
    is_whole: bool = False
    """Whether the windows cover every step and the planned time."""
    step_seconds: float = 0
    """The mean after the warm-up, which includes the repeats."""
    median: float = 0
    longest: float = 0
    first_loss: float | None = None
    lowest_loss: float | None = None
    last_loss: float = 0
    own_tflops: float = 0
    card: Card = Card()

    @classmethod
    def of(cls, evidence: Evidence[Progress]) -> "RankRun":
        stored, config = evidence.readings, evidence.config
        dissent = next((reading.dissent for reading in stored if reading.dissent), None)
        windows, alone = windows_of(evidence.readings), [reading.alone for reading in stored if reading.alone]
        has_neighbour = evidence.was_busy(evidence.gpu) or any(speed.setting.shows_other_process for speed in alone)
        plan = stored[0].plan
        about = config.limits, config.rehearsal, evidence.starved or has_neighbour, stored[0].unsuited, plan
        if len(windows) < 2 or not alone:
            return cls(*about, dissent, stored[-1].end)
        timed, end, losses = windows[1:], stored[-1].end, [w.loss for w in windows if w.loss is not None]
        last_steps = list(itertools.accumulate(window.steps for window in windows))
        return cls(
            *about,
            dissent,
            end,
            steps=last_steps[-1],
            checked=sum(window.checked for window in windows),
            is_whole=bool(end and end.steps == last_steps[-1] >= readings.MIN_STEPS)
            and last_steps == [window.last_step for window in windows]
            and windows[-1].ended >= _LEAST_OF_THE_TIME * (plan.planned_seconds if plan else 0)
            and all(map(_is_consistent, windows)),
            step_seconds=sum(window.seconds for window in timed) / sum(window.steps for window in timed),
            median=statistics.median(window.median for window in timed),
            longest=max(window.longest for window in timed),
            first_loss=windows[0].loss,
            lowest_loss=min(losses) if len(losses) == len(windows) else None,
            last_loss=windows[-1].loss or 0,
            own_tflops=statistics.median(speed.tflops for speed in alone),
            card=alone[-1].setting.card,
        )


def windows_of(stored: Sequence[Progress]) -> list[Window]:
    return [reading.window for reading in stored if reading.window]


def _is_consistent(window: Window) -> bool:
    return window.checked <= window.steps and window.median <= window.longest <= window.seconds
