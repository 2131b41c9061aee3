"""Takes the README's picture of a report, from a made-up run: python benchmarks/picture.py docs/report.png"""

import subprocess
import sys
import tempfile
from pathlib import Path

import made_up_runs
import measuring


def faults(node: str, lines: list[made_up_runs.Line]) -> None:
    made_up_runs.slowed({("gpu0017", 3): 0.8, ("gpu0042", 6): 0.93})(node, lines)
    if node == "gpu0051" and (links := made_up_runs.readings(lines, "pcie")):
        links[5]["width"] = 8


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run = made_up_runs.write_run(Path(scratch, "run"), made_up_runs.names(64), faults)
        subprocess.run([*measuring.PROBE, "report", run, "--store"], check=False)
        subprocess.run(measuring.screenshot(run / "report.html", Path(sys.argv[1]), Path(scratch)), check=True)
