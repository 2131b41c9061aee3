"""Reads a stored run for the judge, node by node. A large run is read in several processes."""

import contextlib
import gc
import multiprocessing
import os
import pickle
import threading
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from pathlib import Path

from gpu_probe import _judge
from gpu_probe._judge.node_summary import NodeSummary, SummarizedRun, Summarizer
from gpu_probe._model.records import Stage
from gpu_probe._platform import host, processes, storage_access
from gpu_probe._platform.files import read_ahead
from gpu_probe._store.run_folder import Attempt

_NODES_A_BATCH = 64
_MAX_PROCESSES = 16

_Batch = Sequence[tuple[str, list[Path]]]


@contextlib.contextmanager
def load(attempt: Attempt, stages: Sequence[Stage] | None = None) -> Iterator[SummarizedRun]:
    """Yields a run that summarizes `stages` on request. It keeps no summaries, so they need not all fit in memory."""
    files, wanted = attempt.record_files(), attempt.manifest.stages if stages is None else stages
    batches: dict[Stage, list[_Batch]] = {}
    for stage in wanted:
        stored = [(node, files[stage, node]) for node in attempt.manifest.nodes if (stage, node) in files]
        batches[stage] = [stored[first : first + _NODES_A_BATCH] for first in range(0, len(stored), _NODES_A_BATCH)]
    helpers = min(int(host.usable_cpus()), _MAX_PROCESSES, max(map(len, batches.values()), default=0))
    with contextlib.ExitStack() as cleanup:
        if gc.isenabled():  # Judging makes no cycles, and the collector would go over its objects again and again.
            gc.disable()
            cleanup.callback(gc.enable)
        under_way: dict[Stage, list[Future[bytes]]] = {}
        if helpers > 1:
            with contextlib.suppress(OSError, BrokenExecutor):  # A container may have no shared memory for its locks.
                pool = ProcessPoolExecutor(helpers, multiprocessing.get_context("fork"), _end_with, (os.getpid(),))
                cleanup.callback(pool.shutdown, cancel_futures=True)
                under_way = {s: [pool.submit(_packed, attempt, s, batch) for batch in batches[s]] for s in wanted}

        def of(stage: Stage) -> Mapping[str, NodeSummary]:
            if stage in under_way:
                # A helper may have been killed, perhaps for its memory.
                with contextlib.suppress(BrokenExecutor), storage_access.to(attempt.path):
                    return {summary.node: summary for summary in _unpacked(under_way.pop(stage))}
            done = (_summarize(attempt, stage, batch) for batch in batches.get(stage, ()))
            return {summary.node: summary for batch in done for summary in batch}

        yield SummarizedRun(attempt.manifest, of)


def _end_with(parent: int) -> None:
    """Ends this process with its parent. A pool's process would otherwise wait for ever for a killed parent."""

    def watch() -> None:
        processes.wait_until_orphaned(parent)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _packed(attempt: Attempt, stage: Stage, batch: _Batch) -> bytes:
    """Later stages wait in memory while the judge is at an earlier one. Packed, they take far less of it."""
    return zlib.compress(pickle.dumps(_summarize(attempt, stage, batch)), level=1)


def _unpacked(futures: list[Future[bytes]]) -> Iterator[NodeSummary]:
    while futures:
        yield from pickle.loads(zlib.decompress(futures.pop(0).result()))


def _summarize(attempt: Attempt, stage: Stage, batch: _Batch) -> list[NodeSummary]:
    summarizer = Summarizer(attempt.manifest, stage)
    for _, files in batch:
        read_ahead(files)
    return [summarizer.summarize(node, attempt.read(stage, node, files)) for node, files in batch]


def survivors(attempt: Attempt, stage: Stage) -> tuple[str, ...]:
    stages = attempt.manifest.stages
    with load(attempt, stages[: stages.index(stage)]) as run:
        return _judge.survivors(run, stage)
