"""Drain the nodes that failed in a stored run. Needs Slurm's commands and an administrator's rights."""

import argparse
import contextlib
import re
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gpu_probe import _library
from gpu_probe._checks.health.kernel_log import PastEvent
from gpu_probe._cli import options, output
from gpu_probe._judge import UNKNOWN_CHECK, waivers
from gpu_probe._model.config import Config
from gpu_probe._model.errors import SetupError, UsageError
from gpu_probe._model.overrides import overlay
from gpu_probe._model.records import decoded
from gpu_probe._model.report import Report, Retest
from gpu_probe._parsers.host_names import matching_names
from gpu_probe._repair import draining, reasons
from gpu_probe._repair.drain_rules import RECENT_SECONDS, Choice, DrainRules
from gpu_probe._repair.memory import Memory
from gpu_probe._report import words
from gpu_probe._slurm import scontrol
from gpu_probe._store.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dirs", nargs="*", type=Path, metavar="RUN_DIR", help="the run, then its retests")
    parser.add_argument("--dry-run", action="store_true", help="show what would be drained, and change nothing")
    parser.add_argument(
        "--max-share",
        default="10%",
        metavar="PERCENT",
        help="most nodes to keep drained, as a share of the cluster (default 10%%)",
    )
    parser.add_argument("--state", type=Path, metavar="FILE", help="remember errors and kernel events between runs")
    parser.add_argument("--exit-code", action="store_true", help="exit 1 if the run takes a node out of service")
    parser.add_argument("--check", action="store_true", help="only check the options and the right to drain")
    parser.add_argument("--force", action="store_true", help="act on a drill or a rehearsal too")
    options.add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    share = _share(arguments.max_share)
    if arguments.check:
        waivers.validate(overlay(Config(), *options.settings(arguments)))
        draining.refuse_without_rights()
        output.say("This user may drain nodes.")
        return 0
    if not arguments.run_dirs:
        raise UsageError("name a run folder, or give --check")
    report, config = _library.judge_stored(arguments.run_dirs, *options.settings(arguments))
    for finding in (finding for finding in report.findings if finding.code == UNKNOWN_CHECK.name):
        output.say(f"No node is drained for {finding.check}. {finding.message} {finding.action}")
    memory = Memory(arguments.state)
    if (config.drain.repeats or 0) > 1 and not memory.is_kept:
        output.say("Errors that repeat are not counted, because that needs a --state file that can be read.")
    rules = DrainRules(RunFolder(arguments.run_dirs[0]).current(), report, config, memory)
    chosen = rules.choose()
    in_slurm: dict[str, str] = {}

    def is_dealt_with(event: PastEvent) -> bool:
        if arguments.dry_run:  # It must not use up a fresh event, nor save old ones for the day when DRAIN is set.
            return event.age > RECENT_SECONDS
        # A node that is out of service for another reason will be resumed by someone who knows nothing of the event.
        return any(
            reason == chosen[node].reason or reasons.names_code(reason, event.finding.code)
            for node, reason in in_slurm.items()
        )

    try:
        in_slurm = _drain(chosen, report, share, arguments) if chosen else {}
    finally:
        rules.remember(is_dealt_with)
    if not in_slurm:
        output.say("Nothing to drain: the [drain] settings select no node of this run.")
    return int(bool(in_slurm) and arguments.exit_code)


def _drain(chosen: Mapping[str, Choice], report: Report, share: float, arguments: argparse.Namespace) -> dict[str, str]:
    """Returns Slurm's reason for each chosen node that is now out of service, or would be without --dry-run."""
    _refuse_if_retested(report)
    if (report.rehearsal or report.drill) and not arguments.force:
        raise SetupError(
            f"not draining on a {'drill' if report.drill else 'rehearsal'}", "Use --force to drain anyway."
        )
    states = scontrol.states()
    slurm_names = matching_names(report.nodes, states)
    run_names = {slurm_names.get(node, node): node for node in chosen}
    chosen = {node: chosen[name] for node, name in run_names.items()}
    # Only names that Slurm has listed are passed to scontrol, which would read "ALL" or "n[1-9]" as many nodes.
    unknown = [node for node in chosen if node not in states]
    unfit = [n for n, choice in chosen.items() if n in states and (states[n].has_gpus or not choice.lacks_only_gpus)]
    for node in (node for node in unfit if states[node].reason):
        output.say(f"Left {node} as it is ({states[node].state}): {states[node].reason}")
    if to_drain := {node: chosen[node].reason for node in unfit if not states[node].reason}:
        draining.refuse_too_many(states, len(to_drain), share)
        for node, reason in to_drain.items() if arguments.dry_run else ():
            output.say(f"Would drain {node}: {reason}")
        if not arguments.dry_run:
            draining.drain(to_drain, share, output.say)
    if unknown:
        raise SetupError(f"Slurm has no node {words.in_short(unknown)}", "Is this run from another cluster?")
    return {run_names[node]: states[node].reason or chosen[node].reason for node in unfit}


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
