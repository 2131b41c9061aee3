"""Prints the result of a stage or a run, and works out the exit code."""

import argparse
import contextlib
import logging
import os

from gpu_probe import _library, _report
from gpu_probe._cli import options, output
from gpu_probe._engine import judging
from gpu_probe._model.errors import StorageError, StorageStalled
from gpu_probe._model.records import Stage
from gpu_probe._model.report import Report, exit_code
from gpu_probe._platform import host
from gpu_probe._platform.call_timeout import within
from gpu_probe._store.run_folder import Attempt

log = logging.getLogger(__name__)

_SECONDS_FOR_LAST_WORDS = 3


def run_alone(stage: Stage, arguments: argparse.Namespace) -> int:
    """Runs this node's part of one stage. The exit code follows from this node's own records."""
    attempt, report, storage_error = _library.run_stage(stage, *options.settings(arguments), out=arguments.out)
    if not report:
        log.error(
            "%s: this node is left out, because it has not passed the earlier stages in %s", stage, attempt.folder.path
        )
        return exit_code("incomplete", strict=False)
    return unless_stopped_early(show_node_report(report, arguments), storage_error)


def show_node_report(report: Report, arguments: argparse.Namespace) -> int:
    output.show(_report.render(report, arguments.format))
    return exit_code(report.verdict, report.strict or bool(arguments.strict))


def unless_stopped_early(code: int, storage_error: StorageError | None) -> int:
    """Returns the exit code. A run that stopped early cannot pass, but a failure stored before that still counts."""
    if not storage_error:
        return code
    _say_why(storage_error)
    return code or exit_code("incomplete", strict=False)


def tell_of_stall(stall: StorageStalled) -> None:
    """Says why the command ends, unless the output goes to the same storage."""
    with contextlib.suppress(TimeoutError):
        within(_SECONDS_FOR_LAST_WORDS, lambda: _say_why(stall))


def _say_why(error: StorageError | StorageStalled) -> None:
    if os.environ.get("GPU_PROBE_BATCH_JOB"):  # The run folder may be unable to take the news.
        print("@stopped", error.cause, host.node_name(), flush=True)
    log.error("stopped early: %s. %s", error, error.action)


def conclude_run(attempt: Attempt, form: str) -> Report:
    """Judges the whole run, prints its report, and stores the reports in its folder."""
    report = judging.judge(attempt, has_ended=True)
    try:
        _library.try_to_store(report)
    finally:
        output.show(_report.render(report, form))
    return report
