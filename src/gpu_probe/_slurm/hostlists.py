"""Expands and folds Slurm's host lists."""

import math
import re
from collections.abc import Iterable

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from gpu_probe._model.errors import UsageError

_MAX_NODES = 100_000
_LONGEST_NAME = 200  # A node's name becomes part of a file name.
_LONGEST_QUOTE = 100


def expand_hosts(hostlist: str) -> tuple[str, ...]:
    """Returns the sorted names in a host list such as `node[1-3,7]`."""
    quoted = repr(hostlist[:_LONGEST_QUOTE] + "..." * (len(hostlist) > _LONGEST_QUOTE))
    try:
        # NodeSet expands a range before it can report its size, so the size is estimated first.
        nodes = NodeSet(hostlist, resolver=RESOLVER_NOGROUP) if _max_host_count(hostlist) <= _MAX_NODES else ()
    except (NodeSetException, ValueError) as error:
        raise UsageError(f"cannot read the node list {quoted}: {str(error)[:_LONGEST_QUOTE]}") from None
    if not 0 < len(nodes) <= _MAX_NODES:
        raise UsageError(f"the node list {quoted} must name 1 to {_MAX_NODES} nodes")
    if max(map(len, names := tuple(nodes))) > _LONGEST_NAME:
        raise UsageError(f"the node list {quoted} has a name of over {_LONGEST_NAME} characters")
    return names


def _max_host_count(hostlist: str) -> int:
    """Returns an upper bound on the number of names in a host list, without expanding it."""

    def size(ranges: str) -> int:
        bounds = re.findall(r"(\d+)(?:\s*-\s*(\d+))?", ranges)
        return max(1, sum(abs(int(last or first) - int(first)) + 1 for first, last in bounds))

    patterns = re.findall(r"(?:\[[^\[\]]*\]|[^,!&^])+", hostlist)
    return sum(math.prod(map(size, re.findall(r"\[([^\[\]]*)\]", pattern))) for pattern in patterns)


def fold_hosts(names: Iterable[str]) -> str:
    names = list(names)
    if not all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in names):
        return ",".join(names)  # NodeSet would read other characters as operators.
    return str(NodeSet.fromlist(names, resolver=RESOLVER_NOGROUP))
