"""Run the whole job on this machine: node checks, fabric, training, report."""

import argparse

from gpu_probe._commands import options, stage
from gpu_probe._conclusions import exit_code
from gpu_probe._engine import parallel_sizes, planning, stages, time_limit
from gpu_probe._errors import StorageTrouble, UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_common(parser)


def run(arguments: argparse.Namespace) -> int:
    config, launch = options.config(arguments), planning.this_launch()
    if len(launch.nodes) > 1:
        raise UsageError("`run` is for one machine: on several, use `gpu-probe node` or `gpu-probe template sbatch`")
    manifest = planning.make_manifest(config, launch.attempt, launch.nodes)
    time_limit.refuse_overrun(manifest, time_limit.FOR_A_RUN)
    parallel_sizes.refuse_misfit(manifest, launch.nodes)
    attempt = options.run_folder(arguments, launch.attempt).publish(manifest)

    def conclude() -> int:
        return exit_code(stage.conclude_run(attempt, arguments.format).verdict, config.strict)

    try:
        for name in manifest.stages:
            roster = planning.call_roll(attempt, name, config, launch.step, launch.nodes)
            if roster.nodes:
                stages.run_stage(planning.StagePlan(attempt, name, roster, config))
    except StorageTrouble as trouble:
        return stage.cut_short(trouble, conclude)
    return conclude()
