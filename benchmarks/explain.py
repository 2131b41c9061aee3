"""`gpu-probe explain` beside grep, on logs of growing size. Targets: 1 s for a small one; 200 MB for 1 GB."""

import sys
import tempfile
import time
from pathlib import Path

from measuring import megabytes, seconds

DATA = Path(__file__).resolve().parent.parent / "tests/data"
TRAINING = "".join(
    f"{task}: [2026-01-01 12:00:00] step 1200 | loss 2.3456 | 4,512 tokens/s | lr 3e-4\n" for task in range(8)
)
XID = "[171167.620236] NVRM: Xid (PCI:0000:1b:00): 119, pid=7, name=python, Timeout waiting for RPC from GSP\n"


def blocks() -> dict[str, bytes]:
    tools = b"".join((DATA / name).read_bytes() for name in ("gpu-burn/ok-h200.txt", "nvidia-smi/q.txt"))
    return {
        "a job's log": TRAINING.encode() * 1000 + tools,
        "tools' output only": tools,
        "Xids only": XID.encode() * 100,
    }


def main() -> None:
    sizes = [float(argument) for argument in sys.argv[1:]] or [0, 100, 1000]
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log")
        for name, block in blocks().items():
            for size in sizes:
                with log.open("wb") as file:
                    file.writelines(block for _ in range(max(1, int(size * 1e6 / len(block)))))
                command = [sys.executable, "-m", "gpu_probe", "explain", str(log)]
                began = time.perf_counter()
                weight = megabytes(command, pause=0.02)
                took = time.perf_counter() - began
                grep, _ = seconds(["sh", "-c", 'grep -cE "Xid|FAULTY|: Active" "$0" | cat', str(log)])
                written = log.stat().st_size / 1e6
                print(f"{name:<20}{written:8.2f} MB: {took:6.2f} s, {weight:3.0f} MB; grep {grep:.2f} s", flush=True)


if __name__ == "__main__":
    main()
