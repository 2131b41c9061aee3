"""Takes the place of the fabric stage's nursery in a run that was planned as a drill."""

import sys

from gpu_probe._checks.workloads import fault_hook
from gpu_probe._drill import hooks
from gpu_probe._engine import fork_server


def _harm_the_first(local_rank: int) -> None:
    if local_rank == 0:
        fault_hook.hook = hooks.named(sys.argv[1])


if __name__ == "__main__":
    fork_server.main(int(sys.argv[2]), _harm_the_first)
