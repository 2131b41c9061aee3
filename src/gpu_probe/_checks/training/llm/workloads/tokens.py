"""Makes token sequences that a model can learn, and that are new in every step."""

import numpy as np
import torch
from torch import Tensor

from gpu_probe._checks.training.llm.sizing import Shape

_JUMP_CHANCE = 0.2


class Tokens:
    """A sequence follows one fixed order of the vocabulary, and now and then jumps to a random place in it."""

    def __init__(self, shape: Shape, seed: int, device: torch.device) -> None:
        self._shape, self._seed, self._device = shape, seed, device
        self._order = np.random.default_rng(seed).permutation(shape.vocabulary)

    def batch(self, step: int, stream: int) -> Tensor:
        """Each row has one token more than the length, so that the last input has a target too."""
        random, size = np.random.default_rng((self._seed, step, stream)), (self._shape.batch, self._shape.length + 1)
        jumps = random.integers(self._shape.vocabulary, size=size) * (random.random(size) < _JUMP_CHANCE)
        jumps[:, 0] = random.integers(self._shape.vocabulary, size=len(jumps))
        return torch.from_numpy(self._order[(jumps + 1).cumsum(axis=1) % self._shape.vocabulary]).to(self._device)
