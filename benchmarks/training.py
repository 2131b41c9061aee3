"""Training's images a second beside the textbook loop's, then `gpu-probe run` from start to verdict. Needs a GPU.

Targets: 4 times the textbook loop, 45 s for `gpu-probe train` and 140 s for `gpu-probe run`.
Arguments go to both commands: `--data_path DIR`, for one.
"""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from measuring import PROBE, seconds

BATCH_SIZE, WORKERS, IMAGES, EPOCHS, PASSES = 1024, 8, 50_000, 3, 100


def textbook() -> float:
    """The best epoch after the first. What the images show has no bearing on the speed."""
    import torch
    import torchvision
    from torchvision import transforms

    data = torchvision.datasets.CIFAR10.__new__(torchvision.datasets.CIFAR10)  # As it is once it has read its files.
    data.data = torch.randint(256, (IMAGES, 32, 32, 3), dtype=torch.uint8).numpy()
    data.targets, data.target_transform = torch.randint(10, (IMAGES,)).tolist(), None
    augment = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    data.transform = transforms.Compose([*augment, transforms.ToTensor(), transforms.Normalize(0.5, 0.25)])
    loader = torch.utils.data.DataLoader(
        data, BATCH_SIZE, shuffle=True, num_workers=WORKERS, pin_memory=True, drop_last=True, persistent_workers=True
    )
    model = torchvision.models.resnet50(num_classes=10).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    rates = []
    for _ in range(EPOCHS):
        began = time.perf_counter()
        for inputs, labels in loader:
            optimizer.zero_grad()
            scores = model(inputs.cuda(non_blocking=True))
            torch.nn.functional.cross_entropy(scores, labels.cuda(non_blocking=True)).backward()
            optimizer.step()
        torch.cuda.synchronize()
        rates.append(len(loader) * BATCH_SIZE / (time.perf_counter() - began))
    return max(rates[1:])


def forward_and_backward() -> tuple[float, float]:
    """Returns the images a second of gpu-probe's own pass, with its CUDA graph and without."""
    import torch

    from gpu_probe._checks.training.workloads.images import Images
    from gpu_probe._checks.training.workloads.resnet import Pass
    from gpu_probe._checks.workloads import repeatable

    repeatable.make_deterministic()
    pixels, labels = torch.randint(256, (IMAGES, 3, 32, 32), dtype=torch.uint8), torch.randint(10, (IMAGES,))
    own = Pass(torch.device("cuda"), Images(pixels, labels, "synthetic"), BATCH_SIZE, seed=0)

    def rate(step: Callable[[], None]) -> float:
        step()
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(PASSES):
            step()
        torch.cuda.synchronize()
        return PASSES * BATCH_SIZE / (time.perf_counter() - began)

    return rate(own._compute), rate(own._forward_and_backward)


def probe(command: str) -> float:
    """Prints the run, and returns its images a second for each GPU."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        took, _ = seconds([*PROBE, command, "--out", folder, *sys.argv[1:]])
        report = json.loads(Path(folder, "report.json").read_text())
    training = [finding for finding in report["findings"] if finding["stage"] == "train"]
    print(f"gpu-probe {command}: {took:.1f} s, {report['verdict']}")
    print(*(f"    {each['check']}: {each['message']}" for each in training if not each["rank"]), sep="\n")
    [rate] = (each["value"] for each in training if each["unit"] == "images/s" and not each["node"])
    return rate / report["gpus"]


def main() -> None:
    ours = min(probe("train"), probe("run"))
    theirs = textbook()  # Last: this process then holds the GPU, and the probe would not load it.
    print(f"images/s: gpu-probe {ours:,.0f}, the textbook loop {theirs:,.0f}, {ours / theirs:.1f} times")
    with_graph, without = forward_and_backward()
    print(f"images/s of the forward and backward pass: {with_graph:,.0f} with the CUDA graph, {without:,.0f} without")


if __name__ == "__main__":
    main()
