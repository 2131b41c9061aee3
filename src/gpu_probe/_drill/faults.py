"""Each fault enters a workload's data, timing or process, through the workloads' seam. None touches a verdict."""

import itertools
import math
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gpu_probe._workloads.seam import Tapped

Fault = Callable[["Tapped"], object]

_PRODUCTS = ("exact", "arithmetic", "reference", "burn")
_ELEMENT = 3, 5
_GRADIENTS = ("gradient", "lone gradient", "replayed gradient")
_WEIGHT = 35
_STUCK_WORD, _STUCK_BIT = 0x12345, 17
_ALIASED_WORDS = 0x400, 0x80400
_SLOWER_BY = 0.35


def _flip_lowest_bit(tapped: "Tapped") -> None:
    from gpu_probe._workloads.repeatable import bits_of

    data = tapped.data
    bits_of(data[_ELEMENT] if _has_the_element(tapped) else data[(0,) * data.dim()]).bitwise_xor_(1)


def _has_the_element(tapped: "Tapped") -> bool:
    shape = tapped.data.shape
    return len(shape) == 2 and shape[0] > _ELEMENT[0] and shape[1] > _ELEMENT[1]


def _once(site: str, number: int, fault: Fault) -> Fault:
    seen = itertools.count(1)
    return lambda tapped: tapped.site == site and next(seen) == number and fault(tapped)


def _same_wrong_element(tapped: "Tapped") -> None:
    if tapped.site in _PRODUCTS and _has_the_element(tapped):
        tapped.data[_ELEMENT] = 100


def _only_fp16(tapped: "Tapped") -> None:
    if tapped.number_type == "fp16" and _has_the_element(tapped):
        tapped.data[_ELEMENT].neg_()


def _steady_lowest_bit(tapped: "Tapped") -> None:
    """Within every bound, and the same each time: only other GPUs can show it."""
    if (tapped.site, tapped.number_type) == ("arithmetic", "fp32") and _has_the_element(tapped):
        _flip_lowest_bit(tapped)


def _stuck_bit(tapped: "Tapped") -> None:
    if tapped.site == "memory":
        tapped.data[_STUCK_WORD].bitwise_or_(1 << _STUCK_BIT)


def _aliased_addresses(tapped: "Tapped") -> None:
    if tapped.site == "memory":
        tapped.data[_ALIASED_WORDS[0]] = tapped.data[_ALIASED_WORDS[1]]


def _corrupt_sender(tapped: "Tapped") -> None:
    if tapped.site == "sent":
        _flip_lowest_bit(tapped)


def _slow(tapped: "Tapped") -> None:
    """By work that is not counted. In a pause the GPU would save power, and make up for some of the lost time."""
    if tapped.site == "burn":
        left, right = tapped.inputs
        left[: math.ceil(len(left) * _SLOWER_BY / (1 - _SLOWER_BY))] @ right.T


def _wrong_gradient(tapped: "Tapped") -> None:
    """One element of millions, by a thousandth, and the same each time: only other GPUs can show it."""
    if tapped.site in _GRADIENTS:
        tapped.data[_WEIGHT].mul_(1.001)


def _double_compute() -> Fault:
    began = 0.0

    def delay(tapped: "Tapped") -> None:
        nonlocal began
        if tapped.site == "step":
            began = time.perf_counter()
        elif tapped.site in _GRADIENTS:
            tapped.data[0].item()  # Waits for the device.
            time.sleep(time.perf_counter() - began)

    return delay


FAULTS: dict[str, Fault] = {
    "flipped-bit": _once("burn", 7, _flip_lowest_bit),
    "nan": _once("burn", 8, lambda tapped: tapped.data[_ELEMENT].fill_(math.nan)),
    "same-wrong-element": _same_wrong_element,
    "one-type": _only_fp16,
    "unsteady": _once("arithmetic", 3, _flip_lowest_bit),
    "steady-lowest-bit": _steady_lowest_bit,
    "stuck-bit": _stuck_bit,
    "aliased-addresses": _aliased_addresses,
    "corrupted-upload": _once("to device", 3, _flip_lowest_bit),
    "corrupted-download": _once("to host", 4, _flip_lowest_bit),
    "slow": _slow,
    "corrupt-sender": _corrupt_sender,
    "wrong-gradient": _wrong_gradient,
    "unsteady-gradient": _once("replayed gradient", 2, _flip_lowest_bit),
    "drifting-replica": _once("weights", 2, lambda tapped: tapped.data[_WEIGHT].mul_(1.0001)),
    "nan-gradient": _once("gradient", 2, lambda tapped: tapped.data[_WEIGHT].fill_(math.nan)),
    "killed-rank": _once("gradient", 3, lambda tapped: os.kill(os.getpid(), signal.SIGKILL)),
    "hung-rank": _once("gradient", 3, lambda tapped: threading.Event().wait()),
    "slow-rank": _double_compute(),
    "corrupted-checkpoint": _once("checkpoint", 1, _flip_lowest_bit),
}
