"""Reads the states of nodes from Slurm, and builds the commands that change or reserve them."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from gpu_probe._slurm.commands import Command, SlurmRefused
from gpu_probe._slurm.hostlists import expand_hosts, fold_hosts
from gpu_probe._slurm.job import parse_span

_TAKES_JOBS = ("idle", "allocated", "mixed", "completing", "planned")
_NO_SUCH_NODE = "gpu-probe-checks-its-rights"
_FIELDS = "--format=%N|%T|%H|%G|%P|%l|%E"


class NodeState(NamedTuple):
    state: str
    reason: str
    """Slurm's Reason for the state, or an empty string if there is none."""
    since: int
    """When the reason was set, by the controller's clock."""
    has_gpus: bool
    partitions: dict[str, int | None]
    """The time limit of each, in seconds. The name of the default partition ends in "*"."""

    @property
    def takes_jobs(self) -> bool:
        return self.state.rstrip("-+~#") in _TAKES_JOBS

    @property
    def is_out_of_service(self) -> bool:
        """Whether the node is drained or down. A reserved node is neither."""
        return bool(self.reason) and not self.takes_jobs

    @property
    def responds(self) -> bool:
        return not self.state.endswith("*") and not self.state.startswith(("inval", "future", "unknown", "reboot"))


def states() -> dict[str, NodeState]:
    """Returns the state of every node that is in a partition."""
    listing = Command(["sinfo", "--all", "--Node", "--noheader", _FIELDS], {"SLURM_TIME_FORMAT": "%s"}).run()
    nodes: dict[str, NodeState] = {}
    for row in (row for line in listing.splitlines() if len(row := line.split("|", 6)) == 7):
        name, state, since, gres, partition, time_limit, reason = row
        node = NodeState(
            state, "" if reason == "none" else reason, int(since) if since.isdecimal() else 0, "gpu" in gres, {}
        )
        nodes.setdefault(name, node).partitions[partition] = parse_span(time_limit)
    return nodes


def may_change_nodes() -> bool:
    """Tries to drain a node that does not exist. Slurm checks the caller's rights before it looks for the node."""
    try:
        drain(_NO_SUCH_NODE, "none").run()
    except SlurmRefused as refusal:
        if "Invalid user id" in str(refusal) or "denied" in str(refusal):
            return False
        if "Invalid node name" not in str(refusal):
            raise
    return True


def drain(node: str, reason: str) -> Command:
    return Command(["scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}"])


def undrain(node: str) -> Command:
    return Command(["scontrol", "update", f"NodeName={node}", "State=UNDRAIN"])


def resume(node: str) -> Command:
    """Unlike `undrain`, this also ends the state DOWN, which a node gets if it is rebooted for its repair."""
    return Command(["scontrol", "update", f"NodeName={node}", "State=RESUME"])


def create_reservation(name: str, nodes: Iterable[str], user: str, minutes: int) -> Command:
    """MAINT keeps off the jobs of other reservations too. With PURGE_COMP, Slurm removes it once no job uses it."""
    settings = [f"ReservationName={name}", f"Nodes={fold_hosts(nodes)}", f"Users={user}", "StartTime=now"]
    flags = "Flags=MAINT,IGNORE_JOBS,PURGE_COMP=00:05:00"
    return Command(["scontrol", "create", "reservation", *settings, f"Duration={minutes}", flags])


def delete_reservation(name: str) -> Command:
    return Command(["scontrol", "delete", f"ReservationName={name}"])


def has_reservation(name: str) -> bool:
    return f"ReservationName={name} " in _show_reservations()


def active_reservations() -> dict[str, tuple[str, ...]]:
    """Returns the nodes of each."""
    listed = re.findall(r"^ReservationName=(\S+) .*? Nodes=(\S+) .* State=ACTIVE\b", _show_reservations(), re.MULTILINE)
    return {name: expand_hosts(nodes) for name, nodes in listed if nodes != "(null)"}


def _show_reservations() -> str:
    return Command(["scontrol", "--oneliner", "show", "reservation"]).run()
