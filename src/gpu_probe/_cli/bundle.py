"""Pack one node's findings, serial numbers, readings and logs for a vendor. Other nodes appear only as figures."""

import argparse
from pathlib import Path

from gpu_probe import _library
from gpu_probe._cli import options, output
from gpu_probe._model.errors import UsageError
from gpu_probe._parsers.host_names import as_known_names
from gpu_probe._report import words
from gpu_probe._report.bundle import archive
from gpu_probe._store.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_folders(parser)
    parser.add_argument("--node", required=True, metavar="NAME")
    parser.add_argument("--output", required=True, type=Path, metavar="FILE", help="a .tar.gz, or a .zip")
    options.add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    report, config = _library.judge_stored(arguments.run_dirs, *options.settings(arguments))
    [node] = as_known_names([arguments.node], report.nodes)
    if node not in report.nodes:
        raise UsageError(f"{node[:100]!r} is not a node of this run, which has {words.in_short(report.nodes)}")
    attempts = [RunFolder(path).current() for path in arguments.run_dirs]
    as_zip = arguments.output.suffix.lower() == ".zip"
    output.show([archive.packed(report, config, attempts, node, as_zip)], arguments.output)
    return 0
