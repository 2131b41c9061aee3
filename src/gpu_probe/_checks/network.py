"""InfiniBand, RoCE and EFA ports. Many nodes have unused ones, so the config or the peers say which must be up."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpu_probe import _limits
from gpu_probe._checks import state
from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._checks.state import against
from gpu_probe._config import Limits
from gpu_probe._records import Finding
from gpu_probe._system import sysfs
from gpu_probe._system.sysfs import Port

# Since boot. Those that are left out are judged only by their growth under load.
_MOST_ERRORS = {"link_downed": 10, "link_error_recovery": 10, "symbol_error": 10_000, "port_rcv_errors": 10_000}
_MOST_A_MINUTE = {"symbol_error": 2, "port_rcv_errors": 2, "rx_drops": 600}
_CABLE = "Exclude the node, and check the port's cable, its transceivers and the switch port."
_MANAGER = "The link is up but not configured: check that the subnet manager runs and reaches this port."
_ADAPTER = "Check `ibstat` on the host: the adapter may be missing, named otherwise, or hidden from the container."


class Ports(msgspec.Struct, frozen=True):
    ports: list[Port]


def measure(task: Task) -> Iterator[Ports]:
    yield Ports(sysfs.ports())


def judge(evidence: Evidence[Ports]) -> Iterator[Finding]:
    ports, limits = evidence.readings[0].ports, evidence.config.limits
    problems = [finding for port in ports for finding in _problems(port, limits)]
    for name in limits.ports:
        if not any(is_named(port.name, [name]) for port in ports):
            problems.append(Finding("error", f"There is no port {name}, which limits.ports names.", _ADAPTER))
    active = [port for port in ports if port.active]
    if problems:
        yield from problems
    elif active:
        kinds = sorted({port.kind + (f" at {port.gbps:g} Gb/s" if port.gbps else "") for port in active})
        yield Finding("pass", f"{len(active)} of {len(ports)} ports active: {', '.join(kinds)}.")
    elif not ports:
        yield Finding("skip", "There is no InfiniBand, RoCE or EFA port.")
    if not limits.ports and (idle := [port.name for port in ports if not port.active]):
        message = f"Down, which is a fault only if the node's peers have them up: {', '.join(idle)}."
        yield Finding("skip", message, "Name the ports that must be up in limits.ports.")


def compare(nodes: Mapping[str, Evidence[Ports]]) -> Iterator[Finding]:
    limits = next(iter(nodes.values())).config.limits
    ports = {node: {port.name: port for port in evidence.readings[0].ports} for node, evidence in nodes.items()}
    active, rates = defaultdict(list), defaultdict(list)
    for port in (port for own in ports.values() for port in own.values() if port.active):
        active[port.name].append(port)
        rates[port.name, port.adapter].append(port.gbps)
    common = {name: alike for name, alike in active.items() if 2 * len(alike) >= len(nodes) and not limits.ports}
    usual_rates = {key: _limits.majority(found) for key, found in rates.items() if not limits.port_gbps}

    for node, own in ports.items():
        findings = list(_down_among_peers(own, common, len(nodes)))
        for port in own.values():
            findings += _slow(port, usual_rates.get((port.name, port.adapter)) or 0, "the node's peers")
        yield from (replace(finding, node=node) for finding in findings)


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
            yield _down(own[name], "the node's peers have it up")
        elif 2 * len(alike) > nodes:
            yield Finding("warn", f"There is no port {name}, which the node's peers have up.", _ADAPTER)
        elif name in own:
            yield replace(_down(own[name], "half of the nodes have it up"), status="warn")


def changes(before: Sequence[Port], after: Sequence[Port], seconds: float) -> Iterator[Finding]:
    now = {port.name: port for port in after}
    for old in (port for port in before if port.active):
        new = now.get(old.name)
        grown = {name: state.growth(old.counts.get(name), count) for name, count in new.counts.items()} if new else {}
        if not new or new.state == "DOWN" or grown.get("link_downed"):
            yield Finding("fail", f"Port {old.name} went down.", _CABLE)
            continue
        for name, errors in grown.items():
            if errors > (allowed := state.allowance(_MOST_A_MINUTE.get(name, 0), seconds)):
                finding = Finding("warn", f"Port {old.name} counted errors ({name}).", _CABLE)
                yield against(finding, errors, "errors", allowed, _limits.OURS)


def is_named(port: str, names: Sequence[str]) -> bool:
    return port in names or port.partition(":")[0] in names


def _down(port: Port, why: str) -> Finding:
    message = f"Port {port.name} is {port.state or 'unreadable'} ({port.physical_state}), but {why}."
    if port.state == "DOWN":
        return Finding("fail", message, _CABLE)
    return Finding("error", message, _MANAGER if port.state else _ADAPTER)


def _slow(port: Port, floor: float, source: str) -> Iterator[Finding]:
    if port.active and port.gbps and port.gbps < floor:
        yield against(
            Finding("fail", f"Port {port.name} runs at a low rate.", _CABLE), port.gbps, "Gb/s", floor, source
        )


def _problems(port: Port, limits: Limits) -> Iterator[Finding]:
    named = is_named(port.name, limits.ports)
    if named and not port.active:
        yield _down(port, "limits.ports names it")
    elif port.state in ("INIT", "ARMED") and not limits.ports:
        yield Finding("warn", f"Port {port.name} is {port.state}, not ACTIVE.", _MANAGER)
    if not port.active or (limits.ports and not named):
        return
    if limits.port_gbps:
        yield from _slow(port, limits.port_gbps, "limits.port_gbps")
    elif port.kind == "InfiniBand" and port.lanes == 1:
        yield Finding("warn", f"Port {port.name} runs on a single lane.", _CABLE)
    for name, most in _MOST_ERRORS.items():
        if port.counts.get(name, 0) > most:
            finding = Finding("warn", f"Port {port.name} has counted many errors ({name}).", _CABLE)
            yield against(finding, port.counts[name], "errors", most, _limits.OURS)


CHECK = Check(
    name="network",
    proves="The InfiniBand, RoCE or EFA ports that should be up are, at full rate and with few errors.",
    level="passive",
    scope="node",
    reading=Ports,
    measure=measure,
    judge=judge,
    compare=compare,
    loads_gpus=False,
)
