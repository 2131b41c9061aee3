"""The report as one JSON object, with every finding."""

from pathlib import Path

import msgspec

from gpu_probe._records import Explanation, Report


def render(report: Report, folder: Path) -> str:
    return _pretty({**msgspec.structs.asdict(report), "run_folder": str(folder)})


def render_explanation(explanation: Explanation) -> str:
    return _pretty(explanation)


def _pretty(value: object) -> str:
    return msgspec.json.format(msgspec.json.encode(value)).decode() + "\n"
