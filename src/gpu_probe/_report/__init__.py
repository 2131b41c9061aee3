"""One file a format."""

from collections.abc import Callable
from pathlib import Path

from gpu_probe._engine.run_folder import write_whole
from gpu_probe._records import Report
from gpu_probe._report import as_json, as_text

FORMATS: dict[str, Callable[[Report, Path], str]] = {"text": as_text.render, "json": as_json.render}
EXPLANATION_FORMATS = {"text": as_text.render_explanation, "json": as_json.render_explanation}
_STORED_AS = {"text": "report.txt", "json": "report.json"}


def store(report: Report, folder: Path) -> None:
    for form, name in _STORED_AS.items():
        write_whole(folder / name, FORMATS[form](report, folder).encode(errors="replace"))
