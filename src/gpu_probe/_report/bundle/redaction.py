"""Takes the names, serial numbers and addresses of other nodes out of text."""

import contextlib
import ipaddress
import re
from collections.abc import Collection, Mapping
from typing import Any

from gpu_probe._model.errors import UsageError
from gpu_probe._report.words import count
from gpu_probe._slurm.hostlists import expand_hosts

_HOST_LIST = re.compile(r"(?<![\w.-])(?:[\w.-]{0,200}\[\d[\d,-]*\]){1,4}[\w.-]{0,200}(?<!\.)")
_GPU_UUID = re.compile(r"(?:GPU-|MIG-|\b)([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)
_OTHER_ADDRESS = re.compile(
    r"(?<![\w:])(?:[0-9a-f]{2,3}:){15,19}[0-9a-f]{2,3}(?![\w:])"  # perftest's GID in decimal, or IPoIB's address
    r"|\b(?:[0-9a-f]{2}-){5}[0-9a-f]{2}\b|\b(?:[0-9a-f]{4}\.){2}[0-9a-f]{4}\b"  # A MAC address as switches write it
    r"|\bip(?:-\d{1,3}){4}\b"  # A host name in AWS
    r"|(?:(?<=guid)|(?<=guid:))[ =]*0x[0-9a-f]{12,16}\b",  # Without that word, such a number may be a wrong value.
    re.IGNORECASE,
)
_BEFORE_A_VERSION = re.compile(r"(?:cudnn|cublas|version)[\w-]{0,12}[ :=\"]{0,4}$", re.IGNORECASE)
_ADDRESS = re.compile(
    r"(?<![\d.])\d{1,3}(?:\.\d{1,3}){3}(?!\.?\d)"  # IPv4. A VBIOS has five parts.
    r"|(?<![\w:])(?:[0-9a-f]{0,4}:){2,15}[0-9a-f]{0,4}(?![\w:]|\.\d)",  # IPv6, a GID, a GUID or a MAC address
    re.IGNORECASE,
)
_HARDWARE_ADDRESS = re.compile(r"(?:[0-9a-f]{2}:){5,15}[0-9a-f]{2}|(?:[0-9a-f]{4}:){3}[0-9a-f]{4}", re.IGNORECASE)
_PLAIN_WORD, _LONG_NUMBER = 4, 10


class Redactor:
    """Each other node becomes "peer-N", so that a reader can still tell two partners apart."""

    def __init__(self, own: Collection[str], others: Mapping[str, str], serials: Collection[str]) -> None:
        """`own` has the node's names, addresses and UUIDs. `others` maps each name of another node to that node."""
        self._own = {name.lower() for name in own}
        self._others = {name.lower(): node for name, node in others.items() if name.lower() not in self._own}
        self._serials, self._aliases = {serial.lower() for serial in serials} - self._own, dict[str, str]()
        # Thousands of names have only a few shapes, which keeps the pattern short.
        shapes = {_shape(name) for name in (*self._own, *self._others, *self._serials) if name}
        self._names = re.compile("|".join(sorted(shapes, key=len, reverse=True)) or "(?!)", re.IGNORECASE)

    def text(self, text: str) -> str:
        text = _HOST_LIST.sub(self._host_list, text) if "[" in text else text
        text = _GPU_UUID.sub(self._uuid, text)
        text = self._without_names(_ADDRESS.sub(self._address, text))
        return _OTHER_ADDRESS.sub(self._other_address, text)

    def data(self, value: Any) -> Any:
        """Redacts all strings in decoded JSON."""
        if isinstance(value, dict):
            return {self.text(key): self.data(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.data(item) for item in value]
        return self.text(value) if isinstance(value, str) else value

    def _without_names(self, text: str) -> str:
        def replaced(match: re.Match[str]) -> str:
            name = match[0].lower()
            if name in self._others:
                return self._aliases.setdefault(self._others[name], f"peer-{len(self._aliases) + 1}")
            if name in self._serials:
                return "serial-of-a-peer"
            # An unknown name of a known shape, such as gpu7-ib1, can still start with a known one.
            start = re.match(r"\D*\d+", match[0])
            is_longer = name not in self._own and start and start.end() < len(name)
            return self._without_names(start[0]) + match[0][start.end() :] if start and is_longer else match[0]

        return self._names.sub(replaced, text)

    def _uuid(self, match: re.Match[str]) -> str:
        is_own = any(f"{kind}-{match[1].lower()}" in self._own for kind in ("gpu", "mig"))
        return match[0] if is_own else "GPU-of-a-peer"

    def _other_address(self, match: re.Match[str]) -> str:
        return match[0] if match[0].lower() in self._own else " " * (match[0][0] in " =") + "an-address"

    def _host_list(self, match: re.Match[str]) -> str:
        with contextlib.suppress(UsageError):
            names = expand_hosts(match[0])
            if any(self._names_another_node(name) for name in names[:1000]):
                own = [name for name in names if name.lower() in self._own]
                return " and ".join([*own, count(len(names) - len(own), "other node")])
        return match[0]

    def _names_another_node(self, name: str) -> bool:
        return any(known[0].lower() in self._others for known in self._names.finditer(name))

    def _address(self, match: re.Match[str]) -> str:
        """No address of the cluster is known for sure, so every one goes that is not the node's own."""
        before = match.string[max(0, match.start() - 24) : match.start()]
        if match[0].lower() in self._own or _BEFORE_A_VERSION.search(before):
            return match[0]
        try:
            address = ipaddress.ip_address(match[0])
        except ValueError:
            return "an-address" if _HARDWARE_ADDRESS.fullmatch(match[0]) else match[0]
        return match[0] if address.is_loopback or address.is_unspecified else "an-address"


def _shape(name: str) -> str:
    """A name with a number is found even inside a longer word. A plain word is found only as a whole."""
    pattern = r"\d+".join(map(re.escape, re.split(r"\d+", name)))
    is_distinct = len(name) >= (_LONG_NUMBER if name[0].isdecimal() else _PLAIN_WORD) and re.search(r"\d", name)
    return ("" if is_distinct else "(?<![a-z0-9])") + pattern + ("" if name[-1].isdecimal() else "(?![a-z0-9])")
