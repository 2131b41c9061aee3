"""One training rank under a torchrun that the user started, and so with no supervisor."""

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
from gpu_probe._engine.rank import close_the_group
from gpu_probe._model.check import Check, TrainingCheck
from gpu_probe._model.config import Config, Limits
from gpu_probe._model.errors import UsageError
from gpu_probe._model.overrides import Settings, overlay
from gpu_probe._model.records import INVENTORY, Devices, Ended, Manifest, Outcome, Reading
from gpu_probe._model.task import Task
from gpu_probe._parsers.host_names import in_terms_of
from gpu_probe._platform import host, progress_marker
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._store.journal import Journal
from gpu_probe._store.results_folder import default_folder
from gpu_probe._store.run_folder import Attempt, RunFolder

_SIBLING_SECONDS = 10


class _Agreement(msgspec.Struct):
    """What rank 0 tells the others."""

    folder: str = ""
    manifest: Manifest | None = None
    refusal: str = ""


def under_torchrun() -> bool:
    """RANK is no sign of it: Pyxis sets that too."""
    return "TORCHELASTIC_RUN_ID" in os.environ


def run(out: Path | None, settings: Sequence[Settings]) -> Journal:
    """With no supervisor to write for it, each rank keeps a record file of its own."""
    from gpu_probe._checks.workloads import group

    node, local_rank, local_size = host.node_name(), int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    given = overlay(Config(), *settings)
    # Before the ranks meet: after that, a sibling on a GPU would look like a stranger.
    inventory_results = list(worker.measure(Task(check=INVENTORY, config=given)))
    told = group.ask_first_rank(
        node, lambda nodes: msgspec.json.encode(_plan(out, settings, nodes)), given.timeouts.start
    )
    agreement = msgspec.json.decode(told, type=_Agreement)
    if not agreement.manifest:
        raise UsageError(agreement.refusal)
    host.take_name_from(agreement.manifest.nodes)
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
    watches = monitor.planned_in(planned) if task.local_rank == 0 else None
    watcher = (
        monitor.watching_in_a_thread(journal, watches, task, checks[0].name) if watches else contextlib.nullcontext()
    )
    with watcher as write_telemetry:
        for result in _measure_in_time(task, checks, int(os.environ["RANK"])):
            journal.write(result)
            if write_telemetry:
                write_telemetry()


def _measure_in_time(task: Task, checks: Sequence[Check[Any]], rank: int) -> Iterator[Reading | Outcome]:
    """The work is done in a thread that can be abandoned, and this one keeps the deadlines."""
    results: queue.SimpleQueue[Reading | Outcome] = queue.SimpleQueue()
    names = [check.name for check in checks]

    def work() -> None:
        for name in names:
            for result in worker.measure(replace(task, check=name), rank):
                results.put(result)
                if isinstance(result, Outcome) and result.state != "done":
                    return
        close_the_group()

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    to_do, allowed, is_stepping = list(names), checks[0].deadline(task.config), False
    while to_do:
        try:
            result = results.get(timeout=allowed)
        except queue.Empty:
            stack = "".join(traceback.format_stack(sys._current_frames()[thread.ident or 0])[::-1])
            result = stall.outcome(progress_marker.own(), stack, allowed, is_stepping)
        allowed, is_stepping = task.config.timeouts.step, True
        if isinstance(result, Reading):
            yield result
            continue
        yield replace(result, check=to_do.pop(0), local_rank=task.local_rank, rank=rank)
        if result.state != "done":
            yield from (replace(stall.CANCELLED, check=name, local_rank=task.local_rank, rank=rank) for name in to_do)
            return
    thread.join(_SIBLING_SECONDS)


def siblings_have_ended(journal: Journal) -> bool:
    """Gives the node's other ranks a moment to end their records."""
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
    if strangers := set(in_terms_of(launch.nodes, planned := plan.attempt.manifest.nodes)) - set(planned):
        return _Agreement(refusal=f"{min(strangers)} is not a node of the run in {out}: choose another --out")
    return _Agreement(str(plan.attempt.folder.path), plan.attempt.manifest)
