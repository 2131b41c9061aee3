"""Decides which nodes are each other's peers on the network: by their NICs, and not by their board's name."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpu_probe._model.records import Nic


class Build(NamedTuple):
    """What a node brings to the fabric stage."""

    hardware: str
    """The node's own description of its machine model, GPUs and ranks. Nodes with the same one are always peers."""
    gpu_models: frozenset[str | None]
    ranks: int
    nics: Sequence[Nic]


def kinds(builds: Mapping[str, Build]) -> dict[str, str]:
    """Gives each node a name that it shares with its peers.

    With another GPU model the same NIC may run at another speed, so only a node with no other peer joins those.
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
    """Returns the usual kind and rate, and the rounded number of such NICs."""
    counts = Counter((nic.kind, nic.gbps or 0) for nic in nics)
    usual = max(counts, key=lambda nic: (counts[nic], nic), default=None)
    return usual and (usual, _rounded(counts[usual]))


def _rounded(count: int) -> int:
    """Rounds up to a power of two, since a node that has lost a NIC or a GPU is still of its kind."""
    return 1 << (count - 1).bit_length()
