"""What the drill does not measure itself, on the first GPU.

`beside BRIDGE` gives the real gpu-burn the faults that it can share with the drill. BRIDGE is the folder that
tests/tools/gpu-burn-bridge/prepare.sh has made. `slowdown FOLDER` finds the least slowdown that is caught.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from msgspec.structs import replace

from gpu_probe._drill import runs
from gpu_probe._drill.scenarios import NODES
from gpu_probe._engine import judging
from gpu_probe._model.records import Finding
from gpu_probe._store.run_folder import Attempt, RunFolder

# The drill's name for each, and the bridge's.
SHARED = {
    "no fault": "",
    "wrong-element": "once",
    "flipped-bit": "bit",
    "nan": "nan",
    "same-wrong-element": "same",
    "slow": "slow",
    "killed-worker": "kill",
    "hung-worker": "hang",
}
PERCENTS = (0, 4, 7, 12, 17, 33)


def beside(bridge: Path) -> None:
    libraries = f"{bridge.absolute()}:/usr/local/cuda/lib64:{os.environ.get('LD_LIBRARY_PATH', '')}"
    command = ["./gpu_burn", "-c", "compare.ptx", "-m", "4096", "-stts", "1", "8"]
    for name, fault in SHARED.items():
        env, began = os.environ | {"FAULT": fault, "LD_LIBRARY_PATH": libraries}, time.monotonic()
        done = subprocess.run(command, cwd=bridge, env=env, capture_output=True, text=True, timeout=50)
        said = re.findall(r"GPU 0: (OK|FAULTY)|(No clients are alive)", done.stdout + done.stderr)
        rates = re.findall(r"\((\d+) Gflop/s\)", done.stdout) or ["no"]
        figures = f"exit {done.returncode}, {rates[-1]} Gflop/s, {time.monotonic() - began:.0f} s"
        print(f"{name:<20}{' '.join(map(''.join, said)) or 'no verdict'}: {figures}", flush=True)


def burn(folder: Path, percent: int) -> Attempt:
    probe, out = [sys.executable, "-m", "gpu_probe"], f"--out={folder}"
    options = ["--only=burn", "--duration=3", *[f"--inject=slow-by-{percent}"] * bool(percent)]
    for command in (["plan", *options], ["node"]):
        subprocess.run([*probe, *command, out], capture_output=True, check=False)
    return RunFolder(folder).current()


def speed(attempt: Attempt) -> Finding:
    """The last node's."""
    return next(f for f in judging.judge(attempt).findings if f.speed and f.node == attempt.manifest.nodes[-1])


def among_peers(attempt: Attempt, healthy: list[Attempt], folder: Path) -> Attempt:
    """Other runs of the same GPU stand for its peers."""
    manifest = replace(attempt.manifest, nodes=NODES, drill="slow")
    sources = [*[peer for peer in healthy if peer is not attempt][: len(NODES) - 1], attempt]
    files = (source.record_path("node", source.manifest.nodes[0]) for source in sources)
    fleet = RunFolder(folder).publish(manifest)
    runs.write(fleet, {node: runs.copies(manifest, file)[node] for node, file in zip(NODES, files, strict=True)})
    return fleet


def slowdown(folder: Path, repeats: int) -> None:
    healthy: list[Attempt] = []
    for percent in PERCENTS:
        attempts = [burn(folder / f"{percent}-{number}", percent) for number in range(repeats)]
        healthy = healthy or attempts
        usual, alone = statistics.median(speed(each).value for each in healthy), list(map(speed, attempts))
        lost = sorted(100 * (1 - finding.value / usual) for finding in alone)
        together = (speed(among_peers(each, healthy, folder / "among-peers")) for each in attempts)
        print(f"{percent}% put in, {lost[0]:.1f} to {lost[-1]:.1f}% under {usual:.0f} TFLOP/s.", end=" ")
        print(f"Alone: {dict(Counter(f.status for f in alone))}.", end=" ")
        print(f"Among peers: {dict(Counter(f.status for f in together))}.", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("beside", "slowdown"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("--repeats", type=int, default=len(NODES), choices=range(len(NODES), 100), metavar="N")
    arguments = parser.parse_args()
    if arguments.what == "beside":
        beside(arguments.folder)
    else:
        slowdown(arguments.folder, arguments.repeats)
