"""Writes files atomically, and reads files without hanging or using unbounded memory."""

import contextlib
import errno
import io
import os
import stat
import uuid
from collections.abc import Iterable
from pathlib import Path

from gpu_probe._platform import storage_access


def read_regular_file(path: Path, most: int) -> bytes:
    with storage_access.to(path), _opened(path) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):  # A pipe or a device may never end.
            raise OSError(errno.EINVAL, "it is not a regular file")
        if status.st_size > most:
            raise OSError(errno.EFBIG, f"it is larger than {most >> 20:,} MiB")
        return file.readall()


def _opened(path: Path) -> io.FileIO:
    """Opens the file without blocking, so that a named pipe with no writer cannot hang the call."""
    return io.FileIO(path, opener=lambda name, flags: os.open(name, flags | os.O_NONBLOCK))


def temporary_path_for(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex}")


def write_new(path: Path, content: bytes | Iterable[bytes]) -> None:
    with storage_access.to(path), path.open("xb") as file:
        for chunk in [content] if isinstance(content, bytes) else content:
            with storage_access.to(path):  # A large file may take long, as long as it grows.
                file.write(chunk)
        file.flush()
        os.fsync(file.fileno())


def write_atomic(path: Path, content: bytes | Iterable[bytes], keep_existing: bool = False) -> None:
    """Writes the file atomically: a reader sees the old file or the new one, never a part."""
    draft = temporary_path_for(path)
    with storage_access.to(path):
        try:
            write_new(draft, content)
            if keep_existing:
                # Linking is atomic on NFS and Lustre. A file system without links falls back to the rename below.
                with contextlib.suppress(OSError):
                    os.link(draft, path)
            if not (keep_existing and path.exists()):
                draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


_READ_AHEAD_BYTES = 16 << 20


def read_tail(path: Path, size: int = 4000) -> str:
    try:
        with storage_access.to(path), path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - size))
            return file.read(size).decode(errors="replace").strip()
    except OSError:
        return ""


def read_ahead(files: Iterable[Path]) -> None:
    """Asks the kernel to prefetch the files while this process continues."""
    for path in files:
        # macOS lacks posix_fadvise.
        with contextlib.suppress(OSError, AttributeError), storage_access.to(path), _opened(path) as file:
            os.posix_fadvise(file.fileno(), 0, _READ_AHEAD_BYTES, os.POSIX_FADV_WILLNEED)
