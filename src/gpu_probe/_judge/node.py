"""Judges one node's records of one stage: first that they are whole, then what they say."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe import _parts
from gpu_probe._checks import inventory, of_stage, validity
from gpu_probe._checks.causes import by_cause
from gpu_probe._checks.spec import Check
from gpu_probe._codes import Code
from gpu_probe._judge.alike import answers, one_copy
from gpu_probe._judge.collective import is_stranded
from gpu_probe._judge.records import NodeRecords
from gpu_probe._limits import majority
from gpu_probe._records import (
    Began,
    Damaged,
    Ended,
    Finding,
    Lost,
    Manifest,
    Outcome,
    Stage,
    Status,
)

_READ_TRACE = "Run again. If this repeats, exclude the node, and read its kernel log and the `trace` in its records."
_READ_JOB_LOG = "Look in the job's log for why the task or its container ended, then test the node again."
_CHECK_LINK = "Check the node's network link and slurmd, then test it again."


Judged = dict[tuple[str, int | None], list[Finding]]
"""By check and slot."""

_RECORDS_DAMAGED = Code(
    "node.records-damaged", "The node's records are damaged.", "Check the results storage; run again."
)
_NO_RECORD = Code(
    "node.no-record",
    "The node left no record.",
    "Look in the job's log for a container that did not start, and check that all nodes share the run folder.",
)
_FELL_SILENT = Code("node.fell-silent", "The node's records end before it had finished.", _READ_JOB_LOG)
_LOST = Code("node.lost", "The batch job lost touch with the node.", _CHECK_LINK)
_CHECKS_MISSING = Code("node.checks-missing", "The node's records lack some checks.", "Run again.")
_PROCESS_STUCK = Code(
    "node.process-stuck",
    "A process outlived KILL, most likely stuck in the driver.",
    "Exclude and reboot the node, and read its kernel log.",
)
FEWER_RANKS = Code("run.fewer-ranks", "There are fewer ranks than GPUs.", gap="left-out")
LEFT_OUT_OF_FABRIC = Code("fabric.left-out", "Left out, because of an earlier problem on the node.", gap="owed")
_REQUIRED = Code(
    "run.required-not-run",
    "A required check could not be run.",
    "Run it on a node where it applies, or do not require it.",
)
_BY_STATE = {
    "skipped": Code(
        "check.not-applicable",
        "The check does not apply here, or its optional source is absent.",
        gap="not-applicable",
        is_unseen=True,
    ),
    "blocked": Code(
        "check.blocked", "Something other than the hardware kept the check from running.", "Fix what the finding names."
    ),
    "raised": Code("check.raised", "The check ended with an exception whose cause is not known.", _READ_TRACE),
    "crashed": Code("check.crashed", "The check's process died or froze.", _READ_TRACE),
    "timeout": Code("check.timeout", "The check did not end in time.", _READ_TRACE),
    "hung": Code("check.hung", "A rank made no progress, although it was waiting for no other.", _READ_TRACE),
    "interrupted": Code("check.interrupted", "The probe was interrupted by a signal.", "Run again."),
    "cancelled": Code("check.cancelled", "A rank was ended because another had failed.", _READ_TRACE),
}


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
        if extra := [*_idle_gpus(records, check), *_fewer_readings(records, check)]:
            judged[check.name, None] = extra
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
        findings, records.flaws[name, slot] = [], str(error)
    if flaw := records.flaws.get((name, slot)):  # What is left of the readings can fail a part, but not pass it.
        findings = [*(finding for finding in findings if finding.status == "fail"), validity.out_of_bounds(flaw)]
    if outcome and outcome.state == "done":
        if not findings and not (readings and (check.compare or check.fingerprints or check.together)):
            findings = [validity.MISSING("error", "The check ended with no result.")]
    else:
        findings = [finding for finding in findings if finding.status in ("fail", "warn") or flaw]
        if outcome and not (check.scope == "rank" and is_stranded(outcome)):
            findings.append(judge_outcome(outcome))

    node, gpu, rank = records.node, records.gpu(slot), records.rank(check, slot)
    placed = []
    for f in unless_required(manifest, check, findings):
        own, f = one_copy(f.gpu) if f.gpu else gpu, replace(f, parts=one_copy(f.parts)) if f.parts else f
        placed.append(replace(f, message=one_copy(f.message), check=name, stage=stage, node=node, gpu=own, rank=rank))
    return placed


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
    message, action = f"Required, but not run: {skip.message}", skip.action or _REQUIRED.action
    return replace(skip, status="error", code=_REQUIRED.name, message=message, action=action)


def judge_outcome(outcome: Outcome) -> Finding:
    if outcome.cause == "node-left-out":
        return LEFT_OUT_OF_FABRIC("skip")
    message = f"{outcome.description}."
    if not message.startswith((outcome.check, "torch")):  # Names keep their case.
        message = message[0].upper() + message[1:]
    status: Status = "skip" if outcome.state == "skipped" else "error"
    return by_cause(outcome.cause, message) or _BY_STATE[outcome.state](status, message, outcome.action or None)


def _idle_gpus(records: NodeRecords, check: Check[Any]) -> Iterator[Finding]:
    gpus, slots = records.devices.gpus, records.devices.slots
    if check.runs_on_ranks and 0 < slots < len(gpus):
        skip = FEWER_RANKS("skip", check=check.name, stage=check.stage, node=records.node)
        if check.stage == "train":
            yield from (replace(skip, gpu=gpu) for gpu in gpus[slots:])
        elif parts := _parts.of_gpus(check.part_kind, gpus)[slots:]:
            yield replace(skip, parts=parts)


def _fewer_readings(records: NodeRecords, check: Check[Any]) -> Iterator[Finding]:
    """Healthy GPUs of one model store the very same for some checks, so the others show what is missing."""
    if not check.by_readings_alone or len({gpu.name for gpu in records.devices.gpus}) > 1:
        return
    done = (slot for slot in records.slots(check) if records.is_done(check, slot))
    counts = {slot: len(records.readings.get((check.name, slot), ())) for slot in done}
    usual = majority(counts.values()) or 0
    for slot in (slot for slot, count in counts.items() if 0 < count < usual):
        message = f"It has {counts[slot]} of the {usual} readings that the node's other GPUs have."
        yield validity.MISSING(
            "error", message, check=check.name, stage=check.stage, node=records.node, gpu=records.gpu(slot)
        )


def _gaps(records: NodeRecords, missing: list[str]) -> Iterator[Finding]:
    """Why these records cannot be taken as the whole story."""
    began, ended, lost, damaged = records.all(Began), records.all(Ended), records.all(Lost), records.all(Damaged)
    also = f" {lost[0].reason}" if lost else ""
    if damaged:
        yield _RECORDS_DAMAGED("error", f"Its records are damaged: {damaged[0].reason}.")
    elif not began:
        yield _NO_RECORD("error", f"The node left no record.{also}", _CHECK_LINK if lost else None)
    elif len(ended) < len(began):
        where = f"during {missing[0]}" if missing else "before it had finished"
        yield _FELL_SILENT("error", f"The node fell silent {where}.{also}", _CHECK_LINK if lost else None)
    elif lost:
        yield _LOST("error", lost[0].reason)
    elif missing:
        yield _CHECKS_MISSING("error", f"There is no record of {', '.join(dict.fromkeys(missing))}.")
    if any(end.abandoned for end in ended):
        yield _PROCESS_STUCK("error")
