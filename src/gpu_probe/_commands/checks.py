"""List the checks."""

import argparse
import json

from gpu_probe._checks import CHECKS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("text", "json"), default="text", type=str.lower)


def run(arguments: argparse.Namespace) -> int:
    rows = [{"name": c.name, "stage": c.stage, "level": c.level, "proves": c.proves} for c in CHECKS.values()]
    if arguments.format == "json":
        print(json.dumps({"checks": rows}, indent=2))
    else:
        for row in [{column: column.upper() for column in rows[0]}, *rows]:
            print("{name:<17}{stage:<8}{level:<10}{proves}".format(**row))
    return 0
