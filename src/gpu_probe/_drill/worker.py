"""Takes the place of the first GPU's worker in a run that was planned as a drill."""

import sys

from gpu_probe._checks.workloads import fault_hook
from gpu_probe._drill import hooks
from gpu_probe._engine import worker

if __name__ == "__main__":
    fault_hook.hook = hooks.named(sys.argv[1])
    worker.main(sys.argv[2:])
