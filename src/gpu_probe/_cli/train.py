"""Train ResNet50 under DDP. Starts torchrun itself; under srun, start one task a node."""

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
    """What `gpu_probe.train` does. With no torchrun above it, it starts one."""
    if arguments.supervisor:
        rank.run(arguments.supervisor)
    if not standalone_rank.under_torchrun():
        return run(arguments)
    journal = standalone_rank.run(arguments.out, options.settings(arguments))
    # One rank speaks and exits for the node, as another's non-zero exit would have torchrun cut it short.
    # Siblings that do not end are stuck waiting for this rank, and then that is just what is needed.
    speaks = not standalone_rank.siblings_have_ended(journal) or os.environ["LOCAL_RANK"] == "0"
    report = _library.judge_this_node(journal.attempt, "train") if speaks else None
    return rank.leave(stage.show_node_report(report, arguments) if report else 0)
