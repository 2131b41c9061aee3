"""Renders sets of nodes as Slurm host lists. Suspects and partly tested nodes are in none of them."""

from gpu_probe._judge.verdicts import nodes_that_are
from gpu_probe._model.report import Report
from gpu_probe._report.words import folded


def render_bad(report: Report) -> str:
    return _line(nodes_that_are(report, "bad"))


def render_good(report: Report) -> str:
    return _line(nodes_that_are(report, "pass", "warn"))


def render_awaiting_repair(report: Report) -> str:
    return _line(nodes_that_are(report, "awaiting-repair"))


def _line(nodes: list[str]) -> str:
    return f"{folded(nodes)}\n" if nodes else ""
