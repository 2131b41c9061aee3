"""The checks, in the order they run. A new one is a file here, an entry in this list and its test."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from gpu_probe._checks import (
    all_nodes,
    arithmetic,
    burn,
    checkpoint,
    collectives,
    drift,
    environment,
    fabric_load,
    framework,
    gpu_burn,
    host,
    inventory,
    kernel_log,
    links,
    matmul,
    memory,
    memory_health,
    nccl_tests,
    network,
    node_bandwidth,
    nvlink,
    packages,
    parallel_groups,
    pcie,
    peer_copies,
    replay,
    telemetry,
    thermal,
    training,
    transfer,
)
from gpu_probe._checks.spec import Check
from gpu_probe._config import LEVELS, Config
from gpu_probe._errors import UsageError, unknown_name
from gpu_probe._records import Stage

_PASSIVE = (inventory, memory_health, thermal, pcie, nvlink, network, kernel_log, host, drift)
_ACTIVE = (environment, matmul, arithmetic, transfer, memory, burn, packages, nccl_tests, gpu_burn)
_FABRIC = (peer_copies, collectives, node_bandwidth, framework, links, all_nodes, parallel_groups, fabric_load)
_TRAIN = (training, replay, checkpoint)
CHECKS: dict[str, Check[Any]] = {
    module.CHECK.name: module.CHECK for module in (*_PASSIVE, *_ACTIVE, *_FABRIC, *_TRAIN, telemetry)
}
BASELINE = "baseline"
"""Stands as the check in the findings of a comparison with an accepted run."""
UPSTREAM_TOOLS = (nccl_tests.CHECK.name, gpu_burn.CHECK.name)


def select(config: Config) -> tuple[Check[Any], ...]:
    """The level's checks, or those in `only`, less `skip`, plus `require`. Telemetry comes with any load."""
    in_level = {name for name, check in CHECKS.items() if LEVELS.index(check.level) <= LEVELS.index(config.level)}
    fabric = {module.CHECK.name for module in _FABRIC}

    def named(names: Sequence[str], of_fabric: set[str]) -> set[str]:
        """The name of the fabric or the train stage stands for all its checks."""
        of_train = {module.CHECK.name for module in _TRAIN if "train" in names}
        return set(names) - {"fabric"} | (of_fabric if "fabric" in names else set()) | of_train

    only, skip = named(config.only, fabric & in_level or fabric), named(config.skip, fabric)
    if "fabric" in config.require:
        raise UsageError(f"require the fabric stage's checks by name: {', '.join(sorted(fabric))}")
    for name in (*sorted(only), *sorted(skip), *config.require):
        if name not in CHECKS:
            raise unknown_name("check", name, [*CHECKS, "fabric"])
    if both := skip & set(config.require):
        raise UsageError(f"{min(both)} is both required and skipped")

    names = (only or in_level) - skip | set(config.require)
    if config.level == "passive" and (loads := names - in_level):
        raise UsageError(f"{min(loads)} is too heavy for --level passive, which never loads the GPUs or imports torch")
    watcher = telemetry.CHECK.name
    if any(CHECKS[name].loads_gpus for name in names):
        names |= {watcher} - set(config.skip)
    elif watcher in (*config.only, *config.require):
        raise UsageError(f"{watcher} needs a check that loads the GPUs")
    else:
        names -= {watcher}
    if not names:
        raise UsageError("every check is skipped")
    return tuple(check for name, check in CHECKS.items() if name in names)


def of_stage(names: Iterable[str], stage: Stage) -> Sequence[Check[Any]]:
    """Those of the named checks that run in `stage`. A watcher runs in each that has a load."""
    return _of_stage(tuple(names), stage)


@functools.lru_cache(maxsize=64)
def _of_stage(names: tuple[str, ...], stage: Stage) -> Sequence[Check[Any]]:
    known = [CHECKS[name] for name in names if name in CHECKS]
    loading = any(check.loads_gpus for check in known if check.stage == stage)
    return tuple(check for check in known if (loading if check.scope == "watch" else check.stage == stage))
