"""Runs one stage on this node: first the inventory of the GPUs, then the stage's planned checks."""

import contextlib
from collections.abc import Sequence
from typing import Any

from gpu_probe import _checks
from gpu_probe._engine import monitor
from gpu_probe._engine.deadline import Clock
from gpu_probe._engine.parallel_sizes import REHEARSAL_RANKS
from gpu_probe._engine.planning import StagePlan
from gpu_probe._engine.stages import fabric, node, train
from gpu_probe._engine.stages.fabric_ranks import FabricRanks
from gpu_probe._engine.supervisor import Supervisor, supervise
from gpu_probe._engine.transport import Transport
from gpu_probe._model.check import Check, GpuCheck
from gpu_probe._model.errors import UsageError
from gpu_probe._model.records import Devices, Finding


def run_stage(plan: StagePlan, transport: Transport | None = None, clock: Clock | None = None) -> Sequence[Finding]:
    """Writes the stage's records, and decides no verdict. Returns what only other nodes' records show of this node."""
    manifest = plan.attempt.manifest
    for name in (name for name in manifest.checks if not _checks.find(name, manifest.config)):
        why = _checks.plugins.failures().get(name) or "it is not in this version or in a plug-in that is installed here"
        raise UsageError(f"the run was planned by gpu-probe {manifest.version} with the check {name}, but {why}")
    checks = _checks.planned(manifest, plan.stage)

    with supervise(plan, transport or Transport(), clock) as supervisor, contextlib.ExitStack() as monitoring:
        # The fork server starts first, because importing torch takes long.
        ranks = FabricRanks(supervisor) if plan.stage == "fabric" else None
        workers = node.NodeWorkers(supervisor)
        workers.start_unassigned(checks)
        planned_monitor = monitor.planned_in(checks)
        watcher = monitor.spawn(supervisor) if planned_monitor else None
        workers.measure(_checks.FIRST_CHECK, (), 1)
        inventory = supervisor.records().inventory
        cards = inventory.gpu_inventory.cards if inventory else ()
        supervisor.journal.write(devices := _devices(supervisor, checks))
        if _checks.FIRST_CHECK in checks and (devices.local_size or cards):
            supervisor.log_findings(_checks.FIRST_CHECK)

        if any(isinstance(check, GpuCheck) for check in checks):
            workers.warm_up(devices)
            workers.assign(checks, devices)  # They open the GPUs while the monitor starts.
        phase_file = None
        if planned_monitor and watcher and devices.local_size:
            # The monitor starts before the kernel log is read, so that no event falls between the two.
            loaded = [card for card in cards if any(gpu.index == card.index for gpu in devices.gpus)]
            phase_file = monitoring.enter_context(monitor.running(supervisor, watcher, planned_monitor, loaded))
        of_stage = [check for check in checks if check.stage == plan.stage]
        if ranks:
            return fabric.run(supervisor, ranks, of_stage, phase_file)
        if plan.stage == "train":
            train.run(supervisor, of_stage, devices, phase_file)
        else:
            node.run(supervisor, workers, of_stage, devices, phase_file)
    return ()


def _devices(supervisor: Supervisor, checks: Sequence[Check[Any]]) -> Devices:
    """Chooses the GPUs that the stage tests, and its number of workers or ranks."""
    config, inventory = supervisor.config, supervisor.records().inventory
    gpus = inventory.gpu_inventory.gpus if inventory else ()
    if inventory and any(check.loads_gpus for check in checks):
        gpus = inventory.free_gpus(config)
    if config.rehearsal:
        return Devices(gpus=gpus, local_size=config.ranks or REHEARSAL_RANKS)
    takes_ranks = gpus and supervisor.plan.stage != "node"
    return Devices(gpus=gpus, local_size=config.ranks if config.ranks and takes_ranks else len(gpus))
