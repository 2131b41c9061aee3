"""Errors whose message is meant for the user."""

import difflib
from collections.abc import Iterable
from pathlib import Path


class UsageError(Exception):
    """A wrong command line, config or path: exit code 2."""


class SetupError(Exception):
    """Something other than the hardware keeps a check from measuring."""

    def __init__(self, reason: str, action: str = "") -> None:
        super().__init__(reason)
        self.action = action


class StorageError(SetupError):
    """The run folder has stopped taking what is written to it."""

    def __init__(self, path: Path, error: OSError) -> None:
        action = "Check that the results storage is there, can be written, and has room and quota; then run again."
        super().__init__(f"cannot write {path}: {error.strerror}", action)


class NotApplicable(SetupError):
    """The check does not apply here, or an optional source is absent: a `skip`."""


def unknown_name(kind: str, name: str, known: Iterable[str]) -> UsageError:
    choices = list(known)
    close = difflib.get_close_matches(name.lower()[:100], choices, n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"choose from {', '.join(choices)}"
    return UsageError(f"unknown {kind} {name[:100]!r}: {hint}")


def in_one_line(error: BaseException) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"
