"""Runs the node stage. One worker for the node and one for each GPU stay warm from one check to the next."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._engine import placement
from gpu_probe._engine.channel import Prepare
from gpu_probe._engine.supervisor import LocalRank, Supervisor
from gpu_probe._engine.worker_group import WorkerGroup, WorkerSpec
from gpu_probe._model.check import NEEDS_WHOLE_GPUS, Check, GpuCheck, Monitor, NodeCheck
from gpu_probe._model.gpu_inventory import Inventory
from gpu_probe._model.records import Devices, Gpu, Outcome
from gpu_probe._rules import outcomes, speeds

ON_SLICES = Outcome(check="", state="skipped", cause="mig", detail=NEEDS_WHOLE_GPUS)
_BLOCKED = Outcome(
    check="",
    state="blocked",
    detail="the check was not run, because the process of an earlier check survived SIGKILL",
    action="Reboot the node.",
)
_AFTER_A_HANG = Outcome(
    check="",
    state="blocked",
    detail="the check was not run, because a GPU has hung in an earlier check",
    action="Reboot the node.",
)


class NodeWorkers:
    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor, self._group = supervisor, WorkerGroup(supervisor)
        self._measured: set[str] = set()
        self._unassigned: set[int] = set()
        self._hung: set[LocalRank] = set()

    def start_unassigned(self, checks: Sequence[Check[Any]]) -> None:
        """Starts workers while the GPUs are still being listed. That saves a tenth of a run that needs no torch."""
        on_each_gpu = [check for check in checks if isinstance(check, GpuCheck)]
        if on_each_gpu and not any(map(_checks.needs_torch, on_each_gpu)) and not self._supervisor.config.rehearsal:
            self._unassigned = set(range(expected := placement.likely_gpus()))
            for local_rank in self._unassigned:
                self._start(local_rank, (), expected)

    def warm_up(self, devices: Devices) -> None:
        """Starts the GPUs' workers early, so that they import torch while the passive checks run."""
        self._group.terminate(self._unassigned.difference(range(devices.local_size)))
        for local_rank in (rank for rank in range(devices.local_size) if rank not in self._unassigned):
            self._start(local_rank, devices.gpus, devices.local_size)

    def assign(self, remaining: Sequence[Check[Any]], devices: Devices) -> None:
        """Gives the workers that were started early their GPUs, which they open in the background."""
        # A site's own check that loads no GPU may expect that no worker has opened one.
        check, passive = remaining[0], {other.name for other in remaining if not other.loads_gpus}
        if check.name in passive and not passive <= _checks.CHECKS.keys():
            return
        for local_rank in self._unassigned & self._group.workers.keys():
            worker, gpu = self._group.workers[local_rank], devices.gpus[local_rank]
            placement.bind(worker.child.pid, gpu, devices.gpus)
            task = self._supervisor.request(check, local_rank, [gpu]).task
            worker.channel.send(Prepare(task, placement.selection(gpu)))
        self._unassigned = set()

    def measure(
        self, check: Check[Any], gpus: Sequence[Gpu], local_size: int, again: Sequence[int] | None = None
    ) -> None:
        """Records an outcome for every worker that the check needs, or for those whose speed is measured `again`."""
        supervisor, group = self._supervisor, self._group
        supervisor.announce(check, "measuring its speed again" if again else "")
        if isinstance(check, NodeCheck) and check.loads_gpus:
            # An idle worker holds GPU memory and, in exclusive mode, the GPU itself.
            group.terminate(local_rank for local_rank in group.workers if local_rank is not None)
        requests = {}
        for local_rank in [None] if isinstance(check, NodeCheck) else range(local_size) if again is None else again:
            if refusal := supervisor.interruption() or self._blocked(check, local_rank):
                supervisor.journal.write(replace(refusal, check=check.name, local_rank=local_rank))
                continue
            if local_rank not in group.workers:
                self._start(local_rank, gpus, local_size)
            request = supervisor.request(check, local_rank, gpus if local_rank is None else gpus[local_rank:][:1])
            requests[local_rank] = replace(request, task=replace(request.task, again=bool(again)))

        limit = check.progress_timeout if isinstance(check, GpuCheck) else None
        spec = WorkerSpec(requests, check.deadline(supervisor.config), limit(supervisor.config) if limit else math.inf)
        unfit = []
        for result in group.run(check.name, spec):
            supervisor.journal.write(result)
            # After a CUDA error every later call fails too, so a worker that has raised is replaced as well.
            if isinstance(result, Outcome) and result.state not in ("done", "skipped", "blocked"):
                unfit.append(result.local_rank)
                if check.loads_gpus and outcomes.shows_a_hung_gpu(result):
                    self._hung.add(result.local_rank)
        group.terminate(unfit)
        self._measured.add(check.name)

    def _blocked(self, check: Check[Any], local_rank: LocalRank) -> Outcome | None:
        def share_a_gpu(others: set[LocalRank]) -> set[LocalRank]:
            """The worker of the whole node may use any GPU."""
            return others if local_rank is None else others & {local_rank, None}

        if share_a_gpu(self._group.stuck) and _needs_driver(check):
            return _BLOCKED
        # Each further load would only wait out its own deadline.
        return _AFTER_A_HANG if share_a_gpu(self._hung) and check.loads_gpus else None

    def _start(self, local_rank: LocalRank, gpus: Sequence[Gpu], local_size: int) -> None:
        supervisor, kind = self._supervisor, NodeCheck if local_rank is None else GpuCheck
        planned = _checks.planned(supervisor.plan.attempt.manifest, supervisor.plan.stage)
        upcoming = [check.name for check in planned if isinstance(check, kind) and check.name not in self._measured]
        gpu = gpus[local_rank] if gpus and local_rank is not None else None
        env = {**supervisor.environment(local_size), **({} if local_rank is None else placement.variables(gpu))}
        worker = self._group.spawn(local_rank, env, supervisor.scratch / f"worker-{local_rank}.log", upcoming)
        if gpu:
            placement.bind(worker.child.pid, gpu, gpus)


def run(
    supervisor: Supervisor,
    workers: NodeWorkers,
    checks: Sequence[Check[Any]],
    devices: Devices,
    phase_file: Path | None,
) -> None:
    inventory = supervisor.records().inventory
    runnable = _runnable(checks, inventory, devices.local_size)
    for position, check in enumerate(runnable):
        workers.assign(runnable[position:], devices)
        if not check.loads_gpus:
            workers.measure(check, inventory.gpu_inventory.cards if inventory else (), devices.local_size)
        else:
            if phase_file:
                phase_file.write_text(check.name)
            _run_load(supervisor, workers, check, devices)
        supervisor.log_findings(check)


def _needs_driver(check: Check[Any]) -> bool:
    return not isinstance(check, NodeCheck) or check.needs_driver


def _runnable(checks: Sequence[Check[Any]], inventory: Inventory | None, local_size: int) -> list[Check[Any]]:
    checks = [check for check in checks if check is not _checks.FIRST_CHECK and not isinstance(check, Monitor)]
    if local_size:
        return checks
    if inventory and inventory.gpu_inventory.cards:
        return [check for check in checks if not check.loads_gpus]
    # If the node has GPUs but none answers, the kernel log often says why.
    has_gpus = not inventory or inventory.gpu_inventory.silent or inventory.gpu_inventory.unseen
    return [check for check in checks if not _needs_driver(check) and has_gpus]


def _run_load(supervisor: Supervisor, workers: NodeWorkers, check: Check[Any], devices: Devices) -> None:
    if any(gpu.is_slice for gpu in devices.gpus) and not check.runs_on_slices:
        supervisor.leave_out(check, ON_SLICES)
        return
    workers.measure(check, devices.gpus, devices.local_size)
    records = supervisor.records()
    if isinstance(check, GpuCheck) and speeds.needs_remeasuring(supervisor.plan.attempt.manifest, check, records):
        # All GPUs are loaded again, as they were at first. A worker that failed must keep that as its outcome.
        done = [local_rank for local_rank in range(devices.local_size) if records.is_done(check, local_rank)]
        workers.measure(check, devices.gpus, devices.local_size, again=done)
