"""A GPU's samples as telemetry stores them: a list for each field, a table for each window."""

import itertools
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec

from gpu_probe._model.gpu_state import Sample
from gpu_probe._model.quantities import Celsius, Watts
from gpu_probe._model.records import decoded

_Figures = list[int | float | None]
_NONE = msgspec.Raw(b"[]")
_LEFT_AS_JSON: dict[str, Any] = {
    "sm_clock_mhz": _Figures,
    "pcie_generation": _Figures,
    "throttle_reasons": list[list[str] | None],
    "errors": list[dict[str, str]],
}


class Table(msgspec.Struct, gc=False):
    """All of a `Sample`'s fields are stored, and these are read.

    Tables are most of a fleet's records, so a column that is seldom needed or seldom differs stays JSON until then.
    """

    utilization_percent: _Figures = []
    temperature_c: list[Celsius | None] = []
    memory_temperature_c: list[Celsius | None] = []
    power_w: list[Watts | None] = []
    sm_clock_mhz: msgspec.Raw = _NONE
    pcie_generation: msgspec.Raw = _NONE
    throttle_reasons: msgspec.Raw = _NONE
    errors: msgspec.Raw = _NONE


def column(tables: Sequence[Table], field: str) -> list[Any]:
    """Like the others here, raises ValidationError for one that makes no sense."""
    pieces = map(attrgetter(field), tables)
    if layout := _LEFT_AS_JSON.get(field):
        return [value for piece in pieces for value in decoded(piece, layout)]
    return list(itertools.chain.from_iterable(pieces))


def samples(tables: Sequence[Table]) -> list[Sample]:
    columns = {field: values for field in Table.__struct_fields__ if (values := column(tables, field))}
    return [Sample(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=False)]


def worst(tables: Sequence[Table]) -> Sample:
    """The peaks, with every reason and error."""
    busy, core, memory, power = [], [], [], []
    for table in tables:
        busy += table.utilization_percent
        core += table.temperature_c
        memory += table.memory_temperature_c
        power += table.power_w
    flags = [reasons for reasons in distinct(tables, "throttle_reasons") if reasons is not None]
    return Sample(
        utilization_percent=_peak(busy),
        temperature_c=_peak(core),
        memory_temperature_c=_peak(memory),
        power_w=_peak(power),
        throttle_reasons=sorted(set().union(*flags)) if flags else None,
        errors={name: text for each in filter(None, distinct(tables, "errors")) for name, text in each.items()},
    )


def distinct(tables: Sequence[Table], field: str) -> Sequence[Any]:
    """Each value of a column that is left as JSON, with few repeats."""
    pieces = dict.fromkeys(bytes(getattr(table, field)) for table in tables)
    lists = (decoded(piece, _LEFT_AS_JSON[field]) for piece in pieces)
    return [value for value, _ in itertools.groupby(itertools.chain.from_iterable(lists))]


def _peak(figures: list[Any]) -> Any:
    try:
        return max(figures, default=None)
    except TypeError:  # Not every sample has one.
        return max(set(figures) - {None}, default=None)
