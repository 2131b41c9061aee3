"""Judge a stored run, with any retests. Needs no GPU and no torch."""

import argparse
import logging
from pathlib import Path

from gpu_probe import _library, _report
from gpu_probe._cli import options, output
from gpu_probe._engine import judging
from gpu_probe._judge import baseline, waivers
from gpu_probe._model.errors import UsageError
from gpu_probe._model.report import exit_code
from gpu_probe._repair import awaiting
from gpu_probe._slurm.hostlists import expand_hosts
from gpu_probe._store.run_folder import RunFolder

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_folders(parser)
    parser.add_argument("--baseline", type=Path, metavar="RUN_DIR", help="compare speeds with this accepted run")
    parser.add_argument("--store", action="store_true", help="also save text, JSON and HTML in the first run folder")
    options.add_full(parser)
    parser.add_argument("--drained", metavar="LIST", help="ask Slurm which of these nodes are awaiting repair")
    output.add_option(parser)
    options.add_judging(parser, _report.FORMATS)


def run(arguments: argparse.Namespace) -> int:
    accepted = RunFolder(arguments.baseline).current() if arguments.baseline else None
    if accepted and accepted.manifest.drill:
        raise UsageError(f"{arguments.baseline} is a drill, which cannot be a baseline")
    if accepted and accepted.folder.path.resolve() == arguments.run_dirs[0].resolve():
        raise UsageError(f"{arguments.baseline} cannot be its own baseline")
    drained = None if arguments.drained is None else awaiting.reasons_of(expand_hosts(arguments.drained))
    report, config = _library.judge_stored(arguments.run_dirs, *options.settings(arguments), drained=drained)
    if accepted:
        report = baseline.compared(report, judging.judge(accepted), config, waivers.today())
    if arguments.format.endswith("-nodes") and (report.rehearsal or report.drill):
        log.warning("these nodes are from a %s", "drill" if report.drill else "rehearsal, which tests no GPU")
    form = _report.FULL_TEXT if arguments.full and arguments.format == "text" else arguments.format
    try:
        if arguments.store and drained is not None:
            RunFolder(arguments.run_dirs[0]).current().store_drained(drained)
        if arguments.store:
            _report.store(report)
    except OSError as error:
        raise UsageError(f"cannot write into {report.run_folder}: {error.strerror}") from None
    finally:
        output.show(_report.render(report, form), arguments.output)
    return exit_code(report.verdict, report.strict)
