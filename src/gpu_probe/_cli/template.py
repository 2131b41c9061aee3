"""Print the Slurm batch file, a site config, a script for scheduled runs, or another file that comes with gpu-probe."""

import argparse

from gpu_probe._platform import host

_TEMPLATES = {
    "sbatch": "submit_gpu_probe.sbatch",
    "config": "site.toml",
    "acceptance": "acceptance.sh",
    "scrontab": "acceptance.scrontab",
    "cron": "acceptance.cron",
    "hook": "hook.sh",
    "preflight": "preflight.sh",
    "alerts": "alerts.yml",
    "schema": "report.schema.json",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=_TEMPLATES, type=str.lower)


def run(arguments: argparse.Namespace) -> int:
    print(host.asset(_TEMPLATES[arguments.name]).read_text("utf-8"), end="")
    return 0
