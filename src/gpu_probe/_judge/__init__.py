"""Records and limits in, findings and a verdict out. Pure: no torch, no GPU, no files."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._checks.fabric.across_nodes import judge_across
from gpu_probe._checks.training.stalls import judge_secondary_failures
from gpu_probe._judge import coverage, shared, verdicts, waivers
from gpu_probe._judge.node_summary import NodeSummary, SummarizedRun, Summarizer
from gpu_probe._judge.peers import judge_peers, judge_ranks, own_findings
from gpu_probe._model.check import Monitor
from gpu_probe._model.codes import TEST_AGAIN, Code
from gpu_probe._model.records import STAGES, Finding, Manifest, Run, Stage
from gpu_probe._model.report import Link, Machine, Report
from gpu_probe._parsers.host_names import respelt
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.outcomes import failed_nodes

_WAIVED_LATE = Code(
    "run.waived-late",
    "The node has no record of this stage, and was left out if its waiver was given after the run.",
    TEST_AGAIN,
)
_NOTHING_MEASURED = Code(
    "run.nothing-measured", "Nothing was measured.", "Choose checks that apply here: `gpu-probe checks` lists them."
)
_UNKNOWN_CHECK = Code(
    "run.unknown-check",
    "The run has a check that neither this version nor an installed plug-in knows.",
    "Install the plug-in, or the version of gpu-probe that made the run.",
)
_UNKNOWN_SETTINGS = Code(
    "run.unknown-settings",
    "The run was made by a later version, and was judged without the settings that this version does not know.",
    "Use the version of gpu-probe that made the run to apply them.",
)
_REQUIRED_NOT_PLANNED = Code("run.required-not-planned", "Required, but not part of this run.", "Run again with it.")


class _Terms(NamedTuple):
    manifest: Manifest
    nodes: Sequence[str]
    today: date


def judge(
    run: Run | SummarizedRun,
    stages: Sequence[Stage] | None = None,
    nodes: Sequence[str] | None = None,
    told: Sequence[Finding] = (),
    peers: Sequence[SummarizedRun] = (),
    today: date | None = None,
) -> Report:
    """Judges the whole run, or the given part of it. A part can be `told` what the records of the rest show.

    Other nodes of the runs in `peers`, each as it was last seen, are peers too. `today` is for waivers.
    """
    run = SummarizedRun.from_run(run) if isinstance(run, Run) else run
    manifest, config, answerable = run.manifest, run.manifest.config, stages or STAGES
    stages, terms = stages or manifest.stages, _Terms(manifest, nodes or manifest.nodes, today or waivers.today())
    findings, links, left_out, waived = list[Finding](), list[Link](), set[str](), set[str]()
    machines: dict[str, Machine] = {}
    for stage in stages:
        summaries = run.of(stage)
        lent = {node: summary for earlier in peers for node, summary in earlier.of(stage).items()}
        for twin in respelt(lent, summaries):  # A node is not its own peer.
            del lent[twin]
        found, own_links = _judge_stage(terms, stage, summaries, left_out, waived, lent)
        findings += found
        findings += (replace(finding, stage=stage) for finding in told if stage == "fabric")
        links += own_links
        notable = [finding for finding in found if finding.status != "pass"]
        left_out |= failed_nodes([*notable, *told])
        waived |= {node for finding in notable if finding.waived in ("fail", "error") for node in finding.named}
        machines = {node: summaries[node].machine for node in terms.nodes if node in summaries} | machines
        del summaries  # Before the next stage's are there too.

    if not left_out:  # Victims of a problem elsewhere are not named.
        findings += _idle(manifest, findings, stages[0], terms.nodes)
    if not manifest.drill:  # A drill's nodes are processes on one machine.
        findings += shared.repeated_uuids(machines.values(), stages[0])
    findings += _left_out_checks(manifest, answerable)
    report = Report(
        verdict="incomplete",
        rehearsal=config.rehearsal,
        drill=manifest.drill,
        attempt=manifest.attempt,
        created=manifest.created,
        level=config.level,
        strict=config.strict,
        stages=dict.fromkeys(stages, "incomplete"),
        nodes=tuple(terms.nodes),
        gpus=0,
        waivers=waivers.listed(config, terms.today),
        findings=(),
        machines=tuple(machines[node] for node in terms.nodes if node in machines),
        links=tuple(links),
    )
    return coverage.accounted(report, manifest, findings)


def survivors(run: Run | SummarizedRun, stage: Stage) -> tuple[str, ...]:
    """The nodes that came through all stages before `stage` with no fail and no error."""
    run = SummarizedRun.from_run(run) if isinstance(run, Run) else run
    stages, terms = run.manifest.stages, _Terms(run.manifest, run.manifest.nodes, waivers.today())
    left_out: set[str] = set()
    for earlier in stages[: stages.index(stage)]:
        left_out |= failed_nodes(_judge_stage(terms, earlier, run.of(earlier), left_out, set(), {})[0])
    return tuple(node for node in terms.nodes if node not in left_out)


def _judge_stage(
    terms: _Terms,
    stage: Stage,
    summaries: Mapping[str, NodeSummary],
    left_out: set[str],
    waived: set[str],
    lent: Mapping[str, NodeSummary],
) -> tuple[list[Finding], list[Link]]:
    manifest, nodes, today = terms
    whole_run, summarizer, absent = len(nodes) == len(manifest.nodes), Summarizer(manifest, stage), left_out | waived
    present = {n: summaries.get(n) or summarizer.summarize(n, []) for n in nodes if n in summaries or n not in absent}
    checks, everyone = _checks.planned(manifest, stage), list((dict(lent) | present).values())
    own, links = own_findings(checks, everyone), list[Link]()
    findings = [finding for check in checks for finding in judge_ranks(manifest, check, present.values())]
    for node in nodes:
        if node in present:
            findings += own[node]
        elif node in left_out:
            findings.append(verdicts.LEFT_OUT("skip", check=stage, node=node))
        else:
            findings.append(_WAIVED_LATE("error", check=stage, node=node))
    for check in checks:
        among = judge_peers(manifest, check, everyone, whole_run)
        findings += (f for f in among if not lent or not f.named or not present.keys().isdisjoint(f.named))
    if stage == "fabric" and whole_run:
        members = [NodeRecords(node, summary.round_records) for node, summary in present.items()]
        across, links = judge_across(manifest, checks, members)
        findings += across
    ranks = sum(len(summary.machine.gpus) for summary in present.values())
    findings = shared.with_suspects(findings, len(present), ranks)
    findings = shared.with_missing_readings(findings, {node: each.machine for node, each in present.items()})
    findings = waivers.applied(manifest.config, findings, today, manifest.nodes)
    if secondary_failures := [outcome for summary in present.values() for outcome in summary.secondary_failures]:
        findings += judge_secondary_failures(secondary_failures, cause_known=bool(failed_nodes(findings)))
    return [finding if finding.stage else replace(finding, stage=stage) for finding in findings], links


def _idle(manifest: Manifest, findings: Sequence[Finding], stage: Stage, nodes: Sequence[str]) -> list[Finding]:
    monitors = {check.name for check in _checks.planned(manifest) if isinstance(check, Monitor)}
    measured = {
        f.node for f in findings if f.waived or (f.status != "skip" and (f.check not in monitors or f.is_alarm))
    }
    return [_NOTHING_MEASURED("error", check="run", stage=stage, node=n) for n in nodes if n not in measured]


def _left_out_checks(manifest: Manifest, answerable: Sequence[Stage]) -> Iterator[Finding]:
    """Yields what a pass does not cover. A stage is not `answerable` for another stage's required checks."""
    known = _checks.known(manifest.config)
    for name in (name for name in manifest.checks if name not in known):
        why = (
            _checks.plugins.failures().get(name) or "neither this version of gpu-probe nor an installed plug-in has it"
        )
        action = f"Install the plug-in that has this check, or gpu-probe {manifest.version}, and report again."
        yield _UNKNOWN_CHECK("error", f"The results of this check cannot be judged here: {why}.", action, check=name)
    if manifest.unknown_settings:
        message = f"This version does not know these settings of the run: {', '.join(manifest.unknown_settings)}."
        yield _UNKNOWN_SETTINGS("skip", message, f"Use gpu-probe {manifest.version} to apply them.", check="run")
    for check in (check for check in known.values() if check.name not in manifest.checks):
        if check.name in manifest.config.require and check.stage in answerable:
            yield _REQUIRED_NOT_PLANNED("error", check=check.name)
        else:
            yield coverage.NOT_PLANNED("skip", check=check.name)
