"""Runs a test case on the device several times, and compares the results with the host's answer and each other."""

from dataclasses import dataclass

import numpy as np
import torch

from gpu_probe._checks.compute.workloads.cases import Case
from gpu_probe._checks.compute.workloads.gemm import CHECK_THE_HOST
from gpu_probe._checks.compute.workloads.number_types import unit
from gpu_probe._checks.workloads import fault_hook, repeatable
from gpu_probe._model.errors import SetupError

REPEATS = 4


@dataclass(frozen=True)
class Trial:
    result: torch.Tensor
    share_of_bound: float
    """The largest error, as a fraction of its bound."""
    wrong: str | None
    unsteady: str | None


def try_case(device: torch.device, case: Case) -> Trial:
    inputs = [tensor.to(device) for tensor in case.inputs]
    # All results are kept, so that none reuses memory that still holds an earlier answer.
    results = [fault_hook.tap("arithmetic", case.run(*inputs), case.kind.name) for _ in range(REPEATS)]
    first, *repeats = (result.cpu().contiguous() for result in results)

    unsteady = None
    for repeat in repeats:
        if (differs := (repeatable.bits_of(repeat) != repeatable.bits_of(first)).numpy()).any():
            at = repeatable.first_position(differs)
            unsteady = f"in {case.name}, {repeatable.contrast(at, repeat[at].item(), first[at].item())} as at first"

    exact_inputs = [tensor.double().numpy() for tensor in case.inputs]
    truth, bound = case.answer(*exact_inputs)
    rounding = unit(first.dtype)
    smallest = torch.finfo(first.dtype).tiny if rounding else 0  # Smaller results may be flushed to 0.
    allowed = rounding * np.abs(truth) + ((1 + rounding) * bound + smallest)
    shares = np.abs(first.double().numpy() - truth) / allowed
    worst, wrong = float(shares.max()), None
    if not worst <= 1:  # This is true for NaN too.
        if not np.allclose(truth, case.answer(*exact_inputs)[0], rtol=1e-12, atol=1e-12):
            raise SetupError(f"the host's own answers for {case.name} disagree", CHECK_THE_HOST)
        at = repeatable.first_position(~(shares <= 1))
        wrong = f"in {case.name}, {repeatable.contrast(at, first[at].item(), truth[at])} within {allowed[at]:.2g}"
    return Trial(first, worst, wrong, unsteady)
