"""Parses the output of `scontrol --details show job`."""

import re
from dataclasses import dataclass, field

from gpu_probe._slurm.hostlists import expand_hosts

_ALLOCATION = re.compile(r"^\s+Nodes=(\S+) CPU_IDs=\S* .*?GRES(?:_IDX)?=(\S*)", re.MULTILINE)
_NODE_LIST = re.compile(r"^\s+NodeList=(\S+)", re.MULTILINE)
_GPUS = re.compile(r"(?:^|,)gpu(?::[^:(,]+)?(?::|\(CNT:)(\d+)(?=[(),]|$)")
_REACHABLE = re.compile(r"^Reachable=(\S+)", re.MULTILINE)
_ENDING = re.compile(r"^Ending=([a-z-]+)$", re.MULTILINE)
_STOPPED = re.compile(r"^(?: *\d+: )?@stopped ([a-z-]+) (\S+)$", re.MULTILINE)
_SPAN = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
_TIMES = re.compile(r"^\s+RunTime=(\S+) TimeLimit=(\S+)", re.MULTILINE)
_GPUS_PER_TASK = re.compile(r"^\s+TresPerTask=\S*gpu", re.MULTILINE)
# Since Slurm 26.05 a non-exclusive job also has OverSubscribe=NO, and an Exclusive= field follows.
_EXCLUSIVE = re.compile(r"^\s+OverSubscribe=NO (?!Exclusive=(?!NODE|TOPO))", re.MULTILINE)


@dataclass(frozen=True)
class Job:
    """A Slurm job's allocation. A field is empty if Slurm did not answer."""

    granted: dict[str, int]
    """The nodes that the job holds now, each with its number of GPUs."""
    reachable: frozenset[str]
    """The nodes on which a task has just run. The batch script adds this line to scontrol's output."""
    seconds_left: int | None = None
    limits_gpus_a_task: bool = False
    ending: str | None = None
    """Why the job is being ended. This and the next come from the batch script too."""
    stopped: dict[str, str] = field(default_factory=dict)
    """The nodes that have ended the last stage early, each with the cause."""


def parse_job(description: str) -> Job:
    granted = {
        node: sum(map(int, _GPUS.findall(gres)))
        for hostlist, gres in _ALLOCATION.findall(description)
        for node in expand_hosts(hostlist)
    }
    listed, reachable = _NODE_LIST.search(description), _REACHABLE.search(description)
    allocated = expand_hosts(listed[1]) if listed and listed[1] != "(null)" else ()
    elapsed, limit = map(parse_span, times.groups()) if (times := _TIMES.search(description)) else (None, None)
    return Job(
        {node: granted.get(node, 0) for node in allocated},
        frozenset(reachable[1].split(",") if reachable else ()),
        None if elapsed is None or limit is None else limit - elapsed,
        bool(_GPUS_PER_TASK.search(description) and not _EXCLUSIVE.search(description)),
        ending[1] if (ending := _ENDING.search(description)) else None,
        {node: cause for cause, node in _STOPPED.findall(description)},
    )


def parse_span(text: str) -> int | None:
    """Returns the seconds in [DAYS-][HOURS:]MINUTES:SECONDS, or None for other text such as UNLIMITED."""
    if not (match := _SPAN.fullmatch(text.strip())):
        return None
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
