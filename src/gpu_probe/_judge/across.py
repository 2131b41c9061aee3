"""Judges the checks in which nodes meet. That takes all their records."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks import all_nodes, of_stage
from gpu_probe._checks.spec import HELD_UP, Check
from gpu_probe._codes import Code
from gpu_probe._fabric import grading
from gpu_probe._formats.slurm import fold_hosts
from gpu_probe._judge import groups
from gpu_probe._judge.links import judge_links
from gpu_probe._judge.node import LEFT_OUT_OF_FABRIC, judge_outcome, troubled, unless_required
from gpu_probe._judge.records import NodeRecords
from gpu_probe._judge.rounds import Rounds
from gpu_probe._judge.speeds import rounded
from gpu_probe._records import Finding, Manifest, Round, Turn
from gpu_probe._traffic import timing_of

_LEAST_SHARE = 0.25
_LEAST_BYTES_A_RANK = 2**20  # With less, latency decides.
_SHARE_THE_FOLDER = "Look in the job's log for tasks that did not start, and check that all nodes share the run folder."

_NOBODY_ARRIVED = Code("fabric.nobody-arrived", "No other node took part in the fabric stage.", _SHARE_THE_FOLDER)
_ONE_NODE = Code("fabric.one-node", "The check needs two nodes, and the run has one.", gap="not-applicable")
_MET_NOBODY = Code("fabric.met-nobody", "The node met no other.", _SHARE_THE_FOLDER)
_NO_FAULT = Code("fabric.no-fault-found", "No fault was found with the node; `gpu-probe report` has the figures.")
_TOOK_NO_PART = Code("fabric.took-no-part", "The node took no part.", gap="owed")


def judge_across(manifest: Manifest, nodes: Sequence[NodeRecords], known: Rounds) -> list[Finding]:
    checks = [check for check in of_stage(manifest.checks, "fabric") if check.meets_other_nodes]
    findings = list[Finding]()
    for check in checks:
        findings += judge_links(known) if check.scope == "pairs" else _judge_all_ranks(manifest, check, known)
    left_out = troubled(findings) | {records.node for records in nodes if not _saw_it_through(records, checks)}
    unfit = left_out - known.fit
    for check in checks:
        covered = {node for f in findings if f.check == check.name for node in f.named}
        for records in nodes:
            own = _own_ending(check, records)
            if not own and records.node not in covered and records.is_done(check, None):
                own = [_why_untested(check, records.node, left_out, len(nodes), len(manifest.nodes))]
            own = unless_required(manifest, check, own) if records.node not in unfit else own
            findings += (replace(finding, check=check.name, node=records.node) for finding in own)
    return findings


def problems(manifest: Manifest, nodes: Sequence[NodeRecords]) -> tuple[Finding, ...]:
    return tuple(f for f in judge_across(manifest, nodes, Rounds(manifest.config, nodes)) if f.is_alarm)


def own_share(
    manifest: Manifest, last: Round | None, checks: Sequence[Check[Any]], records: NodeRecords
) -> Iterator[Finding]:
    """For a node's own exit code: it does not read the others' records, but is told their problems at the end."""
    node, turns = records.node, records.all(Turn)
    for check in checks:
        told = [f for f in (last.problems if last else ()) if f.check == check.name and node in (f.named or [node])]
        found = told + _own_ending(check, records)
        if not found and last and last.gone and not any(turn.nodes > 1 for turn in turns):
            message = f"No other node took part: {fold_hosts(last.gone)} did not arrive, or fell silent."
            found = [_NOBODY_ARRIVED("error", message)]
        elif all(finding.status == "warn" for finding in found):
            ran = any(reading.check == check.name for readings in records.readings.values() for reading in readings)
            own = _NO_FAULT("pass", parts=groups.parts_used(check, records)) if ran else _TOOK_NO_PART("skip")
            found += unless_required(manifest, check, [own])
        yield from (replace(f, check=check.name, node=None if f in told and not f.node else node) for f in found)


def _saw_it_through(records: NodeRecords, checks: Sequence[Check[Any]]) -> bool:
    return all(records.is_done(check, None) for check in checks)


def _own_ending(check: Check[Any], records: NodeRecords) -> list[Finding]:
    outcome = records.outcomes.get((check.name, None))
    return [judge_outcome(outcome)] if outcome and outcome.state != "done" else []


def _why_untested(check: Check[Any], node: str, left_out: set[str], present: int, planned: int) -> Finding:
    if planned == 1 and check.scope == "pairs":
        return _ONE_NODE("skip", "It needs two nodes.")
    if left_out or present < planned:
        return (LEFT_OUT_OF_FABRIC if node in left_out else HELD_UP)("skip")
    return _MET_NOBODY("error")


def _judge_all_ranks(manifest: Manifest, check: Check[Any], known: Rounds) -> Iterator[Finding]:
    tries = known.tries()
    for number in tries:
        group, is_whole = known.group(number, check.name)
        if number != tries[-1]:
            yield from groups.judge_causes(check, group)
            continue
        # A stall that the pairs have since explained is not held against all.
        explained = (
            bool(troubled(judge_links(known)) & {part.records.node for part in group.values()})
            if not known.all_finished(number)
            else False
        )
        for finding in groups.judge_group(manifest, check, group, is_whole and not explained):
            unjudged = check is all_nodes.CHECK and finding.speed and finding.status == "skip"
            if not unjudged:
                yield finding
            elif finding.node == group[0].records.node:
                yield _against_the_links(known, group, replace(finding, node=None))


def _against_the_links(known: Rounds, group: groups.Group, speed: Finding) -> Finding:
    """No table has a figure for all nodes together. Their rails, and the links within a node, set a ceiling."""
    timed, by_rail = timing_of(group[0].seen), defaultdict[int, list[float]](list)
    for trial in known.trials["adapters"]:
        by_rail[trial.rail] += [trial.gbps] if trial.gbps else []
    if known.lines != grading.JUDGED or not timed or not all(by_rail.values()) or not by_rail:
        return speed
    if timed.timings[-1].size_bytes < _LEAST_BYTES_A_RANK * timed.ranks and timed.timings[-1].size_bytes >= 2**30:
        return speed
    within = known.within(group[0].records.node)
    slots = min(part.records.devices.slots for part in group.values())
    if slots > 1 and not within:
        return speed
    rails = sum(statistics.median(rates) for rail, rates in by_rail.items() if rail < slots)
    ceiling = min(rails, within or rails)
    told = f"{speed.speed} at {rounded(speed.value or 0)} GB/s; its links allow {rounded(ceiling)}."
    speed = replace(
        speed, status="pass", code=all_nodes.FAST_ENOUGH.name, message=told, source="derived from its links"
    )
    speed = replace(speed, expected=round(ceiling, 2), limit=round(_LEAST_SHARE * ceiling, 2))
    if (speed.value or 0) >= _LEAST_SHARE * ceiling:
        return speed
    nodes = tuple(dict.fromkeys(part.records.node for part in group.values()))
    return replace(speed, status="warn", code=all_nodes.SLOW.name, action=all_nodes.SLOW.action, suspects=nodes)
