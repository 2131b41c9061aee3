"""Writes a config from an accepted run: its hardware and versions as the spec, and its speeds as floors."""

import contextlib
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import msgspec

from gpu_probe._checks.health import delivered, drift, spec
from gpu_probe._checks.health.delivered import CRITERIA, Value
from gpu_probe._judge import verdicts
from gpu_probe._model import config_text, versions
from gpu_probe._model.errors import UsageError
from gpu_probe._model.quantities import MEDIAN_DEVIATION
from gpu_probe._model.records import Finding
from gpu_probe._model.report import Report
from gpu_probe._report import words
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.speed_keys import key_of
from gpu_probe._slurm.hostlists import fold_hosts
from gpu_probe._store.run_folder import Attempt

# For each floor: the speed keys or the code of its figures, their unit, and the least margin.
# One run shows how parts differ from each other, but not how they differ from day to day.
_FLOORS = {
    "burn_min_tflops": (("burn",), "TFLOP/s", 0.05),
    "memory_min_gbytes_per_s": (("memory",), "GB/s", 0.05),
    "transfer_min_gbytes_per_s": (("transfer.to-gpu", "transfer.to-host"), "GB/s", 0.15),
    "nccl_min_busbw": (("nccl-tests.ok", "node-bandwidth.all-reduce"), "GB/s", 0.1),
    "rail_min_gbytes_per_s": (("links.rail",), "GB/s", 0.1),
}
_FLOORS_OF_THE_JOB = {"llm_min_mfu": (("llm.mfu",), "%", 0.1)}
_COUNTS = {"pcie_width": "pcie.ok", "nvlinks": "nvlink.ok"}
_DEVIATIONS, _UNDER_THE_LOWEST = 4, 0.98
_RAM_SHOWN, _SAME_RAM = 0.984, 0.015
_OF_THE_HARDWARE = (
    "gpu_model",
    "gpu_count",
    "gpu_memory_gib",
    "pcie_generation",
    "cpu_model",
    "cpu_cores",
    "nic_model",
    "nic_count",
)

_Facts = dict[str, list[Value]]
_Figures = Mapping[str, Sequence[Finding]]


def config_from(report: Report, attempts: Sequence[Attempt], excluded: Collection[str]) -> str:
    """Raises UsageError if the run is no model for others."""
    nodes, doubtful = _accepted_nodes(report, excluded)
    classes = _classes({node: facts for node in nodes if (facts := _facts(node, attempts))})
    if not classes:
        raise UsageError(f"{report.run_folder} has no node stage to learn from")
    figures: dict[str | None, dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in (f for f in report.findings if f.value and not f.is_alarm and not f.waived):
        figures[finding.node][key_of(finding) or finding.code].append(finding)

    lines = [f"# Learned from {words.count(len(nodes), 'node')} of the run {report.attempt}, of {report.created[:10]}."]
    lines += ["# It says what the cluster has, so compare it with what you ordered."]
    lines += [f"# Left out, because of a warning or a waiver: {fold_hosts(doubtful)}"] * bool(doubtful)
    of_the_job = list(_floors(_FLOORS_OF_THE_JOB, [figures[None]]))
    if len(classes) == 1:
        limits = [*_limits(classes[0], figures), *of_the_job]
        lines += ["", "[spec]", *_spec(list(classes[0].values())), "", "[limits]", *limits]
    else:
        lines += ["# The nodes differ in their hardware. Check that each group is meant to be as it is."]
        lines += ["", "[limits]", *of_the_job] * bool(of_the_job)
        for members in classes:
            lines += ["", "[[groups]]", f"nodes = {config_text.as_toml(fold_hosts(members))}"]
            lines += ["[groups.spec]", *_spec(list(members.values()))]
            lines += ["[groups.limits]", *_limits(members, figures)]
    return "".join(f"{words.printable(line)}\n" for line in lines)


def _accepted_nodes(report: Report, excluded: Collection[str]) -> tuple[list[str], list[str]]:
    """Returns the nodes to learn from, and those that passed but are slow or unlike the others."""
    if report.rehearsal or report.drill:
        raise UsageError(f"{report.run_folder} is a {'drill' if report.drill else 'rehearsal'}: learn from a real run")
    passed, others = (
        set(verdicts.nodes_that_are(report, "pass", "warn")),
        [n for n in report.nodes if n not in excluded],
    )
    if not_passed := [node for node in others if node not in passed]:
        nodes = words.in_short(not_passed)
        raise UsageError(f"{nodes} did not pass. Name the retests too, or leave out nodes with --exclude")
    if job_failure := next((f for f in report.findings if f.status == "fail" and not f.named), None):
        raise UsageError(f"the whole run failed {job_failure.check}, so it is no model for other runs")
    odd = (f for f in report.findings if f.waived or (f.is_alarm and (f.limit or f.check == drift.CHECK.name)))
    doubtful = {node for finding in odd for node in finding.named}
    if not (nodes_left := [node for node in others if node not in doubtful]):
        raise UsageError("no node is left to learn from: each is excluded, or has a waiver or a warning about a figure")
    return nodes_left, [node for node in others if node in doubtful]


def _facts(node: str, attempts: Sequence[Attempt]) -> _Facts | None:
    """Takes them from the node's latest test, as it may have been repaired since the first."""
    for attempt in reversed(attempts):
        path = attempt.record_path("node", node)
        records = NodeRecords(node, attempt.read("node", node, [path]) if path.exists() else (), [spec.CHECK])
        records.add_from_other_checks()
        with contextlib.suppress(IndexError, msgspec.ValidationError):
            evidence = records.evidence(attempt.manifest, spec.CHECK, None)
            traits = evidence.readings[0]
            models = Counter(hca.model or "" for hca in delivered.ordered_nics(traits.hardware.hcas, ()))
            usual, ports = [model for model, _ in models.most_common(1)], evidence.config.limits.ports
            return {**delivered.values(traits, evidence.gpu_inventory, usual, ports), "ports": list(ports)}
    return None


def _classes(facts: Mapping[str, _Facts]) -> list[dict[str, _Facts]]:
    by_hardware: dict[object, dict[str, _Facts]] = defaultdict(dict)
    sizes: list[float] = []
    for node, own in facts.items():
        ram = float(own["ram_gib"][0] or 0)  # Equal nodes differ by a few megabytes.
        sizes += [ram] * (not any(math.isclose(ram, size, rel_tol=_SAME_RAM) for size in sizes))
        ram = next(size for size in sizes if math.isclose(ram, size, rel_tol=_SAME_RAM))
        by_hardware[ram, repr([own[key] for key in (*_OF_THE_HARDWARE, "ports")])][node] = own
    return sorted(by_hardware.values(), key=len, reverse=True)


def _spec(members: Sequence[_Facts]) -> Iterator[str]:
    for key, criterion in CRITERIA.items():
        found: list[Any] = list(dict.fromkeys(value for facts in members for value in facts[key]))
        if None in found or (criterion.kind == "version" and not all(map(versions.is_requirement, found))):
            yield f"# {key} could not be read"
        elif criterion.kind == "size":
            yield f"{key} = {round(min(found) / (_RAM_SHOWN if key == 'ram_gib' else 1))}"
        elif criterion.kind == "minimum":
            yield f"{key} = {min(found)}"
        else:
            yield f"{key} = {config_text.as_toml(found if found[1:] else found[0])}"


def _limits(nodes: Mapping[str, _Facts], figures_by_node: Mapping[str | None, _Figures]) -> Iterator[str]:
    members = [figures_by_node[node] for node in nodes]
    if ports := next(iter(nodes.values()))["ports"]:  # They say which NICs the spec is about.
        yield f"ports = {config_text.as_toml(ports)}"
    yield from _floors(_FLOORS, members)
    for setting, code in _COUNTS.items():
        if all(figures.get(code) for figures in members):
            yield f"{setting} = {min(f.value or 0 for figures in members for f in figures[code]):.0f}"


def _floors(floors: Mapping[str, tuple[Sequence[str], str, float]], members: Sequence[_Figures]) -> Iterator[str]:
    for setting, (keys, unit, least_margin) in floors.items():
        by_key = ([f.value or 0 for figures in members for f in figures.get(key, ())] for key in keys)
        if measured := [values for values in by_key if values]:
            floor, values = min((_floor(values, least_margin), values) for values in measured)
            digits = max(0, 2 - math.floor(math.log10(floor)))
            figures = f"{words.count(len(values), 'figure')} of {min(values):.4g} to {max(values):.4g} {unit}"
            yield f"{setting} = {math.floor(floor * 10**digits) / 10**digits:g}  # from {figures}"


def _floor(values: Sequence[float], least_margin: float) -> float:
    median = statistics.median(values)
    deviation = statistics.median(abs(value - median) for value in values) / MEDIAN_DEVIATION
    by_spread = max(median - _DEVIATIONS * deviation, median / 2)
    return min(by_spread, (1 - least_margin) * median, _UNDER_THE_LOWEST * min(values))
