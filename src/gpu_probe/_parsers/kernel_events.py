"""What a kernel log says about a device. Events are stored in run folders, so they may only gain fields and values."""

from typing import Literal

import msgspec

from gpu_probe._model.gpu_state import pci_address

MOST_EVENTS = 10_000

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
    """A signature counts the lines of one report as one."""
    line: int | None = None
    """The number of the first line."""
    fatal: bool | None = None
    """It is set by the lines' own words, if they have any."""
    recovery_action: str | None = None
    programs: list[str] = []
    uptime: float | None = None
    """The time from boot to the last line, where the log tells it."""
    signature: str | None = None
    device: str | None = None
    """The name of a device that has no PCI address, such as "disk:nvme0"."""
    is_gpu: bool = False
    """The log shows that a signature's address is a GPU's."""
    text: str = ""
    """The first line that a signature matched."""
    most_in_a_minute: int = 0
    goes_on: bool = False
    """The kernel would have said that the fault is over, and has not."""


class Events:
    """Collects events, up to a number that bounds the memory."""

    def __init__(self) -> None:
        self.by_key: dict[tuple[object, ...], Event] = {}

    def of(self, kind: Kind, code: int, address: str | None, host: str | None, *more: object) -> Event:
        """Returns the event that these values name, which is new the first time."""
        address = address and pci_address(address)
        key = (kind, code, address, host, *more)
        if event := self.by_key.get(key):
            return event
        if len(self.by_key) >= MOST_EVENTS:
            return self.by_key.setdefault(("cut short", 0, None, None), Event("cut short"))
        return self.by_key.setdefault(key, Event(kind, code, address, host=host))
