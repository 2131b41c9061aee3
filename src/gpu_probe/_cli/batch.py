"""Internal: the Slurm batch file calls this to learn what to do next."""

# On stdin it gets `scontrol --details show job`, the lines "Reachable=NODE,..." and "Ending=CAUSE", and each line
# "@stopped CAUSE NODE" that the last stage has printed. Its instructions start with "@":
#
#   @mount PATH                             mount this too from now on
#   @srun STAGE SECONDS COUNT OPTION...     start one srun of the next stage
#   @watch STAGE FOLDER SILENCE             wait for those, while records grow in FOLDER
#   @exit CODE                              the report is out; end the job
#
# Exit code 0 means that it answered. A container that cannot start exits 1, just like a failed run.
# Users keep their copies of the batch file, so these lines and flags must not change.
import argparse
import logging
import math
import sys

from gpu_probe import _library
from gpu_probe._cli import options, stage
from gpu_probe._engine import batch_job, judging, parallel_sizes, planning, time_limit
from gpu_probe._model.errors import UsageError
from gpu_probe._model.overrides import overlay
from gpu_probe._model.records import STAGES
from gpu_probe._model.report import Verdict, exit_code
from gpu_probe._platform import host, storage_access
from gpu_probe._report import words
from gpu_probe._slurm import slurm_env
from gpu_probe._slurm.hostlists import fold_hosts
from gpu_probe._slurm.job import Job, parse_job
from gpu_probe._store.run_folder import Attempt, RunFolder

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--after", choices=STAGES, help="the stage that has just ended")
    parser.add_argument("--last", action="store_true", help="start no further stage")
    options.add_common(parser)


def run(arguments: argparse.Namespace) -> int:
    if not arguments.out:
        raise UsageError("`batch` needs --out")
    folder, job = RunFolder(arguments.out), parse_job(sys.stdin.read() if sys.stdin else "")
    attempt = folder.current() if arguments.after else _plan(folder, arguments, job)
    storage_access.allow(attempt.manifest.config.timeouts.silence)
    upcoming = batch_job.advance(attempt, arguments.after, job, arguments.last)
    if upcoming:
        if arguments.after:  # Store an interim report, in case the job dies in the next stage.
            _library.try_to_store(judging.judge_so_far(attempt, upcoming.stage))
            going_on = {node for nodes in upcoming.nodes_by_gpus.values() for node in nodes}
            if left_out := set(attempt.manifest.nodes) - going_on:
                log.info("after the %s stage, the job goes on without %s", arguments.after, words.in_short(left_out))
        _print_instructions(attempt, upcoming, job)
    else:
        _conclude(attempt, arguments.format)
    return 0


def _plan(folder: RunFolder, arguments: argparse.Namespace, job: Job) -> Attempt:
    if not job.granted:
        raise UsageError("found no NodeList in the output of `scontrol --details show job`")
    config = options.config(arguments)
    if not config.train.data_path:
        # Home is not mounted in the container, and the results folder is known to be shared.
        config = overlay(config, {"train": {"data_path": str(folder.path.parent / "data")}})
    # A node that Slurm has already dropped is still one that the job was meant to test.
    nodes = tuple(dict.fromkeys((*slurm_env.job_nodes(), *job.granted)))
    manifest = planning.make_manifest(
        config, planning.new_attempt_id(), nodes, granted_gpus=job.granted, in_image=host.in_shipped_image()
    )
    time_limit.refuse_overrun(manifest, time_limit.FOR_A_RUN, job.seconds_left)
    parallel_sizes.refuse_misfit(manifest, nodes)
    return folder.publish(manifest)


def _print_instructions(attempt: Attempt, upcoming: batch_job.NextStage, job: Job) -> None:
    config = attempt.manifest.config
    if upcoming.stage == "train" and config.train.data != "synthetic":
        print("@mount", config.train.data_path)
    for gpus, nodes in upcoming.nodes_by_gpus.items():
        log.info("%s stage on %s, GPUs per node: %d", upcoming.stage, fold_hosts(nodes), gpus)
        place = [_gpu_option(gpus, job), f"--nodelist={fold_hosts(nodes)}"]
        # Slurm can refuse a step for the GPUs that a node outside it lacks, unless that node is excluded.
        if others := set(attempt.manifest.nodes) - set(nodes):
            place.append(f"--exclude={fold_hosts(others)}")
        if config.rehearsal:  # Otherwise Enroot looks for the driver that the image asks for.
            place.append("--export=ALL,NVIDIA_VISIBLE_DEVICES=void")
        print("@srun", upcoming.stage, upcoming.seconds, len(nodes), *place)
    print("@watch", upcoming.stage, attempt.path.name, math.ceil(config.timeouts.silence))


def _gpu_option(gpus: int, job: Job) -> str:
    """Returns srun's GPU option.

    Slurm refuses a step with more GPUs per node or per task than the job has. An exclusive job has its last node's.
    """
    if not gpus:
        return "--gres=none"
    return f"--gres=gpu:{gpus}" if job.limits_gpus_a_task else f"--gpus-per-task={gpus}"


def _conclude(attempt: Attempt, form: str) -> None:
    report = stage.conclude_run(attempt, form)

    def code(*verdicts: Verdict) -> int:
        return min(filter(None, (exit_code(verdict, report.strict) for verdict in verdicts)), default=0)

    print(f"PROBE_RC={code(*(verdict for name, verdict in report.stages.items() if name != 'train'))}")
    print(f"TRAIN_RC={code(report.stages.get('train', 'pass'))}")
    print("@exit", code(report.verdict))
