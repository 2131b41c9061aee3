"""Test links and collectives. Under srun, start one task per node; alone, it tests this node's GPUs."""

import argparse

from gpu_probe._cli import options, stage


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)


def run(arguments: argparse.Namespace) -> int:
    return stage.run_alone("fabric", arguments)
