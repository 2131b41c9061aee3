"""Print the Slurm batch file, a site config, a script for scheduled runs, or another file that comes with gpu-probe."""

import argparse
from pathlib import Path

from gpu_probe._cli import options
from gpu_probe._model.errors import UsageError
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
    "dashboard": "dashboard.json",
    "schema": "report.schema.json",
}
_PRESETS = {"acceptance": "acceptance.toml"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", choices=_TEMPLATES, type=str.lower)
    of_config = parser.add_argument_group("for `config`")
    source = of_config.add_mutually_exclusive_group()
    source.add_argument("--preset", choices=_PRESETS, type=str.lower, help="print ready-made settings")
    source.add_argument(
        "--from", dest="run_dirs", nargs="+", type=Path, metavar="RUN_DIR", help="learn from a run and its retests"
    )
    of_config.add_argument("--exclude", metavar="LIST", help="with --from: do not learn from these nodes")
    of_config.add_argument("--config", type=Path, metavar="FILE", help="with --from: judge the run by these settings")


def run(arguments: argparse.Namespace) -> int:
    if (arguments.preset or arguments.run_dirs) and arguments.name != "config":
        raise UsageError("--preset and --from are only for `gpu-probe template config`")
    if arguments.run_dirs:
        print(_learned(arguments), end="")
    elif arguments.exclude or arguments.config:
        raise UsageError("--exclude and --config need --from")
    else:
        print(host.asset(_PRESETS.get(arguments.preset) or _TEMPLATES[arguments.name]).read_text("utf-8"), end="")
    return 0


def _learned(arguments: argparse.Namespace) -> str:
    from gpu_probe import _library  # The other templates need none of these, and scripts ask for them often.
    from gpu_probe._history import learning
    from gpu_probe._parsers.host_names import as_known_names
    from gpu_probe._slurm.hostlists import expand_hosts
    from gpu_probe._store.run_folder import RunFolder

    report, _ = _library.judge_stored(arguments.run_dirs, *options.settings(arguments))
    excluded = set(as_known_names(expand_hosts(arguments.exclude), report.nodes)) if arguments.exclude else set()
    return learning.config_from(report, [RunFolder(path).current() for path in arguments.run_dirs], excluded)
