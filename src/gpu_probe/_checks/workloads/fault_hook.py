"""The only way to inject a fault into a workload. Workloads pass their results through `tap` before they check them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from gpu_probe._model.task import Task

T = TypeVar("T")

Site = (
    Literal["exact", "arithmetic", "reference", "burn", "memory", "to device", "to host", "sent", "timed"]
    | Literal["step", "gradient", "lone gradient", "replayed gradient", "weights", "checkpoint", "sm", "peer copy"]
    | Literal["perftest", "storage write", "storage read", "operator"]
)


class Tapped(NamedTuple):
    site: Site
    data: Any
    """A tensor. For memory and copies it is `Words`, for "sm" the kernel's `Order`, and for "perftest" options.

    For storage it is bytes.
    """
    number_type: str
    """For "sm" it is the unit, for "perftest" the program, and for "operator" the operator."""
    inputs: Sequence[Any]


Hook = Callable[[Tapped], object]

hook: Hook | None = None
"""Gets every tapped result. A drill sets it to one of `faults.py`, and the tests set it to one of their own."""

before_check: Callable[[Task], object] | None = None
"""Is called in the worker before each check. The tests use it for faults that depend on the check or the rank."""


def tap(site: Site, data: T, number_type: str = "", inputs: Sequence[Any] = ()) -> T:
    if hook:
        hook(Tapped(site, data, number_type, inputs))
    return data
