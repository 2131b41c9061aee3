"""Most of what a fleet's GPUs store and are told is equal. It is kept once, and judged once."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

import msgspec

from gpu_probe._checks.spec import Check, Evidence
from gpu_probe._records import BETWEEN_PIECES, Reading, decoded

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

_MOST_KEPT = 256


class _Shared(msgspec.Struct, frozen=True, eq=False):
    """Evidence for a check that goes `by_readings_alone`. A look at anything else must raise, not find a default."""

    readings: Sequence[Any]


def evidence(check: Check[Any], readings: Sequence[Reading]) -> Evidence[Any]:
    return cast("Evidence[Any]", _evidence(check, BETWEEN_PIECES.join([reading.data for reading in readings])))


def answers(question: Callable[[Evidence[Any]], Iterable[T]], about: Evidence[Any]) -> list[T]:
    return list(_remembered(question, about) if isinstance(about, _Shared) else question(about))


def _itself(value: H) -> H:
    return value


one_copy = cast(Callable[[H], H], functools.lru_cache(16 * _MOST_KEPT)(_itself))
"""An equal value that is in memory already, or else this one."""


@functools.lru_cache(_MOST_KEPT)
def _evidence(check: Check[Any], pieces: bytes) -> _Shared:
    return _Shared([decoded(piece, check.reading) for piece in pieces.split(BETWEEN_PIECES)])


@functools.lru_cache(_MOST_KEPT)
def _remembered(question: Callable[[Evidence[Any]], Iterable[Any]], about: Evidence[Any]) -> tuple[Any, ...]:
    return tuple(question(about))
