"""The rules for readings that are null, zero, negative or physically impossible. They apply to every check.

Counts and sensor values have their bounds in their types (`_model/quantities.py`), and speeds have a ceiling.
"""

import contextlib
import types
from collections.abc import Iterable, Sequence
from typing import Annotated, Any, TypeGuard, TypeVar, Union, get_args, get_origin

import msgspec

from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding, Reading, all_decoded, decoded

T = TypeVar("T")

IMPOSSIBLE = Code(
    "reading.impossible",
    "A reading is null, zero, negative or physically impossible.",
    "Run again. If this repeats, check the node's clock and driver, and the results storage.",
)
MISSING = Code("reading.missing", "The check ended without a reading that it should have given.", "Run again.")

_LOST = object()


def is_possible(speed: float | None, ceiling: float) -> TypeGuard[float]:
    return speed is not None and 0 < speed <= ceiling


def impossible_speed(name: str, speed: float | None, unit: str) -> Finding:
    reads = f"{speed:,.10g} {unit}" if speed else "as zero or null"
    return IMPOSSIBLE("error", f"{name} reads {reads}, which cannot be true.", value=speed, unit=unit)


def out_of_bounds(why: object) -> Finding:
    return IMPOSSIBLE("error", f"A stored reading is invalid ({why}).")


def decoded_or_salvaged(readings: Sequence[Reading], layout: type[T]) -> tuple[list[T], Finding | None]:
    """Returns the readings and, if some of their values were impossible and are left out, the error for that."""
    try:
        return all_decoded(readings, layout), None
    except msgspec.ValidationError as error:
        return salvaged((reading.data for reading in readings), layout), out_of_bounds(error)


def salvaged(readings: Iterable[bytes | msgspec.Raw], layout: type[T]) -> list[T]:
    """Decodes readings without their impossible fields, so that a wrong value stored beside one still counts."""
    kept = []
    for data in readings:
        with contextlib.suppress(msgspec.ValidationError, RecursionError):
            if (value := _repaired(decoded(data, object), layout)) is not _LOST:
                kept.append(decoded(msgspec.json.encode(value), layout))
    return kept


def _fits(value: object, layout: Any) -> bool:
    try:
        decoded(msgspec.json.encode(value), layout)
    except msgspec.ValidationError:
        return False
    return True


def _repaired(value: Any, layout: Any) -> Any:
    if _fits(value, layout):
        return value
    origin, arguments, repaired = get_origin(layout), get_args(layout), _LOST
    if origin in (Annotated, Union, types.UnionType):
        repaired = _repaired(value, arguments[0])
    elif origin is list and isinstance(value, list):
        repaired = [kept for item in value if (kept := _repaired_item(item, arguments[0])) is not _LOST]
    elif isinstance(value, dict) and hasattr(layout, "__struct_fields__"):
        repaired = _repaired_struct(value, layout)
    return repaired if repaired is not _LOST and _fits(repaired, layout) else _LOST


def _repaired_item(value: Any, layout: Any) -> Any:
    """Replaces an invalid number with a blank, since a list's length can be a reading too (the active NVLinks)."""
    if (kept := _repaired(value, layout)) is not _LOST:
        return kept
    return next((blank for blank in (0, None) if _fits(blank, layout)), _LOST)


def _repaired_struct(value: dict[str, Any], layout: Any) -> dict[str, Any]:
    fields = msgspec.structs.fields(layout)
    usable = {f.name: kept for f in fields if (kept := _repaired(value.get(f.name, []), f.type)) is not _LOST}
    struct = {field.name: usable.get(field.name, 0) for field in fields if field.required}
    # Fields are added one by one, as they can contradict each other.
    for name in (name for name in usable if name in value):
        if _fits(struct | {name: usable[name]}, layout):
            struct[name] = usable[name]
    return struct
