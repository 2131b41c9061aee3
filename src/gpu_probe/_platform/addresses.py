"""How nodes find each other."""

import contextlib
import ipaddress
import socket

from gpu_probe._platform.host import node_name


def names() -> tuple[str, ...]:
    """By which other nodes may find this one. The last serves where only the node itself knows its name."""
    found = [socket.gethostname(), node_name()]
    with contextlib.suppress(OSError, UnicodeError):
        found.append(socket.gethostbyname(found[0]))
    return tuple(dict.fromkeys(found))


def resolve(name: str) -> str | None:
    """IPv4 if there is a choice."""
    try:
        return str(min(socket.getaddrinfo(name, None), key=lambda entry: entry[0] != socket.AF_INET)[4][0])
    except (OSError, UnicodeError):
        return None


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("", 0))
        return int(listener.getsockname()[1])
