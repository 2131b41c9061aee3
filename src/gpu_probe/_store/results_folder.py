"""The folder that holds the run folders."""

import os
import re
from datetime import datetime, timedelta, timezone
from pathlib import Path

from gpu_probe._model.errors import UsageError
from gpu_probe._store.run_folder import MANIFEST, Attempt, RunFolder

_OURS = re.compile(
    r"(attempt-[^/]+/)?(manifest\.json|report\.(txt|json|html))"
    r"|attempt-[^/]+(/(logs|rounds|rounds/\d+\.json|logs/[\w-]+\.[^/]+\.log|fabric\.over))?"
    r"|attempt-[^/]+/(train\.called-off|checkpoint\.bin)"
    r"|attempt-[^/]+/(node|fabric|train)\.(roster\.json|[^/]+\.jsonl)"
    r"|(.*/)?\.[^/]+\.[0-9a-f]{32}"  # A draft that a kill has left.
)
_CLOCKS_MAY_DIFFER = timedelta(hours=1)


def runs_in(results: Path) -> tuple[list[Attempt], list[str]]:
    """The runs in the folders right under `results`, oldest first, and why any others could not be opened."""
    runs, complaints = [], []
    if (results / MANIFEST).exists():
        raise UsageError(f"{results} is a run folder itself: name the folder above it")
    try:
        folders = [RunFolder(path) for path in sorted(results.iterdir()) if path.is_dir()]
    except OSError as error:
        raise UsageError(f"cannot read {results}: {error.strerror}") from None
    for folder in folders:
        try:
            runs += [Attempt(folder, manifest)] if (manifest := folder.manifest()) else []
        except UsageError as error:
            complaints.append(str(error))
    # One from a clock that is ahead would have the last word over all that follow it.
    latest = datetime.now(timezone.utc) + _CLOCKS_MAY_DIFFER
    for run in [run for run in runs if datetime.fromisoformat(run.manifest.created) > latest]:
        runs.remove(run)
        complaints.append(f"{run.folder.path} is dated {run.manifest.created}, in the future: check the clocks")
    return sorted(runs, key=lambda run: run.manifest.created), complaints


def foreign_files(folder: Path) -> list[str]:
    """Those in a run folder that gpu-probe did not write."""
    return [name for path in folder.rglob("*") if not _OURS.fullmatch(name := str(path.relative_to(folder)))]


def default_folder(attempt: str) -> Path:
    """Under the working folder or, in a read-only image, the temporary one."""
    writable = next(
        (root for root in (".", os.environ.get("TMPDIR"), "/tmp") if root and os.access(root, os.W_OK)), "/dev/shm"
    )
    return Path(writable, "gpu-probe-results", attempt)
