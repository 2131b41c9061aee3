"""The stable name of each kind of finding. Rules, folds, retests and waivers decide on it, never on a message."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from gpu_probe._model.records import Finding, Status

Gap = Literal["not-applicable", "left-out", "owed"]


@dataclass(frozen=True, eq=False)
class Code:
    """A module constant beside the rule that uses it. Calling it makes a finding."""

    name: str
    """It is public: once released, it keeps its meaning."""
    meaning: str
    action: str = ""
    gap: Gap | None = None
    """Why a `skip` leaves its parts untested. A `skip` with no gap is a note, and excuses no missing result."""
    cleared_by: "Code | None" = None
    """The pass that a retest must give, where the check can also pass without that comparison."""
    not_cleared_with: "tuple[Code, ...]" = ()
    """Notes which show that a retest lacked the comparison."""
    reached_in: "Code | None" = None
    """For a count that is too low: the pass whose `value` must reach the missed limit in a retest."""
    is_unseen: bool = False
    """A reading was not shown. That is an `error` if most such GPUs show it, and it can hide a fault from a retest."""
    gpu_is_gone: bool = False
    """A `fail` with this code explains the node's other findings."""

    def __call__(self, status: Status, message: str = "", action: str | None = None, **fields: Any) -> Finding:
        """The message and the action default to the code's own."""
        action = self.action if action is None else action
        return Finding(status, message or self.meaning, action, code=self.name, **fields)


RETEST = "Exclude the node and test it again. If this repeats, send the report and its logs to the vendor."
TEST_AGAIN = "Test it again together with good nodes, and give `gpu-probe report` both run folders."


def with_limit(finding: Finding, value: float, unit: str, limit: float, source: str) -> Finding:
    return replace(finding, value=value, unit=unit, limit=limit, source=source)
