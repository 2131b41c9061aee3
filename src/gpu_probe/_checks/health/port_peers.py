"""Infers which ports should be up, and at what rate, from other nodes or else other ports. The config overrides it."""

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
from gpu_probe._rules import tables
from gpu_probe._rules.votes import MIN_PEERS, is_most, majority

_NO_PEERS = Code("network.no-peers", "Too few nodes have the same NICs, so only the node's own ports were compared.")
_RATE_UNDER_PEERS = Code(
    "network.rate-under-peers",
    "A port runs at a lower rate than the same port of other nodes.",
    rules.CABLE,
    not_cleared_with=(_NO_PEERS,),
)
_OTHER_RATE = Code(
    "network.other-rate",
    "All of a node's ports of one model run at the same lower rate than those of other nodes.",
    "Check the cables' type and the switch's settings. Set limits.port_gbps to the lowest rate that is intended.",
    not_cleared_with=(_NO_PEERS,),
)
UNLIKE_OTHERS = Code(
    "network.port-under-others",
    "A port is down or slow, unlike the node's other ports of the same kind.",
    "Check the port's cable, its transceivers and the switch port. If this is intended, set limits.ports.",
)
_MAX_DOWN = Code(
    "network.most-ports-down",
    "Most of the node's ports are down, and few are left for its GPUs.",
    "Check the cables, the switches and the subnet manager. If this cabling is intended, set limits.ports.",
)
_UNLIKE_EVERYWHERE = Code(
    "network.port-slow-everywhere",
    "The same port is down or slow on most nodes, which points to its switch.",
    "Check the leaf switch of that rail. If this is intended, set limits.ports.",
)


def have_same_nics(one: Evidence[Ports], other: Evidence[Ports]) -> bool:
    """Returns whether two nodes have as many NICs of each model. A node with several may be missing one."""
    first, second = (Counter((port.kind, port.adapter) for port in node.readings[0].ports) for node in (one, other))
    differing = (first - second).total() + (second - first).total()
    return not differing or (differing == 1 and (first & second).total() >= MIN_PEERS)


def compare(nodes: Mapping[str, Evidence[Ports]]) -> Iterator[Finding]:
    """Nodes whose groups ask for other ports, or for another rate, are not each other's peers."""
    by_limits: dict[object, dict[str, Evidence[Ports]]] = defaultdict(dict)
    for node, evidence in nodes.items():
        by_limits[evidence.config.limits.ports, evidence.config.limits.port_gbps][node] = evidence
    for peers in by_limits.values():
        yield from _compare_peers(peers)


def _compare_peers(nodes: Mapping[str, Evidence[Ports]]) -> Iterator[Finding]:
    limits = next(iter(nodes.values())).config.limits
    ports = {node: {port.name: port for port in evidence.readings[0].ports} for node, evidence in nodes.items()}
    active, rates = defaultdict(list), defaultdict(list)
    for port in (port for by_name in ports.values() for port in by_name.values() if port.active):
        active[port.name].append(port)
        rates[port.name, port.adapter].append(port.gbps or 0)
    common = {name: peers for name, peers in active.items() if 2 * len(peers) >= len(nodes) and not limits.ports}
    peer_rates = {key: majority(gbps) or 0 for key, gbps in rates.items()}
    slower = {node: _under_peers(evidence, peer_rates) for node, evidence in nodes.items()}
    builds = {node: build for node in nodes if (build := _one_lower_rate(slower[node], ports[node]))}
    nodes_by_build = Counter(builds.values())

    uses_tcp = all(evidence.config.uses_tcp or evidence.asks_for_sockets for evidence in nodes.values())

    outliers: dict[tuple[str, ...], list[Finding]] = defaultdict(list)
    for node, by_name in ports.items():
        findings = list(_down_among_peers(by_name, common, len(nodes)))
        for port in slower[node] if node not in builds else ():
            findings += rules.slow(_RATE_UNDER_PEERS, port, peer_rates[port.name, port.adapter], "the node's peers")
        if node in builds:
            usual = peer_rates[slower[node][0].name, slower[node][0].adapter]
            yield replace(_other_rate(slower[node], usual, nodes_by_build[builds[node]]), node=node)
        if uses_tcp:
            findings = [replace(finding, status="warn") for finding in findings]  # No job depends on RDMA.
        yield from (replace(finding, node=node) for finding in findings)
        if not findings and not limits.ports:
            for finding in _unlike_the_other_ports(nodes[node]):
                outliers[finding.parts].append(replace(finding, node=node))
            yield from (replace(finding, node=node) for finding in _one_nic_short(nodes[node]))
        if len(nodes) < MIN_PEERS and not limits.port_gbps and any(port.active for port in by_name.values()):
            yield _NO_PEERS("skip", node=node)
    for group in outliers.values():
        if len(group) >= MIN_PEERS and is_most(len(group), len(nodes)):
            message = (
                f"On {len(group):,} of {len(nodes):,} nodes, so its switch is the likely cause: {group[0].message}"
            )
            code = _UNLIKE_EVERYWHERE
            yield replace(group[0], message=message, action=code.action, code=code.name, node=None)
        else:
            yield from group


def _under_peers(evidence: Evidence[Ports], peer_rates: Mapping[tuple[str, str | None], float]) -> list[Port]:
    """`limits.port_gbps` replaces the peers for the ports to which it applies."""
    ports, limits = evidence.readings[0].ports, evidence.config.limits
    spares = rules.spares(ports, rules.gpu_count(evidence), limits)
    compared = (port for port in ports if port.name in spares or not limits.port_gbps)
    return [port for port in compared if port.active and port.gbps and port.gbps < peer_rates[port.name, port.adapter]]


def _one_lower_rate(slower: Sequence[Port], by_name: Mapping[str, Port]) -> tuple[str | None, float | None] | None:
    """Returns the NIC model and its rate, if most ports of that model have it. Cables do not fail so evenly."""
    if len(builds := {(port.adapter, port.gbps or 0) for port in slower}) != 1:
        return None
    [(adapter, gbps)], model = builds, (slower[0].kind, slower[0].adapter)
    rates = [port.gbps or 0 for port in by_name.values() if port.active and (port.kind, port.adapter) == model]
    return (adapter, gbps) if rates.count(gbps) >= max(2, 2 * sum(rate > gbps for rate in rates)) else None


def _other_rate(ports: Sequence[Port], usual: float, alike: int) -> Finding:
    """Several nodes with the same lower rate are taken to be built that way."""
    message = f"Its ports run at {ports[0].gbps:g} Gb/s, and those of most other nodes at {usual:g}."
    if alike > 1:
        return _OTHER_RATE("skip", f"{message} The {alike:,} nodes with this rate are compared with each other.")
    finding = _OTHER_RATE("warn", message, parts=part_names.ports(port.name for port in ports))
    return with_limit(finding, ports[0].gbps or 0, "Gb/s", usual, "the node's peers")


def _down_among_peers(by_name: Mapping[str, Port], common: Mapping[str, list[Port]], nodes: int) -> Iterator[Finding]:
    """Reports ports that are down or missing here. `common` holds those that are up on at least half of the nodes."""
    lacking = {name: peers for name, peers in common.items() if name not in by_name or not by_name[name].active}
    spares = [
        (port.kind, port.gbps)
        for port in by_name.values()
        if port.active and 2 * len(common.get(port.name, ())) <= nodes
    ]
    for name, peers in lacking.items():
        if (peers[0].kind, peers[0].gbps) in spares:  # The node is only cabled or numbered differently.
            spares.remove((peers[0].kind, peers[0].gbps))
        elif 2 * len(peers) > nodes and name in by_name:
            yield rules.down(by_name[name], "the node's peers have it up")
        elif 2 * len(peers) > nodes:
            message = f"There is no port {name}, which the node's peers have up."
            yield rules.PORT_MISSING("warn", message, parts=part_names.ports([name]))
        elif name in by_name:
            yield replace(rules.down(by_name[name], "half of the nodes have it up"), status="warn")


def _unlike_the_other_ports(evidence: Evidence[Ports]) -> Iterator[Finding]:
    """Compares a node's own ports. Spare and storage ports are ignored if enough others are left for the GPUs."""
    gpus, by_model = rules.gpu_count(evidence), defaultdict(list)
    for port in evidence.readings[0].ports:
        by_model[port.kind, port.adapter].append(port)
    active = sum(port.active for port in evidence.readings[0].ports)
    for same_model in by_model.values():
        down = [port.name for port in same_model if port.state == "DOWN"]
        if 0 < 2 * active < gpus <= 2 * len(down) and len(down) > max(active, MIN_PEERS):
            message = f"{len(down)} ports are DOWN, and only {active} active, for {gpus} GPUs: {', '.join(down)}."
            yield _MAX_DOWN("warn", message, parts=part_names.ports(down))
            continue
        rate, count = _common_rate(same_model)
        if _are_too_few(count, gpus, same_model):
            yield from _down_or_slower(rate, count, same_model)
        else:
            near = evidence.readings[0].near_gpus
            yield from _odd_rails([port for port in same_model if rules.is_named(port.name, near)], gpus)


def _common_rate(ports: Sequence[Port]) -> tuple[float, int]:
    """Returns the rate that most active ports have, and their number."""
    rates = Counter(port.gbps for port in ports if port.active and port.gbps)
    rate = max(rates, key=lambda gbps: (rates[gbps], gbps), default=0)
    return rate, rates[rate]


def _odd_rails(near_gpus: Sequence[Port], gpus: int) -> Iterator[Finding]:
    """Storage ports of the same model can make up for a dead rail in the count, but they are far from the GPUs."""
    rate, count = _common_rate(near_gpus)
    if count >= MIN_PEERS and gpus and len(near_gpus) % gpus == 0:
        are_all_cabled = len(near_gpus) == gpus and all(port.active for port in near_gpus)
        if are_all_cabled or count == len(near_gpus) - 1 or _are_too_few(count, gpus, near_gpus):
            yield from _down_or_slower(rate, count, near_gpus)


def _one_nic_short(evidence: Evidence[Ports]) -> Iterator[Finding]:
    """Storage NICs explain many odd numbers, such as 4 + 1 or 4 + 2, but not 7 or 31 for eight GPUs."""
    gpus, ports = rules.gpu_count(evidence), evidence.readings[0].ports
    for model, count in Counter((port.kind, port.adapter) for port in ports).items():
        same_model = [port for port in ports if (port.kind, port.adapter) == model]
        is_replaced = sum(port.active and port.kind == model[0] for port in ports) == count + 1
        is_short = gpus >= tables.GPUS_PER_BOARD and (count + 1) % gpus == 0 and not is_replaced
        if is_short and _common_rate(same_model)[1] == count:
            yield rules.PORT_MISSING("warn", f"There are {count} {model[0]} ports for {gpus} GPUs, so one seems gone.")


def _are_too_few(count: int, gpus: int, same_model: Sequence[Port]) -> bool:
    """Returns whether `count` NICs is too few. Nodes have one per 1, 2 or 4 GPUs, or with EFA several per GPU."""
    if count < MIN_PEERS or not gpus:
        return False
    return bool(gpus % count) if count < gpus else same_model[0].kind == "EFA" and bool(count % gpus)


def _down_or_slower(common_rate: float, count: int, same_model: Sequence[Port]) -> Iterator[Finding]:
    for port in same_model:
        others, parts = f"{count} other ports of its kind", part_names.ports([port.name])
        if port.state == "DOWN":
            yield UNLIKE_OTHERS("warn", f"Port {port.name} is DOWN, but {others} are up.", parts=parts)
        elif port.active and port.gbps and port.gbps < common_rate:
            finding = UNLIKE_OTHERS("warn", f"Port {port.name} runs at a lower rate than {others}.", parts=parts)
            yield with_limit(finding, port.gbps, "Gb/s", common_rate, "the node's other ports")
