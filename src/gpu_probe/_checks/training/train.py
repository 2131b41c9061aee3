"""Trains ResNet50 with DDP on all nodes, and checks that it learns, the replicas agree and there is no straggler."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpu_probe._checks.compute import throughput
from gpu_probe._checks.training import frame, training_run
from gpu_probe._checks.training.training_run import RankSummary, Steps, StepTimes
from gpu_probe._model.check import TrainingCheck
from gpu_probe._model.comparisons import AcrossRanks, Speed, Speeds
from gpu_probe._model.config import Config
from gpu_probe._model.quantities import MAX_IMAGES_PER_SECOND
from gpu_probe._model.records import Gpu
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import host

if TYPE_CHECKING:
    from gpu_probe._checks.training.workloads.replica import Replica, Step

_READING_INTERVAL_SECONDS = 0.5
_MAX_LOSSES = 50
_PARTS, _MIN_STEPS_PER_PART = 4, 3

_replica: "Replica | None" = None


def replica_of(config: Config, gpus: tuple[Gpu, ...]) -> "Replica":
    """Returns the rank's model. The stage's first check builds it, and the others share it."""
    global _replica
    _replica = _replica or _build_replica(config, gpus)
    return _replica


def _build_replica(config: Config, gpus: tuple[Gpu, ...]) -> "Replica":
    ranks = frame.join(config, gpus, "gpu_probe._checks.training.workloads.replica")
    from gpu_probe._checks.training.workloads import images
    from gpu_probe._checks.training.workloads.replica import Replica

    settings, node = config.train, host.node_name()
    root = Path(settings.data_path) if settings.data_path else host.cache_folder() / "data"
    data = images.choose(ranks, node, settings.data, root, frame.DOWNLOAD_SECONDS[settings.data])
    return Replica(ranks, data, config.training_size[1], settings.lr, settings.seed)


def measure(task: Task) -> Iterator[Steps]:
    replica, (planned, batch_size) = replica_of(task.config, task.gpus), task.config.training_size
    stride, steps = math.ceil(planned / _MAX_LOSSES), list["Step"]()
    with replica.rolled_back():
        alone = [replica.step_alone(number) for number in range(2 if task.config.rehearsal else min(20, planned + 1))]
    reading = Steps(
        planned=planned,
        stride=stride,
        batch_size=batch_size,
        world=replica.group.size,
        lr=task.config.train.lr,
        device=replica.group.device.type,
        number_type=replica.local.number_type,
        data=replica.images.source,
        note=replica.images.note,
        why_eager=replica.local.why_eager,
    )
    is_finite, stored = True, 0.0
    for number in range(1, planned + 1):
        steps.append(step := replica.step())
        if number == 1:
            reading.first_loss = step.loss
        # No later step would show what the last all-reduce has done to the weights.
        if is_finite and not (step.is_finite and (number < planned or replica.has_finite_weights())):
            is_finite, reading.not_finite_from = False, number
            reading.highest_loss = max((s.loss for s in steps[:-1]), default=None)
        if number % stride == 0 or number == planned:
            latest = steps[-(number % stride or stride) :]
            reading.losses.append(round(sum(s.loss for s in latest) / len(latest), 4))
        if time.monotonic() - stored >= _READING_INTERVAL_SECONDS:
            yield reading
            reading, stored = Steps(), time.monotonic()
    times = _times(steps[training_run.WARM_UP - 1 :], alone)
    setting = frame.gpu_setting(task, replica.group, [throughput.sample(frame.on_own_gpu(task))])
    yield replace(reading, times=times, setting=setting, replica=replica.fingerprint())


def _times(steps: Sequence["Step"], alone: Sequence["Step"]) -> StepTimes | None:
    """Returns the step times. The first step in each sequence only marks when the second began."""
    if not (durations := sorted(_durations(steps))):
        return None
    compute, size = [step.compute_seconds for step in steps[1:]], len(durations) // _PARTS
    parts = [compute[at * size : (at + 1) * size] for at in range(_PARTS)] if size >= _MIN_STEPS_PER_PART else []
    figures = (
        sum(durations) / len(durations),
        statistics.median(durations),
        durations[math.ceil(0.99 * len(durations)) - 1],
    )
    mean, median, p99, lone = (round(figure, 6) for figure in (*figures, statistics.median(_durations(alone))))
    return StepTimes(mean, median, p99, lone, [round(statistics.median(part), 6) for part in parts or [compute]])


def _durations(steps: Sequence["Step"]) -> list[float]:
    return [later.ended - step.ended for step, later in itertools.pairwise(steps)]


def speeds(evidence: Evidence[Steps]) -> Iterator[Speed]:
    """Yields the rank's compute speed. It excludes communication, in which every rank waits for the straggler."""
    first, last = evidence.readings[0], evidence.readings[-1]
    if not last.times or not last.setting or any(reading.not_finite_from for reading in evidence.readings):
        return
    reasons_not_to_judge = {
        "where ranks share a GPU": evidence.local_size > len(evidence.gpus),
        "without a CUDA graph, where the host limits the speed": bool(first.why_eager),
        "in so short a run": len(last.times.compute) < _PARTS,
    }
    measured = [(round(first.batch_size / seconds, 1), last.setting) for seconds in last.times.compute]
    name = f"forward and backward (batch {first.batch_size})"  # History and baselines compare by name.
    speed = throughput.speed(evidence, name, "images/s", measured, None, MAX_IMAGES_PER_SECOND)
    unjudged = next((why for why, holds in reasons_not_to_judge.items() if holds), "")
    yield replace(speed, peers=None, unjudged=unjudged) if unjudged else speed


CHECK = TrainingCheck(
    name="train",
    proves="ResNet50 learns CIFAR10 under DDP on all nodes, the replicas stay identical, and no rank is a straggler.",
    level="quick",
    reading=Steps,
    measure=measure,
    judge=training_run.judge_first_layout,
    timeout=frame.start_deadline,
    rules=[Speeds(speeds), AcrossRanks(RankSummary.of, training_run.judge)],
)
