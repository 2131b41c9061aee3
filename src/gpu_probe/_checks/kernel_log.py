"""Xid and SXid events. A reset leaves no line in the log, so an event from before the run mostly only warns."""

from collections.abc import Iterable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from gpu_probe import _limits
from gpu_probe._checks import memory_health
from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._checks.state import REBOOT, RESET
from gpu_probe._codes import Code
from gpu_probe._errors import NotApplicable
from gpu_probe._formats import kernel_log
from gpu_probe._formats.kernel_log import Event
from gpu_probe._records import Finding, Gpu, Status
from gpu_probe._system import kernel
from gpu_probe._system.survey import Survey

_MANY_PROGRAMS = 3
_GET_ACCESS = "Run as root or with kernel.dmesg_restrict=0; in a container, add /dev/kmsg and CAP_SYSLOG."
_SWITCH = "Exclude the node, and reset all its GPUs and switches or reboot. If this comes back, have it serviced."
_WATCH = "Burn the GPU in with --level deep, and have it serviced if this comes back."
_CABLES = "Exclude the node, power it off, and check the GPU's power cables."
_BY_KIND: dict[str, tuple[Status, str]] = {
    "application": ("warn", "Debug the program. Suspect the GPU only if this follows it from program to program."),
    "harmless": ("pass", ""),
    "watch": ("warn", _WATCH),
    "reset": ("fail", RESET),
    "reboot": ("fail", REBOOT),
    "inspect": ("fail", _CABLES),
    "heat": ("warn", "Check the node's fans, airflow or coolant."),
}

_GPU_OFF_BUS = Code(
    "kernel-log.gpu-off-bus", "The GPU fell off the bus: it no longer answers the driver.", REBOOT, gpu_is_gone=True
)
_GPU_NO_POWER = Code("kernel-log.gpu-no-power", "The GPU's power cables are not all connected.", _CABLES)
_GPU_NOT_STARTED = Code(
    "kernel-log.gpu-not-started",
    "The driver could not start a GPU.",
    "Read the NVRM lines before this one, and reboot. If it comes back, check the BIOS, the driver, then the GPU.",
)
_DRIVER_MISMATCH = Code(
    "kernel-log.driver-mismatch",
    "The driver's library and its kernel module differ in version.",
    "The driver was upgraded under the running kernel: reboot the node.",
)
_CUT_SHORT = Code(
    "kernel-log.cut-short", "An Xid cannot be read: its line is missing or cut short.", "Get the whole log."
)
_OK = Code("kernel-log.ok", "The kernel log has no event that counts against the node.")
_XID = Code(
    "kernel-log.xid",
    "The driver logged an Xid or SXid event.",
    "Follow the finding's action, which depends on the Xid.",
)
_WITHOUT_A_CODE = {
    "off the bus": _GPU_OFF_BUS("fail"),
    "no power": _GPU_NO_POWER("fail"),
    "not started": _GPU_NOT_STARTED("error"),
    "mismatch": _DRIVER_MISMATCH("error"),
    "cut short": _CUT_SHORT("error"),
}


class History(msgspec.Struct, frozen=True):
    events: list[Event]
    lines: int
    uptime: float
    """When the log was read."""
    first_uptime: float | None = None


def measure(task: Task) -> Iterator[History]:
    task.need_gpus()
    try:
        with kernel.KernelLog() as log:
            parser = kernel_log.parse(log.lines())
    except OSError as error:
        raise NotApplicable(f"the kernel log cannot be read ({error.strerror})", _GET_ACCESS) from None
    if not parser.lines:
        raise NotApplicable("the kernel log shows as empty, as it does in a sandbox", _GET_ACCESS)
    yield History(parser.events(), parser.lines, kernel.uptime(), parser.first_uptime)


def judge(evidence: Evidence[History]) -> Iterator[Finding]:
    log, survey = evidence.readings[0], evidence.survey or Survey()
    findings = (
        _in_hindsight(
            event, finding, log.uptime - (event.uptime or log.uptime), evidence.config.limits.xid_history, survey
        )
        for event, finding in judge_events(log.events, survey)
    )
    if problems := [finding for finding in findings if finding.status != "pass"]:
        yield from problems
    else:
        yield clean(log.lines, log.events, log.uptime - (log.first_uptime or 0))


def clean(lines: int, harmless: Sequence[Event], seconds: float | None = None) -> Finding:
    reach = f"{lines:,} lines" + ("" if seconds is None else f" from the last {_span(seconds)}")
    if not harmless:
        return _OK("pass", f"No Xid in {reach}.")
    names = ", ".join(dict.fromkeys(f"{event.kind} {event.code}" if event.code else event.kind for event in harmless))
    return _OK("pass", f"No event that counts against these GPUs in {reach} (set aside: {names}).")


def judge_events(events: Iterable[Event], survey: Survey) -> Iterator[tuple[Event, Finding]]:
    """As if each had just happened. Those of GPUs that may be another job's are left out."""
    events = list(events)
    ours = {gpu.pci_address: gpu for gpu in (*survey.cards, *(silent.gpu for silent in survey.silent))}
    fell = {(event.host, event.address) for event in events if (event.kind, event.code) == ("Xid", 79)}
    fell |= {(host, None) for host, _ in fell}
    for event in events:
        finding = replace(_judge_event(event), node=event.host)
        if event.kind == "SXid":
            # A switch serves every job on the node, and the line does not say whose link it was.
            yield event, _softened(finding) if survey.confined else finding
        elif event.kind == "off the bus" and (event.host, event.address) in fell:
            continue
        elif event.address and (event.address in ours or not survey.confined):
            yield event, replace(finding, gpu=ours.get(event.address) or Gpu(None, event.uuid, event.address))
        elif not event.address:
            yield event, _softened(finding) if survey.confined else finding


def _softened(finding: Finding) -> Finding:
    return replace(finding, status="warn") if finding.status == "fail" else finding


def _judge_event(event: Event) -> Finding:
    if event.kind in _WITHOUT_A_CODE:
        return _WITHOUT_A_CODE[event.kind]
    name = f"{event.kind} {event.code}" + (f" on the NVSwitch at {event.address}" if event.kind == "SXid" else "")
    if event.recovery_action:
        asked = memory_health.recovery(event.recovery_action)
        return replace(asked, message=f"{name}: {asked.message}") if event.fatal else _OK("pass", f"{name}.")

    entry = _limits.sxid(event.code) if event.kind == "SXid" else _limits.xid(event.code)
    kind, details = str(entry.kind), [f"{event.lines:,} lines"] if event.lines > 1 else []
    if kind == "message" or (event.kind == "SXid" and event.fatal):
        kind = "reset" if event.fatal else "watch"
        details.insert(0, {True: "fatal", False: "not fatal", None: "severity unknown"}[event.fatal])
    elif kind == "application":
        kind = "watch" if _follows_the_gpu(event) else kind
        details += event.programs
    status, action = _BY_KIND[kind]
    message = f"{name}: {entry.means}" + (f" ({', '.join(details)})." if details else ".")
    return _XID(status, message, _SWITCH if (event.kind, kind) == ("SXid", "reset") else action)


def _follows_the_gpu(event: Event) -> bool:
    return _limits.xid(event.code).kind == "application" and len(event.programs) >= _MANY_PROGRAMS


def _in_hindsight(event: Event, finding: Finding, age: float, history: float, survey: Survey) -> Finding:
    """An old event stands in full only against a GPU that does not answer now."""
    finding = replace(finding, message=f"{finding.message} That was {_span(age)} before this run.")
    gone = finding.gpu and finding.gpu not in survey.cards and finding.status in ("fail", "error")
    # Only a reboot, which empties the log, brings back a GPU that fell off the bus.
    fell = event.kind == "off the bus" or (event.kind, event.code) == ("Xid", 79)
    if gone and (fell or (age <= history and not survey.error)):
        return finding
    its_own_bug = event.kind == "Xid" and _limits.xid(event.code).kind == "application" and not _follows_the_gpu(event)
    # A container with the wrong library leaves a mismatch behind. The inventory tells of one that matters.
    if its_own_bug or age > history or event.kind == "mismatch" or finding.status == "pass":
        return replace(finding, status="pass")
    if finding.status == "warn":
        return finding
    return replace(finding, status="warn", action=f"Unless that was dealt with: {finding.action}")


def _span(seconds: float) -> str:
    size, unit = next(
        (pair for pair in ((86400, "days"), (3600, "h"), (60, "min")) if seconds >= 2 * pair[0]), (1, "s")
    )
    return f"{max(0, seconds) / size:.0f} {unit}"


CHECK = Check(
    name="kernel-log",
    proves="The kernel log has no recent Xid or SXid event that points at the hardware.",
    level="passive",
    scope="node",
    reading=History,
    measure=measure,
    judge=judge,
    loads_gpus=False,
)
