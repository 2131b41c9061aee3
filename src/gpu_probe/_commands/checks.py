"""List the checks, or the codes of their findings."""

import argparse
import json

from gpu_probe import _checks, _explain, _judge
from gpu_probe._checks import CHECKS
from gpu_probe._judge import catalogue


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("text", "json"), default="text", type=str.lower)
    parser.add_argument("--codes", action="store_true", help="list the findings' codes, with meaning and action")


def run(arguments: argparse.Namespace) -> int:
    if arguments.codes:
        return _list_codes(arguments.format)
    rows = [{"name": c.name, "stage": c.stage, "level": c.level, "proves": c.proves} for c in CHECKS.values()]
    if arguments.format == "json":
        print(json.dumps({"checks": rows}, indent=2))
    else:
        for row in [{column: column.upper() for column in rows[0]}, *rows]:
            print("{name:<17}{stage:<8}{level:<10}{proves}".format(**row))
    return 0


def _list_codes(form: str) -> int:
    codes = catalogue.codes_in(_checks, _judge, _explain).values()
    if form == "json":
        rows = [{"code": code.name, "meaning": code.meaning, "action": code.action} for code in codes]
        print(json.dumps({"codes": rows}, indent=2))
    else:
        for code in codes:
            print(f"{code.name}\n    {code.meaning}" + f"\n    Do: {code.action}" * bool(code.action))
    return 0
