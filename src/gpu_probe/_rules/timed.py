"""A measured speed with the place where it was measured, and the one figure of it that is judged."""

import itertools
from collections.abc import Sequence

import msgspec
from msgspec.structs import replace

from gpu_probe._model.comparisons import Cause, Speed
from gpu_probe._model.records import Gpu
from gpu_probe._rules import validity


class Timed(msgspec.Struct, frozen=True, gc=False):
    """A measured speed, with the node, GPU and rank that it belongs to."""

    terms: Speed
    """The speed without the fields below, so that many GPUs share one object and its references are computed once."""
    figure: float
    values: Sequence[float]
    causes: Sequence[Cause]
    times: Sequence[str]
    gpu: Gpu | None
    node: str | None
    rank: int | None
    is_done: bool
    impossible: tuple[float, ...] = ()
    """The measurements that cannot be true. They are not among `values`, which may then be empty."""

    @classmethod
    def of(
        cls, speed: Speed, gpu: Gpu | None = None, node: str | None = None, rank: int | None = None, done: bool = True
    ) -> "Timed":
        impossible = tuple(value for value in speed.values if not validity.is_possible(value, speed.ceiling))
        if impossible:
            speed = _without(speed, impossible)
        terms = replace(speed, values=(), causes=(), times=(), gpu=None, confounders=tuple(speed.confounders))
        values, causes, times = tuple(speed.values), tuple(speed.causes), tuple(speed.times)
        figure = values[representative_index(values, terms) if len(values) > 1 else 0] if values else 0
        return cls(terms, figure, values, causes, times, speed.gpu or gpu, node, rank, done, impossible)


def _without(speed: Speed, impossible: Sequence[float]) -> Speed:
    kept, fields = [value not in impossible for value in speed.values], ("values", "causes", "confounders", "times")
    return replace(speed, **{name: tuple(itertools.compress(getattr(speed, name), kept)) for name in fields})


def representative_index(values: Sequence[float], terms: Speed) -> int:
    """Returns the index of the measurement to judge: the second lowest, so that one low outlier does not count."""
    indices = range(len(values))
    undisturbed = [index for index in indices if not terms.confounders[index]] if any(terms.confounders) else indices
    return sorted(undisturbed if len(undisturbed) > 1 else indices, key=values.__getitem__)[:2][-1]
