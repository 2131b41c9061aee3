"""What the checks of a GPU's own state have in common. They judge NVML's answers and saved nvidia-smi output alike."""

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
_SIDE_SENSORS = {"fan", "power", "power limit"}  # The GPU computes without them.

LOST = Code("gpu.lost", "The driver has lost the GPU.", REBOOT, gpu_is_gone=True)
_UNREADABLE = Code(
    "gpu.unreadable",
    "The driver could not read some of the GPU's state.",
    "Run `nvidia-smi -q` on the host. If it shows the same, read the kernel log and reset the GPU.",
)


def judge_each(
    sections: Iterable[S], problems: Callable[[S], Iterable[Finding]], summary: Callable[[S], Finding]
) -> Iterator[Finding]:
    """Each GPU's problems or, if it has none but for what could not be checked, its summary too."""
    for section in sections:
        findings = [*unanswered(section.errors), *problems(section)]
        if all(finding.status == "skip" for finding in findings):
            findings.insert(0, summary(section))
        for finding in findings:
            yield replace(finding, gpu=section.gpu)


def unlike_the_others(evidence: Evidence[Any], section: S, what: str, read: Callable[[S], object]) -> Iterator[Finding]:
    """A value that the node's other GPUs of this model show is missing, and not merely unsupported."""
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
    """Only the driver's own word blames the GPU: a container that has lost its devices gets errors too."""
    if not errors:
        return
    if lost := next((text for text in errors.values() if says_gpu_is_lost(text)), None):
        yield LOST("fail", f"The driver has lost the GPU ({lost}).")
    else:
        names, texts = ", ".join(list(errors)[:3]), set(errors.values())
        status: Status = "warn" if texts == {"ERR!"} and errors.keys() <= _SIDE_SENSORS else "error"
        yield _UNREADABLE(status, f"The driver could not read {names} ({min(texts)}).")


def growth(before: int | None, after: int | None) -> int:
    """Of a counter. One that went down was reset, and has counted all that it shows since."""
    if before is None or after is None:
        return 0
    return after - before if after >= before else after


def allowance(per_minute: float, seconds: float) -> float:
    """A short look gets a whole minute's worth, or one stray error would be a high rate."""
    return round(per_minute * max(1, seconds / 60))
