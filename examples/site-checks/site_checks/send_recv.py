"""Checks point-to-point traffic between two nodes, as pipeline parallelism uses it."""

from collections.abc import Iterator
from dataclasses import dataclass

from gpu_probe.api import Code, Evidence, Finding, PairCheck, Task, process_group

ELEMENTS = 2**18

OK = Code("send-recv.ok", "The values that the other node sent arrived unchanged.")
WRONG_VALUES = Code("send-recv.wrong-values", "Sent values arrived changed.", "Exclude the node and test it again.")


@dataclass(frozen=True)
class Received:
    wrong: int


def measure(task: Task) -> Iterator[Received]:
    import torch  # Only here, because `gpu-probe report` loads this module on a login node with no torch.
    import torch.distributed as dist

    with process_group(task) as device:
        sent = torch.arange(ELEMENTS, device=device)
        received, rank = torch.zeros_like(sent), dist.get_rank()
        for sender in (0, 1):
            if rank == sender:
                dist.send(sent, dst=1 - rank)
            else:
                dist.recv(received, src=sender)
        yield Received(wrong=int((received != sent).sum()))


def judge(evidence: Evidence[Received]) -> Iterator[Finding]:
    """Judges one end of one rail. gpu-probe pairs the nodes again to find which end is at fault."""
    wrong = sum(reading.wrong for reading in evidence.readings)
    yield WRONG_VALUES("fail", f"{wrong:,} of {ELEMENTS:,} values arrived changed.") if wrong else OK("pass")


CHECK = PairCheck(
    name="send-recv",
    proves="Point-to-point messages between nodes arrive unchanged.",
    reading=Received,
    measure=measure,
    judge=judge,
)
