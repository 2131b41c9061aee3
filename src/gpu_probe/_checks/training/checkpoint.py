"""The first rank writes a checkpoint to the run folder, and the last reads it back and resumes from it."""

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gpu_probe._checks.training import train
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
_SHARE_OF_A_STEP = 0.75  # Storage that stalls must not look like a rank that hangs.
_ASK_THE_REPLAY = "Run again, and see what `replay` says of these nodes' GPUs."
_MEND_THE_STORAGE = "Check that all nodes share the results folder, and that it answers, and has room and quota."

_NOT_RECORDED = Code("checkpoint.not-recorded", "No checkpoint is recorded.", "Run again.")
_NO_ROOM = Code(
    "checkpoint.no-room",
    "The results folder has too little room for a checkpoint.",
    "Give an --out with more free space.",
    gap="owed",
)
_NO_STORAGE = Code(
    "checkpoint.no-storage",
    "The run folder is in /dev/shm and has no room for a checkpoint, so there is no storage to test.",
    gap="not-applicable",
)
_WRITE_FAILED = Code("checkpoint.write-failed", "The checkpoint could not be written.", _MEND_THE_STORAGE)
_READ_FAILED = Code("checkpoint.read-failed", "The checkpoint could not be read back.", _MEND_THE_STORAGE)
_CORRUPTED = Code(
    "checkpoint.corrupted",
    "The checkpoint came back changed.",
    "Check the results storage, and these nodes' clients for it, before you trust it with a job.",
)
_NOTHING_TO_RESUME = Code(
    "checkpoint.nothing-to-resume",
    "The checkpoint came back whole, but the run had no finite loss to resume.",
    gap="owed",
)
_LOSS_NOT_FINITE = Code("checkpoint.loss-not-finite", "A loss after the checkpoint is not finite.", _ASK_THE_REPLAY)
_RESUMES_DIFFERENTLY = Code(
    "checkpoint.resumes-differently", "Training resumes from the checkpoint with other losses.", _ASK_THE_REPLAY
)
_RANKS_DIFFER = Code(
    "checkpoint.ranks-differ",
    "The checkpoint came back whole, but its two ranks give different losses even without it.",
    "Unless their hardware differs, `replay` tells why.",
    gap="not-applicable",
)
_TOOK_NO_PART = Code("checkpoint.took-no-part", "Other nodes wrote and read the checkpoint.", gap="not-applicable")
_OK = Code("checkpoint.ok", "The checkpoint was read back and resumed with the same loss.")


class End(msgspec.Struct, frozen=True, omit_defaults=True):
    """The writer's part, or the reader's."""

    node: str
    problem: str = ""
    free_bytes: int | None = None
    """Where that was too little to try."""
    is_in_memory: bool = False
    """The run folder is in /dev/shm, as in a read-only container that was given no storage."""
    size_bytes: Tally = 0
    seconds: Elapsed = 0
    digest: str = ""
    next_losses: tuple[float | None, ...] = ()
    """From the state that the rank has in memory. None was NaN or infinite."""
    resumed_losses: tuple[float | None, ...] = ()
    has_finite_weights: bool = True

    @property
    def megabytes_a_second(self) -> float:
        return self.size_bytes / max(self.seconds, 1e-9) / 1e6


class RoundTrip(msgspec.Struct, frozen=True, omit_defaults=True):
    """Each node's first rank has both ends, so that the node can exit on its own records."""

    ends: tuple[End, End] | None = None


def measure(task: Task) -> Iterator[RoundTrip]:
    replica, path = train.replica_of(task.config, task.gpus), Path(task.folder, FILE)
    group, seconds = replica.group, _SHARE_OF_A_STEP * task.config.timeouts.step

    def told_by(rank: int, end: End | None, about: str) -> End:
        text = msgspec.json.encode(end).decode() if end else ""
        return msgspec.json.decode(group.gather_text(text, about)[rank], type=End)

    try:
        written = told_by(0, _write(replica, path, seconds) if group.rank == 0 else None, "the checkpoint's writing")
        yield RoundTrip()  # Reading has a step's time of its own.
        is_reader = group.rank == group.size - 1
        read = told_by(-1, _read(replica, path, written, seconds) if is_reader else None, "the checkpoint's reading")
    finally:
        if group.rank == 0:
            remove(path.parent)
    if task.local_rank == 0:
        yield RoundTrip((written, read))


def remove(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Then it could not be written either.
        (folder / FILE).unlink()


def _write(replica: "Replica", path: Path, allowed: float) -> End:
    from gpu_probe._checks.training.workloads import checkpoint

    content, losses, node = checkpoint.packed(replica), checkpoint.next_losses(replica), host.node_name()
    progress_marker.working(f"the writing of {FILE} to the results storage")
    try:
        # The records go to the same storage, and must not find it full.
        if 0 < (free := shutil.disk_usage(path.parent).free) < 2 * len(content):
            return End(node, free_bytes=free, is_in_memory=path.is_relative_to("/dev/shm"), size_bytes=len(content))
        seconds = call_timeout.within(allowed, lambda: checkpoint.write(path, content))
    except OSError as error:
        return End(node, error.strerror or str(error))
    end = End(node, size_bytes=len(content), seconds=seconds, digest=checkpoint.digest(content))
    return msgspec.structs.replace(end, next_losses=losses, has_finite_weights=replica.has_finite_weights())


def _read(replica: "Replica", path: Path, written: End, allowed: float) -> End:
    from gpu_probe._checks.training.workloads import checkpoint

    node = host.node_name()
    if not written.digest:
        return End(node)
    progress_marker.working(f"the reading of {FILE} from the results storage")
    try:
        content, seconds = call_timeout.within(allowed, lambda: checkpoint.read(path))
    except OSError as error:
        return End(node, error.strerror or str(error))
    end = End(node, size_bytes=len(content), seconds=seconds, digest=checkpoint.digest(content))
    if end.digest != written.digest:
        return end
    own, resumed = checkpoint.next_losses(replica), checkpoint.next_losses(replica, content)
    return msgspec.structs.replace(end, next_losses=own, resumed_losses=resumed)


def _brief(evidence: Evidence[RoundTrip]) -> tuple[End, End] | None:
    return evidence.readings[-1].ends


def judge(ranks: Sequence[Rank[tuple[End, End] | None]]) -> Iterator[Finding]:
    """The storage is no node's own, so none is blamed for it."""
    if not (ends := next((rank.summary for rank in ranks if rank.summary and rank.is_done), None)):
        if all(rank.is_done for rank in ranks):
            yield _NOT_RECORDED("error")
        return
    for rank in (rank for rank in ranks if rank.summary and rank.summary != ends):
        yield validity.IMPOSSIBLE(
            "error", "The node's record of the checkpoint differs from the others'.", node=rank.node
        )
    written, read = ends
    way = f"written on {written.node} and read {'there' if read.node == written.node else f'on {read.node}'}"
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
        how = "changed" if read.size_bytes == written.size_bytes else f"with {read.size_bytes:,} bytes"
        message = f"A checkpoint of {written.size_bytes:,} bytes, {way}, came back {how}."
        yield _CORRUPTED("fail", message, suspects=tuple(dict.fromkeys((written.node, read.node))))
        others = {rank.node for rank in ranks if rank.is_done} - {written.node, read.node}
        yield from (_TOOK_NO_PART("skip", node=node) for node in sorted(others))
    elif not all(end.size_bytes and end.seconds for end in ends):
        yield validity.impossible_speed("The checkpoint's rate", 0, "MB/s")
    elif not written.has_finite_weights:  # `train` tells of that.
        yield _NOTHING_TO_RESUME("skip")
    elif None in (*written.next_losses, *read.next_losses, *read.resumed_losses):
        yield _LOSS_NOT_FINITE("error", f"A checkpoint, {way}, is whole, but a loss after it is not finite.")
    elif not read.resumed_losses or read.resumed_losses not in (written.next_losses, read.next_losses):
        message = f"A checkpoint, {way}, resumes with the losses {read.resumed_losses}, not {written.next_losses}."
        yield _RESUMES_DIFFERENTLY("error", message)
    elif read.resumed_losses != written.next_losses:
        yield _RANKS_DIFFER("skip", f"{_RANKS_DIFFER.meaning} {_rates(ends)}")
    else:
        message = f"{written.size_bytes / 1e6:,.3g} MB, {way}, resume with the same loss. {_rates(ends)}"
        for node in dict.fromkeys(rank.node for rank in ranks if rank.is_done and rank.summary):
            yield _OK("pass", message, node=node, value=round(written.megabytes_a_second, 1), unit="MB/s")


def _rates(ends: tuple[End, End]) -> str:
    return f"Storage: {ends[0].megabytes_a_second:,.0f} MB/s written, {ends[1].megabytes_a_second:,.0f} MB/s read."


CHECK = TrainingCheck(
    name="checkpoint",
    proves="A checkpoint in the results folder, read back on another node, resumes with the same loss.",
    level="quick",
    per="node",
    reading=RoundTrip,
    measure=measure,
    timeout=train.start_deadline,
    judge=lambda evidence: (),
    clean_up=remove,
    rules=[AcrossRanks(_brief, judge)],
)
