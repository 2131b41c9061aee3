"""Takes the place of every training rank in a run that was planned as a drill. The last of them gets the fault."""

import os
import sys

from gpu_probe._checks.workloads import fault_hook
from gpu_probe._drill import hooks
from gpu_probe._engine import rank

if __name__ == "__main__":
    if int(os.environ["RANK"]) + 1 == int(os.environ["WORLD_SIZE"]):
        fault_hook.hook = hooks.named(sys.argv[1])
    rank.run(sys.argv[2])
