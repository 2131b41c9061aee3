"""Gives each node the spec and the limits of its `[[groups]]` entry, laid over those of the whole config."""

import functools
import re
from collections.abc import Iterable
from typing import TypeVar

import msgspec
from msgspec.structs import asdict, replace

from gpu_probe._model.config import Config, Group
from gpu_probe._model.errors import UsageError
from gpu_probe._parsers.host_names import short_name
from gpu_probe._slurm.hostlists import expand_hosts

S = TypeVar("S", bound=msgspec.Struct)


def group_of(config: Config, node: str) -> Group | None:
    """A group may name a node by its short or by its full host name."""
    if not config.groups:
        return None
    by_name, short = _by_name(config.groups), short_name(node)
    return (
        by_name.get(node.lower()) or by_name.get(short) or (by_name.get(f"{short}.") if short == node.lower() else None)
    )


def config_of(config: Config, node: str) -> Config:
    if not (group := group_of(config, node)):
        return config
    return replace(
        config,
        spec=_laid_over(config.spec, group.spec),
        limits=_laid_over(config.limits, group.limits),
        gpus_per_node=group.gpus_per_node or config.gpus_per_node,
        groups=(),
    )


def misnamed(config: Config, nodes: Iterable[str]) -> list[str]:
    """Returns the nodes that are in no group, but would be in one with more or fewer leading zeros."""
    grouped = set(map(_unpadded, _by_name(config.groups)))
    return [node for node in nodes if grouped and _unpadded(node) in grouped and not group_of(config, node)]


def _unpadded(name: str) -> str:
    return re.sub(r"(?<!\d)0+(?=\d)", "", short_name(name))


def validate(config: Config) -> None:
    _by_name(config.groups)


@functools.lru_cache(maxsize=8)
def _by_name(groups: tuple[Group, ...]) -> dict[str, Group]:
    """A full host name is also listed under its short name with a dot at the end."""
    by_name: dict[str, Group] = {}
    for group in groups:
        for name in map(str.lower, expand_hosts(group.nodes)):
            if by_name.setdefault(name, group) is not group:
                raise UsageError(f"{name} is in two [[groups]]: a node can be in only one")
            by_name.setdefault(f"{short_name(name)}.", group)
    return by_name


@functools.lru_cache(maxsize=256)
def _laid_over(base: S, own: S) -> S:
    defaults = asdict(type(own)())
    return replace(base, **{name: value for name, value in asdict(own).items() if value != defaults[name]})
