"""ResNet50's forward and backward pass on one rank, over a batch that is cropped and flipped on the device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from gpu_probe._checks.training.workloads.images import Images
from gpu_probe._platform import imports
from gpu_probe.device import copy_data_to_device

_SIDE, _MARGIN = 32, 4
_MOVES = 65_537  # This is a prime, so that an image gets a new crop and flip in each epoch.
_FP16_SCALE = 128  # Loss scaling keeps small gradients from underflowing.
_BRANCH_GAIN = 0.1


def network() -> nn.Module:
    imports.import_without_gc("torchvision")
    import torchvision

    model: nn.Module = torchvision.models.resnet50(num_classes=10)
    # With a gain of 1 the loss rises at first. With 0 most gradients start as zeros, which would hide faults.
    for name, gain in model.named_parameters():
        if name.endswith("bn3.weight"):
            nn.init.constant_(gain, _BRANCH_GAIN)
    return model


def number_type(device: torch.device) -> str:
    if device.type != "cuda":
        return "fp32"
    return "bf16" if torch.cuda.get_device_capability(device) >= (8, 0) else "fp16"  # torch would emulate bf16.


class Pass:
    """Keeps the weights in one tensor and the gradient in another, so that the host has almost no work in a step."""

    def __init__(self, device: torch.device, images: Images, batch_size: int, seed: int) -> None:
        self.device, self.batch_size, self.number_type = device, batch_size, number_type(device)
        torch.manual_seed(seed)
        self.model = network()
        self.first_weights = torch.cat([_flat(parameter.detach()) for parameter in self.model.parameters()])
        """The initial weights, kept on the host."""
        self.weights = self.first_weights.to(device, copy=True)
        self.gradient, self.loss = torch.zeros_like(self.weights), torch.zeros((), device=device)
        self._parameters = list(self.model.to(device).parameters())
        for parameter, part in zip(
            self._parameters, self.weights.split([p.numel() for p in self._parameters]), strict=True
        ):
            parameter.data = _shaped(part, parameter.shape)

        order = torch.randperm(len(images.labels))
        moves = torch.stack([torch.randint(choices, (_MOVES,)) for choices in (2 * _MARGIN + 1, 2 * _MARGIN + 1, 2)])
        on_device = copy_data_to_device((images.pixels, images.labels, order, moves), device)
        self._pixels, self._labels, self._order, self._moves = on_device
        self._first = torch.zeros((), dtype=torch.int64, device=device)
        self._compute: Callable[[], None] = self._forward_and_backward
        self.why_eager = self._capture() if device.type == "cuda" else ""

    def run(self, first: int) -> None:
        """Runs the batch that starts at image number `first` of an endless shuffled stream."""
        self._first.fill_(first)
        self._compute()

    def batch(self) -> tuple[Tensor, Tensor]:
        offsets, side = (torch.arange(size, device=self.device) for size in (self.batch_size, _SIDE))
        stream = self._first + offsets
        chosen = self._order[stream % len(self._order)]
        top, left, flip = self._moves[:, stream % _MOVES, None]
        rows, columns = top + side, left + torch.where(flip == 1, _SIDE - 1 - side, side)
        padded = nn.functional.pad(self._pixels[chosen], (_MARGIN,) * 4).permute(0, 2, 3, 1)
        cropped = padded[offsets[:, None, None], rows[:, :, None], columns[:, None, :]].contiguous().permute(0, 3, 1, 2)
        return (cropped.float() - 128) / 64, self._labels[chosen]

    def _forward_and_backward(self) -> None:
        inputs, labels = self.batch()
        half, scale = (torch.float16, _FP16_SCALE) if self.number_type == "fp16" else (torch.bfloat16, 1)
        with torch.autocast(self.device.type, half, enabled=self.number_type != "fp32", cache_enabled=False):
            scores = self.model(inputs)
        loss = nn.functional.cross_entropy(scores.float(), labels)
        torch.cat(list(map(_flat, torch.autograd.grad(loss * scale, self._parameters))), out=self.gradient)
        if scale != 1:
            self.gradient /= scale
        self.loss.copy_(loss.detach())

    def _capture(self) -> str:
        """Captures the pass in a CUDA graph, or returns why it cannot. A GPU fault shows again without the graph."""
        side_stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(side_stream):
            self._forward_and_backward()  # The libraries must initialize first: they cannot during a capture.
            try:
                # The NCCL and telemetry threads keep calling CUDA during the capture.
                with torch.cuda.graph(graph, stream=side_stream, capture_error_mode="thread_local"):
                    self._forward_and_backward()
            except RuntimeError as error:
                return str(error.__context__ or error).partition("\n")[0][:200] or type(error).__name__
        self._compute = graph.replay
        return ""


def _flat(tensor: Tensor) -> Tensor:
    """Flattens a tensor in channels-last order, which tensor cores need."""
    return (tensor.permute(0, 2, 3, 1) if tensor.dim() == 4 else tensor).reshape(-1)


def _shaped(flat: Tensor, shape: torch.Size) -> Tensor:
    return flat.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2) if len(shape) == 4 else flat.view(shape)
