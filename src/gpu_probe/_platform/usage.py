"""Samples the usage of one GPU or of the host. Without NVML, it falls back to nvidia-smi."""

import math
import subprocess
import threading
import time

import psutil

from gpu_probe._model.gpu_state import Sample
from gpu_probe._model.records import Gpu
from gpu_probe._parsers import nvidia_smi
from gpu_probe._platform import gpu_readings, nvml

_SMI_SECONDS = 20
_MIN_INTERVAL_SECONDS = 0.1
_SMI_QUERY = (
    "name,utilization.gpu,utilization.memory,fan.speed,memory.used,memory.free,temperature.gpu,temperature.memory,"
    "power.draw,clocks.sm,clocks.mem,pcie.link.gen.current,clocks_throttle_reasons.active"
)
_last_sample = threading.local()


def sample_gpu(name: str) -> Sample:
    """Samples one GPU. `name` is its UUID or its NVML index."""
    if not name.isdecimal() and not name.startswith(("GPU-", "MIG-")):
        return Sample(errors={"device": "CUDA_VISIBLE_DEVICES has no such GPU"})
    try:
        nvml.start()
    except (nvml.NvmlError, ImportError) as error:
        return _ask_nvidia_smi(name, str(error))
    return gpu_readings.sample(Gpu(int(name)) if name.isdecimal() else Gpu(None, name))


def _ask_nvidia_smi(name: str, nvml_error: str) -> Sample:
    command = ["nvidia-smi", f"--id={name}", f"--query-gpu={_SMI_QUERY}", "--format=csv"]
    try:
        # `subprocess.run` is avoided: after a timeout it waits for a process that may be stuck in the driver.
        process = subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
        )
    except OSError as error:
        return Sample(errors={"NVML": nvml_error, "nvidia-smi": str(error.strerror)})
    try:
        output = process.communicate(timeout=_SMI_SECONDS)[0]
    except subprocess.TimeoutExpired:
        process.kill()
        output = f"no answer in {_SMI_SECONDS} s"
    if gpus := nvidia_smi.parse(output.splitlines()).gpus:
        [sample] = gpus[0].thermal.samples
        sample.errors = gpus[0].thermal.errors
        return sample
    return Sample(errors={"NVML": nvml_error, "nvidia-smi": output.strip()[:200]})


def sample_host() -> dict[str, float | None]:
    swap = psutil.swap_memory()
    return {
        "cpu_percent": _cpu_percent(),
        "ram_percent": psutil.virtual_memory().percent,
        "swap_percent": swap.percent if swap.total else None,
    }


def _cpu_percent() -> float:
    """Returns the CPU usage since this thread's last call. psutil reports 0 if that was too recent or never made."""
    usable = time.monotonic() - getattr(_last_sample, "time", math.inf) >= _MIN_INTERVAL_SECONDS
    percent = psutil.cpu_percent(None if usable else _MIN_INTERVAL_SECONDS)
    _last_sample.time = time.monotonic()
    return percent
