"""Drain the nodes that failed in a stored run. Needs Slurm's commands and operator rights."""

import argparse
import contextlib
import math
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gpu_probe import _library
from gpu_probe._cli import options
from gpu_probe._judge import UNKNOWN_CHECK
from gpu_probe._model.errors import SetupError, UsageError
from gpu_probe._model.records import decoded
from gpu_probe._model.report import Report, Retest
from gpu_probe._parsers.host_names import matching_names
from gpu_probe._report import words
from gpu_probe._report.problems import problems
from gpu_probe._slurm import scontrol
from gpu_probe._slurm.scontrol import NodeState

_REASON_PREFIX = "gpu-probe:"
_LONGEST_REASON = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_folders(parser)
    parser.add_argument("--dry-run", action="store_true", help="show what would be drained, and change nothing")
    parser.add_argument(
        "--max-share",
        default="10%",
        metavar="PERCENT",
        help="most nodes to keep drained, as a share of the cluster (default 10%%)",
    )
    parser.add_argument("--force", action="store_true", help="act on a drill or a rehearsal too")
    options.add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    share = _share(arguments.max_share)
    report, _ = _library.judge_stored(arguments.run_dirs, *options.settings(arguments))
    for finding in (finding for finding in report.findings if finding.code == UNKNOWN_CHECK.name):
        _print_line(f"No node is drained for {finding.check}. {finding.message} {finding.action}")
    if not (reasons := _reasons(report)):
        _print_line(f"Nothing to drain: the verdict is {report.verdict}, and no node is named as failed.")
        return 0
    _refuse_if_retested(report)
    if (report.rehearsal or report.drill) and not arguments.force:
        raise SetupError(
            f"not draining on a {'drill' if report.drill else 'rehearsal'}", "Use --force to drain anyway."
        )

    states = scontrol.states()
    slurm_names = matching_names(report.nodes, states)
    reasons = {slurm_names.get(node, node): reason for node, reason in reasons.items()}
    # Only names that Slurm has listed are passed to scontrol, which would read "ALL" or "n[1-9]" as many nodes.
    unknown = [node for node in reasons if node not in states]
    to_drain = [node for node in reasons if node in states and not states[node].reason]
    for node in (node for node in reasons if node in states and states[node].reason):
        _print_line(f"Left {node} as it is ({states[node].state}): {states[node].reason}")
    if to_drain:
        _refuse_too_many(states, len(to_drain), share)
    for node in to_drain:
        if not arguments.dry_run:
            scontrol.drain(node, reasons[node])
        _print_line(f"{'Would drain' if arguments.dry_run else 'Drained'} {node}: {reasons[node]}")
    if to_drain and not arguments.dry_run:
        _count_again(to_drain, share)
    if unknown:
        raise SetupError(f"Slurm has no node {words.in_short(unknown)}", "Is this run from another cluster?")
    return 0


class _SignOff(msgspec.Struct):
    retests: tuple[Retest, ...] = ()


def _refuse_if_retested(report: Report) -> None:
    with contextlib.suppress(OSError, msgspec.ValidationError):
        known = decoded(Path(report.run_folder, "report.json").read_bytes(), _SignOff).retests
        given = {(retest.created, retest.nodes) for retest in report.retests}
        for retest in (retest for retest in known if (retest.created, retest.nodes) not in given):
            raise UsageError(
                f"the report stored with this run has the retest {retest.run_folder}: pass that folder too"
            )


def _share(text: str) -> float:
    """Parses a percentage. A bare number is refused, because 1 could mean 1% or all nodes."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *%", text.strip())) or float(match[1]) > 100:
        raise UsageError(f"bad value for --max-share: {text!r} is not a percentage such as 10%")
    return float(match[1])


def _reasons(report: Report) -> dict[str, str]:
    """Returns the drain reason of each failed node, which names its root cause."""
    reasons: dict[str, str] = {}
    for problem in problems(
        finding for finding in report.findings if finding.status == "fail" and not finding.suspects
    ):
        for finding in (finding for finding in problem.findings if finding.node):
            gpu = f" on {words.in_full(finding.gpu)}" if finding.gpu else ""
            reason = words.printable(f"{_REASON_PREFIX} {finding.check} failed{gpu}: {finding.message}")
            # scontrol strips quotes, and scripts that read sinfo split at "|".
            plain = re.sub(r"[\"'|\\]", " ", reason)
            reasons.setdefault(finding.node or "", textwrap.shorten(plain, _LONGEST_REASON, placeholder=" ..."))
    return reasons


def _refuse_too_many(states: Mapping[str, NodeState], more: int, percent: float) -> None:
    drained = sum(state.reason.startswith(_REASON_PREFIX) for state in states.values())
    allowed = max(1, math.floor(percent * len(states) / 100))
    if drained + more > allowed:
        raise SetupError(
            f"not draining: gpu-probe would have drained {drained + more} of {len(states)} nodes (limit {allowed})",
            "A wrong limit is more likely than so many faults. Read the report, and raise --max-share if it is right.",
        )


def _count_again(drained: list[str], percent: float) -> None:
    """Undoes the drains if the limit is now exceeded. Hooks run on all nodes at once, and may all count too early."""
    states = scontrol.states()
    try:
        _refuse_too_many(states, 0, percent)
    except SetupError:
        for node in (node for node in drained if states[node].reason.startswith(_REASON_PREFIX)):
            scontrol.undrain(node)
            _print_line(f"Undrained {node}, because other nodes were drained at the same time.")
        raise


def _print_line(line: str) -> None:
    print(words.printable(line), flush=True)
