"""Tries to import Python modules, in a process that then ends and takes with it whatever they started."""

import importlib
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path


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
        importlib.import_module(name)
    except (Exception, SystemExit) as error:
        return f"{type(error).__name__}: {' '.join(str(error).split())}"[:200]
    return ""


if __name__ == "__main__":
    with Path(sys.argv[1]).open("w", encoding="utf-8", errors="replace", buffering=1) as file:
        for module in sys.argv[2:]:
            print(_error(module), file=file)
