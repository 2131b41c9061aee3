"""Builds the HTML page's curves from the records of the nodes that have problems, and of a sample of the others."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import msgspec

from gpu_probe._checks.compute import burn
from gpu_probe._checks.fabric import all_nodes, links, node_bandwidth, peer_copies
from gpu_probe._checks.health import columns, telemetry
from gpu_probe._checks.tools import nccl_tests
from gpu_probe._checks.training import train, training_run
from gpu_probe._checks.training.llm import readings as llm
from gpu_probe._checks.training.llm import summary as llm_summary
from gpu_probe._model.report import Report
from gpu_probe._model.traffic import Traffic
from gpu_probe._report import charts, tables
from gpu_probe._report.charts import Chart, Curve
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._store.run_folder import Attempt

T = TypeVar("T")

_MAX_NAMED, _MAX_OTHERS = 8, 12
_UNDER_LOAD = {"power_w": "Power, W", "temperature_c": "Temperature, C", "sm_clock_mhz": "SM clock, MHz"}
_DURING_LLM = {
    "llm tokens": "Tokens/s of each GPU",
    "llm loss": "Loss",
    **{f"llm {field}": _UNDER_LOAD[field] for field in ("power_w", "temperature_c")},
}
_BY_SIZE = {
    nccl_tests.CHECK.name: "nccl-tests",
    node_bandwidth.CHECK.name: "Within a node",
    links.CHECK.name: "Each rail",
    all_nodes.CHECK.name: "Across all nodes",
}


class Figures(NamedTuple):
    nodes: list[str]
    burn: list[Chart]
    by_size: list[Chart]
    loss: list[Chart]
    llm: list[Chart]
    copies: tables.Matrix | None


def gather(report: Report, attempts: Sequence[Attempt]) -> Figures:
    """Takes each node's curves from the last of `attempts` that has them."""
    alarms = [finding for finding in report.findings if finding.is_alarm and finding.node]
    named = list(dict.fromkeys(f.node or "" for f in sorted(alarms, key=lambda finding: finding.status != "fail")))
    others = sorted(set(report.nodes) - set(named), key={node: at for at, node in enumerate(report.nodes)}.__getitem__)
    nodes = [*named[:_MAX_NAMED], *others[:: math.ceil(len(others) / _MAX_OTHERS) or 1]]
    by_name: dict[str, list[Curve]] = defaultdict(list)
    copies, runs = None, [attempt.load(*nodes) for attempt in attempts]
    for node in nodes:
        latest = {stage: stored for run in runs for (stage, owner), stored in run.records.items() if owner == node}
        at_fault = {(f.check, f.gpu.uuid if f.gpu else None) for f in alarms if f.node == node}
        for records in (NodeRecords(node, stored) for stored in latest.values()):
            for source in (_burn, _by_size, _loss, _llm):
                for name, curve in source(records, at_fault):
                    by_name[name].append(curve)
            copies = copies or _copies(records)

    def drawn(titles: dict[str, str], x_label: str, by_size: bool = False) -> list[Chart]:
        return [c for name, title in titles.items() if (c := charts.curves(title, x_label, by_name[name], by_size))]

    sizes = drawn({name: f"{title}, GB/s" for name, title in _BY_SIZE.items()}, "size", by_size=True)
    loss = drawn({"loss": "Loss of each rank"}, "step")
    return Figures(nodes, drawn(_UNDER_LOAD, "seconds"), sizes, loss, drawn(_DURING_LLM, "seconds"), copies)


def _readings(records: NodeRecords, check: str, local_rank: int | None, layout: type[T]) -> list[T]:
    """Returns the readings, or none if they cannot be decoded. The findings already report that."""
    with contextlib.suppress(msgspec.ValidationError):
        return [reading.decoded(layout) for reading in records.readings.get((check, local_rank), ())]
    return []


_AtFault = set[tuple[str, str | None]]
"""Each entry has the check and the GPU's UUID."""


def _burn(records: NodeRecords, at_fault: _AtFault) -> Iterator[tuple[str, Curve]]:
    return _telemetry(records, at_fault, burn.CHECK.name, "gpu-burn")


def _llm(records: NodeRecords, at_fault: _AtFault) -> Iterator[tuple[str, Curve]]:
    for local_rank in range(records.devices.local_size):
        stored = _readings(records, llm.NAME, local_rank, llm.Progress)
        if not stored or not (plan := stored[0].plan) or not (windows := llm_summary.windows_of(stored)):
            continue
        gpu, tokens = records.gpu(local_rank), plan.shape.tokens * plan.ranks_per_gpu
        label = f"{records.node}, local rank {local_rank}" * ((llm.NAME, gpu and gpu.uuid) in at_fault)
        yield "llm tokens", Curve([(window.ended, tokens / window.median) for window in windows[1:]], label)
        yield "llm loss", Curve([(window.ended, window.loss) for window in windows if window.loss is not None], label)
    for field, curve in _telemetry(records, at_fault, llm.NAME):
        yield f"llm {field}", curve


def _telemetry(records: NodeRecords, at_fault: _AtFault, *names: str) -> Iterator[tuple[str, Curve]]:
    """Yields each GPU's curves during the first of the named loads that was sampled."""
    windows = _readings(records, telemetry.CHECK.name, None, telemetry.Window)
    loads = ([window for window in windows if window.load == load] for load in names)
    burning = next(filter(None, loads), [])
    times = [moment for window in burning for moment in window.times]
    for position, section in enumerate(windows[0].thresholds if times else ()):
        is_named = any(uuid and uuid == section.gpu.uuid for _, uuid in at_fault)
        for field in _UNDER_LOAD:
            try:
                samples = zip(times, columns.column(telemetry.tables(burning, position), field), strict=False)
            except msgspec.ValidationError:
                continue
            points = [(at - times[0], value) for at, value in samples if value is not None]
            yield field, Curve(points, f"{records.node} GPU {section.gpu.label}" * is_named)


def _by_size(records: NodeRecords, at_fault: _AtFault) -> Iterator[tuple[str, Curve]]:
    for run in _readings(records, check := nccl_tests.CHECK.name, None, nccl_tests.AllReduce):
        points = [
            (row.size_bytes, row.busbw) for row in run.output.rows if row.size_bytes > 0 and row.busbw is not None
        ]
        yield check, Curve(points, records.node * ((check, None) in at_fault))
    for check in (node_bandwidth.CHECK.name, links.CHECK.name, all_nodes.CHECK.name):
        for local_rank in range(records.devices.local_size):
            gpu = records.gpu(local_rank)
            is_named = bool(at_fault & {(check, None), (check, gpu and gpu.uuid)})
            label = records.node + f" rail {local_rank}" * (check == links.CHECK.name)
            for traffic in [traffic for traffic in _readings(records, check, local_rank, Traffic) if traffic.timings][
                -1:
            ]:
                yield (
                    check,
                    Curve([(t.size_bytes, t.bus_gbps(traffic.ranks)) for t in traffic.timings], label * is_named),
                )


def _loss(records: NodeRecords, at_fault: _AtFault) -> Iterator[tuple[str, Curve]]:
    for local_rank in range(records.devices.local_size):
        readings = _readings(records, train.CHECK.name, local_rank, training_run.Steps)
        losses = enumerate((loss for steps in readings for loss in steps.losses), 1)
        gpu = records.gpu(local_rank)
        label = f"{records.node}, local rank {local_rank}" * ((train.CHECK.name, gpu and gpu.uuid) in at_fault)
        yield "loss", Curve([(at * readings[0].stride, loss) for at, loss in losses if loss is not None], label)


def _copies(records: NodeRecords) -> tables.Matrix | None:
    copies = [copy for traffic in _readings(records, peer_copies.CHECK.name, None, Traffic) for copy in traffic.copies]
    rates = {
        (copy.source, copy.target): None if copy.example else max(filter(None, copy.gbps), default=None)
        for copy in copies
    }
    labels = [gpu.label for gpu in records.devices.gpus]
    return tables.matrix(f"Copies between the GPUs of {records.node}, from row to column", labels, rates)
