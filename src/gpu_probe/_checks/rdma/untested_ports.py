"""Reports the ports that perftest did not use. A rail whose own port is down could pass on that of its neighbour."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set

from gpu_probe._checks.fabric.pair_results import PairResults
from gpu_probe._checks.health.ports import is_named
from gpu_probe._model import part_names
from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding

_NOT_ACTIVE = Code(
    "rdma.port-not-active",
    "A port that limits.ports names, or that equal nodes were tested through, is down or missing.",
    "Check the port's cable and its switch port. The check `network` shows the port's state.",
)
_SPARE = Code(
    "rdma.ports-not-tested",
    "Some active ports were not tested, because no GPU of the job uses them.",
    "To test them too, name all ports in limits.ports.",
)


def judge(results: PairResults, tested: Mapping[str, Set[str]]) -> Iterator[Finding]:
    """`tested` has the names of the ports that have a figure, by node."""
    rounds, by_hardware = results.rounds, defaultdict(list)
    for node in (node for node, ready in rounds.ready_nodes.items() if ready.fit):
        by_hardware[rounds.ready_nodes[node].hardware, rounds.limits(node).ports].append(node)
    for (_, named), nodes in by_hardware.items():
        measured = [node for node in nodes if node in tested]
        uses = Counter(port for node in measured for port in tested[node])
        usual = named or [port for port, count in uses.items() if 2 * count > len(measured)]
        counts = Counter(len(rounds.active_rdma(node)) for node in measured)
        usual_count = max(counts, key=lambda count: (counts[count], count), default=0)
        for node in nodes if measured else ():
            # Equal nodes may number their ports differently, so a missing name alone shows nothing.
            may_lack_one = named or len(rounds.active_rdma(node)) < usual_count
            lacks = [name for name in usual if may_lack_one and not any(is_named(n, [name]) for n in rounds.nics[node])]
            if lacks:
                why = "limits.ports names it" if named else "equal nodes were tested through it"
                message = f"Port {', '.join(lacks)} is not active, although {why}."
                yield _NOT_ACTIVE("error" if named else "warn", message, node=node, parts=part_names.ports(lacks))
            if node in tested and not rounds.is_partial(node):
                used = rounds.physical_ports(node, list(tested[node]))
                if spare := [nic.name for nic in rounds.active_rdma(node) if nic.physical_port not in used]:
                    yield _SPARE("skip", f"No figure was measured through {', '.join(spare)}.", node=node)
