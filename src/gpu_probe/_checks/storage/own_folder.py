"""Makes the only folder in which a node writes test data, and removes the folders that killed runs have left.

The layout is ROOT/NODE/RUN. A node lists only its own folder in ROOT, which keeps the load low in a large run.
"""

import contextlib
import errno
import fcntl
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import msgspec

RUN_LETTERS = 16

_OWNER = "owner"
_RUN = re.compile(rf"[0-9a-f]{{{RUN_LETTERS}}}")
_DATA = re.compile(r"(checkpoint|small)-\d+")
_RUN_FOLDER = re.compile(r"((sweep|retest)-)?\d[\w.-]*")
_ABANDONED_SECONDS = 86400
_CREATE_TRIES = 5
_MAX_OWNER_BYTES = 1000


class _Owner(msgspec.Struct, frozen=True):
    """The process that works in a folder. Only a process under the same kernel can prove that it has ended."""

    boot: str
    pid_namespace: int
    pid: Annotated[int, msgspec.Meta(gt=0, lt=1 << 31)]
    locked_on: int | None
    """The device number of the mount on which it locked the file. Another mount may not see that lock."""


def root_in(path: Path) -> Path:
    return path / f".gpu-probe-storage-{os.getuid()}"


def of_node(path: Path, node: str) -> Path:
    return root_in(path) / f"node-{quote(node, safe='')}"


@contextlib.contextmanager
def created(path: Path, node: str, run: str) -> Iterator[Path]:
    """Yields a new folder, which names this process as its owner."""
    folder = of_node(path, node) / run
    _create(folder)
    try:
        if len({part.lstat().st_uid for part in (folder, *folder.parents[:2])}) > 1:
            raise OSError(errno.EPERM, f"{root_in(path)} belongs to another user")
        with (folder / _OWNER).open("xb") as lock:
            device = os.fstat(lock.fileno()).st_dev if _try_to_lock(lock.fileno()) else None
            lock.write(msgspec.json.encode(_Owner(*_this_kernel(), os.getpid(), device)))
            lock.flush()
            yield folder
    finally:
        try:
            _remove(folder)
        except (SystemExit, KeyboardInterrupt):  # Deleting large files takes long enough for a signal to come.
            _remove(folder)
            raise


def remove_data(folder: Path) -> None:
    for file in folder.iterdir():
        if _DATA.fullmatch(file.name):
            file.unlink(missing_ok=True)


def node_folders(path: Path, node: str | None = None) -> list[Path]:
    """Returns the folder of one node, or those of all nodes, unless the path has none."""
    with contextlib.suppress(OSError):
        if (root := root_in(path)).is_dir() and not root.is_symlink():
            return [of_node(path, node)] if node else _folders_in(root)
    return []


def remove_leftovers(node_folder: Path, this_run: str, now: float | None = None) -> None:
    """Removes the folders of runs that have ended. `now` is the file server's time, if it is known."""
    for folder in _folders_in(node_folder):
        with contextlib.suppress(OSError):
            if _RUN.fullmatch(folder.name) and folder.name != this_run and _has_ended(folder, now):
                _remove(folder)


def latest_runs_beside(run_folder: Path, count: int) -> list[Path]:
    """Returns up to `count` of each kind: job ids, and dated names. Other names may be mounts that hang."""
    with contextlib.suppress(OSError):
        names = [p.name for p in run_folder.parent.iterdir() if _RUN_FOLDER.fullmatch(p.name) and p != run_folder]
        jobs = sorted(filter(str.isdecimal, names), key=int)[-count:]
        dated = sorted((name for name in names if not name.isdecimal()), key=_without_prefix)[-count:]
        return [run_folder.with_name(name) for name in reversed(dated + jobs)]
    return []


def refresh(folder: Path) -> None:
    """NFS caches that a name is missing until its folder is opened again."""
    with contextlib.suppress(OSError):
        os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))


def _without_prefix(name: str) -> str:
    return name.lstrip("abcdefghijklmnopqrstuvwxyz-")


def _create(folder: Path) -> None:
    """Another node may create the root, or remove the empty root, at the same time."""
    for tries_left in reversed(range(_CREATE_TRIES)):
        try:
            for parent in folder.parents[1::-1]:
                try:
                    parent.mkdir(0o700)
                except FileExistsError:
                    if parent.is_symlink():
                        raise OSError(errno.ELOOP, f"{parent} is a link") from None
            folder.mkdir(0o700)
            return
        except OSError as error:
            if not tries_left or error.errno not in (errno.ENOENT, errno.ESTALE):
                _remove_if_empty(*folder.parents[:2] if error.errno != errno.ELOOP else ())
                raise
            refresh(folder.parents[2])


def _folders_in(parent: Path) -> list[Path]:
    with contextlib.suppress(OSError):
        if not parent.is_symlink():
            with os.scandir(parent) as entries:
                return [Path(entry.path) for entry in entries if entry.is_dir(follow_symlinks=False)]
    return []


def _has_ended(folder: Path, now: float | None) -> bool:
    is_old = now is not None and now - folder.stat().st_mtime > _ABANDONED_SECONDS
    try:
        descriptor = os.open(folder / _OWNER, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    except FileNotFoundError:
        return is_old
    with os.fdopen(descriptor, "rb", buffering=0) as file:
        try:
            owner = msgspec.json.decode(file.read(_MAX_OWNER_BYTES) or b"", type=_Owner)
        except (msgspec.DecodeError, UnicodeError):  # The owner may be about to lock and write it.
            return is_old
        is_free, (boot, pid_namespace) = _try_to_lock(descriptor), _this_kernel()
        if not boot or owner.boot != boot:
            return is_old and is_free is not False
        if is_free is not None and owner.locked_on == os.fstat(descriptor).st_dev:
            return is_free
    return not _is_running(owner.pid) if owner.pid_namespace == pid_namespace else is_old


def _try_to_lock(descriptor: int) -> bool | None:
    """Returns None if the file system has no locks."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        return None
    return True


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return error.errno != errno.ESRCH
    return True


def _remove(folder: Path) -> None:
    """Removes only the names that this check writes. Anything else stays, and so does its folder."""
    with contextlib.suppress(OSError):
        remove_data(folder)
        (folder / _OWNER).unlink(missing_ok=True)
    _remove_if_empty(folder, *folder.parents[:2])


def _remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _this_kernel() -> tuple[str, int]:
    """Returns the boot id, which all containers of a node share, and the namespace in which process ids hold."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip(), Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return "", 0
