"""`gpu-probe fabric` from start to verdict, and the parts that the level `standard` adds to it. Needs a GPU.

For the parts, two nodes with two ranks each share the GPU. Target: 30 s for the stage on one node.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from measuring import PROBE, records_of_nodes, seconds, spread

RUNS = 3
PARTS = {
    "node-bandwidth": "host copies with all GPUs at once",
    "all-nodes": "all-gather, reduce-scatter and all-to-all",
}


def added_seconds(records: list[dict[str, Any]], check: str) -> float:
    """The added parts come last in their check, and each of them stores a throughput."""
    of_first_rank = [r for r in records if (r["node"], r.get("check"), r.get("slot")) == ("n0", check, 0)]
    first = next(at for at, record in enumerate(of_first_rank) if "throughput" in record.get("data", {}))
    return float(of_first_rank[-1]["time"] - of_first_rank[first - 1]["time"])


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs = [seconds([*PROBE, "fabric", f"--out={scratch}/alone-{run}", *sys.argv[1:]]) for run in range(RUNS)]
        print(f"gpu-probe fabric: {spread([took for took, _ in runs])}, exit codes {[code for _, code in runs]}")
        options = ["--ranks=2", "--share-gpus", f"--only={','.join(PARTS)}", "--master_addr=127.0.0.1", *sys.argv[1:]]
        records = records_of_nodes("fabric", Path(scratch, "two"), ["n0", "n1"], options)
        for check, part in reversed(PARTS.items()):
            print(f"{part}: {added_seconds(records, check):.2f} s")


if __name__ == "__main__":
    main()
