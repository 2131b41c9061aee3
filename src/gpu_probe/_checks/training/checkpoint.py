"""The first rank writes a checkpoint to the run folder, and the last rank reads it back and resumes from it."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gpu_probe._checks.training import frame, train
from gpu_probe._model.check import TrainingCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.comparisons import AcrossRanks, Rank
from gpu_probe._model.quantities import Elapsed, Tally
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import call_timeout, host, progress_marker
from gpu_probe._rules import validity

if TYPE_CHECKING:
    from gpu_probe._checks.training.workloads.replica import Replica

FILE = "checkpoint.bin"
_SHARE_OF_STEP_TIMEOUT = 0.75  # Storage that stalls must not look like a rank that hangs.
_SEE_REPLAY = "Run again, and see what the `replay` check reports for these nodes' GPUs."
_CHECK_STORAGE = "Check that all nodes share the results folder, and that it responds and has free space and quota."

_NOT_RECORDED = Code("checkpoint.not-recorded", "No checkpoint is recorded.", "Run again.")
_NO_ROOM = Code(
    "checkpoint.no-room",
    "The results folder has too little free space for a checkpoint.",
    "Give an --out with more free space.",
    gap="owed",
)
_NO_STORAGE = Code(
    "checkpoint.no-storage",
    "The run folder is in /dev/shm and has no space for a checkpoint, so there is no storage to test.",
    gap="not-applicable",
)
_WRITE_FAILED = Code("checkpoint.write-failed", "The checkpoint could not be written.", _CHECK_STORAGE)
_READ_FAILED = Code("checkpoint.read-failed", "The checkpoint could not be read back.", _CHECK_STORAGE)
_CORRUPTED = Code(
    "checkpoint.corrupted",
    "The checkpoint that was read differs from the one that was written.",
    "Check the results storage, and these nodes' clients for it, before you trust it with a job.",
)
_NOTHING_TO_RESUME = Code(
    "checkpoint.nothing-to-resume",
    "The checkpoint was read back intact, but the run had no finite loss to resume.",
    gap="owed",
)
_LOSS_NOT_FINITE = Code("checkpoint.loss-not-finite", "A loss after the checkpoint is not finite.", _SEE_REPLAY)
_RESUMES_DIFFERENTLY = Code(
    "checkpoint.resumes-differently", "Training resumes from the checkpoint with different losses.", _SEE_REPLAY
)
_RANKS_DIFFER = Code(
    "checkpoint.ranks-differ",
    "The checkpoint was read back intact, but its two ranks give different losses even without it.",
    "Unless their hardware differs, the `replay` check shows why.",
    gap="not-applicable",
)
_TOOK_NO_PART = Code("checkpoint.took-no-part", "Other nodes wrote and read the checkpoint.", gap="not-applicable")
_OK = Code("checkpoint.ok", "The checkpoint was read back and resumed with the same loss.")


class End(msgspec.Struct, frozen=True, omit_defaults=True):
    """The result of the rank that writes the checkpoint, or of the rank that reads it."""

    node: str
    problem: str = ""
    free_bytes: int | None = None
    """The free space. It is set only if there was too little to try the write."""
    is_in_memory: bool = False
    """True if the run folder is in /dev/shm, as in a read-only container that was given no storage."""
    size_bytes: Tally = 0
    seconds: Elapsed = 0
    digest: str = ""
    next_losses: tuple[float | None, ...] = ()
    """The next losses, starting from the rank's state in memory. None stands for NaN or infinity."""
    resumed_losses: tuple[float | None, ...] = ()
    has_finite_weights: bool = True

    @property
    def megabytes_per_second(self) -> float:
        return self.size_bytes / max(self.seconds, 1e-9) / 1e6


class RoundTrip(msgspec.Struct, frozen=True, omit_defaults=True):
    """Each node's first rank stores both results, so that the node's exit code needs only its own records."""

    ends: tuple[End, End] | None = None


def measure(task: Task) -> Iterator[RoundTrip]:
    replica, path = train.replica_of(task.config, task.gpus), Path(task.folder, FILE)
    group, seconds = replica.group, _SHARE_OF_STEP_TIMEOUT * task.config.timeouts.step

    def broadcast_from(rank: int, end: End | None, about: str) -> End:
        text = msgspec.json.encode(end).decode() if end else ""
        return msgspec.json.decode(group.gather_text(text, about)[rank], type=End)

    try:
        written = broadcast_from(
            0, _write(replica, path, seconds) if group.rank == 0 else None, "the checkpoint's writing"
        )
        yield RoundTrip()  # This restarts the step timeout for the read.
        is_reader = group.rank == group.size - 1
        read = broadcast_from(
            -1, _read(replica, path, written, seconds) if is_reader else None, "the checkpoint's reading"
        )
    finally:
        if group.rank == 0:
            remove(path.parent)
    if task.local_rank == 0:
        yield RoundTrip((written, read))


def remove(folder: Path) -> None:
    with contextlib.suppress(OSError):  # If it cannot be removed, it could not be written either.
        (folder / FILE).unlink()


def _write(replica: "Replica", path: Path, timeout: float) -> End:
    from gpu_probe._checks.training.workloads import checkpoint

    content, losses, node = checkpoint.packed(replica), checkpoint.next_losses(replica), host.node_name()
    progress_marker.working(f"the writing of {FILE} to the results storage")
    try:
        # The records go to the same storage, and must not find it full.
        if 0 < (free := shutil.disk_usage(path.parent).free) < 2 * len(content):
            return End(node, free_bytes=free, is_in_memory=path.is_relative_to("/dev/shm"), size_bytes=len(content))
        seconds = call_timeout.within(timeout, lambda: checkpoint.write(path, content))
    except OSError as error:
        return End(node, error.strerror or str(error))
    end = End(node, size_bytes=len(content), seconds=seconds, digest=checkpoint.digest(content))
    return msgspec.structs.replace(end, next_losses=losses, has_finite_weights=replica.has_finite_weights())


def _read(replica: "Replica", path: Path, written: End, timeout: float) -> End:
    from gpu_probe._checks.training.workloads import checkpoint

    node = host.node_name()
    if not written.digest:
        return End(node)
    progress_marker.working(f"the reading of {FILE} from the results storage")
    try:
        content, seconds = call_timeout.within(timeout, lambda: checkpoint.read(path))
    except OSError as error:
        return End(node, error.strerror or str(error))
    end = End(node, size_bytes=len(content), seconds=seconds, digest=checkpoint.digest(content))
    if end.digest != written.digest:
        return end
    from_memory, resumed = checkpoint.next_losses(replica), checkpoint.next_losses(replica, content)
    return msgspec.structs.replace(end, next_losses=from_memory, resumed_losses=resumed)


def _summarize(evidence: Evidence[RoundTrip]) -> tuple[End, End] | None:
    return evidence.readings[-1].ends


def judge(ranks: Sequence[Rank[tuple[End, End] | None]]) -> Iterator[Finding]:
    """Judges the round trip. The storage is shared, so no node is blamed for it."""
    if not (ends := next((rank.summary for rank in ranks if rank.summary and rank.is_done), None)):
        if all(rank.is_done for rank in ranks):
            yield _NOT_RECORDED("error")
        return
    for rank in (rank for rank in ranks if rank.summary and rank.summary != ends):
        yield validity.IMPOSSIBLE(
            "error", "The node's record of the checkpoint differs from the others'.", node=rank.node
        )
    written, read = ends
    route = f"written on {written.node} and read {'there' if read.node == written.node else f'on {read.node}'}"
    if written.free_bytes is not None:
        message = f"The results folder has only {written.free_bytes / 1e6:,.0f} MB free."
        code = _NO_STORAGE if written.is_in_memory else _NO_ROOM
        yield code("skip", message, f"Give an --out with {2 * written.size_bytes / 1e6:,.0f} MB.")
    elif written.problem:
        yield _WRITE_FAILED("error", f"{written.node} cannot write a checkpoint: {written.problem}.")
    elif read.problem:
        message = f"{read.node} cannot read the checkpoint that {written.node} wrote: {read.problem}."
        yield _READ_FAILED("error", message)
    elif read.digest != written.digest:
        how = "corrupted" if read.size_bytes == written.size_bytes else f"with {read.size_bytes:,} bytes"
        message = f"A checkpoint of {written.size_bytes:,} bytes, {route}, came back {how}."
        yield _CORRUPTED("fail", message, suspects=tuple(dict.fromkeys((written.node, read.node))))
        others = {rank.node for rank in ranks if rank.is_done} - {written.node, read.node}
        yield from (_TOOK_NO_PART("skip", node=node) for node in sorted(others))
    elif not all(end.size_bytes and end.seconds for end in ends):
        yield validity.impossible_speed("The checkpoint's rate", 0, "MB/s")
    elif not written.has_finite_weights:  # The `train` check reports that.
        yield _NOTHING_TO_RESUME("skip")
    elif None in (*written.next_losses, *read.next_losses, *read.resumed_losses):
        yield _LOSS_NOT_FINITE("error", f"A checkpoint, {route}, is intact, but a loss after it is not finite.")
    elif not read.resumed_losses or read.resumed_losses not in (written.next_losses, read.next_losses):
        message = f"A checkpoint, {route}, resumes with the losses {read.resumed_losses}, not {written.next_losses}."
        yield _RESUMES_DIFFERENTLY("error", message)
    elif read.resumed_losses != written.next_losses:
        yield _RANKS_DIFFER("skip", f"{_RANKS_DIFFER.meaning} {_rates(ends)}")
    else:
        message = f"{written.size_bytes / 1e6:,.3g} MB, {route}, resume with the same loss. {_rates(ends)}"
        for node in dict.fromkeys(rank.node for rank in ranks if rank.is_done and rank.summary):
            yield _OK("pass", message, node=node, value=round(written.megabytes_per_second, 1), unit="MB/s")


def _rates(ends: tuple[End, End]) -> str:
    return f"Storage: {ends[0].megabytes_per_second:,.0f} MB/s written, {ends[1].megabytes_per_second:,.0f} MB/s read."


CHECK = TrainingCheck(
    name="checkpoint",
    proves="A checkpoint in the results folder, read back on another node, resumes with the same loss.",
    level="quick",
    per="node",
    reading=RoundTrip,
    measure=measure,
    timeout=frame.start_deadline,
    judge=lambda evidence: (),
    clean_up=remove,
    rules=[AcrossRanks(_summarize, judge)],
)
