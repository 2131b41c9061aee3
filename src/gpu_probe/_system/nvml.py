"""The one gateway to NVML. It can hang in the driver, so only workers call it."""

import contextlib
import os
import re

import msgspec

from gpu_probe._records import Gpu


class SilentGpu(msgspec.Struct, frozen=True):
    gpu: Gpu
    error: str
    lost: bool
    """The driver says that it fell off the bus or needs a reset. Other errors can be a container's."""


class Survey(msgspec.Struct, frozen=True):
    gpus: tuple[Gpu, ...] = ()
    """Those that answer and that this process may use, in CUDA_VISIBLE_DEVICES' order."""
    silent: tuple[SilentGpu, ...] = ()
    total: int | None = None
    selection: str | None = None
    """CUDA_VISIBLE_DEVICES."""
    unmatched: tuple[str, ...] = ()
    driver: str | None = None
    error: str | None = None
    """Why NVML could not be asked at all."""


def survey() -> Survey:
    import pynvml

    selection = os.environ.get("CUDA_VISIBLE_DEVICES")
    try:
        pynvml.nvmlInit()
        total, driver = pynvml.nvmlDeviceGetCount(), _text(pynvml.nvmlSystemGetDriverVersion())
    except pynvml.NVMLError as error:
        return Survey(selection=selection, error=str(error))
    answers = [answer for index in range(total) if (answer := _identify(index))]
    with contextlib.suppress(pynvml.NVMLError):
        pynvml.nvmlShutdown()

    chosen, unmatched = (answers, []) if selection is None else _select(answers, selection)
    return Survey(
        gpus=tuple(answer for answer in chosen if isinstance(answer, Gpu)),
        silent=tuple(answer for answer in chosen if isinstance(answer, SilentGpu)),
        total=total,
        selection=selection,
        unmatched=tuple(unmatched),
        driver=driver,
    )


def _identify(index: int) -> Gpu | SilentGpu | None:
    """None for a GPU that this process is kept away from, as another job's is."""
    import pynvml

    uuid = address = None
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        uuid = _text(pynvml.nvmlDeviceGetUUID(handle))
        try:
            address = _pci_address(_text(pynvml.nvmlDeviceGetPciInfo(handle).busId))
        except pynvml.NVMLError as error:
            unavailable = (
                pynvml.NVML_ERROR_NOT_SUPPORTED,
                pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
                pynvml.NVML_ERROR_NO_PERMISSION,
            )
            if error.value not in unavailable:
                raise
        return Gpu(index, uuid, address, _text(pynvml.nvmlDeviceGetName(handle)))
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_NO_PERMISSION and not uuid:
            return None
        lost = error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
        return SilentGpu(Gpu(index, uuid, address), str(error), lost)


def _select(answers: list[Gpu | SilentGpu], selection: str) -> tuple[list[Gpu | SilentGpu], list[str]]:
    """NVML ignores CUDA_VISIBLE_DEVICES. Its numbers are taken in PCI order, as Slurm means them."""
    chosen: list[Gpu | SilentGpu] = []
    unmatched = []
    for entry in filter(None, (entry.strip() for entry in selection.split(","))):
        matches = [answer for at, answer in enumerate(answers) if entry == str(at) or _has_uuid(answer, entry)]
        if len(matches) != 1:
            unmatched.append(entry)
        elif matches[0] not in chosen:
            chosen.append(matches[0])
    return chosen, unmatched


def _has_uuid(answer: Gpu | SilentGpu, start: str) -> bool:
    gpu = answer if isinstance(answer, Gpu) else answer.gpu
    return start.startswith("GPU-") and (gpu.uuid or "").startswith(start)


def _pci_address(bus_id: str) -> str:
    """NVML's 00000000:1B:00.0 as lspci and the kernel spell it."""
    return re.sub(r"^0000(?=[0-9a-f]{4}:)", "", bus_id.lower())


def _text(value: str | bytes) -> str:
    """Old bindings, as in NGC images, return bytes."""
    return value.decode(errors="replace") if isinstance(value, bytes) else value
