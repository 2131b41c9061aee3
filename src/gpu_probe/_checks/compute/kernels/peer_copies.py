"""Verifies and times copies between every two GPUs of a node."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

from gpu_probe._checks.compute.kernels import gpu_memory, loading
from gpu_probe._checks.compute.kernels.gpu_memory import GpuWords
from gpu_probe._checks.compute.patterns import RANDOM, Pattern
from gpu_probe._checks.workloads import fault_hook
from gpu_probe._model.quantities import gbps
from gpu_probe._model.records import Gpu
from gpu_probe._model.traffic import Copy, Traffic
from gpu_probe._platform.cuda_driver import CudaError

_BYTES = 256 * 2**20
_PASSES = 2


def between_all(gpus: Sequence[Gpu]) -> Iterator[Traffic]:
    """Yields one reading for each source GPU."""
    with loading.all_opened(gpus, "memory") as contexts, contextlib.ExitStack() as cleanup:
        size = min(gpu_memory.room_for(context, _BYTES, 0.25) for context in contexts)
        buffers = [cleanup.enter_context(gpu_memory.allocated(context, size)) for context in contexts]
        for source, pairs in itertools.groupby(itertools.permutations(range(len(gpus)), 2), key=lambda pair: pair[0]):
            copies = []
            for _, target in pairs:
                try:
                    copies.append(_copy(source, target, buffers))
                except CudaError as error:
                    error.args = (f"{error} in a copy from GPU {gpus[source].label} to GPU {gpus[target].label}",)
                    raise
            yield Traffic(copies=copies)


def _copy(source: int, target: int, buffers: Sequence[GpuWords]) -> Copy:
    sent, got = buffers[source], buffers[target]
    pattern = Pattern("random", RANDOM, (source << 8 | target) << 40)
    half = sent.size // 2
    halves = [functools.partial(sent.context.queue_copy, got.address + at, sent.address + at, half) for at in (0, half)]
    rates, example = list[float | None](), None
    sent.write(pattern)
    with sent.context.access_to(got.context) as direct:
        for _ in range(_PASSES):
            got.write(pattern.inverse())
            got.context.wait()
            # The first half keeps the GPU busy while the second is queued, so the host's delay is not timed.
            rates.append(round(gbps(half, sent.context.seconds_of_each(*halves)[1]), 2))
            got.context.wait()
            if mismatch := fault_hook.tap("peer copy", got, inputs=(source, target)).verify(pattern):
                example = example or f"a copy is wrong {mismatch}"
    return Copy(source, target, rates, direct, example)
