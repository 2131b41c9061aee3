"""Checks that each GPU sorts correctly, which a matrix product does not exercise."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpu_probe.api import Code, Evidence, Finding, GpuCheck, Task, open_device

ELEMENTS = 2**20

OK = Code("sorting.ok", "The GPU sorted correctly.")
WRONG_VALUES = Code("sorting.wrong-values", "The GPU sorted wrongly.", "Exclude the node and test it again.")


@dataclass(frozen=True)
class Sorted:
    wrong: int


def measure(task: Task) -> Iterator[Sorted]:
    import torch  # Only here, because `gpu-probe report` loads this module on a login node with no torch.

    shuffled = torch.randperm(ELEMENTS).to(open_device(task))
    yield Sorted(wrong=int((shuffled.sort().values.cpu() != torch.arange(ELEMENTS)).sum()))


def judge(evidence: Evidence[Sorted]) -> Iterator[Finding]:
    wrong = sum(reading.wrong for reading in evidence.readings)
    yield WRONG_VALUES("fail", f"{wrong:,} of {ELEMENTS:,} sorted values are wrong.") if wrong else OK("pass")


CHECK = GpuCheck(name="sorting", proves="Each GPU sorts correctly.", reading=Sorted, measure=measure, judge=judge)
