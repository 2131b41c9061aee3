"""Says what a node has, under the keys of `[spec]`, and whether a name or a number meets what was ordered."""

import fnmatch
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from msgspec.structs import replace

from gpu_probe._checks.health import drift, host, inventory, network
from gpu_probe._checks.health.drift import Traits
from gpu_probe._model import versions
from gpu_probe._model.check import Check
from gpu_probe._model.gpu_inventory import GpuInventory
from gpu_probe._platform.hardware import Hardware
from gpu_probe._platform.sysfs import Hca

Kind = Literal["name", "version", "count", "minimum", "size"]
Value = str | float | None
"""None stands for a value that could not be read."""

_NIC_NAMES = {
    "MT4115": "ConnectX-4",
    "MT4117": "ConnectX-4 Lx",
    "MT4119": "ConnectX-5",
    "MT4121": "ConnectX-5 Ex",
    "MT4123": "ConnectX-6",
    "MT4125": "ConnectX-6 Dx",
    "MT4127": "ConnectX-6 Lx",
    "MT4129": "ConnectX-7",
    "MT4131": "ConnectX-8",
    "MT41686": "BlueField-2",
    "MT41692": "BlueField-3",
}
_ANY_VIRTUAL_FUNCTION = "MT4126"
_FILLER = re.compile(r"\((?:r|tm)\)|[®™]|\b(?:nvidia|mellanox|cpu|processor)\b|@.*")
_ONLY_IN_ORDERS = re.compile(r"\b(?:sxm\d?|hgx|[ehnx]dr\d*|vpi|tensor core|gpu)\b")
_NOT_SXM = {"pcie", "nvl"}


class Criterion(NamedTuple):
    label: str
    kind: Kind
    least_share: float = 1
    """For a size: the share of the nominal size that a healthy machine shows."""


CRITERIA = {
    "gpu_model": Criterion("GPU model", "name"),
    "gpu_count": Criterion("number of GPUs", "count"),
    "gpu_memory_gib": Criterion("GPU memory", "size", 0.93),  # ECC takes a sixteenth of GDDR memory.
    "pcie_generation": Criterion("PCIe generation", "minimum"),
    "driver": Criterion("driver", "version"),
    "vbios": Criterion("VBIOS", "version"),
    "cuda": Criterion("driver's CUDA version", "version"),
    "cuda_runtime": Criterion("CUDA runtime", "version"),
    "nccl": Criterion("NCCL version", "version"),
    "cpu_model": Criterion("CPU model", "name"),
    "cpu_cores": Criterion("number of CPU cores", "count"),
    "ram_gib": Criterion("RAM", "size", 0.965),  # The kernel keeps up to 3%. One missing module of 32 takes 3% more.
    "nic_model": Criterion("NIC model", "name"),
    "nic_count": Criterion("number of NICs", "count"),
    "nic_firmware": Criterion("NIC firmware", "version"),
}


def values(
    traits: Traits, gpus: GpuInventory | None, nic_models: Sequence[str], ports: Sequence[str]
) -> dict[str, list[Value]]:
    """Returns the distinct values for each key. Only the NICs of `ports` count, or else those of `nic_models`."""
    hardware, gpus = traits.hardware or Hardware(), gpus or GpuInventory()
    named = {port.partition(":")[0] for port in ports}
    hcas = [hca for hca in hardware.hcas if hca.name in named] if named else ordered_nics(hardware.hcas, nic_models)

    def of_all_gpus(read: Sequence[int | None]) -> list[int | None]:
        return [*read, *[None] * (len(gpus.cards) - len(read))]

    own: dict[str, Sequence[Value]] = {
        "gpu_model": [gpu.name for gpu in gpus.cards],
        "gpu_count": [drift.gpu_count(gpus) or None],
        "gpu_memory_gib": [mib and round(mib / 2**10, 1) for mib in of_all_gpus(hardware.gpu_memory_mib)],
        "pcie_generation": of_all_gpus(hardware.pcie_generations),
        "driver": [gpus.driver],
        "vbios": traits.traits.get("VBIOS", "").split(drift.SEPARATOR),
        "cuda": [traits.traits.get("CUDA of the driver")],
        "cuda_runtime": [traits.traits.get("CUDA")],
        "nccl": [traits.traits.get("NCCL")],
        "cpu_model": [hardware.cpu_model],
        "cpu_cores": [hardware.cpu_cores],
        "ram_gib": [hardware.ram_bytes and round(hardware.ram_bytes / 2**30, 1)],
        "nic_model": [nic_name(hca.model) for hca in hcas],
        "nic_count": [len(hcas) or None],
        "nic_firmware": [version for hca in hcas for version in (hca.firmware or "").split(drift.SEPARATOR)],
    }
    return {key: list(dict.fromkeys(value or None for value in found)) or [None] for key, found in own.items()}


def nic_name(model: str | None) -> str | None:
    return None if model == _ANY_VIRTUAL_FUNCTION else _NIC_NAMES.get(model or "", model)


def ordered_nics(hcas: Sequence[Hca], models: Sequence[str]) -> list[Hca]:
    """Leaves out other NICs, such as those for storage. If none has the model, all are returned, and so fail."""
    physical = [hca for hca in hcas if not hca.is_virtual] or list(hcas)
    ordered = [hca for hca in physical if any(is_named(hca.model or "", model) for model in models)]
    return ordered or physical


def _plain(name: str) -> str:
    words = unicodedata.normalize("NFKC", _FILLER.sub(" ", _NIC_NAMES.get(name.upper(), name).lower()))
    # A name that was copied from a PDF has other hyphens.
    return " ".join(re.sub("[-\u2010-\u2015]", " ", words).split())


def is_named(name: str, wanted: str) -> bool:
    own, ordered = _plain(name), _plain(wanted)
    return own.replace(" ", "") == ordered.replace(" ", "") or fnmatch.fnmatchcase(own, ordered)


def is_partly_named(name: str, wanted: str) -> bool:
    """Returns whether all words of `wanted` are in the name, as those of "H100" are in "NVIDIA H100 PCIe"."""
    own, ordered = set(_plain(name).split()), _plain(wanted)
    if not own & _NOT_SXM:
        ordered = _ONLY_IN_ORDERS.sub(" ", ordered)
    return set(re.sub(r"\bcx ?(?=\d)", "connectx ", ordered).split()) <= own


def meets(criterion: Criterion, value: Any, wanted: Any) -> bool:
    if criterion.kind in ("size", "minimum"):
        return bool(value >= criterion.least_share * wanted)
    if criterion.kind == "count":
        return bool(value == wanted)
    return any((versions.meets if criterion.kind == "version" else is_named)(value, choice) for choice in wanted)


def from_other_checks(first_reading: Callable[[Check[Any]], Any]) -> Traits:
    """Collects the values from a run that had no `spec`. An older run has some of them only in other checks."""
    traits: Traits = first_reading(drift.CHECK) or Traits({})
    if traits.hardware:
        return traits
    resources, ports, stock = (first_reading(module.CHECK) for module in (host, network, inventory))
    models = {port.name.partition(":")[0]: port.adapter for port in ports.ports} if ports else {}
    hardware = Hardware(
        cpu_model=stock and (stock.machine.rpartition(", ")[2] or None),
        ram_bytes=resources and resources.ram,
        hcas=tuple(Hca(name, model, traits.traits.get(f"{model} firmware")) for name, model in models.items()),
    )
    return replace(traits, hardware=hardware)
