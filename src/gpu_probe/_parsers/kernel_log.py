"""Finds the events in a kernel log from dmesg, journalctl, syslog, /dev/kmsg or a serial console."""

import re
from collections.abc import Iterable

from gpu_probe._model.gpu_state import pci_address
from gpu_probe._parsers import kernel_trouble
from gpu_probe._parsers.kernel_events import MAX_EVENTS, Events, Kind
from gpu_probe._parsers.kernel_events import Event as Event
from gpu_probe._parsers.kernel_signatures import PCI_ADDRESS, SIGNATURES
from gpu_probe._parsers.kernel_stamps import DMESG, KMSG, SYSLOG

_ADDRESS = f"({PCI_ADDRESS})"
# The comma shows that the code is complete. Without it, a truncated 119 would be read as 11.
_XID = re.compile(rf"\b(S?Xid) \((?:PCI:)?{_ADDRESS}[^)]{{0,40}}\): (\d{{1,6}}),(.*)")
_BROKEN_XID = re.compile(r"NVRM: X(?:id|i?$)|SXid \(")
_IDENTITY = re.compile(rf"NVRM: GPU at (?:PCI:)?{_ADDRESS}: (GPU-[0-9a-f-]{{36}})")
_GPU = re.compile(rf"NVRM: .{{0,20}}?GPU (?:at )?{_ADDRESS}")
_PROGRAM = re.compile(r"\bname=([^,<]{1,40}),")
_FATAL = re.compile(r"\b(non-?)?fatal\b", re.IGNORECASE)
_RECOVERY = re.compile(r" to 0x\w+ \(([^)]{1,40})\)")
_CAUSE = re.compile(r"caused by previous Xid (\d{1,6})")
_SWITCH_BY_MANAGER = re.compile(rf"NVSwitch ((?:non[ -]?)?fatal) error (\d{{1,6}}) .{{0,60}}bus id {_ADDRESS}")
# These faults have no Xid. The first phrase can be on the last line of a three-line message.
_PHRASES_WITHOUT_XID: dict[str, Kind] = {
    "fallen off the bus": "off the bus",
    "GPU lost from the bus": "off the bus",
    "necessary power cables": "no power",
    "RmInitAdapter failed": "not started",
    "probe routine failed": "not started",
    "region assigned to your NVIDIA device is invalid": "not started",
    "unexpected WPR2 already up": "not started",
    "API mismatch": "mismatch",
}
_KERNEL_WORDS = re.compile(
    r" (?:nvidia(?:-\w+)?:|Linux version|pci|pcieport|usb|mlx5_core|EXT4-fs|audit:|systemd\[1\]:|IPv6:|overlayfs:) "
)
# `dmesg -t` prints no timestamps, so only the kernel's command line shows that a boot log begins.
_COMMAND_LINE = re.compile(r"ommand line:(?: .{0,500})? (?:BOOT_IMAGE=|root=(?:/dev/|[A-Z]{4,9}=|live:))")
_UNSTAMPED = re.compile(
    rf"(?:[\w.-]{{1,200}}: )?(?:[a-z][\w-]{{1,30}} {PCI_ADDRESS}[: ]"
    r"|ACPI(?::| BIOS| Error| Warning)|\[Firmware \w+\]: |(?:usb|ata) ?\d[\d.-]{0,20}: )"
)
_MAX_PROGRAMS = 8
_MAX_CHARACTERS = 400


class Parser:
    def __init__(self, earlier: "Parser | None" = None) -> None:
        """`earlier` is the parser of the preceding lines, whose errors also count towards an error storm."""
        self.lines = 0
        """The number of lines that look like the kernel's."""
        self.is_unstamped = False
        """Whether this is inside a boot log without timestamps, where any line may be the kernel's."""
        self.guessed_lines = 0
        """How many of `lines` were counted only because they are inside a boot log without timestamps."""
        self.certain = False
        """Whether this is certainly a kernel log. Timestamps do not prove it: other programs use dmesg's format."""
        self.first_uptime: float | None = None
        self._events = Events()
        earlier_reader = earlier._signatures if earlier else None
        self._signatures: kernel_trouble.Reader = kernel_trouble.Reader(self._events, earlier_reader)
        self._has_keyword = kernel_trouble.words_pattern().search
        self._position = 0
        self._uuids: dict[tuple[str | None, str], str] = {}
        self._last_gpu: dict[str | None, str] = {}

    def feed(self, line: str, host: str | None = None, number: int | None = None) -> bool:
        """Returns whether the line is surely the kernel's."""
        self._position += 1
        record = KMSG.search(line, 0, 120) if ";" in line else None
        syslog = SYSLOG.search(line, 0, 330) if "kernel" in line else None
        driver = "NVRM" in line or "Xid" in line or "NVSwitch" in line
        uptime = int(record[1]) / 1e6 if record else None
        if self.first_uptime is None:
            self.first_uptime = uptime
        if xid_event := self._read(line, (syslog[1] if syslog else None) or host, uptime, number) if driver else None:
            self._signatures.note_xid(xid_event.host, self._position)
        known = xid_event or (self._has_keyword(line) and self._signatures.read(line, host, self._position, number))
        if not (known or record or syslog or ("NVRM: " in line if driver else DMESG.search(line, 0, 80))):
            if self.is_unstamped or ("ommand line: " in line and _COMMAND_LINE.search(line, 0, 1000)):
                self._read_unstamped(line)
            return False
        self.lines += 1
        is_sure = bool(known or record or driver)
        self.certain = self.certain or is_sure or bool((syslog and syslog[1]) or _KERNEL_WORDS.search(line))
        return is_sure

    def take_latest_event(self) -> Event | None:
        """Returns the event to which a line has added since the last call."""
        event, self._events.latest = self._events.latest, None
        return event

    def end_unstamped(self) -> None:
        """Notes that another program's output begins."""
        self.is_unstamped = False

    def _read_unstamped(self, line: str) -> None:
        self.is_unstamped, self.lines = True, self.lines + 1
        if _UNSTAMPED.match(line):
            self.certain = True
        else:
            self.guessed_lines += 1

    def add(self, kind: Kind, code: int, address: str | None, host: str | None = None) -> Event:
        event = self._events.of(kind, code, address, host)
        event.lines += 1
        return event

    def events(self) -> list[Event]:
        self._signatures.finish()
        events = list(self._events.by_key.values())
        reported = {(event.host, event.address) for event in events if event.kind not in ("signature", "SXid")}
        gpus = {*reported, *self._uuids, *self._signatures.gpus}
        for event in events:
            event.uuid = self._uuids.get((event.host, event.address or ""))
            event.is_gpu = bool(event.kind == "signature" and event.address and (event.host, event.address) in gpus)
        events = [e for e in events if e.is_gpu or not (e.signature and SIGNATURES[e.signature].only_on_a_gpu)]
        # The driver logs a GPU's UUID only before an Xid, so a UUID alone means that the Xid's line is missing.
        orphans = [key for key in self._uuids if key not in reported]
        return [*events, *(Event("cut short", 0, address, host=host, lines=1) for host, address in orphans)]

    def _read(self, line: str, host: str | None, uptime: float | None, number: int | None) -> Event | None:
        if len(self._last_gpu) < MAX_EVENTS and (named := _GPU.search(line)):
            self._last_gpu[host] = named[1]
        if match := _XID.search(line):
            event = self.add("SXid" if match[1] == "SXid" else "Xid", int(match[3]), match[2], host)
            _read_details(event, match[4])
            if event.code == 45 and (cause := _CAUSE.search(match[4])):
                earlier = self.add("Xid named as a cause", int(cause[1]), match[2], host)
                earlier.uptime, earlier.line = uptime, earlier.line or number
        elif match := _SWITCH_BY_MANAGER.search(line):
            event = self.add("SXid", int(match[2]), match[3], host)
            event.fatal = event.fatal or match[1] == "fatal"
        elif kind := next(
            (kind for words, kind in _PHRASES_WITHOUT_XID.items() if words in line and "NVRM" in line), None
        ):
            named_gpu = _GPU.search(line) or "fallen off" in line
            event = self.add(kind, 0, self._last_gpu.get(host) if named_gpu else None, host)
        elif _BROKEN_XID.search(line):
            event = self.add("cut short", 0, None, host)
        else:
            if len(self._uuids) < MAX_EVENTS and (match := _IDENTITY.search(line)):
                self._uuids[host, pci_address(match[1])] = match[2]
            return None
        event.uptime, event.line = uptime, event.line or number
        event.text = event.text or line[max(0, line.find("NVRM")) :][:_MAX_CHARACTERS].strip()
        return event


def parse(lines: Iterable[str]) -> Parser:
    parser = Parser()
    for line in lines:
        parser.feed(line)
    return parser


def _read_details(event: Event, text: str) -> None:
    program = _PROGRAM.search(text)
    # The driver logs the thread's name, and one Python program has many threads.
    name = re.sub(r"^(?:python|pt_).*", "python", program[1]) if program else None
    if name and name not in event.programs and len(event.programs) < _MAX_PROGRAMS:
        event.programs.append(name)
    if recovery := _RECOVERY.search(text):
        if not event.fatal or recovery[1] != "None":
            event.fatal, event.recovery_action = recovery[1] != "None", recovery[1]
    elif word := _FATAL.search(text, program.end() if program else 0):
        event.fatal = event.fatal or not word[1]
