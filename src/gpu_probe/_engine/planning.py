"""Writes the manifest, and decides whether a stage joins the folder's attempt or starts a new one."""

import itertools
import operator
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timezone

from msgspec.structs import asdict, replace

from gpu_probe import __version__, _checks
from gpu_probe._engine import parallel_sizes, summarizing, time_limit
from gpu_probe._judge import waivers
from gpu_probe._model.config import Config
from gpu_probe._model.errors import UsageError
from gpu_probe._model.overrides import Settings, overlay
from gpu_probe._model.records import SCHEMA, STAGES, Began, Manifest, NodeList, Stage
from gpu_probe._parsers.host_names import as_known_names
from gpu_probe._platform import container, host, storage_access
from gpu_probe._slurm import slurm_env
from gpu_probe._slurm.hostlists import fold_hosts
from gpu_probe._store.run_folder import Attempt, RunFolder


@dataclass(frozen=True)
class Launch:
    """Describes the tasks that were started together with this one."""

    nodes: tuple[str, ...]
    step: str | None
    attempt: str
    """The name of a new attempt. All tasks of a launch derive the same one, without communicating."""


@dataclass(frozen=True)
class StagePlan:
    attempt: Attempt
    stage: Stage
    node_list: NodeList
    config: Config


def this_launch() -> Launch:
    step = slurm_env.step()
    if step and len(step.nodes) > 1:
        return Launch(step.nodes, step.id, step.id)
    return Launch((host.node_name(),), step.id if step else None, new_attempt_id())


def new_attempt_id() -> str:
    return f"{datetime.now(timezone.utc):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def make_manifest(
    config: Config,
    attempt: str,
    nodes: Sequence[str],
    stages: Sequence[Stage] = STAGES,
    granted_gpus: Mapping[str, int] | None = None,
    in_image: bool = False,
) -> Manifest:
    """Returns a manifest that plans those of `stages` that have a selected check."""
    waivers.validate(config)
    selected = _checks.select(config)
    by_stage = {stage: checks for stage in stages if (checks := _checks.of_stage(selected, stage))}
    if not by_stage:
        raise UsageError(f"the options select no check of the {stages[0]} stage")
    return Manifest(
        schema=SCHEMA,
        version=__version__,
        attempt=attempt,
        created=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        nodes=tuple(nodes),
        granted_gpus=dict(granted_gpus or {}),
        stages=tuple(by_stage),
        checks=tuple(check.name for check in selected if any(check in checks for checks in by_stage.values())),
        config=config,
        tools_in_image=_checks.UPSTREAM_TOOLS if in_image and not config.rehearsal else (),
        image=container.image(),
        runtime=container.runtime(),
    )


def enter(folder: RunFolder, stage: Stage, settings: Sequence[Settings], launch: Launch) -> StagePlan:
    """Joins the folder's attempt if this stage of it is still open to this node. Otherwise starts a new attempt."""
    storage_access.allow(overlay(Config(), *settings).timeouts.silence)
    current = folder.manifest()
    launch = _named_as_in(current.nodes if current else launch.nodes, launch)
    node = host.node_name()
    alone = make_manifest(overlay(Config(), *settings), launch.attempt, launch.nodes, [stage])
    if current and _is_open(Attempt(folder, current), stage, node, launch):
        if node not in current.nodes:
            raise UsageError(
                f"{node} is not a node of the run in {folder.path}: see `plan --nodes`, or choose another --out"
            )
        config = overlay(current.config, *settings)
        _refuse_changes(current, config, stage)
        if stage == "node":
            _refuse_stored_commands(current, alone.config)
            time_limit.refuse_overrun(current, time_limit.FOR_A_STAGE)
        if stage == "fabric" and config.fabric != current.config.fabric:  # `plan` has checked its own settings.
            parallel_sizes.refuse_misfit(replace(current, config=config, stages=(stage,)), current.nodes)
        attempt = Attempt(folder, current)
        if stage not in current.stages:
            checks = _extended(current, alone)
            attempt = folder.publish(replace(current, stages=(*current.stages, stage), checks=checks))
    else:
        if current:
            _refuse_narrowing(folder, current, stage, launch)
        time_limit.refuse_overrun(alone, time_limit.FOR_A_STAGE)
        parallel_sizes.refuse_misfit(alone, launch.nodes)
        # One srun can run a stage twice.
        names = (launch.attempt + f"-{number}" * (number > 1) for number in itertools.count(1))
        candidates = (Attempt(folder, replace(alone, attempt=name)) for name in names)
        attempt = folder.publish(next(c for c in candidates if not c.has_begun(stage, node)).manifest)
        config = alone.config
    # A node stage may be spread over several sruns. The others need all their nodes in one.
    partial = stage == "node" and not set(attempt.manifest.nodes) <= set(launch.nodes)
    step = None if partial else launch.step
    node_list = attempt.node_list(stage) or settle_node_list(
        attempt, stage, config, step, launch.nodes if step else None
    )
    return StagePlan(attempt, stage, node_list, config)


def settle_node_list(
    attempt: Attempt, stage: Stage, config: Config, launch: str | None, present: Sequence[str] | None
) -> NodeList:
    """Agrees on the stage's nodes: those that passed the earlier stages and, if that is known, are `present`."""
    nodes = summarizing.survivors(attempt, stage)
    if present is not None:
        here = set(present)
        nodes = tuple(node for node in nodes if node in here)
    if not nodes:
        return NodeList(nodes=(), config=config)
    # Slurm's name for a node need not resolve.
    first = attempt.load(nodes[0]).records.get((attempt.manifest.stages[0], nodes[0]), [])
    master = next((record.hostname for record in first if isinstance(record, Began)), nodes[0])
    return attempt.agree_on_node_list(stage, NodeList(nodes=nodes, launch=launch, master_addr=master, config=config))


def _named_as_in(nodes: Sequence[str], launch: Launch) -> Launch:
    """Renames the launch's nodes as in the plan, which may have full host names for short ones, or the reverse."""
    before = host.node_name()
    host.adopt_name_from(nodes)
    named = zip(launch.nodes, as_known_names(launch.nodes, nodes), strict=True)
    return Launch(
        tuple(host.node_name() if name == before else form for name, form in named), launch.step, launch.attempt
    )


def _extended(current: Manifest, later: Manifest) -> tuple[str, ...]:
    """Adds the later stage's checks, except any that the earlier stages would then be found to lack."""

    def planned(names: Sequence[str]) -> list[object]:
        return [_checks.planned(replace(current, checks=tuple(names)), stage) for stage in current.stages]

    added = [name for name in later.checks if planned([*current.checks, name]) == planned(current.checks)]
    return tuple(dict.fromkeys((*current.checks, *added)))


def _is_open(attempt: Attempt, stage: Stage, node: str, launch: Launch) -> bool:
    stages = attempt.manifest.stages
    if attempt.has_begun(stage, node) or (stage not in stages and STAGES.index(stage) < STAGES.index(stages[-1])):
        return False
    node_list = attempt.node_list(stage)
    return not node_list or not node_list.launch or f"{launch.step}.".startswith(f"{node_list.launch}.")


def _refuse_narrowing(folder: RunFolder, current: Manifest, stage: Stage, launch: Launch) -> None:
    """Refuses a new attempt that covers less, because it would take the old one's failures out of the report."""
    if dropped := set(current.nodes) - set(launch.nodes):
        lost = f"the results of {fold_hosts(dropped)}"
    elif STAGES.index(current.stages[0]) < STAGES.index(stage):
        lost = f"its {current.stages[0]} stage"
    else:
        return
    raise UsageError(
        f"starting {stage} anew in {folder.path} would drop {lost}: choose another --out, or start over with `plan`"
    )


def _refuse_stored_commands(manifest: Manifest, given: Config) -> None:
    """Refuses a command that only the run folder names. Others may be able to write there, so it is never executed."""
    for name in manifest.checks:
        if "command" in manifest.config.checks.get(name, {}) and "command" not in given.checks.get(name, {}):
            raise UsageError(
                f"the run was planned with the site command checks.{name}, and commands are never taken from a run "
                "folder: give this stage the same --config as `plan`"
            )


def _refuse_changes(manifest: Manifest, given: Config, stage: Stage) -> None:
    """Refuses settings that differ from the manifest's, because the run is judged by its manifest."""
    planned, binding = manifest.config, ["device"]
    if stage == "node":
        binding = [name for name in asdict(given) if name not in ("ranks", "timeouts", "fabric", "train", "drain")]
    elif stage == "fabric":
        binding += [
            "backend",
            "limits",
            "require",
            "checks",
            *(("level", "only", "skip") if stage in manifest.stages else ()),
        ]
    for name in ("fabric.transport", *binding):
        setting = operator.attrgetter(name)
        if setting(given) != setting(planned):
            raise UsageError(
                f"the run was planned with {name} = {setting(planned)!r}, not {setting(given)!r}: "
                "give `plan` the same options, or choose another --out"
            )
