"""What a fault is: where it is put, and what the report then has to say. `faults.toml` lists them."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from gpu_probe._model.errors import unknown_name
from gpu_probe._model.records import Status

Entry = Literal["data", "timing", "process", "readings"]
Scenario = Literal["node", "copies", "collectives", "links", "training"]
"""A kind of run. `copies` are the records of the healthy `node` run, once for each of several nodes."""

CONTROLS = "controls"
SLICES_VARY = "no speed can fail a MIG slice"


class Fault(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str = ""
    area: str = ""
    what: str
    enters: Entry = "readings"
    scenario: Scenario = "copies"
    checks: tuple[str, ...]
    """One of these has to tell of it. A stage's name stands for a gap in its records."""
    statuses: tuple[Status, ...] = ("fail",)
    """Two where it depends on the node's other GPUs, or on the site's limits."""
    action: str = "exclude the node and test it again"
    """Words of the right one. They are written out, so that a change to a check's action shows here."""
    blames: Literal["gpu", "node", "storage"] = "gpu"
    """Storage is no node's own, so its users can only be suspects."""
    needs_majority: bool = False
    """Of GPUs, which ranks that share one cannot give."""
    is_timed: bool = False
    """It shows in a speed that a rehearsal does not judge."""


class Lacking(Exception):
    """The fault cannot be given to this machine."""


@functools.cache
def faults() -> dict[str, Fault]:
    areas = msgspec.toml.decode(Path(__file__).with_name("faults.toml").read_bytes(), type=dict[str, dict[str, Fault]])
    return {
        name: msgspec.structs.replace(fault, name=name, area=area)
        for area, own in areas.items()
        for name, fault in own.items()
    }


def select(names: Sequence[str]) -> list[Fault]:
    """Those named and those of the areas named, or else all."""
    known = list(dict.fromkeys((*faults(), *(fault.area for fault in faults().values()), CONTROLS)))
    for name in (name for name in names if name not in known):
        raise unknown_name("fault", name, known)
    return [fault for fault in faults().values() if not names or fault.name in names or fault.area in names]
