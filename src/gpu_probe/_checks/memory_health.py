"""ECC, row remapping, page retirement, the InfoROM, and the driver's own call for a reset."""

from collections.abc import Iterator

from gpu_probe import _limits
from gpu_probe._checks import state
from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._checks.state import REBOOT, REPLACE, RESET, against
from gpu_probe._config import Limits
from gpu_probe._gpu_state import MemoryHealth
from gpu_probe._records import Finding
from gpu_probe._system import gpu_readings

_MOST_RETIRED_PAGES = 59
_MOST_CORRECTED = 10_000
_MOST_CORRECTED_A_MINUTE = 60
_WATCH = "Burn the GPU in with --level deep, and have it serviced if the count keeps growing."


def measure(task: Task) -> Iterator[MemoryHealth]:
    return map(gpu_readings.memory_health, task.need_gpus())


def judge(evidence: Evidence[MemoryHealth]) -> Iterator[Finding]:
    return state.judge_each(evidence.readings, lambda memory: _problems(memory, evidence.config.limits), _summary)


def changes(before: MemoryHealth, after: MemoryHealth, seconds: float) -> Iterator[Finding]:
    known = list(_flags(before))
    yield from (finding for finding in _flags(after) if finding not in known)
    if uncorrected := state.growth(before.uncorrected, after.uncorrected):
        yield against(Finding("fail", "Uncorrectable ECC errors occurred.", RESET), uncorrected, "errors", 0, "ECC")
    corrected = state.growth(before.corrected, after.corrected)
    if corrected > (allowed := state.allowance(_MOST_CORRECTED_A_MINUTE, seconds)):
        finding = Finding("warn", "ECC corrected many errors.", _WATCH)
        yield against(finding, corrected, "errors", allowed, _limits.OURS)


def recovery(action: str) -> Finding:
    message = f"The driver asks for a recovery action: {action}."
    if "imex" in action.lower():
        return Finding("error", message, "Restart nvidia-imex on the nodes of this NVLink domain.")
    return Finding("fail", message, REBOOT if "reboot" in action.lower() else RESET)


def _flags(memory: MemoryHealth) -> Iterator[Finding]:
    if memory.remap_failed:
        yield Finding("fail", "A bad memory row could not be remapped.", REPLACE)
    if memory.unrepairable:
        yield Finding("fail", "The driver says that the GPU has bad memory which it cannot repair.", REPLACE)
    if memory.sram_worn_out:
        yield Finding("fail", "Uncorrectable SRAM errors are over NVIDIA's threshold for replacement.", REPLACE)
    if memory.remap_pending:
        yield Finding("fail", "A bad memory row is still in use: its remapping is pending.", RESET)
    if memory.retirement_pending:
        yield Finding("fail", "A bad memory page is still in use: its retirement is pending.", RESET)
    if memory.repair_pending:
        yield Finding("fail", "The repair of a memory channel or a processing cluster is pending.", RESET)
    if memory.recovery_action not in (None, "None"):
        yield recovery(memory.recovery_action or "")


def _problems(memory: MemoryHealth, limits: Limits) -> Iterator[Finding]:
    yield from _flags(memory)
    if memory.uncorrected:
        finding = Finding("fail", "There were uncorrectable ECC errors since the GPU was last reset.", RESET)
        yield against(finding, memory.uncorrected, "errors", 0, "ECC")
    if memory.retired_pages and memory.retired_pages > _MOST_RETIRED_PAGES:
        finding = Finding("fail", "The GPU has all but run out of pages to retire.", REPLACE)
        yield against(finding, memory.retired_pages, "pages", _MOST_RETIRED_PAGES, "NVIDIA's rule for replacement")
    if memory.corrected and memory.corrected > _MOST_CORRECTED:
        finding = Finding("warn", "ECC has corrected many errors since the GPU was last reset.", _WATCH)
        yield against(finding, memory.corrected, "errors", _MOST_CORRECTED, _limits.OURS)
    if memory.inforom_valid is False:
        action = "Ask the vendor to flash the InfoROM or to replace the GPU."
        yield Finding("warn", "The InfoROM, which holds the GPU's record of bad memory, is corrupt.", action)

    if memory.old_binding:
        message = "This nvidia-ml-py is too old to ask for pending repairs and worn-out SRAM."
        yield Finding("skip", message, "Upgrade it, and uninstall any package named pynvml.")

    wanted = not _limits.model(memory.gpu.name).ecc_optional if limits.ecc is None else limits.ecc
    action = "Turn it on (nvidia-smi -e 1) and reboot, or set limits.ecc = false."
    if wanted and memory.ecc is False:
        yield Finding("fail" if limits.ecc else "warn", "ECC is off, so memory errors go unseen.", action)
    elif wanted and memory.ecc_after_reboot is False:
        yield Finding("warn", "ECC will be off after the next reboot.", action)
    elif limits.ecc and memory.ecc is None:
        yield Finding("error", "limits.ecc asks for ECC, but the GPU does not say that it is on.", action)
    elif memory.uncorrected is not None and memory.remap_pending is None and memory.retirement_pending is None:
        yield Finding("skip", "Remapped rows and retired pages are not shown.")


def _summary(memory: MemoryHealth) -> Finding:
    rows = (memory.remapped_correctable, memory.remapped_uncorrectable)
    counts = {
        "uncorrectable and": memory.uncorrected,
        "corrected ECC errors,": memory.corrected,
        "rows remapped,": None if rows == (None, None) else sum(filter(None, rows)),
        "pages retired,": memory.retired_pages,
        "uncorrectable errors in its life,": memory.uncorrected_ever or None,
    }
    if memory.corrected is None:
        counts = {"uncorrectable ECC errors,": counts.pop("uncorrectable and"), **counts}
    told = " ".join(f"{count:,} {what}" for what, count in counts.items() if count is not None)
    if not told:
        return Finding("skip", "The GPU shows no ECC counts.")
    if memory.uncorrected is None:
        told += " ECC counts not shown,"
    return Finding("pass", f"{told.rstrip(',')}.")


CHECK = Check(
    name="memory-health",
    proves="ECC is on and has met no uncorrectable error, and no repair or reset is pending or has failed.",
    level="passive",
    scope="node",
    reading=MemoryHealth,
    measure=measure,
    judge=judge,
    loads_gpus=False,
)
