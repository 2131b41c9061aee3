"""Reads and downloads CIFAR10's Python version, in the folder layout that torchvision uses."""

import gzip
import hashlib
import http.client
import os
import pickle
import re
import shutil
import tarfile
import tempfile
import time
import urllib.request
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpu_probe._model.errors import SetupError
from gpu_probe._platform import call_timeout

_URL = "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz"
_MD5 = "c58f30108f718f92721af3b95e74349a"
_ARCHIVE = "cifar-10-python.tar.gz"
_FOLDER = "cifar-10-batches-py"
_BATCHES = tuple(f"data_batch_{number}" for number in range(1, 6))
_MAX_BYTES = 400 * 2**20
_SILENCE_SECONDS = 10
_ACTION = f"Put {_ARCHIVE} in a --data_path that all nodes share, or use --data synthetic."


class _ArraysOnly(pickle.Unpickler):
    """Unpickles only arrays, because the files may come from an untrusted mirror."""

    def find_class(self, module: str, name: str) -> Any:
        numpy_part = module.partition(".")[0] == "numpy" and name in ("_reconstruct", "_frombuffer", "ndarray", "dtype")
        if not numpy_part and (module, name) != ("_codecs", "encode"):
            raise pickle.UnpicklingError(f"it refers to {module}.{name}")
        return super().find_class(module, name)


def is_unpacked(root: Path) -> bool:
    try:
        # Listing the folder, unlike a lookup, bypasses NFS's cache of missing names.
        return any(entry.name == _FOLDER for entry in root.iterdir()) or (root / _BATCHES[0]).exists()
    except OSError:
        return False


def load(root: Path) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Returns the training images, as (n, 3, 32, 32), and their labels. `root` is the batch folder or its parent."""
    folder = root if (root / _BATCHES[0]).exists() else root / _FOLDER
    images, labels = zip(*(_read_batch(folder / name) for name in _BATCHES), strict=True)
    return np.concatenate(images), np.concatenate(labels)


def _read_batch(path: Path) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    try:
        with path.open("rb") as file:
            batch = _ArraysOnly(file, encoding="latin1").load()
        batch = {key.decode() if isinstance(key, bytes) else key: value for key, value in batch.items()}
        labels = np.asarray(batch["labels"], np.int64)
        if not 0 <= labels.min() <= labels.max() <= 9:
            raise ValueError("its labels are not 0 to 9")
        return np.asarray(batch["data"], np.uint8).reshape(len(labels), 3, 32, 32), labels
    except Exception as error:  # A damaged pickle can raise anything.
        raise SetupError(
            f"{path} is missing, half-written or damaged ({error})", f"Delete {path.parent} and run again."
        ) from None


def fetch(root: Path, seconds: float) -> None:
    """Unpacks CIFAR10 under `root`, from an archive there or from a download. The folder appears atomically."""
    if is_unpacked(root):
        return
    try:
        root.mkdir(parents=True, exist_ok=True)
        staging = Path(tempfile.mkdtemp(prefix=".download-", dir=root))
    except OSError as error:
        raise SetupError(f"CIFAR10 is not in {root}, which cannot be written ({error.strerror})", _ACTION) from None
    try:
        _stage(root / _ARCHIVE, staging, seconds)
        (staging / _FOLDER).rename(root / _FOLDER)
    except OSError as error:
        if not is_unpacked(root):  # Otherwise another job got there first.
            raise SetupError(f"cannot store CIFAR10 in {root} ({error.strerror})", _ACTION) from None
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _stage(archive: Path, staging: Path, seconds: float) -> None:
    earlier = ""
    if archive.exists():
        try:
            return _unpack(archive, staging / _FOLDER)
        except ValueError as error:
            earlier = f"{archive} is half-finished or damaged ({error}), and "
    url = os.environ.get("CIFAR10_URL") or _URL
    try:
        # A socket timeout does not cover the DNS lookup.
        call_timeout.within(seconds, lambda: _download(url, staging / _ARCHIVE, seconds))
        return _unpack(staging / _ARCHIVE, staging / _FOLDER)
    except (OSError, ValueError, http.client.HTTPException) as error:
        without_secrets = re.sub(r"//[^/]*@|\?.*", lambda part: "//" * part[0].startswith("//"), url)
        reason = getattr(error, "reason", error)
        raise SetupError(
            f"{earlier}CIFAR10 could not be downloaded from {without_secrets} ({reason})", _ACTION
        ) from None


def _download(url: str, target: Path, seconds: float) -> None:
    began, digest = time.monotonic(), hashlib.md5(usedforsecurity=False)
    with urllib.request.urlopen(url, timeout=_SILENCE_SECONDS) as response, target.open("wb") as file:
        size = int(response.headers.get("Content-Length") or 0)
        while chunk := response.read1(2**20):
            file.write(chunk)
            digest.update(chunk)
            spent = time.monotonic() - began
            if spent > seconds or (spent > 5 and size * spent / file.tell() > seconds):
                raise TimeoutError(f"too slow to finish within {seconds:g} s")
            if file.tell() > _MAX_BYTES:
                raise ValueError("it is far larger than CIFAR10")
        if file.tell() < size:
            raise ValueError(f"it stopped after {file.tell()} of {size} bytes")
    if url == _URL and digest.hexdigest() != _MD5:
        raise ValueError("its checksum is wrong")


def _unpack(archive: Path, folder: Path) -> None:
    """Extracts the five batches by name, so that no path in the archive is followed."""
    folder.mkdir(exist_ok=True)
    missing = set(_BATCHES)
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r|") as tar:
            for member in tar:
                name = member.name.rpartition("/")[2]
                if name in missing and member.isfile() and member.size < _MAX_BYTES:
                    source = tar.extractfile(member)
                    assert source
                    (folder / name).write_bytes(source.read())
                    missing.remove(name)
            while stream.read(2**20):  # gzip checks its CRC only at the end.
                pass
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"not a complete archive: {error}") from None
    if missing:
        raise ValueError(f"the archive has no {min(missing)}")
