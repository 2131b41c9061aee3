"""The GPUs that should be here are here, answer, and are free. Every stage starts with this, to learn what to test."""

import time
from collections.abc import Iterator

from msgspec.structs import replace

from gpu_probe._checks.health import discovery, state
from gpu_probe._checks.health.state import COMPARE, REBOOT
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.gpu_inventory import BusyGpu, GpuInventory, Inventory
from gpu_probe._model.records import INVENTORY, Finding, Gpu
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import gpu_readings, sysfs
from gpu_probe._rules import tables
from gpu_probe._rules.error_causes import from_error
from gpu_probe._slurm import slurm_env

_LEAVING_SECONDS = 2

_OK = Code("inventory.ok", "Every expected GPU is there and answers.")
_GPU_SILENT = Code("inventory.gpu-silent", "The GPU does not answer NVML.", COMPARE)
_GPU_OFF_BUS = Code(
    "inventory.gpu-off-bus",
    "The GPU has fallen off the PCI bus: it is listed there, but does not respond.",
    REBOOT,
    gpu_is_gone=True,
)
_OTHER_GPU_SILENT = Code(
    "inventory.other-gpu-silent",
    "A GPU that may be another job's does not respond on the bus.",
    "If the whole node is yours, set gpus_per_node.",
)
_NO_MIG_SLICE = Code(
    "inventory.no-mig-slice",
    "MIG is on, but the GPU has no slice that this process may use.",
    "Create slices (nvidia-smi mig -cgi), or turn MIG off (nvidia-smi -mig 0).",
)
_GPU_MISSING = Code(
    "inventory.gpu-missing",
    "Fewer GPUs than expected are on the PCI bus.",
    "Exclude the node and power it off and on. If the GPU stays away, have the node serviced.",
    gpu_is_gone=True,
)
_GPU_HIDDEN = Code("inventory.gpu-hidden", "The job sees fewer GPUs than it should.", COMPARE)
_BAD_SELECTION = Code("inventory.bad-selection", "CUDA_VISIBLE_DEVICES names a GPU that is not there.", COMPARE)
_GPU_BUSY = Code(
    "inventory.gpu-busy",
    "Another process is using the GPU.",
    "End that work or wait for it, and run again. To share the GPU, set share_gpus = true.",
)
_NO_GPU = Code(
    "inventory.no-gpu",
    "No NVIDIA GPU can be used.",
    "Ask for GPUs (srun --gpus-per-node, docker --gpus all), or rehearse with --device cpu.",
)
_BOARD_INCOMPLETE = Code(
    "inventory.board-incomplete",
    "An NVLink board shows a number of GPUs with which no such board is built.",
    "Power the node off and on. If the GPU stays away, have the node serviced. If it is meant so, set gpus_per_node.",
)


def measure(task: Task) -> Iterator[Inventory]:
    task.need_gpus()
    found = discovery.gpu_inventory()
    if found.busy and task.config.level != "passive" and not task.config.share_gpus:
        time.sleep(_LEAVING_SECONDS)  # The last job's processes may be on their way out.
        found = replace(found, busy=discovery.busy_gpus(found.gpus))
    cards = {gpu.uuid or "": gpu_readings.card(gpu) for gpu in found.gpus if task.config.level != "passive"}
    domain = gpu_readings.nvlink_domain(found.gpus[0]) if cards else None
    yield Inventory(found, slurm_env.granted_gpus(), sysfs.machine(), cards, domain)


def judge(evidence: Evidence[Inventory]) -> Iterator[Finding]:
    found = evidence.readings[0].as_configured(evidence.config)
    granted = evidence.granted_gpus or evidence.readings[0].granted
    expected, source = (granted, "Slurm's grant") if granted else (evidence.config.gpus_per_node, "gpus_per_node")
    # Slurm counts MIG slices, and a site its cards.
    count = len(found.gpus if granted else found.cards) + len(found.silent)
    counted = {"value": count, "unit": "GPUs", "limit": expected, "source": source if expected else None}

    problems = list(_unusable(found, short=bool(expected and count < expected and expected == len(found.bus))))
    if not found.gpus and not found.silent and not found.mig_cards:
        none = _NO_GPU("error", f"No NVIDIA GPU can be used: {_why_none(found)}.")
        problems.append(from_error(found.error or "", none))
    elif not any(problem.status == "fail" for problem in problems):
        # Slurm's count can follow the GPUs that it detected, so the site's is held against the bus in any case.
        site = evidence.config.gpus_per_node
        if finding := _missing_from_bus(found, site, "gpus_per_node") or _missing_from_bus(found, expected, source):
            problems.append(finding)
        elif finding := _shortfall(found, count, expected):
            problems.append(replace(finding, **counted))
        elif not site:
            problems += _incomplete_board(found)
    if not evidence.config.share_gpus:
        problems += (_in_use(busy, evidence.loading) for busy in found.busy)
    yield from problems
    if all(problem.status in ("warn", "skip") for problem in problems):
        models = " and ".join(sorted({str(gpu.name) for gpu in found.gpus}))
        on_node = max(found.total or 0, len(found.bus))
        others = f", of {on_node} on the node" if on_node != len(found.cards) else ""
        yield replace(_OK("pass", f"{len(found.gpus)} x {models}{others}, driver {found.driver}."), **counted)


def _unusable(found: GpuInventory, short: bool) -> Iterator[Finding]:
    """`short`: the job should have every GPU on the bus, and does not."""
    dead = {device.address for device in found.bus if not device.responds}
    for silent in found.silent:
        if silent.lost or silent.gpu.pci_address in dead:  # Some drivers say only "Unknown Error" of such a GPU.
            yield state.LOST("fail", f"The driver has lost the GPU ({silent.error}).", gpu=silent.gpu)
        else:
            yield _GPU_SILENT("error", f"The GPU does not answer NVML ({silent.error}).", gpu=silent.gpu)
    for device in (device for device in found.unseen if not device.responds):
        if short or not found.confined:
            yield _GPU_OFF_BUS("fail", gpu=Gpu(None, pci_address=device.address))
        else:
            message = f"The GPU at {device.address} does not respond on the bus, but may be another job's."
            yield _OTHER_GPU_SILENT("skip", message)
    for card in found.mig_cards:
        if not any(gpu.index == card.index for gpu in found.gpus):
            yield _NO_MIG_SLICE("error", gpu=card)


def _missing_from_bus(found: GpuInventory, expected: int | None, source: str) -> Finding | None:
    if not expected or not 0 < len(found.bus) < expected or (found.mig_cards and source != "gpus_per_node"):
        return None
    finding = _GPU_MISSING("fail", f"Only {len(found.bus)} of {expected} GPUs are on the PCI bus.")
    return with_limit(finding, len(found.bus), "GPUs", expected, source)


def is_incomplete_board(found: GpuInventory, count: int) -> bool:
    """Boards, and the shares of them that virtual machines get, have 1, 2, 4, 8 or 16 GPUs. Some have six V100s."""
    models = [tables.model(gpu.name) for gpu in found.cards]
    return count.bit_count() > 1 and bool(models) and all(m.nvlinks and not (m.mesh and count == 6) for m in models)


def _incomplete_board(found: GpuInventory) -> Iterator[Finding]:
    count = len(found.bus) or (0 if found.confined else found.total or 0)
    if is_incomplete_board(found, count):
        whole = 2 ** count.bit_length()
        finding = _BOARD_INCOMPLETE("warn", f"Only {count} GPUs are on the PCI bus, and such a board has {whole}.")
        yield with_limit(finding, count, "GPUs", whole, "the GPU model's boards")


def _shortfall(found: GpuInventory, count: int, expected: int | None) -> Finding | None:
    unseen = Gpu(None, pci_address=found.unseen[0].address) if len(found.unseen) == 1 else None
    if expected and count < expected:
        gpu = unseen if expected == len(found.bus) else None
        return _GPU_HIDDEN("error", f"Only {count} of {expected} GPUs can be seen.", gpu=gpu)
    if found.unmatched:
        return _BAD_SELECTION("error", f"CUDA_VISIBLE_DEVICES names no GPU with {','.join(found.unmatched)}.")
    if not expected and not found.confined and count < len(found.bus):
        action = f"{COMPARE} If it is hidden on purpose, set gpus_per_node."
        return _GPU_HIDDEN(
            "error", f"The driver shows {count} of {len(found.bus)} GPUs on the PCI bus.", action, gpu=unseen
        )
    return None


def _in_use(busy: BusyGpu, loading: bool) -> Finding:
    who = f"process {', '.join(map(str, busy.pids[:8]))}" if busy.pids else "a process that cannot be seen from here"
    message = f"The GPU is in use by {who}" + (f" ({busy.used_mib:,} MiB)" if busy.used_mib else "")
    if loading:
        return _GPU_BUSY("error", f"{message}, so it was not loaded.", gpu=busy.gpu)
    return _GPU_BUSY("warn", f"{message}.", gpu=busy.gpu)


def _why_none(found: GpuInventory) -> str:
    if found.error:
        return f"the driver does not answer ({found.error})"
    if not found.total or found.selection is None:
        return "the driver shows none to this process"
    return f"CUDA_VISIBLE_DEVICES={found.selection!r} selects none of the {found.total} here"


CHECK = NodeCheck(
    name=INVENTORY,
    proves="Every expected GPU is on the bus, answers the driver, and is not in use by others.",
    level="passive",
    reading=Inventory,
    measure=measure,
    judge=judge,
)
