"""Says that a limit of the config was met, or had no reading. Each check has its own code for a missed limit."""

from typing import Any

from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding

MET = Code("limit.met", "A reading meets a limit of the config.")
_UNREAD = Code(
    "limit.no-reading",
    "The config has a limit for a value that the node does not show.",
    "Check that the job or its container can see the value. If this hardware has none, remove the limit for it.",
)


def met(key: str, **figure: Any) -> Finding:
    return MET("pass", f"It meets limits.{key}.", source=f"limits.{key}", **figure)


def unread(key: str, what: str, **place: Any) -> Finding:
    return _UNREAD("error", f"limits.{key} is set, but {what} is not shown.", source=f"limits.{key}", **place)
