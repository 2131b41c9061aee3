"""One rank's copy of the model: its steps under DDP, and those that it takes alone."""

import contextlib
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from gpu_probe._checks.training.workloads.images import Images
from gpu_probe._checks.training.workloads.resnet import Pass
from gpu_probe._checks.workloads import fault_hook, repeatable
from gpu_probe._checks.workloads.group import Group
from gpu_probe._checks.workloads.timing import Mark
from gpu_probe._platform import progress_marker

_SAFE_LR = 0.01


class Step(NamedTuple):
    loss: float
    is_finite: bool
    """The loss and this rank's own gradient, before it is averaged."""
    compute_seconds: float
    """Forward and backward by the device's clock, which has no wait for another rank in it."""
    ended: float


class _Weights(nn.Module):
    """What DDP is given. The gradient is handed to it afterwards, which keeps NCCL out of the CUDA graph."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.all = nn.Parameter(weights)

    def forward(self) -> Tensor:
        return self.all.view(-1)


class Replica:
    def __init__(self, group: Group, images: Images, batch_size: int, lr: float, seed: int) -> None:
        progress_marker.working("the set-up of its model")
        self.group, self.images, self.own = group, images, Pass(group.device, images, batch_size, seed)
        self.steps_taken = 0
        module = _Weights(self.own.weights)
        self._weights, self._momentum = module.all, torch.zeros_like(self.own.weights)
        self._optimizer = torch.optim.SGD([self._weights], lr=lr, momentum=0.9)
        self._optimizer.state[self._weights]["momentum_buffer"] = self._momentum
        with group.waiting("DDP's broadcast of the weights"):
            self._shared = DistributedDataParallel(module, gradient_as_bucket_view=True)

    @property
    def state(self) -> list[Tensor]:
        """All that training goes on from. The first two are the same on every rank."""
        return [self.own.weights, self._momentum, *self.own.model.buffers()]

    def step(self) -> Step:
        """Each rank takes its own slice of the stream, so a world of any size has the same steps."""
        first = (self.steps_taken * self.group.size + self.group.rank) * self.own.batch_size
        self.steps_taken += 1
        progress_marker.working(f"step {self.steps_taken}")
        began, computed, figures = self._compute("gradient", first)
        all_reduce = f"the all-reduce of step {self.steps_taken}"
        with progress_marker.waiting(all_reduce, ends=False):
            self._weights.grad = None
            self._shared().backward(self.own.gradient)
            self._optimizer.step()
            fault_hook.tap("weights", self.own.weights)
        compute_seconds = computed.seconds_since(began)  # A GPU that hangs in its own work holds the host here.
        with progress_marker.waiting(all_reduce):
            return _ended(figures, compute_seconds)

    def step_alone(self, number: int, site: fault_hook.Site = "lone gradient") -> Step:
        """With no communication, and on the same batch whatever the rank."""
        progress_marker.working("a step of its own")
        began, computed, figures = self._compute(site, number * self.own.batch_size)
        self._weights.grad = self.own.gradient
        self._optimizer.step()
        return _ended(figures, computed.seconds_since(began))

    @contextlib.contextmanager
    def aside(self) -> Iterator[None]:
        """Undoes the steps taken in it."""
        kept, lr = [tensor.clone() for tensor in self.state], self._optimizer.param_groups[0]["lr"]
        yield
        self._optimizer.param_groups[0]["lr"] = lr
        for tensor, before in zip(self.state, kept, strict=True):
            tensor.copy_(before)

    def start_over(self) -> None:
        self.own.weights.copy_(self.own.first_weights)
        self._momentum.zero_()

    def has_finite_weights(self) -> bool:
        return bool(self.own.weights.isfinite().all())

    def replay(self, steps: int) -> tuple[list[tuple[float, int]], str]:
        """Steps alone from the seed's weights, at a rate that cannot diverge. Marks each, and fingerprints all.

        A mark is the loss and a sum over the gradient's bits, which changes with any one element.
        """
        marks = []
        with self.aside():
            self.start_over()
            self._optimizer.param_groups[0]["lr"] = _SAFE_LR
            for number in range(steps):
                step = self.step_alone(number, "replayed gradient")
                marks.append((step.loss if step.is_finite else math.nan, repeatable.checksum(self.own.gradient)))
            return marks, repeatable.fingerprint([self.own.weights], repr(marks))

    def replay_conditions(self, steps: int) -> str:
        """From the host's copy of the inputs: a GPU that had spoilt them must not escape the comparison."""
        own = self.own
        inputs = repeatable.fingerprint([own.first_weights, self.images.pixels, self.images.labels])
        return repeatable.conditions(own.device, inputs, steps, own.batch_size, own.number_type, bool(own.why_eager))

    def fingerprint(self) -> tuple[str, str]:
        """Of the parameters, and the conditions that it may depend on. BatchNorm's buffers are each rank's own."""
        return repeatable.fingerprint([self.own.weights]), repeatable.conditions(self.own.device)

    def _compute(self, site: fault_hook.Site, first: int) -> tuple[Mark, Mark, Tensor]:
        fault_hook.tap("step", self.own.weights)
        began = Mark(self.group.device)
        self.own.run(first)
        fault_hook.tap(site, self.own.gradient)
        return began, Mark(self.group.device), torch.stack([self.own.loss, self.own.gradient.sum()])


def _ended(figures: Tensor, compute_seconds: float) -> Step:
    loss, gradient_sum = figures.tolist()
    return Step(loss, math.isfinite(loss + gradient_sum), compute_seconds, time.perf_counter())
