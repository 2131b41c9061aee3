"""Checks InfiniBand, RoCE and EFA ports. Many are unused, so the config or the peer nodes decide which must be up."""

from collections.abc import Iterator, Sequence

from gpu_probe._checks.health import port_peers, site_limits
from gpu_probe._checks.health import ports as rules
from gpu_probe._checks.health.ports import Ports
from gpu_probe._model import part_names
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.comparisons import AcrossNodes
from gpu_probe._model.config import Limits
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import sysfs

_OK = Code("network.ok", "These RDMA ports are active.")
_NO_PORTS = Code("network.no-ports", "There is no InfiniBand, RoCE or EFA port.", gap="not-applicable")
PORTS_UNUSED = Code(
    "network.ports-unused",
    "Ports are down, and nothing shows that they should be up.",
    "Name the ports that must be up in limits.ports.",
    gap="not-applicable",
)
_PORTS_NOT_NAMED = Code(
    "network.ports-not-named", "Ports are down, and limits.ports does not name them.", gap="left-out"
)
_ALL_DOWN = Code(
    "network.all-ports-down",
    "The node has RDMA ports, but none of them is active.",
    'Check the cables, the switches and the subnet manager. If the cluster uses TCP, set fabric.transport = "tcp".',
)
_LINK_NOT_SHOWN = Code(
    "network.link-not-shown",
    "EFA's driver always says that a port is active, and no network interface shows the link of these ports.",
    "Run the fabric stage, which sends data through them.",
)
_RATE_NOT_SHOWN = Code("network.rate-not-shown", "An active port shows no rate.", is_unavailable=True)
_SPARE_PORTS = Code(
    "network.spare-ports",
    "Some ports seem to serve storage or management, so limits.port_gbps does not apply to them.",
    "Name the ports that must reach that rate in limits.ports.",
)


def measure(task: Task) -> Iterator[Ports]:
    yield Ports(sysfs.ports(), sysfs.nics_near_gpus())


def judge(evidence: Evidence[Ports]) -> Iterator[Finding]:
    ports, limits = evidence.readings[0].ports, evidence.config.limits
    spares = rules.spares(ports, rules.gpu_count(evidence), limits)
    problems = [finding for port in ports for finding in rules.problems(port, ports, limits, port.name in spares)]
    for name in limits.ports:
        if not any(rules.is_named(port.name, [name]) for port in ports):
            message = f"There is no port {name}, which limits.ports names."
            problems.append(rules.PORT_MISSING("error", message, source="limits.ports"))
    yield from problems
    if evidence.gpu_inventory:  # Saved output can be an excerpt.
        yield from _limits_in_order([port for port in ports if port.name not in spares], limits, problems)
    if names := ", ".join(name for name, is_sure in spares.items() if is_sure):
        yield _SPARE_PORTS("skip", f"Taken for storage or management, and not held to limits.port_gbps: {names}.")
    if unsure := [name for name, is_sure in spares.items() if not is_sure]:
        message = f"Under limits.port_gbps, and either for storage or degraded: {', '.join(unsure)}."
        yield _SPARE_PORTS("warn", message, parts=part_names.ports(unsure))

    warned = {part for finding in problems for part in finding.parts}
    failed = {part for finding in problems if finding.status != "warn" for part in finding.parts}
    active = [port for port in ports if port.active and failed.isdisjoint(part_names.ports([port.name]))]
    idle = [port.name for port in ports if not port.active and warned.isdisjoint(part_names.ports([port.name]))]
    if active:
        kinds = sorted({port.kind + (f" at {port.gbps:g} Gb/s" if port.gbps else "") for port in active})
        message = f"{len(active)} of {len(ports)} ports active: {', '.join(kinds)}."
        yield _OK("pass", message, parts=part_names.ports(port.name for port in active))
    elif not ports and not problems:
        yield _NO_PORTS("skip")
    if unproven := [port.name for port in active if port.kind == "EFA" and port.carrier is None]:
        yield _LINK_NOT_SHOWN("skip", f"The driver says ACTIVE also for a dead link, on {len(unproven)} EFA ports.")
    names, parts = ", ".join(idle), part_names.ports(idle)
    if idle and limits.ports:
        yield _PORTS_NOT_NAMED("skip", f"Down, and not in limits.ports: {names}.", parts=parts)
    elif idle and len(idle) == len(ports) and not evidence.config.uses_tcp and not evidence.asks_for_sockets:
        yield _ALL_DOWN("warn", f"No RDMA port is active: {names}.", parts=parts)
    elif idle:
        yield PORTS_UNUSED(
            "skip", f"Down, which is a fault only if the node's peers have them up: {names}.", parts=parts
        )


def _limits_in_order(ports: Sequence[sysfs.Port], limits: Limits, problems: Sequence[Finding]) -> Iterator[Finding]:
    """Reports the limits that none of the `problems` cites: each is either met, or has no reading."""
    cited = {finding.source for finding in problems}
    if limits.ports and "limits.ports" not in cited:
        yield site_limits.met("ports")
    held = [port for port in ports if port.active and (not limits.ports or rules.is_named(port.name, limits.ports))]
    if unrated := [port.name for port in held if not port.gbps]:
        what = f"the rate of {', '.join(unrated)}"
        yield site_limits.unread("port_gbps", what) if limits.port_gbps else _RATE_NOT_SHOWN("skip")
    elif held and limits.port_gbps and "limits.port_gbps" not in cited:
        slowest = min(port.gbps or 0 for port in held)
        yield site_limits.met("port_gbps", value=slowest, unit="Gb/s", limit=limits.port_gbps)


CHECK = NodeCheck(
    name="network",
    proves="The InfiniBand, RoCE or EFA ports that should be up are active, at full rate and with few errors.",
    level="passive",
    per="port",
    reading=Ports,
    measure=measure,
    judge=judge,
    rules=[AcrossNodes(port_peers.compare, port_peers.have_same_nics)],
)
