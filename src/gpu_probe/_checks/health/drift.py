"""A node whose software or make-up differs from the majority of its class."""

import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import msgspec

from gpu_probe._checks.health.inventory import is_incomplete_board
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.comparisons import AcrossNodes, MachineDetails
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import gpu_readings, nvml
from gpu_probe._rules.votes import majority
from gpu_probe._slurm.hostlists import fold_hosts

_MODEL = "GPU model"
_COUNT = "GPU count"
_HARDWARE = (_MODEL, _COUNT, "NVLink count")
_ALIGN = "Bring the node in line with the others, or leave it out of jobs that span them."
_INSPECT = "If the node was not built that way, have it inspected."

_NO_PEERS = Code("drift.no-peers", "There is no other node of its class to compare with.", gap="not-applicable")
_GPU_MISSING = Code(
    "drift.gpu-missing",
    "An NVLink board has fewer GPUs on the PCI bus than those of most other nodes.",
    "Exclude the node and power it off and on. If the GPU stays away, have the node serviced.",
    gpu_is_gone=True,
)
_OK = Code("drift.ok", "The node's software and parts are those of most of its peers.")
_DIFFERS = Code(
    "drift.differs",
    "The node's software or parts differ from those of most of its peers.",
    "Bring the node in line with the others, or have it inspected.",
)
_NO_MAJORITY = Code(
    "drift.no-majority",
    "The nodes differ in software or parts, and there is no majority.",
    "Bring the nodes in line with each other.",
)


class Traits(msgspec.Struct, frozen=True):
    traits: dict[str, str]
    """Those that are known."""
    serials: dict[str, str] = {}
    """By UUID. For the vendor, and never compared."""


def measure(task: Task) -> Iterator[Traits]:
    devices = [nvml.Device.of(gpu) for gpu in task.gpus]
    traits = {
        "kernel": platform.release(),
        "VBIOS": _listed(device.get("VbiosVersion") for device in devices),
        "NVLink count": _listed(str(sum(gpu_readings.link_states(device).values()) or "") for device in devices),
        "CUDA of the driver": _driver_cuda() if devices else None,
        "CUDA": _installed(r"nvidia_cuda_runtime(?:_cu\d+)?") or os.environ.get("CUDA_VERSION"),
        "NCCL": _installed(r"nvidia_nccl_cu\d+") or _system_nccl(),
        "torch": _installed("torch"),
    }
    serials = {gpu.uuid or "": device.get("Serial") for gpu, device in zip(task.gpus, devices, strict=True)}
    yield Traits(*({name: value for name, value in each.items() if value} for each in (traits, serials)))


def _driver_cuda() -> str | None:
    try:
        version = nvml.call("SystemGetCudaDriverVersion")
    except nvml.NvmlError:
        return None
    return f"{version // 1000}.{version % 1000 // 10}"


def _installed(distribution: str) -> str | None:
    """By the name of its metadata folder, which is far quicker than importing anything."""
    pattern = re.compile(rf"{distribution}-(.+)\.dist-info")
    folders = (folder for entry in sys.path for folder in sorted(Path(entry).glob("*.dist-info")))
    return next((match[1] for folder in folders if (match := pattern.fullmatch(folder.name))), None)


def _system_nccl() -> str | None:
    libraries = (
        path for pattern in ("lib/*-linux-gnu", "lib64") for path in Path("/usr").glob(f"{pattern}/libnccl.so.2")
    )
    return next((library.resolve().name.removeprefix("libnccl.so.") for library in libraries), None)


def _listed(values: Iterable[str | None]) -> str:
    return " and ".join(sorted(set(filter(None, values))))


def _traits(evidence: Evidence[Traits]) -> dict[str, str]:
    found = {}
    if gpu_inventory := evidence.gpu_inventory:
        count = len(gpu_inventory.bus) or (0 if gpu_inventory.confined else gpu_inventory.total)
        found = {
            "driver": gpu_inventory.driver,
            _MODEL: _listed(gpu.name for gpu in gpu_inventory.cards),
            _COUNT: count,
        }
    return {name: str(value) for name, value in {**found, **evidence.readings[0].traits}.items() if value}


def compare(nodes: Mapping[str, Evidence[Traits]]) -> Iterator[Finding]:
    if len(nodes) == 1:
        yield _NO_PEERS("skip", node=next(iter(nodes)))
        return
    traits = {node: _traits(evidence) for node, evidence in nodes.items()}
    odd: set[str] = set()
    strangers: set[str] = set()
    for name in dict.fromkeys([_MODEL, *(name for own in traits.values() for name in own)]):
        values = {node: own[name] for node, own in traits.items() if name in own and node not in strangers}
        for finding in _differences(name, values):
            if name == _COUNT and finding.node and _has_lost_a_gpu(nodes[finding.node], values):
                finding = _GPU_MISSING("fail", finding.message, node=finding.node)
            odd |= {finding.node} if finding.node else set(finding.suspects)
            yield finding
        if name == _MODEL:
            strangers = set(odd)  # All else about them differs for that reason.
    for node in (node for node in nodes if node not in odd):
        yield _OK("pass", f"Like most of {len(nodes)} nodes in {', '.join(traits[node])}.", node=node)


def _has_lost_a_gpu(evidence: Evidence[Traits], counts: Mapping[str, str]) -> bool:
    gpu_inventory = evidence.gpu_inventory
    if not gpu_inventory or not gpu_inventory.bus or evidence.config.gpus_per_node:
        return False
    return is_incomplete_board(gpu_inventory, len(gpu_inventory.bus)) and len(gpu_inventory.bus) < int(
        majority(counts.values()) or 0
    )


def _differences(name: str, values: Mapping[str, str]) -> Iterator[Finding]:
    counts, action = Counter(values.values()), _INSPECT if name in _HARDWARE else _ALIGN
    if usual := majority(values.values()):
        for node, value in values.items():
            if value != usual:
                message = f"Its {name} is {value}, but {counts[usual]} of {len(values)} nodes have {usual}."
                yield _DIFFERS("warn", message, action, node=node)
    elif len(counts) > 1:
        groups = (
            f"{value} on {fold_hosts(n for n in values if values[n] == value)}" for value, _ in counts.most_common(4)
        )
        message = f"The nodes differ in their {name}, with no majority: {'; '.join(groups)}."
        yield _NO_MAJORITY("warn", message, action, suspects=tuple(values))


CHECK = NodeCheck(
    name="drift",
    proves="The node's driver, VBIOS, kernel, CUDA, NCCL, GPUs and NVLinks are those of most nodes of its class.",
    level="passive",
    reading=Traits,
    measure=measure,
    judge=lambda evidence: (),
    rules=[
        AcrossNodes(compare),
        MachineDetails(lambda evidence: (evidence.readings[0].traits, evidence.readings[0].serials)),
    ],
)
