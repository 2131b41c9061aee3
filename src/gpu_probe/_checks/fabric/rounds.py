"""Reads the fabric stage's rounds back out of the nodes' records."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from gpu_probe._checks.fabric import collectives, grading, node_bandwidth
from gpu_probe._checks.fabric.grading import Place
from gpu_probe._checks.fabric.groups import Group, RankResult, has_wrong_collectives, local_group
from gpu_probe._checks.fabric.peer_classes import Build, kinds
from gpu_probe._checks.health.ports import is_named
from gpu_probe._model.check import GroupCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.config import Config, Limits
from gpu_probe._model.records import (
    INVENTORY,
    Alive,
    Began,
    Nic,
    NodeReady,
    Outcome,
    Purpose,
    Reading,
    Record,
    Result,
    RoundDone,
    Transport,
)
from gpu_probe._model.traffic import timing_of
from gpu_probe._rules import node_groups
from gpu_probe._rules.node_records import NodeRecords

PATHS: tuple[Purpose, ...] = ("adapters", "nvlink")
RDMA_KINDS = ("InfiniBand", "RoCE", "EFA")

UNPAIRED = Code(
    "fabric.partner-unknown",
    "The records do not show with which other nodes a result was measured, so its cause cannot be found.",
    "Test the node again, together with known good nodes.",
)

_Key = tuple[str, int, str, int]
"""The node, the round, the check and the local rank."""


class Rounds:
    def __init__(self, config: Config, nodes: Sequence[NodeRecords]) -> None:
        self.config = config
        self.ready_nodes = {records.node: ready for records in nodes for ready in records.all(NodeReady)}
        self.nodes = {records.node: records for records in nodes if records.node in self.ready_nodes}
        self.rounds_done = {
            (round_done.round, node): round_done
            for node, records in self.nodes.items()
            for round_done in records.all(RoundDone)
        }
        self.readings: dict[_Key, list[Reading]] = defaultdict(list)
        self.outcomes: dict[_Key, Outcome] = {}
        for node, records in self.nodes.items():
            for result in (*records.all(Reading), *records.all(Outcome)):
                if result.round is not None and result.local_rank is not None:
                    key = node, result.round, result.check, result.local_rank
                    if isinstance(result, Reading):
                        self.readings[key].append(result)
                    elif isinstance(result, Outcome):
                        self.outcomes[key] = result

    @functools.cached_property
    def fit(self) -> set[str]:
        """The nodes that have no problem of their own."""
        unfit = {node for (_, node), round_done in self.rounds_done.items() if not round_done.fit}
        return {node for node, ready in self.ready_nodes.items() if ready.fit} - unfit

    @functools.cached_property
    def thresholds(self) -> grading.Thresholds:
        if self.config.backend == "gloo":
            return grading.REHEARSED
        return (
            grading.JUDGED if all(ready.timed for ready in self.ready_nodes.values() if ready.fit) else grading.UNTIMED
        )

    @functools.cached_property
    def places(self) -> dict[Purpose, dict[str, Place]]:
        ready_nodes = {node: ready for node, ready in self.ready_nodes.items() if ready.fit}
        joined = Counter(ready.nvlink_domain for ready in ready_nodes.values() if self.config.backend == "nccl")
        kind = kinds({node: self.build(node) for node in ready_nodes})
        places = {node: Place(kind[node], rails=self.nodes[node].devices.local_size) for node in ready_nodes}
        return {
            "adapters": {
                node: places[node]._replace(switch=ready.switch, positions=self.positions(node))
                for node, ready in ready_nodes.items()
            },
            "nvlink": {
                node: places[node]._replace(domain=ready.nvlink_domain)
                for node, ready in ready_nodes.items()
                if ready.nvlink_domain and joined[ready.nvlink_domain] > 1
            },
        }

    def is_partial(self, node: str) -> bool:
        """Returns whether the job has only some of the node's GPUs."""
        return self.nodes[node].devices.local_size < self.all_gpus(node)

    def all_gpus(self, node: str) -> int:
        """Returns the node's number of GPUs, including those of other jobs."""
        records = self.nodes[node]
        return max(len(records.inventory.gpu_inventory.bus) if records.inventory else 0, records.devices.local_size)

    def positions(self, node: str) -> tuple[int | None, ...]:
        records = self.nodes[node]
        return records.inventory.gpu_inventory.positions(records.devices.gpus) if records.inventory else ()

    @functools.cached_property
    def rdma_is_switched_off(self) -> bool:
        """Whether NCCL's variables switch RDMA off on all nodes. On only some nodes, they are a mistake."""
        began = [began for node in self.ready_nodes for began in self.nodes[node].all(Began)]
        return bool(began) and all(record.asks_for_sockets for record in began)

    def limits(self, node: str) -> Limits:
        return node_groups.config_of(self.config, node).limits

    def rdma(self, node: str) -> list[Nic]:
        """Returns the node's RDMA ports that NCCL should use, or only those that the site names."""
        return [] if self.config.uses_tcp or self.rdma_is_switched_off else self.active_rdma(node)

    def active_rdma(self, node: str) -> list[Nic]:
        """Of a port's virtual functions, only the first is listed."""
        named, by_port = self.limits(node).ports, dict[str, Nic]()
        for nic in self.ready_nodes[node].adapters:
            if nic.kind in RDMA_KINDS and (not named or is_named(nic.name, named)):
                by_port.setdefault(nic.physical_port, nic)
        return list(by_port.values())

    def physical_ports(self, node: str, names: Sequence[str]) -> dict[str, float | None]:
        """Returns the ports behind these names, with their rates. Virtual functions share the rate of their port."""
        nics = (self.nics[node].get(name) or Nic(name, "") for name in names)
        return {nic.physical_port: nic.gbps for nic in nics}

    @functools.cached_property
    def nics(self) -> dict[str, dict[str, Nic]]:
        return {node: {nic.name: nic for nic in ready.adapters} for node, ready in self.ready_nodes.items()}

    def transport(self, node: str, path: Purpose) -> Transport:
        """Returns the transport that the node's rails should use. A fallback by NCCL is a separate error."""
        if self.config.backend == "gloo":
            return "gloo"
        return "nvlink" if path == "nvlink" else "rdma" if self.rdma(node) else "socket"

    def has_unique_gpu_model(self, node: str) -> bool:
        models = self.build(node).gpu_models
        return all(self.build(other).gpu_models != models for other in self.ready_nodes if other != node)

    def build(self, node: str) -> Build:
        ready, devices = self.ready_nodes[node], self.nodes[node].devices
        models = frozenset(gpu.name for gpu in devices.gpus)
        return Build(ready.hardware, models, devices.local_size, self.rdma(node) or ready.adapters)

    def intra_node_gbps(self, node: str) -> float | None:
        """Returns the bus bandwidth among the node's own GPUs."""
        timed = timing_of(local_group(node_bandwidth.CHECK, self.nodes[node])[0].seen)
        return max(timed.top_gbps) if timed else None

    def all_node_rounds(self) -> list[int]:
        """Returns the numbers of the rounds in which all nodes were one group."""
        return sorted({number for (number, _), round_done in self.rounds_done.items() if round_done.purpose == "all"})

    def group(self, number: int, check: GroupCheck[Any]) -> tuple[Group, bool]:
        """Returns the round's group of all nodes, and whether every node of it finished the round."""
        rounds_done = {
            node: self.rounds_done[number, node] for node in self.nodes if (number, node) in self.rounds_done
        }
        group = {
            round_done.first_rank + local_rank: self._rank_result(node, number, check, local_rank)
            for node, round_done in rounds_done.items()
            for local_rank in range(self.nodes[node].devices.local_size)
        }
        return group, all(round_done.nodes == len(rounds_done) for round_done in rounds_done.values())

    def wrong_outside_groups(self, check: GroupCheck[Any]) -> dict[str, str]:
        """Returns, by node, an example of the wrong values that were stored for a rank that is in no `group`."""
        examples = {}
        for node, number, _, local_rank in (key for key in self.readings if key[2] == check.name):
            done = self.rounds_done.get((number, node))
            is_in_group = done and done.purpose == "all" and 0 <= local_rank < self.nodes[node].devices.local_size
            if not is_in_group and (example := self._rank_result(node, number, check, local_rank).example):
                examples[node] = example
        return examples

    def _rank_result(self, node: str, number: int, check: GroupCheck[Any], local_rank: int) -> RankResult:
        key = node, number, check.name, local_rank
        return RankResult.of(self.nodes[node], check, local_rank, self.readings.get(key, ()), self.outcomes.get(key))

    def all_finished(self, number: int) -> bool:
        rounds_done = [
            round_done for (round_number, _), round_done in self.rounds_done.items() if round_number == number
        ]
        states = {outcome.state for (_, round_number, _, _), outcome in self.outcomes.items() if round_number == number}
        return bool(rounds_done) and rounds_done[0].nodes == len(rounds_done) and states <= {"done", "skipped"}


def records_for_rounds(stored: Iterable[Record], records: NodeRecords) -> Iterator[Record]:
    """Yields those of a node's records that `Rounds` reads. The records of all nodes must fit into memory."""
    # Wrong values in the node's own collectives can show which of its ranks corrupts a later group.
    whole = (INVENTORY, collectives.CHECK.name) if has_wrong_collectives(records) else (INVENTORY,)
    for record in stored:
        if not isinstance(record, Result):
            if not isinstance(record, Alive):
                yield record
        elif (
            record.round is not None
            or record.check in whole
            or (record.local_rank == 0 and record.check == node_bandwidth.CHECK.name)
            or (record.local_rank is None and isinstance(record, Outcome))
        ):
            yield record
