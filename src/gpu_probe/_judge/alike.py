"""Most of what a fleet's GPUs store and are told is equal. It is kept once, and judged once."""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeVar, cast

from gpu_probe._checks.spec import Check, Evidence
from gpu_probe._config import Config
from gpu_probe._records import Reading, decoded

T = TypeVar("T")
H = TypeVar("H", bound=Hashable)

_MOST_KEPT = 256


class _Shared(Evidence[Any], frozen=True, eq=False):
    """For a check that goes `by_readings_alone`. It has no config, and knows nothing of any node."""


def evidence(check: Check[Any], readings: Sequence[Reading]) -> Evidence[Any]:
    return _evidence(check, b"\n".join([reading.data for reading in readings]))


def answers(question: Callable[[Evidence[Any]], Iterable[T]], about: Evidence[Any]) -> list[T]:
    return list(_remembered(question, about) if type(about) is _Shared else question(about))


def _itself(value: H) -> H:
    return value


one_copy = cast(Callable[[H], H], functools.lru_cache(16 * _MOST_KEPT)(_itself))
"""An equal value that is in memory already, or else this one."""


@functools.lru_cache(_MOST_KEPT)
def _evidence(check: Check[Any], lines: bytes) -> _Shared:
    return _Shared([decoded(line, check.reading) for line in lines.split(b"\n")], cast(Config, None))


@functools.lru_cache(_MOST_KEPT)
def _remembered(question: Callable[[Evidence[Any]], Iterable[Any]], about: _Shared) -> tuple[Any, ...]:
    return tuple(question(about))
