"""Decides which nodes are each other's peers on the network: by their NICs, and not by their board's name."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_probe._records import Adapter

_FEWEST_ON_THEIR_OWN = 3


class Build(NamedTuple):
    """What a node brings to the fabric stage."""

    hardware: str
    """The node's own description of its machine model, GPUs and ranks. Nodes with the same one are always peers."""
    gpu_models: frozenset[str | None]
    ranks: int
    nics: Sequence[Adapter]


def kinds(builds: Mapping[str, Build]) -> dict[str, str]:
    """Gives each node a name that it shares with its peers.

    With another GPU model the same NIC may run at another speed, so that joins only nodes that have too few peers.
    """
    groups = defaultdict(list)
    for build in builds.values():
        groups[build.hardware].append(build)
    joined: dict[str, str] = {}
    known: dict[object, str] = {}
    for hardware, members in sorted(groups.items(), key=lambda item: (-len(item[1]), item[0])):
        [(nics, _)] = Counter((_nics(build.nics), build.ranks) for build in members).most_common(1)
        any_model = known.setdefault(nics, hardware)
        same_model = nics, members[0].gpu_models
        joined[hardware] = known.setdefault(same_model, hardware if len(members) >= _FEWEST_ON_THEIR_OWN else any_model)
    return {node: joined[build.hardware] for node, build in builds.items()}


def _nics(nics: Sequence[Adapter]) -> object:
    """The usual kind and rate, and their number. It is rounded up to a power of two, as one may be down or slow."""
    counts = Counter((nic.kind, nic.gbps or 0) for nic in nics)
    usual = max(counts, key=lambda nic: (counts[nic], nic), default=None)
    return usual and (usual, (counts[usual] - 1).bit_length())
