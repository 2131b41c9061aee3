"""Drain the nodes that a stored run has failed. Needs Slurm's programs, and an operator's rights."""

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
from gpu_probe._model.errors import SetupError, UsageError
from gpu_probe._model.records import decoded
from gpu_probe._model.report import Report, Retest
from gpu_probe._parsers.host_names import respelt
from gpu_probe._report import words
from gpu_probe._report.problems import problems
from gpu_probe._slurm import scontrol
from gpu_probe._slurm.scontrol import NodeState

_OURS = "gpu-probe:"
_LONGEST_REASON = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_folders(parser)
    parser.add_argument("--dry-run", action="store_true", help="say what would be drained, and change nothing")
    parser.add_argument("--max-share", default="10%", metavar="PERCENT", help="of the cluster's nodes (default 10%%)")
    parser.add_argument("--force", action="store_true", help="act on a drill or a rehearsal too")
    options.add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    share = _share(arguments.max_share)
    report, _ = _library.judge_stored(arguments.run_dirs, *options.settings(arguments))
    if not (reasons := _reasons(report)):
        _say(f"Nothing to drain: the verdict is {report.verdict}, and no node is named as failed.")
        return 0
    _refuse_if_retested(report)
    if (report.rehearsal or report.drill) and not arguments.force:
        raise SetupError(
            f"not draining on a {'drill' if report.drill else 'rehearsal'}", "--force does so all the same."
        )

    states = scontrol.states()
    forms = respelt(report.nodes, states)
    reasons = {forms.get(node, node): reason for node, reason in reasons.items()}
    # Only a name that Slurm has listed gets to scontrol, which would read "ALL" or "n[1-9]" as many.
    strangers = [node for node in reasons if node not in states]
    due = [node for node in reasons if node in states and not states[node].reason]
    for node in (node for node in reasons if node in states and states[node].reason):
        _say(f"Left {node} as it is ({states[node].state}): {states[node].reason}")
    if due:
        _refuse_too_many(states, len(due), share)
    for node in due:
        if not arguments.dry_run:
            scontrol.drain(node, reasons[node])
        _say(f"{'Would drain' if arguments.dry_run else 'Drained'} {node}: {reasons[node]}")
    if due and not arguments.dry_run:
        _count_again(due, share)
    if strangers:
        raise SetupError(f"Slurm has no node {words.in_short(strangers)}", "Is this run of another cluster?")
    return 0


class _SignOff(msgspec.Struct):
    retests: tuple[Retest, ...] = ()


def _refuse_if_retested(report: Report) -> None:
    with contextlib.suppress(OSError, msgspec.ValidationError):
        known = decoded(Path(report.run_folder, "report.json").read_bytes(), _SignOff).retests
        given = {(retest.created, retest.nodes) for retest in report.retests}
        for retest in (retest for retest in known if (retest.created, retest.nodes) not in given):
            raise UsageError(f"the report stored with this run has the retest {retest.run_folder}: name it too")


def _share(text: str) -> float:
    """A bare number is refused, as 1 could mean 1% or all."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) *%", text.strip())) or float(match[1]) > 100:
        raise UsageError(f"bad value for --max-share: {text!r} is not a percentage such as 10%")
    return float(match[1])


def _reasons(report: Report) -> dict[str, str]:
    """Each failed node's root cause."""
    reasons: dict[str, str] = {}
    for problem in problems(
        finding for finding in report.findings if finding.status == "fail" and not finding.suspects
    ):
        for finding in (finding for finding in problem.findings if finding.node):
            gpu = f" on {words.in_full(finding.gpu)}" if finding.gpu else ""
            reason = words.printable(f"{_OURS} {finding.check} failed{gpu}: {finding.message}")
            # scontrol takes quotes off, and sinfo's readers split at bars.
            plain = re.sub(r"[\"'|\\]", " ", reason)
            reasons.setdefault(finding.node or "", textwrap.shorten(plain, _LONGEST_REASON, placeholder=" ..."))
    return reasons


def _refuse_too_many(states: Mapping[str, NodeState], more: int, percent: float) -> None:
    ours = sum(each.reason.startswith(_OURS) for each in states.values())
    allowed = max(1, math.floor(percent * len(states) / 100))
    if ours + more > allowed:
        raise SetupError(
            f"not draining: gpu-probe would then hold {ours + more} of {len(states)} nodes, and may hold {allowed}",
            "A wrong limit is likelier than so many faults: read the report, then raise --max-share if it is right.",
        )


def _count_again(drained: list[str], percent: float) -> None:
    """Hooks run on all nodes at once, and each may have counted before any other had drained."""
    states = scontrol.states()
    try:
        _refuse_too_many(states, 0, percent)
    except SetupError:
        for node in (node for node in drained if states[node].reason.startswith(_OURS)):
            scontrol.undrain(node)
            _say(f"Gave {node} back, as others were drained at the same moment.")
        raise


def _say(line: str) -> None:
    print(words.printable(line), flush=True)
