"""ResNet50 under DistributedDataParallel."""

from collections.abc import Iterator

import torch
import torchvision
from torch.nn.parallel import DistributedDataParallel

from gpu_probe._workloads.group import Group
from gpu_probe._workloads.images import Images
from gpu_probe.device import copy_data_to_device


def train(group: Group, images: Images, epochs: int, batches: int, batch_size: int, lr: float) -> Iterator[float]:
    """Yields this rank's loss after each step."""
    device = group.device
    torch.manual_seed(0)
    # Without zero_init_residual the loss climbs for the first steps, and a short run shows no learning.
    network = torchvision.models.resnet50(num_classes=10, zero_init_residual=True).to(device)
    model = DistributedDataParallel(network, device_ids=[device] if device.type == "cuda" else None)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    pixels, labels = copy_data_to_device((images.pixels, images.labels), device)

    for epoch in range(epochs):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch)).to(device)
        for batch in range(batches):
            # Each rank takes its own slice. Wrapping round gives every rank the same steps in a world of any size.
            first = (batch * group.size + group.rank) * batch_size
            chosen = order[torch.arange(first, first + batch_size, device=device) % len(order)]
            loss = torch.nn.functional.cross_entropy(model((pixels[chosen].float() - 128) / 64), labels[chosen])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            yield loss.item()
