"""Runs one training rank: `torchrun --nproc-per-node 8 -m gpu_probe.train`, or this file's path instead of `-m`."""

import argparse
import os
import sys
from pathlib import Path


def _main() -> int:
    if not __package__:
        # The file was run by its path, perhaps from a checkout that is not installed.
        sys.path[0] = str(Path(__file__).resolve().parent.parent)
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (sys.path[0], os.environ.get("PYTHONPATH"))))
    from gpu_probe._cli import guarded, train

    parser = argparse.ArgumentParser(prog="train.py", description=__doc__, allow_abbrev=False)
    train.add_arguments(parser)
    arguments = parser.parse_args()
    return guarded(lambda: train.run_as_rank(arguments))


if __name__ == "__main__":
    sys.exit(_main())
