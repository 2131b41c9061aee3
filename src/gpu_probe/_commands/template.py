"""Print the Slurm batch file or a site config."""

import argparse

from gpu_probe._system import host

_TEMPLATES = {"sbatch": "submit_gpu_probe.sbatch", "config": "site.toml"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=_TEMPLATES)


def run(arguments: argparse.Namespace) -> int:
    print(host.asset(_TEMPLATES[arguments.name]).read_text(), end="")
    return 0
