"""The whole passive command beside NVIDIA's own tools, on this machine's GPUs. Targets: 1.5 s and 100 MB."""

import shutil
import statistics
import subprocess
import tempfile

from measuring import PROBE, megabytes, seconds

RUNS = 9


def main() -> None:
    subprocess.run(["nvidia-smi", "--query-gpu=name,driver_version,persistence_mode", "--format=csv"], check=True)
    with tempfile.TemporaryDirectory() as folder:
        probe = [*PROBE, "run", "--level", "passive", "--out", folder]
        commands = {
            "gpu-probe": probe,
            "nvidia-smi -q": ["nvidia-smi", "-q"],
            "dcgmi diag -r 1": ["dcgmi", "diag", "-r1"],
        }
        for name, command in commands.items():
            if not shutil.which(command[0]):
                print(f"{name:<18}not installed")
                continue
            times, codes = zip(*(seconds(command) for _ in range(RUNS)), strict=True)
            weight = max(megabytes(command) for _ in range(3))
            median, worst = statistics.median(times), max(times)
            print(f"{name:<18}median {median:.2f} s, worst {worst:.2f} s, {weight:.0f} MB, exit {set(codes)}")


if __name__ == "__main__":
    main()
