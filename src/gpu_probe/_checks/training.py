"""ResNet50 trains under DDP on all nodes together: every rank finishes every step with a finite loss."""

import math
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._config import Config
from gpu_probe._records import Finding
from gpu_probe._system import host, imports

_DOWNLOAD_SECONDS = {"auto": 30, "cifar10": 600, "synthetic": 0}
_SECONDS_A_READING = 0.5


class Steps(msgspec.Struct, frozen=True, kw_only=True):
    losses: list[float | None]
    """One a step since the last reading. None was NaN or infinite."""
    seconds: float
    planned: int
    batch_size: int
    world: int
    device: str
    data: str
    note: str = ""


def sizes(config: Config) -> tuple[int, int, int]:
    """Epochs, batches an epoch, and images a batch."""
    epochs, batches, batch_size = (1, 12, 8) if config.rehearsal else (2, 50, 256)
    return (
        config.train.epochs or epochs,
        config.train.batches_per_epoch or batches,
        config.train.batch_size or batch_size,
    )


def start_deadline(config: Config) -> float:
    """Up to the first step. From then on `timeouts.step` applies."""
    return config.timeouts.start + _DOWNLOAD_SECONDS[config.train.data]


def measure(task: Task) -> Iterator[Steps]:
    imports.quickly("torchvision")
    from gpu_probe._workloads import group, images, resnet

    config, settings, node = task.config, task.config.train, host.node_name()
    epochs, batches, batch_size = sizes(config)

    # The supervisor's deadlines come first, so that it sees who is waiting before torch gives up.
    ranks = group.join(config.device, task.gpus, node, start_deadline(config) + config.timeouts.step)
    root = Path(settings.data_path) if settings.data_path else host.cache_folder() / "data"
    data = images.choose(ranks, node, settings.data, root, _DOWNLOAD_SECONDS[settings.data])

    losses: list[float | None] = []
    stored = time.monotonic()
    for step, loss in enumerate(resnet.train(ranks, data, epochs, batches, batch_size, settings.lr), 1):
        losses.append(loss)
        now = time.monotonic()
        if step in (1, epochs * batches) or now - stored >= _SECONDS_A_READING:
            yield Steps(
                losses=losses,
                seconds=now - stored,
                planned=epochs * batches,
                batch_size=batch_size,
                world=ranks.size,
                device=ranks.device.type,
                data=data.source,
                note=data.note if step == 1 else "",
            )
            losses, stored = [], now
    ranks.leave()


def judge(evidence: Evidence[Steps]) -> Iterator[Finding]:
    first, *later = evidence.readings
    losses = [loss for reading in evidence.readings for loss in reading.losses]
    if bad := [step for step, loss in enumerate(losses, 1) if loss is None or not math.isfinite(loss)]:
        action = "Lower --lr if you raised it. If not, train on each node alone to find the one that does this."
        yield Finding("error", f"The loss is not finite at step {bad[0]}.", action)
    elif not losses or len(losses) != first.planned:
        yield Finding("error", f"Only {len(losses)} of {first.planned} steps are recorded.", "Run again.")
    else:
        seconds = sum(reading.seconds for reading in later)  # The first step pays for start-up.
        speed = round((len(losses) - 1) * first.batch_size / seconds, 1) if seconds else None
        message = (
            f"{len(losses)} steps on {first.data} images, {first.world} x {first.device}: "
            f"loss {losses[0]:.2f} to {losses[-1]:.2f}" + (f", {speed:,.0f} images/s a rank." if speed else ".")
        )
        yield Finding("pass", message, value=speed, unit="images/s")
        if first.note:
            action = "To train on CIFAR10, put cifar-10-python.tar.gz in a --data_path that all nodes share."
            yield Finding("skip", f"Synthetic images stood in: {first.note}.", action)


CHECK = Check(
    name="train",
    proves="ResNet50 trains on CIFAR10 under DDP across all nodes, to the last step, with a finite loss.",
    level="quick",
    scope="rank",
    stage="train",
    reading=Steps,
    measure=measure,
    judge=judge,
    deadline=start_deadline,
)
