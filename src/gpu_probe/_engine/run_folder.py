"""The run folder. Every file has one writer, and appears whole or grows by whole lines."""

import contextlib
import errno
import io
import os
import re
import stat
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote, unquote

import msgspec

from gpu_probe._errors import StorageTrouble, UsageError
from gpu_probe._records import SCHEMA, Damaged, Ended, Manifest, Record, Roster, Round, Run, Stage, StoredRecord

T = TypeVar("T")

_MANIFEST = "manifest.json"
_CALLED_OFF = "train.called-off"
_OURS = re.compile(
    r"(attempt-[^/]+/)?(manifest\.json|report\.(txt|json|html))"
    r"|attempt-[^/]+(/(logs|rounds|rounds/\d+\.json|logs/[\w-]+\.[^/]+\.log|fabric\.over))?"
    r"|attempt-[^/]+/(train\.called-off|checkpoint\.bin)"
    r"|attempt-[^/]+/(node|fabric|train)\.(roster\.json|[^/]+\.jsonl)"
    r"|(.*/)?\.[^/]+\.[0-9a-f]{32}"  # A draft that a kill has left.
)
_MOST_MANIFEST_BYTES, _MOST_RECORD_BYTES = 64 << 20, 4 << 30
_MOST_BAD_LINES = 1000
_CLOCKS_MAY_DIFFER = timedelta(hours=1)
_RECORD = msgspec.json.Decoder(StoredRecord)


class _Versioned(msgspec.Struct):
    schema: int


class RunFolder:
    """Holds the current attempt's manifest and reports, and a folder for each attempt."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()

    def manifest(self) -> Manifest | None:
        path = self.path / _MANIFEST
        stamp = _read(path, _Versioned)
        if stamp and stamp.schema != SCHEMA:
            raise UsageError(f"{path} has schema {stamp.schema}, and this version reads {SCHEMA}: upgrade gpu-probe")
        return _read(path, Manifest)

    def current(self) -> "Attempt":
        if manifest := self.manifest():
            return Attempt(self, manifest)
        problem = f"it has no {_MANIFEST}" if self.path.is_dir() else "there is no such folder"
        if any(self.path.glob("attempt-*")):
            problem += ", as the last run there could not start"
        raise UsageError(f"{self.path} is not a run folder: {problem}")

    def publish(self, manifest: Manifest) -> "Attempt":
        """Makes `manifest` the current one. Many nodes may do this at once for the same attempt."""
        _refuse_unless_utf8(self.path, manifest.nodes)
        attempt, earlier = Attempt(self, manifest), self.manifest()
        try:
            if earlier:
                self._put_away_reports(Attempt(self, earlier))
            (attempt.path / "logs").mkdir(parents=True, exist_ok=True)
            for folder in (attempt.path, self.path):
                write_whole(folder / _MANIFEST, _pretty(manifest))
        except OSError as error:
            if earlier and earlier.attempt != manifest.attempt and self.holds(earlier.attempt):
                with contextlib.suppress(OSError):  # Or `report` would take the old run for this one.
                    (self.path / _MANIFEST).replace(Attempt(self, earlier).path / _MANIFEST)
            raise UsageError(f"cannot write the run folder {self.path}: {error.strerror}") from None
        return attempt

    def holds(self, attempt: str) -> bool:
        """As its current one."""
        with contextlib.suppress(UsageError):
            return self.current().manifest.attempt == attempt
        return False

    def _put_away_reports(self, earlier: "Attempt") -> None:
        """An old report must not stand in for a run that then says nothing."""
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

    def record_path(self, stage: Stage, node: str, writer: str = "") -> Path:
        """`writer` sets apart a file about `node` that is not its supervisor's."""
        return self.path / f"{stage}.{_safe(node)}{writer and '+' + writer}.jsonl"

    def log_path(self, check: str, node: str) -> Path:
        return self.path / "logs" / f"{check}.{_safe(node)}.log"

    def has_begun(self, stage: Stage, node: str) -> bool:
        return any(self.record_path(stage, node, writer).exists() for writer in ("", "rank0"))

    def roster(self, stage: Stage) -> Roster | None:
        return _read(self.path / f"{stage}.roster.json", Roster)

    def agree_on_roster(self, stage: Stage, proposal: Roster) -> Roster:
        """The first proposal stands."""
        with self._writing():
            write_whole(self.path / f"{stage}.roster.json", _pretty(proposal), keep_existing=True)
        return self.roster(stage) or proposal

    def round(self, number: int) -> Round | None:
        _look_again(self.path / "rounds")
        return _read(self.path / "rounds" / f"{number}.json", Round)

    def agree_on_round(self, proposal: Round) -> Round:
        """The first proposal stands."""
        with self._writing():
            (self.path / "rounds").mkdir(exist_ok=True)
            path = self.path / "rounds" / f"{proposal.number}.json"
            write_whole(path, msgspec.json.encode(proposal) + b"\n", keep_existing=True)
            agreed = self.round(proposal.number) or proposal
            if not agreed.purpose:
                (self.path / "fabric.over").touch()  # The batch file need not wait long for a task that is stopped.
        return agreed

    def call_off_training(self) -> None:
        """For a node that has the cause on record, so that the others need not wait for their deadline."""
        with self._writing():
            (self.path / _CALLED_OFF).touch()

    def training_is_called_off(self) -> bool:
        _look_again(self.path)
        return (self.path / _CALLED_OFF).exists()

    def read_on(self, stage: Stage, node: str, offset: int) -> tuple[list[Record], int]:
        """What a node has written since `offset`, and the offset for next time."""
        try:
            with self.record_path(stage, node).open("rb") as file:
                file.seek(offset)
                whole = file.read().rpartition(b"\n")[0]
            return list(_RECORD.decode_lines(whole)), offset + len(whole) + bool(whole)
        except (OSError, msgspec.DecodeError, UnicodeError):  # NFS can show a file's length before its bytes.
            return [], offset

    def record_files(self, *nodes: str) -> dict[tuple[str, str], list[Path]]:
        """By stage and node: all nodes', or those named."""
        found = defaultdict(list)
        names = os.listdir(self.path) if self.path.is_dir() else ()  # noqa: PTH208 (A Path for each would be slow.)
        for name in sorted(name for name in names if name.endswith(".jsonl")):
            stage, _, rest = name.removesuffix(".jsonl").partition(".")
            if (owner := unquote(rest.partition("+")[0])) in nodes or not nodes:
                found[stage, owner].append(self.path / name)
        return found

    def read(self, stage: str, node: str, files: Iterable[Path]) -> list[Record]:
        return [record for path in files for record in self._read_records(path, stage, node)]

    def load(self, *nodes: str) -> Run:
        """Reads the records of all nodes, or of those named. `digests.load` serves for a run of any size."""
        return Run(self.manifest, {key: self.read(*key, files) for key, files in self.record_files(*nodes).items()})

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StorageTrouble(self.folder.path, error) from None

    def _read_records(self, path: Path, stage: str, node: str) -> Iterator[Record]:
        try:
            content = _content(path, _MOST_RECORD_BYTES)
        except OSError as error:
            yield Damaged(reason=f"{path.name} cannot be read ({error.strerror})")
            return
        counted, attempt = 0, self.manifest.attempt
        for record in _decode(content, path.name):
            if record.node == node and record.stage == stage and record.attempt == attempt:
                if type(record) is Ended and record.lines != counted:
                    yield Damaged(reason=f"{path.name} has {counted} lines of {record.lines}")
                counted += 1
                yield record
            elif isinstance(record, Damaged):
                yield record


def _refuse_unless_utf8(path: Path, nodes: Iterable[str]) -> None:
    """Workers are told these in JSON."""
    for name in (str(path), *nodes):
        if re.search(r"[\ud800-\udfff]", name):
            raise UsageError(f"the name {os.fsencode(name)!r} is not text in this locale: rename it, or use UTF-8")


def _content(path: Path, most: int) -> bytes:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # A pipe or a device may never end.
        raise OSError(errno.EINVAL, "it is not a plain file")
    if status.st_size > most:
        raise OSError(errno.EFBIG, f"it is larger than {most >> 20:,} MiB")
    return path.read_bytes()


def _look_again(folder: Path) -> None:
    """NFS remembers that a file was missing until its folder is opened again."""
    with contextlib.suppress(FileNotFoundError):
        os.close(os.open(folder, os.O_RDONLY))


def _decode(content: bytes, name: str) -> Sequence[Record]:
    with contextlib.suppress(msgspec.DecodeError, UnicodeError, RecursionError):
        return _RECORD.decode_lines(content)
    records: list[Record] = []
    bad_lines = 0
    for number, line in enumerate(io.BytesIO(content), 1):
        try:
            records.append(_RECORD.decode(line))
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            # A last line cut short is what a kill leaves, and the missing end already tells of that.
            if line.endswith(b"\n") and line.strip():
                later = ", or is from a later gpu-probe" * isinstance(error, msgspec.ValidationError)
                records.append(Damaged(reason=f"line {number} of {name} cannot be read{later}"))
            if (bad_lines := bad_lines + 1) == _MOST_BAD_LINES:
                return [*records, Damaged(reason=f"{name} holds something other than records")]
    return records


def runs_in(results: Path) -> tuple[list[Attempt], list[str]]:
    """The runs in the folders right under `results`, oldest first, and why any others could not be opened."""
    runs, complaints = [], []
    if (results / _MANIFEST).exists():
        raise UsageError(f"{results} is a run folder itself: name the folder above it")
    try:
        folders = [RunFolder(path) for path in sorted(results.iterdir()) if path.is_dir()]
    except OSError as error:
        raise UsageError(f"cannot read {results}: {error.strerror}") from None
    for folder in folders:
        try:
            runs += [Attempt(folder, manifest)] if (manifest := folder.manifest()) else []
        except UsageError as error:
            complaints.append(str(error))
    # One from a clock that is ahead would have the last word over all that follow it.
    latest = datetime.now(timezone.utc) + _CLOCKS_MAY_DIFFER
    for run in [run for run in runs if datetime.fromisoformat(run.manifest.created) > latest]:
        runs.remove(run)
        complaints.append(f"{run.folder.path} is dated {run.manifest.created}, in the future: check the clocks")
    return sorted(runs, key=lambda run: run.manifest.created), complaints


def foreign_files(folder: Path) -> list[str]:
    """Those in a run folder that gpu-probe did not write."""
    return [name for path in folder.rglob("*") if not _OURS.fullmatch(name := str(path.relative_to(folder)))]


def default_folder(attempt: str) -> Path:
    """Under the working folder or, in a read-only image, the temporary one."""
    writable = next(
        (root for root in (".", os.environ.get("TMPDIR"), "/tmp") if root and os.access(root, os.W_OK)), "/dev/shm"
    )
    return Path(writable, "gpu-probe-results", attempt)


def draft_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


def write_new(path: Path, content: bytes | Iterable[bytes]) -> None:
    with path.open("xb") as file:
        file.writelines([content] if isinstance(content, bytes) else content)
        file.flush()
        os.fsync(file.fileno())


def write_whole(path: Path, content: bytes | Iterable[bytes], keep_existing: bool = False) -> None:
    """A reader sees the old file or the new one, never a part."""
    draft = draft_for(path)
    try:
        write_new(draft, content)
        if keep_existing:
            # Linking is atomic on NFS and Lustre. A file system with no links gets the next best thing below.
            with contextlib.suppress(OSError):
                os.link(draft, path)
        if not (keep_existing and path.exists()):
            draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read(path: Path, kind: type[T]) -> T | None:
    try:
        return msgspec.json.decode(_content(path, _MOST_MANIFEST_BYTES), type=kind)
    except FileNotFoundError:
        return None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(f"{path} is damaged, or not from this or an earlier gpu-probe: {error}") from None


def _pretty(value: Manifest | Roster) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value)) + b"\n"


def _safe(name: str) -> str:
    return quote(name, safe="")
