"""Train ResNet50 under DDP. Starts torchrun itself; under srun, start one task per node."""

import argparse
import os

from gpu_probe import _library
from gpu_probe._cli import options, stage
from gpu_probe._engine import rank, standalone_rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)
    parser.add_argument("--supervisor", help=argparse.SUPPRESS)


def run(arguments: argparse.Namespace) -> int:
    return stage.run_alone("train", arguments)


def run_as_rank(arguments: argparse.Namespace) -> int:
    """Implements `gpu_probe.train`. If it is not running under torchrun, it starts torchrun."""
    if arguments.supervisor:
        rank.run(arguments.supervisor)
    if not standalone_rank.under_torchrun():
        return run(arguments)
    journal = standalone_rank.run(arguments.out, options.settings(arguments))
    # One rank reports and sets the exit code, because another rank's non-zero exit would make torchrun kill it.
    # If the other ranks do not end, they are stuck waiting for this one, and torchrun should kill them.
    reports = not standalone_rank.siblings_have_ended(journal) or os.environ["LOCAL_RANK"] == "0"
    report = _library.judge_this_node(journal.attempt, "train") if reports else None
    return rank.leave(stage.show_node_report(report, arguments) if report else 0)
