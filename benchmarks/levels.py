"""`gpu-probe node` from start to verdict: five times at `quick`, then once at `standard`, with gpu-burn's share.

Targets: 30 s, 90 s, no fail, and a spread of the burn's figure of at most 1%. Give a folder to keep the runs.
"""

import json
import statistics
import sys
import tempfile
from pathlib import Path

from measuring import PROBE, seconds

QUICK_RUNS = 5


def node(level: str, folder: Path) -> float:
    """Prints the run, and returns the burn's lowest figure."""
    took, _ = seconds([*PROBE, "node", "--level", level, "--out", str(folder)])
    report = json.loads((folder / "report.json").read_text())
    speeds = [finding for finding in report["findings"] if finding["speed"]]
    records = [json.loads(line) for path in folder.glob("*/*.jsonl") for line in path.read_text().splitlines()]
    parts = {record["check"]: record["seconds"] for record in records if record.get("state") == "done"}
    burned = min(r["data"]["seconds"] for r in records if (r["kind"], r.get("check")) == ("reading", "burn"))
    peer = f", gpu-burn alone {parts['gpu-burn']:.1f} s" if "gpu-burn" in parts else ""
    print(f"{level:<9}{took:5.1f} s  {report['verdict']}, {burned:.1f} s of burn{peer}")
    print("   ", ", ".join(f"{each['speed']} {each['value']:g} {each['unit']}" for each in speeds))
    return min(each["value"] for each in speeds if each["check"] == "burn")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(sys.argv[1] if sys.argv[1:] else scratch)
        figures = [node("quick", folder / f"quick-{run}") for run in range(QUICK_RUNS)]
        spread = (max(figures) - min(figures)) / statistics.mean(figures)
        print(f"spread of the burn's figure, (max - min) / mean: {spread:.2%}")
        node("standard", folder / "standard")


if __name__ == "__main__":
    main()
