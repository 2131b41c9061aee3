"""Reads the PCI bus, the network ports and the machine's model from sysfs."""

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import msgspec

from gpu_probe._model.gpu_inventory import BusGpu
from gpu_probe._model.quantities import LinkSetting, PortGbps, Tally
from gpu_probe._model.records import Gpu, Nic
from gpu_probe._platform import host

_NVIDIA = "0x10de"
_DISPLAY_CLASSES = ("0x0300", "0x0302")  # This leaves out NVSwitches, whose PCI class is "bridge".
_VIRTUAL_FUNCTIONS = ("MT4118", "MT4120", "MT4122", "MT4124", "MT4126")  # From ConnectX-4 Lx on.
_COUNTERS = (
    "counters/link_downed",
    "counters/link_error_recovery",
    "counters/symbol_error",
    "counters/port_rcv_errors",
    "counters/local_link_integrity_errors",
    "counters/excessive_buffer_overrun_errors",
    "counters/port_xmit_discards",
    "hw_counters/rx_drops",
    "hw_counters/rx_icrc_encapsulated",
    "hw_counters/packet_seq_err",
    "hw_counters/implied_nak_seq_err",
    "hw_counters/local_ack_timeout_err",
    "hw_counters/rnr_nak_retry_err",
    "hw_counters/roce_adp_retrans",
    "hw_counters/roce_slow_restart",
    "hw_counters/retrans_timeout_events",
    "hw_counters/unresponsive_remote_events",
    "../../hw_counters/no_completion_cmds",
)


class Port(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    """The name in the form that NCCL_IB_HCA takes, such as mlx5_0:1."""
    kind: str
    adapter: str | None = None
    state: str | None = None
    physical_state: str | None = None
    gbps: PortGbps | None = None
    lanes: LinkSetting | None = None
    counts: dict[str, Tally] = {}
    carrier: bool | None = None
    """For EFA, whether its network interface has a link. An interface that is switched off does not show it."""

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"


class Hca(msgspec.Struct, frozen=True, omit_defaults=True):
    """An RDMA device, as `ibstat -l` lists it. A card with two ports is two devices."""

    name: str
    model: str | None = None
    firmware: str | None = None
    is_virtual: bool = False
    board_id: str | None = None
    pci_address: str | None = None


def gpus_on_bus() -> tuple[BusGpu, ...]:
    """Returns the NVIDIA GPUs on the bus, except those bound to another driver, such as one for VM passthrough."""
    gpus = []
    for device in _children(host.system_path("sys/bus/pci/devices")):
        if read(device / "vendor") == _NVIDIA and (read(device / "class") or "").startswith(_DISPLAY_CLASSES):
            virtual = (device / "physfn").exists()
            if _driver(device) in (None, "nvidia") and not virtual:
                gpus.append(BusGpu(device.name, responds(device)))
    return tuple(gpus)


def cpus_near(gpu: Gpu) -> frozenset[int]:
    """Returns the CPUs of the GPU's NUMA node. The set is empty if that is unknown, as in many virtual machines."""
    device = host.system_path(f"sys/bus/pci/devices/{gpu.pci_address}")
    if not (read(device / "numa_node") or "").isdecimal():
        return frozenset()
    spans = re.findall(r"(\d+)(?:-(\d+))?", read(device / "local_cpulist") or "")
    return frozenset(cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1))


def ports(with_counts: bool = True) -> list[Port]:
    """The NIC's firmware has to answer for each count, which takes far longer than the rest."""
    return [_port(hca, folder, with_counts) for hca in _hcas() for folder in _children(hca / "ports")]


def nics_near_gpus() -> list[str]:
    """Returns the RDMA NICs that share a PCIe switch with a GPU. Servers put their rails there."""
    hcas = _hcas()
    gpus = [host.system_path(f"sys/bus/pci/devices/{gpu.address}") for gpu in gpus_on_bus()] if hcas else []
    root_ports = {path[:2] for path in map(pci_path, gpus) if path[2:]}
    return [hca.name for hca in hcas if pci_path(hca / "device")[:2] in root_ports]


def pci_path(device: Path) -> tuple[str, ...]:
    """Returns the path from the root complex, such as pci0000:15. Hyper-V puts ACPI devices above that."""
    parts = (part for part in device.resolve().parts if ":" in part) if device.exists() else ()
    return tuple(itertools.dropwhile(lambda part: not part.startswith("pci"), parts))


def hcas() -> tuple[Hca, ...]:
    return tuple(
        Hca(
            hca.name,
            read(hca / "hca_type") or _driver(hca / "device"),
            read(hca / "fw_ver"),
            (hca / "device/physfn").exists(),
            read(hca / "board_id"),
            (hca / "device").resolve().name if (hca / "device").is_symlink() else None,
        )
        for hca in _hcas()
    )


def nic_firmware() -> dict[str, set[str]]:
    """Returns the firmware versions of each model of RDMA NIC."""
    versions = defaultdict(set)
    for hca in hcas():
        if hca.firmware:
            versions[hca.model or "RDMA"].add(hca.firmware)
    return versions


def nics() -> tuple[Nic, ...]:
    """Returns the active RDMA ports, and the hardware network interfaces that report their rate."""
    active = [port for port in ports(with_counts=False) if port.active]
    devices = {
        port.name: host.system_path(f"sys/class/infiniband/{port.name.partition(':')[0]}/device") for port in active
    }
    by_device = {device.resolve(): name for name, device in devices.items()}
    nics = [
        Nic(port.name, port.kind, port.gbps, _physical_port(port, devices[port.name], by_device)) for port in active
    ]
    for interface in _children(host.system_path("sys/class/net")):
        if (interface / "device").exists() and (mbps := read(interface / "speed") or "").isdecimal():
            nics.append(Nic(interface.name, "interface", int(mbps) / 1000))
    return tuple(nics)


def machine() -> str:
    """Returns the product name and the CPU model, which distinguish kinds of node apart from their GPUs."""
    return ", ".join(filter(None, (read(host.system_path("sys/class/dmi/id/product_name")), cpu_model())))


def cpu_model() -> str | None:
    cpu = re.search(r"^(?:model name|CPU part)\s*: (.*)", read(host.system_path("proc/cpuinfo")) or "", re.MULTILINE)
    return cpu[1] if cpu else None


def interface_of(hca: Path, port: str) -> Path | None:
    """Returns a port's own network interface. A NIC in switchdev mode also has one for each virtual function.

    This goes through the device, because the same name can mean another interface in a container's own network.
    """
    names = names_in(hca / "device/net")
    name = names[0] if len(names) == 1 else read(hca / f"ports/{port}/gid_attrs/ndevs/0")
    return hca / "device/net" / name if name and name in names else None


def _hcas() -> list[Path]:
    return [folder for folder in _children(host.system_path("sys/class/infiniband")) if not _manages_switches(folder)]


def _physical_port(port: Port, device: Path, by_device: Mapping[Path, str]) -> str | None:
    """Returns a name for the port of a virtual function. A virtual machine shows only which functions share a slot."""
    if (device / "physfn").exists():
        return by_device.get(physical := (device / "physfn").resolve(), physical.name)
    return device.resolve().name.rpartition(".")[0] if port.adapter in _VIRTUAL_FUNCTIONS else None


def _manages_switches(hca: Path) -> bool:
    """Returns whether this is the four-function HCA that manages a Blackwell board's NVSwitches and reaches no node."""
    device = (hca / "device").resolve()
    functions = [device.with_suffix(f".{number}") for number in range(4)]
    # Reading the vital product data (VPD) is slow and needs root, so it comes last.
    return all(map(Path.exists, functions)) and any(
        "SW_MNG" in (read(function / "vpd") or "") for function in functions
    )


def _port(hca: Path, folder: Path, with_counts: bool) -> Port:
    layer = read(folder / "link_layer")
    kind = "EFA" if _driver(hca / "device") == "efa" else "RoCE" if layer == "Ethernet" else layer or "RDMA"
    files = {Path(name).name: folder / name for name in _COUNTERS} if with_counts else {}
    state, physical_state = (_after_number(read(folder / name)) for name in ("state", "phys_state"))
    carrier = None
    # An Ethernet port counts its flaps on its network interface.
    if kind in ("RoCE", "EFA") and (interface := interface_of(hca, folder.name)):
        files["link_downed"] = interface / "carrier_down_count"
        carrier = {"0": False, "1": True}.get(read(interface / "carrier") or "") if kind == "EFA" else None
        if carrier is False:  # EFA's driver says ACTIVE whatever happens.
            state, physical_state = "DOWN", f"no carrier on {interface.name}"
    elif (hca / "parent").exists():  # Soft-RoCE has no device, and counts its flaps itself.
        files["link_downed"] = folder / "hw_counters/link_downed"
    counts = {name: read(path) or "" for name, path in files.items() if with_counts}
    rate = re.match(r"(\d+(?:\.\d+)?) Gb/sec(?: \((\d+)X)?", read(folder / "rate") or "")
    return Port(
        name=f"{hca.name}:{folder.name}",
        kind=kind,
        adapter=read(hca / "hca_type"),
        state=state,
        physical_state=physical_state,
        gbps=float(rate[1]) if rate else None,
        lanes=int(rate[2]) if rate and rate[2] else None,
        counts={name: int(count) for name, count in counts.items() if count.isdecimal()},
        carrier=carrier,
    )


def responds(device: Path | str) -> bool:
    """Returns False for a device that fell off the bus: sysfs still lists it, but its config space is all ones."""
    try:
        with Path(device, "config").open("rb", buffering=0) as config:
            return config.read(4) != b"\xff" * 4
    except OSError:
        return True


def _driver(device: Path) -> str | None:
    link = device / "driver"
    return link.readlink().name if link.is_symlink() else None


def _after_number(text: str | None) -> str | None:
    return text.rpartition(": ")[2] if text else None


def _children(folder: Path) -> list[Path]:
    return [folder / name for name in names_in(folder)]


def names_in(folder: Path | str) -> list[str]:
    try:
        return sorted(os.listdir(folder))  # noqa: PTH208
    except OSError:
        return []


def read(path: Path | str) -> str | None:
    """Returns the first 4 KiB of a file, or None on error. Reading all of /proc/cpuinfo is slow on a large node."""
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            return file.read(4096).decode(errors="replace").strip()
    except OSError:
        return None
