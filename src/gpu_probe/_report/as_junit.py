"""Renders JUnit XML, with a test suite for each node and a test case for each check."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from xml.etree import ElementTree

from gpu_probe._model.records import Finding
from gpu_probe._model.report import Report
from gpu_probe._report import words
from gpu_probe._report.words import printable

_COUNTED = {"failure": "failures", "error": "errors", "skipped": "skipped"}


def render(report: Report) -> list[bytes]:
    by_node: dict[str, dict[str, list[Finding]]] = defaultdict(lambda: defaultdict(list))
    for finding in report.findings:
        by_node[finding.node or "cluster"][finding.check].append(finding)
    root, total = ElementTree.Element("testsuites", name="gpu-probe"), Counter[str]()
    notes = [words.headline(report), *map(words.waiver, report.waivers), *words.retests(report)]
    for node, checks in {"cluster": by_node["cluster"], **by_node}.items():
        suite = ElementTree.SubElement(
            root, "testsuite", name=printable(node), timestamp=printable(report.created[:19])
        )
        counts = Counter(_add_case(suite, check, findings, report.strict) for check, findings in checks.items())
        if node == "cluster":
            ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, notes))
        _count(suite, counts)
        total += counts
    _count(root, total)
    return [ElementTree.tostring(root, "utf-8", xml_declaration=True), b"\n"]


def _add_case(suite: ElementTree.Element, check: str, findings: Sequence[Finding], strict: bool) -> str:
    case = ElementTree.SubElement(suite, "testcase", classname=suite.attrib["name"], name=printable(check))
    statuses = {finding.status for finding in findings}
    notable = [finding for finding in findings if finding.is_alarm or finding.waived]
    if "fail" in statuses or (strict and "warn" in statuses and "error" not in statuses):
        kind = "failure"
    elif "error" in statuses:
        kind = "error"
    elif statuses == {"skip"}:
        kind, notable = "skipped", list(findings)
    else:
        kind = "system-out"
    if notable:
        notable.sort(key=words.severity)
        detail = ElementTree.SubElement(
            case, kind, {"message": printable(notable[0].message)} if kind in _COUNTED else {}
        )
        detail.text = "\n".join(dict.fromkeys(printable(words.in_a_line(finding)) for finding in notable))
    return kind


def _count(element: ElementTree.Element, counts: Counter[str]) -> None:
    element.attrib |= {"tests": str(counts.total()), **{name: str(counts[kind]) for kind, name in _COUNTED.items()}}
