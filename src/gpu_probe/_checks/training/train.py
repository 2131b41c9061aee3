"""ResNet50 trains under DDP on all nodes together: it learns, the replicas agree, and no rank holds the others up."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpu_probe._checks.compute import throughput
from gpu_probe._checks.training import training_run
from gpu_probe._checks.training.training_run import Course, Steps, StepTimes
from gpu_probe._model.check import TrainingCheck
from gpu_probe._model.comparisons import AcrossRanks, Speed, Speeds
from gpu_probe._model.config import Config
from gpu_probe._model.quantities import MOST_IMAGES_A_SECOND
from gpu_probe._model.records import Gpu
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import host, imports, progress_marker

if TYPE_CHECKING:
    from gpu_probe._checks.training.workloads.replica import Replica, Step

_DOWNLOAD_SECONDS = {"auto": 30, "cifar10": 600, "synthetic": 0}
_SECONDS_A_READING = 0.5
_MOST_LOSSES = 50
_PARTS, _FEWEST_STEPS_A_PART = 4, 3

_replica: "Replica | None" = None


def start_deadline(config: Config) -> float:
    """Up to the first step. From then on `timeouts.step` applies."""
    return config.timeouts.start + _DOWNLOAD_SECONDS[config.train.data]


def replica_of(config: Config, gpus: tuple[Gpu, ...]) -> "Replica":
    """Returns the rank's model. The stage's first check builds it, and the others share it."""
    global _replica
    _replica = _replica or _build_replica(config, gpus)
    return _replica


def _build_replica(config: Config, gpus: tuple[Gpu, ...]) -> "Replica":
    progress_marker.working("the import of torch")
    imports.quickly("gpu_probe._checks.training.workloads.replica")
    from gpu_probe._checks.training.workloads import images
    from gpu_probe._checks.training.workloads.replica import Replica
    from gpu_probe._checks.workloads import group, repeatable

    settings, node = config.train, host.node_name()
    repeatable.insist()
    # The supervisor's deadlines come first, so that it sees who is waiting before torch gives up.
    ranks = group.join(config.device, gpus, node, start_deadline(config) + config.timeouts.step)
    root = Path(settings.data_path) if settings.data_path else host.cache_folder() / "data"
    data = images.choose(ranks, node, settings.data, root, _DOWNLOAD_SECONDS[settings.data])
    return Replica(ranks, data, config.training_size[1], settings.lr, settings.seed)


def measure(task: Task) -> Iterator[Steps]:
    replica, (planned, batch_size) = replica_of(task.config, task.gpus), task.config.training_size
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


def _setting(task: Task, replica: "Replica") -> throughput.Setting:
    """Without the memory that is not torch's: NCCL's buffers would pass for a neighbour's."""
    from gpu_probe._checks.workloads import devices

    own = replace(task, gpus=(task.gpus[(task.local_rank or 0) % len(task.gpus)],)) if task.gpus else task
    return throughput.setting(own, (*devices.facts(replica.group.device)[:2], 0), [throughput.sample(own)])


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
        "where ranks share a GPU": evidence.local_size > len(evidence.gpus),
        "without a CUDA graph, where the host sets the pace": bool(first.why_eager),
        "in so short a run": len(last.times.compute) < _PARTS,
    }
    measured = [(round(first.batch_size / seconds, 1), last.setting) for seconds in last.times.compute]
    name = f"forward and backward (batch {first.batch_size})"  # History and baselines compare by name.
    speed = throughput.speed(evidence, name, "images/s", measured, None, MOST_IMAGES_A_SECOND)
    unjudged = next((why for why, holds in obstacles.items() if holds), "")
    yield replace(speed, peers=None, unjudged=unjudged) if unjudged else speed


CHECK = TrainingCheck(
    name="train",
    proves="ResNet50 learns CIFAR10 under DDP across all nodes, the replicas stay identical, and no rank is slow.",
    level="quick",
    reading=Steps,
    measure=measure,
    judge=training_run.judge_first_layout,
    timeout=start_deadline,
    rules=[Speeds(speeds), AcrossRanks(Course.of, training_run.judge)],
)
