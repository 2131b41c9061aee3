"""Times one layer while no collective is running.

Inside FSDP's step, a rank that waits has NCCL's kernels spinning on its SMs, and so looks as slow as the straggler.
"""

import time
from collections.abc import Callable

import torch

from gpu_probe._checks.training.llm.sizing import Shape
from gpu_probe._checks.training.llm.workloads import decoder
from gpu_probe._checks.training.llm.workloads.checksums import Ledger, Operator, fingerprint
from gpu_probe._checks.training.llm.workloads.trace import Trace
from gpu_probe._checks.workloads.timing import Mark
from gpu_probe._platform import progress_marker


class LoneLayer:
    def __init__(self, shape: Shape, seed: int, device: torch.device) -> None:
        progress_marker.working("the set-up of its model")
        self.shape, self._device, first = shape, device, decoder.FirstWeights(seed, device)
        self._layer = decoder.Layer(1, shape, first, Trace(device)).to(decoder.NUMBER_TYPE)
        values = first.matrix(shape.tokens, shape.width, 1).detach().to(decoder.NUMBER_TYPE)
        self._input = values.view(shape.batch, shape.length, shape.width).requires_grad_()
        self._ledger = Ledger()
        self._run()

    def saved_bytes(self) -> float:
        """Returns what the layer keeps for its backward pass, for each token and unit of width."""
        before = torch.cuda.memory_allocated(self._device)
        output = self._layer(self._input)
        return (torch.cuda.memory_allocated(self._device) - before) / int(output.numel())

    def timed(self, seconds: float, while_busy: Callable[[], object]) -> tuple[float, list[str]]:
        """Returns the TFLOP/s, and the different fingerprints that the passes gave. All passes do the same work."""
        progress_marker.working("the timing of one layer")
        self._ledger = Ledger()
        self._run()  # This one fills the GPU's queue.
        marks, end = [Mark(self._device)], time.monotonic() + seconds
        while len(marks) < 3 or time.monotonic() < end:
            self._run()
            marks.append(Mark(self._device))
            marks[-2].wait()
        while_busy()
        flop = (len(marks) - 1) * self.shape.tokens * self.shape.layer_flop_per_token
        sums, each = self._ledger.read(), len(self._layer.weights) + 1
        results = dict.fromkeys(fingerprint(sums[at : at + each]) for at in range(0, len(sums), each))
        return flop / marks[-1].seconds_since(marks[0]) / 1e12, list(results)[:2]

    def _run(self) -> None:
        sources = [self._input, *self._layer.weights]
        for gradient in torch.autograd.grad(self._layer(self._input), sources, self._input.detach()):
            self._ledger.add(Operator("layer", "the timing"), gradient)
