"""Takes the place of the fabric stage's nursery in a run that was planned as a drill."""

import sys

from gpu_probe._drill import hooks
from gpu_probe._engine import nursery
from gpu_probe._workloads import seam


def _harm_the_first(slot: int) -> None:
    if slot == 0:
        seam.hook = hooks.named(sys.argv[1])


if __name__ == "__main__":
    nursery.main(int(sys.argv[2]), _harm_the_first)
