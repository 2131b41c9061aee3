"""Judges the events that matched the table of kernel signatures. Each signature has its own code."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import product

from msgspec.structs import replace

from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding, Status
from gpu_probe._parsers.kernel_events import Event
from gpu_probe._parsers.kernel_signatures import NOT_UNDERSTOOD, SIGNATURES

_BOOT_SECONDS = 60
_INCIDENT_SECONDS = 60
_ANY_DEVICE = "*"
_MILDEST_FIRST: tuple[Status, ...] = ("pass", "warn", "error", "fail")

_CODES = {
    name: Code(f"kernel-log.{name}", signature.means, signature.action)
    for name, signature in SIGNATURES.items()
    if signature.role != "noise"
}


def name(event: Event) -> str:
    """Names an event that was ignored. The suffix "-storm" is dropped, since the event was too rare to be one."""
    return f"{event.lines:,} x {_key(event).removesuffix('-storm')}"


def judge(event: Event, is_live: bool) -> Finding:
    signature, status = SIGNATURES[_key(event)], _status(event)
    if is_live and signature.role == "not understood":
        # A run goes on to test the node, so it can be lenient. `explain` has only the saved log.
        status = _milder(status, signature.before_the_run)
    device = event.address or (event.device or "").partition(":")[2]
    place = f" about {device}" if device and device not in event.text else ""
    times = f" ({event.lines:,} times)" if event.lines > 1 else ""
    quote = event.text if event.text.endswith("...") else event.text.removesuffix(".")
    return _CODES[_key(event)](status, f'{signature.means} The log says{place}: "{quote}"{times}.')


def affects(event: Event) -> str:
    return SIGNATURES[_key(event)].affects if event.kind == "signature" else "device"


def worst_before_the_run(event: Event) -> Status:
    if event.kind != "signature":
        return "warn"
    worst = SIGNATURES[_key(event)].before_the_run
    # What is logged at boot may be a record from before a repair.
    return _milder(worst, "warn") if _is_from_boot(event) else worst


def with_running_totals(parts: Iterable[Sequence[Event]]) -> Iterator[list[Event]]:
    """Yields the events of each part of one log. An event that can be a storm includes the earlier parts' lines."""
    totals: Counter[object] = Counter()

    def with_total(event: Event) -> Event:
        if event.kind != "signature" or not SIGNATURES[_key(event)].storm:
            return event
        key = event.signature, event.address, event.device
        totals[key] += event.lines
        return replace(event, lines=totals[key])

    return ([*map(with_total, events)] for events in parts)


def without_repeats(events: Sequence[Event]) -> list[Event]:
    """Drops an event if another event gives more detail about the same incident."""
    latest: dict[tuple[str | None, ...], float] = {}
    for event in (event for event in events if event.kind == "signature" and _status(event) != "pass"):
        device = event.address or event.device
        for place in (device, _ANY_DEVICE) if device else (None,):
            key = event.host, event.signature, place
            latest[key] = max(latest.get(key, 0), event.uptime or 0)

    def is_repeat(event: Event) -> bool:
        device, began = event.address or event.device, (event.uptime or 0) - _INCIDENT_SECONDS
        others = product(SIGNATURES[_key(event)].superseded_by, (device,) if device else (None, _ANY_DEVICE))
        keys = ((event.host, *other) for other in others if other != (event.signature, device))
        return any(key in latest and latest[key] >= began for key in keys)

    return [event for event in events if event.kind != "signature" or not is_repeat(event)]


def _key(event: Event) -> str:
    """Returns the event's signature name. A run stored by a newer version may name one that this version lacks."""
    return event.signature if event.signature and event.signature in _CODES else NOT_UNDERSTOOD


def _status(event: Event) -> Status:
    signature = SIGNATURES[_key(event)]
    if signature.storm and not event.goes_on:
        in_a_minute, in_all = signature.storm
        if event.most_in_a_minute < in_a_minute and event.lines < in_all:
            return "pass"
    return _milder(signature.status, signature.at_boot) if _is_from_boot(event) else signature.status


def _is_from_boot(event: Event) -> bool:
    return event.uptime is not None and event.uptime < _BOOT_SECONDS


def _milder(one: Status, other: Status) -> Status:
    return min(one, other, key=_MILDEST_FIRST.index)
