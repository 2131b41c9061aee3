"""The first rank writes a checkpoint to the run folder, and the last reads it back and resumes from it."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import msgspec

from gpu_probe._checks import training
from gpu_probe._checks.spec import Check, Evidence, Rank, Task
from gpu_probe._records import Finding
from gpu_probe._system import host, trail

if TYPE_CHECKING:
    from gpu_probe._workloads.replica import Replica

FILE = "checkpoint.bin"
_MEND_THE_STORAGE = "Give a results folder that all nodes share and that has 200 MB free, or --skip checkpoint."


class End(msgspec.Struct, frozen=True, omit_defaults=True):
    """The writer's part, or the reader's."""

    node: str
    problem: str = ""
    size_bytes: int = 0
    seconds: float = 0
    digest: str = ""
    next_losses: tuple[float | None, ...] = ()
    """From the state that the rank has in memory. None was NaN or infinite."""
    resumed_losses: tuple[float | None, ...] = ()


class RoundTrip(msgspec.Struct, frozen=True, omit_defaults=True):
    """Each node's first rank has both ends, so that the node can exit on its own records."""

    ends: tuple[End, End] | None = None


def measure(task: Task) -> Iterator[RoundTrip]:
    replica, path = training.replica_of(task.config, task.gpus), Path(task.folder, FILE)
    group = replica.group

    def told_by(rank: int, end: End | None, about: str) -> End:
        text = msgspec.json.encode(end).decode() if end else ""
        return msgspec.json.decode(group.gather_text(text, about)[rank], type=End)

    try:
        written = told_by(0, _write(replica, path) if group.rank == 0 else None, "the checkpoint's writing")
        yield RoundTrip()  # Reading has a step's time of its own.
        is_reader = group.rank == group.size - 1
        read = told_by(-1, _read(replica, path, written) if is_reader else None, "the checkpoint's reading")
    finally:
        if group.rank == 0:
            remove(path.parent)
    if task.slot == 0:
        yield RoundTrip((written, read))


def remove(folder: Path) -> None:
    with contextlib.suppress(OSError):  # Then it could not be written either.
        (folder / FILE).unlink()


def _write(replica: "Replica", path: Path) -> End:
    from gpu_probe._workloads import checkpoint

    content, losses, node = checkpoint.packed(replica), checkpoint.next_losses(replica), host.node_name()
    trail.working(f"the writing of {FILE} to the results storage")
    try:
        seconds = checkpoint.write(path, content)
    except OSError as error:
        return End(node, error.strerror or type(error).__name__)
    return End(node, "", len(content), seconds, checkpoint.digest(content), losses)


def _read(replica: "Replica", path: Path, written: End) -> End:
    from gpu_probe._workloads import checkpoint

    node = host.node_name()
    if written.problem:
        return End(node)
    trail.working(f"the reading of {FILE} from the results storage")
    try:
        content, seconds = checkpoint.read(path)
    except OSError as error:
        return End(node, error.strerror or type(error).__name__)
    if (digest := checkpoint.digest(content)) != written.digest:
        return End(node, "", len(content), seconds, digest)
    own, resumed = checkpoint.next_losses(replica), checkpoint.next_losses(replica, content)
    return End(node, "", len(content), seconds, digest, own, resumed)


def _brief(evidence: Evidence[RoundTrip]) -> tuple[End, End] | None:
    return evidence.readings[-1].ends


def judge(ranks: Sequence[Rank[tuple[End, End] | None]]) -> Iterator[Finding]:
    """The storage is no node's own, so none is blamed for it."""
    if not (ends := next((rank.brief for rank in ranks if rank.brief and rank.is_done), None)):
        if all(rank.is_done for rank in ranks):
            yield Finding("error", "No checkpoint is recorded.", "Run again.")
        return
    written, read = ends
    way = f"written on {written.node} and read {'there' if read.node == written.node else f'on {read.node}'}"
    if written.problem:
        yield Finding("error", f"{written.node} cannot write a checkpoint: {written.problem}.", _MEND_THE_STORAGE)
    elif read.problem:
        message = f"{read.node} cannot read the checkpoint that {written.node} wrote: {read.problem}."
        yield Finding("error", message, _MEND_THE_STORAGE)
    elif read.digest != written.digest:
        how = "changed" if read.size_bytes == written.size_bytes else f"with {read.size_bytes:,} bytes"
        message = f"A checkpoint of {written.size_bytes:,} bytes, {way}, came back {how}."
        action = "Check the results storage, and these nodes' clients for it, before you trust it with a job."
        yield Finding("fail", message, action, suspects=tuple(dict.fromkeys((written.node, read.node))))
    elif None in written.next_losses:
        yield Finding("skip", "The checkpoint came back whole, but the run had no finite loss to resume.")
    # Where the two ranks differ, `train` and `replay` tell why. The checkpoint is sound if it gives either's loss.
    elif not read.resumed_losses or read.resumed_losses not in (written.next_losses, read.next_losses):
        message = f"A checkpoint, {way}, resumes with the losses {read.resumed_losses}, not {written.next_losses}."
        yield Finding("error", message, "Run again, and see what `replay` says of these nodes' GPUs.")
    else:
        writing, reading = (end.size_bytes / max(end.seconds, 1e-9) / 1e6 for end in ends)
        message = f"{written.size_bytes / 1e6:,.3g} MB, {way}, resume with the same loss"
        resumed = Finding("pass", f"{message}. Storage: {writing:,.0f} MB/s written, {reading:,.0f} MB/s read.")
        for node in dict.fromkeys(rank.node for rank in ranks if rank.is_done):
            yield msgspec.structs.replace(resumed, node=node, value=round(writing, 1), unit="MB/s")


CHECK = Check(
    name="checkpoint",
    proves="A checkpoint in the results folder, read back on another node, resumes with the same loss.",
    level="quick",
    scope="rank",
    stage="train",
    reading=RoundTrip,
    measure=measure,
    brief=_brief,
    together=judge,
    deadline=training.start_deadline,
)
