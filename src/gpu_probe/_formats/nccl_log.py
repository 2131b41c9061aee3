"""Reads from NCCL's own log (NCCL_DEBUG=INFO) which way it took."""

import re

from gpu_probe._traffic import Route

_NETWORK = re.compile(r"NCCL INFO Using network (.+)")
_CONNECTION = re.compile(r"\[(?:send|receive)\] via NET/([^/\n]+)/(\d+)(\S*)")
_DEVICES = re.compile(r"NET/(IB|Socket) : Using (.*)")
_DEVICE = re.compile(r"\[(\d+)\](=\{[^}]*\}|[^\s;]+)")
_IB_PORT = re.compile(r"([\w.-]+:\d+)/")
_FUSED = re.compile(r"Made virtual device \[(\d+)\] name=(\S+)")
_NVLS_CHANNELS = re.compile(r"(\d+) nvls channels")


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


def _devices(text: str, sockets: bool) -> dict[str, list[str]]:
    """The ports behind each of NCCL's device numbers. It may fuse several into one."""
    devices = {}
    for kind, listed in _DEVICES.findall(text):
        if (kind == "Socket") == sockets:
            for number, entry in _DEVICE.findall(listed):
                devices[number] = [entry.partition(":")[0]] if sockets else _IB_PORT.findall(entry)
    for number, names in () if sockets else _FUSED.findall(text):
        if "+" in names or number not in devices:
            devices[number] = [name if ":" in name else f"{name}:1" for name in names.split("+")]
    # With Data Direct, NCCL has a second name for the same adapter.
    return {number: [port.replace("_dma:", ":") for port in ports] for number, ports in devices.items()}
