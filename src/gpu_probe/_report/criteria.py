"""Builds the rows of the sign-off sheet: what was required, what was measured, and the result."""

import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec

from gpu_probe import _checks
from gpu_probe._checks.health import delivered
from gpu_probe._checks.health import spec as spec_check
from gpu_probe._model.config import LIMITS_OF_CHECKS, Limits
from gpu_probe._model.config_text import as_toml
from gpu_probe._model.errors import UsageError
from gpu_probe._model.records import Finding
from gpu_probe._model.report import Report, SpeedKind
from gpu_probe._report import words
from gpu_probe._rules.speeds import rounded
from gpu_probe._slurm.hostlists import expand_hosts

_RESULTS = {"fail": "FAIL", "error": "ERROR", "warn": "WARN", "waived": "WAIVED", "pass": "PASS", "skip": "not checked"}
"""The word for each kind of result, from worst to best."""
_MAX_VALUES, _MAX_ROWS = 3, 200
_LIMIT_KEYS = {f"limits.{key}" for key in Limits.__struct_fields__}
_NOT_COMPARED = "Nothing was compared with it."
_NO_CRITERIA = ("min_percent_of_reference", "xid_history")


class Row(NamedTuple):
    criterion: str
    required: str
    measured: str
    kind: str
    nodes: str = ""
    """The nodes that have this result, unless it is a pass."""

    @property
    def result(self) -> str:
        return _RESULTS[self.kind]


def sections(report: Report, brief: Report, speeds: Mapping[SpeedKind, list[Finding]]) -> dict[str, list[Row]]:
    """`brief` is the report without its plain passes."""
    of_the_spec = [f for f in report.findings if f.check == spec_check.CHECK.name and f.parts]
    rows = {
        "What was ordered": [*_expected_nodes(report), *_of_the_spec(report, of_the_spec)],
        "Speeds and limits": [*_of_speeds(speeds), *_of_limits(report)],
        "Checks": list(_of_checks(brief)),
    }
    return {title: own[:_MAX_ROWS] for title, own in rows.items() if own}


def _outcome(findings: Sequence[Finding]) -> tuple[str, str]:
    """Returns the worst kind of result, and its nodes."""
    notable = [("waived" if f.waived else f.status, f) for f in findings if f.status != "pass"]
    kinds = {kind for kind, _ in notable} | ({"pass"} if len(notable) < len(findings) else set())
    worst = next((kind for kind in _RESULTS if kind in kinds), "skip")
    nodes = {node for kind, f in notable if kind == worst != "skip" for node in f.named}
    return worst, words.in_short(nodes) if nodes else ""


def _expected_nodes(report: Report) -> Iterator[Row]:
    if expected := report.settings.get("expected_nodes"):
        tested = {machine.node for machine in report.machines}
        absent = [node for node in report.nodes if node not in tested]
        required = f"{expected} ({words.count(len(expand_hosts(expected)), 'node')})"
        outcome = ("error", words.in_short(absent)) if absent else ("pass", "")
        yield Row("Nodes", required, f"{words.count(len(tested), 'node')} tested", *outcome)


def _of_the_spec(report: Report, findings: Iterable[Finding]) -> Iterator[Row]:
    by_requirement = defaultdict(list)
    for finding in findings:
        by_requirement[finding.parts[0].partition(":")[2], finding.source or ""].append(finding)
    for key, criterion in delivered.CRITERIA.items():
        label = criterion.label[0].upper() + criterion.label[1:]
        if (wanted := report.settings.get(f"spec.{key}")) and all(own != key for own, _ in by_requirement):
            yield Row(label, f"{key} = {as_toml(wanted)}", _NOT_COMPARED, "skip")
        for source, group in ((source, group) for (own, source), group in by_requirement.items() if own == key):
            nodes = defaultdict(list)
            for finding in sorted(group, key=lambda finding: finding.status == "pass"):
                nodes[finding.message].append(finding.node or "")
            values = [f"{words.in_short(own)}: {message}" for message, own in list(nodes.items())[:_MAX_VALUES]]
            more = f" And {len(nodes) - _MAX_VALUES:,} other values." * (len(nodes) > _MAX_VALUES)
            yield Row(label, source.removeprefix("spec."), " ".join(values) + more, *_outcome(group))


def _of_speeds(speeds: Mapping[SpeedKind, list[Finding]]) -> Iterator[Row]:
    has_several_models = len({model for *_, model in speeds if model}) > 1
    for (check, speed, model), findings in speeds.items():
        name = f"{check}: {speed}" + (f", {model}" if model and has_several_models else "")
        yield _of_figures(name, findings, "At least ")


def _of_limits(report: Report) -> Iterator[Row]:
    """Leaves out the limits of speeds, which are in the rows of those speeds."""
    citing = defaultdict(list)
    for finding in (finding for finding in report.findings if finding.source in _LIMIT_KEYS):
        citing[finding.source].append(finding)
    for field in msgspec.structs.fields(Limits):
        name, value = f"limits.{field.name}", report.settings.get(f"limits.{field.encode_name}")
        findings = [finding for finding in citing[name] if not finding.speed]
        required = "As set for its group" if value is None else as_toml(value)
        if any(finding.value is not None for finding in findings):
            yield _unless_owed(_of_figures(name, findings, ""), field.name, report)
        elif findings:
            met = {f.node for f in findings} - {f.node for f in findings if f.status != "pass"}
            measured = f"Met on {len(met):,} of {words.count(len(report.nodes), 'node')}"
            yield _unless_owed(Row(name, required, measured, *_outcome(findings)), field.name, report)
        elif value is not None and not citing[name] and field.name not in _NO_CRITERIA:
            yield Row(name, required, _NOT_COMPARED, "skip")


def _unless_owed(row: Row, limit: str, report: Report) -> Row:
    """A node for which the limit's check has no result cites no limit, and must not go unnoticed."""
    check = next((check for check, limits in LIMITS_OF_CHECKS.items() if limit in limits), None)
    owed = {entry.nodes for entry in report.coverage if entry.check == check and entry.state == "owed"}
    if not owed or row.kind in ("fail", "error"):
        return row
    nodes = {node for folded in owed for node in _hosts_in(folded, report.nodes)}
    return row._replace(kind="error", nodes=words.in_short(nodes))


def _of_figures(name: str, findings: Sequence[Finding], relation: str) -> Row:
    figures = [finding for finding in findings if finding.value is not None] or findings
    values, unit = [finding.value or 0 for finding in figures], figures[0].unit or ""
    limits = {finding.limit: finding.source for finding in findings if finding.limit is not None}
    sources = "; ".join(list(dict.fromkeys(map(str, limits.values())))[:_MAX_VALUES])
    required = f"{relation}{_span(list(limits))} {unit} ({sources})" if limits else "No limit"
    median = f", median {rounded(statistics.median(values))} of {len(values):,}" * (len(values) > 1)
    kind, nodes = _outcome(findings)
    return Row(name, required, f"{_span(values)} {unit}{median}", kind if limits or kind != "pass" else "skip", nodes)


def _span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys((rounded(min(values)), rounded(max(values)))))


def _hosts_in(folded: str, known: Sequence[str]) -> Sequence[str]:
    try:
        return expand_hosts(folded)
    except UsageError:  # Names that Slurm would not accept are joined by commas, and not folded.
        return [node for node in known if f",{node}," in f",{folded},"]


def _of_checks(brief: Report) -> Iterator[Row]:
    """A check passes only if it has no problem, and owes no result."""
    notable, by_state = defaultdict(list), defaultdict[str, dict[str, set[str]]](lambda: defaultdict(set))
    for finding in (finding for finding in brief.findings if finding.is_alarm or finding.waived):
        notable[finding.check].append(finding)
    hosts = {nodes: _hosts_in(nodes, brief.nodes) for nodes in {entry.nodes for entry in brief.coverage if entry.stage}}
    for entry in (entry for entry in brief.coverage if entry.stage):
        by_state[entry.check][entry.state].update(hosts[entry.nodes])
    is_in_parts = bool(brief.retests) and all(set(retest.nodes) != set(brief.nodes) for retest in brief.retests)
    for name in {**by_state, **notable}:
        covered, owed = by_state[name]["covered"], by_state[name]["owed"]
        kind, nodes = _outcome(notable[name]) if notable[name] else ("pass" if covered else "skip", "")
        if owed and kind not in ("fail", "error"):
            kind, nodes = "error", words.in_short(owed)
        check = _checks.find(name)
        required = check.proves if check else "The site's own command passes." if covered else "No problem is reported."
        measured = (
            f"{len(covered - owed):,} of {words.count(len(brief.nodes), 'node')} tested" if covered or owed else ""
        )
        if measured and is_in_parts and check and (check.is_multi_node or check.stage == "train"):
            measured += ", but not all in one job"
        yield Row(name, required, measured, kind, nodes)
