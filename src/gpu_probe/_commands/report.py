"""Judge a stored run. Needs no GPU and no torch."""

import argparse
from pathlib import Path

from msgspec.structs import replace

from gpu_probe import _checks, _judge, _report
from gpu_probe._commands import options, stage
from gpu_probe._config import Config, overlay
from gpu_probe._engine.run_folder import RunFolder
from gpu_probe._errors import UsageError
from gpu_probe._records import exit_code


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", type=Path, metavar="RUN_DIR")
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the report here, not to stdout")
    options.add_judging(parser)


def run(arguments: argparse.Namespace) -> int:
    attempt = RunFolder(arguments.run_dir).current()
    attempt.manifest = replace(attempt.manifest, config=_with_new_limits(attempt.manifest.config, arguments))
    report = _judge.judge(attempt.load())
    if arguments.output:
        try:
            arguments.output.write_text(_report.FORMATS[arguments.format](report, attempt.folder.path), "utf-8")
        except OSError as error:
            raise UsageError(f"cannot write {arguments.output}: {error.strerror}") from None
    else:
        stage.show(report, attempt, arguments.format)
    return exit_code(report.verdict, report.strict)


def _with_new_limits(stored: Config, arguments: argparse.Namespace) -> Config:
    """How the run is judged can change afterwards. What was run cannot."""
    _checks.select(Config(require=options.config(arguments).require))
    given = overlay(stored, *options.settings(arguments))
    return replace(stored, **{name: getattr(given, name) for name in ("limits", "strict", "require", "gpus_per_node")})
