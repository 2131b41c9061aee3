"""Turns the way that a check ended into a finding, and keeps secondary failures from being blamed."""

from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe._model.check import Check
from gpu_probe._model.codes import Code
from gpu_probe._model.config import Config
from gpu_probe._model.records import Finding, Manifest, Outcome, Status
from gpu_probe._parsers.error_text import BETWEEN_RANKS
from gpu_probe._rules.error_causes import by_cause

SECONDARY_FAILURE = Code("run.held-up", "Could not finish, because of a problem elsewhere.", gap="owed")
_DISTURBED = Code(
    "speed.disturbed",
    "A speed is low, but another process or a lack of CPUs may be the cause.",
    "Run again with the GPU to itself and --cpus-per-gpu=4.",
)


def disturbed(slow: Finding, confounder: str, config: Config) -> Finding:
    """Turns the finding of a low speed into one that blames no hardware."""
    message = f"{slow.message} Not judged, because of {confounder}."
    status: Status = "skip" if config.share_gpus else "error"
    return msgspec.structs.replace(slow, status=status, message=message, action=_DISTURBED.action, code=_DISTURBED.name)


_READ_TRACE = "Run again. If this repeats, exclude the node, and read its kernel log and the `trace` in its records."
LEFT_OUT_OF_FABRIC = Code("fabric.left-out", "Left out, because of an earlier problem on the node.", gap="owed")
_REQUIRED = Code(
    "run.required-not-run",
    "A required check could not be run.",
    "Run it on a node where it applies, or do not require it.",
)
_ON_SLICES = Code(
    "check.needs-whole-gpus", "The check cannot run on MIG slices.", gap="not-applicable", is_unavailable=True
)
_GPU_HANGS = Code(
    "gpu.hangs",
    "The driver does not return from a call about this GPU.",
    "Exclude and reboot the node, and read its kernel log. If this comes back, have the GPU serviced.",
    is_timed=True,
    is_unusable=True,
)
_DRIVER_HANGS = Code(
    "gpu.driver-hangs",
    "The driver does not return from a call that is about no single GPU.",
    "Exclude and reboot the node, and read its kernel log. If it is only slow to start, run nvidia-persistenced.",
    is_timed=True,
    is_unusable=True,
)
# Without persistence mode, a healthy driver takes seconds for each GPU that it starts.
_GPU_HANG_SECONDS, _DRIVER_HANG_SECONDS, _HANG_SECONDS_AT_A_TIMEOUT = 20, 30, 2
_BY_STATE = {
    "skipped": Code(
        "check.not-applicable",
        "The check does not apply here, or its optional source is absent.",
        gap="not-applicable",
        is_unavailable=True,
    ),
    "blocked": Code(
        "check.blocked", "Something other than the hardware kept the check from running.", "Fix the reported cause."
    ),
    "raised": Code("check.raised", "The check ended with an exception whose cause is not known.", _READ_TRACE),
    "crashed": Code("check.crashed", "The check's process died or froze.", _READ_TRACE),
    "timeout": Code("check.timeout", "The check timed out.", _READ_TRACE, is_timed=True),
    "hung": Code(
        "check.hung",
        "A rank made no progress, although it was not waiting for another rank.",
        _READ_TRACE,
        is_timed=True,
    ),
    "interrupted": Code("check.interrupted", "The probe was interrupted by a signal.", "Run again.", is_cut_short=True),
    "cancelled": Code(
        "check.cancelled", "A rank was terminated because another rank had failed.", _READ_TRACE, is_cut_short=True
    ),
}


def failed_nodes(findings: Iterable[Finding]) -> set[str]:
    """Returns the nodes with a failure or an error, which are left out of later stages."""
    problems = (finding for finding in findings if finding.status in ("fail", "error"))
    return {node for finding in problems for node in finding.named}


def blamed_on_software(fail: Finding) -> Finding:
    """Turns a failure into an error, because hardware does not fail in exactly the same way on most GPUs."""
    if fail.status != "fail":
        return fail
    message = f"{fail.message} Most GPUs show the same error, which points to the software."
    action = "Try another version of torch, CUDA or the driver, and report this to gpu-probe's maintainers."
    return replace(fail, status="error", message=message, action=action)


def unless_required(manifest: Manifest, check: Check[Any], findings: list[Finding]) -> list[Finding]:
    is_built_in = check.name in manifest.tools_in_image and all(f.code != _ON_SLICES.name for f in findings)
    if (is_built_in or check.name in manifest.config.require) and all(finding.status == "skip" for finding in findings):
        return [as_required(finding) for finding in findings]
    return findings


def as_required(skip: Finding) -> Finding:
    message, action = f"Required, but not run: {skip.message}", skip.action or _REQUIRED.action
    return replace(skip, status="error", code=_REQUIRED.name, message=message, action=action)


def judge_outcome(outcome: Outcome) -> Finding:
    if outcome.cause == "node-left-out":
        return LEFT_OUT_OF_FABRIC("skip")
    if hang := _nvml_hang(outcome):
        return hang
    message = f"{outcome.description}."
    if not message.startswith((outcome.check, "torch", "cu")):  # Names keep their case.
        message = message[0].upper() + message[1:]
    if outcome.cause == "mig":
        return _ON_SLICES("skip", message)
    status: Status = "skip" if outcome.state == "skipped" else "error"
    finding = by_cause(outcome.cause, message) or _BY_STATE[outcome.state](status, message, outcome.action or None)
    return replace(finding, gpu=outcome.nvml_call.gpu) if outcome.nvml_call and outcome.state == "raised" else finding


def shows_a_hung_gpu(outcome: Outcome) -> bool:
    return bool((hang := _nvml_hang(outcome)) and hang.gpu)


def _nvml_hang(outcome: Outcome) -> Finding | None:
    if not (call := outcome.nvml_call):
        return None
    code, least = (_GPU_HANGS, _GPU_HANG_SECONDS) if call.gpu else (_DRIVER_HANGS, _DRIVER_HANG_SECONDS)
    if call.seconds < (_HANG_SECONDS_AT_A_TIMEOUT if outcome.state == "timeout" else least):
        return None
    what = "The GPU" if call.gpu else "The driver"
    name = call.name if call.name.startswith("cu") else f"nvml{call.name}"
    return code("error", f"{what} hangs: {name} did not return within {call.seconds:.0f} s.", gpu=call.gpu)


def is_secondary_failure(outcome: Outcome) -> bool:
    """Returns whether the rank's outcome shows only that it lost, or waited for, another rank."""
    return outcome.cause in BETWEEN_RANKS or outcome.state in ("timeout", "cancelled")


ON_CPU = Code("collectives.on-cpu", "gloo ran on the CPU, so no collective used a GPU or its links.", "Use nccl.")
