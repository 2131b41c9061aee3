"""Records and limits in, findings and a verdict out. Pure: no torch, no GPU, no files."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpu_probe._checks import CHECKS, of_stage, telemetry
from gpu_probe._judge.across import judge_across
from gpu_probe._judge.collective import judge_stranded
from gpu_probe._judge.node import NodeRecords, judge_node, troubled
from gpu_probe._judge.peers import judge_peers, note_shared_symptoms
from gpu_probe._records import STAGES, Devices, Finding, Report, Run, Stage, Verdict


def judge(
    run: Run, stages: Sequence[Stage] | None = None, nodes: Sequence[str] | None = None, told: Sequence[Finding] = ()
) -> Report:
    """Judges the whole run, or the given part of it. A part can be `told` what the records of the rest show."""
    manifest, config = run.manifest, run.manifest.config
    answerable = stages or STAGES
    stages, nodes = stages or manifest.stages, nodes or manifest.nodes
    by_stage: dict[Stage, list[Finding]] = {}
    left_out: set[str] = set()
    for stage in stages:
        found = [*_judge_stage(run, stage, nodes, left_out), *(told if stage == "fabric" else ())]
        by_stage[stage] = [replace(finding, stage=stage) for finding in found]
        left_out |= troubled(by_stage[stage])

    findings = [finding for stage in stages for finding in by_stage[stage]]
    measured = {
        f.node for f in findings if f.status != "skip" and (f.check, f.status) != (telemetry.CHECK.name, "pass")
    }
    action = "Choose checks that apply here: `gpu-probe checks` lists them."
    idle = [Finding("error", "Nothing was measured.", action, "run", stages[0], n) for n in nodes if n not in measured]
    idle = [] if left_out else idle  # Victims of a problem elsewhere are not named.
    by_stage[stages[0]] += idle
    findings += [*idle, *_left_out_checks(run, answerable)]

    verdicts = {stage: verdict_of(found) for stage, found in by_stage.items()}
    for stage in stages:
        if verdicts[stage] == "pass" and not any((stage, node) in run.records for node in nodes):
            verdicts[stage] = "incomplete"  # No node came through to it.
    return Report(
        verdict=verdict_of(findings),
        rehearsal=config.rehearsal,
        drill=manifest.drill,
        attempt=manifest.attempt,
        created=manifest.created,
        level=config.level,
        strict=config.strict,
        stages=verdicts,
        nodes=tuple(nodes),
        gpus=_count_gpus(run, nodes),
        findings=tuple(findings),
    )


def survivors(run: Run, stage: Stage) -> tuple[str, ...]:
    """The nodes that came through all stages before `stage` with no fail and no error."""
    stages, nodes = run.manifest.stages, run.manifest.nodes
    left_out: set[str] = set()
    for earlier in stages[: stages.index(stage)]:
        left_out |= troubled(_judge_stage(run, earlier, nodes, left_out))
    return tuple(node for node in nodes if node not in left_out)


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    statuses = {finding.status for finding in findings}
    if "fail" in statuses:
        return "fail"
    if "error" in statuses:
        return "incomplete"
    return "warn" if "warn" in statuses else "pass"


def _judge_stage(run: Run, stage: Stage, nodes: Sequence[str], left_out: set[str]) -> list[Finding]:
    manifest, findings, stranded = run.manifest, [], []
    expected = (node for node in nodes if (stage, node) in run.records or node not in left_out)
    present = {node: NodeRecords(node, run.records.get((stage, node), [])) for node in expected}
    checks, everyone = of_stage(manifest.checks, stage), list(present.values())
    for check in checks:
        note_shared_symptoms(manifest, check, everyone)
    for node in nodes:
        if node in present:
            own, waiting = judge_node(manifest, stage, present[node])
            findings += own
            stranded += waiting
        else:
            findings.append(Finding("skip", "Left out, as it did not pass an earlier stage.", check=stage, node=node))
    for check in checks:
        findings += judge_peers(manifest, check, everyone)
    if stage == "fabric" and len(nodes) == len(manifest.nodes):
        findings += judge_across(manifest, everyone)
    return findings + list(judge_stranded(stranded, cause_known=bool(troubled(findings))))


def _left_out_checks(run: Run, answerable: Sequence[Stage]) -> Iterator[Finding]:
    """So that a pass says what it did not cover. A stage is not `answerable` for another's required checks."""
    manifest = run.manifest
    for name in manifest.checks:
        if name not in CHECKS:
            yield Finding("error", "This version does not know the check.", f"Use gpu-probe {manifest.version}.", name)
    for check in (check for check in CHECKS.values() if check.name not in manifest.checks):
        if check.name in manifest.config.require and check.stage in answerable:
            yield Finding("error", "Required, but not part of this run.", "Run again with it.", check.name)
        else:
            yield Finding("skip", "Not part of this run.", check=check.name)


def _count_gpus(run: Run, nodes: Sequence[str]) -> int:
    wanted = set(nodes)
    found = (record for (_, node), records in run.records.items() if node in wanted for record in records)
    return len({(record.node, gpu.uuid) for record in found if isinstance(record, Devices) for gpu in record.gpus})
