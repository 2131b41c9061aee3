"""Compares each rail with its port's rate, so that a fabric that is equally slow everywhere does not pass."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe._checks.fabric import grading, slow_rails
from gpu_probe._checks.fabric.grading import Trial
from gpu_probe._checks.fabric.pair_results import PairResults
from gpu_probe._checks.fabric.peer_classes import main_nics, with_a_slower_port
from gpu_probe._model import part_names
from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding, Purpose, Status
from gpu_probe._rules.speeds import rounded
from gpu_probe._rules.votes import MIN_PEERS

_WARN, _ERROR = 0.7, 0.5
_STRICT_WARN, _ROOM_FOR_FASTER, _NEAR_THE_RATE = 0.75, 0.8, 0.9
_OVER_THE_RATE = 1.03
_ENOUGH_TRIALS = 1000
_SOCKET_GBYTES_PER_S = 1.0  # A CPU core limits a rail over TCP to 1 to 2 GB/s, however fast the port is.
_SOCKETS_BESIDE_RDMA = Code(
    "links.sockets-beside-rdma",
    "NCCL used TCP sockets although an RDMA port is active.",
    "Unset NCCL_IB_DISABLE and NCCL_NET, check NCCL_IB_HCA, and give the container /dev/infiniband and libibverbs "
    '(for EFA, aws-ofi-nccl). If the cluster is meant to use TCP, set fabric.transport = "tcp".',
)
_RDMA_OFF = Code(
    "links.rdma-switched-off",
    "NCCL_IB_DISABLE or NCCL_NET switches RDMA off on all nodes, so the active RDMA ports were not tested.",
    'Unset the variable to test them. If the cluster is meant to use TCP, set fabric.transport = "tcp".',
)
_NO_GPUDIRECT = Code(
    "links.no-gpudirect",
    "NCCL did not use GPUDirect RDMA.",
    "Load nvidia-peermem or enable DMA-BUF, unset NCCL_NET_GDR_LEVEL, and check ACS and `nvidia-smi topo -m`.",
)
_SOCKETS = Code(
    "links.sockets-slow",
    "NCCL used TCP sockets.",
    "Tune NCCL_SOCKET_NTHREADS, or accept this speed with limits.rail_min_gbytes_per_s.",
    is_timed=True,
)
_NO_MNNVL = Code(
    "links.no-mnnvl", "NCCL did not use NVLink between the nodes.", "Start nvidia-imex, and unset NCCL_MNNVL_ENABLE."
)
_CHECK_NICS = (
    "Check the NICs' PCIe links, MTU, flow control and the switches' uplinks; or set limits.rail_min_gbytes_per_s."
)

_RATE_UNKNOWN = Code(
    "links.rate-unknown", "A rail's port reports no rate to compare it with.", "Set limits.rail_min_gbytes_per_s."
)
UNDER_PORT_RATE = Code(
    "links.under-port-rate",
    "A rail is far slower than its port's rate, or than limits.rail_min_gbytes_per_s.",
    _CHECK_NICS,
    is_timed=True,
)
_NEAR_PORT_RATE = Code("links.near-port-rate", "The node's slowest rail is near enough to its port's rate.")
_NO_FAST_PEER = Code(
    "links.no-fast-peer",
    "A rail stays under 80% of its port's rate, as its peers do. If most of them are slow, no reference would show it.",
    "Set limits.rail_min_gbytes_per_s to the speed that this hardware should reach.",
    is_timed=True,
)
_SLOWER_PORT = Code(
    "links.slower-port",
    "A node uses a port with a lower rate than those of its other rails, or than other nodes of its model have.",
    "Check the cable and the switch port's speed. If this is by design, set limits.rail_min_gbytes_per_s.",
)
_PORTS_IDLE = Code(
    "links.ports-idle",
    "The node's rails share a few ports, while other ports are idle.",
    "Check NCCL_IB_HCA. If the idle ports are for storage, leave them out of limits.ports.",
)


@dataclass(frozen=True)
class PortRates:
    """The rule for a pair check that saturates its rails: compares them with their ports' rates and with each other."""


class _Rail(NamedTuple):
    node: str
    trial: Trial
    ports: str
    allowed: float
    """The GB/s that the rail's ports allow, or the site's minimum."""
    has_floor: bool
    """Whether `allowed` is the site's minimum."""
    tests_uplinks: bool

    @property
    def rank(self) -> tuple[bool, float, bool, float]:
        """The best trial of the hardest kind counts. A slower port or the same switch is an easier test."""
        return self.has_floor, self.allowed, self.tests_uplinks, self.share

    @property
    def share(self) -> float:
        return (self.trial.gbps or 0) / self.allowed


def fallback(results: PairResults, node: str, path: Purpose, trial: Trial, slow: bool = True) -> Finding | None:
    """Returns an error that names the slower transport that NCCL fell back to on this node, if it did."""
    route = results.route(node, trial)
    if path == "nvlink":
        return _NO_MNNVL("error") if route.gpudirect is not None else None  # NCCL connected through a NIC.
    if route.network == "Socket" and (idle := results.rounds.rdma(node)):
        message = f"NCCL used TCP sockets although the {idle[0].kind} port {idle[0].name} is active."
        return _SOCKETS_BESIDE_RDMA("error", message)
    return _NO_GPUDIRECT("error") if slow and route.network != "Socket" and route.gpudirect is False else None


def judge_rails(results: PairResults, failed_nodes: Set[str], warned: Set[str]) -> Iterator[Finding]:
    """Judges the nodes that have no fail or error yet."""
    reported = set(failed_nodes)
    for node, finding in sorted(_wrong_transports(results).items()):
        if node not in reported:
            yield finding
            reported.add(node)
    yield from _untested_rdma(results)
    if results.thresholds != grading.JUDGED:
        return
    best: dict[tuple[str, int], _Rail] = {}
    unrated, places, graded = set(), results.places["adapters"], results.diagnoses["adapters"].graded
    for trial in results.trials["adapters"]:
        ends = [_allowed(results, node, trial) for node in trial.pair] if trial.gbps else []
        for node, (ports, allowed) in zip(trial.pair, ends, strict=False):
            if not allowed:
                unrated.add(node)
            elif node not in reported:
                crosses = grading.span_switches(places[end] for end in trial.pair)
                crosses = crosses and failed_nodes.isdisjoint(trial.pair)
                crosses = crosses and graded[trial].share >= _ROOM_FOR_FASTER  # A congested trial is no better test.
                floor = _floor_of(results, node, trial)
                rail = _Rail(node, trial, ports, floor or min(item for _, item in ends if item), bool(floor), crosses)
                best[node, trial.rail] = max(rail, best.get((node, trial.rail), rail), key=lambda rail: rail.rank)
    slow = list(slow_rails.under_the_other_rails(results, reported | warned))
    of_a_switch = {(node, item.rail) for item in slow if item.is_everywhere for node in item.nodes}
    rails = [rail for key, rail in best.items() if rail.has_floor or key not in of_a_switch]
    shares = list(
        _judge_shares(results, rails, _warning_lines(results, rails, {n for item in slow for n in item.nodes}))
    )
    named = {node for finding in shares if finding.is_alarm for node in finding.named}
    yield from shares
    yield from (item.finding for item in slow if item.is_everywhere or not named.issuperset(item.nodes))
    yield from slow_rails.under_the_fastest_nodes(results, reported | warned)
    yield from slow_rails.across_switches(results)
    yield from slow_rails.over_nvlink(results, reported | warned)
    yield from _slower_ports(results, reported | warned)
    for (node, rail_number), item in best.items():
        yield from () if rail_number or results.floor(node) else _idle_ports(results, item)
    yield from (_RATE_UNKNOWN("skip", node=n) for n in sorted(unrated))


def _slower_ports(results: PairResults, reported: Set[str]) -> Iterator[Finding]:
    """Such nodes are each other's peers, and reach their port's rate. So nothing else would point them out."""
    builds = {node: results.rounds.build(node) for node in results.places["adapters"]}
    slower = {node: (*rates, "other nodes of its model") for node, rates in with_a_slower_port(builds).items()}
    for node, trials in results.best["adapters"].items():
        used = (results.rounds.physical_ports(node, results.route(node, trial).ports) for trial in trials.values())
        if len(rates := {gbps for ports in used for gbps in ports.values() if gbps}) > 1:
            slower[node] = min(rates), max(rates), "its other rails"
    for node, (gbps, fastest, source) in sorted(slower.items()):
        if node not in reported and not results.floor(node):
            message = f"It uses a port at {gbps:g} Gb/s, while {source} have ports at {fastest:g}."
            yield _SLOWER_PORT("warn", message, node=node, value=gbps, unit="Gb/s", limit=fastest, source=source)


def could_be_faster(results: PairResults) -> bool:
    """Returns whether the median rail leaves room for far faster nodes. A port's rate that it exceeds is no cap."""
    trials = results.trials["adapters"][:_ENOUGH_TRIALS] if results.thresholds == grading.JUDGED else []
    rated = ((trial.gbps, _allowed(results, trial.pair[0], trial, math.inf)[1]) for trial in trials)
    share = statistics.median([gbps / allowed for gbps, allowed in rated if gbps and allowed] or [1])
    return share < _ROOM_FOR_FASTER or (share > _OVER_THE_RATE and not results.floor(trials[0].pair[0]))


def _untested_rdma(results: PairResults) -> Iterator[Finding]:
    """Many Ethernet NICs can do RDMA without being meant to. InfiniBand and EFA are bought for nothing else."""
    rounds = results.rounds
    if rounds.rdma_is_switched_off and not results.config.uses_tcp and results.config.backend == "nccl":
        tested = results.best["adapters"].items()
        on_sockets = (n for n, best in tested if any(results.route(n, t).network == "Socket" for t in best.values()))
        if kinds := {node: own for node in on_sockets if (own := {nic.kind for nic in rounds.active_rdma(node)})}:
            idle = tuple(node for node in kinds if kinds[node] != {"RoCE"})
            yield _RDMA_OFF("warn", suspects=idle) if idle else _RDMA_OFF("skip")


def _warning_lines(results: PairResults, rails: list[_Rail], named: Set[str]) -> dict[str, float]:
    """The line is stricter if a node has too few peers, or if others nearly fill the same kind of port."""
    places, shares = results.places["adapters"], defaultdict(list)
    for rail in rails:
        shares[rail.node].append(rail.share)
    nic_kinds = {node: main[0].kind for node in shares if (main := main_nics(results.rounds.rdma(node)))}
    filled = {kind for node, kind in nic_kinds.items() if statistics.median(shares[node]) >= _NEAR_THE_RATE}
    peers = Counter(place.kind for place in places.values())
    is_one_pairing = len({trial.round for trial in results.trials["adapters"]}) == 1  # As gpu-probe 0.1 stored it.
    strict = (
        n for n, kind in nic_kinds.items() if is_one_pairing or kind in filled or peers[places[n].kind] < MIN_PEERS
    )
    return dict.fromkeys(shares, _WARN) | {node: _STRICT_WARN for node in strict if node not in named}


def _wrong_transports(results: PairResults) -> dict[str, Finding]:
    by_node = {}
    for path, trials in results.trials.items():
        for trial in trials:
            for node in (node for node in trial.pair if node not in by_node and not trial.rail):
                if cause := fallback(results, node, path, trial, slow=False):
                    by_node[node] = replace(cause, node=node, transport=results.rounds.transport(node, path))
    return by_node


def _judge_shares(results: PairResults, rails: list[_Rail], lines: Mapping[str, float]) -> Iterator[Finding]:
    def source_of(rail: _Rail) -> str:
        return "limits.rail_min_gbytes_per_s" if rail.has_floor else "its port's rate"

    def is_low(rail: _Rail) -> bool:
        return rail.share < (1 if rail.has_floor else lines[rail.node])

    low, slowest = defaultdict(list), dict[str, _Rail]()
    for rail in sorted(rails, key=lambda rail: (not is_low(rail), rail.share)):
        slowest.setdefault(rail.node, rail)
        if is_low(rail):
            status: Status = "fail" if rail.has_floor else "error" if rail.share < _ERROR else "warn"
            route = results.route(rail.node, rail.trial)
            cause = fallback(results, rail.node, "adapters", rail.trial) or (
                _SOCKETS("error") if route.network == "Socket" else None
            )
            low["error" if cause and status == "fail" else status, rail.ports, cause].append(rail)

    def with_figures(rail: _Rail, finding: Finding, threshold: float) -> Finding:
        finding = replace(
            finding, value=round(rail.trial.gbps or 0, 3), unit="GB/s", source=source_of(rail), speed="Rail by its port"
        )
        finding = replace(finding, transport=results.rounds.transport(rail.node, "adapters"))
        return replace(
            finding,
            expected=round(rail.allowed, 2),
            limit=round(rail.allowed * (1 if rail.has_floor else threshold), 2),
        )

    for (status, ports, cause), similar in low.items():
        rail, why = similar[0], f"The cause is that {cause.message}" if cause else ""
        speed = f"{rounded(rail.trial.gbps or 0)} GB/s, {rail.share:.0%} of {source_of(rail)}"
        message = f"The rail through {ports} ran at {speed}. {why}"
        # No known good peer has shown which end is at fault.
        suspects = tuple(sorted({other.node for other in similar} if len(similar) > 1 else rail.trial.pair))
        finding = replace(cause or UNDER_PORT_RATE(status), status=status, message=message.strip(), suspects=suspects)
        finding = replace(finding, parts=part_names.rails({other.trial.rail for other in similar}))
        yield with_figures(rail, finding, lines[rail.node] if status == "warn" else _ERROR)
    for rail in (rail for rail in slowest.values() if not is_low(rail)):
        direct = "" if results.route(rail.node, rail.trial).gpudirect is not False else ", without GPUDirect"
        message = f"The slowest rail, through {rail.ports}, reaches {rail.share:.0%} of {source_of(rail)}{direct}."
        yield with_figures(rail, _NEAR_PORT_RATE("pass", message, node=rail.node), lines[rail.node])
        if not rail.has_floor and rail.share < _ROOM_FOR_FASTER:
            yield _NO_FAST_PEER("skip", node=rail.node)


def _floor_of(results: PairResults, node: str, trial: Trial) -> float | None:
    """A partner that has no floor, and ports too slow for the node's, cannot show whether the node meets it."""
    floor, partner = results.floor(node, *trial.pair), trial.pair[trial.pair[0] == node]
    if not floor or results.floor(partner):
        return floor
    own, other = (_share_of_the_ports(results, end, trial, math.inf)[1] for end in (node, partner))
    return None if own and other and other < own and _NEAR_THE_RATE * other < floor else floor


def _allowed(
    results: PairResults, node: str, trial: Trial, over_tcp: float = _SOCKET_GBYTES_PER_S
) -> tuple[str, float | None]:
    """Returns a name for the rail's ports, and the site's floor or else their rate."""
    if floor := results.floor(node, *trial.pair):
        return _name_of_the_ports(results, node, trial), floor
    return _share_of_the_ports(results, node, trial, over_tcp)


def _name_of_the_ports(results: PairResults, node: str, trial: Trial) -> str:
    return " and ".join(results.route(node, trial).ports) or f"GPU {trial.rail}'s NIC"


def _share_of_the_ports(results: PairResults, node: str, trial: Trial, over_tcp: float) -> tuple[str, float | None]:
    """Returns a name for the rail's ports, and the rail's share of their rate in GB/s."""
    route, rounds, name = results.route(node, trial), results.rounds, _name_of_the_ports(results, node, trial)
    if (rates := rounds.physical_ports(node, route.ports)) and all(rates.values()):
        rails_by_port = results.rails_by_port(node, trial.round)
        share = sum([(gbps or 0) / rails_by_port[port] for port, gbps in rates.items()]) / 8
        return name, min(share, over_tcp) if route.network == "Socket" else share
    if route.network == "Socket" or not (main := main_nics([nic for nic in rounds.rdma(node) if nic.gbps])):
        return name, None
    # A network plug-in may not name its ports. Some may be for storage, so expect one per rail, except with EFA.
    nics_per_gpu = len(main) / rounds.all_gpus(node)
    share = nics_per_gpu if main[0].kind == "EFA" else min(1, nics_per_gpu)
    return f"{main[0].kind} ports such as {main[0].name}", share * (main[0].gbps or 0) / 8


def _idle_ports(results: PairResults, rail: _Rail) -> Iterator[Finding]:
    """Warns if the rails share a few ports. Each rail then reaches its share, but the other ports are wasted."""
    node, rails_by_port = rail.node, results.rails_by_port(rail.node, rail.trial.round)
    rdma = {nic.physical_port: nic for nic in results.rounds.rdma(node)}
    used = [nic for port, nic in rdma.items() if port in rails_by_port]
    same_rate = {port: nic.name for port, nic in rdma.items() if used and nic.gbps == used[0].gbps}
    usable = min(1, len(same_rate) / results.rounds.all_gpus(node)) * results.nodes[node].devices.local_size
    if 0 < 2 * len(used) <= min(len(same_rate), usable):
        busy, idle = (nic.name for nic in used), (name for port, name in same_rate.items() if port not in rails_by_port)
        message = f"All its rails go through {', '.join(busy)}, while these active ports are idle: {', '.join(idle)}."
        yield _PORTS_IDLE("warn", message, node=node)
