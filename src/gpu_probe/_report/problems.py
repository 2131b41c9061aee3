"""Groups findings into problems to act on: one for each root cause, however many nodes have it."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe._judge import catalogue
from gpu_probe._judge.verdicts import AWAITING_REPAIR, node_states
from gpu_probe._model.records import BASELINE, Finding, Gpu
from gpu_probe._model.report import Report
from gpu_probe._report.words import severity
from gpu_probe._rules.outcomes import failed_nodes

_MOST_NODES_PER_EFFECT = 2


class Problem(NamedTuple):
    findings: list[Finding]
    """Findings that differ only in their values and locations. The worst is first."""
    effects: list[Finding]
    """The other findings on the same GPUs or nodes, which probably have the same cause."""


def problems(findings: Iterable[Finding]) -> list[Problem]:
    """Returns the problems, the worst first."""
    by_kind: dict[Hashable, Problem] = defaultdict(lambda: Problem([], []))
    causes: dict[tuple[str, str | None], Hashable] = {}
    """The key is a node and one of: a GPU, "failed" for the node's first failure, or "gone" for a lost GPU."""
    alarms = [finding for finding in findings if finding.is_alarm]
    nodes_with = Counter(kind for kind, _ in {(_kind(finding), finding.node) for finding in alarms})
    for finding in sorted(alarms, key=lambda finding: (severity(finding), not _is_gone(finding))):
        kind, node = _kind(finding), finding.node or ""
        # What most nodes have without this finding does not explain it, and must not hide it.
        on_the_gpu = causes.get((node, _place(finding.gpu))) if finding.gpu else None
        is_apart = nodes_with[on_the_gpu] > _MOST_NODES_PER_EFFECT * nodes_with[kind]
        places = ["gone", None if is_apart else _place(finding.gpu), "failed" if finding.status == "error" else None]
        cause = next((causes[node, place] for place in places if node and place and (node, place) in causes), kind)
        if cause != kind and not (_is_gone(finding) and finding.gpu and (node, _place(finding.gpu)) not in causes):
            by_kind[cause].effects.append(finding)
            continue
        by_kind[kind].findings.append(finding)
        if is_apart:
            del causes[node, _place(finding.gpu)]
        for place in (_place(finding.gpu), "failed" * (finding.status == "fail"), "gone" * _is_gone(finding)):
            causes.setdefault((node, place), kind)
    for problem in by_kind.values():
        problem.findings.sort(key=lambda finding: (finding.value or 0) if finding.speed else 0)
    return list(by_kind.values())


def without_plain_passes(report: Report) -> Report:
    """Drops ordinary passes. They are nearly all of a cluster's findings, and most of a page does not need them."""
    return replace(report, findings=tuple(f for f in report.findings if f.status != "pass" or f.check == BASELINE))


def to_exclude(report: Report) -> tuple[list[str], list[str]]:
    """Returns the bad nodes, and other nodes that a job should avoid, unless avoiding those would leave none."""
    failed = failed_nodes(f for f in report.findings if f.is_alarm and not catalogue.code_of(f).is_of_the_job)
    states = node_states(report) if failed else {}
    bad = [node for node, state in states.items() if state == "bad"]
    suspects = [node for node, state in states.items() if state != "bad" and node in failed]
    return bad, suspects if len(bad) + len(suspects) < len(report.nodes) else []


def not_tested(report: Report, excluded: Iterable[str]) -> list[str]:
    """Returns the nodes about which the run says nothing, good or bad, unless that holds for all of them."""
    errors = (f for f in report.findings if f.status == "error" and f.code != AWAITING_REPAIR.name)
    nodes = failed_nodes(f for f in errors if catalogue.code_of(f).is_of_the_job) - set(excluded)
    return list(nodes) if len(nodes) < len(report.nodes) else []


def _kind(finding: Finding) -> Hashable:
    traits = tuple(part for part in finding.parts if part.startswith("trait:"))  # Another driver is not another kernel.
    return finding.status, finding.check, finding.code, finding.speed, finding.during, finding.suspects, traits


def _is_gone(finding: Finding) -> bool:
    return finding.status == "fail" and catalogue.code_of(finding).gpu_is_gone


def _place(gpu: Gpu | None) -> str | None:
    return (gpu.pci_address or gpu.label) if gpu else None
