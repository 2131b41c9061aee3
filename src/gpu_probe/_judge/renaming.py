"""Renames a run's nodes to the form of their names that another run uses, such as short or fully qualified."""

from collections.abc import Iterable, Mapping

from msgspec.structs import replace

from gpu_probe._model.records import Finding
from gpu_probe._model.report import Report
from gpu_probe._parsers.host_names import matching_names


def renamed(report: Report, known: Iterable[str]) -> Report:
    if not (new_names := matching_names(report.nodes, known)):
        return report
    return replace(
        report,
        nodes=tuple(new_names.get(node, node) for node in report.nodes),
        findings=tuple(renamed_finding(finding, new_names) for finding in report.findings),
        machines=tuple(replace(machine, node=new_names.get(machine.node, machine.node)) for machine in report.machines),
        links=tuple(replace(link, nodes=renamed_pair(link.nodes, new_names)) for link in report.links),
    )


def renamed_finding(finding: Finding, new_names: Mapping[str, str]) -> Finding:
    suspects = tuple(new_names.get(node, node) for node in finding.suspects)
    return replace(finding, node=finding.node and new_names.get(finding.node, finding.node), suspects=suspects)


def renamed_pair(pair: tuple[str, str], new_names: Mapping[str, str]) -> tuple[str, str]:
    return new_names.get(pair[0], pair[0]), new_names.get(pair[1], pair[1])
