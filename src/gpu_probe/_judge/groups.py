"""Judges ranks that ran a check together: names the one behind a wrong value or a stall, and not its victims."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe import _parts
from gpu_probe._checks import collectives, framework, validity
from gpu_probe._checks.causes import BY_CAUSE
from gpu_probe._checks.spec import HELD_UP, RETEST, Check, Evidence
from gpu_probe._codes import Code
from gpu_probe._fabric.senders import culprits
from gpu_probe._judge.collective import is_stranded
from gpu_probe._judge.node import judge_outcome, on_the_software, troubled, unless_required
from gpu_probe._judge.records import NodeRecords
from gpu_probe._limits import is_most
from gpu_probe._records import BETWEEN_PIECES, Finding, Manifest, Outcome, Reading, decoded
from gpu_probe._traffic import Traffic

_NARROW_DOWN = "Read the stacks in the records and the fabric logs in the run folder, and run again on fewer ranks."
_OTHER_TORCH = "Try another build of torch, and tell gpu-probe's maintainers."

_FRAMEWORK_WRONG = Code(
    "framework.wrong-values",
    "A feature of torch gave a wrong result, which plain collectives do not bear out.",
    _OTHER_TORCH,
)
_WRONG_VALUES = Code("group.wrong-values", "Wrong values passed between ranks.", RETEST)
_STALLED = Code(
    "group.stalled",
    "A group of ranks did not finish, and the records do not show which rank is the cause.",
    _NARROW_DOWN,
)


class Part(msgspec.Struct, frozen=True, gc=False):
    """One process's share in a check."""

    records: NodeRecords
    slot: int | None
    seen: Sequence[Traffic]
    example: str | None
    """Of a wrong value."""
    outcome: Outcome | None
    flaw: Finding | None
    """A reading that is impossible or missing. The process then proves nothing, and blames no link."""

    @classmethod
    def of(
        cls,
        records: NodeRecords,
        check: Check[Any],
        slot: int | None,
        readings: Sequence[Reading],
        outcome: Outcome | None,
    ) -> "Part":
        pieces = BETWEEN_PIECES.join([reading.data for reading in readings])
        seen, example, flaw = _traffic(pieces)
        is_done = outcome and outcome.state == "done"
        if is_done and not flaw and check.has_all and not check.has_all(seen, slot or 0, records.devices.slots):
            flaw = validity.MISSING("error", "Some of the rank's results are not recorded.")
        return cls(records, slot, seen, example, outcome, flaw)

    @property
    def state(self) -> str | None:
        return self.outcome.state if self.outcome else None

    @property
    def own_problem(self) -> Finding | None:
        """As opposed to having waited for another."""
        problem = self.flaw
        if self.outcome and self.state not in ("done", "skipped") and not is_stranded(self.outcome):
            problem = judge_outcome(self.outcome)
        return problem and replace(problem, node=self.records.node, gpu=self.records.gpu(self.slot))


@functools.lru_cache(maxsize=256)
def _traffic(pieces: bytes) -> tuple[Sequence[Traffic], str | None, Finding | None]:
    """Most ranks of a fleet store the very same."""
    stored, flaw = pieces.split(BETWEEN_PIECES) if pieces else [], None
    try:
        seen = [decoded(piece, Traffic) for piece in stored]
    except msgspec.ValidationError as error:
        seen, flaw = validity.salvaged(stored, Traffic), validity.out_of_bounds(error)
    examples = (found for each in seen for found in (each.example, *(copy.example for copy in each.copies)))
    unnamed = "no example is recorded" if any(each.wrong or each.senders for each in seen) else None
    return seen, next(filter(None, examples), unnamed), flaw


Group = Mapping[int, Part]
"""By rank."""


def own_group(check: Check[Any], records: NodeRecords) -> Group:
    keys = ((check.name, slot) for slot in records.slots(check))
    return {
        key[1] or 0: Part.of(records, check, key[1], records.readings[key], records.outcomes.get(key)) for key in keys
    }


def judge_group(manifest: Manifest, check: Check[Any], group: Group, is_whole: bool) -> list[Finding]:
    """A group that is not whole has lost a node, which is named elsewhere."""
    nodes, parts = _nodes(group), list(group.values())
    findings = [*judge_causes(check, group)]
    if stranded := [part.outcome for part in parts if part.outcome and is_stranded(part.outcome)]:
        if any(part.own_problem for part in parts) or not is_whole or not all(part.outcome for part in parts):
            findings += (HELD_UP("skip", node=n) for n in nodes)
        else:
            findings.append(_stall(check, stranded, nodes))
    elif skipped := next((part.outcome for part in parts if part.state == "skipped"), None):
        # With all the run's nodes there, it would have had enough ranks.
        is_short = check.meets_other_nodes and len(nodes) < len(manifest.nodes)
        findings += (replace(HELD_UP("skip") if is_short else judge_outcome(skipped), node=node) for node in nodes)
    elif not findings and 0 in group and all(part.state == "done" for part in parts):
        findings += _judge_finished(manifest, check, group)
    elif len(nodes) > 1 and (not is_whole or any(part.own_problem for part in parts)):
        causes = troubled(findings)
        findings += (HELD_UP("skip", node=node) for node in nodes if node not in causes)
    return [replace(finding, check=check.name) for finding in unless_required(manifest, check, findings)]


def _judge_finished(manifest: Manifest, check: Check[Any], group: Group) -> Iterator[Finding]:
    """A pass is each node's, for the GPUs that its ranks ran on."""
    first, members = group[0], {part.records.node: part.records for part in group.values()}
    evidence = Evidence(first.seen, manifest.config, first.records.devices.gpus, cpus=first.records.cpus)
    if check.scope == "between-gpus" and first.records.inventory:
        evidence = replace(evidence, survey=first.records.inventory.survey)
    for finding in check.judge(evidence) if first.seen else [validity.MISSING("error")]:
        if finding.is_alarm:
            yield _of_all(finding, tuple(members))
        else:
            for node, records in members.items():
                is_result = finding.status == "pass" and not finding.parts and not finding.speed
                yield replace(finding, node=node, parts=parts_used(check, records) if is_result else finding.parts)


def parts_used(check: Check[Any], records: NodeRecords) -> tuple[str, ...]:
    return _parts.of_gpus(check.part_kind, records.devices.gpus[: records.devices.slots])


def judge_causes(check: Check[Any], group: Group) -> Iterator[Finding]:
    """What counts even where the group is tried again."""
    yield from _wrong_values(check, group) if has_wrong_values(group) else ()
    for rank, part in group.items():
        if problem := part.own_problem:
            yield replace(problem, check=check.name, rank=None if part.slot is None else rank)


def has_wrong_values(group: Group) -> bool:
    return any(part.example for part in group.values())


def _wrong_ways(group: Group) -> set[tuple[int, int]]:
    seen = [(rank, each) for rank, part in group.items() for each in part.seen]
    copies = {(copy.source, copy.target) for _, each in seen for copy in each.copies if copy.example}
    return copies | {(sender, rank) for rank, each in seen for sender in each.senders}


def _wrong_values(check: Check[Any], group: Group) -> Iterator[Finding]:
    nodes, first = _nodes(group), next(iter(group.values()))
    example = next(part.example for part in group.values() if part.example)
    plain = own_group(collectives.CHECK, first.records) if len(nodes) == 1 else {}
    if check is framework.CHECK and not has_wrong_values(plain):
        message = f"A wrong result, which plain collectives do not bear out: {example}."
        yield _FRAMEWORK_WRONG("error", message, check=check.name, node=nodes[0])
        return
    named, suspects = culprits(_wrong_ways(group) | _wrong_ways(plain))
    fail = _WRONG_VALUES("fail", check=check.name, value=max(1, _count(group)), unit="wrong results", limit=0)
    fail = replace(fail, source="what each rank works out by itself")
    for rank in sorted(named):
        part, slot = (group[rank], group[rank].slot) if rank in group and first.slot is not None else (first, rank)
        message = f"What this rank sends or receives arrives wrong: {example}."
        found = replace(fail, message=message, node=part.records.node, gpu=part.records.gpu(slot), rank=rank)
        if rank not in group and len(nodes) > 1:
            suspects.add(rank)
        else:
            yield on_the_software(found) if is_most(len(named), len(group)) else found
    if suspects or not named:
        which = f"ranks {', '.join(map(str, sorted(suspects)[:8]))}" if suspects else "the ranks"
        among = _nodes({rank: group[rank] for rank in suspects if rank in group}) or nodes
        message = f"Wrong values passed between {which}, and no single one stands out: {example}."
        yield replace(fail, message=message, suspects=among)


def _count(group: Group) -> int:
    return sum(e.wrong + sum(bool(copy.example) for copy in e.copies) for part in group.values() for e in part.seen)


def _stall(check: Check[Any], stranded: Sequence[Outcome], nodes: tuple[str, ...]) -> Finding:
    first = min(stranded, key=lambda outcome: (outcome.cause not in BY_CAUSE, outcome.state == "cancelled"))
    message = f"The group did not finish, and the records do not show which rank is the cause: {first.description}."
    known = BY_CAUSE.get(first.cause or "")
    action = known.action if known else _OTHER_TORCH if check is framework.CHECK else None
    return _of_all(_STALLED("error", message, action), nodes)


def _of_all(finding: Finding, nodes: tuple[str, ...]) -> Finding:
    return replace(finding, node=nodes[0]) if len(nodes) == 1 else replace(finding, suspects=nodes)


def _nodes(group: Group) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.records.node for part in group.values()))
