"""Runs one training rank under a torchrun that the user started. Such a rank has no supervisor."""

import contextlib
import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._engine import monitor, planning, stall, worker
from gpu_probe._engine.rank import destroy_process_group
from gpu_probe._model.check import TrainingCheck
from gpu_probe._model.config import Config, Limits
from gpu_probe._model.errors import UsageError
from gpu_probe._model.overrides import Settings, overlay
from gpu_probe._model.records import INVENTORY, Devices, Ended, Manifest, Outcome, Reading
from gpu_probe._model.task import Task
from gpu_probe._parsers.host_names import as_known_names
from gpu_probe._platform import host, progress_marker
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._store.journal import Journal
from gpu_probe._store.results_folder import default_folder
from gpu_probe._store.run_folder import Attempt, RunFolder

_SIBLING_SECONDS = 10


class _Agreement(msgspec.Struct):
    """Rank 0 sends this to the other ranks: the run's folder and manifest, or why it refuses to run."""

    folder: str = ""
    manifest: Manifest | None = None
    refusal: str = ""


def under_torchrun() -> bool:
    """Returns whether torchrun started this process. RANK does not show that, because Pyxis sets it too."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def run(out: Path | None, settings: Sequence[Settings]) -> Journal:
    """Runs the train stage in this rank, which writes a record file of its own, and returns its journal."""
    from gpu_probe._checks.workloads import group

    node, local_rank, local_size = host.node_name(), int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    given = overlay(Config(), *settings)
    # The inventory comes before the rendezvous. Later, a rank on a GPU would look like another job's process.
    inventory_results = list(worker.measure(Task(check=INVENTORY, config=given)))
    answer = group.ask_first_rank(
        node, lambda nodes: msgspec.json.encode(_plan(out, settings, nodes)), given.timeouts.start
    )
    agreement = msgspec.json.decode(answer, type=_Agreement)
    if not agreement.manifest:
        raise UsageError(agreement.refusal)
    host.adopt_name_from(agreement.manifest.nodes)
    folder, node = RunFolder(out or Path(agreement.folder)), host.node_name()
    if folder.manifest() != agreement.manifest:  # The folder is not shared.
        folder.publish(agreement.manifest)

    config = replace(overlay(agreement.manifest.config, *settings), limits=Limits())
    journal = Journal(Attempt(folder, agreement.manifest), "train", node, writer=f"rank{local_rank}")
    journal.begin()
    for result in worker.measure(Task(check=INVENTORY, config=config)) if config.rehearsal else inventory_results:
        journal.write(result)
    inventory = NodeRecords(node, journal.records).inventory
    gpus = inventory.free_gpus(config) if inventory else ()
    journal.write(Devices(gpus=gpus, local_size=local_size if gpus or config.rehearsal else 0))
    if gpus or config.rehearsal:
        _train(
            journal, Task(check="", config=config, gpus=gpus, local_rank=local_rank, folder=str(journal.attempt.path))
        )
    journal.end()
    return journal


def _train(journal: Journal, task: Task) -> None:
    planned = _checks.planned(journal.attempt.manifest, "train")
    checks = [check for check in planned if isinstance(check, TrainingCheck)]
    check = monitor.planned_in(planned) if task.local_rank == 0 else None
    running = monitor.running_in_a_thread(journal, check, task, checks[0].name) if check else contextlib.nullcontext()
    loads = {check.name for check in checks if check.is_a_load_of_its_own}
    with running as write_telemetry:
        for result in _measure_in_time(task, checks, int(os.environ["RANK"])):
            journal.write(result)
            if write_telemetry:
                write_telemetry(result.check if result.check in loads else None)


def _measure_in_time(task: Task, checks: Sequence[TrainingCheck[Any]], rank: int) -> Iterator[Reading | Outcome]:
    """Runs the checks in a thread that can be abandoned, while this thread enforces the deadlines."""
    results: queue.SimpleQueue[Reading | Outcome] = queue.SimpleQueue()
    names = [check.name for check in checks]

    def work() -> None:
        for name in names:
            for result in worker.measure(replace(task, check=name), rank):
                results.put(result)
                if isinstance(result, Outcome) and result.state != "done":
                    return
        destroy_process_group()

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    pending, timeout, is_stepping = list(names), checks[0].deadline(task.config), False
    while pending:
        try:
            result = results.get(timeout=timeout)
        except queue.Empty:
            stack = "".join(traceback.format_stack(sys._current_frames()[thread.ident or 0])[::-1])
            result = stall.outcome(progress_marker.current(), stack, timeout, is_stepping, time)
        timeout, is_stepping = task.config.timeouts.step, True
        if isinstance(result, Reading):
            yield result
            continue
        yield replace(result, check=pending.pop(0), local_rank=task.local_rank, rank=rank)
        if result.state != "done":
            yield from (replace(stall.CANCELLED, check=name, local_rank=task.local_rank, rank=rank) for name in pending)
            return
        if pending and (upcoming := checks[-len(pending)]).is_a_load_of_its_own:
            timeout, is_stepping = upcoming.deadline(task.config), False
    thread.join(_SIBLING_SECONDS)


def siblings_have_ended(journal: Journal) -> bool:
    """Waits briefly for the node's other ranks to end their records, and returns whether they did."""
    deadline = time.monotonic() + _SIBLING_SECONDS
    while time.monotonic() < deadline:
        records = journal.attempt.load(journal.node).records["train", journal.node]
        if sum(isinstance(record, Ended) for record in records) >= int(os.environ["LOCAL_WORLD_SIZE"]):
            return True
        time.sleep(0.1)
    return False


def _plan(out: Path | None, settings: Sequence[Settings], nodes: Sequence[str]) -> _Agreement:
    launch = planning.Launch(tuple(dict.fromkeys(nodes)), None, planning.new_attempt_id())
    try:
        plan = planning.enter(RunFolder(out or default_folder(launch.attempt)), "train", settings, launch)
    except UsageError as error:
        return _Agreement(refusal=str(error))
    if unplanned := set(as_known_names(launch.nodes, planned := plan.attempt.manifest.nodes)) - set(planned):
        return _Agreement(refusal=f"{min(unplanned)} is not a node of the run in {out}: choose another --out")
    return _Agreement(str(plan.attempt.folder.path), plan.attempt.manifest)
