"""Patterns of 64-bit words that are a function of the address, written and verified in plain torch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch

FIXED, WALKING, ADDRESS, RANDOM = range(4)
# Both are odd, so that multiplying by them gives every address a different word.
SPREAD, STIR = 0x2545F4914F6CDD1D, 0x5851F42D4C957F2D
WORD = 2**64

_PARTS = 1024  # With this many parts, five temporary tensors fit into the memory that is left free.
_SMALLEST_PART = {"cuda": 2**20, "cpu": 2**16, "mps": 2**20}


class Pattern(NamedTuple):
    name: str
    form: int
    key: int = 0
    flip: int = 0
    """These bits are inverted in every word."""

    def inverse(self) -> "Pattern":
        return self._replace(name=f"inverted {self.name}", flip=~self.flip)

    def words(self, start: int, stop: int, device: torch.device) -> torch.Tensor:
        if self.form == FIXED:
            return torch.full((stop - start,), self.flip, device=device)
        words = torch.arange(start + self.key, stop + self.key, device=device)
        if self.form == WALKING:
            words = torch.ones_like(words) << (words & 63)
        else:
            words *= SPREAD
        if self.form == RANDOM:
            words ^= (words >> 32) & 0xFFFFFFFF
            words *= STIR
            words ^= (words >> 32) & 0xFFFFFFFF
        return words.bitwise_xor_(self.flip)

    def index_of(self, word: int) -> int | None:
        """Returns the index at which an address pattern stores `word`, or None for other patterns."""
        return ((word ^ self.flip) * pow(SPREAD, -1, WORD) - self.key) % WORD if self.form == ADDRESS else None


class Mismatch(NamedTuple):
    words: int
    first: int
    """The index of the first wrong word."""
    bits: int
    """A mask of the wrong bits in that word."""


def write(memory: torch.Tensor, pattern: Pattern) -> None:
    for start, part in _parts(memory):
        part.copy_(pattern.words(start, start + len(part), memory.device))


def verify(memory: torch.Tensor, pattern: Pattern) -> Mismatch | None:
    """Reads each word only once, so that a transient read error counts too."""
    mismatch = None
    for start, part in _parts(memory):
        wrong_bits = pattern.words(start, start + len(part), memory.device).bitwise_xor_(part)
        if wrong := int(wrong_bits.count_nonzero()):
            first = int((wrong_bits != 0).view(torch.uint8).argmax())
            mismatch = mismatch or Mismatch(0, start + first, int(wrong_bits[first]) % WORD)
            mismatch = mismatch._replace(words=mismatch.words + wrong)
    return mismatch


def _parts(memory: torch.Tensor) -> Iterator[tuple[int, torch.Tensor]]:
    step = max(_SMALLEST_PART[memory.device.type], len(memory) // _PARTS >> 10 << 10)
    return ((start, memory[start : start + step]) for start in range(0, len(memory), step))
