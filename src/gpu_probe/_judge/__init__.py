"""Records and limits in, findings and a verdict out. Pure: no torch, no GPU, no files."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe._checks import CHECKS, of_stage, telemetry
from gpu_probe._checks.spec import TEST_AGAIN
from gpu_probe._codes import Code
from gpu_probe._conclusions import Link, Machine, Report
from gpu_probe._formats.host_names import respelt
from gpu_probe._judge import coverage, shared, standing, waivers
from gpu_probe._judge.across import judge_across
from gpu_probe._judge.collective import judge_stranded
from gpu_probe._judge.digest import Digest, Digested, Digester
from gpu_probe._judge.node import troubled
from gpu_probe._judge.peers import judge_peers, judge_ranks, own_findings
from gpu_probe._judge.records import NodeRecords
from gpu_probe._judge.rounds import Rounds
from gpu_probe._records import STAGES, Finding, Manifest, Run, Stage

_WAIVED_LATE = Code(
    "run.waived-late",
    "The node has no record of this stage, and was left out if its waiver was given after the run.",
    TEST_AGAIN,
)
_NOTHING_MEASURED = Code(
    "run.nothing-measured", "Nothing was measured.", "Choose checks that apply here: `gpu-probe checks` lists them."
)
_UNKNOWN_CHECK = Code(
    "run.unknown-check", "This version does not know the check.", "Use the version of gpu-probe that made the run."
)
_REQUIRED_NOT_PLANNED = Code("run.required-not-planned", "Required, but not part of this run.", "Run again with it.")


class _Terms(NamedTuple):
    manifest: Manifest
    nodes: Sequence[str]
    today: date


def judge(
    run: Run | Digested,
    stages: Sequence[Stage] | None = None,
    nodes: Sequence[str] | None = None,
    told: Sequence[Finding] = (),
    peers: Sequence[Digested] = (),
    today: date | None = None,
) -> Report:
    """Judges the whole run, or the given part of it. A part can be `told` what the records of the rest show.

    Other nodes of the runs in `peers`, each as it was last seen, are peers too. `today` is for waivers.
    """
    run = Digested.from_run(run) if isinstance(run, Run) else run
    manifest, config, answerable = run.manifest, run.manifest.config, stages or STAGES
    stages, terms = stages or manifest.stages, _Terms(manifest, nodes or manifest.nodes, today or waivers.today())
    findings, links, left_out, waived = list[Finding](), list[Link](), set[str](), set[str]()
    machines: dict[str, Machine] = {}
    for stage in stages:
        digests = run.of(stage)
        lent = {node: digest for earlier in peers for node, digest in earlier.of(stage).items()}
        for twin in respelt(lent, digests):  # A node is not its own peer.
            del lent[twin]
        found, own_links = _judge_stage(terms, stage, digests, left_out, waived, lent)
        findings += found
        findings += (replace(finding, stage=stage) for finding in told if stage == "fabric")
        links += own_links
        notable = [finding for finding in found if finding.status != "pass"]
        left_out |= troubled([*notable, *told])
        waived |= {node for finding in notable if finding.waived in ("fail", "error") for node in finding.named}
        machines = {node: digests[node].machine for node in terms.nodes if node in digests} | machines
        del digests  # Before the next stage's are there too.

    if not left_out:  # Victims of a problem elsewhere are not named.
        findings += _idle(findings, stages[0], terms.nodes)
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


def survivors(run: Run | Digested, stage: Stage) -> tuple[str, ...]:
    """The nodes that came through all stages before `stage` with no fail and no error."""
    run = Digested.from_run(run) if isinstance(run, Run) else run
    stages, terms = run.manifest.stages, _Terms(run.manifest, run.manifest.nodes, waivers.today())
    left_out: set[str] = set()
    for earlier in stages[: stages.index(stage)]:
        left_out |= troubled(_judge_stage(terms, earlier, run.of(earlier), left_out, set(), {})[0])
    return tuple(node for node in terms.nodes if node not in left_out)


def _judge_stage(
    terms: _Terms,
    stage: Stage,
    digests: Mapping[str, Digest],
    left_out: set[str],
    waived: set[str],
    lent: Mapping[str, Digest],
) -> tuple[list[Finding], list[Link]]:
    manifest, nodes, today = terms
    whole_run, digester, absent = len(nodes) == len(manifest.nodes), Digester(manifest, stage), left_out | waived
    present = {n: digests.get(n) or digester.digest(n, []) for n in nodes if n in digests or n not in absent}
    checks, everyone = of_stage(manifest.checks, stage), list((dict(lent) | present).values())
    own, links = own_findings(checks, everyone), list[Link]()
    findings = [finding for check in checks for finding in judge_ranks(manifest, check, present.values())]
    for node in nodes:
        if node in present:
            findings += own[node]
        elif node in left_out:
            findings.append(standing.LEFT_OUT("skip", check=stage, node=node))
        else:
            findings.append(_WAIVED_LATE("error", check=stage, node=node))
    for check in checks:
        among = judge_peers(manifest, check, everyone, whole_run)
        findings += (f for f in among if not lent or not f.named or not present.keys().isdisjoint(f.named))
    if stage == "fabric" and whole_run:
        members = [NodeRecords(node, digest.meetings) for node, digest in present.items()]
        known = Rounds(manifest.config, members)
        findings += judge_across(manifest, members, known)
        links += known.links()
    ranks = sum(len(digest.machine.gpus) for digest in present.values())
    findings = shared.with_suspects(findings, len(present), ranks)
    findings = shared.with_missing_readings(findings, {node: each.machine for node, each in present.items()})
    findings = waivers.applied(manifest.config, findings, today, manifest.nodes)
    if stranded := [outcome for digest in present.values() for outcome in digest.stranded]:
        findings += judge_stranded(stranded, cause_known=bool(troubled(findings)))
    return [finding if finding.stage else replace(finding, stage=stage) for finding in findings], links


def _idle(findings: Sequence[Finding], stage: Stage, nodes: Sequence[str]) -> list[Finding]:
    watcher = telemetry.CHECK.name
    measured = {f.node for f in findings if f.waived or (f.status != "skip" and (f.check != watcher or f.is_alarm))}
    return [_NOTHING_MEASURED("error", check="run", stage=stage, node=n) for n in nodes if n not in measured]


def _left_out_checks(manifest: Manifest, answerable: Sequence[Stage]) -> Iterator[Finding]:
    """So that a pass says what it did not cover. A stage is not `answerable` for another's required checks."""
    for name in manifest.checks:
        if name not in CHECKS:
            yield _UNKNOWN_CHECK("error", action=f"Use gpu-probe {manifest.version}.", check=name)
    for check in (check for check in CHECKS.values() if check.name not in manifest.checks):
        if check.name in manifest.config.require and check.stage in answerable:
            yield _REQUIRED_NOT_PLANNED("error", check=check.name)
        else:
            yield coverage.NOT_PLANNED("skip", check=check.name)
