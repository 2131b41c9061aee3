"""Imports heavy Python modules: quickly, or on trial in a process that takes with it whatever they started."""

import gc
import importlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from gpu_probe._model.errors import in_one_line


def quickly(name: str) -> None:
    """The garbage collector takes a third of the time of importing torch, and finds next to nothing."""
    gc.disable()
    try:
        importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def failures(names: Sequence[str]) -> dict[str, str]:
    """Why each that does not import does not. One that ends the process does not hide those after it."""
    failed: dict[str, str] = {}
    left = list(names)
    while left:
        with tempfile.NamedTemporaryFile("r", encoding="utf-8", errors="replace") as answers:
            code = subprocess.run([sys.executable, "-m", __name__, answers.name, *left], check=False).returncode
            told = answers.read().split("\n")[:-1]
        if len(told) < len(left):
            told.append(f"Python ended with code {code}")
        failed |= {name: error for name, error in zip(left, told, strict=False) if error}
        del left[: len(told)]
    return failed


def _error(name: str) -> str:
    try:
        quickly(name)
    except (Exception, SystemExit) as error:
        return in_one_line(error)[:200]
    return ""


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w", encoding="utf-8", errors="replace", buffering=1) as file:
        for module in sys.argv[2:]:
            print(_error(module), file=file)
