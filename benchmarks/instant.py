"""Measures the level `instant` on the first GPU. Name the parts to run, or none for all.

runs: the time from start to verdict, and any alarms. torch cannot be imported, and the driver's cache is off.
patterns: the memory patterns beside a copy within the GPU.
copies: the host copies beside nvbandwidth's. Set NVBANDWIDTH, or have nvbandwidth on PATH.
rarest: for each level, the rarest operand whose error `sm` finds.
pulse: the power's swing in a short `pulse`.
"""

import argparse
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

from gpu_probe._checks.compute import patterns, sm
from gpu_probe._checks.compute.kernels import gpu_memory, loading, sm_rounds
from gpu_probe._checks.health import discovery
from gpu_probe._checks.workloads import fault_hook, kernel_faults

NVBANDWIDTH_TESTS = {"To device": "host_to_device_memcpy_ce", "To host": "device_to_host_memcpy_ce"}
OPERANDS_TRIED = 8


def probe(*options: str) -> tuple[float, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        for name in ("torch", "numpy"):
            Path(folder, f"{name}.py").write_text("raise ModuleNotFoundError('this is the light install')")
        path = os.pathsep.join(filter(None, (folder, os.environ.get("PYTHONPATH"))))
        env = {**os.environ, "PYTHONPATH": path, "CUDA_CACHE_DISABLE": "1"}
        command = [sys.executable, "-m", "gpu_probe", "run", "--level=instant", f"--out={folder}/run", *options]
        began = time.perf_counter()
        subprocess.run(command, env=env, capture_output=True, check=False)
        return time.perf_counter() - began, json.loads(Path(folder, "run/report.json").read_text())


def runs(count: int) -> None:
    seconds, alarms = [], Counter[str]()
    for _ in range(count):
        took, report = probe()
        seconds.append(took)
        alarms.update(f"{f['code']}: {f['message']}" for f in report["findings"] if f["status"] not in ("pass", "skip"))
    print(f"{count} runs: median {statistics.median(seconds):.2f} s, from {min(seconds):.2f} to {max(seconds):.2f} s")
    print(f"alarms: {dict(alarms) or 'none'}")


def memory_patterns() -> None:
    memory = gpu_memory.GpuMemory(discovery.gpu_inventory().gpus[0])
    copy, _ = memory.copy()
    with memory.nearly_all() as (words, free):
        print(f"{words.size / free:.1%} of the free memory; a copy runs at {copy:,.0f} GB/s")
        for pattern in patterns.of_level("quick"):
            [seconds] = words.context.seconds_of_each(functools.partial(patterns.sweep, words, pattern))
            print(f"  {pattern.name:<28}{2 * words.size / seconds / 1e9 / copy:.3f} of the copy")


def nvbandwidth(program: str) -> dict[str, float]:
    command = [program, "--json", *(word for test in NVBANDWIDTH_TESTS.values() for word in ("-t", test))]
    tests = json.loads(subprocess.check_output(command))["nvbandwidth"]["testcases"]
    by_name = {test["name"]: float(test["bandwidth_matrix"][0][0]) for test in tests}
    return {speed: by_name[test] for speed, test in NVBANDWIDTH_TESTS.items()}


def host_copies(turns: int) -> None:
    """Other tenants of a host can change its link's speed by a third within seconds, so this needs many turns."""
    if not (program := os.environ.get("NVBANDWIDTH") or shutil.which("nvbandwidth")):
        print("nvbandwidth is not installed")
        return
    ours, theirs = [], []
    for _ in range(turns):
        ours.append({f["speed"]: f["value"] for f in probe("--only=transfer")[1]["findings"] if f["speed"]})
        theirs.append(nvbandwidth(program))
    for speed in NVBANDWIDTH_TESTS:
        own, other = ([round(turn[speed], 1) for turn in tool] for tool in (ours, theirs))
        print(f"{speed}: {own} / {other} GB/s, {statistics.median(own) / statistics.median(other):.3f} of nvbandwidth")


def first_round_that_finds(unit: str, bits: int, operand: int) -> int | None:
    fault_hook.hook = kernel_faults.by_operand(unit, bits, operand)
    context = loading.open_gpu(discovery.gpu_inventory().gpus[0])
    found = (tally.rounds for [tally] in sm_rounds.run(context, max(sm.ROUNDS.values()), [unit]) if tally.dissents)
    return next(found, None)


def rarest() -> None:
    """A rarity counts as caught if it is found for each of several operands, as is every more common one."""
    for unit in ("fp32", "tensor-bf16"):
        caught = {}
        levels = set(sm.ROUNDS)
        for bits in range(18, 33):
            operands = (0x9E3779B9 * number % 2**32 for number in range(1, OPERANDS_TRIED + 1))
            needed = max(first_round_that_finds(unit, bits, operand) or sys.maxsize for operand in operands)
            levels = {level for level in levels if needed <= sm.ROUNDS[level]}
            caught |= dict.fromkeys(levels, bits)
            if not levels:
                break
        print(f"{unit}: " + ", ".join(f"{level} 1 in 2^{caught.get(level, '<18')}" for level in sm.ROUNDS))
    fault_hook.hook = None


def pulse() -> None:
    for finding in probe("--only=pulse")[1]["findings"]:
        if finding["code"] != "run.not-planned":
            print(f"{finding['code']}: {finding['message']}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*")
    parser.add_argument("--runs", type=int, default=300)
    parser.add_argument("--turns", type=int, default=15, help="of `copies`")
    arguments = parser.parse_args()
    # The parts that open the GPU in this process come last, as the others would then find it busy.
    parts = {"runs": lambda: runs(arguments.runs), "copies": lambda: host_copies(arguments.turns), "pulse": pulse}
    parts |= {"patterns": memory_patterns, "rarest": rarest}
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"there is no part {min(unknown)}")
    for name, part in parts.items():
        if name in (arguments.parts or parts):
            part()


if __name__ == "__main__":
    main()
