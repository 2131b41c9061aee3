"""Tests the groups of large-model training: all-reduce in tensor and data groups, and both directions of pipelines."""

from collections.abc import Iterator, Sequence

from gpu_probe._checks.fabric import group_setup
from gpu_probe._checks.fabric.layout import Layout, layout
from gpu_probe._model.check import GroupCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.errors import NotApplicable
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._model.traffic import Traffic

_OK = Code("parallel-groups.ok", "Every tensor, data and pipeline group gave correct values.")
_RANKS_IDLE = Code("parallel-groups.ranks-idle", "Some ranks were idle, because they were too few for another replica.")


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._checks.fabric.workloads import collectives

    settings, world = task.config.fabric, group_setup.rank_info(task).size
    tensor, pipeline = settings.tensor_model_parallel_size, settings.pipeline_model_parallel_size
    if world < tensor * pipeline:
        raise NotApplicable(f"its groups need {tensor * pipeline} ranks, and {world} are left")
    groups, idle = layout(world, tensor, pipeline, settings.use_tp_pp_dp_mapping), world % (tensor * pipeline)
    with group_setup.group(task, needs_two=True) as world_group:
        for name, parts in groups._asdict().items():
            seen = Traffic(subject=name, ranks=len(parts[0]))
            if seen.ranks > 1 and (group := world_group.split(parts)):
                exchange = collectives.check_pipeline if name == "pipeline" else collectives.check_sums
                exchange(group, group_setup.large(task) // 4, seen)
            seen.left_out = f"{idle} of {world} ranks are too few for another replica, and were idle" if idle else None
            yield seen


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    sizes = ", ".join(f"{traffic.subject} {traffic.ranks:,}" for traffic in evidence.readings)
    yield _OK("pass", f"Correct values in every group: {sizes}.")
    if why := evidence.readings[0].left_out:
        yield _RANKS_IDLE("skip", f"{why}.")


def is_complete(seen: Sequence[Traffic], local_rank: int, local_size: int) -> bool:
    """A group of one rank and an idle rank have no results to verify."""
    tried = {
        traffic.subject
        for traffic in seen
        if traffic.ranks and (traffic.results or traffic.ranks == 1 or traffic.left_out)
    }
    return tried == set(Layout._fields)


CHECK = GroupCheck(
    name="parallel-groups",
    proves="Tensor and data groups give correct sums, and each pipeline passes data forward and backward.",
    level="quick",
    reading=Traffic,
    measure=measure,
    judge=judge,
    is_multi_node=True,
    is_complete=is_complete,
)
