"""The report as one JSON object, with every finding."""

from pathlib import Path

import msgspec

from gpu_probe._records import Report


def render(report: Report, folder: Path) -> str:
    whole = {**msgspec.structs.asdict(report), "run_folder": str(folder)}
    return msgspec.json.format(msgspec.json.encode(whole)).decode() + "\n"
