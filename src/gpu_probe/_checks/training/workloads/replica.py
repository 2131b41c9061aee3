"""One rank's copy of the model, which can take steps under DDP or alone."""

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
    """True if the loss and this rank's gradient, before the all-reduce, are finite."""
    compute_seconds: float
    """The time of the forward and backward pass by the device's clock. It includes no wait for other ranks."""
    ended: float


class _Weights(nn.Module):
    """The module that DDP wraps. It is given the finished gradient, which keeps NCCL out of the CUDA graph."""

    def __init__(self, weights: Tensor) -> None:
        super().__init__()
        self.all = nn.Parameter(weights)

    def forward(self) -> Tensor:
        return self.all.view(-1)


class Replica:
    def __init__(self, group: Group, images: Images, batch_size: int, lr: float, seed: int) -> None:
        progress_marker.working("the set-up of its model")
        self.group, self.images, self.local = group, images, Pass(group.device, images, batch_size, seed)
        self.steps_taken = 0
        module = _Weights(self.local.weights)
        self._weights, self._momentum = module.all, torch.zeros_like(self.local.weights)
        self._optimizer = torch.optim.SGD([self._weights], lr=lr, momentum=0.9)
        self._optimizer.state[self._weights]["momentum_buffer"] = self._momentum
        with group.waiting("DDP's broadcast of the weights"):
            self._ddp = DistributedDataParallel(module, gradient_as_bucket_view=True)

    @property
    def state(self) -> list[Tensor]:
        """Returns every tensor needed to resume training. The first two are the same on every rank."""
        return [self.local.weights, self._momentum, *self.local.model.buffers()]

    def step(self) -> Step:
        """Takes one DDP step. Each rank has its own slice of the images, so any world size takes the same steps."""
        first = (self.steps_taken * self.group.size + self.group.rank) * self.local.batch_size
        self.steps_taken += 1
        progress_marker.working(f"step {self.steps_taken}")
        began, computed, loss_and_gradient_sum = self._compute("gradient", first)
        all_reduce = f"the all-reduce of step {self.steps_taken}"
        with progress_marker.waiting(all_reduce, ends=False):
            self._weights.grad = None
            self._ddp().backward(self.local.gradient)
            self._optimizer.step()
            fault_hook.tap("weights", self.local.weights)
        compute_seconds = computed.seconds_since(began)  # If the GPU hangs in its own work, the host blocks here.
        with progress_marker.waiting(all_reduce):
            return _finish_step(loss_and_gradient_sum, compute_seconds)

    def step_alone(self, number: int, site: fault_hook.Site = "lone gradient") -> Step:
        """Takes one step with no communication, on the same batch on every rank."""
        progress_marker.working("a step of its own")
        began, computed, loss_and_gradient_sum = self._compute(site, number * self.local.batch_size)
        self._weights.grad = self.local.gradient
        self._optimizer.step()
        return _finish_step(loss_and_gradient_sum, computed.seconds_since(began))

    @contextlib.contextmanager
    def rolled_back(self) -> Iterator[None]:
        """Undoes all steps that are taken inside the `with` block."""
        kept, lr = [tensor.clone() for tensor in self.state], self._optimizer.param_groups[0]["lr"]
        yield
        self._optimizer.param_groups[0]["lr"] = lr
        for tensor, before in zip(self.state, kept, strict=True):
            tensor.copy_(before)

    def start_over(self) -> None:
        self.local.weights.copy_(self.local.first_weights)
        self._momentum.zero_()

    def has_finite_weights(self) -> bool:
        return bool(self.local.weights.isfinite().all())

    def replay(self, steps: int) -> tuple[list[tuple[float, int]], str]:
        """Takes steps alone from the initial weights, at a learning rate that cannot diverge.

        Returns each step's loss and gradient checksum, which changes with any one element, and a fingerprint of all.
        """
        step_results = []
        with self.rolled_back():
            self.start_over()
            self._optimizer.param_groups[0]["lr"] = _SAFE_LR
            for number in range(steps):
                step = self.step_alone(number, "replayed gradient")
                step_results.append(
                    (step.loss if step.is_finite else math.nan, repeatable.checksum(self.local.gradient))
                )
            return step_results, repeatable.fingerprint([self.local.weights], repr(step_results))

    def replay_conditions(self, steps: int) -> str:
        """Hashes the host's copy of the inputs, so that a GPU that corrupted its copy is still compared with others."""
        local = self.local
        inputs = repeatable.fingerprint([local.first_weights, self.images.pixels, self.images.labels])
        return repeatable.conditions(
            local.device, inputs, steps, local.batch_size, local.number_type, bool(local.why_eager)
        )

    def fingerprint(self) -> tuple[str, str]:
        """Returns the parameters' fingerprint and its conditions. It omits BatchNorm's per-rank buffers."""
        return repeatable.fingerprint([self.local.weights]), repeatable.conditions(self.local.device)

    def _compute(self, site: fault_hook.Site, first: int) -> tuple[Mark, Mark, Tensor]:
        fault_hook.tap("step", self.local.weights)
        began = Mark(self.group.device)
        self.local.run(first)
        fault_hook.tap(site, self.local.gradient)
        return began, Mark(self.group.device), torch.stack([self.local.loss, self.local.gradient.sum()])


def _finish_step(loss_and_gradient_sum: Tensor, compute_seconds: float) -> Step:
    loss, gradient_sum = loss_and_gradient_sum.tolist()
    return Step(loss, math.isfinite(loss + gradient_sum), compute_seconds, time.perf_counter())
