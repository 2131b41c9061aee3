"""Holds each rail against its port's rate, so that a fabric that is slow everywhere does not pass by its peers."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Set
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe._checks.fabric import grading, slow_rails
from gpu_probe._checks.fabric.grading import Trial
from gpu_probe._checks.fabric.pair_results import PairResults
from gpu_probe._model import part_names
from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding, Purpose, Status
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.speeds import rounded

_WARN, _ERROR = 0.7, 0.5
_NEAR_THE_RATE = 0.85
_SOCKETS_BESIDE_RDMA = Code(
    "links.sockets-beside-rdma",
    "NCCL used TCP sockets beside an active RDMA port.",
    "Unset NCCL_IB_DISABLE and NCCL_NET, check NCCL_IB_HCA, and give the container /dev/infiniband and libibverbs "
    "(for EFA, aws-ofi-nccl).",
)
_NO_GPUDIRECT = Code(
    "links.no-gpudirect",
    "NCCL did not use GPUDirect RDMA.",
    "Load nvidia-peermem or enable DMA-BUF, unset NCCL_NET_GDR_LEVEL, and check ACS and `nvidia-smi topo -m`.",
)
_SOCKETS = Code(
    "links.sockets-slow",
    "NCCL used TCP sockets.",
    "Tune NCCL_SOCKET_NTHREADS, or accept the figure with limits.rail_min_gbytes_per_s.",
)
_NO_MNNVL = Code(
    "links.no-mnnvl", "NCCL did not use NVLink between the nodes.", "Start nvidia-imex, and unset NCCL_MNNVL_ENABLE."
)
_LOOK = (
    "Check the adapters' PCIe links, MTU, flow control and the switches' uplinks; or set limits.rail_min_gbytes_per_s."
)

_RATE_UNKNOWN = Code(
    "links.rate-unknown", "A rail's port tells no rate to hold it against.", "Set limits.rail_min_gbytes_per_s."
)
_UNDER_PORT_RATE = Code(
    "links.under-port-rate", "A rail is far slower than its port's rate, or than limits.rail_min_gbytes_per_s.", _LOOK
)
_NEAR_PORT_RATE = Code("links.near-port-rate", "The node's slowest rail is near enough to its port's rate.")
_PORTS_IDLE = Code(
    "links.ports-idle",
    "The node's rails crowd onto a few ports, while others are idle.",
    "Check NCCL_IB_HCA. If they serve storage, leave them out of limits.ports.",
)


@dataclass(frozen=True)
class PortRates:
    """The rule for a pair check that fills its rails: compares them with their ports' rates, and with each other."""


class _Rail(NamedTuple):
    node: str
    trial: Trial
    ports: str
    allowed: float
    """GB/s."""

    @property
    def share(self) -> float:
        return (self.trial.gbps or 0) / self.allowed


def fallback(results: PairResults, node: str, path: Purpose, trial: Trial, slow: bool = True) -> Finding | None:
    """Returns an error that names the slower way which NCCL took from this node, if it took one."""
    route = results.route(node, trial)
    if path == "nvlink":
        return _NO_MNNVL("error") if route.gpudirect is not None else None  # It made a connection through an adapter.
    if route.network == "Socket" and (idle := results.rounds.rdma(node)):
        message = f"NCCL used TCP sockets beside the active {idle[0].kind} port {idle[0].name}."
        return _SOCKETS_BESIDE_RDMA("error", message)
    return _NO_GPUDIRECT("error") if slow and route.network != "Socket" and route.gpudirect is False else None


def judge_rails(results: PairResults, failed_nodes: Set[str], warned: Set[str]) -> Iterator[Finding]:
    """Judges the nodes that have no fail or error yet."""
    told = set(failed_nodes)
    for node, finding in sorted(_wrong_transports(results).items()):
        if node not in told:
            yield finding
            told.add(node)
    if results.thresholds != grading.JUDGED:
        return
    best: dict[tuple[str, int], _Rail] = {}
    unrated = set()
    for trial in results.trials["adapters"]:
        ends = [_allowed(results, node, trial) for node in trial.pair] if trial.gbps else []
        for node, (ports, allowed) in zip(trial.pair, ends, strict=False):
            if not allowed:
                unrated.add(node)
            elif node not in told:
                rail = _Rail(node, trial, ports, min(each for _, each in ends if each))
                best[node, trial.rail] = max(rail, best.get((node, trial.rail), rail), key=lambda rail: rail.share)
    slow = list(slow_rails.under_the_other_rails(results, told | warned))
    of_a_switch = {(node, each.rail) for each in slow if each.is_everywhere for node in each.nodes}
    floor = results.config.limits.rail_min_gbytes_per_s
    shares = list(_judge_shares(results, [rail for key, rail in best.items() if floor or key not in of_a_switch]))
    named = {node for finding in shares if finding.is_alarm for node in finding.named}
    yield from shares
    yield from (each.finding for each in slow if each.is_everywhere or not named.issuperset(each.nodes))
    yield from slow_rails.under_the_fastest_nodes(results, told | warned)
    if not floor:
        yield from (
            finding for (node, rail), each in best.items() if not rail for finding in _idle_ports(results, each)
        )
    yield from (_RATE_UNKNOWN("skip", node=n) for n in sorted(unrated))


def could_be_faster(results: PairResults) -> bool:
    """Whether the usual rail leaves so much of its port's rate unused that some nodes may be far faster."""
    trials = (
        [trial for trial in results.trials["adapters"] if trial.gbps] if results.thresholds == grading.JUDGED else []
    )
    rated = ((trial.gbps or 0, _allowed(results, trial.pair[0], trial)[1]) for trial in trials)
    return statistics.median([gbps / allowed for gbps, allowed in rated if allowed] or [1]) < _NEAR_THE_RATE


def _wrong_transports(results: PairResults) -> dict[str, Finding]:
    found = {}
    for path, trials in results.trials.items():
        for trial in trials:
            for node in (node for node in trial.pair if node not in found and not trial.rail):
                if cause := fallback(results, node, path, trial, slow=False):
                    found[node] = replace(cause, node=node, transport=results.rounds.transport(node, path))
    return found


def _judge_shares(results: PairResults, rails: list[_Rail]) -> Iterator[Finding]:
    floor = results.config.limits.rail_min_gbytes_per_s
    source = "limits.rail_min_gbytes_per_s" if floor else "its port's rate"
    low, slowest = defaultdict(list), dict[str, _Rail]()
    for rail in sorted(rails, key=lambda rail: rail.share):
        slowest.setdefault(rail.node, rail)
        if rail.share < (1 if floor else _WARN):
            status: Status = "fail" if floor else "error" if rail.share < _ERROR else "warn"
            route = results.route(rail.node, rail.trial)
            cause = fallback(results, rail.node, "adapters", rail.trial) or (
                _SOCKETS("error") if route.network == "Socket" else None
            )
            low["error" if cause and status == "fail" else status, rail.ports, cause].append(rail)

    def about(rail: _Rail, finding: Finding, line: float) -> Finding:
        finding = replace(
            finding, value=round(rail.trial.gbps or 0, 3), unit="GB/s", source=source, speed="Rail by its port"
        )
        finding = replace(finding, transport=results.rounds.transport(rail.node, "adapters"))
        return replace(finding, expected=round(rail.allowed, 2), limit=round(rail.allowed * (1 if floor else line), 2))

    for (status, ports, cause), alike in low.items():
        rail, why = alike[0], f"The cause is that {cause.message}" if cause else ""
        message = (
            f"The rail through {ports} ran at {rounded(rail.trial.gbps or 0)} GB/s, {rail.share:.0%} of {source}. {why}"
        )
        # No proven peer has shown which end it is.
        suspects = tuple(sorted({each.node for each in alike} if len(alike) > 1 else rail.trial.pair))
        finding = replace(cause or _UNDER_PORT_RATE(status), status=status, message=message.strip(), suspects=suspects)
        finding = replace(finding, parts=part_names.rails({each.trial.rail for each in alike}))
        yield about(rail, finding, _WARN if status == "warn" else _ERROR)
    for rail in (rail for rail in slowest.values() if rail.share >= (1 if floor else _WARN)):
        direct = "" if results.route(rail.node, rail.trial).gpudirect is not False else ", without GPUDirect"
        message = f"The slowest rail, through {rail.ports}, reaches {rail.share:.0%} of {source}{direct}."
        yield about(rail, _NEAR_PORT_RATE("pass", message, node=rail.node), _WARN)


def _allowed(results: PairResults, node: str, trial: Trial) -> tuple[str, float | None]:
    """The rail's ports, and the GB/s that is its share of them."""
    records, rates = (
        results.nodes[node],
        {adapter.name: adapter.gbps for adapter in results.rounds.ready_nodes[node].adapters},
    )
    route = results.route(node, trial)
    name = " and ".join(route.ports) or f"GPU {trial.rail}'s adapter"
    if floor := results.config.limits.rail_min_gbytes_per_s:
        return name, floor
    if route.ports and all(rates.get(port) for port in route.ports):
        rails_by_port = results.rails_by_port(node, trial.round)
        return name, sum((rates[port] or 0) / rails_by_port[port] for port in route.ports) / 8
    rdma = [adapter for adapter in results.rounds.rdma(node) if adapter.gbps]
    if not rdma or route.network == "Socket":
        return name, None
    # A plug-in need not name its ports. Some may serve storage, so no more than one is expected but of EFA's.
    slowest, each = min(rdma, key=lambda adapter: adapter.gbps or 0), len(rdma) / _all_gpus(records)
    share = each if slowest.kind == "EFA" else min(1, each)
    return f"{slowest.kind} ports such as {slowest.name}", share * (slowest.gbps or 0) / 8


def _idle_ports(results: PairResults, rail: _Rail) -> Iterator[Finding]:
    """Rails that crowd onto a few ports each reach their share, and still waste the others."""
    records, rails_by_port, rdma = (
        results.nodes[rail.node],
        results.rails_by_port(rail.node, rail.trial.round),
        results.rounds.rdma(rail.node),
    )
    used = [adapter for adapter in rdma if adapter.name in rails_by_port]
    alike = [adapter.name for adapter in rdma if used and adapter.gbps == used[0].gbps]
    local_size = records.devices.local_size
    # The first test spares most nodes the reading of their inventory.
    if 0 < 2 * len(used) <= len(alike) and 2 * len(used) <= min(1, len(alike) / _all_gpus(records)) * local_size:
        idle = ", ".join(name for name in alike if name not in rails_by_port)
        message = (
            f"All its rails go through {', '.join(sorted(rails_by_port))}, while these are active and idle: {idle}."
        )
        yield _PORTS_IDLE("warn", message, node=rail.node)


def _all_gpus(records: NodeRecords) -> int:
    """Other jobs' too."""
    return max(len(records.inventory.gpu_inventory.bus) if records.inventory else 0, records.devices.local_size)
