"""Describes a fault: where it is injected, and what the report must then say. `faults.toml` lists them."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import msgspec

from gpu_probe._model.errors import unknown_name
from gpu_probe._model.records import Status

Entry = Literal["data", "timing", "process", "readings", "command"]
Scenario = Literal[
    "node",
    "copies",
    "kernels",
    "pulse",
    "collectives",
    "links",
    "rdma",
    "training",
    "llm",
    "command",
    "vote",
    "storage",
]
"""A scenario is a kind of run. `copies` are the records of the healthy `node` run, once for each of several nodes."""

CONTROLS = "controls"
SLICES_VARY = "no speed can fail a MIG slice"


class Fault(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str = ""
    area: str = ""
    what: str
    enters: Entry = "readings"
    scenario: Scenario = "copies"
    checks: tuple[str, ...]
    """One of these checks must report the fault. A stage's name stands for a gap in its records."""
    codes: tuple[str, ...]
    """The finding must have one of these codes, and an action."""
    parts: tuple[str, ...] = ()
    """If given, the finding must name exactly these parts of the GPU."""
    statuses: tuple[Status, ...] = ("fail",)
    """A fault has two statuses if the right one depends on the node's other GPUs, or on the site's limits."""
    blames: Literal["gpu", "node", "storage"] = "gpu"
    """Storage belongs to no node, so the nodes that use it can only be suspects."""
    needs_majority: bool = False
    """The fault shows only against a majority of GPUs, which ranks that share a GPU cannot form."""
    is_timed: bool = False
    """The fault shows in a speed, which a rehearsal does not judge."""


class CannotInject(Exception):
    """The fault cannot be injected on this machine."""


@functools.cache
def faults() -> dict[str, Fault]:
    areas = msgspec.toml.decode(Path(__file__).with_name("faults.toml").read_bytes(), type=dict[str, dict[str, Fault]])
    return {
        name: msgspec.structs.replace(fault, name=name, area=area)
        for area, in_area in areas.items()
        for name, fault in in_area.items()
    }


def select(names: Sequence[str]) -> list[Fault]:
    """Returns the named faults and those of the named areas. With no names, it returns all faults."""
    known = list(dict.fromkeys((*faults(), *(fault.area for fault in faults().values()), CONTROLS)))
    for name in (name for name in names if name not in known):
        raise unknown_name("fault", name, known)
    return [fault for fault in faults().values() if not names or fault.name in names or fault.area in names]
