"""Find out why a job died, or judge saved output of the kernel, nvidia-smi and other tools. Needs no torch."""

import argparse
import logging
from datetime import datetime, timedelta

from gpu_probe._cli import options, output
from gpu_probe._model import overrides
from gpu_probe._model.errors import SetupError, UsageError
from gpu_probe._model.report import exit_code
from gpu_probe._report import as_json, as_text
from gpu_probe._slurm import past_jobs

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help="a log, a dump or a folder; - is standard input")
    parser.add_argument("--job", metavar="ID", help="ask Slurm for this job's log, nodes and times")
    parser.add_argument("--since", metavar="TIME", help='leave out older kernel events: "2026-05-12 03:00", or 12h')
    options.add_full(parser)
    options.add_limits(parser)


def run(arguments: argparse.Namespace) -> int:
    from gpu_probe._explain import explain  # Its parsers would slow the start of every other command.

    config, paths = options.config(arguments), arguments.paths
    since = None if arguments.since is None else _time(arguments.since)
    if not paths and arguments.job is None:
        raise UsageError("name a file or a folder, or give --job")
    past = None if arguments.job is None else _look_up(arguments.job, has_paths=bool(paths))
    for path in past.logs if past else ():
        if path.is_file():
            paths = [*paths, str(path)]
        else:
            log.warning("Slurm names the log %s, which is not there", path)
    explanation = explain(paths, config, since, past)
    if arguments.format == "json":
        output.show([as_json.pretty(explanation)])
    else:
        output.show([as_text.render_explanation(explanation, arguments.full).encode(errors="replace")])
    return exit_code(explanation.verdict, config.strict)


def _look_up(job_id: str, has_paths: bool) -> past_jobs.PastJob | None:
    try:
        if past := past_jobs.look_up(job_id):
            return past
        problem = f"Slurm does not know job {job_id}, or has forgotten it"
    except SetupError as error:
        problem = f"cannot ask Slurm about job {job_id} ({error})"
    if not has_paths:
        raise UsageError(f"{problem}: name the job's log instead")
    log.warning("%s, so only the files are read", problem)
    return None


def _time(text: str) -> datetime:
    """Returns a local time with no zone, as the logs have."""
    try:
        if text[-1:].isalpha() and "-" not in text:
            return datetime.now() - timedelta(seconds=overrides.seconds_in(text, "--since"))
        time = datetime.fromisoformat(text.replace("Z", "+00:00"))
        return time.astimezone().replace(tzinfo=None) if time.tzinfo else time
    except (ValueError, OverflowError, UsageError):
        raise UsageError(
            f'bad value for --since: {text[:40]!r} is not a time such as "2026-05-12 03:00" or 12h'
        ) from None
