"""Drains nodes, but never more than a share of the cluster."""

import math
import time
from collections.abc import Callable, Mapping, Sequence

from gpu_probe._model.errors import SetupError
from gpu_probe._repair import reasons
from gpu_probe._slurm import scontrol
from gpu_probe._slurm.scontrol import NodeState

NEEDS_RIGHTS = "Only root, the SlurmUser and users with AdminLevel=Administrator may change the state of a node."
_TOO_MANY = "A wrong limit is more likely than so many faults. Read the report, and raise --max-share if it is right."
_SETTLE_SECONDS = 1.1


def refuse_without_rights() -> None:
    if not scontrol.may_change_nodes():
        raise SetupError("this user may not drain nodes", NEEDS_RIGHTS)


def refuse_too_many(states: Mapping[str, NodeState], more: int, percent: float) -> None:
    if (total := len(_held(states)) + more) > (allowed := _allowed(states, percent)):
        raise _too_many(total, len(states), allowed)


def drain(reason_by_node: Mapping[str, str], percent: float, say: Callable[[str], None]) -> None:
    """Hooks run on all nodes at once, and may all count too early. So those that turn out to be too late undo."""
    refuse_without_rights()
    for node, reason in reason_by_node.items():
        scontrol.drain(node, reason).run()
        say(f"Drained {node}: {reason}")
    # Slurm dates a reason in whole seconds. After this wait, every drain that ranks before ours can be seen.
    time.sleep(_SETTLE_SECONDS)
    states = scontrol.states()
    held, allowed = _held(states), _allowed(states, percent)
    if not reason_by_node.keys().isdisjoint(held[allowed:]):
        for node in (node for node in held if node in reason_by_node):
            scontrol.undrain(node).run()
            say(f"Undrained {node}, because other nodes were drained at the same time.")
        raise _too_many(len(held), len(states), allowed)


def _held(states: Mapping[str, NodeState]) -> Sequence[str]:
    """Returns the nodes that gpu-probe has drained, in an order on which all hooks agree."""
    ours = (node for node, state in states.items() if reasons.is_ours(state.reason))
    return sorted(ours, key=lambda node: (states[node].since, node))


def _allowed(states: Mapping[str, NodeState], percent: float) -> int:
    return max(1, math.floor(percent * len(states) / 100))


def _too_many(total: int, nodes: int, allowed: int) -> SetupError:
    return SetupError(
        f"not draining: gpu-probe would have drained {total} of {nodes} nodes (limit {allowed})", _TOO_MANY
    )
