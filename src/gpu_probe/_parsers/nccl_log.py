"""Reads from NCCL's log (NCCL_DEBUG) which transports it used and which ports failed."""

import re
from collections.abc import Container
from typing import Literal

import msgspec

from gpu_probe._model.traffic import Route

_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_CONNECTION = re.compile(r"\[(?:send|receive)\] via NET/([^/\n]+)/(\d+)(\S*)")
_DEVICES = re.compile(r"NET/(IB|Socket) : Using (.*)")
_DEVICE = re.compile(r"\[(\d+)\](=\{[^}]*\}|[^\s;]+)")
_IB_PORT = re.compile(r"([\w.-]+:\d+)/")
_FUSED = re.compile(r"Made virtual device \[(\d+)\] name=(\S+)")
_NVLS_CHANNELS = re.compile(r"(\d+) nvls channels")
_AFTER_THE_HOST = re.compile(r":\d+:\d+ \[\d+\] ")
_HOST = re.compile(r"(?<![\w.-])[\w.-]{1,253}$")
# Other events, such as "port active" and "client reregistration", come on healthy fabrics too.
_PORT_ERROR = re.compile(
    r"NCCL WARN NET/\w+ ?: (?:([\w.-]{1,64}:\d{1,3}) )?(?:Got )?(?:non-fatal )?async (?:error |fatal )?event ?: "
    r"(port error|local catastrophic error)"
)
_MAX_PORTS = 64

Way = Literal["socket-network", "socket", "nvlink-between-nodes", "through-host"]
"""A transport. "socket-network" means that NCCL found no faster network, "socket" that two ranks use sockets."""

_TRANSPORTS: dict[Way, tuple[str, ...]] = {
    "socket-network": (
        "Using network Socket",
        *(f"NET/OFI Selected {word} is {name}" for word in ("Provider", "provider") for name in ("tcp", "sockets")),
    ),
    "socket": (" via NET/Socket",),
    "nvlink-between-nodes": (" via P2P/MNNVL", " MNNVL 1"),
    "through-host": (" via SHM", " via direct shared memory", "P2P is disabled between"),
}


class PortError(msgspec.Struct, frozen=True):
    """NCCL reported that an RDMA port went down, or that its NIC failed."""

    host: str | None
    port: str | None
    """The port's name, which NCCL logs since version 2.21."""
    event: str


def route(text: str) -> Route:
    connections, channels = _CONNECTION.findall(text), _NVLS_CHANNELS.findall(text)
    named = [name for name, _, _ in connections] or _NETWORK.findall(text)
    network = named[-1].strip() if named else None
    devices = _devices(text, sockets=network == "Socket")
    return Route(
        network=network,
        ports=tuple(sorted({port for _, number, _ in connections for port in devices.get(number, ())})),
        # On some machines NCCL sends through the host on purpose, and only receives directly.
        gpudirect=any("GDRDMA" in flags for _, _, flags in connections) if connections else None,
        through_host=" via SHM" in text,
        nvls=any(map(int, channels)) if channels else None,
    )


def warnings(text: str) -> list[str]:
    return [line.partition("NCCL WARN")[2].strip() for line in text.splitlines() if "NCCL WARN" in line]


def transport_of(line: str) -> Way | None:
    if "NCCL INFO" not in line:
        return None
    return next((way for way, phrases in _TRANSPORTS.items() if any(phrase in line for phrase in phrases)), None)


def host_of(line: str, known: Container[str] = ()) -> str | None:
    """Returns the host that printed a line. `known` hosts are found even where the line follows other text."""
    after = _AFTER_THE_HOST.search(line)
    if not after or not (match := _HOST.search(line[: after.start()])):
        return None
    name = match[0]
    return next((name[start:] for start in range(len(name)) if name[start:] in known), name)


def port_error(line: str, known: Container[str] = ()) -> PortError | None:
    match = _PORT_ERROR.search(line) if "async" in line else None
    return PortError(host_of(line, known), match[1], match[2]) if match else None


def is_new(error: PortError, earlier: list[PortError]) -> bool:
    """Returns whether to keep the error. Every rank on a host reports the same event, so only the first is kept."""
    return len(earlier) < _MAX_PORTS and error not in earlier


def _devices(text: str, sockets: bool) -> dict[str, list[str]]:
    """Returns the ports behind each of NCCL's device numbers. NCCL may fuse several ports into one device."""
    devices = {}
    for kind, listed in _DEVICES.findall(text):
        if (kind == "Socket") == sockets:
            for number, entry in _DEVICE.findall(listed):
                devices[number] = [entry.partition(":")[0]] if sockets else _IB_PORT.findall(entry)
    for number, names in () if sockets else _FUSED.findall(text):
        if "+" in names or number not in devices:
            devices[number] = [name if ":" in name else f"{name}:1" for name in names.split("+")]
    # With Data Direct, NCCL has a second name for the same NIC.
    return {number: [port.replace("_dma:", ":") for port in ports] for number, ports in devices.items()}
