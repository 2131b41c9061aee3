"""Lists the checks in the order in which they run: the built-in ones, those of plug-ins, and a site's commands."""

from collections.abc import Iterable, Sequence
from typing import Any

from gpu_probe._checks import plugins as plugins
from gpu_probe._checks.compute import arithmetic, burn, environment, matmul, memory, packages, pulse, sm, transfer
from gpu_probe._checks.fabric import (
    all_nodes,
    collectives,
    fabric_load,
    framework,
    instant_peer_copies,
    links,
    node_bandwidth,
    parallel_groups,
    peer_copies,
)
from gpu_probe._checks.health import (
    drift,
    host,
    inventory,
    kernel_log,
    memory_health,
    network,
    nvlink,
    pcie,
    spec,
    telemetry,
    thermal,
)
from gpu_probe._checks.host_platform import platform_check
from gpu_probe._checks.rdma import check as rdma
from gpu_probe._checks.storage import storage
from gpu_probe._checks.tools import dcgm, gpu_burn, nccl_tests, site_commands
from gpu_probe._checks.training import checkpoint, replay, train
from gpu_probe._checks.training.llm import check as llm
from gpu_probe._model import overrides
from gpu_probe._model.check import Check, Monitor
from gpu_probe._model.config import LEVELS, Config
from gpu_probe._model.errors import UsageError, unknown_name
from gpu_probe._model.records import BASELINE, STAGES, Manifest, Stage
from gpu_probe._rules import node_groups

_HEALTH = (
    inventory,
    memory_health,
    thermal,
    pcie,
    nvlink,
    network,
    kernel_log,
    host,
    platform_check,
    drift,
    spec,
    storage,
)
_COMPUTE = (environment, matmul, arithmetic, transfer, memory, burn, sm, pulse, packages)  # `sm` finds the GPU hot.
_TOOLS = (nccl_tests, gpu_burn)
_FABRIC = (peer_copies, collectives, node_bandwidth, framework, links, rdma, all_nodes, parallel_groups, fabric_load)
_TRAINING = (train, replay, checkpoint, llm)

CHECKS: dict[str, Check[Any]] = {
    module.CHECK.name: module.CHECK for module in (*_HEALTH, *_COMPUTE, *_TOOLS, dcgm, *_FABRIC, *_TRAINING, telemetry)
}
"""The built-in checks."""

_AT_INSTANT = {
    module.CHECK.name: module.CHECK
    for module in (*_HEALTH, *_COMPUTE, instant_peer_copies, *_TOOLS, dcgm, *_FABRIC, *_TRAINING, telemetry)
    if module is not peer_copies
}

FIRST_CHECK = inventory.CHECK
"""Every stage runs this first, planned or not, to learn which GPUs it can test."""

UPSTREAM_TOOLS = tuple(module.CHECK.name for module in _TOOLS)

ON_REQUEST = frozenset([dcgm.CHECK.name, spec.CHECK.name])
"""These are part of their level only if the config has a section for them."""

_RESERVED_NAMES = frozenset((*CHECKS, *STAGES, BASELINE, "run"))


def _built_in(config: Config | None) -> dict[str, Check[Any]]:
    return _AT_INSTANT if config and config.level == "instant" else CHECKS


def requested(config: Config) -> set[str]:
    """Returns the checks for which the config has a section."""
    return {*config.checks, *[spec.CHECK.name] * config.has_a_spec}


def judged_afterwards(manifest: Manifest, rules: Config) -> tuple[str, ...]:
    """Returns the checks that a stored run did not have, but that `rules` ask for and that its records can serve."""
    stored = manifest.config
    has_new_spec = rules.has_a_spec and (rules.spec, rules.groups) != (stored.spec, stored.groups)
    is_due = has_new_spec and "node" in manifest.stages and spec.CHECK.name not in manifest.checks
    return (spec.CHECK.name,) * is_due


def needs_torch(check: Check[Any]) -> bool:
    return check.stage != "node" or (check.level not in ("passive", "instant") and check is not pulse.CHECK)


def find(name: str, config: Config | None = None) -> Check[Any] | None:
    """Returns a check by its name. A site's command is found only in the `config` that defines it."""
    if name in _RESERVED_NAMES:  # Workers mostly get no further, and need not look for plug-ins.
        return _built_in(config).get(name)
    return (site_commands.checks(config).get(name) if config else None) or plugins.checks().get(name)


def known(config: Config) -> dict[str, Check[Any]]:
    """Returns all checks that can be run with this config, in the order in which they run."""
    added = {**plugins.checks(), **site_commands.checks(config)}
    checks = list(_built_in(config).values())
    for check in (check for name, check in added.items() if name not in _RESERVED_NAMES):
        checks.insert(1 + max(at for at, other in enumerate(checks) if _runs_after(check, other)), check)
    return {check.name: check for check in checks}


def _runs_after(added: Check[Any], other: Check[Any]) -> bool:
    """An added check follows those of its own kind. One that loads no GPU runs before any worker has opened one."""
    is_same_kind = type(added) is type(other) and added.loads_gpus == other.loads_gpus
    return is_same_kind and (added.loads_gpus or other is not packages.CHECK)


def planned(manifest: Manifest, stage: Stage | None = None) -> list[Check[Any]]:
    """Returns the run's checks that are known here: all of them, or those that run in `stage`."""
    checks = [check for name in manifest.checks if (check := find(name, manifest.config))]
    return of_stage(checks, stage) if stage else checks


def of_stage(checks: Sequence[Check[Any]], stage: Stage) -> list[Check[Any]]:
    """Returns those of `checks` that run in `stage`. A monitor runs in every stage that has a load."""
    has_load = any(check.loads_gpus for check in checks if check.stage == stage)
    return [check for check in checks if (has_load if isinstance(check, Monitor) else check.stage == stage)]


def select(config: Config) -> tuple[Check[Any], ...]:
    """Returns the level's checks or those in `only`, without `skip` and with `require`. Monitors come with any load."""
    refuse_bad_settings(config)
    checks = known(config)
    in_level = {name for name, check in checks.items() if LEVELS.index(check.level) <= LEVELS.index(config.level)}
    in_level -= ON_REQUEST - requested(config)
    fabric, training = ({name for name, check in checks.items() if check.stage == s} for s in ("fabric", "train"))

    def named(names: Sequence[str], of_fabric: set[str], of_training: set[str]) -> set[str]:
        """The name of the fabric or the train stage stands for all its checks."""
        of_stages = (of_fabric if "fabric" in names else ()), (of_training if "train" in names else ())
        return set(names).union(*of_stages) - {"fabric"}

    only = named(config.only, fabric & in_level or fabric, training - ({llm.CHECK.name} - in_level))
    skip = named(config.skip, fabric, training)
    if "fabric" in config.require:
        raise UsageError(f"require the fabric stage's checks by name: {', '.join(sorted(fabric))}")
    _refuse_broken_plugins(skip, {*only, *config.require} if only else None)
    for name in (*sorted(only), *sorted(skip - plugins.failures().keys()), *config.require):
        if name not in checks:
            raise unknown_name("check", name, [*checks, "fabric"])
    if both := skip & set(config.require):
        raise UsageError(f"{min(both)} is both required and skipped")
    names = (only or in_level) - skip | set(config.require)
    if config.level == "passive" and (loads := names - in_level):
        raise UsageError(f"{min(loads)} is too heavy for --level passive, which never loads the GPUs or imports torch")
    if config.level == "instant" and (heavy := [name for name in names if needs_torch(checks[name])]):
        raise UsageError(f"{min(heavy)} is too heavy for --level instant, which takes seconds and needs no torch")
    monitors = {name for name, check in checks.items() if isinstance(check, Monitor)}
    if any(checks[name].loads_gpus for name in names):
        names |= monitors - skip
    elif asked := monitors & {*config.only, *config.require}:
        raise UsageError(f"{min(asked)} needs a check that loads the GPUs")
    else:
        names -= monitors
    if not names:
        raise UsageError("every check is skipped")
    for name in sorted(names - config.checks.keys()):
        if settings := checks[name].settings:  # Some may have no default.
            overrides.check_settings(name, {}, settings)
    return tuple(check for name, check in checks.items() if name in names)


def refuse_bad_settings(config: Config, also_known: Iterable[str] = ()) -> None:
    """Raises UsageError for a `[checks.NAME]` section that fits no check. `also_known` are a stored run's checks."""
    node_groups.validate(config)
    for name, section in config.checks.items():
        check = find(name)
        if "command" in section:
            if check or name in _RESERVED_NAMES:
                raise UsageError(f"checks.{name}: another check or a stage has this name, so choose another")
        elif check and check.settings:
            overrides.check_settings(name, section, check.settings)
        elif check and section:
            raise UsageError(f"unknown setting 'checks.{name}.{min(section)}': {name} has no settings of its own")
        elif not check and name not in (*also_known, *plugins.failures()):
            raise UsageError(f"checks.{name} has no `command`, and no installed plug-in has a check of this name")


def _refuse_broken_plugins(skipped: set[str], only: set[str] | None) -> None:
    """A run must not pass without a check that the site has installed."""
    if taken := _RESERVED_NAMES & plugins.checks().keys():
        raise UsageError(f"the plug-in {min(taken)} has the name of a built-in check or stage: rename or uninstall it")
    for name, why in plugins.failures().items():
        if name not in skipped and (only is None or name in only):
            raise UsageError(f"{why}. Fix or uninstall it, or give --skip {name}")
