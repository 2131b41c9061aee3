"""Compares each port's best figures with its rate, so that a fabric that is equally slow everywhere does not pass."""

import weakref
from collections import defaultdict
from typing import NamedTuple

from gpu_probe._checks.fabric.pair_results import PairResults
from gpu_probe._checks.rdma.readings import FLOOR, NAME, PCIE_PAYLOAD, PortFigures, Settings, joined
from gpu_probe._model.records import Status, Transport
from gpu_probe._rules import tables

MAX_LATENCY_US = {"InfiniBand": 10, "RoCE": 20, "EFA": 50}

FAR_TOO_SLOW, _CLEARLY_SLOW = 0.5, 0.8


class Port(NamedTuple):
    """All trials of one port on one rail."""

    node: str
    rail: int
    trials: list[PortFigures]
    partners: set[str]
    """It is empty if the traffic looped through the NIC."""

    @property
    def transport(self) -> Transport | None:
        """A loop has none, so that it cannot clear a finding about a cable."""
        return "rdma" if self.partners else None

    @property
    def best(self) -> PortFigures:
        """A partner with a slower port is an easier test."""
        return max(self.trials, key=lambda trial: (trial.capacity_gbps or 0, trial.host_gbps))

    @property
    def host_gbps(self) -> float:
        """Congestion may slow one direction in one trial, and the other in the next."""
        return min(max(trial.sent_gbps for trial in self.trials), max(trial.received_gbps for trial in self.trials))


class Figure(NamedTuple):
    port: Port
    value: float
    limit: float | None
    source: str
    status: Status


class Floors(NamedTuple):
    host: list[Figure]
    gpu: list[Figure]
    """Only for the ports that have a figure from GPU memory."""
    latency: list[Figure]


# An ordinary cache would keep the records of the whole stage in memory while the next stage is judged.
_known = weakref.WeakKeyDictionary[PairResults, Floors]()


def of(results: PairResults) -> Floors:
    if results not in _known:
        _known[results] = _floors(results)
    return _known[results]


def _floors(results: PairResults) -> Floors:
    settings, ports = results.config.settings_of(NAME, Settings), _ports(results)
    host = [_from_host(port, settings) for port in ports]
    fast_alone = {figure.port.node for figure in host if figure.status == "pass" and not figure.port.partners}
    host = [_failing_beside_fast_ports(figure) if figure.port.node in fast_alone else figure for figure in host]
    gpu = [found for figure in host if (found := _from_gpu(results, figure, settings))]
    return Floors(host, gpu, [_latency(port, settings) for port in ports])


def _ports(results: PairResults) -> list[Port]:
    ports: dict[tuple[str, int, str], Port] = {}
    for node, rail, partner, end in results.finished_ends():
        for figures in joined(end.readings).ports:
            port = ports.setdefault((node, rail, figures.port), Port(node, rail, [], set()))
            port.trials.append(figures)
            port.partners.update(filter(None, [partner]))
    return list(ports.values())


def _from_host(port: Port, settings: Settings) -> Figure:
    gbps, best = port.host_gbps, port.best
    if floor := settings.min_gbps:
        return Figure(port, gbps, floor, "checks.rdma.min_gbps", "pass" if gbps >= floor else "fail")
    if not (capacity := best.capacity_gbps):
        return Figure(port, gbps, None, "", "skip")
    source = "its port's rate" if capacity == best.rate_gbps else "the slowest port or PCIe link of both ends"
    status: Status = "pass" if gbps >= FLOOR * capacity else "warn" if gbps >= FAR_TOO_SLOW * capacity else "error"
    return Figure(port, gbps, FLOOR * capacity, source, status)


def _failing_beside_fast_ports(figure: Figure) -> Figure:
    """A loop meets no congestion, and the node's other ports show that the host is fast enough."""
    is_clear = figure.limit and figure.value < _CLEARLY_SLOW * figure.limit / FLOOR
    return figure._replace(status="fail") if is_clear else figure


def _from_gpu(results: PairResults, host: Figure, settings: Settings) -> Figure | None:
    port = host.port
    if not (gbps := max(trial.from_gpu_gbps or 0 for trial in port.trials)):
        return None
    # If host memory is slow too, only a figure far below that says something about the GPU.
    floor = host.limit if host.limit and host.status == "pass" else _CLEARLY_SLOW * host.value
    source = host.source if host.status == "pass" else "the figure from host memory"
    if (link := _gpu_link_gbps(results, port)) and FLOOR * link < floor:
        floor, source = FLOOR * link, "the GPU's PCIe link"
    # Without a common switch, the traffic crosses the CPU, and is slow by design.
    is_error = settings.gpu_memory or (port.best.shares_a_switch and gbps < FAR_TOO_SLOW * floor / FLOOR)
    return Figure(port, gbps, floor, source, "pass" if gbps >= floor else "error" if is_error else "warn")


def _gpu_link_gbps(results: PairResults, port: Port) -> float | None:
    records = results.nodes[port.node]
    gpu, cards = records.gpu(port.rail), records.inventory.cards if records.inventory else {}
    if not (card := cards.get(gpu.uuid or "") if gpu else None) or card.c2c or tables.model(card.model).grace:
        return None
    return (
        PCIE_PAYLOAD * 2.0**card.pcie_generation * card.pcie_width if card.pcie_generation and card.pcie_width else None
    )


def _latency(port: Port, settings: Settings) -> Figure:
    microseconds = min(trial.latency_us for trial in port.trials)
    if limit := settings.max_latency_us:
        return Figure(
            port, microseconds, limit, "checks.rdma.max_latency_us", "pass" if microseconds <= limit else "fail"
        )
    if not port.best.capacity_gbps or not (limit := MAX_LATENCY_US.get(port.best.kind)):
        return Figure(port, microseconds, None, "", "skip")
    return Figure(port, microseconds, limit, tables.DEFAULT_SOURCE, "pass" if microseconds <= limit else "warn")


def proven_rails(results: PairResults) -> set[tuple[str, int]]:
    """A port with a lower rate or a slower PCIe link than its peers reaches its own floor, which proves nothing."""
    places, highest = results.places["adapters"], defaultdict[object, float](float)
    figures = [figure for figure in of(results).host if figure.port.node in places]
    for port in (figure.port for figure in figures):
        key = places[port.node].kind, port.rail
        highest[key] = max(highest[key], port.best.capacity_gbps or 0)
    has_site_floor = bool(results.config.settings_of(NAME, Settings).min_gbps)
    is_proven: dict[tuple[str, int], bool] = {}
    for (node, rail, *_), gbps, _, _, status in figures:
        is_fast = status == "pass" and (has_site_floor or gbps >= FLOOR * highest[places[node].kind, rail])
        is_proven[node, rail] = is_proven.get((node, rail), True) and is_fast
    return {key for key, proven in is_proven.items() if proven}


def settled_nodes(results: PairResults) -> set[str]:
    floors, proven = of(results), proven_rails(results)
    doubted = {f.port.node for f in (*floors.gpu, *floors.latency) if f.status not in ("pass", "skip")}
    rails = ((node, place.rails) for node, place in results.places["adapters"].items() if node not in doubted)
    return {node for node, count in rails if all((node, rail) in proven for rail in range(count))}
