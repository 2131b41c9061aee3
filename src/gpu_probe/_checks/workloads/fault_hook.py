"""The one place where a drill can reach a workload: results pass through `tap` before they are looked at."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor

Site = (
    Literal["exact", "arithmetic", "reference", "burn", "memory", "to device", "to host", "sent", "timed"]
    | Literal["step", "gradient", "lone gradient", "replayed gradient", "weights", "checkpoint"]
)


class Tapped(NamedTuple):
    site: Site
    data: "Tensor"
    number_type: str
    inputs: Sequence["Tensor"]


hook: Callable[[Tapped], object] | None = None
"""Set only in a drill's own workers."""


def tap(site: Site, data: "Tensor", number_type: str = "", inputs: Sequence["Tensor"] = ()) -> "Tensor":
    if hook:
        hook(Tapped(site, data, number_type, inputs))
    return data
