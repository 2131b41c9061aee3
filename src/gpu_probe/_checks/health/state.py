"""Rules shared by the checks of a GPU's state. They judge both NVML's answers and saved nvidia-smi output."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from msgspec.structs import replace

from gpu_probe._model.codes import Code
from gpu_probe._model.gpu_state import Section
from gpu_probe._model.records import Finding, Status
from gpu_probe._model.task import Evidence
from gpu_probe._parsers.error_text import says_gpu_is_lost
from gpu_probe._rules.validity import MISSING

S = TypeVar("S", bound=Section)

RESET = "Exclude the node and reset the GPU (nvidia-smi -r) or reboot. If this comes back, have the GPU serviced."
REBOOT = "Exclude and reboot the node. If this comes back, have the GPU serviced."
REPLACE = "Exclude the node, and send the output of nvidia-bug-report.sh to the vendor to have the GPU replaced."
COMPARE = "Compare `nvidia-smi -L` on the host and in the job. If the host lacks the GPU too, have the node serviced."
_NONESSENTIAL_SENSORS = {"fan", "power", "power limit"}  # The GPU can compute without these readings.

LOST = Code("gpu.lost", "The driver has lost the GPU.", REBOOT, gpu_is_gone=True)
_UNREADABLE = Code(
    "gpu.unreadable",
    "The driver could not read some of the GPU's state.",
    "Run `nvidia-smi -q` on the host. If it shows the same, read the kernel log and reset the GPU.",
)


def judge_gpus(
    sections: Iterable[S], problems: Callable[[S], Iterable[Finding]], summary: Callable[[S], Finding]
) -> Iterator[Finding]:
    """Yields each GPU's problems. A GPU that has no alarm also gets its summary."""
    for section in sections:
        findings = [*unanswered(section.errors), *problems(section)]
        if not any(finding.is_alarm for finding in findings):
            own = summary(section)
            # A limit that is met must not make a GPU count as tested if the check's main readings are not shown.
            findings = [own, *(finding for finding in findings if own.status == "pass" or finding.status == "skip")]
        for finding in findings:
            yield replace(finding, gpu=section.gpu)


def missing_value(evidence: Evidence[Any], section: S, what: str, read: Callable[[S], object]) -> Iterator[Finding]:
    """Reports a missing value if the node's other GPUs of the same model show it, which proves it is supported."""
    if (
        read(section) is not None
        or section.errors
        or not evidence.gpu_inventory
        or section.gpu in evidence.gpu_inventory.mig_cards
    ):
        return
    if any(other.gpu.name == section.gpu.name and read(other) is not None for other in evidence.readings):
        yield MISSING("error", f"The GPU shows no {what}, although the node's other GPUs do.")


def unanswered(errors: Mapping[str, str]) -> Iterator[Finding]:
    """Reports failed queries. The GPU fails only if the driver calls it lost, since containers also lose devices."""
    if not errors:
        return
    if lost := next((text for text in errors.values() if says_gpu_is_lost(text)), None):
        yield LOST("fail", f"The driver has lost the GPU ({lost}).")
    else:
        names, texts = ", ".join(list(errors)[:3]), set(errors.values())
        status: Status = "warn" if texts == {"ERR!"} and errors.keys() <= _NONESSENTIAL_SENSORS else "error"
        yield _UNREADABLE(status, f"The driver could not read {names} ({min(texts)}).")


def growth(before: int | None, after: int | None) -> int:
    """Returns how much a counter grew. A counter that went down was reset, so its whole value is new."""
    if before is None or after is None:
        return 0
    return after - before if after >= before else after


def allowance(per_minute: float, seconds: float) -> float:
    """Returns the errors allowed in `seconds`: at least a minute's worth, so one stray error is not a high rate."""
    return round(per_minute * max(1, seconds / 60))
