"""Judges one InfiniBand, RoCE or EFA port. The network check and the telemetry share these rules."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.health import state
from gpu_probe._model import part_names
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.config import Limits
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence
from gpu_probe._platform.sysfs import Port
from gpu_probe._rules import tables, validity

# These limits apply to the counts since boot. Other counters are judged only by their growth under load.
_MAX_ERRORS = {
    "link_downed": 10,
    "link_error_recovery": 10,
    "symbol_error": 10_000,
    "port_rcv_errors": 10_000,
    "no_completion_cmds": 0,
}
_MAX_ERRORS_PER_MINUTE = {"symbol_error": 2, "port_rcv_errors": 2, "rx_icrc_encapsulated": 2, "rx_drops": 600}
# A switch or the peer can make these grow as well as the port itself.
_MAX_LOSSES_PER_MINUTE = {
    "local_ack_timeout_err": 60,
    "rnr_nak_retry_err": 60,
    "unresponsive_remote_events": 60,
    "packet_seq_err": 600,
    "implied_nak_seq_err": 600,
    "roce_adp_retrans": 600,
    "roce_slow_restart": 600,
    "retrans_timeout_events": 600,
    "port_xmit_discards": 6000,
}
_MIN_INFINIBAND_GBPS = 40  # A link that fails to train falls back to SDR, which has 10.
CABLE = "Exclude the node, and check the port's cable, its transceivers and the switch port."
_CHECK_NIC = "Check `ibstat` on the host: the NIC (HCA) may be missing, renamed, or hidden from the container."

PORT_MISSING = Code("network.port-missing", "A port that should be up does not exist.", _CHECK_NIC)
_PORT_WENT_DOWN = Code("network.port-went-down", "A port went down under load.", CABLE)
_ERRORS_HIGH = Code("network.errors-high", "A port counted many errors.", CABLE)
_PACKET_LOSS = Code(
    "network.packet-loss",
    "Packets of a port were lost, and had to be sent again.",
    "If many ports show this, check the switches, and on RoCE their PFC and ECN settings. If only this port does, "
    "check its cable and its switch port. A peer that has died causes it too.",
)
_NIC_HANGS = Code(
    "network.nic-hangs",
    "An EFA device did not answer a command of its driver under load.",
    "Exclude the node, and stop and start the instance, which moves it to another host.",
)
_PORT_DOWN = Code("network.port-down", "A port that should be up is down.", CABLE)
_PORT_NOT_ACTIVE = Code(
    "network.port-not-active",
    "A port is neither down nor active.",
    "The link is up but not configured: check that the subnet manager runs and reaches this port.",
)
_RATE_LOW = Code("network.rate-low", "A port runs at a lower rate than it should.", CABLE)
_RATE_FELL = Code("network.rate-fell", "A port's rate fell under load.", CABLE)
_SINGLE_LANE = Code("network.single-lane", "An InfiniBand port runs on a single lane.", CABLE)


class Ports(msgspec.Struct, frozen=True, omit_defaults=True):
    ports: list[Port]
    near_gpus: list[str] = []
    """The NICs that share a PCIe switch with a GPU."""


def is_named(port: str, names: Sequence[str]) -> bool:
    return port in names or port.partition(":")[0] in names


def spares(ports: Sequence[Port], gpus: int, limits: Limits) -> dict[str, bool]:
    """Returns the ports under `limits.port_gbps` that seem to serve storage or management, and whether that is sure.

    The ports that reach the rate must be enough for the GPUs. A port of the same model may instead have lost lanes.
    """
    if not limits.port_gbps or limits.ports:
        return {}
    rated, rate = [port for port in ports if port.active and port.gbps], limits.port_gbps
    fast = Counter((port.kind, port.adapter) for port in rated if (port.gbps or 0) >= rate)
    slower, count = [port for port in rated if (port.gbps or 0) < rate], fast.total()
    if sum(port.gbps or 0 for port in slower) >= count * rate or (count < gpus and gpus % count):
        return {}
    is_sure = {
        port.name: not fast[port.kind, port.adapter]
        or (count >= gpus and 4 * (port.gbps or 0) <= rate and port.lanes != 1)
        for port in slower
    }
    return {name: sure for name, sure in is_sure.items() if sure or count == gpus}


def gpu_count(evidence: Evidence[Ports]) -> int:
    """Returns the node's number of GPUs, including those of other jobs."""
    return max(len(evidence.gpu_inventory.bus) if evidence.gpu_inventory else 0, len(evidence.gpus))


def problems(port: Port, others: Sequence[Port], limits: Limits, is_spare: bool) -> Iterator[Finding]:
    named = is_named(port.name, limits.ports)
    if named and not port.active:
        yield replace(down(port, "limits.ports names it"), source="limits.ports")
    if limits.ports and not named:
        return
    if not named and port.state in ("INIT", "ARMED"):
        yield _for_port(port, _PORT_NOT_ACTIVE("warn", f"Port {port.name} is {port.state}, not ACTIVE."))
    elif not named and not port.state and any(other.state for other in others):
        yield _for_port(port, validity.MISSING("error", f"Port {port.name} shows no state.", _CHECK_NIC))
    if not port.active:
        return
    rated = (other for other in others if other.gbps and (other.kind, other.adapter) == (port.kind, port.adapter))
    if port.gbps == 0 or (port.gbps is None and any(rated)):
        yield _for_port(port, validity.impossible_speed(f"The rate of the active port {port.name}", port.gbps, "Gb/s"))
    elif limits.port_gbps:
        yield from () if is_spare else slow(_RATE_LOW, port, limits.port_gbps, "limits.port_gbps")
    elif port.kind == "InfiniBand" and port.lanes == 1:
        yield _for_port(port, _SINGLE_LANE("warn", f"Port {port.name} runs on a single lane."))
    elif port.kind == "InfiniBand":
        findings = slow(_RATE_LOW, port, _MIN_INFINIBAND_GBPS, "the slowest InfiniBand in use")
        yield from (replace(finding, status="warn") for finding in findings)
    for name, limit in _MAX_ERRORS.items():
        if port.counts.get(name, 0) > limit:
            finding = _ERRORS_HIGH("warn", f"Port {port.name} has counted many errors ({name}).")
            yield _for_port(port, with_limit(finding, port.counts[name], "errors", limit, tables.DEFAULT_SOURCE))


def changes(before: Sequence[Port], after: Sequence[Port], seconds: float) -> Iterator[Finding]:
    now = {port.name: port for port in after}
    for old in (port for port in before if port.active):
        new = now.get(old.name)
        grown = {name: state.growth(old.counts.get(name), count) for name, count in new.counts.items()} if new else {}
        if not new or new.state == "DOWN" or grown.get("link_downed"):
            yield _for_port(old, _PORT_WENT_DOWN("fail", f"Port {old.name} went down."))
            continue
        yield from slow(_RATE_FELL, new, old.gbps or 0, "its rate before")
        if grown.pop("no_completion_cmds", 0):
            yield _for_port(old, _NIC_HANGS("fail", f"The device of port {old.name} did not answer its driver."))
        yield from _packet_loss(old, grown, seconds)
        for name, errors in grown.items():
            allowed = state.allowance(_MAX_ERRORS_PER_MINUTE.get(name, 0), seconds)
            if errors > allowed and name not in _MAX_LOSSES_PER_MINUTE:
                finding = _ERRORS_HIGH("warn", f"Port {old.name} counted errors ({name}).")
                yield _for_port(old, with_limit(finding, errors, "errors", allowed, tables.DEFAULT_SOURCE))


def _packet_loss(port: Port, grown: Mapping[str, int], seconds: float) -> Iterator[Finding]:
    """One lost packet makes several counters grow, so they share a finding."""
    limits = {name: state.allowance(per_minute, seconds) for name, per_minute in _MAX_LOSSES_PER_MINUTE.items()}
    if high := [name for name, limit in limits.items() if grown.get(name, 0) > limit]:
        worst = max(high, key=lambda name: grown[name] / limits[name])
        finding = _PACKET_LOSS("warn", f"Port {port.name} lost packets ({', '.join(dict.fromkeys([worst, *high]))}).")
        yield _for_port(port, with_limit(finding, grown[worst], "errors", limits[worst], tables.DEFAULT_SOURCE))


def down(port: Port, why: str) -> Finding:
    message = f"Port {port.name} is {port.state or 'unreadable'} ({port.physical_state}), but {why}."
    if port.state == "DOWN":
        return _for_port(port, _PORT_DOWN("fail", message))
    return _for_port(port, _PORT_NOT_ACTIVE("error", message, None if port.state else _CHECK_NIC))


def slow(code: Code, port: Port, floor: float, source: str) -> Iterator[Finding]:
    if port.active and port.gbps and port.gbps < floor:
        finding = code("fail", f"Port {port.name} runs at a low rate.")
        yield _for_port(port, with_limit(finding, port.gbps, "Gb/s", floor, source))


def _for_port(port: Port, finding: Finding) -> Finding:
    return replace(finding, parts=part_names.ports([port.name]))
