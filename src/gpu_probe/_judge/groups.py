"""Judges ranks that ran a check together: names the one behind a wrong value or a stall, and not its victims."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe._checks import collectives, framework
from gpu_probe._checks.causes import from_error
from gpu_probe._checks.spec import HELD_UP, RETEST, Check, Evidence
from gpu_probe._fabric.senders import culprits
from gpu_probe._judge.collective import is_stranded
from gpu_probe._judge.node import judge_outcome, on_the_software, senseless, unless_required
from gpu_probe._judge.records import NodeRecords
from gpu_probe._limits import is_most
from gpu_probe._records import BETWEEN_PIECES, Finding, Manifest, Outcome, Reading, decoded
from gpu_probe._traffic import Traffic

_NARROW_DOWN = "Read the stacks in the records and the fabric logs in the run folder, and run again on fewer ranks."
_OTHER_TORCH = "Try another build of torch, and tell gpu-probe's maintainers."


class Part(msgspec.Struct, frozen=True, gc=False):
    """One process's share in a check."""

    records: NodeRecords
    slot: int | None
    seen: Sequence[Traffic]
    example: str | None
    """Of a wrong value."""
    outcome: Outcome | None

    @classmethod
    def of(cls, records: NodeRecords, slot: int | None, readings: Sequence[Reading], outcome: Outcome | None) -> "Part":
        try:
            return cls(records, slot, *_traffic(BETWEEN_PIECES.join([reading.data for reading in readings])), outcome)
        except msgspec.ValidationError as error:
            why = senseless(error)
            blocked = Outcome(check="", state="blocked", detail=why.message, action=why.action)
            return cls(records, slot, [], None, blocked)

    @property
    def state(self) -> str | None:
        return self.outcome.state if self.outcome else None

    @property
    def own_problem(self) -> Finding | None:
        """As opposed to having waited for another."""
        if not self.outcome or self.state in ("done", "skipped") or is_stranded(self.outcome):
            return None
        return replace(judge_outcome(self.outcome), node=self.records.node, gpu=self.records.gpu(self.slot))


@functools.lru_cache(maxsize=256)
def _traffic(pieces: bytes) -> tuple[Sequence[Traffic], str | None]:
    """Most ranks of a fleet store the very same."""
    seen = [decoded(piece, Traffic) for piece in pieces.split(BETWEEN_PIECES)] if pieces else []
    examples = (found for each in seen for found in (each.example, *(copy.example for copy in each.copies)))
    return seen, next(filter(None, examples), None)


Group = Mapping[int, Part]
"""By rank."""


def own_group(check: Check[Any], records: NodeRecords) -> Group:
    return {
        slot or 0: Part.of(records, slot, records.readings[check.name, slot], records.outcomes.get((check.name, slot)))
        for slot in records.slots(check)
    }


def judge_group(manifest: Manifest, check: Check[Any], group: Group, is_whole: bool) -> list[Finding]:
    """A group that is not whole has lost a node, which is named elsewhere."""
    nodes, parts = _nodes(group), list(group.values())
    findings = [*judge_causes(check, group)]
    if stranded := [part.outcome for part in parts if part.outcome and is_stranded(part.outcome)]:
        if any(part.own_problem for part in parts) or not is_whole or not all(part.outcome for part in parts):
            findings += (Finding("skip", HELD_UP, node=n) for n in nodes)
        else:
            findings.append(_stall(check, stranded, nodes))
    elif skipped := next((part.outcome for part in parts if part.state == "skipped"), None):
        findings += (replace(judge_outcome(skipped), node=node) for node in nodes)
    elif not findings and 0 in group and all(part.state == "done" for part in parts):
        first = group[0]
        evidence = Evidence(first.seen, manifest.config, first.records.devices.gpus)
        told = (
            check.judge(evidence) if first.seen else [Finding("error", "The check ended with no result.", "Run again.")]
        )
        for finding in told:
            for_each = finding.status in ("pass", "skip")
            findings += [replace(finding, node=node) for node in nodes] if for_each else [_of_all(finding, nodes)]
    return [replace(finding, check=check.name) for finding in unless_required(manifest, check, findings)]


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
        yield Finding("error", message, _OTHER_TORCH, check.name, node=nodes[0])
        return
    named, suspects = culprits(_wrong_ways(group) | _wrong_ways(plain))
    fail = Finding("fail", "", RETEST, check.name, value=max(1, _count(group)), unit="wrong results", limit=0)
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
    first = next((outcome for outcome in stranded if outcome.state != "cancelled"), stranded[0])
    message = (
        f"The group did not finish, and the records do not show which rank is the cause: {first.detail.rstrip('.')}."
    )
    action = from_error(first.detail, _OTHER_TORCH if check is framework.CHECK else _NARROW_DOWN).action
    return _of_all(Finding("error", message, action), nodes)


def _of_all(finding: Finding, nodes: tuple[str, ...]) -> Finding:
    return replace(finding, node=nodes[0]) if len(nodes) == 1 else replace(finding, suspects=nodes)


def _nodes(group: Group) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.records.node for part in group.values()))
