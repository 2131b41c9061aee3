"""Judges the NVIDIA driver's Xid and SXid events. Each one in the table has its own code, so it can be waived."""

from gpu_probe._checks.health import memory_health
from gpu_probe._checks.health.state import REBOOT, RESET
from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding, Status
from gpu_probe._parsers.kernel_events import Event
from gpu_probe._rules import tables

CABLES = "Exclude the node, power it off, and check the GPU's power cables."

_MANY_PROGRAMS = 3
_SWITCH = "Exclude the node, and reset all its GPUs and switches or reboot. If this comes back, have it serviced."
_BY_KIND: dict[str, tuple[Status, str]] = {
    "application": ("warn", "Debug the program. Suspect the GPU only if other programs get this Xid on it too."),
    "harmless": ("pass", ""),
    "watch": ("warn", "Run a burn-in with --level deep, and have the GPU serviced if this comes back."),
    "reset": ("fail", RESET),
    "reboot": ("fail", REBOOT),
    "inspect": ("fail", CABLES),
    "heat": ("warn", "Check the node's fans, airflow or coolant."),
}
_DEPENDS = "Follow the finding's action, which depends on what the driver's line says."


def _action(family: str, kind: str) -> str:
    if kind == "message":
        return _DEPENDS
    return _SWITCH if (family, kind) == ("SXid", "reset") else _BY_KIND[kind][1]


def _codes(family: str) -> list[Code]:
    prefix = family.lower()
    return [
        *(
            Code(
                f"{prefix}.{number}",
                f"{family} {number}: {entry.means}.",
                _action(family, entry.kind),
                gpu_is_gone=(family, number) == ("Xid", "79"),
            )
            for number, entry in tables.known_xids(prefix).items()
        ),
        Code(f"{prefix}.other", f"The driver logged an {family} that is not in gpu-probe's table.", _DEPENDS),
    ]


_CODES = {code.name: code for family in ("Xid", "SXid") for code in _codes(family)}


def name(event: Event) -> str:
    return f"{_family(event)} {event.code}"


def judge(event: Event) -> Finding:
    family = _family(event)
    code = _CODES.get(f"{family.lower()}.{event.code}") or _CODES[f"{family.lower()}.other"]
    title = name(event) + (f" on the NVSwitch at {event.address}" if family == "SXid" else "")
    if event.recovery_action:
        recovery = memory_health.recovery(event.recovery_action)
        if event.fatal:
            return code(recovery.status, f"{title}: {recovery.message}", recovery.action)
        return code("pass", f"{title}.", "")

    entry = tables.sxid(event.code) if family == "SXid" else tables.xid(event.code)
    kind, details = str(entry.kind), [f"{event.lines:,} lines"] if event.lines > 1 else []
    if event.kind == "Xid named as a cause":
        details = ["its own line is missing, but Xid 45 names it as the cause"]
    if kind == "message" or (family == "SXid" and event.fatal):
        kind = "reset" if event.fatal else "watch"
        details.insert(0, {True: "fatal", False: "not fatal", None: "severity unknown"}[event.fatal])
    elif kind == "application":
        kind = kind if is_a_programs_fault(event) else "watch"
        details += event.programs
    message = f"{title}: {entry.means}" + (f" ({', '.join(details)})." if details else ".")
    return code(_BY_KIND[kind][0], message, _action(family, kind))


def is_a_programs_fault(event: Event) -> bool:
    """Returns whether the program is the likely cause. If several had the Xid on one GPU, the GPU is more likely."""
    is_application_xid = _family(event) == "Xid" and tables.xid(event.code).kind == "application"
    return is_application_xid and len(event.programs) < _MANY_PROGRAMS


def _family(event: Event) -> str:
    return "SXid" if event.kind == "SXid" else "Xid"
