"""How far CIFAR10's loss falls, by seed and world size: `python benchmarks/learning.py DATA_PATH`. Needs a GPU.

One GPU takes the ranks' batches in turn and averages their gradients, as DDP would. The limit is 2.07.
"""

import statistics
import sys
from pathlib import Path

import torch

from gpu_probe._checks.training.workloads import cifar10
from gpu_probe._checks.training.workloads.images import Images
from gpu_probe._checks.training.workloads.resnet import Pass
from gpu_probe._checks.workloads import repeatable

LR, MOMENTUM = 0.01, 0.9
# Steps, images a rank, ranks, seeds. The first is under the least that is judged, and the next two are at it.
CASES = [(200, 64, 1, 5), (200, 512, 1, 10), (200, 64, 8, 3), (200, 1024, 8, 2)]


def last_loss(images: Images, steps: int, batch_size: int, ranks: int, seed: int) -> float:
    own, losses = Pass(torch.device("cuda"), images, batch_size, seed), []
    momentum = torch.zeros_like(own.weights)
    for step in range(steps):
        momentum *= MOMENTUM
        for rank in range(ranks):
            own.run((step * ranks + rank) * batch_size)
            momentum.add_(own.gradient, alpha=1 / ranks)
        own.weights.sub_(momentum, alpha=LR)
        losses.append(own.loss.item())
    return statistics.fmean(losses[-steps // 5 :])


def main() -> None:
    repeatable.make_deterministic()
    images = Images(*map(torch.from_numpy, cifar10.load(Path(sys.argv[1]))), "cifar10")
    for steps, batch_size, ranks, seeds in CASES:
        found = [last_loss(images, steps, batch_size, ranks, seed) for seed in range(seeds)]
        print(f"{steps} steps, {ranks} x {batch_size} images, {seeds} seeds: {min(found):.2f} to {max(found):.2f}")


if __name__ == "__main__":
    main()
