"""What the commands that measure have in common."""

import argparse
import logging
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import replace

from gpu_probe import _judge, _report
from gpu_probe._commands import options, output
from gpu_probe._conclusions import Report, exit_code
from gpu_probe._engine import judging, planning, stages
from gpu_probe._engine.run_folder import Attempt
from gpu_probe._errors import StorageTrouble, UsageError
from gpu_probe._records import Finding, Stage
from gpu_probe._system import host

log = logging.getLogger(__name__)


def run_alone(stage: Stage, arguments: argparse.Namespace) -> int:
    """Runs this node's part of one stage, and exits on its own records."""
    launch = planning.this_launch()
    try:
        plan = planning.enter(options.run_folder(arguments, launch.attempt), stage, options.settings(arguments), launch)
    except StorageTrouble as trouble:  # From the start, so the path is wrong.
        raise UsageError(str(trouble)) from None
    if host.node_name() not in plan.roster.nodes:
        log.error(
            "%s: this node is left out, as it has not passed the earlier stages in %s", stage, plan.attempt.folder.path
        )
        return exit_code("incomplete", plan.config.strict)
    try:
        told = stages.run_stage(plan)
    except StorageTrouble as trouble:
        return cut_short(trouble, lambda: conclude_own_part(plan.attempt, stage, arguments))
    return conclude_own_part(plan.attempt, stage, arguments, told)


def cut_short(trouble: StorageTrouble, conclude: Callable[[], int]) -> int:
    """What was stored before is still judged, and a failure in it stands."""
    code = conclude()
    log.error("stopped early: %s. %s", trouble, trouble.action)
    return code or exit_code("incomplete", strict=False)


def conclude_own_part(
    attempt: Attempt, stage: Stage, arguments: argparse.Namespace, told: Sequence[Finding] = ()
) -> int:
    node = host.node_name()
    run = attempt.load(node)
    place = {"run_folder": str(attempt.folder.path)}
    report = replace(_judge.judge(run, [stage], [node], told), **place)
    if attempt.manifest.nodes == (node,):
        try_to_store(replace(_judge.judge(run), **place), _report.BRIEF_FORMATS)
    output.show(_report.render(report, arguments.format))
    return exit_code(report.verdict, report.strict or bool(arguments.strict))


def conclude_run(attempt: Attempt, form: str) -> Report:
    """Judges the whole run, and leaves the reports in its folder."""
    report = judging.judge(attempt)
    shown = _report.render(report, form)
    try:
        try_to_store(report, text=shown if form == "text" else ())
    finally:
        output.show(shown)
    return report


def try_to_store(report: Report, forms: Sequence[str] = _report.STORED_FORMATS, text: Iterable[bytes] = ()) -> None:
    """The verdict does not depend on it, as reports can be made again from the records."""
    try:
        _report.store(report, forms, text)
    except OSError as error:
        log.warning("no report was stored in %s: %s", report.run_folder, error.strerror)
    except UsageError as error:
        log.warning("no report was stored: %s", error)
