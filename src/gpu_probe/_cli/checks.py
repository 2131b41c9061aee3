"""List the checks, or the codes of their findings."""

import argparse
import json
import logging

from gpu_probe import _checks, _explain, _judge, _rules
from gpu_probe._cli import options
from gpu_probe._judge import catalogue

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", choices=("text", "json"), default="text", type=str.lower)
    parser.add_argument("--codes", action="store_true", help="list the findings' codes, with meaning and action")
    options.add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    for why in _checks.plugins.failures().values():
        log.warning("%s", why)
    if arguments.codes:
        return _list_codes(arguments.format)
    config = options.config(arguments)
    _checks.refuse_bad_settings(config)
    checks = _checks.known(config).values()
    rows = [{"name": c.name, "stage": c.stage, "level": c.level, "proves": c.proves} for c in checks]
    if arguments.format == "json":
        print(json.dumps({"checks": rows}, indent=2))
    else:
        for row in [{column: column.upper() for column in rows[0]}, *rows]:
            print("{name:<16} {stage:<8}{level:<10}{proves}".format(**row))
    return 0


def _list_codes(form: str) -> int:
    codes = (catalogue.codes_in(_checks, _rules, _judge, _explain) | catalogue.of_plugins()).values()
    if form == "json":
        rows = [{"code": code.name, "meaning": code.meaning, "action": code.action} for code in codes]
        print(json.dumps({"codes": rows}, indent=2))
    else:
        for code in codes:
            print(f"{code.name}\n    {code.meaning}" + f"\n    Do: {code.action}" * bool(code.action))
    return 0
