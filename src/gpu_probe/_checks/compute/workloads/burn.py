"""Runs matrix products without a pause, and compares each one bit for bit with a reference product."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from gpu_probe._checks.compute.workloads import reference
from gpu_probe._checks.compute.workloads.number_types import TYPES, NumberType, Shape
from gpu_probe._checks.workloads import fault_hook, repeatable
from gpu_probe._checks.workloads.timing import Mark

# The long inner dimension makes the comparison cheap beside the product. speeds.toml's figures are for this shape.
SHAPE = Shape(8192, 8192, 32768)
_OTHER_SHAPES = (Shape(8192, 8192, 8192), Shape(4104, 12280, 16392), Shape(16384, 4096, 4096), Shape(5003, 7001, 9001))
_SHRINK_ON_A_CPU = 64
_LINE_WORDS = 8
_BATCH_SECONDS = 0.2
_MAX_BATCH_PRODUCTS = 100  # CUDA's queue holds about a thousand launches.
_WINDOW_SECONDS = 1


@dataclass
class Window:
    """The results of about one second of the burn-in."""

    products: int = 0
    seconds: float = 0
    wrong: int = 0
    example: str | None = None
    ran_dry: bool = False
    """True if the GPU waited for work from the host, so that the time does not measure the GPU alone."""
    is_last: bool = False


def main_type(device: torch.device) -> NumberType:
    """Returns the number type that training would use on the device."""
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)
    return TYPES["bf16" if capability >= (8, 0) else "fp16" if capability >= (7, 0) else "fp32"]


def rotation(turn: int, kinds: list[NumberType]) -> tuple[NumberType, Shape]:
    """Returns a round's type and shape. Each lap runs every type, and moves each type on to its next shape."""
    lap, position = divmod(turn, len(kinds))
    return kinds[position], _OTHER_SHAPES[(lap + position) % len(_OTHER_SHAPES)]


def sized_for(device: torch.device, kind: NumberType, shape: Shape) -> Shape:
    """Returns the shape to use, which is smaller in a rehearsal or if GPU memory is short."""
    if device.type != "cuda":
        return kind.fit(Shape(*(size // _SHRINK_ON_A_CPU for size in shape)))
    torch.cuda.empty_cache()
    free, size = torch.cuda.mem_get_info(device)[0], kind.operand.itemsize
    while (shape.rows + shape.columns) * shape.inner * (size + 8) + shape.rows * shape.columns * 32 > free:
        shape = Shape(*(size // 2 for size in shape))
    return kind.fit(shape)


class Burner:
    def __init__(self, device: torch.device, kind: NumberType, shape: Shape, seed: int) -> None:
        self.device, self.kind, self.shape = device, kind, shape
        random = torch.Generator(device).manual_seed(seed)
        drawn = torch.float64 if kind.name == "fp64" else torch.float32
        # Products start at row 0 and row 1 alternately, so that an element that is not written keeps a wrong value.
        left, self.right = (
            kind.from_normal(torch.randn(rows, shape.inner, dtype=drawn, device=device, generator=random))
            for rows in (shape.rows + 1, shape.columns)
        )
        self.lefts = left[:-1], left[1:]
        wide = reference.wide_product(kind, left, self.right)

        lines = math.ceil(shape.rows * shape.columns * kind.result.itemsize / (8 * _LINE_WORDS))
        self._lines, *self._references = torch.zeros(3, lines, _LINE_WORDS, dtype=torch.int64, device=device)
        self._result, *references = map(self._as_matrix, (self._lines, *self._references))
        self._differs = torch.empty_like(self._lines, dtype=torch.bool)
        for rows, kept in zip(self.lefts, references, strict=True):
            began = Mark(device)
            kept.copy_(fault_hook.tap("reference", kind.multiply(rows, self.right, self._result), kind.name))
            seconds = Mark(device).seconds_since(began)
        self._batch = 2 * max(1, min(_MAX_BATCH_PRODUCTS // 2, round(_BATCH_SECONDS / 2 / seconds)))

        host = ThreadPoolExecutor(1)
        self.host_check = host.submit(reference.check, kind, left, self.right, wide, references)
        """Runs during the burn-in. Its result is the reference products' fingerprint, and their error if any."""
        host.shutdown(wait=False)

    @property
    def flop(self) -> int:
        return 2 * math.prod(self.shape)

    def burn(self, seconds: float) -> Iterator[Window]:
        """Yields the results window by window. The next batch is always queued before the previous one is read."""
        window, total, was_late = Window(), 0.0, False
        began, queued = Mark(self.device), self._queue_batch()
        while True:
            (notes, ended), following = queued, self._queue_batch() if total < seconds else None
            # If the next batch is queued late, its time includes the wait.
            window.ran_dry, was_late = window.ran_dry or was_late, bool(following) and ended.ran_dry()
            elapsed = ended.seconds_since(began)
            self._read(notes, window)
            window.seconds, total = window.seconds + elapsed, total + elapsed
            if not following or window.seconds >= _WINDOW_SECONDS:
                window.is_last = not following
                yield window
                window = Window()
            if not following:
                return
            began, queued = ended, following

    def _queue_batch(self) -> tuple[torch.Tensor, Mark]:
        """Queues a batch. For each product it saves whether it differs, in which line, and a copy of that line."""
        notes = torch.empty(self._batch, 2 + _LINE_WORDS, dtype=torch.int64, device=self.device)
        for number, note in enumerate(notes):
            operands = self.lefts[number % 2], self.right
            fault_hook.tap("burn", self.kind.multiply(*operands, self._result), self.kind.name, operands)
            torch.ne(self._lines, self._references[number % 2], out=self._differs)
            torch.max(self._differs.view(torch.int64), 0, out=(note[:1], note[1:2]))
            torch.index_select(self._lines, 0, note[1:2], out=note[None, 2:])
        return notes.to("cpu", non_blocking=notes.is_cuda), Mark(self.device)

    def _read(self, notes: torch.Tensor, window: Window) -> None:
        window.products += len(notes)
        for number in notes[:, 0].nonzero().flatten().tolist():
            window.wrong += 1
            window.example = window.example or self._describe(number % 2, int(notes[number, 1]), notes[number, 2:])

    def _describe(self, which: int, line: int, words: torch.Tensor) -> str:
        actual, expected = (tensor.view(self.kind.result) for tensor in (words, self._references[which][line].cpu()))
        flipped = repeatable.bits_of(actual) ^ repeatable.bits_of(expected)
        if not flipped.any():
            return "a comparison found a difference that was gone when it was read again"
        [at] = repeatable.first_position((flipped != 0).numpy())
        position = divmod(line * len(actual) + at, self.shape.columns)
        mask = int(flipped[at]) % 2 ** (8 * actual.element_size())
        return f"{repeatable.contrast(position, actual[at].item(), expected[at].item())} (bits {mask:#x})"

    def _as_matrix(self, lines: torch.Tensor) -> torch.Tensor:
        rows, columns, _ = self.shape
        return lines.view(-1).view(self.kind.result)[: rows * columns].view(rows, columns)


def sustained_tflops(burner: Burner, windows: Sequence[Window]) -> tuple[float, bool]:
    """Returns the speed, and whether the host was always late. Skips the first window: it exceeds the power limit."""
    steady = windows[1:] or windows
    fed = [window for window in steady if not window.ran_dry]
    products, seconds = (sum(getattr(w, field) for w in fed or steady) for field in ("products", "seconds"))
    return float(f"{products * burner.flop / seconds / 1e12:.5g}"), not fed
