"""Decides for the batch script which nodes are lost, which go on to the next stage, and which sruns to start."""

import contextlib
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from gpu_probe import _checks
from gpu_probe._checks.fabric import scheduler
from gpu_probe._engine import planning, summarizing
from gpu_probe._model.check import PairCheck
from gpu_probe._model.comparisons import Speeds
from gpu_probe._model.errors import StorageError, UsageError
from gpu_probe._model.records import Lost, Stage
from gpu_probe._model.stops import Stop
from gpu_probe._slurm import slurm_env
from gpu_probe._slurm.job import Job
from gpu_probe._store import stop_notes
from gpu_probe._store.journal import Journal
from gpu_probe._store.run_folder import Attempt

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class NextStage:
    stage: Stage
    nodes_by_gpus: dict[int, list[str]]
    """Each GPU count gets an srun. A single srun would give every node the same share, and leave GPUs untested."""
    seconds: int
    """This time limit is a last resort. The stage's own deadlines and the silence limit come first."""


def advance(attempt: Attempt, after: Stage | None, job: Job, last: bool) -> NextStage | None:
    """Records the lost nodes, and plans the stage that follows `after`, if there is one and any node is left."""
    manifest = attempt.manifest
    remaining = manifest.stages[manifest.stages.index(after) + 1 if after else 0 :]
    for node in (node for node in manifest.nodes if node in job.stopped):
        stop_notes.write(attempt, Stop(job.stopped[node], after, node))
    if job.ending:
        stop_notes.write(attempt, Stop(job.ending))
    try:
        _note_losses(attempt, after, job)
        return None if last or not remaining else _next_stage(attempt, remaining[0], job)
    except StorageError as error:
        log.error("stopped early: %s. %s", error, error.action)
        stop_notes.write(attempt, Stop(error.cause))
        return None


def _note_losses(attempt: Attempt, after: Stage | None, job: Job) -> None:
    stage = after or attempt.manifest.stages[0]
    # A node that has lost its link may still reach the storage, so complete records do not prove it reachable.
    for node in summarizing.survivors(attempt, after) if after else attempt.manifest.nodes:
        if job.granted and node not in job.granted:
            _note_loss(attempt, stage, node, "Slurm took it out of the job as failed.")
        elif job.reachable and node not in job.reachable:
            _note_loss(attempt, stage, node, "Slurm can no longer start a task on it.")


def _next_stage(attempt: Attempt, stage: Stage, job: Job) -> NextStage | None:
    manifest = attempt.manifest
    present = [node for node in job.granted if node in job.reachable or not job.reachable]
    node_list = planning.settle_node_list(attempt, stage, manifest.config, slurm_env.job_id(), present or None)
    groups = defaultdict(list)
    for node in node_list.nodes:
        groups[manifest.granted_gpus.get(node, 0)].append(node)
    return NextStage(stage, groups, math.ceil(sum(_allowances(attempt, stage)))) if groups else None


def _allowances(attempt: Attempt, stage: Stage) -> Iterator[float]:
    config = attempt.manifest.config
    yield config.timeouts.silence + _checks.FIRST_CHECK.deadline(config)
    for check in _checks.planned(attempt.manifest, stage):
        yield check.deadline(config) * (2 if check.has_rule(Speeds) else 1)  # It may be measured again.
        if check.stage == "fabric":
            yield config.fabric.timeout_seconds  # The ranks get this long for their rendezvous.
        if check.is_multi_node:  # A round can cost its rendezvous, the deadline, and the wait for a silent node.
            rounds = 2 * scheduler.MAX_FOLLOW_UPS if isinstance(check, PairCheck) else scheduler.MAX_TRIES
            yield rounds * (check.deadline(config) + 2 * config.fabric.timeout_seconds) + config.fabric.pairs_budget
    if stage == "train":
        yield config.training_size[0] * config.timeouts.step
        yield from (check.load_seconds(config) for check in _checks.planned(attempt.manifest, stage))


def _note_loss(attempt: Attempt, stage: Stage, node: str, reason: str) -> None:
    with contextlib.suppress(UsageError):  # An earlier call has recorded the loss, and then did not finish.
        Journal(attempt, stage, node, writer="batch").write(Lost(reason=reason))
