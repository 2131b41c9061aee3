"""Judges the kernel log. A repair leaves no line in the log, so most events from before the run only warn."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.health import kernel_faults, xids
from gpu_probe._checks.health.state import REBOOT
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.errors import NotApplicable
from gpu_probe._model.gpu_inventory import GpuInventory
from gpu_probe._model.quantities import Size
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._model.task import Evidence, Task
from gpu_probe._parsers import kernel_log
from gpu_probe._parsers.kernel_log import Event
from gpu_probe._platform import kernel

_GET_ACCESS = "Run as root or with kernel.dmesg_restrict=0; in a container, add /dev/kmsg and CAP_SYSLOG."

_GPU_OFF_BUS = Code(
    "kernel-log.gpu-off-bus", "The GPU fell off the bus: it no longer answers the driver.", REBOOT, gpu_is_gone=True
)
_GPU_NO_POWER = Code("kernel-log.gpu-no-power", "The GPU's power cables are not all connected.", xids.CABLES)
_GPU_NOT_STARTED = Code(
    "kernel-log.gpu-not-started",
    "The driver could not initialize a GPU.",
    "Read the NVRM lines before this one, and reboot. If it comes back, check the BIOS, the driver, then the GPU.",
    is_unusable=True,
)
_DRIVER_MISMATCH = Code(
    "kernel-log.driver-mismatch",
    "The driver's library and its kernel module differ in version.",
    "The driver was upgraded under the running kernel: reboot the node.",
)
_CUT_SHORT = Code(
    "kernel-log.cut-short", "An Xid cannot be read: its line is missing or truncated.", "Get the complete log."
)
_OK = Code("kernel-log.ok", "The kernel log has no event that points to a fault of the node.")
_WITHOUT_XID = {
    "off the bus": _GPU_OFF_BUS("fail"),
    "no power": _GPU_NO_POWER("fail"),
    "not started": _GPU_NOT_STARTED("error"),
    "mismatch": _DRIVER_MISMATCH("error"),
    "cut short": _CUT_SHORT("error"),
}


class History(msgspec.Struct, frozen=True):
    events: list[Event]
    lines: Size
    uptime: float
    """The seconds from boot to when the log was read."""
    first_uptime: float | None = None
    only_xids: bool = True
    """True in records of older versions, which looked only for the NVIDIA driver's events."""


def measure(task: Task) -> Iterator[History]:
    task.need_gpus()
    try:
        with kernel.KernelLog() as log:
            parser = kernel_log.parse(log.lines())
    except OSError as error:
        raise NotApplicable(f"the kernel log cannot be read ({error.strerror})", _GET_ACCESS) from None
    if not parser.lines:
        raise NotApplicable("the kernel log appears empty, as it does in a sandbox", _GET_ACCESS)
    yield History(parser.events(), parser.lines, kernel.uptime(), parser.first_uptime, only_xids=False)


def judge(evidence: Evidence[History]) -> Iterator[Finding]:
    log, gpu_inventory = evidence.readings[0], evidence.gpu_inventory or GpuInventory()
    history = evidence.config.limits.xid_history
    findings = (
        _judge_past(event, finding, 0 if event.uptime is None else log.uptime - event.uptime, history, gpu_inventory)
        for event, finding in judge_events(log.events, gpu_inventory)
    )
    if problems := [finding for finding in findings if finding.status != "pass"]:
        yield from problems
    else:
        yield clean(log.lines, log.events, log.uptime - (log.first_uptime or 0), log.only_xids)


class PastEvent(NamedTuple):
    key: str
    """It changes whenever the event is logged again."""
    age: float
    finding: Finding
    """The finding that the event would be if it had happened during the run."""


def past_events(evidence: Evidence[History]) -> Iterator[PastEvent]:
    log = evidence.readings[0]
    for event, finding in judge_events(log.events, evidence.gpu_inventory or GpuInventory()):
        key = f"{finding.code} {event.address or event.device} {event.uptime}"
        yield PastEvent(
            key, 0 if event.uptime is None else log.uptime - event.uptime, replace(finding, check=CHECK.name)
        )


def clean(lines: int, harmless: Sequence[Event], seconds: float | None = None, only_xids: bool = False) -> Finding:
    extent = f"{lines:,} line{'s' * (lines != 1)}" + ("" if seconds is None else f" from the last {_duration(seconds)}")
    if not harmless:
        return _OK("pass", f"No Xid{'' if only_xids else ' or other known error'} in {extent}.")
    names = ", ".join(dict.fromkeys(map(_name, harmless)))
    return _OK("pass", f"No event that points to a node fault in {extent} (ignored: {names}).")


def _name(event: Event) -> str:
    if event.kind == "signature":
        return kernel_faults.name(event)
    return xids.name(event) if event.code else event.kind


def judge_events(events: Iterable[Event], gpu_inventory: GpuInventory) -> Iterator[tuple[Event, Finding]]:
    """Judges each event as if it had just happened. Leaves out events of GPUs that may belong to another job."""
    events = kernel_faults.without_repeats(list(events))
    job_gpus = {
        gpu.pci_address: gpu for gpu in (*gpu_inventory.cards, *(silent.gpu for silent in gpu_inventory.silent))
    }
    on_the_node = {*job_gpus, *(gpu.address for gpu in gpu_inventory.bus)}
    logged = {(event.host, event.address, event.code) for event in events if event.kind == "Xid"}
    off_bus = {(host, place) for host, address, code in logged if code == 79 for place in (address, None)}
    for event in events:
        if event.kind == "off the bus" and (event.host, event.address) in off_bus:
            continue
        if event.kind == "Xid named as a cause" and (event.host, event.address, event.code) in logged:
            continue
        finding = replace(_judge_event(event, gpu_inventory), node=event.host)
        if event.address and _is_about_a_gpu(event, event.address in on_the_node):
            if event.address in job_gpus or not gpu_inventory.confined:
                gpu = job_gpus.get(event.address) or Gpu(None, event.uuid, event.address)
                yield event, replace(finding, gpu=gpu)
            continue
        if part := f"pci:{event.address}" if event.address else event.device:
            finding = replace(finding, parts=(part,))
        # A switch, a NIC or a drive serves every job on the node, and the line does not say which job was affected.
        yield (
            event,
            _softened(finding) if gpu_inventory.confined and kernel_faults.affects(event) != "node" else finding,
        )


def _is_about_a_gpu(event: Event, is_in_inventory: bool) -> bool:
    if event.kind == "signature":
        return is_in_inventory or event.is_gpu or kernel_faults.affects(event) == "gpu"
    return event.kind != "SXid"


def _softened(finding: Finding) -> Finding:
    return replace(finding, status="warn") if finding.status == "fail" else finding


def _judge_event(event: Event, gpu_inventory: GpuInventory) -> Finding:
    if event.kind == "signature":
        # A saved log comes with no GPU inventory.
        return kernel_faults.judge(event, is_live=gpu_inventory != GpuInventory())
    return _WITHOUT_XID.get(event.kind) or xids.judge(event)


def _judge_past(event: Event, finding: Finding, age: float, history: float, gpu_inventory: GpuInventory) -> Finding:
    """Judges an event from before the run. It keeps its full severity only if its GPU does not respond now."""
    finding = replace(finding, message=f"{finding.message} That was {_duration(age)} before this run.")
    gone = finding.gpu and finding.gpu not in gpu_inventory.cards and finding.status in ("fail", "error")
    # Only a reboot, which empties the log, brings back a GPU that fell off the bus.
    off_bus = event.kind == "off the bus" or (event.kind != "SXid" and event.code == 79)
    if gone and (off_bus or (age <= history and not gpu_inventory.error)):
        return finding
    worst = kernel_faults.worst_before_the_run(event)
    # A container with the wrong library also logs a mismatch. The inventory check reports one that matters.
    if xids.is_a_programs_fault(event) or age > history or event.kind == "mismatch" or worst == "pass":
        return replace(finding, status="pass")
    if finding.status in ("pass", "warn", worst):
        return finding
    return replace(finding, status="warn", action=f"Unless this was already fixed: {finding.action}")


def _duration(seconds: float) -> str:
    size, unit = next(
        (pair for pair in ((86400, "days"), (3600, "h"), (60, "min")) if seconds >= 2 * pair[0]), (1, "s")
    )
    return f"{max(0, seconds) / size:.0f} {unit}"


CHECK = NodeCheck(
    name="kernel-log",
    proves="The kernel log has no recent Xid, SXid or other error that points at the node.",
    level="passive",
    reading=History,
    measure=measure,
    judge=judge,
    needs_driver=False,
)
