"""Reduces one node's records of one stage to its findings, and to the values to compare with other nodes.

The records of a large run do not fit into memory. Its summaries do, and they can be made in parallel.
"""

import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._checks.fabric import groups
from gpu_probe._checks.fabric.rounds import records_for_rounds
from gpu_probe._judge.node import Judged, judge_node
from gpu_probe._model.check import Check, GroupCheck
from gpu_probe._model.comparisons import AcrossNodes, AcrossRanks, Fingerprints, MachineDetails, Rank, Speeds, Symptom
from gpu_probe._model.records import Alive, Finding, Manifest, Outcome, Reading, Record, Run, Stage
from gpu_probe._model.report import Machine
from gpu_probe._model.task import Evidence
from gpu_probe._rules import fingerprints, speeds
from gpu_probe._rules.fingerprints import Marks, Voter
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.timed import Timed


class CheckSummary(msgspec.Struct):
    """The part of a node's summary that belongs to one check."""

    findings: list[Finding] = []
    """These findings are reported together with those of the comparison between nodes."""
    has_wrong_values: bool | None = None
    """It is None if the check did not run in a process group of this node's ranks."""
    symptoms: list[tuple[int | None, str | None, Hashable]] = []
    """Each entry has the local rank, the GPU model and the symptom."""
    speeds: list[Timed] = []
    marks: list[tuple[Voter, Marks]] = []
    evidence: Evidence[Any] | None = None
    ranks: list[Rank[Any]] = []


class NodeSummary(msgspec.Struct, kw_only=True):
    node: str
    judged: Judged
    secondary_failures: list[Outcome] = []
    hardware: tuple[str, frozenset[str | None] | None]
    """The machine model and the set of GPU models."""
    machine: Machine
    parts: dict[str, CheckSummary]
    round_records: list[Record] = []
    """The records that describe the fabric stage's rounds."""
    paused_checks: frozenset[str] = frozenset()
    """The checks during which the node's supervisor was stopped for a while."""


@dataclass(frozen=True)
class SummarizedRun:
    """A run that provides, for each stage, a summary of every node that left records."""

    manifest: Manifest
    of: Callable[[Stage], Mapping[str, NodeSummary]]

    @classmethod
    def from_run(cls, run: Run) -> "SummarizedRun":
        def of(stage: Stage) -> dict[str, NodeSummary]:
            summarizer = Summarizer(run.manifest, stage)
            return {
                node: summarizer.summarize(node, records)
                for (record_stage, node), records in run.records.items()
                if record_stage == stage
            }

        return cls(run.manifest, of)


class Summarizer:
    def __init__(self, manifest: Manifest, stage: Stage) -> None:
        self._manifest, self._stage, self._checks = manifest, stage, _checks.planned(manifest, stage)
        self._seen: dict[Any, Any] = {}

    def summarize(self, node: str, stored: Sequence[Record]) -> NodeSummary:
        records = NodeRecords(node, stored, self._checks)
        records.add_from_other_checks()
        judged, secondary_failures = judge_node(self._manifest, self._stage, self._checks, records)
        summary = self.of_checks(records, self._checks, judged)
        summary.secondary_failures = secondary_failures
        summary.paused_checks = frozenset(beat.during for beat in records.all(Alive) if beat.paused)
        if any(check.is_multi_node for check in self._checks):
            summary.round_records = list(map(_compact, records_for_rounds(stored, records)))
        return summary

    def of_checks(self, records: NodeRecords, checks: Sequence[Check[Any]], judged: Judged) -> NodeSummary:
        inventory, parts = records.inventory, {check.name: self._part(check, records) for check in checks}
        driver = inventory and inventory.gpu_inventory.driver
        versions, serials = {"driver": driver} if driver else {}, dict[str, str]()
        for check in checks:
            if rule := check.rule(MachineDetails):
                for _, evidence in records.evidence_by_rank(self._manifest, check):
                    more_versions, more_serials = rule.of(evidence)
                    versions, serials = versions | more_versions, serials | more_serials
        machine = Machine(
            node=records.node,
            tested=self._manifest.created,
            model=inventory.machine if inventory else "",
            gpus=records.devices.gpus,
            serials=serials,
            versions=versions,
        )
        return NodeSummary(
            node=records.node,
            judged={key: findings for key, findings in judged.items() if findings},
            hardware=(
                machine.model,
                frozenset(gpu.name for gpu in inventory.gpu_inventory.cards) if inventory else None,
            ),
            machine=machine,
            parts={name: part for name, part in parts.items() if part != CheckSummary()},
        )

    def _part(self, check: Check[Any], records: NodeRecords) -> CheckSummary:
        manifest, part = self._manifest, CheckSummary()
        if isinstance(check, GroupCheck) and not check.is_multi_node and (group := groups.local_group(check, records)):
            part.has_wrong_values = groups.has_wrong_values(group)
            findings = groups.judge_group(manifest, check, group, is_whole=True)
            part.findings += (replace(f, message=sys.intern(f.message), stage=self._stage) for f in findings)
        for local_rank, evidence in records.evidence_by_rank(manifest, check) if check.rules else ():
            gpu, rank = records.gpu(local_rank), records.rank(check, local_rank)
            for rule in check.rules:
                match rule:
                    case Speeds():
                        timed = speeds.timed(check, records, local_rank, evidence)
                        part.speeds += (replace(entry, terms=self._interned(entry.terms)) for entry in timed)
                        part.findings += () if timed else speeds.untimed(manifest, check, records, local_rank)
                    case Fingerprints():
                        voter = Voter(records.node, local_rank or 0, gpu, rank)
                        part.marks.append((voter, self._interned(fingerprints.marks(rule, evidence))))
                    case Symptom():
                        part.symptoms.append((local_rank, gpu.name if gpu else None, rule.of(evidence)))
                    case AcrossNodes():
                        part.evidence = replace(evidence, cards={})
                    case AcrossRanks():
                        is_done = records.is_done(check, local_rank)
                        part.ranks.append(Rank(records.node, rank, gpu, is_done, rule.summarize(evidence)))
        return part

    def _interned(self, value: Hashable) -> Any:
        """Returns one object for all equal values. Most GPUs have equal ones, which are then stored and sent once."""
        return self._seen.setdefault(value, value)


def _compact(record: Record) -> Record:
    """Drops the fields that no rule reads. Copies a reading's data, which would else keep its whole file in memory."""
    record = replace(record, attempt="", node="", stage="", time=0)
    if isinstance(record, Reading):
        return replace(record, check=sys.intern(record.check), data=record.data.copy())
    return replace(record, check=sys.intern(record.check), seconds=None) if isinstance(record, Outcome) else record
