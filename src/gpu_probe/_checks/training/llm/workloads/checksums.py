"""Checksums of tensors, which run at the speed of the GPU's memory and notice values that have only moved."""

import functools
import hashlib
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_probe._checks.training.llm.voting import Checksums

# 1021 is a prime. So a wrong address, which is off by whole rows, tiles or pages, lands in another column.
_COLUMNS = 4 * 1021


class Operator(NamedTuple):
    name: str
    place: str


class Ledger:
    """The checksums of a pass. They stay on the device until all are known."""

    def __init__(self) -> None:
        self.operators: list[Operator] = []
        self._sums: list[Tensor] = []

    def add(self, operator: Operator, tensor: Tensor) -> None:
        """Lays the tensor's 64-bit words out in rows, and adds up each column."""
        flat = tensor.detach().reshape(-1)
        words = (flat if flat.nbytes % 8 == 0 else flat.double()).view(torch.int64)
        rows, rest = divmod(len(words), _COLUMNS)
        sums = words[: rows * _COLUMNS].view(rows, _COLUMNS).sum(0)
        sums[:rest].add_(words[rows * _COLUMNS :])
        self.operators.append(operator)
        self._sums.append(sums)

    def read(self) -> Checksums:
        if not self._sums:
            return ()
        sums = torch.stack(self._sums)
        # Without the shift, two wrong sign bits would cancel in the product.
        return tuple(((sums ^ (sums >> 29 & 2**35 - 1)) * _weights(sums.device)).sum(1).tolist())


@functools.cache
def _weights(device: torch.device) -> Tensor:
    """Odd factors lose no bit."""
    return torch.from_numpy(np.random.default_rng(0).integers(2**63, size=_COLUMNS) | 1).to(device)


def fingerprint(checksums: object) -> str:
    return hashlib.sha256(repr(checksums).encode()).hexdigest()[:15]
