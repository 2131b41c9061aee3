"""Verifies and times copies between two GPUs of one node."""

import itertools
import time
from collections.abc import Iterator, Mapping

import torch

from gpu_probe._checks.fabric.workloads import payloads
from gpu_probe._checks.workloads import fault_hook
from gpu_probe._model.traffic import Copy, Traffic

_PASSES, _COPIES_A_PASS = 2, 4


def between_all(devices: Mapping[int, torch.device]) -> Iterator[Traffic]:
    """Yields one reading for each source GPU. `devices` is keyed by local rank."""
    for source, pairs in itertools.groupby(itertools.permutations(devices, 2), key=lambda pair: pair[0]):
        yield Traffic(copies=[_copy(source, target, devices) for _, target in pairs])


def _copy(source: int, target: int, devices: Mapping[int, torch.device]) -> Copy:
    here, there = devices[source], devices[target]
    elements = 2**25 if here.type == "cuda" else 2**16
    sent, expected = (payloads.rows([source << 16 | target], elements, torch.int64, end)[0] for end in (here, there))
    got, traffic, rates = torch.zeros_like(expected), Traffic(), list[float | None]()
    got.copy_(fault_hook.tap("sent", sent))
    payloads.verify(traffic, "a copy", got, expected)
    for _ in range(_PASSES):
        got.zero_()
        began = _when_idle(here, there)
        for _ in range(_COPIES_A_PASS):
            got.copy_(sent)
        rates.append(round(_COPIES_A_PASS * sent.nbytes / (_when_idle(here, there) - began) / 1e9, 2))
        payloads.verify(traffic, "a copy", got, expected)
    direct = here.type == "cuda" and here != there and torch.cuda.can_device_access_peer(here, there)
    return Copy(source, target, rates, direct, traffic.example)


def _when_idle(*devices: torch.device) -> float:
    for device in devices:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    return time.perf_counter()
