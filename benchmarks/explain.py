"""`gpu-probe explain` beside grep, on large logs and on the dumps of a large job.

Targets: 1 GB of a job's ordinary log in 8 times the time of `grep -c`, and in 200 MB. The dumps of 4,096 ranks with
2,000 entries each in 2 minutes and 1 GB.
"""

import argparse
import json
import pickle
import random
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measuring import PROBE, megabytes, seconds

DATA = Path(__file__).resolve().parent.parent / "tests/data"
CRASH = "3: [rank27]: Traceback (most recent call last):\n3: [rank27]: KeyError: 'mask'\n"
XID = "[171167.620236] NVRM: Xid (PCI:0000:1b:00): 119, pid=7, name=python, Timeout waiting for RPC from GSP\n"
LAGGARD = 1234
draw = random.Random(0)


def labelled(step: int) -> str:
    speed = f"{draw.randrange(900, 12_000):,}"
    return f"{step % 128}: [2026-01-01 12:00:00] INFO step {step} | loss {draw.uniform(1, 11):.4f} | {speed} tokens/s\n"


def megatron(step: int) -> str:
    return (
        f" [2026-01-01 12:00:00] iteration {step:8}/  900000 | elapsed time per iteration (ms): "
        f"{draw.uniform(800, 1200):.1f} | lm loss: {draw.uniform(1, 11):E} | grad norm: {draw.uniform(0, 20):.3f} | "
        "number of skipped iterations:   0 | number of nan iterations:   0 |\n"
    )


def progress_bar(step: int) -> str:
    share = step // 400
    bar = f"\r{share:3}%|{'█' * (share // 10):<10}| {step}/40000 [01:23<45:01, {draw.uniform(1, 20):5.2f}it/s]"
    return bar if step % 10 else f"{bar}{ {'loss': round(draw.uniform(1, 11), 4), 'grad_norm': draw.random()} }\n"


def prose(step: int) -> str:
    return f"sample {step}: {' '.join(''.join(draw.choices('bcdghjmpqsvwz', k=5)) for _ in range(12))}\n"


ORDINARY = {"task labels": labelled, "Megatron": megatron, "progress bars": progress_bar}


def lines(line: Callable[[int], str]) -> bytes:
    return "".join(map(line, range(40_000))).encode()


def measure(path: Path) -> tuple[float, float]:
    began = time.perf_counter()
    weight = megabytes([*PROBE, "explain", str(path)], pause=0.1)
    return time.perf_counter() - began, weight


def logs(folder: Path, size_bytes: float) -> None:
    log, tools = (
        folder / "log",
        b"".join((DATA / name).read_bytes() for name in ("gpu-burn/ok-h200.txt", "nvidia-smi/q.txt")),
    )
    kinds = [(name, tools, lines(line), size_bytes) for name, line in ORDINARY.items()]
    # These have no line that can be skipped, so a hundredth of the size is enough.
    others = {"tools' output": tools, "Xids": XID.encode() * 100}
    kinds += [(name, b"", block, size_bytes / 100) for name, block in others.items()]
    header, row = (DATA / "nvidia-smi/query.csv").read_bytes().splitlines(keepends=True)[:2]
    kinds.append(("--query-gpu", header, row, size_bytes / 100))
    kinds.append(("no line alike", "".join(map(prose, range(int(size_bytes / 9000)))).encode(), b"\n", 0))
    for name, start, block, size in kinds:
        with log.open("wb") as file:
            file.writelines([start, *[block] * max(1, round(size / len(block))), CRASH.encode()])
        took, weight = measure(log)
        grep, _ = seconds(["sh", "-c", 'grep -cE "Xid|FAULTY|: Active" "$0" | cat', str(log)])
        written = log.stat().st_size / 1e6
        print(
            f"{name:<15}{written:6.0f} MB: {took:6.2f} s, {weight:3.0f} MB; grep {grep:.2f} s; {took / grep:.1f} times"
        )


def dump(rank: int, ranks: int, entries: int) -> bytes:
    """Every third collective is on all ranks, and the others are within a node. One rank is a step behind."""
    node = f"{rank // 8 + 1}"
    groups = {"0": list(range(ranks)), node: list(range(rank // 8 * 8, rank // 8 * 8 + 8))}
    frames = [{"name": f"function_{depth}", "filename": "/job/fit.py", "line": depth} for depth in range(12)]
    records = [
        {
            "record_id": index,
            "process_group": (node if index % 3 else "0", "group"),
            "collective_seq_id": index - index // 3 if index % 3 else index // 3,
            "p2p_seq_id": 0,
            "profiling_name": "nccl:all_reduce",
            "time_created_ns": 10**18 + index,
            "frames": list(frames),
            **{f"{side}_sizes": [[2048, 5120]] for side in ("input", "output")},
            **{f"{side}_dtypes": ["BFloat16"] for side in ("input", "output")},
            "state": "scheduled" if index == entries // 3 * 3 else "completed",
            "retired": index != entries // 3 * 3,
            "timeout_ms": 600_000,
            "is_p2p": False,
        }
        for index in range(entries // 3 * 3 + (rank != LAGGARD))[-entries:]
    ]
    config = {name: {"name": name, "desc": "group", "ranks": str(members)} for name, members in groups.items()}
    return pickle.dumps({"version": "2.9", "pg_config": config, "entries": records}, protocol=2)


def dumps(folder: Path, ranks: int = 4096, entries: int = 2000) -> None:
    content = b""
    for rank in range(ranks):
        if rank % 8 == 0 or rank in (LAGGARD, LAGGARD + 1):
            content = dump(rank, ranks, entries + 1)
        (folder / f"trace_{rank}").write_bytes(content)
    took, weight = measure(folder)
    command = [*PROBE, "explain", "--format=json", str(folder)]
    named = json.loads(subprocess.run(command, capture_output=True).stdout)["jobs"][0]["ranks"]
    print(f"{ranks:,} dumps of {len(content) / 1e3:.0f} kB: {took:.0f} s, {weight:.0f} MB; names {named} for {LAGGARD}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("logs", "dumps"))
    parser.add_argument("--megabytes", type=float, default=1000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.what == "logs":
            logs(Path(folder), arguments.megabytes * 1e6)
        else:
            dumps(Path(folder))


if __name__ == "__main__":
    main()
