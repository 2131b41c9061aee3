"""Asks Slurm about the jobs in its queue."""

from collections.abc import Iterable
from typing import NamedTuple

from gpu_probe._slurm.commands import Command
from gpu_probe._slurm.hostlists import fold_hosts

_SQUEUE = ("squeue", "--all", "--noheader")


class QueuedJob(NamedTuple):
    state: str
    reason: str


def job_named(name: str) -> QueuedJob | None:
    """Returns None once the job has ended. A job that has lost a node can stay COMPLETING, which counts as ended."""
    state, _, reason = Command([*_SQUEUE, f"--name={name}", "--format=%T %r"]).run().strip().partition(" ")
    return QueuedJob(state, reason) if state not in ("", "COMPLETING") else None


def has_jobs_on(nodes: Iterable[str]) -> bool:
    return bool(Command([*_SQUEUE, f"--nodelist={fold_hosts(nodes)}", "--format=%i"]).run().strip())
