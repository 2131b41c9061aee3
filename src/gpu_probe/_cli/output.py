"""Writes results to stdout or to a file."""

import argparse
import sys
from collections.abc import Iterable
from pathlib import Path

from gpu_probe._cli import progress
from gpu_probe._model.errors import UsageError
from gpu_probe._platform.files import write_atomic
from gpu_probe._report.words import printable


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, metavar="FILE", help="write to this file instead of stdout")


def say(*lines: str) -> None:
    progress.pause()
    for line in lines:
        print(printable(line), flush=True)


def show(content: Iterable[bytes], path: Path | None = None) -> None:
    progress.pause()
    if not path:
        sys.stdout.flush()
        sys.stdout.buffer.writelines(content)
        sys.stdout.buffer.flush()
        return
    try:
        if path.is_symlink() or (path.exists() and not path.is_file()):  # An example is /dev/stdout.
            with path.open("wb") as file:
                file.writelines(content)
        else:
            write_atomic(path, content)  # A metrics collector may read the file at any moment.
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
