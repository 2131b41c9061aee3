"""The checks, in the order they run. A new one is a file here, an entry in this list and its test."""

from collections.abc import Iterable
from typing import Any

from gpu_probe._checks import (
    arithmetic,
    burn,
    drift,
    environment,
    gpu_burn,
    host,
    inventory,
    kernel_log,
    matmul,
    memory,
    memory_health,
    nccl_tests,
    network,
    nvlink,
    packages,
    pcie,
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
_ACTIVE = (environment, matmul, arithmetic, transfer, memory, burn, packages, nccl_tests, gpu_burn, training, telemetry)
CHECKS: dict[str, Check[Any]] = {module.CHECK.name: module.CHECK for module in (*_PASSIVE, *_ACTIVE)}
UPSTREAM_TOOLS = (nccl_tests.CHECK.name, gpu_burn.CHECK.name)


def select(config: Config) -> tuple[Check[Any], ...]:
    """The level's checks, or those in `only`, less `skip`, plus `require`. Telemetry comes with any load."""
    for name in (*config.only, *config.skip, *config.require):
        if name not in CHECKS:
            raise unknown_name("check", name, CHECKS)
    if both := set(config.skip) & set(config.require):
        raise UsageError(f"{min(both)} is both required and skipped")

    in_level = {name for name, check in CHECKS.items() if LEVELS.index(check.level) <= LEVELS.index(config.level)}
    names = (set(config.only) or in_level) - set(config.skip) | set(config.require)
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


def of_stage(names: Iterable[str], stage: Stage) -> list[Check[Any]]:
    """Those of the named checks that run in `stage`. A watcher runs in each that has a load."""
    known = [CHECKS[name] for name in names if name in CHECKS]
    loading = any(check.loads_gpus for check in known if check.stage == stage)
    return [check for check in known if (loading if check.scope == "watch" else check.stage == stage)]
