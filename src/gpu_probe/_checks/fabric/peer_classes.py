"""Decides which nodes are each other's peers on the network, by their NICs and not by their mainboard's name."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_probe._model.records import Nic


class Build(NamedTuple):
    """The hardware of a node that matters to the fabric stage."""

    hardware: str
    """The node's own description of its machine model, GPUs and ranks. Nodes with the same one are always peers."""
    gpu_models: frozenset[str | None]
    ranks: int
    nics: Sequence[Nic]


def kinds(builds: Mapping[str, Build]) -> dict[str, str]:
    """Gives each node a name that it shares with its peers.

    The same NIC may run at another speed with another GPU model, so only a node with no other peer joins such a class.
    """
    groups = defaultdict(list)
    for build in builds.values():
        groups[build.hardware].append(build)
    joined: dict[str, str] = {}
    known: dict[object, str] = {}
    for hardware, members in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
        [(nics, _)] = Counter((_nics(build.nics), _rounded(build.ranks)) for build in members).most_common(1)
        any_model = known.setdefault(nics, hardware)
        same_model = nics, members[0].gpu_models
        joined[hardware] = known.setdefault(same_model, hardware if len(members) > 1 else any_model)
    return {node: joined[build.hardware] for node, build in builds.items()}


def _nics(nics: Sequence[Nic]) -> object:
    """Returns the most common kind and rate, and the rounded number of such NICs."""
    counts = Counter((nic.kind, nic.gbps or 0) for nic in nics)
    most_common = max(counts, key=lambda nic: (counts[nic], nic), default=None)
    return most_common and (most_common, _rounded(counts[most_common]))


def _rounded(count: int) -> int:
    """Rounds up to a power of two, so that a node that has lost a NIC or a GPU keeps its peers."""
    return 1 << (count - 1).bit_length()
