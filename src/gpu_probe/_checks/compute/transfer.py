"""Checks that data crosses the host link intact in both directions, at the expected speed."""

import contextlib
import os
import statistics
from collections.abc import Iterator
from contextlib import AbstractContextManager

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.compute import host_link, throughput
from gpu_probe._model.check import GpuCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.comparisons import Cause, Speed, Speeds
from gpu_probe._model.quantities import Tally, gbps
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import nvml, scratch, sysfs
from gpu_probe._rules.tables import speeds as normal

_LOCK_WAIT_SECONDS = 20
_LEAST_ON_OTHER_HOST = 0.7  # Healthy H100 hosts copy to the GPU at 37 to 51 GB/s.
_CHECK_HOST_LINK = (
    "Look at the link (nvidia-smi -q, `lspci -vv`), the IOMMU and ACS settings, and other jobs' use of the host."
)

_WRONG_VALUES = Code(
    "transfer.wrong-values",
    "Copies between the host and the GPU arrived corrupted.",
    "Exclude the node. Have the GPU's slot, riser and PCIe switch inspected, and test the host's RAM.",
)
_UNVERIFIED = Code("transfer.unverified", "Copies were not verified in both directions.", "Run again.")
_OK = Code("transfer.ok", "Copies to the GPU and back arrived intact.")


class Copies(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    direction: str
    copies: Tally
    bytes_each: Tally
    gbps: float
    corrupted: Tally = 0
    example: str | None = None
    near: bool = False
    """True if the worker, and therefore its memory, was on the GPU's NUMA node."""
    alone: bool = True
    """True if the node's other workers were not copying at the same time."""
    setting: throughput.Setting


def prepare(task: Task) -> None:
    if task.gpus:
        with contextlib.suppress(Exception):  # The check will get the same error, and report it.
            nvml.start()


def measure(task: Task) -> Iterator[Copies]:
    near = bool(task.gpus) and os.sched_getaffinity(0) <= sysfs.cpus_near(task.gpus[0])
    with _opened(task) as (link, properties):
        # GPUs behind one PCIe switch share its uplink, and would halve each other's bandwidth.
        with scratch.local_lock("transfer", _LOCK_WAIT_SECONDS) as alone:
            link.copy()
        results = {direction: link.result(direction) for direction in host_link.DIRECTIONS}
    setting = throughput.setting(task, properties)
    for direction, result in results.items():
        yield Copies(
            direction=direction,
            copies=len(result.seconds),
            bytes_each=result.bytes_each,
            gbps=round(gbps(result.bytes_each, statistics.median(result.seconds)), 2),
            corrupted=len(result.corrupted),
            example=next(map(str, result.corrupted), None),
            near=near,
            alone=alone,
            setting=setting,
        )


def _opened(task: Task) -> AbstractContextManager[tuple[host_link.Link, tuple[int | None, str | None, int]]]:
    if task.config.rehearsal:
        from gpu_probe._checks.compute.workloads import transfer

        return transfer.opened(task.config.device)
    from gpu_probe._checks.compute.kernels import host_copies

    return host_copies.opened(task.gpus[0])


def judge(evidence: Evidence[Copies]) -> Iterator[Finding]:
    readings = evidence.readings
    for reading in (corrupted := [reading for reading in readings if reading.corrupted or reading.example]):
        message = f"{reading.corrupted} of {reading.copies} copies {reading.direction} arrived corrupted"
        finding = _WRONG_VALUES("fail", f"{message}: {reading.example}." if reading.example else f"{message}.")
        yield with_limit(finding, reading.corrupted, "corrupted copies", 0, "what was sent")
    if not corrupted and len({reading.direction for reading in readings if reading.copies and reading.bytes_each}) < 2:
        yield _UNVERIFIED("error")
    elif not corrupted:
        copies, size = sum(reading.copies for reading in readings), readings[0].bytes_each >> 20
        where = ", from the GPU's NUMA node" if readings[0].near else ""
        yield _OK("pass", f"{copies} copies of {size} MiB arrived intact{where}.")


def speeds(evidence: Evidence[Copies]) -> Iterator[Speed]:
    for direction in dict.fromkeys(reading.direction for reading in evidence.readings):
        readings = [reading for reading in evidence.readings if reading.direction == direction]
        card = readings[-1].setting.card
        reference, link = normal.host_link(card, evidence.config.limits), (card.pcie_generation, card.pcie_width)
        measured = [(reading.gbps, reading.setting) for reading in readings]
        speed = throughput.speed(
            evidence,
            direction.capitalize(),
            "GB/s",
            measured,
            reference,
            normal.max_host_link_gbps(card),
            link,
            readings[-1].near,
        )
        concurrent_copies = "other GPUs' copies, which ran at the same time"
        yield replace(
            speed,
            least_on_other_host=_LEAST_ON_OTHER_HOST,
            # If the worker's NUMA node is unknown, a healthy link can be slower than its peers.
            peers_can_fail=speed.peers_can_fail and readings[-1].near,
            causes=[
                Cause("" if copies.near else "The worker may not have been on the GPU's NUMA node.", _CHECK_HOST_LINK)
                for copies in readings
            ],
            confounders=[
                confounder if copies.alone else concurrent_copies
                for copies, confounder in zip(readings, speed.confounders, strict=True)
            ],
        )


CHECK = GpuCheck(
    name="transfer",
    proves="Pinned copies to the GPU and back arrive intact, at the link's expected speed.",
    level="instant",
    reading=Copies,
    measure=measure,
    prepare=prepare,
    judge=judge,
    rules=[Speeds(speeds)],
)
