"""Finds nodes whose software or hardware differs from the majority of the run, or of their class."""

import os
import platform
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import msgspec

from gpu_probe._checks.health.inventory import is_incomplete_board
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.comparisons import AcrossNodes, MachineDetails
from gpu_probe._model.gpu_inventory import GpuInventory
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import gpu_readings, hardware, host_settings, nccl_settings, nic_settings, nvml, sysfs
from gpu_probe._platform.hardware import Hardware
from gpu_probe._rules.votes import majority
from gpu_probe._slurm.hostlists import fold_hosts

SEPARATOR = " and "
"""It stands between the values of a trait that differs within a node."""
_MODEL = "GPU model"
_COUNT = "GPU count"
_HARDWARE = (_MODEL, _COUNT, "NVLink count")
_OF_A_JOB = ("driver", "CUDA of the driver", "CUDA", "NCCL", "torch")
"""The ranks of a job should have the same, whatever their hardware."""
_MATCH_THE_OTHERS = "Bring the node in line with the others, or keep it out of jobs that run across them."
_INSPECT = "If the node was not built that way, have it inspected."

_NO_PEERS = Code("drift.no-peers", "There is no other node of its class to compare with.", gap="not-applicable")
_GPU_MISSING = Code(
    "drift.gpu-missing",
    "An NVLink board has fewer GPUs on the PCI bus than most other nodes have.",
    "Exclude and power-cycle the node. If the GPU is still missing, have the node serviced.",
    gpu_is_gone=True,
)
_OK = Code("drift.ok", "The node's software and hardware match most of its peers.")
_DIFFERS = Code(
    "drift.differs",
    "The node's software or hardware differs from most of its peers.",
    "Make the node match the others, or have it inspected.",
)
_NO_MAJORITY = Code(
    "drift.no-majority",
    "The nodes differ in software or hardware, and there is no majority.",
    "Make the nodes match each other.",
)


class Traits(msgspec.Struct, frozen=True):
    traits: dict[str, str]
    """The versions and counts to compare, by name. Unknown ones are left out."""
    serials: dict[str, str] = {}
    """The GPUs' serial numbers, by UUID. They are recorded for the vendor, and never compared."""
    settings: dict[str, str] = {}
    """Settings that are a matter of taste, as long as all nodes have the same."""
    hardware: Hardware | None = None
    """For `spec` and for a vendor's evidence. Older runs lack it."""


def measure(task: Task) -> Iterator[Traits]:
    devices = [nvml.Device.of(gpu) for gpu in task.gpus]
    traits = {
        "kernel": platform.release(),
        "VBIOS": _joined(device.get("VbiosVersion") for device in devices),
        "NVLink count": _joined(str(sum(gpu_readings.link_states(device).values()) or "") for device in devices),
        "CUDA of the driver": _driver_cuda() if devices else None,
        "CUDA": _installed(r"nvidia_cuda_runtime(?:_cu\d+)?") or os.environ.get("CUDA_VERSION"),
        "NCCL": _installed(r"nvidia_nccl_cu\d+") or _system_nccl(),
        "torch": _installed("torch"),
        **{f"{model} firmware": _joined(versions) for model, versions in sysfs.nic_firmware().items()},
    }
    serials = {gpu.uuid or "": device.get("Serial") for gpu, device in zip(task.gpus, devices, strict=True)}
    known = [{name: value for name, value in fields.items() if value} for fields in (traits, serials, _settings())]
    yield Traits(known[0], known[1], known[2], hardware.read(task.gpus, devices))


def _settings() -> dict[str, str | None]:
    nccl = (f"{name}={setting.value}" for name, setting in nccl_settings.settings().items())
    mtus = [port.mtu for port in nic_settings.rdma_ports() if port.mtu]
    return {
        "CPU governor": host_settings.governor(),
        "NUMA balancing": {True: "on", False: "off", None: None}[host_settings.numa_balancing()],
        "largest RoCE MTU": str(max(mtus)) if mtus else None,
        "NCCL tuning": " ".join(nccl) or "the default",
    }


def _driver_cuda() -> str | None:
    try:
        version = nvml.call("SystemGetCudaDriverVersion")
    except nvml.NvmlError:
        return None
    return f"{version // 1000}.{version % 1000 // 10}"


def _installed(distribution: str) -> str | None:
    """Returns a package's version from the name of its metadata folder, which is much faster than importing it."""
    pattern = re.compile(rf"{distribution}-(.+)\.dist-info")
    folders = (folder for entry in sys.path for folder in sorted(Path(entry).glob("*.dist-info")))
    return next((match[1] for folder in folders if (match := pattern.fullmatch(folder.name))), None)


def _system_nccl() -> str | None:
    libraries = (
        path for pattern in ("lib/*-linux-gnu", "lib64") for path in Path("/usr").glob(f"{pattern}/libnccl.so.2")
    )
    return next((library.resolve().name.removeprefix("libnccl.so.") for library in libraries), None)


def _joined(values: Iterable[str | None]) -> str:
    return SEPARATOR.join(sorted(set(filter(None, values))))


def gpu_count(gpu_inventory: GpuInventory) -> int:
    """Returns the number of GPUs in the whole node, or 0 if some may be hidden from the job."""
    return len(gpu_inventory.bus) or (0 if gpu_inventory.confined else gpu_inventory.total or 0)


def _traits(evidence: Evidence[Traits]) -> dict[str, str]:
    from_inventory = {}
    if gpu_inventory := evidence.gpu_inventory:
        from_inventory = {
            "driver": gpu_inventory.driver,
            _MODEL: _joined(gpu.name for gpu in gpu_inventory.cards),
            _COUNT: gpu_count(gpu_inventory),
        }
    own = evidence.readings[0]
    return {name: str(value) for name, value in {**from_inventory, **own.traits, **own.settings}.items() if value}


def compare(nodes: Mapping[str, Evidence[Traits]]) -> Iterator[Finding]:
    if len(nodes) == 1:
        yield _NO_PEERS("skip", node=next(iter(nodes)))
        return
    traits = {node: _traits(evidence) for node, evidence in nodes.items()}
    outliers: set[str] = set()
    other_model: set[str] = set()
    for name in dict.fromkeys(
        [_MODEL, *(name for known in traits.values() for name in known if name not in _OF_A_JOB)]
    ):
        values = {node: known[name] for node, known in traits.items() if name in known and node not in other_model}
        for finding in _differences(name, values):
            if name == _COUNT and finding.node and _has_lost_a_gpu(nodes[finding.node], values):
                finding = _GPU_MISSING("fail", finding.message, node=finding.node)
            outliers |= {finding.node} if finding.node else set(finding.suspects)
            yield finding
        if name == _MODEL:
            other_model = set(outliers)  # A different GPU model explains all of a node's other differences.
    for node in (node for node in nodes if node not in outliers):
        yield _OK("pass", f"Matches most of {len(nodes)} nodes in {', '.join(traits[node])}.", node=node)


def compare_software(classes: Sequence[Mapping[str, Evidence[Traits]]]) -> Iterator[Finding]:
    """The majority of a class may be the nodes that differ, so the whole run votes."""
    traits: dict[str, dict[str, str]] = {}
    for nodes in classes:
        own = {node: _traits(evidence) for node, evidence in nodes.items()}
        models = _differences(_MODEL, {node: known[_MODEL] for node, known in own.items() if _MODEL in known})
        other_model = {node for finding in models for node in finding.named}
        traits |= {node: known for node, known in own.items() if node not in other_model}
    for name in _OF_A_JOB:
        yield from _differences(name, {node: known[name] for node, known in traits.items() if name in known})


def _has_lost_a_gpu(evidence: Evidence[Traits], counts: Mapping[str, str]) -> bool:
    gpu_inventory = evidence.gpu_inventory
    if not gpu_inventory or not gpu_inventory.bus or evidence.config.gpus_per_node:
        return False
    return is_incomplete_board(gpu_inventory, len(gpu_inventory.bus)) and len(gpu_inventory.bus) < int(
        majority(counts.values()) or 0
    )


def _differences(name: str, values: Mapping[str, str]) -> Iterator[Finding]:
    counts, action = Counter(values.values()), _INSPECT if name in _HARDWARE else _MATCH_THE_OTHERS
    parts = (f"trait:{name.replace(' ', '-')}",)
    if most_common := majority(values.values()):
        for node, value in values.items():
            if value != most_common:
                message = f"Its {name} is {value}, but {counts[most_common]} of {len(values)} nodes have {most_common}."
                yield _DIFFERS("warn", message, action, node=node, parts=parts)
    elif len(counts) > 1:
        groups = (
            f"{value} on {fold_hosts(n for n in values if values[n] == value)}" for value, _ in counts.most_common(4)
        )
        message = f"The nodes differ in their {name}, with no majority: {'; '.join(groups)}."
        yield _NO_MAJORITY("warn", message, action, suspects=tuple(values), parts=parts)


CHECK = NodeCheck(
    name="drift",
    proves="The node's driver, VBIOS, kernel, CUDA, NCCL, NIC firmware, settings, GPUs and NVLinks match most nodes.",
    level="passive",
    reading=Traits,
    measure=measure,
    judge=lambda evidence: (),
    rules=[
        AcrossNodes(compare, across_classes=compare_software),
        MachineDetails(lambda evidence: (evidence.readings[0].traits, evidence.readings[0].serials)),
    ],
)
