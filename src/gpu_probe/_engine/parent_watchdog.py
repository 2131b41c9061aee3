"""`python -m ...parent_watchdog PARENT MODULE ARGUMENT...` runs MODULE, and ends it if PARENT dies.

A torchrun that is still waiting for its peers would otherwise outlive a killed supervisor, and hold the port.
"""

import os
import runpy
import sys
import threading

from gpu_probe._platform import imports, processes


def command(module: str) -> list[str]:
    return [sys.executable, "-m", __name__, str(os.getpid()), module]


def _watch(parent: int) -> None:
    processes.wait_until_orphaned(parent)
    processes.kill_own_process_tree()


if __name__ == "__main__":
    threading.Thread(target=_watch, args=(int(sys.argv[1]),), daemon=True).start()
    sys.argv = sys.argv[2:]
    imports.import_without_gc(sys.argv[0].rpartition(".")[0])
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
