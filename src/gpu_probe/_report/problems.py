"""Folds findings into the things that someone has to do: one for each root cause, however many nodes have it."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe._judge import catalogue
from gpu_probe._judge.verdicts import node_states
from gpu_probe._model.records import BASELINE, Finding, Gpu
from gpu_probe._model.report import Report
from gpu_probe._report.words import severity
from gpu_probe._rules.outcomes import failed_nodes


class Problem(NamedTuple):
    findings: list[Finding]
    """Alike but for their figures and places. The worst is first."""
    effects: list[Finding]
    """What else went wrong on the same GPUs or nodes."""


def problems(findings: Iterable[Finding]) -> list[Problem]:
    """The worst first."""
    found: dict[Hashable, Problem] = defaultdict(lambda: Problem([], []))
    causes: dict[tuple[str, str | None], Hashable] = {}
    """By node and: a GPU, "failed" for its first failure, or "gone" for a lost GPU."""
    alarms = (finding for finding in findings if finding.is_alarm)
    for finding in sorted(alarms, key=lambda finding: (severity(finding), not _is_gone(finding))):
        kind, node = _kind(finding), finding.node or ""
        places = ["gone", _place(finding.gpu), "failed" if finding.status == "error" else None]
        cause = next((causes[node, place] for place in places if node and place and (node, place) in causes), kind)
        if cause != kind and not (_is_gone(finding) and finding.gpu and (node, _place(finding.gpu)) not in causes):
            found[cause].effects.append(finding)
            continue
        found[kind].findings.append(finding)
        for place in (_place(finding.gpu), "failed" * (finding.status == "fail"), "gone" * _is_gone(finding)):
            causes.setdefault((node, place), kind)
    for problem in found.values():
        problem.findings.sort(key=lambda finding: (finding.value or 0) if finding.speed else 0)
    return list(found.values())


def without_plain_passes(report: Report) -> Report:
    """They are nearly all of a fleet's findings, and most of a page has no use for them."""
    return replace(report, findings=tuple(f for f in report.findings if f.status != "pass" or f.check == BASELINE))


def to_exclude(report: Report) -> tuple[list[str], list[str]]:
    """The bad nodes, and others that a job should stay off. None of those if that would be all."""
    in_trouble = failed_nodes(report.findings)
    stand = node_states(report) if in_trouble else {}
    bad = [node for node, standing in stand.items() if standing == "bad"]
    doubted = [node for node, standing in stand.items() if standing != "bad" and node in in_trouble]
    return bad, doubted if len(bad) + len(doubted) < len(report.nodes) else []


def _kind(finding: Finding) -> Hashable:
    return finding.status, finding.check, finding.code, finding.speed, finding.during, finding.suspects


def _is_gone(finding: Finding) -> bool:
    return finding.status == "fail" and catalogue.code_of(finding).gpu_is_gone


def _place(gpu: Gpu | None) -> str | None:
    return (gpu.pci_address or gpu.label) if gpu else None
