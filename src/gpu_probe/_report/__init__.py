"""Renders reports, with one module for each format. Each is imported on demand, as some libraries load slowly."""

import contextlib
import importlib
import logging
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_probe._model.errors import UsageError, in_one_line
from gpu_probe._model.report import Report
from gpu_probe._platform import storage_access
from gpu_probe._platform.files import temporary_path_for, write_new
from gpu_probe._store.run_folder import RunFolder

log = logging.getLogger(__name__)

_RENDERERS = {
    "text": ("as_text", "render"),
    "full-text": ("as_text", "render_in_full"),
    "csv": ("as_csv", "render"),
    "json": ("as_json", "render"),
    "html": ("as_html", "render"),
    "junit": ("as_junit", "render"),
    "prometheus": ("as_prometheus", "render"),
    "bad-nodes": ("as_hosts", "render_bad"),
    "good-nodes": ("as_hosts", "render_good"),
    "awaiting-repair": ("as_hosts", "render_awaiting_repair"),
}
FULL_TEXT = "full-text"
FORMATS, BRIEF_FORMATS = tuple(form for form in _RENDERERS if form != FULL_TEXT), ("text", "json")
_STORED_AS = {"text": "report.txt", "json": "report.json", "html": "report.html"}
STORED_FORMATS = tuple(_STORED_AS)


def render(report: Report, form: str) -> Iterable[bytes]:
    """Renders the report in chunks, because the JSON of a large run has hundreds of megabytes."""
    module, function = _RENDERERS[form]
    whole: str | Iterable[bytes] = getattr(importlib.import_module(f"{__name__}.{module}"), function)(report)
    return [whole.encode(errors="replace")] if isinstance(whole, str) else whole


def prepare() -> None:
    """Loads what the stored reports need. A short run calls this in the background, while it waits for its checks."""
    with contextlib.suppress(Exception):  # Rendering will get the same error.
        importlib.import_module(f"{__name__}.as_html").template()


def store(report: Report, forms: Sequence[str] = STORED_FORMATS) -> None:
    """Stores the reports, and removes older ones even on failure. One that cannot be rendered is left out."""
    folder = RunFolder(Path(report.run_folder))
    paths = {form: folder.path / name for form, name in _STORED_AS.items()}
    drafts = {form: temporary_path_for(paths[form]) for form in forms}

    def write(form: str) -> None:
        try:
            if form in drafts:
                write_new(drafts[form], render(report, FULL_TEXT if form == "text" else form))
        except (OSError, UsageError):
            raise
        except Exception as error:
            log.warning("%s was not stored, because it could not be made: %s", paths[form].name, in_one_line(error))
            del drafts[form]

    with storage_access.to(folder.path), contextlib.ExitStack() as cleanup:
        for draft in drafts.values():
            cleanup.callback(draft.unlink, missing_ok=True)
        try:
            with ThreadPoolExecutor(1) as beside:  # Writing the JSON mostly waits for the disk.
                json = beside.submit(write, "json")
                write("text")
                write("html")
                json.result()
        finally:
            if not folder.holds(report.attempt):
                raise UsageError(f"another run has started in {folder.path}, or the folder is gone")
            for path in paths.values():
                path.unlink(missing_ok=True)
        for form, draft in drafts.items():
            draft.replace(paths[form])
