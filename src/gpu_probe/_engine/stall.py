"""Builds the outcome of a training rank when its node's ranks have stopped making progress."""

import re
from pathlib import PurePath

from gpu_probe._engine.deadline import Clock
from gpu_probe._model.records import Outcome
from gpu_probe._platform.progress_marker import Progress

CANCELLED = Outcome(check="", state="cancelled", detail="the check was ended because a rank had failed")

_HUNG_ACTION = (
    "If no other rank hung, exclude the node, and read its kernel log and the stack in its records. "
    "If others hung too, raise timeouts.{}."
)
_FRAME = re.compile(r'File "(.+)", line (\d+),? in (\S+)')
_CURRENT_THREAD = "Current thread"


def location(progress: Progress | None) -> str:
    """Returns the end of a sentence that says what the rank was doing."""
    if not progress:
        return ""
    after = f", after {progress.last_collective}" if progress.last_collective and not progress.is_waiting else ""
    return f", in {progress.activity}{after}"


def is_stuck(progress: Progress | None, timeout: float, clock: Clock) -> bool:
    """Returns whether the rank hangs in work that needs no other rank.

    Half the timeout is enough, because another node's deadline may have come a little sooner and ended the job.
    """
    return bool(progress and not progress.is_waiting and clock.monotonic() - progress.since >= timeout / 2)


def outcome(progress: Progress | None, stack: str, timeout: float, is_stepping: bool, clock: Clock) -> Outcome:
    """Returns an outcome whose check and rank the caller fills in. `stack` has the innermost frame first."""
    if not progress or not is_stuck(progress, timeout, clock):
        late = f"the rank finished no {'further' if is_stepping else 'first'} step within {timeout:g} s"
        return Outcome(check="", state="timeout", detail=late + location(progress), trace=stack)
    frame = _FRAME.search(stack, max(0, stack.find(_CURRENT_THREAD)))
    at = f". Its stack ends at {PurePath(frame[1]).name}:{frame[2]} in {frame[3]}" if frame else ""
    seconds = clock.monotonic() - progress.since
    detail = f"the rank hung for {seconds:.0f} s while it was waiting for no other rank{location(progress)}{at}"
    action = _HUNG_ACTION.format("step" if is_stepping else "start")
    return Outcome(check="", state="hung", detail=detail, action=action, trace=stack)
