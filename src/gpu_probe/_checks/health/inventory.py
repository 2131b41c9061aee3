"""Checks that the expected GPUs are present, respond and are free. Every stage runs it first to learn what to test."""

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

_EXIT_GRACE_SECONDS = 2

_OK = Code("inventory.ok", "Every expected GPU is present and responds.")
_GPU_SILENT = Code("inventory.gpu-silent", "The GPU does not answer NVML.", COMPARE, is_unusable=True)
_GPU_OFF_BUS = Code(
    "inventory.gpu-off-bus",
    "The GPU has fallen off the PCI bus: it is listed there, but does not respond.",
    REBOOT,
    gpu_is_gone=True,
)
_OTHER_GPU_SILENT = Code(
    "inventory.other-gpu-silent",
    "A GPU does not respond on the PCI bus, but it may belong to another job.",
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
    "Exclude and power-cycle the node. If the GPU is still missing, have the node serviced.",
    gpu_is_gone=True,
)
GPU_HIDDEN = Code("inventory.gpu-hidden", "The job sees fewer GPUs than it should.", COMPARE)
_BAD_SELECTION = Code("inventory.bad-selection", "CUDA_VISIBLE_DEVICES names a GPU that does not exist.", COMPARE)
_GPU_BUSY = Code(
    "inventory.gpu-busy",
    "Another process is using the GPU.",
    "End that work or wait for it, and run again. To share the GPU, set share_gpus = true.",
)
NO_GPU = Code(
    "inventory.no-gpu",
    "No NVIDIA GPU can be used.",
    "Ask for GPUs (srun --gpus-per-node, docker --gpus all), or do a trial run with --device cpu.",
)
_BOARD_INCOMPLETE = Code(
    "inventory.board-incomplete",
    "An NVLink board has a GPU count that no such board is built with.",
    "Power-cycle the node. If a GPU is still missing, have the node serviced. If this is intended, set gpus_per_node.",
)


def measure(task: Task) -> Iterator[Inventory]:
    task.need_gpus()
    inventory = discovery.gpu_inventory()
    if inventory.busy and task.config.level != "passive" and not task.config.share_gpus:
        time.sleep(_EXIT_GRACE_SECONDS)  # The previous job's processes may still be exiting.
        inventory = replace(inventory, busy=discovery.busy_gpus(inventory.gpus))
    cards = {gpu.uuid or "": gpu_readings.card(gpu) for gpu in inventory.gpus if task.config.level != "passive"}
    domain = gpu_readings.nvlink_domain(inventory.gpus[0]) if cards else None
    yield Inventory(inventory, slurm_env.granted_gpus(), sysfs.machine(), cards, domain)


def judge(evidence: Evidence[Inventory]) -> Iterator[Finding]:
    inventory = evidence.readings[0].as_configured(evidence.config)
    granted = evidence.granted_gpus or evidence.readings[0].granted
    expected, source = (granted, "Slurm's grant") if granted else (evidence.config.gpus_per_node, "gpus_per_node")
    # Slurm counts MIG slices, whereas gpus_per_node counts whole GPUs.
    count = len(inventory.gpus if granted else inventory.cards) + len(inventory.silent)
    counted = {"value": count, "unit": "GPUs", "limit": expected, "source": source if expected else None}

    problems = list(
        _unusable(inventory, is_short=bool(expected and count < expected and expected == len(inventory.bus)))
    )
    if not inventory.gpus and not inventory.silent and not inventory.mig_cards:
        no_gpu = NO_GPU("error", f"No NVIDIA GPU can be used: {_why_no_gpu(inventory)}.")
        problems.append(from_error(inventory.error or "", no_gpu))
    elif not any(problem.status == "fail" for problem in problems):
        # Slurm's count can shrink to the GPUs that it detected, so gpus_per_node is always compared with the bus.
        configured = evidence.config.gpus_per_node
        if finding := _missing_from_bus(inventory, configured, "gpus_per_node") or _missing_from_bus(
            inventory, expected, source
        ):
            problems.append(finding)
        elif finding := _shortfall(inventory, count, expected):
            problems.append(replace(finding, **counted))
        elif not configured:
            problems += _incomplete_board(inventory)
    if not evidence.config.share_gpus:
        problems += (_in_use(busy, evidence.loading) for busy in inventory.busy)
    yield from problems
    if all(problem.status in ("warn", "skip") for problem in problems):
        models = " and ".join(sorted({str(gpu.name) for gpu in inventory.gpus}))
        on_node = max(inventory.total or 0, len(inventory.bus))
        others = f", of {on_node} on the node" if on_node != len(inventory.cards) else ""
        yield replace(_OK("pass", f"{len(inventory.gpus)} x {models}{others}, driver {inventory.driver}."), **counted)


def _unusable(inventory: GpuInventory, is_short: bool) -> Iterator[Finding]:
    """Reports GPUs that cannot be used. `is_short` means that the job should have every GPU on the bus but does not."""
    dead = {device.address for device in inventory.bus if not device.responds}
    for silent in inventory.silent:
        if silent.lost or silent.gpu.pci_address in dead:  # Some drivers report only "Unknown Error" for a lost GPU.
            yield state.LOST("fail", f"The driver has lost the GPU ({silent.error}).", gpu=silent.gpu)
        else:
            yield _GPU_SILENT("error", f"The GPU does not answer NVML ({silent.error}).", gpu=silent.gpu)
    for device in (device for device in inventory.unseen if not device.responds):
        if is_short or not inventory.confined:
            yield _GPU_OFF_BUS("fail", gpu=Gpu(None, pci_address=device.address))
        else:
            message = f"The GPU at {device.address} does not respond on the bus, but may belong to another job."
            yield _OTHER_GPU_SILENT("skip", message)
    for card in inventory.mig_cards:
        if not any(gpu.index == card.index for gpu in inventory.gpus):
            yield _NO_MIG_SLICE("error", gpu=card)


def _missing_from_bus(inventory: GpuInventory, expected: int | None, source: str) -> Finding | None:
    if not expected or not 0 < len(inventory.bus) < expected or (inventory.mig_cards and source != "gpus_per_node"):
        return None
    finding = _GPU_MISSING("fail", f"Only {len(inventory.bus)} of {expected} GPUs are on the PCI bus.")
    return with_limit(finding, len(inventory.bus), "GPUs", expected, source)


def is_incomplete_board(inventory: GpuInventory, count: int) -> bool:
    """Returns whether an NVLink board lacks GPUs. Boards and VMs have 1, 2, 4, 8 or 16 GPUs, or else six V100s."""
    models = [tables.model(gpu.name) for gpu in inventory.cards]
    return count.bit_count() > 1 and bool(models) and all(m.nvlinks and not (m.mesh and count == 6) for m in models)


def _incomplete_board(inventory: GpuInventory) -> Iterator[Finding]:
    count = len(inventory.bus) or (0 if inventory.confined else inventory.total or 0)
    if is_incomplete_board(inventory, count):
        full_board = 2 ** count.bit_length()
        finding = _BOARD_INCOMPLETE("warn", f"Only {count} GPUs are on the PCI bus, and such a board has {full_board}.")
        yield with_limit(finding, count, "GPUs", full_board, "the GPU model's boards")


def _shortfall(inventory: GpuInventory, count: int, expected: int | None) -> Finding | None:
    unseen = Gpu(None, pci_address=inventory.unseen[0].address) if len(inventory.unseen) == 1 else None
    if expected and count < expected:
        gpu = unseen if expected == len(inventory.bus) else None
        return GPU_HIDDEN("error", f"Only {count} of {expected} GPUs can be seen.", gpu=gpu)
    if inventory.unmatched:
        return _BAD_SELECTION(
            "error", f"CUDA_VISIBLE_DEVICES names GPUs that do not exist: {','.join(inventory.unmatched)}."
        )
    if not expected and not inventory.confined and count < len(inventory.bus):
        action = f"{COMPARE} If it is hidden on purpose, set gpus_per_node."
        return GPU_HIDDEN(
            "error", f"The driver shows {count} of {len(inventory.bus)} GPUs on the PCI bus.", action, gpu=unseen
        )
    return None


def _in_use(busy: BusyGpu, loading: bool) -> Finding:
    who = f"process {', '.join(map(str, busy.pids[:8]))}" if busy.pids else "a process that cannot be seen from here"
    message = f"The GPU is in use by {who}" + (f" ({busy.used_mib:,} MiB)" if busy.used_mib else "")
    if loading:
        return _GPU_BUSY("error", f"{message}, so no load test ran on it.", gpu=busy.gpu)
    return _GPU_BUSY("warn", f"{message}.", gpu=busy.gpu)


def _why_no_gpu(inventory: GpuInventory) -> str:
    if inventory.error:
        return f"the driver does not answer ({inventory.error})"
    if not inventory.total or inventory.selection is None:
        return "the driver shows none to this process"
    return f"CUDA_VISIBLE_DEVICES={inventory.selection!r} selects none of the {inventory.total} here"


CHECK = NodeCheck(
    name=INVENTORY,
    proves="Every expected GPU is on the bus, answers the driver, and is not in use by others.",
    level="passive",
    reading=Inventory,
    measure=measure,
    judge=judge,
)
