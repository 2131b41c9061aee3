"""Judges a stored run, alone or together with its retests."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from datetime import date

from msgspec.structs import replace

from gpu_probe import _checks, _judge
from gpu_probe._engine import stops, summarizing
from gpu_probe._judge import coverage, retests, verdicts
from gpu_probe._judge.node_summary import SummarizedRun
from gpu_probe._model.config import Config
from gpu_probe._model.errors import UsageError
from gpu_probe._model.records import Stage
from gpu_probe._model.report import Report
from gpu_probe._store.run_folder import Attempt

_FOR_JUDGING = ("limits", "strict", "require", "gpus_per_node", "expected_nodes", "waivers", "drain", "spec", "groups")


def by_rules_of(attempt: Attempt, rules: Config) -> Attempt:
    """Returns the attempt with the judging settings of `rules`. The settings that say what was run stay."""
    stored = attempt.manifest.config
    config = replace(stored, **{name: getattr(rules, name) for name in _FOR_JUDGING})
    config = replace(config, fabric=replace(stored.fabric, transport=rules.fabric.transport))
    # A plug-in's settings hold its limits. A site's command is what was run.
    settings = {name: section for name, section in rules.checks.items() if "command" not in section}
    commands = {name: section for name, section in stored.checks.items() if "command" in section}
    not_run = {name: section for name, section in rules.checks.items() if name not in attempt.manifest.checks}
    config = replace(config, checks=not_run | stored.checks | settings | commands)
    checks = (*attempt.manifest.checks, *_checks.judged_afterwards(attempt.manifest, rules))
    return Attempt(attempt.folder, replace(attempt.manifest, config=config, checks=checks))


def judge(
    first: Attempt,
    later: Sequence[Attempt] = (),
    today: date | None = None,
    rules: Config | None = None,
    has_ended: bool = False,
    drained: Mapping[str, str] | None = None,
) -> Report:
    """Judges a run and its `later` retests, which get the first run's limits and its other nodes as peers.

    `drained` replaces the stored list of the nodes that are out of service.
    """
    _refuse_misfits(first, later)
    as_run, first = first.manifest.config, by_rules_of(first, rules) if rules else first
    seen: list[SummarizedRun] = []
    with contextlib.ExitStack() as cleanup:

        def judge_next(attempt: Attempt) -> Report:
            run = cleanup.enter_context(summarizing.load(attempt))
            seen.append(SummarizedRun(run.manifest, functools.cache(run.of)) if later else run)
            report = _judge.judge(seen[-1], peers=seen[:-1], today=today, known_stops=stops.of(attempt, not has_ended))
            return replace(report, run_folder=str(attempt.folder.path))

        report = judge_next(first)
        for stored in later:
            # A retest may have the settings with which the run was made, or those by which it is now judged.
            changed = retests.changed_checks(as_run, stored.manifest.config)
            changed &= retests.changed_checks(first.manifest.config, stored.manifest.config)
            attempt = by_rules_of(stored, first.manifest.config)
            report = retests.merged(report, first.manifest, judge_next(attempt), attempt.manifest, changed)
        accepted = verdicts.for_acceptance(report, first.manifest.config)
        accepted = verdicts.with_drained(
            accepted, first.manifest.config, first.drained() if drained is None else drained
        )
        return accepted if accepted.nodes == report.nodes else coverage.accounted(accepted, first.manifest)


def judge_so_far(attempt: Attempt, upcoming: Stage) -> Report:
    """Returns the report that stands if the job ends before the `upcoming` stage."""
    stages = attempt.manifest.stages
    with summarizing.load(attempt, over := stages[: stages.index(upcoming)]) as run:
        report = _judge.judge(run, over, known_stops=stops.of(attempt))
    cut = verdicts.STILL_RUNNING("error", f"This report was written before the {upcoming} stage.", check="run")
    report = replace(report, run_folder=str(attempt.folder.path), stages=dict.fromkeys(stages, "incomplete"))
    return coverage.accounted(report, attempt.manifest, [*report.findings, cut])


def _refuse_misfits(first: Attempt, later: Sequence[Attempt]) -> None:
    for before, retest in zip([first, *later], later, strict=False):
        old, new, path = before.manifest, retest.manifest, retest.folder.path
        if (new.attempt, new.created) == (old.attempt, old.created):
            raise UsageError(f"{path} is the same run as {before.folder.path}")
        if new.created < old.created:
            raise UsageError(
                f"{path} is older than {before.folder.path} ({new.created} against {old.created}): name the run first, "
                "then its retests in order. If you have, the clocks that dated them disagree"
            )
        if new.config.rehearsal != old.config.rehearsal or bool(new.drill) != bool(old.drill):
            raise UsageError(f"{path} cannot retest {before.folder.path}: only one of them is a rehearsal or a drill")
