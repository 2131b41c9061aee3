"""The PCI bus, network ports and the machine's model, from sysfs."""

import re
from pathlib import Path

import msgspec

from gpu_probe._model.gpu_inventory import BusGpu
from gpu_probe._model.quantities import LinkSetting, PortGbps, Tally
from gpu_probe._model.records import Gpu, Nic
from gpu_probe._platform import host

_NVIDIA = "0x10de"
_DISPLAY_CLASSES = ("0x0300", "0x0302")  # An NVSwitch is a bridge.
_COUNTERS = (
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "hw_counters/rx_drops",
)


class Port(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    """As NCCL_IB_HCA has it: mlx5_0:1."""
    kind: str
    adapter: str | None = None
    state: str | None = None
    physical_state: str | None = None
    gbps: PortGbps | None = None
    lanes: LinkSetting | None = None
    counts: dict[str, Tally] = {}

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


def gpus_on_bus() -> tuple[BusGpu, ...]:
    """Less those that another driver has, such as one that passes them to virtual machines."""
    found = []
    for device in _children(host.system_path("sys/bus/pci/devices")):
        if _read(device / "vendor") == _NVIDIA and (_read(device / "class") or "").startswith(_DISPLAY_CLASSES):
            virtual = (device / "physfn").exists()
            if _driver(device) in (None, "nvidia") and not virtual:
                found.append(BusGpu(device.name, _responds(device)))
    return tuple(found)


def cpus_near(gpu: Gpu) -> frozenset[int]:
    """Those of the GPU's NUMA node. None where that is not known, as in many virtual machines."""
    device = host.system_path(f"sys/bus/pci/devices/{gpu.pci_address}")
    if not (_read(device / "numa_node") or "").isdecimal():
        return frozenset()
    spans = re.findall(r"(\d+)(?:-(\d+))?", _read(device / "local_cpulist") or "")
    return frozenset(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


def ports() -> list[Port]:
    adapters = [each for each in _children(host.system_path("sys/class/infiniband")) if not _manages_switches(each)]
    return [_port(adapter, folder) for adapter in adapters for folder in _children(adapter / "ports")]


def adapters() -> tuple[Nic, ...]:
    """The active RDMA ports, and the network interfaces that are hardware and tell their rate."""
    found = [Nic(port.name, port.kind, port.gbps) for port in ports() if port.active]
    for interface in _children(host.system_path("sys/class/net")):
        if (interface / "device").exists() and (mbps := _read(interface / "speed") or "").isdecimal():
            found.append(Nic(interface.name, "interface", int(mbps) / 1000))
    return tuple(found)


def machine() -> str:
    """What tells one kind of node from another, GPUs aside."""
    cpu = re.search(r"^(?:model name|CPU part)\s*: (.*)", _read(host.system_path("proc/cpuinfo")) or "", re.MULTILINE)
    return ", ".join(filter(None, (_read(host.system_path("sys/class/dmi/id/product_name")), cpu and cpu[1])))


def _manages_switches(adapter: Path) -> bool:
    """Blackwell boards steer their NVSwitches through an adapter of four functions, which reaches no other node."""
    device = (adapter / "device").resolve()
    functions = [device.with_suffix(f".{number}") for number in range(4)]
    # Reading the product data is slow, and is for root only.
    return all(map(Path.exists, functions)) and any("SW_MNG" in (_read(each / "vpd") or "") for each in functions)


def _port(adapter: Path, folder: Path) -> Port:
    layer = _read(folder / "link_layer")
    kind = "EFA" if _driver(adapter / "device") == "efa" else "RoCE" if layer == "Ethernet" else layer or "RDMA"
    files = {Path(name).name: folder / name for name in _COUNTERS}
    # An Ethernet port counts its flaps on its network interface.
    if kind == "RoCE" and len(interfaces := _children(adapter / "device/net")) == 1:
        files["link_downed"] = interfaces[0] / "carrier_down_count"
    counts = {name: _read(path) or "" for name, path in files.items()}
    rate = re.match(r"(\d+(?:\.\d+)?) Gb/sec(?: \((\d+)X)?", _read(folder / "rate") or "")
    return Port(
        name=f"{adapter.name}:{folder.name}",
        kind=kind,
        adapter=_read(adapter / "hca_type"),
        state=_after_number(_read(folder / "state")),
        physical_state=_after_number(_read(folder / "phys_state")),
        gbps=float(rate[1]) if rate else None,
        lanes=int(rate[2]) if rate and rate[2] else None,
        counts={name: int(count) for name, count in counts.items() if count.isdecimal()},
    )


def _responds(device: Path) -> bool:
    """sysfs remembers a device that has fallen off the bus, but its configuration space reads as all ones."""
    try:
        with (device / "config").open("rb", buffering=0) as config:
            return config.read(4) != b"\xff" * 4
    except OSError:
        return True


def _driver(device: Path) -> str | None:
    link = device / "driver"
    return link.readlink().name if link.is_symlink() else None


def _after_number(text: str | None) -> str | None:
    return text.rpartition(": ")[2] if text else None


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(folder.iterdir())
    except OSError:
        return []


def _read(path: Path) -> str | None:
    """The start of it: /proc/cpuinfo is slow to read whole on a large node."""
    try:
        with path.open("rb", buffering=0) as file:
            return file.read(4096).decode(errors="replace").strip()
    except OSError:
        return None
