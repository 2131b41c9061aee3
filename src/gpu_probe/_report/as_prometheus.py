"""Renders a file for node_exporter's textfile collector. docs/reports.md lists the metrics."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from gpu_probe._judge.verdicts import node_states
from gpu_probe._model.records import Finding
from gpu_probe._model.report import Report, Verdict
from gpu_probe._report.words import printable
from gpu_probe._rules.speed_keys import key_of


class Metric(NamedTuple):
    name: str
    meaning: str
    labels: Sequence[str]
    values: Mapping[Any, float]
    """The values, keyed by a tuple of label values."""


def render(report: Report) -> list[bytes]:
    problems, lowest = Counter[tuple[str, ...]](), dict[tuple[str, ...], float]()
    for f in report.findings:
        if f.is_alarm or f.waived:
            status = "waived" if f.waived else "suspect" if f.suspects else f.status
            problems.update((node, f.gpu.label if f.gpu else "", f.check, status) for node in f.named or [""])
        if f.speed and f.value is not None and f.limit is not None:
            key = f.node or "", f.check, f.speed, f.unit or ""
            lowest[key] = min(f.value, lowest.get(key, f.value))
    verdicts = {(verdict,): verdict == report.verdict for verdict in get_args(Verdict)}
    kind = "drill" if report.drill else "rehearsal" if report.rehearsal else "real"
    began = {(kind,): datetime.fromisoformat(report.created).timestamp()}
    ends = {use: datetime.fromisoformat(f"{use.expires}T23:59:59+00:00") for use in report.waivers}
    expiries = {
        (u.check or u.code or "", u.nodes or "", u.gpu or "", u.reason): end.timestamp() for u, end in ends.items()
    }
    states = dict.fromkeys(node_states(report).items(), 1)
    metrics = [
        Metric("verdict", "1 for the run's verdict.", ["verdict"], verdicts),
        Metric("run_timestamp_seconds", "When the run began.", ["kind"], began),
        Metric("node_state", "1 for the node's state.", ["node", "state"], states),
        Metric("problems", "Number of findings other than pass or skip.", ["node", "gpu", "check", "status"], problems),
        Metric("lowest_speed", "Lowest speed among the node's GPUs.", ["node", "check", "speed", "unit"], lowest),
        Metric("waiver_expiry_timestamp_seconds", "When a waiver ends.", ["check", "nodes", "gpu", "reason"], expiries),
        *_speeds(report),
    ]
    return exposed(metrics, level=report.level)  # The level separates a hook's series from an acceptance test's.


def _speeds(report: Report) -> list[Metric]:
    lowest: dict[tuple[str, ...], Finding] = {}
    for f in report.findings:
        if f.speed and f.value is not None and not f.suspects:
            gpu = (f.gpu.label, f.gpu.uuid or "") if f.gpu else ("", "")
            place = f.node or "", *gpu, key_of(f), f.unit or ""
            lowest[place] = min(f, lowest.get(place, f), key=lambda finding: finding.value or 0)

    def metric(name: str, meaning: str, field: str) -> Metric:
        values = {place: value for place, f in lowest.items() if (value := getattr(f, field)) is not None}
        return Metric(name, meaning, ["node", "gpu", "uuid", "key", "unit"], values)

    return [
        metric("speed", "A speed of a GPU, of a node or of the whole run.", "value"),
        metric("speed_reference", "The value that is expected of that speed.", "expected"),
        metric("speed_limit", "The value under which that speed gives a warning or fails.", "limit"),
    ]


class _Collected(Collector):
    def __init__(self, metrics: Iterable[Metric], on_all: Mapping[str, str]) -> None:
        self._metrics, self._on_all = metrics, on_all

    def collect(self) -> Iterator[GaugeMetricFamily]:
        for metric in self._metrics:
            labels = [*metric.labels, *self._on_all]
            family = GaugeMetricFamily(f"gpu_probe_{metric.name}", metric.meaning, labels=labels)
            # A repeated series would make node_exporter drop the whole file.
            for own, value in {tuple(map(printable, own)): value for own, value in metric.values.items()}.items():
                family.add_metric([*own, *self._on_all.values()], value)
            yield family


def exposed(metrics: Iterable[Metric], **on_all: str) -> list[bytes]:
    registry = CollectorRegistry()
    registry.register(_Collected(metrics, on_all))
    return [generate_latest(registry)]
