"""Works out which results each node must have, and which it has. A missing result with no reason is an error.

The manifest and the node's GPUs define what is required, so a rule that reports nothing cannot let a part pass.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._judge import catalogue, verdicts
from gpu_probe._model import part_names
from gpu_probe._model.check import Check, GroupCheck
from gpu_probe._model.codes import TEST_AGAIN, Code
from gpu_probe._model.records import Finding, Gpu, Manifest, Stage
from gpu_probe._model.report import Coverage, CoverageState, Report
from gpu_probe._rules.outcomes import ON_CPU
from gpu_probe._slurm.hostlists import fold_hosts

NOT_PLANNED = Code("run.not-planned", "Not part of this run.", gap="left-out")
_OWED = Code("coverage.owed", "A part that the run should have tested has no result.", TEST_AGAIN)

_STRONGEST_FIRST: tuple[CoverageState, ...] = ("owed", "covered", "left-out", "not-applicable")
_MAX_NAMED = 8


class _Claim(NamedTuple):
    """What one finding shows about its parts. Healthy nodes have equal claims, so they are evaluated only once."""

    stage: Stage | None
    check: str
    state: CoverageState
    gpu: str | None = None
    parts: tuple[str, ...] = ()
    is_failure: bool = False
    code: str | None = None
    reason: str = ""


class _Entry(NamedTuple):
    stage: Stage
    check: str
    state: CoverageState
    parts: tuple[str, ...]
    code: str | None
    reason: str


def accounted(report: Report, manifest: Manifest, findings: Sequence[Finding] | None = None) -> Report:
    """Returns the report with its coverage, an error for each unexplained gap, and the verdicts that follow."""
    report = report if findings is None else replace(report, findings=tuple(findings))
    claims, nodes_by_entry = _claims(report.findings), defaultdict[_Entry, list[str]](list)
    gpus = {machine.node: tuple(Gpu(gpu.index) for gpu in machine.gpus) for machine in report.machines}
    equal_nodes = defaultdict(list)
    for node in report.nodes:
        equal_nodes[gpus.get(node, ()), (*claims.get(None, ()), *claims.get(node, ()))].append(node)
    for (node_gpus, node_claims), nodes in equal_nodes.items():
        for entry in _entries(manifest, tuple(report.stages), node_gpus, node_claims):
            nodes_by_entry[entry] += nodes

    owed = {entry: nodes for entry, nodes in nodes_by_entry.items() if entry.state == "owed"}
    good = set(verdicts.nodes_that_are(report, "pass", "warn") if owed else ())
    gaps = [_gap(entry, node) for entry, nodes in owed.items() for node in nodes if node in good]
    coverage = tuple(_folded(nodes_by_entry, manifest, report.nodes))
    return verdicts.concluded(replace(report, coverage=coverage), [*report.findings, *gaps])


def _claims(findings: Sequence[Finding]) -> dict[str | None, list[_Claim]]:
    """Returns the claims by node. The claims under None apply to all nodes."""
    claims: dict[str | None, list[_Claim]] = defaultdict(list)
    covering = functools.cache(_covering)
    for f in findings:
        if f.status == "pass" and f.node:  # Nearly all findings take this fast path.
            claims[f.node].append(covering(f.stage, f.check, f.gpu and f.gpu.index, f.parts, False))
        elif claim := _claim(f):
            for node in f.named or ([None] if claim.state != "covered" else ()):
                claims[node].append(claim)
    return claims


def _covering(stage: Stage | None, check: str, index: int | None, parts: tuple[str, ...], is_failure: bool) -> _Claim:
    return _Claim(stage, check, "covered", None if index is None else part_names.gpu(Gpu(index)), parts, is_failure)


def _claim(finding: Finding) -> _Claim | None:
    """Returns the finding's claim, or None if the finding is only a note."""
    status, code = finding.waived or finding.status, catalogue.code_of(finding)
    index = finding.gpu.index if finding.gpu else None
    claim = _covering(finding.stage, finding.check, index, finding.parts, status == "fail")
    if status == "error" or (status == "skip" and code.gap == "owed"):
        return claim._replace(state="owed", code=code.name, reason=code.meaning)
    if status == "skip":
        return code.gap and claim._replace(state=code.gap, code=code.name, reason=finding.message)
    return claim


def _entries(
    manifest: Manifest, stages: Sequence[Stage], gpus: Sequence[Gpu], claims: Sequence[_Claim]
) -> Iterator[_Entry]:
    by_check = defaultdict(list)
    for claim in claims:
        by_check[claim.stage, claim.check].append(claim)
    for stage in stages:
        # If the stage's records have a gap, that gap explains every missing result.
        unanswered = [*by_check[stage, stage], _Claim(stage, stage, "owed", code=_OWED.name, reason=_OWED.meaning)]
        default = next(claim for claim in unanswered if claim.state == "owed")
        for check in _checks.planned(manifest, stage):
            parts = defaultdict(list)
            for part, claim in _strongest(check, gpus, by_check[stage, check.name], default).items():
                if claim.state == "covered" and _ran_on_the_cpu(manifest, check):
                    claim = claim._replace(state="left-out", code=ON_CPU.name, reason=ON_CPU.meaning)
                parts[claim.state, claim.code, claim.reason].append(part)
            for (state, code, reason), part_list in parts.items():
                yield _Entry(stage, check.name, state, tuple(part_list), code, reason)


def _strongest(check: Check[Any], gpus: Sequence[Gpu], claims: list[_Claim], default: _Claim) -> dict[str, _Claim]:
    """Returns the deciding claim for each part. The inventory lists no ports, so they are taken from the findings."""
    kind = check.part_kind
    named = [[part for part in (claim.gpu, *claim.parts) if part and part_names.is_a(kind, part)] for claim in claims]
    required = list(
        dict.fromkeys((*part_names.of_gpus(kind, gpus), *(part for claimed in named for part in claimed)))
    ) or [part_names.NODE]
    decided: dict[str, _Claim] = {}
    for claim, claimed in sorted(
        zip(claims, named, strict=True), key=lambda pair: _STRONGEST_FIRST.index(pair[0].state)
    ):
        # A result counts only for the parts that it names. A group that fails has tested all its members.
        in_a_group = isinstance(check, GroupCheck)
        is_for_all = claim.is_failure and (in_a_group or not claimed)
        if is_for_all or (not claimed and (claim.state != "covered" or required == [part_names.NODE])):
            claimed = required
        for part in claimed:
            decided.setdefault(part, claim)
    return {part: decided.get(part, default) for part in required}


def _ran_on_the_cpu(manifest: Manifest, check: Check[Any]) -> bool:
    config = manifest.config
    return config.backend == "gloo" and not config.rehearsal and check.stage == "fabric" and check.runs_on_ranks


def _gap(entry: _Entry, node: str) -> Finding:
    parts = tuple(part for part in entry.parts if part != part_names.NODE)
    more = f" and {len(parts) - _MAX_NAMED:,} more" * (len(parts) > _MAX_NAMED)
    message = f"There is no result for {', '.join(parts[:_MAX_NAMED]) or 'the node'}{more}."
    return _OWED("error", message, check=entry.check, stage=entry.stage, node=node, parts=parts)


def _folded(entries: dict[_Entry, list[str]], manifest: Manifest, all_nodes: Sequence[str]) -> Iterator[Coverage]:
    host_list = functools.cache(fold_hosts)
    for name in _checks.known(manifest.config):
        for entry in (entry for entry in entries if entry.check == name):
            yield Coverage(**entry._asdict(), nodes=host_list(tuple(sorted(entries[entry]))))
        if name not in manifest.checks:
            yield Coverage(
                check=name,
                stage=None,
                state="owed" if name in manifest.config.require else "left-out",
                nodes=host_list(tuple(sorted(all_nodes))),
                parts=(part_names.NODE,),
                code=NOT_PLANNED.name,
                reason=NOT_PLANNED.meaning,
            )
