"""Runs one stage on this node: take stock of the GPUs, then each planned check."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from gpu_probe._checks import CHECKS, inventory, kernel_log, of_stage, telemetry
from gpu_probe._checks.spec import NEEDS_WHOLE_GPUS, Check
from gpu_probe._engine import fabric, monitor, ranks
from gpu_probe._engine.crew import Crew
from gpu_probe._engine.parallel_sizes import REHEARSAL_RANKS
from gpu_probe._engine.planning import StagePlan
from gpu_probe._engine.pool import Pool
from gpu_probe._engine.supervisor import Supervisor, supervise
from gpu_probe._errors import UsageError
from gpu_probe._judge import speeds
from gpu_probe._records import Devices, Finding, Outcome

_ON_SLICES = Outcome(check="", state="skipped", detail=NEEDS_WHOLE_GPUS)


def run_stage(plan: StagePlan) -> Sequence[Finding]:
    """Leaves records. Nothing here decides a verdict. Returns what only other nodes' records show of this one."""
    config, manifest = plan.config, plan.attempt.manifest
    if unknown := set(manifest.checks) - set(CHECKS):
        raise UsageError(
            f"the run was planned by gpu-probe {manifest.version}; this version has no check {min(unknown)}"
        )
    checks = of_stage(manifest.checks, plan.stage)

    with supervise(plan) as supervisor, contextlib.ExitStack() as watching:
        crew = Crew(supervisor) if plan.stage == "fabric" else None  # First, as it takes long to import torch.
        pool = Pool(supervisor)
        pool.measure(inventory.CHECK, (), 1)
        stock = supervisor.records().inventory
        cards = stock.survey.cards if stock else ()
        gpus = stock.survey.gpus if stock else ()
        if stock and any(check.loads_gpus for check in checks):
            gpus = stock.free_gpus(config)
        if config.rehearsal:
            slots = config.ranks or REHEARSAL_RANKS
        else:
            slots = config.ranks if config.ranks and gpus and plan.stage != "node" else len(gpus)
        devices = Devices(gpus=gpus, slots=slots)
        supervisor.journal.write(devices)
        if inventory.CHECK in checks and (slots or cards):
            supervisor.log_findings(inventory.CHECK)

        if any(check.scope == "gpu" for check in checks):
            pool.warm_up(gpus, slots)
        cue = None
        if telemetry.CHECK in checks and slots:
            # Before the kernel log is read, so that no event falls between the two.
            loaded = [card for card in cards if any(gpu.index == card.index for gpu in gpus)]
            cue = watching.enter_context(monitor.watching(supervisor, loaded))
        if crew:
            return fabric.run(supervisor, crew, [check for check in checks if check.stage == "fabric"], cue)
        if plan.stage == "train":
            _train(supervisor, [check for check in checks if check.stage == "train"], devices, cue)
            return ()
        for check in _possible(checks, stock, slots):
            if cue and check.loads_gpus:
                cue.write_text(check.name)
            if not check.loads_gpus:
                pool.measure(check, cards, slots)
            else:
                _load(supervisor, pool, check, devices)
            supervisor.log_findings(check)
    return ()


def _possible(checks: Sequence[Check[Any]], stock: inventory.Inventory | None, slots: int) -> list[Check[Any]]:
    checks = [check for check in checks if check not in (inventory.CHECK, telemetry.CHECK)]
    if slots:
        return checks
    if stock and stock.survey.cards:
        return [check for check in checks if not check.loads_gpus]
    # Where there is a GPU but none answers, the kernel log often says why.
    has_gpus = not stock or stock.survey.silent or stock.survey.unseen
    return [check for check in checks if check is kernel_log.CHECK and has_gpus]


def _train(supervisor: Supervisor, checks: Sequence[Check[Any]], devices: Devices, cue: Path | None) -> None:
    """One torchrun serves all the stage's checks."""
    if devices.slots and not any(gpu.is_slice for gpu in devices.gpus):
        if cue:
            cue.write_text(checks[0].name)
        ranks.measure(supervisor, checks, devices.gpus, devices.slots)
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
        pool.measure(check, devices.gpus, devices.slots)
        records = supervisor.records()
        if check.scope == "gpu" and speeds.is_in_doubt(supervisor.plan.attempt.manifest, check, records):
            # With the others under load too, as at first. A worker that failed must keep that as its outcome.
            done = [slot for slot in range(devices.slots) if records.is_done(check, slot)]
            pool.measure(check, devices.gpus, devices.slots, again=done)
