"""Run the whole job on this machine: node checks, fabric, training, report."""

import argparse

from gpu_probe import _library
from gpu_probe._cli import options, stage
from gpu_probe._model.report import exit_code


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)


def run(arguments: argparse.Namespace) -> int:
    attempt, storage_error = _library.run_all_stages(options.config(arguments), arguments.out)
    report = stage.conclude_run(attempt, arguments.format)
    return stage.unless_stopped_early(exit_code(report.verdict, report.strict), storage_error)
