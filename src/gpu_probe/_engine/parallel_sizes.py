"""Refuses fabric settings that cannot work, before anything starts."""

import subprocess
import sys
from collections.abc import Sequence

from gpu_probe._model.errors import UsageError
from gpu_probe._model.records import Manifest
from gpu_probe._platform import host
from gpu_probe._slurm import slurm_env

REHEARSAL_RANKS = 2
_COUNT_GPUS = "from gpu_probe._checks.health import discovery; print(len(discovery.gpu_inventory().gpus), flush=True)"


def refuse_misfit(manifest: Manifest, nodes: Sequence[str]) -> None:
    config, settings = manifest.config, manifest.config.fabric
    if "fabric" not in manifest.stages:
        return
    if config.rehearsal and config.backend == "nccl":
        raise UsageError(f"--distributed-backend nccl needs GPUs: with --device {config.device}, use gloo")
    tensor, pipeline = settings.tensor_model_parallel_size, settings.pipeline_model_parallel_size
    if tensor * pipeline > 1 and (world := _world_size(manifest, nodes)) % (tensor * pipeline):
        raise UsageError(
            f"--tensor-model-parallel-size {tensor} times --pipeline-model-parallel-size {pipeline} "
            f"does not divide the {world} ranks of this run"
        )


def _world_size(manifest: Manifest, nodes: Sequence[str]) -> int:
    """Returns the world size, or 0 if it cannot be known yet."""
    config = manifest.config
    if per_node := config.ranks or REHEARSAL_RANKS * config.rehearsal:
        return per_node * len(nodes)
    if manifest.granted_gpus:
        return sum(manifest.granted_gpus.values())
    if tuple(nodes) == (host.node_name(),):
        return count_gpus(config.timeouts.check)
    return (slurm_env.granted_gpus() or config.gpus_per_node or 0) * len(nodes)


def count_gpus(timeout_seconds: float) -> int:
    counter = subprocess.Popen([sys.executable, "-c", _COUNT_GPUS], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    try:
        return int(counter.communicate(timeout=timeout_seconds)[0] or 0)
    except subprocess.TimeoutExpired:
        counter.kill()  # It may be stuck in the driver, so it is not waited for. The inventory will report that.
        return 0
