"""Why a run, or one node's part of it, has not reached its end, if that is known."""

from typing import NamedTuple


class Stop(NamedTuple):
    cause: str
    """Such as "time-limit". `_judge/stops.py` lists the causes."""
    stage: str | None = None
    """The first stage that the stop affects."""
    node: str | None = None
    """It is None for a stop of the whole job."""
    spared: frozenset[str] = frozenset()
    """The nodes that had fallen silent before the whole job stopped."""
