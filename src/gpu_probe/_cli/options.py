"""The options that several commands share, and their conversion to settings."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from gpu_probe._model import overrides
from gpu_probe._model.config import LEVELS, Config
from gpu_probe._platform import storage_access
from gpu_probe._report import BRIEF_FORMATS

_TRAINING = {
    "epochs": ("N", "default 8; 1 in a rehearsal"),
    "batches_per_epoch": ("N", "default 50; 12 in a rehearsal"),
    "batch_size": ("N", "images per rank (default 1024; 8 in a rehearsal)"),
    "lr": ("RATE", "learning rate (default 0.01)"),
    "seed": ("N", "seed for the initial weights and the image order (default 0)"),
    "data": ("auto|cifar10|synthetic", "auto (the default) uses CIFAR10 if it is present or downloads quickly"),
    "data_path": ("DIR", "where CIFAR10 is, or is downloaded to"),
    "master_addr": ("HOST", "address of the first node (default: its host name)"),
    "master_port": ("PORT", "default: derived from the Slurm job id"),
}
_FABRIC = {
    "tensor_model_parallel_size": ("N", "default 1"),
    "pipeline_model_parallel_size": ("N", "default 1"),
    "use_tp_pp_dp_mapping": (None, "rank order tensor, pipeline, data instead of tensor, data, pipeline"),
    "distributed_backend": ("nccl|gloo", "default nccl; gloo in a rehearsal"),
    "distributed_timeout_minutes": ("MINUTES", "timeout for a stalled group, or a silent or late node (default 1)"),
}
_TOP_LEVEL = (
    "level",
    "duration",
    "only",
    "skip",
    "require",
    "device",
    "ranks",
    "strict",
    "share_gpus",
    "expected_nodes",
)


def add_judging(parser: argparse.ArgumentParser, formats: Collection[str] = BRIEF_FORMATS) -> None:
    parser.add_argument("--require", action="append", metavar="CHECKS", help="these checks must not be skipped")
    parser.add_argument("--expected-nodes", metavar="LIST", help="the run is incomplete without these nodes")
    add_limits(parser, formats)


def add_run_folders(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dirs", nargs="+", type=Path, metavar="RUN_DIR", help="the run, then its retests")


def add_full(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--full", action="store_true", help="print everything, and not only one screen of text")


def add_config(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, metavar="FILE", help="TOML settings; flags override them")


def add_limits(parser: argparse.ArgumentParser, formats: Collection[str] = BRIEF_FORMATS) -> None:
    add_config(parser)
    parser.add_argument("--format", choices=formats, default="text", type=str.lower)
    parser.add_argument("--strict", action="store_const", const=True, help="exit 1 on a warning")


def add_common(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--level", metavar="|".join(LEVELS), help="default standard")
    parser.add_argument(
        "--duration", metavar="TIME", help="length of the burn-in (default 10s; 30m at deep) and of gpu-burn (30s)"
    )
    parser.add_argument("--only", action="append", metavar="CHECKS", help="run only these checks, separated by commas")
    parser.add_argument("--skip", action="append", metavar="CHECKS", help="skip these checks")
    parser.add_argument("--device", metavar="cuda|cpu|mps", help="default cuda; any other is a rehearsal")
    parser.add_argument("--ranks", metavar="N", help="ranks per node (default: one per GPU; 2 in a rehearsal)")
    parser.add_argument("--share-gpus", action="store_const", const=True, help="also test GPUs that are in use")
    parser.add_argument("--out", type=Path, metavar="RUN_DIR", help="default: a new folder in ./gpu-probe-results")
    add_judging(parser)
    # Every stage takes the others' options too, since the batch file gives PROBE_ARGS to all.
    _add_fabric(parser)
    _add_training(parser)


def _add_fabric(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fabric")
    for name, (metavar, description) in _FABRIC.items():
        takes: dict[str, Any] = {"metavar": metavar} if metavar else {"action": "store_const", "const": True}
        group.add_argument(f"--{name.replace('_', '-')}", help=description, **takes)
        group.add_argument(f"--{name}", help=argparse.SUPPRESS, **takes)


def _add_training(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("training (dashes work too)")
    for name, (metavar, description) in _TRAINING.items():
        group.add_argument(f"--{name}", metavar=metavar, help=description)
        if "_" in name:
            group.add_argument(f"--{name.replace('_', '-')}", dest=name, help=argparse.SUPPRESS)
    group.add_argument("--dry_run_cpu", dest="device", action="store_const", const="cpu", help="same as --device cpu")
    group.add_argument("--dry-run-cpu", dest="device", action="store_const", const="cpu", help=argparse.SUPPRESS)


def settings(arguments: argparse.Namespace) -> list[overrides.Overrides]:
    """Returns the settings of the config file, followed by those of the flags."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    flags: dict[str, Any] = {name: given[name] for name in _TOP_LEVEL if name in given}
    flags["fabric"] = {name: given[name] for name in _FABRIC if name in given}
    flags["train"] = {name: given[name] for name in _TRAINING if name in given}
    if "data_path" in given:
        flags["train"]["data_path"] = str(Path(given["data_path"]).expanduser().absolute())
    if not arguments.config:
        return [{}, flags]
    with storage_access.to(arguments.config):
        return [overrides.read_file(arguments.config), flags]


def config(arguments: argparse.Namespace) -> Config:
    return overrides.overlay(Config(), *settings(arguments))
