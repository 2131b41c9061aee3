"""Runs one stage on this node: take stock of the GPUs, then each planned check."""

from gpu_probe._checks import CHECKS, inventory
from gpu_probe._engine import ranks
from gpu_probe._engine.planning import StagePlan
from gpu_probe._engine.pool import Pool
from gpu_probe._engine.supervisor import supervise
from gpu_probe._errors import UsageError
from gpu_probe._records import Devices

_REHEARSAL_RANKS = 2


def run_stage(plan: StagePlan) -> None:
    """Leaves records. Nothing here decides a verdict."""
    config, manifest = plan.config, plan.attempt.manifest
    if unknown := set(manifest.checks) - set(CHECKS):
        raise UsageError(
            f"the run was planned by gpu-probe {manifest.version}; this version has no check {min(unknown)}"
        )
    checks = [CHECKS[name] for name in manifest.checks if CHECKS[name].stage == plan.stage]

    with supervise(plan) as supervisor:
        pool = Pool(supervisor)
        gpus = pool.take_inventory()
        if config.rehearsal:
            slots = config.ranks or _REHEARSAL_RANKS
        else:
            slots = config.ranks if config.ranks and gpus and plan.stage != "node" else len(gpus)
        supervisor.journal.write(Devices(gpus=gpus, slots=slots))
        if not slots:
            return
        if inventory.CHECK in checks:
            checks.remove(inventory.CHECK)
            supervisor.log_findings(inventory.CHECK)
        for check in checks:
            if check.scope == "rank":
                ranks.measure(supervisor, check, gpus, slots)
            else:
                pool.measure(check, gpus, slots)
            supervisor.log_findings(check)
