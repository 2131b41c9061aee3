"""What the commands do, as functions that take settings and return reports. Nothing here parses options or prints."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe import _checks, _judge, _report
from gpu_probe._engine import judging, parallel_sizes, planning, stages, stops, time_limit
from gpu_probe._judge import waivers
from gpu_probe._model.config import Config
from gpu_probe._model.errors import StorageError, UsageError, unknown_name
from gpu_probe._model.overrides import Settings, overlay
from gpu_probe._model.records import STAGES, Finding, Stage
from gpu_probe._model.report import Report
from gpu_probe._platform import container, host, storage_access
from gpu_probe._store.results_folder import default_folder
from gpu_probe._store.run_folder import Attempt, RunFolder

log = logging.getLogger(__name__)


class StageResult(NamedTuple):
    """What a stage left on this node."""

    attempt: Attempt
    report: Report | None
    """Of this node and stage. None if the node was left out, because it did not pass an earlier stage."""
    storage_error: StorageError | None = None
    """Why the stage stopped early. What was stored before that is still judged."""


def plan(
    config: Config,
    out: Path | None,
    nodes: Sequence[str],
    planned_stages: Sequence[Stage] = STAGES,
    attempt_id: str | None = None,
    drill: str | None = None,
) -> Attempt:
    """Starts a run folder. Raises UsageError for settings that cannot work on these nodes or in the job's time."""
    storage_access.allow(config.timeouts.silence)
    manifest = planning.make_manifest(config, attempt_id or planning.new_attempt_id(), nodes, planned_stages)
    time_limit.refuse_overrun(manifest, time_limit.FOR_A_RUN)
    parallel_sizes.refuse_misfit(manifest, nodes)
    return RunFolder(out or default_folder(manifest.attempt)).publish(replace(manifest, drill=drill))


def run_all_stages(config: Config, out: Path | None = None) -> tuple[Attempt, StorageError | None]:
    """Runs the whole job on this machine. Also returns why it stopped early, if the storage gave out."""
    launch = planning.this_launch()
    if len(launch.nodes) > 1:
        raise UsageError("`run` is for one machine: on several, use `gpu-probe node` or `gpu-probe template sbatch`")
    attempt = plan(config, out, launch.nodes, attempt_id=launch.attempt)
    _warn_if_in_a_container(attempt.folder.path)
    try:
        for stage in attempt.manifest.stages:
            node_list = planning.settle_node_list(attempt, stage, config, launch.step, launch.nodes)
            if node_list.nodes:
                stages.run_stage(planning.StagePlan(attempt, stage, node_list, config))
    except StorageError as error:
        return attempt, error
    return attempt, None


def run_stage(stage: Stage, *settings: Settings, out: Path | None = None) -> StageResult:
    """Runs this node's part of one stage. If `out` holds a planned run, the settings are laid over that run's."""
    launch = planning.this_launch()
    try:
        stage_plan = planning.enter(RunFolder(out or default_folder(launch.attempt)), stage, settings, launch)
    except StorageError as error:  # From the start, so the path is wrong.
        raise UsageError(str(error)) from None
    attempt = stage_plan.attempt
    if host.node_name() not in stage_plan.node_list.nodes:
        return StageResult(attempt, None)
    _warn_if_in_a_container(attempt.folder.path)
    try:
        peer_findings = stages.run_stage(stage_plan)
    except StorageError as error:
        return StageResult(attempt, judge_this_node(attempt, stage), error)
    return StageResult(attempt, judge_this_node(attempt, stage, peer_findings))


def _warn_if_in_a_container(folder: Path) -> None:
    with storage_access.to(folder):
        will_vanish = container.will_take_along(folder)
    if will_vanish:
        log.warning(
            "the run folder %s is inside the container, and will vanish with it: to keep it, give --out a mounted path",
            folder,
        )


def judge_this_node(attempt: Attempt, stage: Stage, peer_findings: Sequence[Finding] = ()) -> Report:
    """Judges this node's own records of one stage. A run with no other node also gets its reports stored."""
    node, folder = host.node_name(), str(attempt.folder.path)
    run, known_stops = attempt.load(node), stops.of(attempt)
    if attempt.manifest.nodes == (node,):
        try_to_store(replace(_judge.judge(run, known_stops=known_stops), run_folder=folder), _report.BRIEF_FORMATS)
    return replace(_judge.judge(run, [stage], [node], peer_findings, known_stops=known_stops), run_folder=folder)


def judge_stored(
    run_folders: Sequence[Path], *settings: Settings, drained: Mapping[str, str] | None = None
) -> tuple[Report, Config]:
    """Judges a run and its retests by the run's stored config, with the given limits and waivers laid over it."""
    first, *retests = (RunFolder(path).current() for path in run_folders)
    given, stored = overlay(Config(), *settings), first.manifest
    known = (*_checks.known(given), *stored.checks, *stored.config.checks)
    for name in (name for name in given.require if name not in known):
        raise unknown_name("check", name, known)
    _checks.refuse_bad_settings(given, known)
    waivers.validate(given, known)
    rules = overlay(stored.config, *settings)
    return judging.judge(first, retests, rules=rules, drained=drained), judging.by_rules_of(
        first, rules
    ).manifest.config


def try_to_store(report: Report, forms: Sequence[str] = _report.STORED_FORMATS) -> None:
    """The verdict does not depend on this, as reports can be made again from the records."""
    try:
        _report.store(report, forms)
    except OSError as error:
        log.warning("no report was stored in %s: %s", report.run_folder, error.strerror)
    except UsageError as error:
        log.warning("no report was stored: %s", error)
