"""Says which ports should be up, and at what rate, where the config does not: by other nodes, else by other ports."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from gpu_probe._checks.health import ports as rules
from gpu_probe._checks.health.ports import Ports
from gpu_probe._model import part_names
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence
from gpu_probe._platform.sysfs import Port
from gpu_probe._rules.votes import FEWEST_PEERS, is_most, majority

_NO_PEERS = Code("network.no-peers", "Too few nodes have the same NICs, so its ports were compared with each other.")
_RATE_UNDER_PEERS = Code(
    "network.rate-under-peers",
    "A port runs at a lower rate than the same port of other nodes.",
    rules.CABLE,
    not_cleared_with=(_NO_PEERS,),
)
_UNLIKE_OTHERS = Code(
    "network.port-under-others",
    "A port is down or slow, unlike the node's other ports of the same kind.",
    "Check the port's cable, its transceivers and the switch port. If it is meant so, set limits.ports.",
)
_MOST_DOWN = Code(
    "network.most-ports-down",
    "Most of the node's ports are down, and few are left for its GPUs.",
    "Check the cables, the switches and the subnet manager. If the node is cabled so, set limits.ports.",
)
_UNLIKE_EVERYWHERE = Code(
    "network.port-slow-everywhere",
    "The same port is down or slow on most nodes, which points to its switch.",
    "Check the leaf switch of that rail. If the port is meant so, set limits.ports.",
)


def are_alike(one: Evidence[Ports], other: Evidence[Ports]) -> bool:
    """Two nodes are alike if they have as many NICs of each model. One of several may have gone missing."""
    own, theirs = (Counter((port.kind, port.adapter) for port in each.readings[0].ports) for each in (one, other))
    differing = (own - theirs).total() + (theirs - own).total()
    return not differing or (differing == 1 and (own & theirs).total() >= FEWEST_PEERS)


def compare(nodes: Mapping[str, Evidence[Ports]]) -> Iterator[Finding]:
    limits = next(iter(nodes.values())).config.limits
    ports = {node: {port.name: port for port in evidence.readings[0].ports} for node, evidence in nodes.items()}
    active, rates = defaultdict(list), defaultdict(list)
    for port in (port for own in ports.values() for port in own.values() if port.active):
        active[port.name].append(port)
        rates[port.name, port.adapter].append(port.gbps)
    common = {name: alike for name, alike in active.items() if 2 * len(alike) >= len(nodes) and not limits.ports}
    usual_rates = {key: majority(found) for key, found in rates.items() if not limits.port_gbps}

    odd: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for node, own in ports.items():
        findings = list(_down_among_peers(own, common, len(nodes)))
        for port in own.values():
            floor = usual_rates.get((port.name, port.adapter)) or 0
            findings += rules.slow(_RATE_UNDER_PEERS, port, floor, "the node's peers")
        yield from (replace(finding, node=node) for finding in findings)
        if not findings and not limits.ports:
            for finding in _unlike_the_other_ports(nodes[node]):
                odd[finding.parts].append(replace(finding, node=node))
        if len(nodes) < FEWEST_PEERS and not limits.port_gbps and any(port.active for port in own.values()):
            yield _NO_PEERS("skip", node=node)
    for same in odd.values():
        if len(same) >= FEWEST_PEERS and is_most(len(same), len(nodes)):
            message = f"On {len(same):,} of {len(nodes):,} nodes, so its switch is the likely cause: {same[0].message}"
            code = _UNLIKE_EVERYWHERE
            yield replace(same[0], message=message, action=code.action, code=code.name, node=None)
        else:
            yield from same


def _down_among_peers(own: Mapping[str, Port], common: Mapping[str, list[Port]], nodes: int) -> Iterator[Finding]:
    """`common` are the ports that half of the nodes or more have up."""
    lacking = {name: alike for name, alike in common.items() if name not in own or not own[name].active}
    spares = [
        (port.kind, port.gbps) for port in own.values() if port.active and 2 * len(common.get(port.name, ())) <= nodes
    ]
    for name, alike in lacking.items():
        if (alike[0].kind, alike[0].gbps) in spares:  # The node is only cabled or numbered otherwise.
            spares.remove((alike[0].kind, alike[0].gbps))
        elif 2 * len(alike) > nodes and name in own:
            yield rules.down(own[name], "the node's peers have it up")
        elif 2 * len(alike) > nodes:
            message = f"There is no port {name}, which the node's peers have up."
            yield rules.PORT_MISSING("warn", message, parts=part_names.ports([name]))
        elif name in own:
            yield replace(rules.down(own[name], "half of the nodes have it up"), status="warn")


def _unlike_the_other_ports(evidence: Evidence[Ports]) -> Iterator[Finding]:
    """Spare and storage ports are often down or slower, so one counts only if the others are too few for the GPUs."""
    gpus = max(len(evidence.gpu_inventory.bus) if evidence.gpu_inventory else 0, len(evidence.gpus))
    by_model = defaultdict(list)
    for port in evidence.readings[0].ports:
        by_model[port.kind, port.adapter].append(port)
    active = sum(port.active for port in evidence.readings[0].ports)
    for alike in by_model.values():
        down = [port.name for port in alike if port.state == "DOWN"]
        if 0 < 2 * active < gpus <= 2 * len(down) and len(down) > max(active, FEWEST_PEERS):
            message = f"{len(down)} ports are DOWN, and only {active} active, for {gpus} GPUs: {', '.join(down)}."
            yield _MOST_DOWN("warn", message, parts=part_names.ports(down))
            continue
        rates = Counter(port.gbps for port in alike if port.active and port.gbps)
        usual = max(rates, key=lambda gbps: (rates[gbps], gbps), default=0)
        if _are_too_few(rates[usual], gpus, alike):
            yield from _short_of(usual, rates[usual], alike)


def _are_too_few(count: int, gpus: int, alike: Sequence[Port]) -> bool:
    """Nodes are built with one NIC for each GPU, or for every two or four. With EFA they have several for each."""
    if count < FEWEST_PEERS or not gpus:
        return False
    return bool(gpus % count) if count < gpus else alike[0].kind == "EFA" and bool(count % gpus)


def _short_of(usual: float, count: int, alike: Sequence[Port]) -> Iterator[Finding]:
    for port in alike:
        others, parts = f"{count} other ports of its kind", part_names.ports([port.name])
        if port.state == "DOWN":
            yield _UNLIKE_OTHERS("warn", f"Port {port.name} is DOWN, but {others} are up.", parts=parts)
        elif port.active and port.gbps and port.gbps < usual:
            finding = _UNLIKE_OTHERS("warn", f"Port {port.name} runs at a lower rate than {others}.", parts=parts)
            yield with_limit(finding, port.gbps, "Gb/s", usual, "the node's other ports")
