"""Decides whether a retest has earned a drained node its way back into service."""

from gpu_probe._checks.health import kernel_log
from gpu_probe._judge.verdicts import node_states, passing_states
from gpu_probe._model.config import LEVELS, Config
from gpu_probe._model.records import STAGES
from gpu_probe._model.report import Report
from gpu_probe._parsers.host_names import as_known_names
from gpu_probe._repair import reasons


def _is_repeatable(cause: reasons.Cause) -> bool:
    """An event that only warns stays in the kernel log after the repair, so the other checks must do."""
    return cause.check not in (*STAGES, "run") and not (cause.check == kernel_log.CHECK.name and cause.code)


def beyond_reach(node: str, reason: str, config: Config, checks: tuple[str, ...]) -> str | None:
    """Returns why a test with these settings cannot show that the problem in Slurm's `reason` is gone."""
    if not reasons.is_ours(reason):
        return "gpu-probe did not drain it"
    if not (cause := reasons.cause_in(reason)):
        return "its reason does not say which check it failed"
    if LEVELS.index(config.level) < LEVELS.index(cause.level) or config.burn_in_seconds < cause.burn_seconds:
        load = f"level {cause.level} with a burn of {cause.burn_seconds:g} s"
        return f"it was drained by a heavier run, at {load}. Retest that run"
    if _is_repeatable(cause) and cause.check not in checks:
        return f"it was drained for {cause.check}, which this run lacks. Retest the run that drained it"
    if cause.settings and cause.settings != reasons.settings_of(cause.check, config, node):
        return f"it was drained under other settings for {cause.check}. Retest the run that drained it"
    return None


def not_passed(node: str, reason: str, merged: Report, retest: Report, config: Config) -> str | None:
    """Returns why the node has not passed. `merged` judges the run with its retests, and `retest` the last alone."""
    state = node_states(merged).get(as_known_names([node], merged.nodes)[0], "incomplete")
    if state not in passing_states(merged):
        return f"it has not passed ({state})"
    [name], cause = as_known_names([node], retest.nodes), reasons.cause_in(reason)
    findings = [finding for finding in retest.findings if finding.node == name]
    check = cause.check if cause and _is_repeatable(cause) else None
    for finding in (f for f in findings if f.is_alarm and f.check != kernel_log.CHECK.name):
        if finding.check == check or finding.code in config.drain.codes:
            return f"it still reports {finding.code}"
    if check and not any(f.check == check and (f.status != "skip" or f.waived) for f in findings):
        return f"{check}, for which it was drained, gave no result"
    return None
