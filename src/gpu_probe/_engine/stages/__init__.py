"""Runs one stage on this node: take stock of the GPUs, then each planned check."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_probe import _checks
from gpu_probe._engine import monitor
from gpu_probe._engine.crew import Crew
from gpu_probe._engine.parallel_sizes import REHEARSAL_RANKS
from gpu_probe._engine.planning import StagePlan
from gpu_probe._engine.pool import Pool, needs_driver
from gpu_probe._engine.stages import fabric, train
from gpu_probe._engine.supervisor import Supervisor, supervise
from gpu_probe._model.check import NEEDS_WHOLE_GPUS, Check, GpuCheck, Monitor
from gpu_probe._model.errors import UsageError
from gpu_probe._model.gpu_inventory import Inventory
from gpu_probe._model.records import Devices, Finding, Outcome
from gpu_probe._rules import speeds

_ON_SLICES = Outcome(check="", state="skipped", detail=NEEDS_WHOLE_GPUS)


def run_stage(plan: StagePlan) -> Sequence[Finding]:
    """Leaves records. Nothing here decides a verdict. Returns what only other nodes' records show of this one."""
    config, manifest = plan.config, plan.attempt.manifest
    for name in (name for name in manifest.checks if not _checks.find(name, manifest.config)):
        why = _checks.plugins.failures().get(name) or "it is not in this version or in a plug-in that is installed here"
        raise UsageError(f"the run was planned by gpu-probe {manifest.version} with the check {name}, but {why}")
    checks = _checks.planned(manifest, plan.stage)

    with supervise(plan) as supervisor, contextlib.ExitStack() as watching:
        crew = Crew(supervisor) if plan.stage == "fabric" else None  # First, as it takes long to import torch.
        pool = Pool(supervisor)
        pool.measure(_checks.FIRST_CHECK, (), 1)
        inventory = supervisor.records().inventory
        cards = inventory.gpu_inventory.cards if inventory else ()
        gpus = inventory.gpu_inventory.gpus if inventory else ()
        if inventory and any(check.loads_gpus for check in checks):
            gpus = inventory.free_gpus(config)
        if config.rehearsal:
            local_size = config.ranks or REHEARSAL_RANKS
        else:
            local_size = config.ranks if config.ranks and gpus and plan.stage != "node" else len(gpus)
        devices = Devices(gpus=gpus, local_size=local_size)
        supervisor.journal.write(devices)
        if _checks.FIRST_CHECK in checks and (local_size or cards):
            supervisor.log_findings(_checks.FIRST_CHECK)

        if any(isinstance(check, GpuCheck) for check in checks):
            pool.warm_up(gpus, local_size)
        phase_file = None
        if (watcher := monitor.planned_in(checks)) and local_size:
            # Before the kernel log is read, so that no event falls between the two.
            loaded = [card for card in cards if any(gpu.index == card.index for gpu in gpus)]
            phase_file = watching.enter_context(monitor.watching(supervisor, watcher, loaded))
        if crew:
            return fabric.run(supervisor, crew, [check for check in checks if check.stage == "fabric"], phase_file)
        if plan.stage == "train":
            _train(supervisor, [check for check in checks if check.stage == "train"], devices, phase_file)
            return ()
        for check in _possible(checks, inventory, local_size):
            if phase_file and check.loads_gpus:
                phase_file.write_text(check.name)
            if not check.loads_gpus:
                pool.measure(check, cards, local_size)
            else:
                _load(supervisor, pool, check, devices)
            supervisor.log_findings(check)
    return ()


def _possible(checks: Sequence[Check[Any]], inventory: Inventory | None, local_size: int) -> list[Check[Any]]:
    checks = [check for check in checks if check is not _checks.FIRST_CHECK and not isinstance(check, Monitor)]
    if local_size:
        return checks
    if inventory and inventory.gpu_inventory.cards:
        return [check for check in checks if not check.loads_gpus]
    # Where there is a GPU but none answers, the kernel log often says why.
    has_gpus = not inventory or inventory.gpu_inventory.silent or inventory.gpu_inventory.unseen
    return [check for check in checks if not needs_driver(check) and has_gpus]


def _train(supervisor: Supervisor, checks: Sequence[Check[Any]], devices: Devices, phase_file: Path | None) -> None:
    """One torchrun serves all the stage's checks."""
    if devices.local_size and not any(gpu.is_slice for gpu in devices.gpus):
        if phase_file:
            phase_file.write_text(checks[0].name)
        train.measure(supervisor, checks, devices.gpus, devices.local_size)
    else:
        for check in checks:
            supervisor.leave_out(check, _ON_SLICES)
        supervisor.plan.attempt.call_off_training()
    for check in checks:
        supervisor.log_findings(check)


def _load(supervisor: Supervisor, pool: Pool, check: Check[Any], devices: Devices) -> None:
    if any(gpu.is_slice for gpu in devices.gpus) and not check.runs_on_slices:
        supervisor.leave_out(check, _ON_SLICES)
    else:
        pool.measure(check, devices.gpus, devices.local_size)
        records = supervisor.records()
        if isinstance(check, GpuCheck) and speeds.is_in_doubt(supervisor.plan.attempt.manifest, check, records):
            # With the others under load too, as at first. A worker that failed must keep that as its outcome.
            done = [local_rank for local_rank in range(devices.local_size) if records.is_done(check, local_rank)]
            pool.measure(check, devices.gpus, devices.local_size, again=done)
