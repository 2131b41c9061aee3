"""The groups of ranks that large-model training uses."""

from typing import NamedTuple


class Layout(NamedTuple):
    tensor: list[list[int]]
    data: list[list[int]]
    pipeline: list[list[int]]


def layout(world: int, tensor: int, pipeline: int, pipeline_before_data: bool) -> Layout:
    """Ranks are ordered tensor, data, pipeline, or tensor, pipeline, data. Ranks beyond a whole replica are idle."""
    data = world // (tensor * pipeline)
    used = range(data * tensor * pipeline)

    def groups(size: int, stride: int) -> list[list[int]]:
        return [list(range(first, first + size * stride, stride)) for first in used if first // stride % size == 0]

    data_stride, pipeline_stride = (tensor * pipeline, tensor) if pipeline_before_data else (tensor, tensor * data)
    return Layout(groups(tensor, 1), groups(data, data_stride), groups(pipeline, pipeline_stride))
