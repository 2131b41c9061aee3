"""Gives one run's nodes the names that they have in another."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpu_probe._model.records import Finding
from gpu_probe._model.report import Report
from gpu_probe._parsers.host_names import respelt


def renamed(report: Report, known: Iterable[str]) -> Report:
    if not (forms := respelt(report.nodes, known)):
        return report
    return replace(
        report,
        nodes=tuple(forms.get(node, node) for node in report.nodes),
        findings=tuple(renamed_finding(finding, forms) for finding in report.findings),
        machines=tuple(replace(each, node=forms.get(each.node, each.node)) for each in report.machines),
        links=tuple(replace(link, nodes=renamed_pair(link.nodes, forms)) for link in report.links),
    )


def renamed_finding(finding: Finding, forms: Mapping[str, str]) -> Finding:
    suspects = tuple(forms.get(node, node) for node in finding.suspects)
    return replace(finding, node=finding.node and forms.get(finding.node, finding.node), suspects=suspects)


def renamed_pair(pair: tuple[str, str], forms: Mapping[str, str]) -> tuple[str, str]:
    return forms.get(pair[0], pair[0]), forms.get(pair[1], pair[1])
