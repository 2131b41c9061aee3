"""Create a run folder, and record the nodes, stages and checks that the report will expect."""

import argparse
import logging

import msgspec

from gpu_probe import _library
from gpu_probe._checks.workloads import faults
from gpu_probe._cli import options
from gpu_probe._model.errors import unknown_name
from gpu_probe._model.records import STAGES
from gpu_probe._platform import host
from gpu_probe._slurm import slurm_env
from gpu_probe._slurm.hostlists import expand_hosts, fold_hosts

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--nodes", metavar="LIST", help="such as gpu[01-16] (default: the Slurm job's, or this machine)"
    )
    parser.add_argument(
        "--stages", default=",".join(STAGES), metavar="STAGES", help="plan only these, such as node,fabric"
    )
    parser.add_argument("--inject", help=argparse.SUPPRESS)  # This flag is private: see docs/contributing.md.
    options.add_common(parser)


def run(arguments: argparse.Namespace) -> int:
    nodes = slurm_env.job_nodes() or (host.node_name(),) if arguments.nodes is None else expand_hosts(arguments.nodes)
    named = [name.strip() for name in arguments.stages.lower().split(",")]
    for name in (name for name in named if name not in STAGES):
        raise unknown_name("stage", name, STAGES)
    stages = [stage for stage in STAGES if stage in named]
    if arguments.inject:
        faults.named(arguments.inject)
    attempt = _library.plan(options.config(arguments), arguments.out, nodes, stages, drill=arguments.inject)
    manifest, folder = attempt.manifest, attempt.folder
    log.info("planned %s on %s", ", ".join(manifest.checks), fold_hosts(nodes))
    if arguments.format == "json":
        print(msgspec.json.encode({**msgspec.structs.asdict(manifest), "run_folder": str(folder.path)}).decode())
    else:
        print(folder.path)
    return 0
