"""Decides whether a retest has earned a drained node its way back into service."""

from gpu_probe._checks.health import kernel_log
from gpu_probe._judge.verdicts import node_states
from gpu_probe._model.config import LEVELS, Config
from gpu_probe._model.records import STAGES
from gpu_probe._model.report import Report
from gpu_probe._parsers.host_names import as_known_names
from gpu_probe._repair import reasons

# A repair leaves an event in the kernel log, and a container cannot read that log. The other checks must do.
_NOT_REPEATABLE = (kernel_log.CHECK.name, *STAGES, "run")


def beyond_reach(reason: str, config: Config, checks: tuple[str, ...]) -> str | None:
    """Returns why a test with these settings cannot show that the problem in Slurm's `reason` is gone."""
    if not reasons.is_ours(reason):
        return "gpu-probe did not drain it"
    if not (cause := reasons.cause_in(reason)):
        return "its reason does not say which check it failed"
    if LEVELS.index(config.level) < LEVELS.index(cause.level) or config.burn_in_seconds < cause.burn_seconds:
        load = f"level {cause.level} with a burn of {cause.burn_seconds:g} s"
        return f"it was drained by a heavier run, at {load}. Retest that run"
    if cause.check not in (*checks, *_NOT_REPEATABLE):
        return f"it was drained for {cause.check}, which this run lacks. Retest the run that drained it"
    return None


def not_passed(node: str, reason: str, merged: Report, retest: Report) -> str | None:
    """Returns why the node has not passed. `merged` judges the run with its retests, and `retest` the last alone."""
    state = node_states(merged).get(as_known_names([node], merged.nodes)[0], "incomplete")
    if state != "pass" and (state != "warn" or merged.strict):
        return f"it has not passed ({state})"
    if not (cause := reasons.cause_in(reason)) or cause.check in _NOT_REPEATABLE:
        return None
    [name] = as_known_names([node], retest.nodes)
    results = [finding for finding in retest.findings if (finding.node, finding.check) == (name, cause.check)]
    if any(finding.is_alarm and finding.code == cause.code for finding in results):
        return f"it still reports {cause.code}"
    if not any(finding.status != "skip" or finding.waived for finding in results):
        return f"{cause.check}, for which it was drained, gave no result"
    return None
