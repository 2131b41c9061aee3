"""Judges one node's records of one stage: first that they are whole, then what they say."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe._checks import inventory, of_stage
from gpu_probe._checks.causes import from_error
from gpu_probe._checks.spec import Check
from gpu_probe._judge.alike import answers, one_copy
from gpu_probe._judge.collective import is_stranded
from gpu_probe._judge.records import NodeRecords
from gpu_probe._records import (
    Began,
    Damaged,
    Ended,
    Finding,
    Lost,
    Manifest,
    Outcome,
    Stage,
)

_READ_TRACE = "Run again. If this repeats, exclude the node, and read its kernel log and the `trace` in its records."
_READ_JOB_LOG = "Look in the job's log for why the task or its container ended, then test the node again."
_CHECK_LINK = "Check the node's network link and slurmd, then test it again."
_NO_RECORD = "Look in the job's log for a container that did not start, and check that all nodes share the run folder."


Judged = dict[tuple[str, int | None], list[Finding]]
"""By check and slot."""


def judge_node(manifest: Manifest, stage: Stage, records: NodeRecords) -> tuple[Judged, list[Outcome]]:
    """The findings, and apart from them the outcomes of ranks that only waited for another."""
    planned = of_stage(manifest.checks, stage)
    # Every stage takes stock of the GPUs, and a missing one matters even where the inventory was not asked for.
    stock = [
        finding
        for finding in judge_check(manifest, stage, records, inventory.CHECK, None)
        if inventory.CHECK in planned or finding.status in ("fail", "error")
    ]
    judged: Judged = {(inventory.CHECK.name, None): stock}
    stranded, missing = [], []
    if (inventory.CHECK.name, None) not in records.outcomes:
        missing.append(inventory.CHECK.name)
    elif not records.devices.slots and not any(finding.status in ("fail", "error") for finding in stock):
        missing.append("the list of devices")
    for check in (check for check in planned if check is not inventory.CHECK):
        for slot in records.slots(check):
            outcome = records.outcomes.get(key := (check.name, slot))
            if findings := judge_check(manifest, stage, records, check, slot):
                judged[key] = findings
            if outcome is None and records.devices.slots:  # With none, the inventory has said why.
                missing.append(check.name)
            elif outcome and check.scope == "rank" and is_stranded(outcome):
                stranded.append(outcome)
        if check.scope == "rank":
            judged[check.name, None] = list(_idle_gpus(records, check))
    judged[stage, -1] = [replace(gap, check=stage, stage=stage, node=records.node) for gap in _gaps(records, missing)]
    return judged, stranded


def judge_check(
    manifest: Manifest, stage: Stage, records: NodeRecords, check: Check[Any], slot: int | None
) -> list[Finding]:
    """What the records say of one check on one node, worker or rank. A missing outcome is the caller's to report."""
    if check.stage == "fabric":  # No rank's records say anything without the others'.
        return []
    name = check.name
    readings, outcome = records.readings.get((name, slot)), records.outcomes.get((name, slot))
    try:
        findings = answers(check.judge, records.evidence(manifest, check, slot)) if readings else []
    except msgspec.ValidationError as error:
        findings = [senseless(error)]
    if outcome and outcome.state == "done":
        if not findings and not (readings and (check.compare or check.fingerprints or check.together)):
            findings = [Finding("error", "The check ended with no result.", "Run again.")]
    else:
        findings = [finding for finding in findings if finding.status in ("fail", "warn")]
        if outcome and not (check.scope == "rank" and is_stranded(outcome)):
            findings.append(judge_outcome(outcome))

    node, gpu, rank = records.node, records.gpu(slot), records.rank(check, slot)
    placed = []
    for f in unless_required(manifest, check, findings):
        message, own = one_copy(f.message), one_copy(f.gpu) if f.gpu else gpu
        placed.append(replace(f, message=message, check=name, stage=stage, node=node, gpu=own, rank=rank))
    return placed


def senseless(error: msgspec.ValidationError) -> Finding:
    return Finding("error", f"A stored reading makes no sense ({error}).", "Run again.")


def troubled(findings: Iterable[Finding]) -> set[str]:
    """The nodes that do not go on."""
    problems = (finding for finding in findings if finding.status in ("fail", "error"))
    return {node for finding in problems for node in finding.named}


def on_the_software(fail: Finding) -> Finding:
    """Hardware does not go wrong in the very same way on most GPUs."""
    if fail.status != "fail":
        return fail
    message = f"{fail.message} Most GPUs show the very same, which points to the software."
    action = "Try another build of torch or CUDA, and tell gpu-probe's maintainers."
    return replace(fail, status="error", message=message, action=action)


def unless_required(manifest: Manifest, check: Check[Any], findings: list[Finding]) -> list[Finding]:
    if check.name in manifest.config.require and all(finding.status == "skip" for finding in findings):
        return [as_required(finding) for finding in findings]
    return findings


def as_required(skip: Finding) -> Finding:
    action = skip.action or "Run it on a node where it applies, or do not require it."
    return replace(skip, status="error", message=f"Required, but not run: {skip.message}", action=action)


def judge_outcome(outcome: Outcome) -> Finding:
    detail = outcome.detail.rstrip(".") + "."
    if not detail.startswith((outcome.check, "torch")):  # Names keep their case.
        detail = detail[0].upper() + detail[1:]
    if outcome.state == "skipped":
        return Finding("skip", detail, outcome.action)
    if outcome.action:
        return Finding("error", detail, outcome.action)
    return from_error(detail, _READ_TRACE, outcome.trace)


def _idle_gpus(records: NodeRecords, check: Check[Any]) -> Iterator[Finding]:
    for gpu in records.devices.gpus[records.devices.slots :]:
        yield Finding("skip", "There are fewer ranks than GPUs.", "", check.name, check.stage, records.node, gpu)


def _gaps(records: NodeRecords, missing: list[str]) -> Iterator[Finding]:
    """Why these records cannot be taken as the whole story."""
    began, ended, lost, damaged = records.all(Began), records.all(Ended), records.all(Lost), records.all(Damaged)
    also = f" {lost[0].reason}" if lost else ""
    if damaged:
        yield Finding(
            "error", f"Its records are damaged: {damaged[0].reason}.", "Check the results storage; run again."
        )
    elif not began:
        yield Finding("error", f"The node left no record.{also}", _CHECK_LINK if lost else _NO_RECORD)
    elif len(ended) < len(began):
        where = f"during {missing[0]}" if missing else "before it had finished"
        yield Finding("error", f"The node fell silent {where}.{also}", _CHECK_LINK if lost else _READ_JOB_LOG)
    elif lost:
        yield Finding("error", lost[0].reason, _CHECK_LINK)
    elif missing:
        yield Finding("error", f"There is no record of {', '.join(dict.fromkeys(missing))}.", "Run again.")
    if any(end.abandoned for end in ended):
        action = "Exclude and reboot the node, and read its kernel log."
        yield Finding("error", "A process outlived KILL, most likely stuck in the driver.", action)
