"""Reads node states from Slurm and drains nodes. Unlike the rest of gpu-probe, this needs Slurm's commands."""

import os
import subprocess
from typing import NamedTuple

from gpu_probe._model.errors import SetupError

_TIMEOUT_SECONDS = 20
_ACTION = "Run this where sinfo and scontrol work, as root or as a Slurm operator."


class NodeState(NamedTuple):
    state: str
    reason: str
    """Slurm's Reason for the state, or an empty string if there is none."""


def states() -> dict[str, NodeState]:
    """Returns the state of every node that is in a partition."""
    rows = (
        line.split("|", 2) for line in _run("sinfo", "--all", "--Node", "--noheader", "--format=%N|%T|%E").splitlines()
    )
    return {row[0]: NodeState(row[1], "" if row[2] == "none" else row[2]) for row in rows if len(row) == 3}


def drain(node: str, reason: str) -> None:
    _run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}")


def undrain(node: str) -> None:
    _run("scontrol", "update", f"NodeName={node}", "State=UNDRAIN")


def _run(*command: str) -> str:
    # A user's SINFO_PARTITION would hide nodes from the count, and SLURM_CLUSTERS would select another cluster.
    env = {name: value for name, value in os.environ.items() if not name.startswith(("SINFO_", "SLURM_CLUSTERS"))}
    try:
        done = subprocess.run(
            command, capture_output=True, text=True, errors="replace", env=env, timeout=_TIMEOUT_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise SetupError(f"{command[0]} timed out after {_TIMEOUT_SECONDS} s", "Check that slurmctld is up.") from None
    except OSError as error:
        raise SetupError(f"cannot run {command[0]}: {error.strerror}", _ACTION) from None
    if done.returncode:
        raise SetupError(f"{command[0]} failed: {(done.stderr or done.stdout).strip()[:300]}", _ACTION)
    return done.stdout
