"""What the checks that a group of ranks runs have in common."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from gpu_probe._checks.spec import Task
from gpu_probe._checks.validity import MISSING
from gpu_probe._config import Config
from gpu_probe._errors import NotApplicable
from gpu_probe._traffic import Seat, Traffic

if TYPE_CHECKING:
    from gpu_probe._workloads.meeting import Team

GIB = 2**30
NO_TIMING = MISSING("error", "No timing is recorded.")

_SMALL_BYTES = 4 * 2**20


def seat(task: Task, needs_two: bool = False) -> Seat:
    assert task.seat
    if needs_two and task.seat.size < 2:
        raise NotApplicable(f"it needs two {'ranks' if task.config.rehearsal else 'GPUs'}")
    return task.seat


@contextlib.contextmanager
def team(task: Task, needs_two: bool = False) -> Iterator["Team"]:
    from gpu_probe._workloads import meeting

    with meeting.met(seat(task, needs_two), task.config, task.gpus, task.slot or 0, task.check) as met:
        yield met


def large(task: Task) -> int:
    """The elements of a large case."""
    return 2**24 if seat(task).timed else 2**18


def largest(task: Task, size: int) -> int:
    """The bytes up to which to time."""
    return size if seat(task).timed else _SMALL_BYTES


def deadline(config: Config) -> float:
    """At the most. A group is given up on as soon as it does not get on."""
    return config.timeouts.check + 10 * config.fabric.patience


def verified(readings: Sequence[Traffic]) -> list[int]:
    """The size of the group, for each reading in which the rank has verified some results."""
    return [each.ranks for each in readings if each.results and each.ranks]


def results(readings: Sequence[Traffic]) -> str:
    return f"{sum(each.results for each in readings):,} results a rank are right"


def amount(size: int) -> str:
    return next(
        f"{size // unit:,} {name}"
        for unit, name in ((GIB, "GiB"), (2**20, "MiB"), (1024, "KiB"), (1, "B"))
        if size >= unit
    )


def latency(timed: Traffic) -> str:
    return f"latency {timed.timings[0].seconds * 1e6:,.0f} us"
