"""Runs the level `instant` in a child process, for a training script that tests its own GPUs."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from gpu_probe import _checks, _library
from gpu_probe._engine import parent_watchdog
from gpu_probe._model.errors import UsageError
from gpu_probe._model.report import Report, exit_code
from gpu_probe._platform import host, scratch
from gpu_probe._report import words
from gpu_probe._slurm import slurm_env

_USAGE_EXIT_CODE = 2
_MAX_NAMED = 4


def run(config: Path | None, out: Path | None, share_gpus: bool) -> tuple[Report | None, str]:
    """Returns the report, and why it is no pass. Without `out`, only the folder of a run that did not pass is kept."""
    node, variables = host.node_name(), _variables()
    try:
        if out:
            out.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=f"preflight-{node}-", dir=out)).absolute()
    except OSError as error:
        raise UsageError(f"cannot make a run folder in {out or 'the temporary folder'}: {error.strerror}") from None
    options = ["--level=instant", "--device=cuda", f"--expected-nodes={node}", f"--out={folder}"]
    options += [f"--config={config}"] * bool(config) + ["--share-gpus"] * (share_gpus or _has_opened_a_gpu())
    # In its own session the child can end its workers, and a signal to the caller's group does not reach it.
    child = subprocess.run(
        [*parent_watchdog.command("gpu_probe.__main__"), "run", *options],
        env={name: value for name, value in {**os.environ, **variables}.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        start_new_session=True,
        errors="replace",
    )
    last_line = child.stderr.strip().rpartition("\n")[2]
    try:
        report, settings = _library.judge_stored([folder])
    except UsageError:
        shutil.rmtree(folder, ignore_errors=True)
        if child.returncode == _USAGE_EXIT_CODE:
            raise UsageError(last_line.removeprefix("gpu-probe: ")) from None
        return None, f"{node}: the GPUs were not tested: {last_line or f'exit code {child.returncode}'}"
    if exit_code(report.verdict, report.strict):
        return report, _problems(report, node)
    if not out:
        shutil.rmtree(folder, ignore_errors=True)
    loads = {check.name for check in _checks.select(settings) if check.loads_gpus}
    if not any(entry.check in loads and entry.state == "covered" for entry in report.coverage):
        raise UsageError(f"{config} leaves out every check that can load these GPUs, so nothing was tested")
    return report, ""


def _variables() -> dict[str, str | None]:
    selection, gpus = os.environ.get("CUDA_VISIBLE_DEVICES"), slurm_env.granted_gpus()
    visible = None if selection is None else [entry for entry in map(str.strip, selection.split(",")) if entry]
    if local_rank := os.environ.get("LOCAL_RANK"):
        if not local_rank.isdecimal():
            raise UsageError(f"LOCAL_RANK is {local_rank[:20]!r}, which is not the number of a GPU")
        if visible and len(visible) > 1 and int(local_rank) >= len(visible):
            raise UsageError(f"LOCAL_RANK is {local_rank}, but CUDA_VISIBLE_DEVICES names only {len(visible)} GPUs")
        # Some launchers show each rank only its own GPU.
        visible = [local_rank] if visible is None else visible[int(local_rank) :][:1] or visible
    return {
        **slurm_env.for_a_lone_run(gpus if visible is None else len(visible)),
        "CUDA_VISIBLE_DEVICES": None if visible is None else ",".join(visible),
        "PYTHONSAFEPATH": "1",  # A queue.py beside the training script must not be imported.
        scratch.SHARED_LOCK: tempfile.gettempdir(),
    }


def _has_opened_a_gpu() -> bool:
    """The caller is then a process on its own GPU, which must not count as a stranger."""
    torch = sys.modules.get("torch")
    return bool(torch and torch.cuda.is_initialized())


def _problems(report: Report, node: str) -> str:
    alarms = [finding for finding in report.findings if finding.is_alarm]
    alarms.sort(key=lambda finding: ("fail", "error", "warn").index(finding.status))
    lines = [f"{node} did not pass the pre-flight ({report.verdict}). The run folder is {report.run_folder}."]
    for finding in alarms[:_MAX_NAMED]:
        gpu = f" {words.in_full(finding.gpu)}" if finding.gpu else ""
        lines.append(words.printable(f"{node}{gpu}: {finding.code}: {finding.message} {finding.action}".rstrip()))
    return "\n".join(lines)
