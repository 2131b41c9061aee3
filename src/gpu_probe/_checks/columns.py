"""A GPU's samples as telemetry stores them: a list for each field, a table for each window."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import msgspec

from gpu_probe._gpu_state import Sample
from gpu_probe._records import decoded

_Figures = list[int | float | None]
_NONE = msgspec.Raw(b"[]")
_PEAKS = ("utilization_percent", "temperature_c", "memory_temperature_c", "power_w")
_LEFT_AS_JSON: dict[str, Any] = {
    "sm_clock_mhz": list[_Figures],
    "throttle_reasons": list[list[list[str] | None]],
    "errors": list[list[dict[str, str]]],
}


class Table(msgspec.Struct, gc=False):
    """All of a `Sample`'s fields are stored, and these are read.

    Tables are most of a fleet's records, so a column that is seldom needed or seldom differs stays JSON until then.
    """

    utilization_percent: _Figures = []
    temperature_c: _Figures = []
    memory_temperature_c: _Figures = []
    power_w: _Figures = []
    pcie_generation: _Figures = []
    sm_clock_mhz: msgspec.Raw = _NONE
    throttle_reasons: msgspec.Raw = _NONE
    errors: msgspec.Raw = _NONE


def column(tables: Sequence[Table], field: str) -> list[Any]:
    """Like the others here, raises ValidationError for one that makes no sense."""
    return list(values(tables, field))


def values(tables: Sequence[Table], field: str) -> Iterator[Any]:
    return _joined(map(attrgetter(field), tables), field)


def samples(tables: Sequence[Table]) -> list[Sample]:
    columns = {field: values for field in Table.__struct_fields__ if (values := column(tables, field))}
    return [Sample(**dict(zip(columns, row, strict=True))) for row in zip(*columns.values(), strict=False)]


def worst(tables: Sequence[Table]) -> Sample:
    """The peaks, with every reason and error."""

    def distinct(field: str) -> Iterator[Any]:
        return _joined(dict.fromkeys(map(bytes, map(attrgetter(field), tables))), field)

    peaks: Any = {field: _peak(tables, field) for field in _PEAKS}
    flags = [reasons for reasons in distinct("throttle_reasons") if reasons is not None]
    errors = {name: text for each in filter(None, distinct("errors")) for name, text in each.items()}
    return Sample(**peaks, throttle_reasons=sorted(set().union(*flags)) if flags else None, errors=errors)


def _joined(pieces: Iterable[Any], field: str) -> Iterator[Any]:
    layout = _LEFT_AS_JSON.get(field)
    return itertools.chain.from_iterable(decoded(b"[%b]" % b",".join(pieces), layout) if layout else pieces)


def _peak(tables: Sequence[Table], field: str) -> Any:
    try:
        return max(values(tables, field), default=None)
    except TypeError:  # Not every sample has one.
        return max(set(column(tables, field)) - {None}, default=None)
