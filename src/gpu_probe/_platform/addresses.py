"""Finds the names, addresses and ports by which nodes reach each other."""

import contextlib
import ipaddress
import socket

from gpu_probe._platform.host import node_name


def names() -> tuple[str, ...]:
    """Returns this node's names. The last is its IP address, for when other nodes cannot resolve its name."""
    candidates = [socket.gethostname(), node_name()]
    with contextlib.suppress(OSError, UnicodeError):
        candidates.append(socket.gethostbyname(candidates[0]))
    return tuple(dict.fromkeys(candidates))


def resolve(name: str) -> str | None:
    """Returns the IP address of a name, preferring IPv4, or None if the name does not resolve."""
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
