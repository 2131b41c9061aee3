"""Remove old run folders."""

import argparse
import shutil
from datetime import datetime, timedelta, timezone
from pathlib import Path

from gpu_probe._model.errors import UsageError
from gpu_probe._report.words import printable
from gpu_probe._store.results_folder import foreign_files, runs_in


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("results_dir", type=Path, metavar="RESULTS_DIR")
    parser.add_argument("--keep-days", type=int, required=True, metavar="N", help="remove runs older than N days")
    parser.add_argument("--dry-run", action="store_true", help="show what would be removed, and change nothing")


def run(arguments: argparse.Namespace) -> int:
    if not 1 <= arguments.keep_days <= 100_000:
        raise UsageError("--keep-days must be 1 to 100000")
    oldest = datetime.now(timezone.utc) - timedelta(days=arguments.keep_days)
    runs, _ = runs_in(arguments.results_dir)
    newest = ([run for run in runs if not run.manifest.drill] or runs)[-1:]  # The newest run is always kept.
    for attempt in (run for run in runs if run not in newest):
        folder = attempt.folder.path
        if datetime.fromisoformat(attempt.manifest.created) >= oldest or folder.is_symlink():
            continue
        if foreign := foreign_files(folder):
            print(printable(f"Kept {folder}, because it also contains {min(foreign)}"))
            continue
        if not arguments.dry_run:
            shutil.rmtree(folder)
        print(printable(f"{'Would remove' if arguments.dry_run else 'Removed'} {folder}"))
    return 0
