"""The run folder. Every file has one writer, and is either written atomically or appended to by whole lines."""

import contextlib
import io
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import msgspec

from gpu_probe._model.errors import StorageError, UsageError
from gpu_probe._model.records import (
    SCHEMA,
    Damaged,
    Ended,
    Manifest,
    NodeList,
    Outcome,
    Record,
    Round,
    Run,
    Stage,
    StoredRecord,
)
from gpu_probe._model.stops import Stop
from gpu_probe._parsers import error_text
from gpu_probe._platform import storage_access
from gpu_probe._platform.files import read_regular_file, write_atomic
from gpu_probe._store import checksums, later_settings

T = TypeVar("T")

MANIFEST = "manifest.json"
DRAINED = "drained.json"
_TRAINING_CANCELLED = "train.called-off"
_MAX_MANIFEST_BYTES, _MAX_RECORD_BYTES = 64 << 20, 4 << 30
_MAX_BAD_LINES = 1000
_RECORD = msgspec.json.Decoder(StoredRecord)


class _Versioned(msgspec.Struct):
    schema: int


class _Drained(msgspec.Struct):
    nodes: dict[str, str]


class RunFolder:
    """Holds the current attempt's manifest and reports, and a folder for each attempt."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def manifest(self) -> Manifest | None:
        path = self.path / MANIFEST
        stamp = _read(path, _Versioned)
        if stamp and stamp.schema != SCHEMA:
            raise UsageError(f"{path} has schema {stamp.schema}, and this version reads {SCHEMA}: upgrade gpu-probe")
        return _read(path, Manifest)

    def current(self) -> "Attempt":
        if manifest := self.manifest():
            return Attempt(self, manifest)
        problem = f"it has no {MANIFEST}" if self.path.is_dir() else "there is no such folder"
        if any(self.path.glob("attempt-*")):
            problem += ", as the last run there could not start"
        raise UsageError(f"{self.path} is not a run folder: {problem}")

    def publish(self, manifest: Manifest) -> "Attempt":
        """Makes `manifest` the current one. Many nodes may do this at once for the same attempt."""
        _refuse_unless_utf8(self.path, manifest.nodes)
        with storage_access.to(self.path):
            return self._publish(Attempt(self, manifest), self.manifest())

    def _publish(self, attempt: "Attempt", earlier: Manifest | None) -> "Attempt":
        manifest = attempt.manifest
        try:
            if earlier:
                self._archive_reports(Attempt(self, earlier))
            (attempt.path / "logs").mkdir(parents=True, exist_ok=True)
            for folder in (attempt.path, self.path):
                write_atomic(folder / MANIFEST, _pretty(manifest))
        except OSError as error:
            if earlier and earlier.attempt != manifest.attempt and self.holds(earlier.attempt):
                with contextlib.suppress(OSError):  # Otherwise `report` would take the old run for this one.
                    (self.path / MANIFEST).replace(Attempt(self, earlier).path / MANIFEST)
            raise UsageError(f"cannot write the run folder {self.path}: {error.strerror}") from None
        return attempt

    def holds(self, attempt: str) -> bool:
        """Returns whether `attempt` is the folder's current attempt."""
        with contextlib.suppress(UsageError):
            return self.current().manifest.attempt == attempt
        return False

    def _archive_reports(self, earlier: "Attempt") -> None:
        """Moves the old reports away, so that they are not taken for those of a new run that writes none."""
        earlier.path.mkdir(exist_ok=True)
        for report in self.path.glob("report.*"):
            with contextlib.suppress(FileNotFoundError):  # Another node was quicker.
                report.replace(earlier.path / report.name)


class Attempt:
    """One attempt's files. No other attempt's records are ever read."""

    def __init__(self, folder: RunFolder, manifest: Manifest) -> None:
        self.folder = folder
        self.manifest = manifest
        self.path = folder.path / f"attempt-{_safe(manifest.attempt)}"
        self.unstored_stops: list[Stop] = []

    def record_path(self, stage: str, node: str, writer: str = "") -> Path:
        """Returns the path of a record file. `writer` names a writer other than the node's supervisor."""
        return self.path / f"{stage}.{_safe(node)}{writer and '+' + writer}.jsonl"

    def log_path(self, check: str, node: str) -> Path:
        return self.path / "logs" / f"{check}.{_safe(node)}.log"

    def has_begun(self, stage: Stage, node: str) -> bool:
        with storage_access.to(self.path):
            return any(self.record_path(stage, node, writer).exists() for writer in ("", "rank0"))

    def node_list(self, stage: Stage) -> NodeList | None:
        return _read(self.path / f"{stage}.roster.json", NodeList)

    def agree_on_node_list(self, stage: Stage, proposal: NodeList) -> NodeList:
        """Stores the proposal unless another node has stored one first, and returns the stored list."""
        with self._writing():
            write_atomic(self.path / f"{stage}.roster.json", _pretty(proposal), keep_existing=True)
        return self.node_list(stage) or proposal

    def round(self, number: int) -> Round | None:
        _refresh_nfs_cache(self.path / "rounds")
        return _read(self.path / "rounds" / f"{number}.json", Round)

    def agree_on_round(self, proposal: Round) -> Round:
        """Stores the proposal unless another node has stored one first, and returns the stored round."""
        with self._writing():
            (self.path / "rounds").mkdir(exist_ok=True)
            path = self.path / "rounds" / f"{proposal.number}.json"
            write_atomic(path, msgspec.json.encode(proposal) + b"\n", keep_existing=True)
            agreed = self.round(proposal.number) or proposal
            if not agreed.purpose:
                (self.path / "fabric.over").touch()  # The batch file then waits only briefly for a stopped task.
        return agreed

    def cancel_training(self) -> None:
        """Cancels training, so that other nodes need not wait for a timeout. The caller has recorded the cause."""
        with self._writing():
            (self.path / _TRAINING_CANCELLED).touch()

    def training_is_called_off(self) -> bool:
        _refresh_nfs_cache(self.path)
        with storage_access.to(self.path):
            return (self.path / _TRAINING_CANCELLED).exists()

    def drained(self) -> dict[str, str]:
        """Returns Slurm's reason for each node that was out of service when the run was concluded."""
        stored = _read(self.path / DRAINED, _Drained)
        return stored.nodes if stored else {}

    def store_drained(self, reasons: dict[str, str]) -> None:
        write_atomic(self.path / DRAINED, _pretty(_Drained(reasons)))

    def read_new_records(self, stage: Stage, node: str, offset: int) -> tuple[list[Record], int]:
        """Returns the records that a node has written since `offset`, and the offset for the next call."""
        try:
            with storage_access.to(self.path), self.record_path(stage, node).open("rb") as file:
                file.seek(offset)
                whole = file.read().rpartition(b"\n")[0]
            return [*map(_with_cause, _RECORD.decode_lines(whole))], offset + len(whole) + bool(whole)
        except (OSError, msgspec.DecodeError, UnicodeError):  # NFS can show a file's length before its bytes.
            return [], offset

    def file_names(self) -> list[str]:
        with storage_access.to(self.path):
            return os.listdir(self.path) if self.path.is_dir() else []  # noqa: PTH208 (A Path for each would be slow.)

    def record_files(self, *nodes: str) -> dict[tuple[str, str], list[Path]]:
        """Returns the record files of the given nodes, or of all nodes, keyed by stage and node."""
        files = defaultdict(list)
        for name in sorted(name for name in self.file_names() if name.endswith(".jsonl")):
            stage, _, rest = name.removesuffix(".jsonl").partition(".")
            if (owner := unquote(rest.partition("+")[0])) in nodes or not nodes:
                files[stage, owner].append(self.path / name)
        return files

    def read(self, stage: str, node: str, files: Iterable[Path]) -> list[Record]:
        return [record for path in files for record in self._read_records(path, stage, node)]

    def load(self, *nodes: str) -> Run:
        """Reads the records of the given nodes, or of all nodes, into memory. Large runs are summarized instead."""
        return Run(self.manifest, {key: self.read(*key, files) for key, files in self.record_files(*nodes).items()})

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            with storage_access.to(self.path):
                yield
        except OSError as error:
            raise StorageError(self.folder.path, error) from None

    def _read_records(self, path: Path, stage: str, node: str) -> Iterator[Record]:
        try:
            content = read_regular_file(path, _MAX_RECORD_BYTES)
        except OSError as error:
            yield Damaged(reason=f"{path.name} cannot be read ({error.strerror})")
            return
        counted, attempt = 0, self.manifest.attempt
        for record in _decode(content, path.name):
            if record.node == node and record.stage == stage and record.attempt == attempt:
                if type(record) is Ended and record.lines != counted:
                    yield Damaged(reason=f"{path.name} has {counted} lines of {record.lines}")
                counted += 1
                yield _with_cause(record) if type(record) is Outcome else record
            elif isinstance(record, Damaged):
                yield record


def _with_cause(record: Record) -> Record:
    """Adds the cause to an outcome, because gpu-probe 0.1 did not store one."""
    return error_text.classified(record) if type(record) is Outcome else record


def _refuse_unless_utf8(path: Path, nodes: Iterable[str]) -> None:
    """Rejects names that are not valid UTF-8, because workers receive them as JSON."""
    for name in (str(path), *nodes):
        if re.search(r"[\ud800-\udfff]", name):
            raise UsageError(
                f"the name {os.fsencode(name)!r} is not valid text in this locale: rename it, or use UTF-8"
            )


def _refresh_nfs_cache(folder: Path) -> None:
    """Opens the folder, because NFS caches that a file is missing until its folder is opened again."""
    with contextlib.suppress(FileNotFoundError), storage_access.to(folder):
        os.close(os.open(folder, os.O_RDONLY))


def _decode(content: bytes, name: str) -> Sequence[Record]:
    if checksums.is_intact(content):
        with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
            return _RECORD.decode_lines(content)
        lines: Iterable[tuple[bytes, bool]] = ((line, True) for line in io.BytesIO(content))
    else:
        lines = checksums.checked_lines(content)
    records: list[Record] = []
    bad_lines = 0
    for number, (line, is_as_written) in enumerate(lines, 1):
        try:
            record = _RECORD.decode(line)
            records.append(record if is_as_written else Damaged(reason=f"line {number} of {name} fails its checksum"))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            # A kill can truncate the last line. The missing end record already shows that.
            if line.endswith(b"\n") and line.strip():
                later = ", or is from a later gpu-probe" * isinstance(error, msgspec.ValidationError)
                records.append(Damaged(reason=f"line {number} of {name} cannot be read{later}"))
            if (bad_lines := bad_lines + 1) == _MAX_BAD_LINES:
                return [*records, Damaged(reason=f"{name} is not a record file")]
    return records


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        stored = msgspec.json.decode(read_regular_file(path, _MAX_MANIFEST_BYTES), type=dict[str, Any])
        if unknown := later_settings.drop_unknown(stored.get("config")):
            stored["unknown_settings"] = unknown
        return msgspec.convert(stored, kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or not from this or an earlier gpu-probe: {error}") from None


def _pretty(value: msgspec.Struct) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _safe(name: str) -> str:
    return quote(name, safe="")
