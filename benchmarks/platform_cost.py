"""What the check `platform` and its telemetry cost, on the made-up sysfs of a large server in /dev/shm."""

import os
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import msgspec
from measuring import spread

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from host_tree import Host

from gpu_probe._checks.host_platform import reading, under_load
from gpu_probe._model.config import Config
from gpu_probe._model.task import Task

RAILS, PCI_DEVICES, CPUS, RUNS = 8, 440, 224, 25


def large_server(root: Path) -> None:
    """Most PCI devices of such a server are parts of its CPUs."""
    host = Host(root, rails=RAILS, is_root=True)
    host.governor("performance", "intel_pstate", CPUS)
    for number in range(PCI_DEVICES - len(list(root.glob("sys/bus/pci/devices/*")))):
        bus, device, function = 0xFE + number // 256, number // 8 % 32, number % 8
        host.device(f"0000:{bus:02x}:{device:02x}.{function}", None, "0880", "8086:324d", None)


def milliseconds(work: Callable[[], object]) -> str:
    return spread([1000 * took for took in timeit.repeat(work, number=1, repeat=RUNS)], "ms")


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as root:
        large_server(Path(root))
        os.environ["GPU_PROBE_HOST_ROOT"] = root
        task = Task(check="platform", config=Config(), log=f"{root}/platform.log")
        [platform] = reading.measure(task)
        stored = f"{len(platform.devices)} devices in {len(msgspec.json.encode(platform)) / 1e3:.0f} kB"
        print(f"platform reads in {milliseconds(lambda: list(reading.measure(task)))}, and stores {stored}")
        print(f"telemetry lists the devices in {milliseconds(lambda: under_load.Watch([]))}")
        print(f"telemetry takes a reading in {milliseconds(under_load.Watch([]).counts)}")


if __name__ == "__main__":
    main()
