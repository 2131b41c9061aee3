"""Holds the drill's faults that enter a workload's data, timing or process, through the fault hook."""

import itertools
import math
import os
import re
import signal
import threading
import time

from gpu_probe._checks.workloads import kernel_faults, llm_faults
from gpu_probe._checks.workloads.fault_hook import Hook, Tapped
from gpu_probe._model.errors import unknown_name

_PRODUCTS = ("exact", "arithmetic", "reference", "burn")
_ELEMENT = 3, 5
_GRADIENTS = ("gradient", "lone gradient", "replayed gradient")
_WEIGHT = 35
_STUCK_WORD, _STUCK_BIT = 0x12345, 17
_ALIASED_WORDS = 0x400, 0x80400
_THROTTLED_BYTES_A_SECOND = 2e6
_SUPERVISOR = os.getppid()  # This is the supervisor. The fabric's ranks inherit the value from the fork server.


def _flip_lowest_bit(tapped: Tapped) -> None:
    from gpu_probe._checks.workloads.repeatable import bits_of

    data = tapped.data
    bits_of(data[_ELEMENT] if _has_the_element(tapped) else data[(0,) * data.dim()]).bitwise_xor_(1)


def _has_the_element(tapped: Tapped) -> bool:
    shape = tapped.data.shape
    return len(shape) == 2 and shape[0] > _ELEMENT[0] and shape[1] > _ELEMENT[1]


def _once(site: str, number: int, hook: Hook) -> Hook:
    seen = itertools.count(1)
    return lambda tapped: tapped.site == site and next(seen) == number and hook(tapped)


def _same_wrong_element(tapped: Tapped) -> None:
    if tapped.site in _PRODUCTS and _has_the_element(tapped):
        tapped.data[_ELEMENT] = 100


def _only_fp16(tapped: Tapped) -> None:
    if tapped.site in _PRODUCTS and tapped.number_type == "fp16" and _has_the_element(tapped):
        tapped.data[_ELEMENT].neg_()


def _steady_lowest_bit(tapped: Tapped) -> None:
    """Makes an error that is within every bound and the same each time, so that only other GPUs can show it."""
    if (tapped.site, tapped.number_type) == ("arithmetic", "fp32") and _has_the_element(tapped):
        _flip_lowest_bit(tapped)


def _flip_first_word(tapped: Tapped) -> None:
    tapped.data[0] ^= 1


def _stuck_bit(tapped: Tapped) -> None:
    if tapped.site == "memory":
        tapped.data[_STUCK_WORD] |= 1 << _STUCK_BIT


def _aliased_addresses(tapped: Tapped) -> None:
    if tapped.site == "memory":
        tapped.data[_ALIASED_WORDS[0]] = tapped.data[_ALIASED_WORDS[1]]


def _corrupt_sender(tapped: Tapped) -> None:
    if tapped.site == "sent":
        _flip_lowest_bit(tapped)


def slower_by(share: float) -> Hook:
    """Slows the burn by uncounted work. In a pause the GPU would save power, and make up for some of the time."""

    def waste(tapped: Tapped) -> None:
        if tapped.site == "burn":
            left, right = tapped.inputs
            left[: math.ceil(len(left) * share / (1 - share))] @ right.T

    return waste


def _throttle(tapped: Tapped) -> None:
    if tapped.site == "timed":
        time.sleep(tapped.data.nbytes / _THROTTLED_BYTES_A_SECOND)


def _limit_the_rate(tapped: Tapped) -> None:
    if tapped.site == "perftest" and tapped.number_type == "ib_write_bw":
        tapped.data.extend(("--rate_limit_type=SW", "--rate_limit=0.05", "--burst_size=1"))


def _flip_a_stored_bit(site: str) -> Hook:
    def flip(tapped: Tapped) -> None:
        if tapped.site == site:
            tapped.data[_STUCK_BIT] ^= 1

    return flip


def _delay_storage(tapped: Tapped) -> None:
    if tapped.site == "storage write":
        time.sleep(tapped.data.nbytes / _THROTTLED_BYTES_A_SECOND)


def _die(tapped: Tapped) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def _hang(tapped: Tapped) -> None:
    threading.Event().wait()


def _wrong_gradient(tapped: Tapped) -> None:
    """Changes one element of millions by a thousandth, the same each time, so that only other GPUs can show it."""
    if tapped.site in _GRADIENTS:
        tapped.data[_WEIGHT].mul_(1.001)


def _double_compute() -> Hook:
    began = 0.0

    def delay(tapped: Tapped) -> None:
        nonlocal began
        if tapped.site == "step":
            began = time.perf_counter()
        elif tapped.site in _GRADIENTS:
            tapped.data[0].item()  # This waits for the device.
            time.sleep(time.perf_counter() - began)

    return delay


HOOKS: dict[str, Hook] = {
    "flipped-bit": _once("burn", 7, _flip_lowest_bit),
    "wrong-element": _once("burn", 7, lambda tapped: tapped.data[_ELEMENT].add_(1000)),
    "nan": _once("burn", 8, lambda tapped: tapped.data[_ELEMENT].fill_(math.nan)),
    "same-wrong-element": _same_wrong_element,
    "one-type": _only_fp16,
    "unsteady": _once("arithmetic", 3, _flip_lowest_bit),
    "steady-lowest-bit": _steady_lowest_bit,
    "stuck-bit": _stuck_bit,
    "aliased-addresses": _aliased_addresses,
    "corrupted-upload": _once("to device", 3, _flip_first_word),
    "corrupted-download": _once("to host", 4, _flip_first_word),
    "slow": slower_by(0.35),
    "corrupt-sender": _corrupt_sender,
    "corrupt-link": _corrupt_sender,
    "slow-link": _throttle,
    "slow-rdma": _limit_the_rate,
    "wrong-gradient": _wrong_gradient,
    "unsteady-gradient": _once("replayed gradient", 2, _flip_lowest_bit),
    "drifting-replica": _once("weights", 2, lambda tapped: tapped.data[_WEIGHT].mul_(1.0001)),
    "nan-gradient": _once("gradient", 2, lambda tapped: tapped.data[_WEIGHT].fill_(math.nan)),
    "slow-rank": _double_compute(),
    "corrupted-checkpoint": _once("checkpoint", 1, _flip_lowest_bit),
    "corrupting-writer": _flip_a_stored_bit("storage write"),
    "corrupting-reader": _flip_a_stored_bit("storage read"),
    "slow-mount": _delay_storage,
    "hung-mount": _once("storage write", 1, _hang),
    "killed-worker": _once("exact", 2, _die),
    "hung-worker": _once("exact", 2, _hang),
    "frozen-rank": _once("sent", 2, lambda tapped: os.kill(os.getpid(), signal.SIGSTOP)),
    "killed-node": _once("sent", 2, lambda tapped: os.kill(_SUPERVISOR, signal.SIGKILL)),
    "killed-rank": _once("gradient", 3, _die),
    "hung-rank": _once("gradient", 3, _hang),
    **llm_faults.HOOKS,
}


def named(name: str) -> Hook:
    """Returns a fault of this file. The name comes from a run folder, so it must never select any other code.

    A name such as "slow-by-12" gives a slowdown in percent. A benchmark uses it to find the least that is detected.
    """
    if percent := re.fullmatch(r"slow-by-(\d\d?)", name):
        return slower_by(int(percent[1]) / 100)
    if not (hook := HOOKS.get(name) or kernel_faults.named(name)):
        raise unknown_name("fault", name, [*HOOKS, *kernel_faults.HOOKS])
    return hook
