"""What the commands that measure have in common."""

import argparse
import logging
import sys
from collections.abc import Sequence

from gpu_probe import _judge, _report
from gpu_probe._commands import options, progress
from gpu_probe._engine import planning, stages
from gpu_probe._engine.run_folder import Attempt
from gpu_probe._records import Finding, Report, Stage, exit_code
from gpu_probe._system import host

log = logging.getLogger(__name__)


def run_alone(stage: Stage, arguments: argparse.Namespace) -> int:
    """Runs this node's part of one stage, and exits on its own records."""
    node, launch = host.node_name(), planning.this_launch()
    plan = planning.enter(options.run_folder(arguments, launch.attempt), stage, options.settings(arguments), launch)
    if node not in plan.roster.nodes:
        log.error(
            "%s: this node is left out, as it has not passed the earlier stages in %s", stage, plan.attempt.folder.path
        )
        return exit_code("incomplete", plan.config.strict)
    return conclude_own_part(plan.attempt, stage, arguments, stages.run_stage(plan))


def conclude_own_part(
    attempt: Attempt, stage: Stage, arguments: argparse.Namespace, told: Sequence[Finding] = ()
) -> int:
    node = host.node_name()
    run = attempt.load(node)
    report = _judge.judge(run, [stage], [node], told)
    if attempt.manifest.nodes == (node,):
        _report.store(_judge.judge(run), attempt.folder.path)
    show(report, attempt, arguments.format)
    return exit_code(report.verdict, report.strict or bool(arguments.strict))


def conclude_run(attempt: Attempt, form: str) -> Report:
    """Judges the whole run, and leaves the reports in its folder."""
    report = _judge.judge(attempt.load())
    try:
        _report.store(report, attempt.folder.path)
    finally:
        show(report, attempt, form)
    return report


def show(report: Report, attempt: Attempt, form: str) -> None:
    progress.pause()
    sys.stdout.write(_report.FORMATS[form](report, attempt.folder.path))
    sys.stdout.flush()
