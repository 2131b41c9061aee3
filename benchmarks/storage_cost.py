"""The time and the file system calls of the check `storage`: `python benchmarks/storage_cost.py FOLDER`.

FOLDER must be on the file system to measure. Each node is a process on this machine. Needs fio and strace.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import msgspec
from measuring import PROBE, records_of_nodes, spread

from gpu_probe._checks import CHECKS
from gpu_probe._checks.storage import rendezvous, tester
from gpu_probe._checks.storage.measuring import orders
from gpu_probe._checks.storage.order import Order
from gpu_probe._model.task import Task
from gpu_probe._store.run_folder import RunFolder

RUNS = 5
# `--only storage` would add fio to the light test.
LIGHT = ["--device=cpu", f"--skip={','.join(CHECKS.keys() - {'storage', 'inventory'})}"]


def check_seconds(folder: Path, nodes: int, options: Sequence[str]) -> float:
    """Returns the time of the slowest node."""
    records = records_of_nodes("node", folder, [f"n{number}" for number in range(nodes)], options)
    return float(max(r["seconds"] for r in records if (r["kind"], r.get("check")) == ("outcome", "storage")))


def traced_calls(tests: Sequence[Order], scratch: Path) -> int:
    """Runs the `tests` at the same time, and counts the calls that name something under `scratch`."""
    logs = [scratch / f"{order.node}.strace" for order in tests]
    command = ["strace", "--follow-forks", "--seccomp-bpf", "--decode-fds", "--string-limit=0", "--trace=%file,%desc"]
    testers = [
        subprocess.Popen(
            [*command, f"--output={log}", sys.executable, "-m", tester.__name__, msgspec.json.encode(order).decode()],
            stdout=subprocess.DEVNULL,
        )
        for order, log in zip(tests, logs, strict=True)
    ]
    if {each.wait() for each in testers} - {0}:
        raise SystemExit("a traced test failed")
    lines = (line for log in logs for line in log.read_text().splitlines())
    return sum(str(scratch) in line and not re.search(r" execve\(| resumed>", line) for line in lines)


def light_calls(scratch: Path, nodes: int) -> int:
    """Traces one group that exchanges checkpoints and one node that does not, and scales them to all nodes."""
    folder = scratch / f"calls-{nodes}"
    plan = [*PROBE, "plan", f"--out={folder}", f"--nodes=n[0-{nodes - 1}]", *LIGHT]
    subprocess.run(plan, capture_output=True, check=True)
    attempt = RunFolder(folder).current()

    def order_of(number: int) -> Order:
        os.environ["SLURMD_NODENAME"] = f"n{number}"
        return next(orders(Task(check="storage", config=attempt.manifest.config, folder=str(attempt.path))))

    firsts = [order_of(number) for number in range(0, nodes, rendezvous.GROUP_SIZE)]
    group = [order_of(number) for number in next(order.names for order in firsts if len(order.names) > 1)]
    alone = [order for order in firsts if len(order.names) == 1][-1:]
    exchanging = group[0].plan.exchanging_nodes
    return traced_calls(group, scratch) * exchanging // len(group) + traced_calls(alone, scratch) * (nodes - exchanging)


def main() -> None:
    with tempfile.TemporaryDirectory(dir=Path(sys.argv[1]).resolve()) as name:
        scratch = Path(name)
        (site := scratch / "site.toml").write_text(f"checks.storage.paths = ['{scratch}']")
        cases = {
            "a named path, 1 node": (1, [*LIGHT, f"--config={site}"]),
            "the light test, 1 node": (1, LIGHT),
            "the light test, 3 nodes": (3, LIGHT),
        }
        for number, (case, (nodes, options)) in enumerate(cases.items()):
            took = [check_seconds(scratch / f"case-{number}-{run}", nodes, options) for run in range(RUNS)]
            print(f"{case}: {spread(took)}")
        for nodes in (8, 4096):
            print(f"the light test, {nodes:,} nodes: {light_calls(scratch, nodes):,} calls")


if __name__ == "__main__":
    main()
