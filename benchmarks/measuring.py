"""Times a command and weighs it, with all the processes that it starts."""

import contextlib
import json
import os
import re
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

PROBE = (sys.executable, "-m", "gpu_probe")


def seconds(command: Sequence[str]) -> tuple[float, int]:
    """And its exit code."""
    began = time.perf_counter()
    code = subprocess.run(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL, check=False).returncode
    return time.perf_counter() - began, code


def megabytes(command: Sequence[str], pause: float = 0.002) -> float:
    """The sum of each process's peak resident size: an upper bound, as shared libraries count once for each."""
    peaks: dict[int, int] = {}
    process = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            for member in (process, *process.children(recursive=True)):
                if match := re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{member.pid}/status").read_text()):
                    peaks[member.pid] = int(match[1])
        time.sleep(pause)
    return sum(peaks.values()) * 1024 / 1e6


def spread(values: Sequence[float], unit: str = "s") -> str:
    return f"{statistics.median(values):.3g} {unit} ({min(values):.3g} to {max(values):.3g})"


def records_of_nodes(stage: str, folder: Path, nodes: Sequence[str], options: Sequence[str]) -> list[dict[str, Any]]:
    """Plans a stage with the `options`, and runs it with one process on this machine for each of the `nodes`."""
    plan = [*PROBE, "plan", f"--stages={stage}", f"--out={folder}", f"--nodes={','.join(nodes)}", *options]
    subprocess.run(plan, capture_output=True, check=True)
    quiet, command = subprocess.DEVNULL, [*PROBE, stage, f"--out={folder}"]
    tasks = [
        subprocess.Popen(command, env=os.environ | {"SLURMD_NODENAME": node}, stdout=quiet, stderr=quiet)
        for node in nodes
    ]
    if any(codes := [task.wait() for task in tasks]):
        raise SystemExit(f"the nodes of {folder} ended with the exit codes {codes}")
    return [json.loads(line) for path in folder.glob("*/*.jsonl") for line in path.read_text().splitlines()]


def screenshot(page: Path, picture: Path, scratch: Path) -> list[str]:
    """The command that opens a page in a new browser, and takes a picture of its top."""
    options = ["--headless", "--disable-gpu", "--disable-background-networking", "--disable-component-update"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", "--hide-scrollbars", "--window-size=1200,1500"]
    options += [f"--user-data-dir={scratch}/browser", *["--no-sandbox"] * (os.geteuid() == 0)]
    return ["chromium", *options, f"--screenshot={picture}", page.as_uri()]
