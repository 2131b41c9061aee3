"""Checks ECC, row remapping, page retirement, the InfoROM, and whether the driver asks for a reset."""

from collections.abc import Iterator

from gpu_probe._checks.health import site_limits, state
from gpu_probe._checks.health.state import REBOOT, REPLACE, RESET
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.config import Limits
from gpu_probe._model.gpu_state import MemoryHealth
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import gpu_readings
from gpu_probe._rules import tables

_MAX_RETIRED_PAGES = 59
_MAX_CORRECTED = 10_000
_MAX_CORRECTED_PER_MINUTE = 60
_TURN_ECC_ON = "Turn it on (nvidia-smi -e 1) and reboot, or set limits.ecc = false."

_ECC_UNCORRECTABLE = Code("memory-health.ecc-uncorrectable", "The GPU had uncorrectable ECC errors.", RESET)
_ECC_CORRECTED_HIGH = Code(
    "memory-health.ecc-corrected-high",
    "ECC corrected many errors.",
    "Run a burn-in with --level deep, and have the GPU serviced if the count keeps growing.",
)
_IMEX_RECOVERY = Code(
    "memory-health.imex-recovery",
    "The driver asks for the IMEX domain to be recovered.",
    "Restart nvidia-imex on the nodes of this NVLink domain.",
)
_RECOVERY_ASKED = Code("memory-health.recovery-asked", "The driver asks for a reset or a reboot.", RESET)
_REMAP_FAILED = Code("memory-health.remap-failed", "A bad memory row could not be remapped.", REPLACE)
_UNREPAIRABLE = Code("memory-health.unrepairable", "The driver reports bad GPU memory that it cannot repair.", REPLACE)
_SRAM_WORN_OUT = Code(
    "memory-health.sram-worn-out", "Uncorrectable SRAM errors are over NVIDIA's threshold for replacement.", REPLACE
)
_REMAP_PENDING = Code(
    "memory-health.remap-pending", "A bad memory row is still in use: its remapping is pending.", RESET
)
_RETIREMENT_PENDING = Code(
    "memory-health.retirement-pending", "A bad memory page is still in use: its retirement is pending.", RESET
)
_REPAIR_PENDING = Code(
    "memory-health.repair-pending", "The repair of a memory channel or a processing cluster is pending.", RESET
)
_RETIRED_PAGES_HIGH = Code(
    "memory-health.retired-pages-high", "The GPU has almost run out of pages to retire.", REPLACE
)
INFOROM_CORRUPT = Code(
    "memory-health.inforom-corrupt",
    "The InfoROM, which holds the GPU's record of bad memory, is corrupt.",
    "Ask the vendor to flash the InfoROM or to replace the GPU.",
)
_OLD_BINDING = Code(
    "memory-health.old-binding",
    "This nvidia-ml-py is too old to query pending repairs and worn-out SRAM.",
    "Upgrade it, and uninstall any package named pynvml.",
    is_unavailable=True,
)
_ECC_OFF = Code(
    "memory-health.ecc-off",
    "ECC is off, so memory errors are not detected.",
    _TURN_ECC_ON,
    is_unavailable=True,
)
_ECC_OFF_AFTER_REBOOT = Code(
    "memory-health.ecc-off-after-reboot",
    "ECC will be off after the next reboot.",
    _TURN_ECC_ON,
)
_ECC_UNKNOWN = Code(
    "memory-health.ecc-unknown",
    "limits.ecc requires ECC, but the GPU does not report that it is on.",
    _TURN_ECC_ON,
)
_REPAIRS_NOT_SHOWN = Code(
    "memory-health.repairs-not-shown", "Remapped rows and retired pages are not shown.", is_unavailable=True
)
_NOT_SHOWN = Code("memory-health.not-shown", "The GPU shows no ECC counts.", gap="not-applicable", is_unavailable=True)
_ECC_UNUSED = Code("memory-health.ecc-unused", "ECC is off, which is allowed for this GPU.", gap="not-applicable")
_OK = Code("memory-health.ok", "The GPU has no uncorrectable error, and no pending or failed repair.")


def measure(task: Task) -> Iterator[MemoryHealth]:
    return map(gpu_readings.memory_health, task.need_gpus())


def judge(evidence: Evidence[MemoryHealth]) -> Iterator[Finding]:
    def problems(memory: MemoryHealth) -> Iterator[Finding]:
        if memory.ecc is not False:
            yield from state.missing_value(evidence, memory, "ECC counts", _ecc_counts)
        yield from _problems(memory, evidence.config.limits)

    return state.judge_gpus(evidence.readings, problems, _summary)


def _ecc_counts(memory: MemoryHealth) -> tuple[int, int] | None:
    return None if memory.corrected is None or memory.uncorrected is None else (memory.corrected, memory.uncorrected)


def changes(before: MemoryHealth, after: MemoryHealth, seconds: float) -> Iterator[Finding]:
    known = {finding.code for finding in _flags(before)}
    yield from (finding for finding in _flags(after) if finding.code not in known)
    if uncorrected := state.growth(before.uncorrected, after.uncorrected):
        yield with_limit(
            _ECC_UNCORRECTABLE("fail", "Uncorrectable ECC errors occurred."), uncorrected, "errors", 0, "ECC"
        )
    corrected = state.growth(before.corrected, after.corrected)
    if corrected > (allowed := state.allowance(_MAX_CORRECTED_PER_MINUTE, seconds)):
        finding = _ECC_CORRECTED_HIGH("warn")
        yield with_limit(finding, corrected, "errors", allowed, tables.DEFAULT_SOURCE)


def recovery(action: str) -> Finding:
    message = f"The driver asks for a recovery action: {action}."
    if "imex" in action.lower():
        return _IMEX_RECOVERY("error", message)
    return _RECOVERY_ASKED("fail", message, REBOOT if "reboot" in action.lower() else RESET)


def _flags(memory: MemoryHealth) -> Iterator[Finding]:
    if memory.remap_failed:
        yield _REMAP_FAILED("fail")
    if memory.unrepairable:
        yield _UNREPAIRABLE("fail")
    if memory.sram_worn_out:
        yield _SRAM_WORN_OUT("fail")
    if memory.remap_pending:
        yield _REMAP_PENDING("fail")
    if memory.retirement_pending:
        yield _RETIREMENT_PENDING("fail")
    if memory.repair_pending:
        yield _REPAIR_PENDING("fail")
    if memory.recovery_action not in (None, "None"):
        yield recovery(memory.recovery_action or "")


def _problems(memory: MemoryHealth, limits: Limits) -> Iterator[Finding]:
    yield from _flags(memory)
    if memory.uncorrected:
        finding = _ECC_UNCORRECTABLE("fail", "There were uncorrectable ECC errors since the GPU was last reset.")
        yield with_limit(finding, memory.uncorrected, "errors", 0, "ECC")
    if memory.retired_pages and memory.retired_pages > _MAX_RETIRED_PAGES:
        finding = _RETIRED_PAGES_HIGH("fail")
        yield with_limit(finding, memory.retired_pages, "pages", _MAX_RETIRED_PAGES, "NVIDIA's rule for replacement")
    if memory.corrected and memory.corrected > _MAX_CORRECTED:
        finding = _ECC_CORRECTED_HIGH("warn", "ECC has corrected many errors since the GPU was last reset.")
        yield with_limit(finding, memory.corrected, "errors", _MAX_CORRECTED, tables.DEFAULT_SOURCE)
    if memory.inforom_valid is False:
        yield INFOROM_CORRUPT("warn")

    if memory.old_binding:
        yield _OLD_BINDING("skip")

    expects_ecc = not tables.model(memory.gpu.name).ecc_optional if limits.ecc is None else limits.ecc
    if limits.ecc and memory.ecc:
        yield site_limits.met("ecc")
    if expects_ecc and memory.ecc is False:
        yield _ECC_OFF("fail", source="limits.ecc") if limits.ecc else _ECC_OFF("warn")
    elif expects_ecc and memory.ecc_after_reboot is False:
        yield _ECC_OFF_AFTER_REBOOT("warn")
    elif limits.ecc and memory.ecc is None:
        yield _ECC_UNKNOWN("error", source="limits.ecc")
    elif memory.uncorrected is not None and memory.retirement_pending is None and not _shows_remapping(memory):
        yield _REPAIRS_NOT_SHOWN("skip")


def _shows_remapping(memory: MemoryHealth) -> bool:
    return memory.remap_pending is not None and memory.remap_failed is not None


def _summary(memory: MemoryHealth) -> Finding:
    rows = (memory.remapped_correctable, memory.remapped_uncorrectable)
    counts = {
        "uncorrectable and": memory.uncorrected,
        "corrected ECC errors,": memory.corrected,
        "rows remapped,": None if rows == (None, None) else sum(filter(None, rows)),
        "pages retired,": memory.retired_pages,
        "uncorrectable errors in its lifetime,": memory.uncorrected_ever or None,
    }
    if memory.corrected is None:
        counts = {"uncorrectable ECC errors,": counts.pop("uncorrectable and"), **counts}
    summary = " ".join(f"{count:,} {what}" for what, count in counts.items() if count is not None)
    if not summary:
        return (_ECC_UNUSED if memory.ecc is False else _NOT_SHOWN)("skip")
    if memory.uncorrected is None:
        summary += " ECC counts not shown,"
    return _OK("pass", f"{summary.rstrip(',')}.")


CHECK = NodeCheck(
    name="memory-health",
    proves="ECC is on and has detected no uncorrectable error, and no repair or reset is pending or has failed.",
    level="passive",
    per="gpu",
    reading=MemoryHealth,
    measure=measure,
    judge=judge,
)
