"""Test the nodes of a run that are not good again, with good partners and the same settings. Needs Slurm's commands."""

import argparse
import os
import shlex
from collections.abc import Mapping
from pathlib import Path

from gpu_probe import _checks, _library, _report
from gpu_probe._cli import options, output
from gpu_probe._model import overrides
from gpu_probe._model.config import Config
from gpu_probe._model.errors import SetupError, UsageError
from gpu_probe._model.report import Report, exit_code
from gpu_probe._platform import files, host
from gpu_probe._repair import awaiting, draining, resuming, retest_job, retest_nodes, retest_settings
from gpu_probe._repair.retest_job import RetestJob
from gpu_probe._repair.retest_nodes import RetestNodes
from gpu_probe._report import repeat, words
from gpu_probe._slurm import commands, scontrol
from gpu_probe._slurm.hostlists import expand_hosts
from gpu_probe._store.run_folder import RunFolder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run_folders(parser)
    parser.add_argument("--resume", action="store_true", help="resume the nodes that gpu-probe drained, if they pass")
    parser.add_argument("--dry-run", action="store_true", help="print the commands, and change nothing")
    parser.add_argument("--nodes", metavar="LIST", help="retest these nodes (default: all that are not good)")
    parser.add_argument("--user", metavar="NAME", help="as root, submit the job as this user")
    parser.add_argument("--batch-file", type=Path, metavar="FILE", help="your copy of the batch file")
    parser.add_argument("--sbatch-args", default="", metavar="OPTIONS", help="such as --sbatch-args='--account=ops'")
    parser.add_argument("--wait", default="12h", metavar="TIME", help="how long to wait for busy nodes (default 12h)")
    parser.add_argument("--force", action="store_true", help="resume after a rehearsal too")
    options.add_config(parser)


def run(arguments: argparse.Namespace) -> int:
    settings, manifest = options.settings(arguments), RunFolder(arguments.run_dirs[0]).current().manifest
    report, judged_by = _library.judge_stored(arguments.run_dirs, *settings)
    if report.drill:
        raise UsageError(f"{arguments.run_dirs[0]} is a drill, whose faults were injected: there is nothing to repair")
    if report.rehearsal and arguments.resume and not arguments.force:
        raise SetupError("not resuming after a rehearsal, which tests no GPU", "Use --force to resume anyway.")
    config = retest_settings.config_for(manifest, judged_by, overrides.overlay(Config(), *settings))
    named = None if arguments.nodes is None else expand_hosts(arguments.nodes)
    nodes = retest_nodes.choose(report, scontrol.states(), scontrol.active_reservations(), named)
    checks = tuple(check.name for check in _checks.select(config))
    obstacles = {
        node: resuming.beyond_reach(node, state.reason, config, checks) for node, state in nodes.drained.items()
    }
    _describe(nodes, obstacles if arguments.resume else {})
    if not nodes.targets:
        return exit_code("incomplete" if nodes.left_out else "pass", strict=False)

    ranks_per_node = config.ranks or max((len(machine.gpus) for machine in report.machines), default=0) or 1
    job = _job(nodes, retest_settings.with_groups_that_fit(config, ranks_per_node * len(nodes.all)), arguments)
    has_rights = not nodes.drained or scontrol.may_change_nodes()
    if arguments.dry_run or not has_rights:
        _print_script(job, [node for node, why in obstacles.items() if arguments.resume and not why])
        if not has_rights:
            _ask_for_rights(arguments)
        return 0
    _refuse_missing_image(arguments)
    folder = job.run()
    if not RunFolder(folder).manifest():
        output.say(*files.read_tail(job.log, 1500).splitlines())
        output.say(*(f"{node} is out of service: {why}" for node, why in awaiting.reasons_of(nodes.all).items()))
        raise SetupError(
            "the retest's job ended before its run had started", f"Read {job.log}. A Prolog may have ended it."
        )
    merged, _ = _library.judge_stored([*arguments.run_dirs, folder], *settings)
    output.show(_report.render(merged, "text"))
    output.say(
        "", f"To sign off: {shlex.join(['gpu-probe', 'report', *map(str, (*arguments.run_dirs, folder))])} --store"
    )
    _settle_drained(nodes, obstacles, merged, _library.judge_stored([folder])[0], config, arguments.resume)
    return exit_code(merged.verdict, merged.strict)


def _describe(nodes: RetestNodes, obstacles: Mapping[str, str | None]) -> None:
    """The lines are comments, so that all the output of a dry run can be given to a shell."""
    for node, why in nodes.left_out.items():
        output.say(f"# {node} is left out: {why}.")
    if not nodes.targets:
        output.say("# No node can be retested." if nodes.left_out else "# Nothing to retest: every node is good.")
        return
    partners = f"the partners {words.folded(nodes.partners)}" if nodes.partners else "no known good partner"
    output.say(f"# Retest of {words.folded(nodes.targets)}, with {partners}.")
    output.say(*(f"# {node} will stay out of service: {why}." for node, why in obstacles.items() if why))


def _job(nodes: RetestNodes, config: Config, arguments: argparse.Namespace) -> RetestJob:
    user = arguments.user if commands.account_of(arguments.user).pw_uid != os.getuid() else None
    if user and os.getuid() != 0 and not arguments.dry_run:
        raise UsageError("only root can give --user")
    if arguments.batch_file and not arguments.batch_file.is_file():
        raise UsageError(f"the batch file {arguments.batch_file} does not exist")
    try:
        sbatch_args = shlex.split(arguments.sbatch_args)
    except ValueError as error:
        raise UsageError(f"bad value for --sbatch-args: {error}") from None
    return RetestJob(
        nodes,
        repeat.as_config_file(config),
        Path(os.environ.get("RESULTS_DIR") or arguments.run_dirs[0].resolve().parent).absolute(),
        (arguments.batch_file or host.asset("submit_gpu_probe.sbatch")).absolute(),
        sbatch_args,
        user,
        retest_settings.minutes_for(config),
        overrides.seconds_in(arguments.wait, "--wait"),
    )


def _print_script(job: RetestJob, may_resume: list[str]) -> None:
    output.say(*(line for step in job.script() for line in step.split("\n")))
    if may_resume:
        output.say("# Only for a node that has passed:", *(f"# {scontrol.resume(node)}" for node in may_resume))


def _ask_for_rights(arguments: argparse.Namespace) -> None:
    words_of = ["gpu-probe", "retest", *(str(path.absolute()) for path in arguments.run_dirs)]
    words_of += [f"--config={arguments.config.absolute()}"] if arguments.config else []
    words_of += [f"--nodes={arguments.nodes}"] if arguments.nodes else []
    words_of += [f"--user={commands.account_of(arguments.user).pw_name}", *["--resume"] * arguments.resume]
    action = f"{draining.NEEDS_RIGHTS} Ask for that level, or ask root to run: {shlex.join(words_of)}"
    if not arguments.dry_run:
        raise SetupError("this user may not test drained nodes", action)
    output.say(f"# This user may not test drained nodes. {action}")


def _refuse_missing_image(arguments: argparse.Namespace) -> None:
    if not arguments.batch_file and (image := retest_job.image_file()) and not image.exists():
        raise UsageError(f"the image {image} does not exist: set DOCKER_IMAGE or CONTAINER_RUNTIME, as for sbatch")


def _settle_drained(
    nodes: RetestNodes,
    obstacles: Mapping[str, str | None],
    merged: Report,
    retest: Report,
    config: Config,
    resume: bool,
) -> None:
    states = scontrol.states() if nodes.drained else {}
    for node, before in nodes.drained.items():
        now = states[node].reason if node in states else before.reason
        changed = f"it has a new reason ({now})" if now != before.reason else None
        if not now:
            output.say(f"{node} has been resumed by someone else.")
        elif why := resuming.not_passed(node, before.reason, merged, retest, config) or obstacles[node] or changed:
            output.say(f"{node} stays out of service: {why}.")
        elif resume:
            scontrol.resume(node).run()
            output.say(f"Resumed {node}.")
        else:
            output.say(f"{node} has passed, and stays drained. To resume it: {scontrol.resume(node)}")
