"""Reads a GPU's samples as telemetry stores them: one table for each window, with one list for each field."""

import itertools
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from gpu_probe._model.gpu_state import Sample
from gpu_probe._model.quantities import Celsius, Watts
from gpu_probe._model.records import decoded

_Numbers = list[int | float | None]
_EMPTY_LIST = msgspec.Raw(b"[]")
_LEFT_AS_JSON: dict[str, Any] = {
    "sm_clock_mhz": list[_Numbers],
    "pcie_generation": list[_Numbers],
    "throttle_reasons": list[list[list[str] | None]],
    "errors": list[list[dict[str, str]]],
}
"""Each layout is a list with one column for each table."""


class Table(msgspec.Struct, gc=False):
    """The columns that the judge reads. Telemetry stores all of a `Sample`'s fields.

    Tables are most of a cluster's records, so a column that is seldom needed or seldom varies is decoded only on use.
    """

    utilization_percent: _Numbers = []
    temperature_c: list[Celsius | None] = []
    memory_temperature_c: list[Celsius | None] = []
    power_w: list[Watts | None] = []
    sm_clock_mhz: msgspec.Raw = _EMPTY_LIST
    pcie_generation: msgspec.Raw = _EMPTY_LIST
    throttle_reasons: msgspec.Raw = _EMPTY_LIST
    errors: msgspec.Raw = _EMPTY_LIST


def column(tables: Sequence[Table], field: str) -> list[Any]:
    """Returns one field's values from all tables. Every function here raises ValidationError for an invalid column."""
    pieces = map(attrgetter(field), tables)
    return list(_from_json(pieces, field) if field in _LEFT_AS_JSON else itertools.chain.from_iterable(pieces))


def samples(tables: Sequence[Table]) -> list[Sample]:
    columns = {field: values for field in Table.__struct_fields__ if (values := column(tables, field))}
    return [Sample(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=False)]


def worst(tables: Sequence[Table]) -> Sample:
    """Returns one sample with the peak of each value, and with every throttle reason and error."""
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
        errors={name: text for errors in filter(None, distinct(tables, "errors")) for name, text in errors.items()},
    )


def distinct(tables: Sequence[Table], field: str) -> Sequence[Any]:
    """Returns the values of a column that is left as JSON, with most duplicates removed."""
    pieces = dict.fromkeys(map(bytes, map(attrgetter(field), tables)))
    return [value for value, _ in itertools.groupby(_from_json(pieces, field))]


def _from_json(pieces: Iterable[bytes], field: str) -> Iterable[Any]:
    """Decodes all pieces of a column in one call, which is faster than a call for each."""
    return itertools.chain.from_iterable(decoded(b"[%b]" % b",".join(pieces), _LEFT_AS_JSON[field]))


def _peak(values: list[Any]) -> Any:
    try:
        return max(values, default=None)
    except TypeError:  # Some samples lack this value.
        return max(set(values) - {None}, default=None)
