"""A PairCheck's deadline through the real command, with real ranks on two nodes of this machine."""

import os
import subprocess
from pathlib import Path

from helpers import PROBE, judged, probe, records

PLUG_IN = """
import time
from gpu_probe.api import PairCheck

def measure(task):
    while True:
        time.sleep(0.5)
        yield {}

CHECK = PairCheck(name="endless", proves="Nothing.", reading=dict, measure=measure, judge=lambda e: [], timeout=1)
"""


def test_ranks_that_never_stop_making_progress_end_at_the_deadline(monkeypatch):
    metadata = Path("site/endless-1.dist-info")
    metadata.mkdir(parents=True)
    (metadata / "METADATA").write_text("Name: endless\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[gpu_probe.checks]\nendless = endless:CHECK\n")
    Path("site/endless.py").write_text(PLUG_IN)
    monkeypatch.setenv("PYTHONPATH", str(Path("site").absolute()), prepend=":")
    options = ["--device=cpu", "--ranks=1", "--only=endless", "--skip=telemetry", "--distributed-timeout-minutes=0.05"]
    probe("plan", "--nodes=n[1-2]", "--out=run", *options, check=True)

    command = [*PROBE, "fabric", "--out=run"]
    for task in [subprocess.Popen(command, env=os.environ | {"SLURMD_NODENAME": node}) for node in ("n1", "n2")]:
        task.wait()

    in_rounds = [outcome for outcome in records("run", "outcome") if "round" in outcome]
    assert {(outcome["node"], outcome["state"]) for outcome in in_rounds} == {("n1", "timeout"), ("n2", "timeout")}
    assert {reading["node"] for reading in records("run", "reading") if reading["check"] == "endless"} == {"n1", "n2"}
    assert judged("report", "run").verdict != "pass"
