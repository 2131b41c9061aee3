"""Gives each known cause of a CUDA, NCCL or torch error a code and an action."""

from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.records import Finding
from gpu_probe._parsers.error_text import cause_of

ECC_UNCORRECTABLE = Code("cuda.ecc-uncorrectable", "CUDA reported an uncorrectable ECC error.", RETEST)
NVLINK_UNCORRECTABLE = Code("cuda.nvlink-uncorrectable", "CUDA reported an uncorrectable NVLink error.", RETEST)

BY_CAUSE = {
    "ecc-uncorrectable": ECC_UNCORRECTABLE,
    "nvlink-uncorrectable": NVLINK_UNCORRECTABLE,
    "out-of-memory": Code(
        "cuda.out-of-memory",
        "The GPU had too little free memory.",
        "Stop other processes on the GPU. For `train`, lower --batch_size, and for `llm` set checks.llm.max_layers.",
    ),
    "gpu-busy": Code(
        "cuda.gpu-busy", "CUDA could not open the GPU.", "Another process holds the GPU: end it and run again."
    ),
    "no-fabric-manager": Code(
        "cuda.system-not-ready",
        "The NVSwitch fabric is not set up.",
        "Start nvidia-fabricmanager on the node.",
        is_unusable=True,
    ),
    "nvls-bind": Code(
        "nccl.nvls-bind-failed",
        "NCCL could not set up NVLink SHARP (NVLS).",
        "Start nvidia-fabricmanager on the node. If it runs, reboot the node.",
    ),
    "image-unsuited": Code(
        "cuda.image-unsuited",
        "The CUDA build does not support the GPU or the driver.",
        "Use a base image whose CUDA supports this GPU and this driver.",
    ),
    "driver-mismatch": Code(
        "cuda.driver-mismatch",
        "The driver's library and its kernel module differ in version.",
        "The driver was upgraded under the running kernel: reboot the node.",
        is_unusable=True,
    ),
    "driver-too-old": Code(
        "cuda.driver-too-old",
        "The NVIDIA driver is too old for gpu-probe's kernels.",
        "Install driver 525 or later, or leave the check out with --skip.",
    ),
    "no-driver": Code(
        "cuda.no-driver-library",
        "The driver's CUDA library or its PTX compiler is missing.",
        "Install libcuda and libnvidia-ptxjitcompiler, and take the toolkit's stubs off LD_LIBRARY_PATH. "
        "In a container, set NVIDIA_DRIVER_CAPABILITIES=compute,utility.",
    ),
    "shm-full": Code(
        "nccl.shm-full", "Shared memory could not be allocated.", "Enlarge /dev/shm; for Docker, add --ipc=host."
    ),
    "memlock-low": Code(
        "nccl.memlock-low",
        "Memory could not be registered for RDMA.",
        "Raise the limit on locked memory (ulimit -l) in the job.",
    ),
    "port-in-use": Code("train.port-in-use", "The rendezvous port is already in use.", "Choose another --master_port."),
    "library-missing": Code(
        "tool.library-missing",
        "A program could not load a shared library.",
        "Put the missing library on LD_LIBRARY_PATH, or rebuild.",
    ),
    "peer-memory": Code(
        "cuda.peer-memory-error",
        "An access to another GPU's memory over NVLink failed.",
        "Read the kernel logs of all nodes in the NVLink domain for Xid and SXid events, and run again.",
    ),
    "cuda-error": Code(
        "cuda.error",
        "A CUDA call failed, as with an illegal memory access. Software or the GPU can be the cause.",
        "Run again. If this repeats on one GPU only, exclude the node, and read its kernel log. "
        "If it repeats on many, try another build of torch.",
    ),
    "nccl-usage": Code(
        "nccl.invalid-usage",
        "NCCL refused a call as invalid.",
        "Check the NCCL_* variables, that each rank has a GPU of its own, and that all nodes use the same image.",
    ),
    "retries-exceeded": Code(
        "nccl.retries-exceeded",
        "An RDMA peer did not answer, although the NIC used all its retries.",
        "Check that the peer's node and ranks were alive. Then check the cables and link_downed counters of both "
        "ports. If it happens at the start of every job, check the routing and the GID index.",
    ),
    "local-protection": Code(
        "nccl.local-protection-error",
        "A NIC was not allowed to access the memory of a transfer.",
        "With GPUDirect RDMA, turn off ACS on the PCIe switches, and set the IOMMU to passthrough.",
    ),
    "completion-error": Code(
        "nccl.completion-error",
        "An RDMA transfer ended with an error.",
        "Read the kernel logs of both nodes for errors of the NIC, and read the peer's NCCL log.",
    ),
    "nccl-internal": Code(
        "nccl.internal-error",
        "NCCL reported an internal error.",
        "Check the NCCL_* variables and NCCL's network plug-in, and that all nodes use the same image.",
    ),
}


def by_cause(cause: str | None, message: str) -> Finding | None:
    """Returns None for an unknown cause. It is a `fail` only where the driver itself blames the hardware."""
    if not (code := BY_CAUSE.get(cause or "")):
        return None
    return code("fail" if code in (ECC_UNCORRECTABLE, NVLINK_UNCORRECTABLE) else "error", message)


def from_error(error: str, otherwise: Finding) -> Finding:
    """Returns `otherwise`, with the code and action of the cause if another program's `error` text shows one."""
    return by_cause(cause_of(error), otherwise.message) or otherwise
