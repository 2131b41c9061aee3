"""Data crosses the host link unharmed in both directions, at the link's usual speed."""

import os
from collections.abc import Iterator

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.compute import throughput
from gpu_probe._model.check import GpuCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.comparisons import Cause, Speed, Speeds
from gpu_probe._model.quantities import Tally
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import scratch, sysfs
from gpu_probe._rules.tables import speeds as normal

_TURN_SECONDS = 20
_SLOW = "Look at the link (nvidia-smi -q, `lspci -vv`), the IOMMU and ACS settings, and other jobs' use of the host."

_WRONG_VALUES = Code(
    "transfer.wrong-values",
    "Copies between the host and the GPU arrived corrupted.",
    "Exclude the node. Have the GPU's slot, riser and PCIe switch looked at, and test the host's RAM.",
)
_UNVERIFIED = Code("transfer.unverified", "Copies were not verified in both directions.", "Run again.")
_OK = Code("transfer.ok", "Copies to the GPU and back arrived unharmed.")


class Copies(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    direction: str
    copies: Tally
    bytes_each: Tally
    gbps: float
    corrupted: Tally = 0
    example: str | None = None
    near: bool = False
    """Whether the worker, and so its memory, was on the GPU's NUMA node."""
    alone: bool = True
    """Whether the node's other workers were keeping off their links."""
    setting: throughput.Setting


def measure(task: Task) -> Iterator[Copies]:
    from gpu_probe._checks.compute.workloads import transfer
    from gpu_probe._checks.workloads import devices

    device = devices.open_for_checking(task.config.device, task.gpus)
    buffers = transfer.Buffers(device)
    near = bool(task.gpus) and os.sched_getaffinity(0) <= sysfs.cpus_near(task.gpus[0])
    # GPUs behind one PCIe switch share its uplink, and would halve each other's figure.
    with scratch.turn("transfer", _TURN_SECONDS) as alone:
        results = {direction: buffers.copy(direction) for direction in transfer.DIRECTIONS}
    setting = throughput.setting(task, devices.facts(device))
    for direction, result in results.items():
        examples = (f"at offset {8 * each.first:#x}, bits {each.bits:#018x}" for each in result.corrupted if each)
        yield Copies(
            direction=direction,
            copies=transfer.COPIES,
            bytes_each=result.bytes_each,
            gbps=round(result.gbps, 2),
            corrupted=len(result.corrupted),
            example=next(examples, None),
            near=near,
            alone=alone,
            setting=setting,
        )


def judge(evidence: Evidence[Copies]) -> Iterator[Finding]:
    readings = evidence.readings
    for reading in (harmed := [reading for reading in readings if reading.corrupted or reading.example]):
        message = f"{reading.corrupted} of {reading.copies} copies {reading.direction} arrived corrupted"
        finding = _WRONG_VALUES("fail", f"{message}: {reading.example}." if reading.example else f"{message}.")
        yield with_limit(finding, reading.corrupted, "corrupted copies", 0, "what was sent")
    if not harmed and len({reading.direction for reading in readings if reading.copies and reading.bytes_each}) < 2:
        yield _UNVERIFIED("error")
    elif not harmed:
        copies, size = sum(reading.copies for reading in readings), readings[0].bytes_each >> 20
        where = ", from the GPU's NUMA node" if readings[0].near else ""
        yield _OK("pass", f"{copies} copies of {size} MiB arrived unharmed{where}.")


def speeds(evidence: Evidence[Copies]) -> Iterator[Speed]:
    for direction in dict.fromkeys(reading.direction for reading in evidence.readings):
        own = [reading for reading in evidence.readings if reading.direction == direction]
        card = own[-1].setting.card
        reference, link = normal.host_link(card, evidence.config.limits), (card.pcie_generation, card.pcie_width)
        measured = [(reading.gbps, reading.setting) for reading in own]
        speed = throughput.speed(
            evidence,
            direction.capitalize(),
            "GB/s",
            measured,
            reference,
            normal.most_host_link_gbps(card),
            link,
            own[-1].near,
        )
        crowded = "other GPUs' copies, which were under way at the same time"
        yield replace(
            speed,
            # From an unknown NUMA node, a healthy link can be the slower one.
            peers_can_fail=speed.peers_can_fail and own[-1].near,
            causes=[
                Cause("" if each.near else "The worker may not have been on the GPU's NUMA node.", _SLOW)
                for each in own
            ],
            confounders=[
                confounder if each.alone else crowded for each, confounder in zip(own, speed.confounders, strict=True)
            ],
        )


CHECK = GpuCheck(
    name="transfer",
    proves="Pinned copies to the GPU and back arrive unharmed, at the link's usual speed.",
    level="quick",
    reading=Copies,
    measure=measure,
    judge=judge,
    rules=[Speeds(speeds)],
)
