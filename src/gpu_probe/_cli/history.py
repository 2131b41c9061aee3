"""Show trends and repeatedly failing nodes across the runs in a results folder. Needs no GPU and no torch."""

import argparse
from pathlib import Path

from gpu_probe import _checks
from gpu_probe._cli import output
from gpu_probe._model.errors import UsageError
from gpu_probe._parsers.host_names import matching_names
from gpu_probe._report import as_json, words
from gpu_probe._store.results_folder import runs_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results_dir", type=Path, metavar="RESULTS_DIR", help="the folder that holds the run folders")
    parser.add_argument("--format", choices=("text", "json", "prometheus"), default="text", type=str.lower)
    output.add_option(parser)


def run(arguments: argparse.Namespace) -> int:
    from gpu_probe._history import formats, index, trends

    runs, left_out = runs_in(arguments.results_dir)
    without_drills = [run for run in runs if not run.manifest.drill]
    chosen = [run for run in without_drills if not run.manifest.config.rehearsal] or without_drills
    if not chosen:
        why = next(iter(left_out), "drills do not count" if runs else "none is directly under it")
        raise UsageError(f"{arguments.results_dir} holds no run folder that can be used: {why}")
    if others := len(runs) - len(chosen):
        left_out.append(f"{words.count(others, 'run')} as a drill or a rehearsal")

    unknown = {name for run in chosen for name in run.manifest.checks if not _checks.find(name, run.manifest.config)}
    left_out += (f"the results of {name}: no plug-in that is installed here has this check" for name in sorted(unknown))

    names = {node for run in chosen for node in run.manifest.nodes}
    full = {name for name in names if "." in name}
    collected, short_forms = trends.Trends(), matching_names(full, names - full)
    for attempt in chosen:
        collected.add(index.renamed(index.summarize(attempt), short_forms))
    index.forget_removed_runs(arguments.results_dir)
    history = collected.history(chosen[0].manifest.config.rehearsal, list(map(words.printable, left_out)))
    render = {"text": formats.as_text, "prometheus": formats.as_prometheus}.get(arguments.format)
    output.show(render(history) if render else [as_json.pretty(history)], arguments.output)
    return 0
