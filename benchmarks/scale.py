"""Reports and history at the size of a fleet, on made-up runs. Writes some 22 GB into the given folder, and keeps them.

python benchmarks/scale.py FOLDER [reports] [history]
"""

import itertools
import os
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import made_up_runs
import measuring
from measuring import PROBE

DAYS, NODES_A_DAY, REPEATS = 365, 128, 7
_PARSE = """
import json, pathlib, sys
for path in pathlib.Path(sys.argv[1]).glob("*/*.jsonl"):
    for line in path.read_bytes().splitlines():
        json.loads(line)
"""
_JUST_PARSE = [sys.executable, "-c", _PARSE]


def reports(folder: Path) -> None:
    times = []
    for count in (410, 4096):
        run, nodes = folder / f"run-{count}", made_up_runs.names(count)
        if not (run / "report.json").exists():
            slow = dict.fromkeys(zip(nodes[6::100], itertools.cycle(range(8))), 0.8)
            made_up_runs.write_run(run, nodes, made_up_runs.slowed(slow))
        records = list(map(str, run.glob("*/*.jsonl")))
        command = [*PROBE, "report", str(run), "--store"]
        megabytes = measuring.megabytes(command, pause=0.2)
        turns = [(measuring.seconds(command), measuring.seconds([*_JUST_PARSE, str(run)])) for _ in range(REPEATS)]
        own, peer = ([took for took, _ in each] for each in zip(*turns, strict=True))
        times.append(statistics.median(own))
        sizes = ", ".join(f"{path.name} {path.stat().st_size / 1e6:.1f} MB" for path in sorted(run.glob("report.*")))
        print(f"{count} nodes, {len(records)} files of {sum(map(os.path.getsize, records)) / 1e6:,.0f} MB:")
        print(f"  exit {turns[0][0][1]} in {_spread(own)} and {megabytes:,.0f} MB; json.loads alone: {_spread(peer)}")
        print(f"  {sizes}; the page opens in {_opening(run / 'report.html')}")
    print(f"4,096 nodes take {times[1] / times[0]:.1f} times as long as 410")


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"


def _opening(page: Path) -> str:
    """From the browser's start to a picture of the page."""
    if not shutil.which("chromium"):
        return "an unknown time, for want of chromium"
    took, code = measuring.seconds(measuring.screenshot(page, page.parent.parent / "page.png", page.parent.parent))
    return f"{took:.1f} s" if code == 0 else f"no time: exit {code}"


def history(folder: Path) -> None:
    results, nodes, now = folder / "year", made_up_runs.names(NODES_A_DAY), time.time()
    for day in range(DAYS):
        if not (results / str(day)).exists():
            shares = {("gpu0005", 2): 1 - 0.04 * day / DAYS} | ({("gpu0009", 7): 0.8} if day % 60 == 4 else {})
            change = made_up_runs.slowed(shares)
            made_up_runs.write_run(results / str(day), nodes, change, began=now - 86400 * (DAYS - day))
    shutil.rmtree(results / ".history-index", ignore_errors=True)
    command = [*PROBE, "history", str(results)]
    first, _ = measuring.seconds(command)
    again = [measuring.seconds(command)[0] for _ in range(REPEATS)]
    print(f"{DAYS} runs of {NODES_A_DAY} nodes: {first:.0f} s with no index, then {_spread(again)}")
    subprocess.run(command, check=True)


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    for part in (reports, history):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            part(Path(sys.argv[1]).absolute())
