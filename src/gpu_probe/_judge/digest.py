"""Boils one node's records of one stage down to its own findings, and what is to be held against other nodes.

A large run's records do not fit into memory. Its digests do, and can be made side by side.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec.structs import replace

from gpu_probe._checks import collectives, drift, inventory, node_bandwidth, of_stage
from gpu_probe._checks.spec import Check, Evidence, Rank
from gpu_probe._conclusions import Machine
from gpu_probe._judge import fingerprints, groups, speeds
from gpu_probe._judge.fingerprints import Marks, Voter
from gpu_probe._judge.node import Judged, judge_node
from gpu_probe._judge.records import NodeRecords
from gpu_probe._judge.speeds import Timed
from gpu_probe._records import Alive, Finding, Manifest, Outcome, Reading, Record, Result, Run, Stage

H = TypeVar("H", bound=Hashable)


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
    """Its digests share the values that are equal, which most are."""

    def __init__(self, manifest: Manifest, stage: Stage) -> None:
        self._manifest, self._stage, self._checks = manifest, stage, of_stage(manifest.checks, stage)
        self._known: dict[Any, Any] = {}

    def digest(self, node: str, stored: Sequence[Record]) -> Digest:
        records = NodeRecords(node, stored)
        judged, stranded = judge_node(self._manifest, self._stage, records)
        digest = self.of_checks(records, self._checks, judged)
        digest.stranded = stranded
        if any(check.meets_other_nodes for check in self._checks):
            plain = digest.parts.get(collectives.CHECK.name, _NOTHING).has_wrong_values
            # Wrong values in the node's own collectives can tell which of its ranks spoils a later group.
            own = (inventory.CHECK.name, collectives.CHECK.name) if plain else (inventory.CHECK.name,)
            digest.meetings = [self._bare(record) for record in stored if self._tells_of_meetings(record, own)]
        return digest

    def of_checks(self, records: NodeRecords, checks: Sequence[Check[Any]], judged: Judged) -> Digest:
        stock, parts = records.inventory, {check.name: self._part(check, records) for check in checks}
        traits = parts[drift.CHECK.name].evidence if drift.CHECK in checks else None
        versions = {"driver": stock.survey.driver} if stock and stock.survey.driver else {}
        machine = Machine(
            node=records.node,
            tested=self._manifest.created,
            model=self._shared(stock.machine if stock else ""),
            gpus=records.devices.gpus,
            serials=traits.readings[0].serials if traits else {},
            versions=versions | (traits.readings[0].traits if traits else {}),
        )
        return Digest(
            node=records.node,
            judged={self._shared(key): list(map(self._lean, found)) for key, found in judged.items() if found},
            hardware=self._shared(
                (machine.model, frozenset(gpu.name for gpu in stock.survey.cards) if stock else None)
            ),
            machine=machine,
            parts={name: part for name, part in parts.items() if part != _NOTHING},
        )

    def _part(self, check: Check[Any], records: NodeRecords) -> Part:
        manifest, part = self._manifest, Part()
        if check.stage == "fabric" and not check.meets_other_nodes and (group := groups.own_group(check, records)):
            part.has_wrong_values = groups.has_wrong_values(group)
            part.findings += map(self._lean, groups.judge_group(manifest, check, group, is_whole=True))
        for each in speeds.timed(manifest, check, records):
            if isinstance(each, Finding):
                part.findings.append(each)
            else:
                part.speeds.append(self._lean_speed(each))
        part.marks = [(voter, self._shared(own)) for voter, own in fingerprints.marks(manifest, check, records)]
        for slot, evidence in records.each_evidence(manifest, check) if check.symptom or check.compare else ():
            if check.symptom:
                model = evidence.gpu.name if evidence.gpu else None
                part.symptoms.append(self._shared((slot, model, check.symptom(evidence))))
            if check.compare:
                part.evidence = replace(evidence, cards={})
        for slot, evidence in records.each_evidence(manifest, check) if check.brief else ():
            assert check.brief
            whose = records.node, records.rank(check, slot), evidence.gpu, records.is_done(check, slot)
            part.ranks.append(Rank(*whose, check.brief(evidence)))
        return part

    def _tells_of_meetings(self, record: Record, own_checks: Sequence[str]) -> bool:
        if not isinstance(record, Result):
            return not isinstance(record, Alive)
        if isinstance(record, Outcome) and record.slot is None:
            return True
        speaks_for_the_node = record.check == node_bandwidth.CHECK.name and record.slot == 0
        return record.round is not None or speaks_for_the_node or record.check in own_checks

    def _bare(self, record: Record) -> Record:
        bare = replace(record, attempt="", node="", stage=self._stage, time=0)
        if isinstance(bare, Reading):
            key = bare.check, bare.slot, bare.round, bytes(bare.data)
            return self._known.setdefault(key, replace(bare, check=self._shared(bare.check), data=bare.data.copy()))  # type: ignore[no-any-return]
        return self._shared(replace(bare, seconds=None)) if isinstance(bare, Outcome) else bare

    def _lean(self, finding: Finding) -> Finding:
        return replace(finding, message=self._shared(finding.message), stage=self._stage)

    def _lean_speed(self, timed: Timed) -> Timed:
        speed, shared = timed.speed, self._shared
        alike = {name: shared(getattr(speed, name)) for name in ("name", "norm", "peers", "settings")}
        each_time = {name: shared(tuple(getattr(speed, name))) for name in ("causes", "excuses", "times")}
        return replace(timed, speed=replace(speed, values=tuple(speed.values), **alike, **each_time))

    def _shared(self, value: H) -> H:
        return self._known.setdefault(value, value)  # type: ignore[no-any-return]


_NOTHING = Part()
