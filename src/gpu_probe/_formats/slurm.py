"""Parses Slurm's host lists and `scontrol --details show job`."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from ClusterShell.NodeSet import RESOLVER_NOGROUP, NodeSet, NodeSetException

from gpu_probe._errors import UsageError

_ALLOCATION = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S* .*?GRES(?:_IDX)?=(\S*)", re.MULTILINE)
_NODE_LIST = re.compile(r"^\s+NodeList=(\S+)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:(,]+)?(?::|\(CNT:)(\d+)(?=[(),]|$)")
_REACHABLE = re.compile(r"^Reachable=(\S+)", re.MULTILINE)
_SPAN = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_TIMES = re.compile(r"^\s+RunTime=(\S+) TimeLimit=(\S+)", re.MULTILINE)
_GPUS_A_TASK = re.compile(r"^\s+TresPerTask=\S*gpu", re.MULTILINE)
# Since Slurm 26.05 an ordinary job says NO too, and a field of its own follows.
_EXCLUSIVE = re.compile(r"^\s+OverSubscribe=NO (?!Exclusive=(?!NODE|TOPO))", re.MULTILINE)
_MAX_NODES = 100_000
_LONGEST_NAME = 200  # It is part of a file's.
_LONGEST_QUOTE = 100


@dataclass(frozen=True)
class Job:
    """A field is empty if Slurm did not answer."""

    granted: dict[str, int]
    """The nodes that the job holds now, each with its number of GPUs."""
    reachable: frozenset[str]
    """The batch file's own addition: the nodes where a task has just run."""
    seconds_left: int | None = None
    limits_gpus_a_task: bool = False


def expand_hosts(hostlist: str) -> tuple[str, ...]:
    """The names in `node[1-3,7]`, sorted."""
    quoted = repr(hostlist[:_LONGEST_QUOTE] + "..." * (len(hostlist) > _LONGEST_QUOTE))
    try:
        # NodeSet spells out a range before it can be asked for its size.
        nodes = NodeSet(hostlist, resolver=RESOLVER_NOGROUP) if _spanned(hostlist) <= _MAX_NODES else ()
    except (NodeSetException, ValueError) as error:
        raise UsageError(f"cannot read the node list {quoted}: {str(error)[:_LONGEST_QUOTE]}") from None
    if not 0 < len(nodes) <= _MAX_NODES:
        raise UsageError(f"the node list {quoted} must name 1 to {_MAX_NODES} nodes")
    if max(map(len, names := tuple(nodes))) > _LONGEST_NAME:
        raise UsageError(f"the node list {quoted} has a name of over {_LONGEST_NAME} characters")
    return names


def _spanned(hostlist: str) -> int:
    """No fewer than the names in it."""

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


def parse_job(description: str) -> Job:
    granted = {
        node: sum(map(int, _GPUS.findall(gres)))
        for hostlist, gres in _ALLOCATION.findall(description)
        for node in expand_hosts(hostlist)
    }
    listed, reachable = _NODE_LIST.search(description), _REACHABLE.search(description)
    held = expand_hosts(listed[1]) if listed and listed[1] != "(null)" else ()
    ran, limit = map(parse_span, times.groups()) if (times := _TIMES.search(description)) else (None, None)
    return Job(
        {node: granted.get(node, 0) for node in held},
        frozenset(reachable[1].split(",") if reachable else ()),
        None if ran is None or limit is None else limit - ran,
        bool(_GPUS_A_TASK.search(description) and not _EXCLUSIVE.search(description)),
    )


def parse_span(text: str) -> int | None:
    """The seconds in [DAYS-][HOURS:]MINUTES:SECONDS. None for UNLIMITED and the like."""
    if not (match := _SPAN.fullmatch(text.strip())):
        return None
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
