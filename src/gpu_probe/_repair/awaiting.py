"""Asks Slurm which nodes await repair."""

from collections.abc import Iterable

from gpu_probe._parsers.host_names import as_known_names
from gpu_probe._repair.retest_nodes import JOB_PREFIX
from gpu_probe._slurm import scontrol


def reasons_of(nodes: Iterable[str]) -> dict[str, str]:
    """Returns Slurm's reason for each of the nodes that is out of service."""
    states = scontrol.states()
    reasons = {node: state.reason for node, state in states.items() if state.is_out_of_service}
    for name, reserved in scontrol.active_reservations().items():
        # Until its job starts, a retest has resumed its nodes, and Slurm does not show which of them were drained.
        if name.startswith(JOB_PREFIX) and reasons.keys().isdisjoint(reserved):
            reasons |= dict.fromkeys(reserved, f"reserved for {name}, which has not started yet")
    return {node: reasons[node] for node in as_known_names(nodes, states) if node in reasons}
