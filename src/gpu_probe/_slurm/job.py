"""Parses the output of `scontrol --details show job`."""

import re
from dataclasses import dataclass

from gpu_probe._slurm.hostlists import expand_hosts

_ALLOCATION = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S* .*?GRES(?:_IDX)?=(\S*)", re.MULTILINE)
_NODE_LIST = re.compile(r"^\s+NodeList=(\S+)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:(,]+)?(?::|\(CNT:)(\d+)(?=[(),]|$)")
_REACHABLE = re.compile(r"^Reachable=(\S+)", re.MULTILINE)
_SPAN = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_TIMES = re.compile(r"^\s+RunTime=(\S+) TimeLimit=(\S+)", re.MULTILINE)
_GPUS_A_TASK = re.compile(r"^\s+TresPerTask=\S*gpu", re.MULTILINE)
# Since Slurm 26.05 an ordinary job says NO too, and a field of its own follows.
_EXCLUSIVE = re.compile(r"^\s+OverSubscribe=NO (?!Exclusive=(?!NODE|TOPO))", re.MULTILINE)


@dataclass(frozen=True)
class Job:
    """A field is empty if Slurm did not answer."""

    granted: dict[str, int]
    """The nodes that the job holds now, each with its number of GPUs."""
    reachable: frozenset[str]
    """The batch file's own addition: the nodes where a task has just run."""
    seconds_left: int | None = None
    limits_gpus_a_task: bool = False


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
