"""ResNet50 trains under DDP on all nodes together: it learns, the replicas agree, and no rank holds the others up."""

import functools
import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpu_probe._checks import pace, training_run
from gpu_probe._checks.spec import Check, Evidence, Speed, Task
from gpu_probe._checks.training_run import Course, Steps, StepTimes
from gpu_probe._config import Config
from gpu_probe._quantities import (
    MOST_IMAGES_A_SECOND,
)
from gpu_probe._records import Gpu
from gpu_probe._system import host, imports, trail

if TYPE_CHECKING:
    from gpu_probe._workloads.replica import Replica, Step

_DOWNLOAD_SECONDS = {"auto": 30, "cifar10": 600, "synthetic": 0}
_SECONDS_A_READING = 0.5
_MOST_LOSSES = 50
_PARTS, _FEWEST_STEPS_A_PART = 4, 3


def sizes(config: Config) -> tuple[int, int]:
    """Steps, and images a step for each rank."""
    epochs, batches, batch_size = (1, 12, 8) if config.rehearsal else (8, 50, 1024)
    settings = config.train
    return (settings.epochs or epochs) * (settings.batches_per_epoch or batches), settings.batch_size or batch_size


def start_deadline(config: Config) -> float:
    """Up to the first step. From then on `timeouts.step` applies."""
    return config.timeouts.start + _DOWNLOAD_SECONDS[config.train.data]


@functools.cache
def replica_of(config: Config, gpus: tuple[Gpu, ...]) -> "Replica":
    """The stage's checks share it, and the first of them pays for it."""
    trail.working("the import of torch")
    imports.quickly("gpu_probe._workloads.replica")
    from gpu_probe._workloads import group, images, repeatable
    from gpu_probe._workloads.replica import Replica

    settings, node = config.train, host.node_name()
    repeatable.insist()
    # The supervisor's deadlines come first, so that it sees who is waiting before torch gives up.
    ranks = group.join(config.device, gpus, node, start_deadline(config) + config.timeouts.step)
    root = Path(settings.data_path) if settings.data_path else host.cache_folder() / "data"
    data = images.choose(ranks, node, settings.data, root, _DOWNLOAD_SECONDS[settings.data])
    return Replica(ranks, data, sizes(config)[1], settings.lr, settings.seed)


def measure(task: Task) -> Iterator[Steps]:
    replica, (planned, batch_size) = replica_of(task.config, task.gpus), sizes(task.config)
    stride, steps = math.ceil(planned / _MOST_LOSSES), list["Step"]()
    with replica.aside():
        alone = [replica.step_alone(number) for number in range(2 if task.config.rehearsal else min(20, planned + 1))]
    reading = Steps(
        planned=planned,
        stride=stride,
        batch_size=batch_size,
        world=replica.group.size,
        lr=task.config.train.lr,
        device=replica.group.device.type,
        number_type=replica.own.number_type,
        data=replica.images.source,
        note=replica.images.note,
        why_eager=replica.own.why_eager,
    )
    is_finite, stored = True, 0.0
    for number in range(1, planned + 1):
        steps.append(step := replica.step())
        if number == 1:
            reading.first_loss = step.loss
        # No later step would show what the last all-reduce has done to the weights.
        if is_finite and not (step.is_finite and (number < planned or replica.has_finite_weights())):
            is_finite, reading.not_finite_from = False, number
            reading.highest_loss = max((each.loss for each in steps[:-1]), default=None)
        if number % stride == 0 or number == planned:
            latest = steps[-(number % stride or stride) :]
            reading.losses.append(round(sum(each.loss for each in latest) / len(latest), 4))
        if time.monotonic() - stored >= _SECONDS_A_READING:
            yield reading
            reading, stored = Steps(), time.monotonic()
    times = _times(steps[training_run.WARM_UP - 1 :], alone)
    yield replace(reading, times=times, setting=_setting(task, replica), replica=replica.fingerprint())


def _setting(task: Task, replica: "Replica") -> pace.Setting:
    """Without the memory that is not torch's: NCCL's buffers would pass for a neighbour's."""
    from gpu_probe._workloads import devices

    own = replace(task, gpus=(task.gpus[(task.slot or 0) % len(task.gpus)],)) if task.gpus else task
    return pace.setting(own, (*devices.facts(replica.group.device)[:2], 0), [pace.sample(own)])


def _times(steps: Sequence["Step"], alone: Sequence["Step"]) -> StepTimes | None:
    """The first of each only marks when the next began."""
    if not (lengths := sorted(_lengths(steps))):
        return None
    compute, size = [step.compute_seconds for step in steps[1:]], len(lengths) // _PARTS
    parts = [compute[at * size : (at + 1) * size] for at in range(_PARTS)] if size >= _FEWEST_STEPS_A_PART else []
    figures = sum(lengths) / len(lengths), statistics.median(lengths), lengths[math.ceil(0.99 * len(lengths)) - 1]
    mean, median, p99, lone = (round(figure, 6) for figure in (*figures, statistics.median(_lengths(alone))))
    return StepTimes(mean, median, p99, lone, [round(statistics.median(part), 6) for part in parts or [compute]])


def _lengths(steps: Sequence["Step"]) -> list[float]:
    return [later.ended - step.ended for step, later in itertools.pairwise(steps)]


def speeds(evidence: Evidence[Steps]) -> Iterator[Speed]:
    """Without its waits, which all ranks would share with the slowest."""
    first, last = evidence.readings[0], evidence.readings[-1]
    if not last.times or not last.setting or any(reading.not_finite_from for reading in evidence.readings):
        return
    obstacles = {
        "where ranks share a GPU": evidence.slots > len(evidence.gpus),
        "without a CUDA graph, where the host sets the pace": bool(first.why_eager),
        "in so short a run": len(last.times.compute) < _PARTS,
    }
    measured = [(round(first.batch_size / seconds, 1), last.setting) for seconds in last.times.compute]
    name = f"forward and backward (batch {first.batch_size})"  # History and baselines compare by name.
    speed = pace.speed(evidence, name, "images/s", measured, None, MOST_IMAGES_A_SECOND)
    unjudged = next((why for why, holds in obstacles.items() if holds), "")
    yield replace(speed, peers=None, unjudged=unjudged) if unjudged else speed


CHECK = Check(
    name="train",
    proves="ResNet50 learns CIFAR10 under DDP across all nodes, the replicas stay identical, and no rank is slow.",
    level="quick",
    scope="rank",
    stage="train",
    reading=Steps,
    measure=measure,
    judge=training_run.judge_first_layout,
    brief=Course.of,
    together=training_run.judge,
    speeds=speeds,
    deadline=start_deadline,
)
