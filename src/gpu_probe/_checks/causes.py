"""Error messages of CUDA, NCCL and torch whose cause is known."""

import re

from gpu_probe._checks.spec import RETEST
from gpu_probe._records import Finding, Status

_NEWER_IMAGE = "Use a base image whose CUDA suits this GPU and this driver."
_CAUSES: tuple[tuple[str, Status, str], ...] = (
    (r"uncorrectable (?:ECC|NVLink) error", "fail", RETEST),
    (r"out of memory|Low mem|ALLOC_FAILED", "error", "End other work on the GPU, or for training lower --batch_size."),
    (r"busy or unavailable", "error", "Another process holds the GPU: end it and run again."),
    (r"system not yet initialized", "error", "Start nvidia-fabricmanager on the node."),
    (r"Failed to bind NVLink SHARP", "error", "Start nvidia-fabricmanager on the node. If it runs, reboot the node."),
    (r"no kernel image|unsupported toolchain|driver.*(?:too old|insufficient)", "error", _NEWER_IMAGE),
    (r"version mismatch", "error", "The driver was upgraded under the running kernel: reboot the node."),
    (r"shared memory segment|/dev/shm", "error", "Enlarge /dev/shm; for Docker, add --ipc=host."),
    (
        r"ibv_(?:reg_mr|create_[cq][qp]).*Cannot allocate",
        "error",
        "Lift the limit on locked memory (ulimit -l) in the job.",
    ),
    (r"address already in use", "error", "Choose another --master_port."),
    (r"error while loading shared libraries", "error", "Put the missing library on LD_LIBRARY_PATH, or rebuild."),
)


def from_error(message: str, otherwise: str, details: str = "") -> Finding:
    """An `error` with the cure if one is known; a `fail` only where the driver itself blames the hardware."""
    for pattern, status, action in _CAUSES:
        if re.search(pattern, f"{message}\n{details}", re.IGNORECASE):
            return Finding(status, message, action)
    return Finding("error", message, otherwise)
