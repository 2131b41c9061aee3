"""What the commands that judge stored runs have in common."""

import argparse
from pathlib import Path

from gpu_probe import _checks
from gpu_probe._commands import options
from gpu_probe._conclusions import Report
from gpu_probe._config import Config
from gpu_probe._engine import judging
from gpu_probe._engine.run_folder import RunFolder
from gpu_probe._judge import waivers
from gpu_probe._overrides import overlay


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dirs", nargs="+", type=Path, metavar="RUN_DIR", help="the run, then its retests")


def judge(arguments: argparse.Namespace) -> tuple[Report, Config]:
    """By the stored config, with the given one laid over it."""
    first, *later = (RunFolder(path).current() for path in arguments.run_dirs)
    given = options.config(arguments)
    _checks.select(Config(require=given.require))
    waivers.refuse_senseless(given)
    first = judging.by_rules_of(first, overlay(first.manifest.config, *options.settings(arguments)))
    return judging.judge(first, later), first.manifest.config
