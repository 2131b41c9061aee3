"""Finds the NVIDIA driver's events in a kernel log, as dmesg, journalctl, syslog or /dev/kmsg gives it."""

import re
from collections.abc import Iterable
from typing import Literal

import msgspec

from gpu_probe._gpu_state import pci_address

_ADDRESS = r"([0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.\d)?)"
# The comma shows that the code is whole: 119 cut short is 11.
_XID = re.compile(rf"\b(S?Xid) \((?:PCI:)?{_ADDRESS}[^)]{{0,40}}\): (\d{{1,6}}),(.*)")
_BROKEN_XID = re.compile(r"NVRM: X(?:id|i?$)|SXid \(")
_IDENTITY = re.compile(rf"NVRM: GPU at (?:PCI:)?{_ADDRESS}: (GPU-[0-9a-f-]{{36}})")
_GPU = re.compile(rf"NVRM: .{{0,20}}?GPU (?:at )?{_ADDRESS}")
_PROGRAM = re.compile(r"\bname=([^,<]{1,40}),")
_FATAL = re.compile(r"\b(non-?)?fatal\b", re.IGNORECASE)
_RECOVERY = re.compile(r" to 0x\w+ \(([^)]{1,40})\)")
_KMSG = re.compile(r"(?<!\S)\d{1,4},\d{1,20},(\d{1,20}),[-+c](?:,[^;]{0,80})?;")
_SYSLOG = re.compile(r"(?:^|\s)(?:(\w[\w.-]{0,252}) )?(?:kern\.\w+ )?kernel(?:: | - - - )")
_SWITCH_BY_MANAGER = re.compile(rf"NVSwitch ((?:non[ -]?)?fatal) error (\d{{1,6}}) .{{0,60}}bus id {_ADDRESS}")
# Trouble that has no Xid. The first can end a message of three lines.
_WORDS: dict[str, "Kind"] = {
    "fallen off the bus": "off the bus",
    "GPU lost from the bus": "off the bus",
    "necessary power cables": "no power",
    "RmInitAdapter failed": "not started",
    "probe routine failed": "not started",
    "API mismatch": "mismatch",
}
_DMESG = re.compile(
    r"\[ *\d+\.\d{6}\]|\[\w{3} \w{3} +\d+ \d\d:\d\d:\d\d \d{4}\]|\[\w{3} ?\d+ \d\d:\d\d\]|T\d\d:\d\d:\d\d,\d{6}[+-]"
)
_KERNEL_WORDS = re.compile(
    r" (?:nvidia(?:-\w+)?:|Linux version|pci|pcieport|usb|mlx5_core|EXT4-fs|audit:|systemd\[1\]:|IPv6:|overlayfs:) "
)
_MOST_EVENTS = 10_000
_MOST_PROGRAMS = 8

Kind = Literal["Xid", "SXid", "off the bus", "no power", "not started", "mismatch", "cut short"]


class Event(msgspec.Struct, omit_defaults=True):
    """All the lines of one kind and code about one device."""

    kind: Kind
    code: int = 0
    address: str | None = None
    uuid: str | None = None
    host: str | None = None
    lines: int = 0
    line: int | None = None
    """The number of the first."""
    fatal: bool | None = None
    """By the lines' own words, if they have any."""
    recovery_action: str | None = None
    programs: list[str] = []
    uptime: float | None = None
    """At the last line. Known for /dev/kmsg only."""


class Parser:
    def __init__(self) -> None:
        self.lines = 0
        """That look like the kernel's."""
        self.certain = False
        """Other programs stamp their lines as dmesg does."""
        self.first_uptime: float | None = None
        self._events: dict[tuple[object, ...], Event] = {}
        self._uuids: dict[tuple[str | None, str], str] = {}
        self._last_gpu: dict[str | None, str] = {}

    def feed(self, line: str, host: str | None = None, number: int | None = None) -> bool:
        """Returns whether the line is surely the kernel's."""
        record = _KMSG.search(line, 0, 120) if ";" in line else None
        syslog = _SYSLOG.search(line, 0, 330) if "kernel" in line else None
        driver = "NVRM" in line or "Xid" in line or "NVSwitch" in line
        if not (record or syslog or driver or _DMESG.search(line, 0, 80)):
            return False
        uptime = int(record[1]) / 1e6 if record else None
        if self.first_uptime is None:
            self.first_uptime = uptime
        if found := self._read(line, (syslog[1] if syslog else None) or host) if driver else None:
            found.uptime, found.line = uptime, found.line or number
        if driver and not (found or record or syslog or "NVRM: " in line):
            return False
        self.lines += 1
        self.certain = self.certain or bool(record or driver or (syslog and syslog[1]) or _KERNEL_WORDS.search(line))
        return bool(record or driver)

    def add(self, kind: Kind, code: int, address: str | None, host: str | None = None) -> Event:
        address = address and pci_address(address)
        if len(self._events) >= _MOST_EVENTS and (kind, code, address, host) not in self._events:
            kind, code, address, host = "cut short", 0, None, None
        event = self._events.setdefault((kind, code, address, host), Event(kind, code, address, host=host))
        event.lines += 1
        return event

    def events(self) -> list[Event]:
        events = list(self._events.values())
        for event in events:
            event.uuid = self._uuids.get((event.host, event.address or ""))
        # The driver introduces a GPU only to report an Xid on it.
        reported = {(event.host, event.address) for event in events}
        orphans = [key for key in self._uuids if key not in reported]
        return [*events, *(Event("cut short", 0, address, host=host, lines=1) for host, address in orphans)]

    def _read(self, line: str, host: str | None) -> Event | None:
        if len(self._last_gpu) < _MOST_EVENTS and (named := _GPU.search(line)):
            self._last_gpu[host] = named[1]
        if match := _XID.search(line):
            event = self.add("SXid" if match[1] == "SXid" else "Xid", int(match[3]), match[2], host)
            _read_details(event, match[4])
        elif match := _SWITCH_BY_MANAGER.search(line):
            event = self.add("SXid", int(match[2]), match[3], host)
            event.fatal = event.fatal or match[1] == "fatal"
        elif kind := next((kind for words, kind in _WORDS.items() if words in line and "NVRM" in line), None):
            named_gpu = _GPU.search(line) or "fallen off" in line
            event = self.add(kind, 0, self._last_gpu.get(host) if named_gpu else None, host)
        elif _BROKEN_XID.search(line):
            event = self.add("cut short", 0, None, host)
        else:
            if len(self._uuids) < _MOST_EVENTS and (match := _IDENTITY.search(line)):
                self._uuids[host, pci_address(match[1])] = match[2]
            return None
        return event


def parse(lines: Iterable[str]) -> Parser:
    parser = Parser()
    for line in lines:
        parser.feed(line)
    return parser


def _read_details(event: Event, text: str) -> None:
    program = _PROGRAM.search(text)
    # The name is a thread's, and one Python program has many.
    name = re.sub(r"^(?:python|pt_).*", "python", program[1]) if program else None
    if name and name not in event.programs and len(event.programs) < _MOST_PROGRAMS:
        event.programs.append(name)
    if recovery := _RECOVERY.search(text):
        if not event.fatal or recovery[1] != "None":
            event.fatal, event.recovery_action = recovery[1] != "None", recovery[1]
    elif word := _FATAL.search(text, program.end() if program else 0):
        event.fatal = event.fatal or not word[1]
