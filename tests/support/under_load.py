"""Harms a stand-in node while gpu-burn runs on it."""

import subprocess
import time
from pathlib import Path

from helpers import PROBE, Verdict, wait_for
from logs import WELL, burn_log


def during_a_burn(node, harm, *options, seconds=0.7, then="exit 0"):
    waiting = f"touch {Path.cwd()}/began; while [ -e {Path.cwd()}/began ]; do sleep 0.05; done; {then}"
    node.tools.install("gpu_burn", burn_log(*[WELL] * 8), then=waiting)
    command = [*PROBE, "node", "--only", "gpu-burn", "--format", "json", *options]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    wait_for(Path("began").exists)
    harm()
    time.sleep(seconds)
    Path("began").unlink()
    output, log = process.communicate()
    return Verdict(subprocess.CompletedProcess(command, process.returncode, output, log))
