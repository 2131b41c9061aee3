"""Takes the place of the first GPU's worker in a run that was planned as a drill."""

import sys

from gpu_probe._drill import hooks
from gpu_probe._engine import worker
from gpu_probe._workloads import seam

if __name__ == "__main__":
    seam.hook = hooks.named(sys.argv[1])
    worker.main(sys.argv[2:])
