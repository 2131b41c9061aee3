"""The checks, in the order they run. A new one is a file here, an entry in this list and its test."""

from typing import Any

from gpu_probe._checks import gpu_burn, inventory, matmul, nccl_tests, training
from gpu_probe._checks.spec import Check
from gpu_probe._config import LEVELS, Config
from gpu_probe._errors import UsageError, unknown_name

CHECKS: dict[str, Check[Any]] = {
    check.name: check for check in (inventory.CHECK, matmul.CHECK, nccl_tests.CHECK, gpu_burn.CHECK, training.CHECK)
}
UPSTREAM_TOOLS = (nccl_tests.CHECK.name, gpu_burn.CHECK.name)


def select(config: Config) -> tuple[Check[Any], ...]:
    """The level's checks, or those in `only`, less `skip`, plus `require`."""
    for name in (*config.only, *config.skip, *config.require):
        if name not in CHECKS:
            raise unknown_name("check", name, CHECKS)
    if both := set(config.skip) & set(config.require):
        raise UsageError(f"{min(both)} is both required and skipped")

    in_level = {name for name, check in CHECKS.items() if LEVELS.index(check.level) <= LEVELS.index(config.level)}
    names = (set(config.only) or in_level) - set(config.skip) | set(config.require)
    if config.level == "passive" and (loads := names - in_level):
        raise UsageError(f"{min(loads)} loads the GPUs, which --level passive never does")
    if not names:
        raise UsageError("every check is skipped")
    return tuple(check for name, check in CHECKS.items() if name in names)
