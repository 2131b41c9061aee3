"""What the training checks share: the process group, the time to start, and the speed that shows a straggler."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpu_probe._checks.compute import throughput
from gpu_probe._model.config import Config
from gpu_probe._model.gpu_state import Sample
from gpu_probe._model.records import Gpu
from gpu_probe._model.task import Task
from gpu_probe._platform import host, imports, progress_marker

if TYPE_CHECKING:
    from gpu_probe._checks.workloads.group import Group

DOWNLOAD_SECONDS = {"auto": 30, "cifar10": 600, "synthetic": 0}

_group: "Group | None" = None


def start_deadline(config: Config) -> float:
    """Returns the time allowed until the first step. After that, `timeouts.step` applies."""
    return config.timeouts.start + DOWNLOAD_SECONDS[config.train.data]


def join(config: Config, gpus: tuple[Gpu, ...], workload: str) -> "Group":
    """Imports a workload's module, and returns the job's ranks. The stage's first check forms the group."""
    global _group
    progress_marker.working("the import of torch")
    imports.import_without_gc(workload)
    from gpu_probe._checks.workloads import group, repeatable

    if not _group:
        repeatable.make_deterministic()
        # The supervisor's deadlines must expire before torch's, so that it can see which ranks are waiting.
        _group = group.join(config.device, gpus, host.node_name(), start_deadline(config) + config.timeouts.step)
    return _group


def on_own_gpu(task: Task) -> Task:
    """Returns the task with only the GPU that this rank uses."""
    return replace(task, gpus=(task.gpus[(task.local_rank or 0) % len(task.gpus)],)) if task.gpus else task


def gpu_setting(task: Task, group: "Group", samples: Sequence[Sample]) -> throughput.Setting:
    """Returns the GPU's state. Non-torch memory counts as 0, since NCCL's buffers would look like another process."""
    from gpu_probe._checks.workloads import devices

    return throughput.setting(on_own_gpu(task), (*devices.properties(group.device)[:2], 0), samples)
