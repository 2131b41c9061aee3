"""Chooses the nodes of a retest, and their partition."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from gpu_probe._judge.verdicts import node_states, passing_states
from gpu_probe._model.errors import UsageError
from gpu_probe._model.report import Report
from gpu_probe._parsers.host_names import as_known_names, matching_names
from gpu_probe._repair import reasons
from gpu_probe._report import words
from gpu_probe._slurm.scontrol import NodeState

JOB_PREFIX = "gpu-probe-retest-"
"""It starts the name of a retest's job and of its reservation."""
_PARTNERS = 2  # If a link is bad, it takes two to show which end is at fault.


@dataclass(frozen=True)
class RetestNodes:
    """All names are Slurm's."""

    targets: Sequence[str]
    partners: Sequence[str]
    drained: Mapping[str, NodeState]
    """The targets that are out of service."""
    left_out: Mapping[str, str]
    """The nodes that need a retest and cannot get one, each with the reason."""
    partition: str | None = None
    max_seconds: int | None = None

    @property
    def all(self) -> list[str]:
        return [*self.targets, *self.partners]


def choose(
    report: Report,
    states: Mapping[str, NodeState],
    reservations: Mapping[str, Collection[str]],
    named: Collection[str] | None,
) -> RetestNodes:
    """`named` replaces the default: the nodes that are not good, and those that gpu-probe holds drained."""
    slurm_names = matching_names(report.nodes, states)
    verdicts = {slurm_names.get(node, node): verdict for node, verdict in node_states(report).items()}
    good = [node for node, verdict in verdicts.items() if verdict in passing_states(report)]
    held = {node for node, state in states.items() if reasons.is_ours(state.reason)}
    wanted = list(as_known_names(named, states) if named else sorted(verdicts.keys() - (set(good) - held)))
    if strangers := [node for node in wanted if named and node not in states]:
        raise UsageError(f"Slurm has no node {words.in_short(strangers)}")

    def obstacle(node: str) -> str | None:
        if not (state := states.get(node)):
            return "Slurm has no such node"
        for name in (name for name, nodes in reservations.items() if node in nodes):
            if name.startswith(JOB_PREFIX):
                return f"another retest has it, in the reservation {name}"
            if not named:
                return f"it is in the reservation {name}. To test it anyway, name it with --nodes"
        if not state.responds:
            return f"Slurm cannot reach it ({state.state})"
        if state.reason and node not in held and not named:
            return f"someone else has taken it out of service ({state.reason}). To test it, name it with --nodes"
        return None

    left_out = {node: why for node in wanted if (why := obstacle(node))}
    targets = [node for node in wanted if node not in left_out]
    drained = {node: states[node] for node in targets if states[node].reason}
    if not targets:
        return RetestNodes((), (), {}, left_out)
    builds = {slurm_names.get(m.node, m.node): (m.model, [gpu.name for gpu in m.gpus]) for m in report.machines}
    like_a_target = [builds[node] for node in targets if node in builds]
    taken = set(targets).union(*reservations.values())
    free = [node for node in good if node in states and node not in taken and states[node].takes_jobs]
    free.sort(key=lambda n: (builds.get(n) not in like_a_target, states[n].state != "idle", verdicts[n] != "pass"))

    def partners_in(partition: str) -> list[str]:
        return [node for node in free if partition in states[node].partitions][:_PARTNERS]

    shared = [name for name in states[targets[0]].partitions if all(name in states[n].partitions for n in targets)]
    if not shared:
        raise UsageError(f"no partition has all of {words.in_short(targets)}: retest them in parts, with --nodes")
    partition = max(shared, key=lambda name: (len(partners_in(name)), name.endswith("*")))
    max_seconds = states[targets[0]].partitions[partition]
    return RetestNodes(targets, partners_in(partition), drained, left_out, partition.rstrip("*"), max_seconds)
