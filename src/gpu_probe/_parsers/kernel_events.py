"""The events found in a kernel log. They are stored in run folders, so they may only gain fields and values."""

from typing import Literal

import msgspec

from gpu_probe._model.gpu_state import pci_address

MAX_EVENTS = 10_000

Kind = Literal[
    "Xid",
    "SXid",
    "off the bus",
    "no power",
    "not started",
    "mismatch",
    "cut short",
    "Xid named as a cause",
    "signature",
]


class Event(msgspec.Struct, omit_defaults=True):
    """An event holds all the lines of one kind and code about one device."""

    kind: Kind
    code: int = 0
    address: str | None = None
    """The PCI address. In an SXid's or a signature's event, it need not be a GPU's."""
    uuid: str | None = None
    host: str | None = None
    lines: int = 0
    """The number of lines. For a signature, all lines of one report count as one."""
    line: int | None = None
    """The number of the first line."""
    fatal: bool | None = None
    """Whether the log calls the error fatal, or None if the log does not say."""
    recovery_action: str | None = None
    programs: list[str] = []
    uptime: float | None = None
    """The seconds from boot to the last line, if the log has that time."""
    signature: str | None = None
    device: str | None = None
    """The name of a device that has no PCI address, such as "disk:nvme0"."""
    is_gpu: bool = False
    """Whether the log shows that a signature's address belongs to a GPU."""
    text: str = ""
    """The first line, or for a signature the part of it that matched."""
    most_in_a_minute: int = 0
    goes_on: bool = False
    """Whether the fault continues: the kernel logs the end of such a fault, and has not done so."""


class Events:
    """Collects events, up to a limit that bounds memory use."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[object, ...], Event] = {}
        self.latest: Event | None = None

    def of(self, kind: Kind, code: int, address: str | None, host: str | None, *more: object) -> Event:
        """Returns the event that these values identify, and creates it on first use."""
        address = address and pci_address(address)
        key = (kind, code, address, host, *more)
        if key not in self.by_key and len(self.by_key) >= MAX_EVENTS:
            key, kind, code, address, host = ("cut short", 0, None, None), "cut short", 0, None, None
        self.latest = self.by_key.get(key) or self.by_key.setdefault(key, Event(kind, code, address, host=host))
        return self.latest
