"""Each kind of finding has a stable code. Rules, grouping, retests and waivers use it, and never the message."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec.structs import replace

from gpu_probe._model.records import Finding, Status

Gap = Literal["not-applicable", "left-out", "owed"]


@dataclass(frozen=True, eq=False)
class Code:
    """A kind of finding, defined as a module constant beside the rule that uses it. Calling it makes a finding."""

    name: str
    """The name is public: once released, it keeps its meaning."""
    meaning: str
    action: str = ""
    gap: Gap | None = None
    """Why a `skip` leaves its parts untested. A `skip` with no gap is only a note, and explains no missing result."""
    cleared_by: "Code | None" = None
    """The pass that a retest must report to clear this finding, if the check can also pass without that comparison."""
    not_cleared_with: "tuple[Code, ...]" = ()
    """A retest that reports one of these notes did not make the comparison, and so cannot clear this finding."""
    reached_in: "Code | None" = None
    """For a count that is too low, this is the pass whose `value` must reach the missed limit in a retest."""
    is_unavailable: bool = False
    """Marks an unavailable reading. It is an `error` if most similar GPUs have it, and can hide a fault in a retest."""
    gpu_is_gone: bool = False
    """A `fail` with this code explains the node's other findings."""
    is_timed: bool = False
    """The finding rests on a time or a timeout, so a suspended job can have caused it."""
    is_cut_short: bool = False
    """The finding says only that a test did not end. If the reason is known, a finding of that reason replaces it."""
    is_of_the_job: bool = False
    """The finding says nothing about the node, so it is no reason to exclude or to drain the node."""
    is_unusable: bool = False
    """The node cannot run GPU jobs, although its hardware may be sound."""

    def __call__(self, status: Status, message: str = "", action: str | None = None, **fields: Any) -> Finding:
        """Makes a finding. The message and the action default to those of the code."""
        action = self.action if action is None else action
        return Finding(status, message or self.meaning, action, code=self.name, **fields)


RETEST = "Exclude the node and test it again. If this repeats, send the report and its logs to the vendor."
TEST_AGAIN = "Test it again with known good nodes, and pass both run folders to `gpu-probe report`."


def with_limit(finding: Finding, value: float, unit: str, limit: float, source: str) -> Finding:
    return replace(finding, value=value, unit=unit, limit=limit, source=source)
