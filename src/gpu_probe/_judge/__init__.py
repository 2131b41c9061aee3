"""Turns records and limits into findings and a verdict. The judge is pure: it uses no torch, no GPU and no files."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe import __version__, _checks
from gpu_probe._checks.fabric.across_nodes import judge_across
from gpu_probe._checks.training.stalls import judge_secondary_failures
from gpu_probe._judge import coverage, shared, stops, unused_groups, verdicts, waivers
from gpu_probe._judge.node_summary import NodeSummary, SummarizedRun, Summarizer
from gpu_probe._judge.peers import findings_by_node, judge_peers, judge_ranks
from gpu_probe._model import config_text
from gpu_probe._model.check import Monitor
from gpu_probe._model.codes import TEST_AGAIN, Code
from gpu_probe._model.records import STAGES, Finding, Manifest, Run, Stage
from gpu_probe._model.report import Link, Machine, Report
from gpu_probe._model.stops import Stop
from gpu_probe._parsers.host_names import matching_names
from gpu_probe._rules import stuck_processes
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.outcomes import failed_nodes

_WAIVED_LATE = Code(
    "run.waived-late",
    "The node has no record of this stage. If its waiver was added after the run, the stage left the node out.",
    TEST_AGAIN,
)
_NOTHING_MEASURED = Code(
    "run.nothing-measured",
    "Nothing was measured.",
    "Choose checks that apply here: `gpu-probe checks` lists them.",
    is_cut_short=True,
)
UNKNOWN_CHECK = Code(
    "run.unknown-check",
    "The run has a check that is unknown to this version and to the installed plug-ins.",
    "Install the plug-in, or the version of gpu-probe that made the run.",
)
_UNKNOWN_SETTINGS = Code(
    "run.unknown-settings",
    "The run was made by a later version, and was judged without the settings that this version does not know.",
    "Use the version of gpu-probe that made the run to apply them.",
)
_REQUIRED_NOT_PLANNED = Code(
    "run.required-not-planned", "Required, but not part of this run.", "Run again with this check."
)


class _Scope(NamedTuple):
    manifest: Manifest
    nodes: Sequence[str]
    today: date


def judge(
    run: Run | SummarizedRun,
    stages: Sequence[Stage] | None = None,
    nodes: Sequence[str] | None = None,
    fabric_findings: Sequence[Finding] = (),
    peers: Sequence[SummarizedRun] = (),
    today: date | None = None,
    known_stops: Sequence[Stop] = (),
) -> Report:
    """Judges the whole run, or some of its stages and nodes. `fabric_findings` come from the remaining nodes.

    The latest results of other nodes in the `peers` runs also count as peers. `today` decides which waivers apply.
    """
    run = SummarizedRun.from_run(run) if isinstance(run, Run) else run
    manifest, config, required_stages = run.manifest, run.manifest.config, stages or STAGES
    stages, scope = stages or manifest.stages, _Scope(manifest, nodes or manifest.nodes, today or waivers.today())
    findings, links, left_out, waived = list[Finding](), list[Link](), set[str](), set[str]()
    machines: dict[str, Machine] = {}
    for stage in stages:
        summaries = run.of(stage)
        earlier_peers = {node: summary for earlier in peers for node, summary in earlier.of(stage).items()}
        for same_node in matching_names(earlier_peers, summaries):  # A node is not its own peer.
            del earlier_peers[same_node]
        stage_findings, stage_links = _judge_stage(scope, stage, summaries, left_out, waived, earlier_peers)
        findings += stage_findings
        if stage == "fabric" and fabric_findings:
            from_others = [replace(finding, stage=stage) for finding in fabric_findings]
            findings += stops.after_suspension(from_others, stage, _paused_checks(summaries))
        links += stage_links
        notable = [finding for finding in stage_findings if finding.status != "pass"]
        left_out |= failed_nodes([*notable, *fabric_findings])
        waived |= {node for finding in notable if finding.waived in ("fail", "error") for node in finding.named}
        machines = {node: summaries[node].machine for node in scope.nodes if node in summaries} | machines
        del summaries  # Free the memory before the next stage is loaded.

    if not left_out:  # Nodes that measured nothing because of another node's problem get no error.
        findings += _nothing_measured(manifest, findings, stages[0], scope.nodes)
    if not manifest.drill:  # A drill's nodes are processes on one machine.
        findings += shared.repeated_uuids(machines.values(), stages[0])
    findings += [*_left_out_checks(manifest, required_stages), *unused_groups.findings(manifest)]
    report = Report(
        verdict="incomplete",
        rehearsal=config.rehearsal,
        drill=manifest.drill,
        attempt=manifest.attempt,
        created=manifest.created,
        level=config.level,
        strict=config.strict,
        stages=dict.fromkeys(stages, "incomplete"),
        nodes=tuple(scope.nodes),
        gpus=0,
        image=manifest.image,
        settings=config_text.changes(config),
        waivers=waivers.listed(config, scope.today),
        findings=(),
        machines=tuple(machines[node] for node in scope.nodes if node in machines),
        links=tuple(links),
    )
    return coverage.accounted(report, manifest, stops.explained(findings, known_stops))


def survivors(run: Run | SummarizedRun, stage: Stage) -> tuple[str, ...]:
    """Returns the nodes that had no fail and no error in the stages before `stage`."""
    run = SummarizedRun.from_run(run) if isinstance(run, Run) else run
    stages, scope = run.manifest.stages, _Scope(run.manifest, run.manifest.nodes, waivers.today())
    left_out: set[str] = set()
    for earlier in stages[: stages.index(stage)]:
        left_out |= failed_nodes(_judge_stage(scope, earlier, run.of(earlier), left_out, set(), {})[0])
    return tuple(node for node in scope.nodes if node not in left_out)


def _judge_stage(
    scope: _Scope,
    stage: Stage,
    summaries: Mapping[str, NodeSummary],
    left_out: set[str],
    waived: set[str],
    earlier_peers: Mapping[str, NodeSummary],
) -> tuple[list[Finding], list[Link]]:
    manifest, nodes, today = scope
    whole_run, summarizer, absent = len(nodes) == len(manifest.nodes), Summarizer(manifest, stage), left_out | waived
    present = {n: summaries.get(n) or summarizer.summarize(n, []) for n in nodes if n in summaries or n not in absent}
    checks, with_peers = _checks.planned(manifest, stage), list((dict(earlier_peers) | present).values())
    by_node, links = findings_by_node(checks, with_peers), list[Link]()
    findings = [finding for check in checks for finding in judge_ranks(manifest, check, present.values())]
    for node in nodes:
        if node in present:
            findings += by_node[node]
        elif node in left_out:
            findings.append(verdicts.LEFT_OUT("skip", check=stage, node=node))
        else:
            findings.append(_WAIVED_LATE("error", check=stage, node=node))
    for check in checks:
        peer_findings = judge_peers(manifest, check, with_peers, whole_run)
        findings += (
            f for f in peer_findings if not earlier_peers or not f.named or not present.keys().isdisjoint(f.named)
        )
    if stage == "fabric" and whole_run:
        members = [NodeRecords(node, summary.round_records) for node, summary in present.items()]
        cross_node_findings, links = judge_across(manifest, checks, members)
        findings += cross_node_findings
    ranks = sum(len(summary.machine.gpus) for summary in present.values())
    findings = shared.with_suspects(stuck_processes.without_those_on_a_mount(findings), len(present), ranks)
    findings = shared.with_missing_readings(findings, {node: summary.machine for node, summary in present.items()})
    findings = stops.after_suspension(findings, stage, paused := _paused_checks(present))
    findings = waivers.applied(manifest.config, findings, today, manifest.nodes)
    if secondary_failures := [outcome for summary in present.values() for outcome in summary.secondary_failures]:
        stalls = judge_secondary_failures(secondary_failures, cause_known=bool(failed_nodes(findings)))
        findings += stops.after_suspension(list(stalls), stage, paused)
    return [finding if finding.stage else replace(finding, stage=stage) for finding in findings], links


def _paused_checks(summaries: Mapping[str, NodeSummary]) -> dict[str, frozenset[str]]:
    return {node: summary.paused_checks for node, summary in summaries.items()}


def _nothing_measured(
    manifest: Manifest, findings: Sequence[Finding], stage: Stage, nodes: Sequence[str]
) -> list[Finding]:
    if any(finding.status == "error" and not finding.named for finding in findings):
        return []  # A problem of the whole run gives the reason.
    monitors = {check.name for check in _checks.planned(manifest) if isinstance(check, Monitor)}
    measured = {
        f.node for f in findings if f.waived or (f.status != "skip" and (f.check not in monitors or f.is_alarm))
    }
    return [_NOTHING_MEASURED("error", check="run", stage=stage, node=n) for n in nodes if n not in measured]


def _left_out_checks(manifest: Manifest, required_stages: Sequence[Stage]) -> Iterator[Finding]:
    """Yields a finding for each check that was not run or judged. `require` applies only to `required_stages`."""
    known = _checks.known(manifest.config)
    for name in (name for name in manifest.checks if name not in known):
        why = (
            _checks.plugins.failures().get(name) or "neither this version of gpu-probe nor an installed plug-in has it"
        )
        upgrade = f", or gpu-probe {manifest.version}" if manifest.version != __version__ else ""
        action = f"Install the plug-in that has this check{upgrade} on this machine, and make the report again."
        yield UNKNOWN_CHECK("error", f"The results of this check cannot be judged here: {why}.", action, check=name)
    if manifest.unknown_settings:
        names = ", ".join(manifest.unknown_settings)
        message = f"This version does not know these settings of the run, or their values, and ignored them: {names}."
        yield _UNKNOWN_SETTINGS("skip", message, f"Use gpu-probe {manifest.version} to apply them.", check="run")
    for name in (name for name in manifest.config.require if name not in known and name not in manifest.checks):
        yield _REQUIRED_NOT_PLANNED("error", check=name)
    for check in (check for check in known.values() if check.name not in manifest.checks):
        if check.name in manifest.config.require and check.stage in required_stages:
            yield _REQUIRED_NOT_PLANNED("error", check=check.name)
        else:
            yield coverage.NOT_PLANNED("skip", check=check.name)
