"""Chooses the training images, the same way on every rank."""

import time
from dataclasses import dataclass
from pathlib import Path

import torch

from gpu_probe._checks.training.workloads import cifar10
from gpu_probe._checks.workloads.group import Group
from gpu_probe._model.config import DataChoice
from gpu_probe._model.errors import SetupError
from gpu_probe._platform import progress_marker
from gpu_probe._slurm.hostlists import fold_hosts

_SYNTHETIC_COUNT = 10_000
_SHARED_FILE_LAG_SECONDS = 5


@dataclass(frozen=True)
class Images:
    pixels: torch.Tensor
    """The images as uint8, with the shape (n, 3, 32, 32)."""
    labels: torch.Tensor
    source: str
    note: str = ""
    """The reason why `--data auto` did not use CIFAR10."""


def choose(group: Group, node: str, choice: DataChoice, root: Path, download_seconds: float) -> Images:
    progress_marker.working("the loading of the images")
    if choice == "synthetic":
        return _synthetic()
    try:
        return _shared_cifar10(group, node, root, download_seconds)
    except SetupError as setup_error:
        if choice == "cifar10":
            raise
        return _synthetic(str(setup_error))


def _shared_cifar10(group: Group, node: str, root: Path, download_seconds: float) -> Images:
    """Returns on every rank or raises on every rank, so that none is left waiting."""
    problem = ""
    try:
        if group.rank == 0:
            cifar10.fetch(root, download_seconds)
    except SetupError as setup_error:
        problem = f"{setup_error}\n{setup_error.action}"
    _raise_if_any(group, problem)

    deadline = time.monotonic() + _SHARED_FILE_LAG_SECONDS
    while not cifar10.is_unpacked(root) and time.monotonic() < deadline:
        time.sleep(0.5)
    if without := set(filter(None, group.gather_text("" if cifar10.is_unpacked(root) else node, "the data"))):
        raise SetupError(
            f"{root} is not shared: the first node has CIFAR10 there, but not {fold_hosts(without)}",
            "Give a --data_path that all nodes share, or copy the data to each.",
        )

    try:
        pixels, labels = cifar10.load(root)
    except SetupError as setup_error:
        problem = f"{setup_error}\n{setup_error.action}"
    _raise_if_any(group, problem)
    return Images(torch.from_numpy(pixels), torch.from_numpy(labels), "cifar10")


def _raise_if_any(group: Group, own_problem: str) -> None:
    for problem in filter(None, group.gather_text(own_problem, "the data")):
        reason, _, action = problem.partition("\n")
        raise SetupError(reason, action)


def _synthetic(note: str = "") -> Images:
    """Returns ten noisy patterns of coloured bands. They survive a crop and a flip, so a few steps can learn them."""
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randn(10, 3, 4, 1, generator=generator).repeat_interleave(8, 2)
    labels = torch.arange(_SYNTHETIC_COUNT) % 10
    values = torch.randn(_SYNTHETIC_COUNT, 3, 32, 32, generator=generator).mul_(0.5).add_(patterns[labels])
    return Images(values.mul_(48).add_(128).clamp_(0, 255).to(torch.uint8), labels, "synthetic", note)
