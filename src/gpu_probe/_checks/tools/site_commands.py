"""Makes a check of each command that a site's config names in a `[checks.NAME]` section."""

import contextlib
import functools
import hashlib
import os
import signal
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.tools import command_votes
from gpu_probe._checks.tools.command_votes import Ballot, Output
from gpu_probe._model.check import Check, NodeCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.comparisons import AcrossNodes
from gpu_probe._model.config import Config, SiteCommand
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._model.task import Evidence, Task
from gpu_probe._platform import host, processes

_MARGIN_SECONDS = 20  # For ending a command that overruns.
_POLL_SECONDS = 0.02
_TAIL_LINES, _TAIL_CHARACTERS, _LINE_CHARACTERS = 5, 500, 200
_SHELL_CANNOT_START = (126, 127)
_SHELL_SIGNAL_BASE = 128
# A shell exits with code 2 on a syntax error, which would fail a healthy node.
_SHELL = ("/bin/sh", "-c", '/bin/sh -n -c "$1" || exit 126; exec /bin/sh -c "$1"', "sh")

_OK = Code("command.ok", "The site's command passed.")
_WARNING = Code(
    "command.warning",
    "The site's command gave a warning.",
    "Read the command's output in the run folder.",
    is_timed=True,
)
# A command may have timeouts of its own, which a suspension of the job uses up.
_FAILED = Code(
    "command.failed", "The site's command failed.", "Exclude the node, and fix what the command reports.", is_timed=True
)
_UNKNOWN = Code(
    "command.unknown",
    "The site's command could not tell whether the node is healthy.",
    "Read the command's output in the run folder, and run again.",
    is_timed=True,
)
_NOT_STARTED = Code(
    "command.not-started",
    "The site's command could not be started.",
    "Check the command's syntax, and that the program can be executed on this node, or inside its container.",
)
_KILLED = Code("command.killed", "The site's command was killed by a signal.", "Run again, and see what kills it.")
_TIMEOUT = Code(
    "command.timeout",
    "The site's command did not end in time.",
    "See what it waits for, or raise its `timeout`.",
    is_timed=True,
)


class CommandRun(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """How one run of the command ended."""

    gpu: Gpu | None = None
    exit_code: int | None
    """Negative for a signal. None if the command did not start, or did not end in time."""
    started: bool = True
    output_tail: str = ""
    output: Output | None = None
    """What the GPUs vote on."""

    @property
    def counts_for_a_vote(self) -> bool:
        """A command that printed too much was killed for it, and the vote reports that."""
        return self.exit_code == 0 or bool(self.output and self.output.size_bytes > command_votes.MAX_BYTES)


def checks(config: Config) -> dict[str, Check[Any]]:
    return {name: _check(name, command) for name, command in _commands(config).items()}


def _commands(config: Config) -> dict[str, SiteCommand]:
    """A section that a later release stored may not fit. Its check is then reported as unknown."""
    commands = {}
    for name in (name for name, section in config.checks.items() if "command" in section):
        with contextlib.suppress(msgspec.ValidationError):
            commands[name] = config.settings_of(name, SiteCommand)
    return commands


@functools.cache  # Checks are compared by identity.
def _check(name: str, site: SiteCommand) -> Check[CommandRun]:
    where = " for each GPU" * (site.per == "gpu") + ", and prints the same on all" * site.vote
    return NodeCheck(
        name=name,
        proves=f"The site's own command passes{where}.",
        level=site.level,
        reading=CommandRun,
        measure=measure,
        judge=judge,
        timeout=lambda config: _tries(site) * (_allowed_seconds(site, config) + _MARGIN_SECONDS),
        per=site.per,
        loads_gpus=site.level != "passive",
        runs_on_slices=True,
        rules=[AcrossNodes(lambda nodes: (), across_classes=_vote)] if site.vote else (),
    )


def _tries(site: SiteCommand) -> int:
    return command_votes.TRIES if site.vote else 1


def _allowed_seconds(site: SiteCommand, config: Config) -> float:
    return site.timeout or config.timeouts.check


def measure(task: Task) -> Iterator[CommandRun]:
    """Runs the command once, or for all GPUs at the same time. For a vote, it runs again where it has passed."""
    site = task.settings(SiteCommand)
    gpus: Sequence[Gpu | None] = task.need_gpus() if site.per == "gpu" else [None]
    logs = {gpu: Path(task.log).with_suffix(f".gpu{at}.log" if gpu else ".log") for at, gpu in enumerate(gpus)}
    for number in range(1, _tries(site) + 1):
        for run in _run(task, site, dict(logs), number):
            yield run
            if run.exit_code != 0:
                del logs[run.gpu]


def _run(task: Task, site: SiteCommand, logs: Mapping[Gpu | None, Path], number: int) -> Iterator[CommandRun]:
    command = [*_SHELL, site.command] if isinstance(site.command, str) else site.command
    deadline = time.monotonic() + _allowed_seconds(site, task.config)
    running: dict[Gpu | None, processes.Child] = {}
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(processes.stop, running.values())  # Also what a command has left running in the background.
        # The output is first kept on the node, so that a full results storage cannot cut it short.
        printed = {gpu: cleanup.enter_context(tempfile.TemporaryFile()) for gpu in logs if site.vote}
        for gpu, log in logs.items():
            try:
                running[gpu] = processes.Child(command, _variables(task, gpu), log, stdout=printed.get(gpu))
            except OSError as error:
                yield CommandRun(gpu=gpu, exit_code=None, started=False, output_tail=f"{command[0]}: {error.strerror}")

        def is_awaited(gpu: Gpu | None) -> bool:
            is_too_long = site.vote and os.fstat(printed[gpu].fileno()).st_size > command_votes.MAX_BYTES
            if is_too_long:
                processes.stop([running[gpu]])
            return running[gpu].exit_code() is None and not is_too_long

        while [gpu for gpu in running if is_awaited(gpu)] and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        codes = {gpu: child.exit_code() for gpu, child in running.items()}
        if any(codes.values()):
            processes.wait_for_own_signal()
        for gpu, child in running.items():
            output = _kept(printed[gpu], logs[gpu].with_suffix(f".run{number}.out")) if site.vote else None
            tail = _last_lines(child.output_tail()) or (output.last_line if output else "")
            yield CommandRun(gpu=gpu, exit_code=codes[gpu], output_tail=tail, output=output)


def _kept(printed: IO[bytes], copy: Path) -> Output:
    content = os.pread(printed.fileno(), command_votes.MAX_BYTES + 1, 0)
    with contextlib.suppress(OSError):
        copy.write_bytes(content)
    last_line = content.strip().rpartition(b"\n")[2].decode(errors="replace")[-_LINE_CHARACTERS:]
    return Output(hashlib.sha256(content).hexdigest()[:16], len(content), content.count(b"\n"), last_line)


def _variables(task: Task, gpu: Gpu | None) -> Mapping[str, str | None]:
    # PYTHONSAFEPATH is the worker's own, and would keep a site's script from importing the modules beside it.
    variables = {"GPU_PROBE_NODE": host.node_name(), "PYTHONSAFEPATH": None}
    if gpu:
        identity = {"INDEX": str(gpu.index), "UUID": gpu.uuid, "PCI_ADDRESS": gpu.pci_address}
        variables |= {f"GPU_PROBE_GPU_{name}": value for name, value in identity.items()}
    if visible := [gpu] if gpu else task.gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(card.uuid or "" for card in visible)
    return variables


def _last_lines(output: str) -> str:
    lines = [line.strip() for line in output.splitlines() if line.strip()]
    return " / ".join(lines[-_TAIL_LINES:])[-_TAIL_CHARACTERS:]


def judge(evidence: Evidence[CommandRun]) -> Iterator[Finding]:
    site = evidence.settings(SiteCommand)
    for run in (run for run in evidence.readings if not (site.vote and run.counts_for_a_vote)):
        yield replace(_judge_run(run, site, _allowed_seconds(site, evidence.config)), gpu=run.gpu)


def _vote(classes: Sequence[Mapping[str, Evidence[CommandRun]]]) -> Iterator[Finding]:
    """The GPUs of all nodes vote, whatever their mainboard. In a retest, so do those of the earlier run."""
    return command_votes.judge({node: _ballots(evidence) for nodes in classes for node, evidence in nodes.items()})


def _ballots(evidence: Evidence[CommandRun]) -> list[Ballot]:
    """Only the GPUs on which every run passed take part. Another model or driver may round differently."""
    driver = evidence.gpu_inventory and evidence.gpu_inventory.driver
    runs, action = defaultdict(list), evidence.settings(SiteCommand).action
    for run in evidence.readings:
        runs[run.gpu].append(run)
    return [
        Ballot(gpu, gpu and (gpu.name, driver), [run.output for run in own], action)
        for gpu, own in runs.items()
        if all(run.counts_for_a_vote for run in own)
    ]


def _judge_run(run: CommandRun, site: SiteCommand, allowed: float) -> Finding:
    code, output = run.exit_code, f" Its output ends with: {run.output_tail}" if run.output_tail else ""
    if not run.started or code in _SHELL_CANNOT_START:
        return _NOT_STARTED("error", f"The command could not be started: {run.output_tail or f'exit code {code}'}")
    if code is None:
        return _TIMEOUT("error", f"The command did not end within {allowed:g} s.{output}")
    # A shell reports a child that was killed by adding 128 to the signal's number.
    if code < 0 or _SHELL_SIGNAL_BASE < code < _SHELL_SIGNAL_BASE + signal.NSIG:
        return _KILLED("error", f"The command was killed by signal {abs(code) % _SHELL_SIGNAL_BASE}.{output}")
    message = run.output_tail or f"The command exited with code {code}, and printed nothing."
    if code == 0:
        return _OK("pass", message)
    if site.exit_codes == "nagios" and code == 1:
        return _WARNING("warn", message, site.action or None)
    if site.exit_codes == "nagios" and code != 2:
        return _UNKNOWN("error", message)
    return _FAILED("fail", message, site.action or None)
