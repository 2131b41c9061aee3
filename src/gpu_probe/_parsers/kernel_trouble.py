"""Turns the lines of a kernel log that match a signature into events."""

import functools
import math
import re
from collections import OrderedDict
from dataclasses import dataclass, field

from gpu_probe._model.gpu_state import pci_address
from gpu_probe._parsers import kernel_signatures, kernel_stamps
from gpu_probe._parsers.kernel_events import MAX_EVENTS, Event, Events
from gpu_probe._parsers.kernel_signatures import NAMED_DEVICES, NOT_UNDERSTOOD, PCI_ADDRESS, SIGNATURES, compiled
from gpu_probe._parsers.kernel_stamps import Stamp

_BOOT = "Linux version "
_GPU = re.compile(rf"(?:\bnvidia |Initialized nvidia-drm .{{0,40}} for )({PCI_ADDRESS})")
_WORDS = {_BOOT, "nvidia 0", "nvidia-drm ", *(word for signature in SIGNATURES.values() for word in signature.words)}
_HEADING = "Hardware error from APEI"
_REPEATED = re.compile(r"message repeated (\d{1,9}) times: \[")
_REPORT_LINES = 100
_NETWORK_START_SECONDS = 600
_MAX_NOT_UNDERSTOOD = 5
_LONGEST_QUOTE = 160
_MAX_DEVICES = 1024


@functools.cache
def words_pattern() -> re.Pattern[str]:
    """Returns a pattern that matches every line that `Reader.read` may need."""
    return compiled(kernel_signatures.any_of(_WORDS))


@dataclass
class _Host:
    """The state that one host's earlier lines leave for reading its next lines."""

    has_booted: bool = False
    boot_clock: float | None = None
    report: str = ""
    """The name of the signature that matched last."""
    report_end: int = 0
    last: tuple[Event | None, int] = (None, 0)
    """The last event, and the position of its pattern in the signature."""
    heading: tuple[str, Stamp, int | None] | None = None
    """The heading of a firmware error report, kept until a later line gives its severity."""
    not_understood: dict[str, list[str]] = field(default_factory=dict)
    device_by_bridge: dict[str, str] = field(default_factory=dict)
    """For each PCI bridge, the device whose error it reported last."""
    is_down: dict[tuple[str, str], bool] = field(default_factory=dict)


class Reader:
    def __init__(self, events: Events, earlier: "Reader | None" = None) -> None:
        self.gpus: set[tuple[str | None, str]] = set()
        """The hosts and PCI addresses that the NVIDIA driver is bound to."""
        self._events = events
        self._hosts: OrderedDict[str | None, _Host] = OrderedDict()
        self._minutes: dict[object, tuple[float, int]] = earlier._minutes if earlier else {}
        """For each signature and device, the start of its current minute and the number of reports in that minute."""

    def note_xid(self, host: str | None, position: int) -> None:
        """Notes an Xid, so that the call trace that the driver prints after some Xids is not reported again."""
        state = self._state(host)
        state.report, state.report_end = "explained-trace", position + _REPORT_LINES

    def read(self, line: str, source: str | None, position: int, number: int | None) -> bool:
        """Returns whether the line is part of a report that matches a signature. `position` counts the log's lines."""
        stamp = kernel_stamps.read(line, source)
        state = self._state(stamp.host)
        if _BOOT in line and stamp.end:
            state.has_booted, state.boot_clock, state.is_down = True, stamp.clock, {}
        if "nvidia" in line and len(self.gpus) < MAX_EVENTS and (gpu := _GPU.search(line)):
            self.gpus.add((stamp.host, pci_address(gpu[1])))
        if stamp.uptime is None and stamp.clock and state.boot_clock and stamp.clock >= state.boot_clock:
            stamp = stamp._replace(uptime=stamp.clock - state.boot_clock)
        report = state.report if position <= state.report_end else ""
        if _HEADING in line:
            self._flush_heading(state)
            state.heading, state.report = (_quote(line[line.index(_HEADING) :]), stamp, number), ""
            return True

        for name, signature in kernel_signatures.candidates(line):
            if signature.ended_by and (match := compiled(signature.ended_by).search(line)):
                self._end(name, match["address"], stamp, state)
                return False
            patterns = (*signature.patterns, *(signature.stamped_patterns if stamp.end else ()))
            for pattern_index, pattern in enumerate(
                (*patterns, signature.after[report]) if report in signature.after else patterns
            ):
                if not (match := compiled(pattern).search(line)):
                    continue
                if signature.role == "not understood" and report and compiled(SIGNATURES[report].explains).search(line):
                    return True
                if signature.ended_by and not _has_just_begun(name, match["address"], stamp, state):
                    return False
                self._record(name, pattern_index, match, stamp, state, number)
                state.report, state.report_end = name, position + _REPORT_LINES
                return signature.role != "noise" or bool(stamp.end)
        return False

    def finish(self) -> None:
        """Lists the firmware reports that were truncated after their heading as not understood."""
        for state in self._hosts.values():
            self._flush_heading(state)

    def _flush_heading(self, state: _Host) -> None:
        if state.heading:
            (text, stamp, number), state.heading = state.heading, None
            self._add_not_understood(NOT_UNDERSTOOD, text, stamp, state, number)

    def _record(
        self, name: str, pattern_index: int, match: re.Match[str], stamp: Stamp, state: _Host, number: int | None
    ) -> None:
        signature, line = SIGNATURES[name], match.string
        if "[Hardware Error]" in line:
            state.heading = None
        if signature.role == "fault":
            event = self._count(name, pattern_index, match, stamp, state)
            event.text, event.line = event.text or _quote(line[match.start() :]), event.line or number
        elif signature.role == "not understood":
            self._add_not_understood(name, _quote(line[stamp.end or match.start() :]), stamp, state, number)

    def _count(self, name: str, pattern_index: int, match: re.Match[str], stamp: Stamp, state: _Host) -> Event:
        groups = match.groupdict()
        address, bridge = groups.get("address"), groups.get("bridge")
        # A corrected error does not show which device causes a later failure on the same bridge.
        if bridge and address and not SIGNATURES[name].storm and len(state.device_by_bridge) < _MAX_DEVICES:
            state.device_by_bridge[bridge] = address
        if bridge and not address:
            address = state.device_by_bridge.get(bridge, bridge)
        device = next((f"{kind}:{_quote(groups[kind])}" for kind in NAMED_DEVICES if groups.get(kind)), None)
        event = self._events.of("signature", 0, address, stamp.host, name, device)
        # In a log of several boots, a line from the last boot must not make earlier ones look like boot noise.
        if not event.signature or (event.uptime is not None and (stamp.uptime or math.inf) > event.uptime):
            event.uptime = stamp.uptime
        event.signature, event.device = name, device
        event.goes_on = bool(SIGNATURES[name].ended_by)

        is_same_report, state.last = state.last[0] is event and pattern_index > state.last[1], (event, pattern_index)
        if not is_same_report:
            count, now = int(groups.get("count") or 1), stamp.uptime or stamp.clock or 0
            key = event.host, event.address, name, device
            began, so_far = self._minutes.get(key, (now, 0))
            began, so_far = (began, so_far + count) if 0 <= now - began < 60 else (now, count)
            if len(self._minutes) < MAX_EVENTS or key in self._minutes:
                self._minutes[key] = began, so_far
            # rsyslog does not say over how long a message was repeated, so the repeats add only to the total.
            repeated = _REPEATED.search(match.string, 0, match.start())
            event.lines += count * (int(repeated[1]) if repeated else 1)
            event.most_in_a_minute = max(event.most_in_a_minute, so_far)
        return event

    def _add_not_understood(self, name: str, text: str, stamp: Stamp, state: _Host, number: int | None) -> None:
        """Keeps the first few distinct lines, and the latest one, which shows whether the error is recent."""
        texts = state.not_understood.setdefault(name, [])
        if text not in texts and len(texts) < _MAX_NOT_UNDERSTOOD - 1:
            texts.append(text)
        event = self._events.of("signature", 0, None, stamp.host, name, text if text in texts else None)
        if not event.lines or text not in texts:
            event.text, event.line = text, number
        event.signature, event.uptime, event.lines = name, stamp.uptime, event.lines + 1

    def _end(self, name: str, address: str, stamp: Stamp, state: _Host) -> None:
        if len(state.is_down) < _MAX_DEVICES or (name, address) in state.is_down:
            state.is_down[name, address] = False
        if event := self._events.by_key.get(("signature", 0, pci_address(address), stamp.host, name, None)):
            event.goes_on = False

    def _state(self, host: str | None) -> _Host:
        if host not in self._hosts:
            if len(self._hosts) >= MAX_EVENTS:
                self._hosts.popitem(last=False)
            self._hosts[host] = _Host()
        return self._hosts[host]


def _has_just_begun(name: str, address: str, stamp: Stamp, state: _Host) -> bool:
    """Marks a link as down, and returns whether it was up. An unused port also logs "down" when it is set up."""
    was_surely_set_up = not state.has_booted and (stamp.uptime or 0) > _NETWORK_START_SECONDS
    was_down = state.is_down.get((name, address), not was_surely_set_up)
    if len(state.is_down) < _MAX_DEVICES or (name, address) in state.is_down:
        state.is_down[name, address] = True
    return not was_down


def _quote(text: str) -> str:
    text = " ".join(text[: 4 * _LONGEST_QUOTE].split())
    text = text if text.isprintable() else "".join(filter(str.isprintable, text))
    return text if len(text) <= _LONGEST_QUOTE else f"{text[: _LONGEST_QUOTE - 3]}..."
