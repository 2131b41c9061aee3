"""Boils one node's records of one stage down to its own findings, and what is to be held against other nodes.

A large run's records do not fit into memory. Its digests do, and can be made side by side.
"""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe._checks import collectives, drift, inventory, node_bandwidth, of_stage
from gpu_probe._checks.spec import Check, Evidence, Rank
from gpu_probe._conclusions import Machine
from gpu_probe._judge import fingerprints, groups, speeds
from gpu_probe._judge.alike import one_copy
from gpu_probe._judge.fingerprints import Marks, Voter
from gpu_probe._judge.node import Judged, judge_node
from gpu_probe._judge.records import NodeRecords
from gpu_probe._judge.speeds import Timed
from gpu_probe._records import Alive, Finding, Manifest, Outcome, Reading, Record, Result, Run, Stage


class Part(msgspec.Struct):
    """Of one check."""

    findings: list[Finding] = []
    """That are told with those between nodes."""
    has_wrong_values: bool | None = None
    """None if no group of the node's ranks ran the check."""
    symptoms: list[tuple[int | None, str | None, Hashable]] = []
    """Slot, GPU model, and what it showed."""
    speeds: list[Timed] = []
    marks: list[tuple[Voter, Marks]] = []
    evidence: Evidence[Any] | None = None
    ranks: list[Rank[Any]] = []


class Digest(msgspec.Struct, kw_only=True):
    node: str
    judged: Judged
    stranded: list[Outcome] = []
    hardware: tuple[str, frozenset[str | None] | None]
    """The machine's model, and its GPUs'."""
    machine: Machine
    parts: dict[str, Part]
    meetings: list[Record] = []
    """The records that tell of the fabric's rounds."""


@dataclass(frozen=True)
class Digested:
    """A run, with each stage's digests of the nodes that left records."""

    manifest: Manifest
    of: Callable[[Stage], Mapping[str, Digest]]

    @classmethod
    def from_run(cls, run: Run) -> "Digested":
        def of(stage: Stage) -> dict[str, Digest]:
            digester = Digester(run.manifest, stage)
            return {node: digester.digest(node, own) for (each, node), own in run.records.items() if each == stage}

        return cls(run.manifest, of)


class Digester:
    def __init__(self, manifest: Manifest, stage: Stage) -> None:
        self._manifest, self._stage, self._checks = manifest, stage, of_stage(manifest.checks, stage)
        self._known: dict[Hashable, Record] = {}

    def digest(self, node: str, stored: Sequence[Record]) -> Digest:
        records = NodeRecords(node, stored)
        judged, stranded = judge_node(self._manifest, self._stage, records)
        digest = self.of_checks(records, self._checks, judged)
        digest.stranded = stranded
        if any(check.meets_other_nodes for check in self._checks):
            plain = digest.parts.get(collectives.CHECK.name, _NOTHING).has_wrong_values
            # Wrong values in the node's own collectives can tell which of its ranks spoils a later group.
            own = (inventory.CHECK.name, collectives.CHECK.name) if plain else (inventory.CHECK.name,)
            digest.meetings = list(self._meetings(stored, own))
        return digest

    def of_checks(self, records: NodeRecords, checks: Sequence[Check[Any]], judged: Judged) -> Digest:
        stock, parts = records.inventory, {check.name: self._part(check, records) for check in checks}
        traits = parts[drift.CHECK.name].evidence if drift.CHECK in checks else None
        versions = {"driver": stock.survey.driver} if stock and stock.survey.driver else {}
        machine = Machine(
            node=records.node,
            tested=self._manifest.created,
            model=one_copy(stock.machine if stock else ""),
            gpus=records.devices.gpus,
            serials=traits.readings[0].serials if traits else {},
            versions=versions | (traits.readings[0].traits if traits else {}),
        )
        return Digest(
            node=records.node,
            judged={one_copy(key): found for key, found in judged.items() if found},
            hardware=one_copy((machine.model, frozenset(gpu.name for gpu in stock.survey.cards) if stock else None)),
            machine=machine,
            parts={name: part for name, part in parts.items() if part != _NOTHING},
        )

    def _part(self, check: Check[Any], records: NodeRecords) -> Part:
        manifest, part = self._manifest, Part()
        if check.stage == "fabric" and not check.meets_other_nodes and (group := groups.own_group(check, records)):
            part.has_wrong_values = groups.has_wrong_values(group)
            found = groups.judge_group(manifest, check, group, is_whole=True)
            part.findings += (
                replace(f, message=one_copy(f.message), parts=one_copy(f.parts), stage=self._stage) for f in found
            )
        looks_further = check.speeds or check.fingerprints or check.symptom or check.compare or check.brief
        for slot, evidence in records.each_evidence(manifest, check) if looks_further else ():
            gpu, rank = records.gpu(slot), records.rank(check, slot)
            if check.speeds:
                part.speeds += (own := speeds.timed(check, records, slot, evidence))
                part.findings += () if own else speeds.untimed(manifest, check, records, slot)
            if check.fingerprints:
                voter = Voter(records.node, slot or 0, gpu, rank)
                part.marks.append((voter, one_copy(fingerprints.marks(check, evidence))))
            if check.symptom:
                part.symptoms.append(one_copy((slot, gpu.name if gpu else None, check.symptom(evidence))))
            if check.compare:
                part.evidence = replace(evidence, cards={})
            if check.brief:
                part.ranks.append(Rank(records.node, rank, gpu, records.is_done(check, slot), check.brief(evidence)))
        return part

    def _meetings(self, stored: Sequence[Record], own_checks: Sequence[str]) -> Iterator[Record]:
        """Without their stamps, so that equal ones are kept once."""
        for record in stored:
            if not isinstance(record, Result):
                if not isinstance(record, Alive):
                    yield self._bare(record)
            elif (
                record.round is not None
                or record.check in own_checks
                or (record.slot == 0 and record.check == node_bandwidth.CHECK.name)
                or (record.slot is None and isinstance(record, Outcome))
            ):
                place = record.check, record.slot, record.rank, record.round
                if isinstance(record, Outcome):
                    key: Hashable = self._bare(record)
                elif isinstance(record, Reading):
                    key = place, bytes(record.data)
                yield self._known.get(key) or self._known.setdefault(key, self._bare(record))

    def _bare(self, record: Record) -> Record:
        bare = replace(record, attempt="", node="", stage=self._stage, time=0)
        if isinstance(bare, Reading):  # Uncopied, its data would keep the whole file in memory.
            return replace(bare, check=one_copy(bare.check), data=bare.data.copy())
        return replace(bare, seconds=None) if isinstance(bare, Outcome) else bare


_NOTHING = Part()
