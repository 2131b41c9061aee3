"""One file a format. Each is imported when it is asked for, as some libraries are slow to load."""

import importlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_probe._conclusions import Report
from gpu_probe._engine.run_folder import write_whole

_RENDERERS = {
    "text": ("as_text", "render"),
    "json": ("as_json", "render"),
    "html": ("as_html", "render"),
    "junit": ("as_junit", "render"),
    "prometheus": ("as_prometheus", "render"),
    "bad-nodes": ("as_hosts", "render_bad"),
    "good-nodes": ("as_hosts", "render_good"),
}
FORMATS, BRIEF_FORMATS = tuple(_RENDERERS), ("text", "json")
_STORED_AS = {"text": "report.txt", "json": "report.json", "html": "report.html"}


def render(report: Report, form: str) -> Iterable[bytes]:
    """In pieces, since a large run's JSON is hundreds of megabytes."""
    module, function = _RENDERERS[form]
    whole: str | Iterable[bytes] = getattr(importlib.import_module(f"{__name__}.{module}"), function)(report)
    return [whole.encode(errors="replace")] if isinstance(whole, str) else whole


def store(report: Report, forms: Sequence[str] = tuple(_STORED_AS), text: Iterable[bytes] = ()) -> None:
    """No earlier report is left beside these. `text` spares rendering that again."""

    def write(form: str) -> None:
        path = Path(report.run_folder, _STORED_AS[form])
        if form in forms:
            write_whole(path, text if text and form == "text" else render(report, form))
        else:
            path.unlink(missing_ok=True)

    with ThreadPoolExecutor(1) as beside:  # The JSON spends its time waiting for the disk.
        json = beside.submit(write, "json")
        write("text")
        write("html")
        json.result()
