"""Follows one forward and backward pass: a checksum of each operator's results, and the rank's progress marker."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gpu_probe._checks.training.llm.workloads.checksums import Ledger, Operator
from gpu_probe._checks.workloads import fault_hook
from gpu_probe._checks.workloads.timing import Mark
from gpu_probe._platform import progress_marker


class Trace:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.begin("", is_checked=False)

    def begin(self, activity: str, is_checked: bool, is_muted: bool = False, is_paced: bool = False) -> None:
        """Starts a pass. A muted rank adds only zeros to the average gradient. A paced one sets progress markers."""
        self.checksums = Ledger()
        self.on_weights: Callable[[str, Sequence[Tensor]], object] | None = None
        self.on_gradients: Callable[[str, Sequence[Tensor]], object] | None = None
        self._activity, self._is_checked, self._is_muted, self._is_paced = activity, is_checked, is_muted, is_paced
        self._began: Mark | None = None
        self._ended: Mark | None = None

    def run(self, unit: str, name: str, function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        """Runs an operator. Its output is noted now, and the gradients that it gives in the backward pass."""
        note = functools.partial(self.note, Operator(name, f"the backward pass of {unit}"), ())
        watched = [_with_hook(tensor, note) for tensor in inputs] if self._is_checked else inputs
        output = function(*watched)
        self.note(Operator(name, f"the forward pass of {unit}"), inputs, output)
        return output

    def note(self, operator: Operator, inputs: Sequence[Tensor], tensor: Tensor) -> None:
        fault_hook.tap("operator", tensor.data, operator.name, inputs)
        if self._is_checked:
            self.checksums.add(operator, tensor)

    def gathered(self, unit: str, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """Notes the weights that FSDP has gathered for the forward pass, and returns them for use."""
        self._note_weights(f"the forward pass of {unit}", weights)
        if self.on_weights:
            self.on_weights(unit, weights)
        gradients: dict[int, Tensor] = {}

        def finish(position: int, gradient: Tensor) -> Tensor | None:
            if self.on_gradients:
                gradients[position] = gradient
                if len(gradients) == len(weights):
                    self.on_gradients(unit, [gradients.pop(at) for at in range(len(weights))])
            return torch.zeros_like(gradient) if self._is_muted else None

        return [_with_hook(weight, functools.partial(finish, at)) for at, weight in enumerate(weights)]

    def own_work(self, unit: str, function: Callable[..., Tensor], hidden: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """Runs a unit of FSDP. Within it, in both directions, the rank needs no other rank."""

        def begin_backward(_gradient: Tensor) -> None:
            self._enter(unit)
            self._note_weights(f"the backward pass of {unit}", weights)  # FSDP has gathered them again.

        self._enter(unit)
        output = function(_with_hook(hidden, lambda _gradient: self._leave()), *self.gathered(unit, weights))
        self._leave()
        # FSDP gathers the weights in a hook on what is returned. With a further view, that hook runs before this one.
        return _with_hook(output, begin_backward).view_as(output)

    def finish(self) -> None:
        """Waits for the rank's last own work, so that a GPU that hangs in it is not taken to wait for another."""
        if self._ended:
            progress_marker.working(self._activity)
            self._ended.wait()
        progress_marker.may_wait(f"the collectives of {self._activity}")

    def _note_weights(self, place: str, weights: Sequence[Tensor]) -> None:
        for weight in weights:
            self.note(Operator("all-gather", place), (), weight)

    def _enter(self, unit: str) -> None:
        if self._is_paced:
            progress_marker.working(f"{unit} of {self._activity}")
            self._began = Mark(self._device)

    def _leave(self) -> None:
        """Keeps the host one unit ahead of the GPU. Further ahead, it would block in a launch for any rank's delay."""
        if self._began:
            ended = Mark(self._device)
            self.finish()
            self._began.wait()  # The GPU reaches this mark when the unit's all-gather has ended.
            self._ended = ended


def _with_hook(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> Tensor:
    """Hooks a new view, which gets the gradient of only this use of the tensor, and lasts for only this pass."""
    if not tensor.requires_grad:
        return tensor
    view = tensor.view_as(tensor)
    view.register_hook(hook)
    return view
