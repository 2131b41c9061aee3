"""What to record of a training rank when its node's ranks have stopped getting on."""

import re
import time
from pathlib import PurePath

from gpu_probe._model.records import Outcome
from gpu_probe._platform.progress_marker import Place

CANCELLED = Outcome(check="", state="cancelled", detail="ended because a rank had failed")

_HUNG = "If it is alone in this, exclude the node, and read its kernel log and the stack in its records. If not, raise"
_FRAME = re.compile(r'File "(.+)", line (\d+),? in (\S+)')
_OWN_THREAD = "Current thread"


def whereabouts(place: Place | None) -> str:
    if not place:
        return ""
    after = f", after {place.last_collective}" if place.last_collective and not place.waits else ""
    return f", in {place.doing}{after}"


def is_stuck(place: Place | None, allowed: float) -> bool:
    """Half the time is enough: another node's deadline may have come a little sooner, and ended the job."""
    return bool(place and not place.waits and time.monotonic() - place.since >= allowed / 2)


def outcome(place: Place | None, stack: str, allowed: float, is_stepping: bool) -> Outcome:
    """For the caller to say whose it is. `stack` has the innermost frame first."""
    if not place or not is_stuck(place, allowed):
        late = f"no {'further' if is_stepping else 'first'} step within {allowed:g} s"
        return Outcome(check="", state="timeout", detail=late + whereabouts(place), trace=stack)
    frame = _FRAME.search(stack, max(0, stack.find(_OWN_THREAD)))
    at = f". It stands at {PurePath(frame[1]).name}:{frame[2]} in {frame[3]}" if frame else ""
    detail = f"the rank hung for {time.monotonic() - place.since:.0f} s, waiting for no other{whereabouts(place)}{at}"
    action = f"{_HUNG} timeouts.{'step' if is_stepping else 'start'}."
    return Outcome(check="", state="hung", detail=detail, action=action, trace=stack)
