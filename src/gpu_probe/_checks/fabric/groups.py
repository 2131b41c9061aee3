"""Judges the ranks of one process group. It names the rank that caused a wrong value or a stall, not its victims."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.fabric import collectives, framework
from gpu_probe._checks.fabric.senders import faulty_ranks
from gpu_probe._model import part_names
from gpu_probe._model.check import Check, GroupCheck
from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.records import Finding, Manifest, Outcome, Reading
from gpu_probe._model.task import Evidence
from gpu_probe._model.traffic import Traffic, wrong_value_in
from gpu_probe._rules import node_groups, validity
from gpu_probe._rules.error_causes import BY_CAUSE
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.outcomes import (
    SECONDARY_FAILURE,
    blamed_on_software,
    failed_nodes,
    is_secondary_failure,
    judge_outcome,
    unless_required,
)
from gpu_probe._rules.votes import is_most

_NARROW_DOWN = (
    "Read the stack traces in the records and the fabric logs in the run folder, and run again on fewer ranks."
)
_OTHER_TORCH = "Try another build of torch, and report this to gpu-probe's maintainers."

_FRAMEWORK_WRONG = Code(
    "framework.wrong-values",
    "A feature of torch gave a wrong result, but plain collectives did not.",
    _OTHER_TORCH,
)
WRONG_VALUES = Code("group.wrong-values", "Wrong values passed between ranks.", RETEST)
_STALLED = Code(
    "group.stalled",
    "A group of ranks did not finish, and the records do not show which rank is the cause.",
    _NARROW_DOWN,
    is_timed=True,
    is_cut_short=True,
)


class RankResult(msgspec.Struct, frozen=True, gc=False):
    """The result of one process in a check."""

    records: NodeRecords
    local_rank: int | None
    seen: Sequence[Traffic]
    example: str | None
    """An example of a wrong value, if there was one."""
    outcome: Outcome | None
    flaw: Finding | None
    """An error for an impossible or missing reading. The process then neither passes nor blames a link."""

    @classmethod
    def of(
        cls,
        records: NodeRecords,
        check: GroupCheck[Any],
        local_rank: int | None,
        readings: Sequence[Reading],
        outcome: Outcome | None,
    ) -> "RankResult":
        seen, flaw = validity.decoded_or_salvaged(readings, Traffic)
        is_done = outcome and outcome.state == "done"
        if (
            is_done
            and not flaw
            and check.is_complete
            and not check.is_complete(seen, local_rank or 0, records.devices.local_size)
        ):
            flaw = validity.MISSING("error", "Some of the rank's results are not recorded.")
        return cls(records, local_rank, seen, wrong_value_in(seen), outcome, flaw)

    @property
    def state(self) -> str | None:
        return self.outcome.state if self.outcome else None

    @property
    def root_problem(self) -> Finding | None:
        """The rank's own problem, or None if it had none or only waited for another rank."""
        problem = self.flaw
        if self.outcome and self.state not in ("done", "skipped") and not is_secondary_failure(self.outcome):
            problem = judge_outcome(self.outcome)
        return problem and replace(problem, node=self.records.node, gpu=self.records.gpu(self.local_rank))


Group = Mapping[int, RankResult]
"""The results of a process group, keyed by rank."""


def local_group(check: GroupCheck[Any], records: NodeRecords) -> Group:
    keys = ((check.name, local_rank) for local_rank in records.local_ranks(check))
    return {
        key[1] or 0: RankResult.of(records, check, key[1], records.readings[key], records.outcomes.get(key))
        for key in keys
    }


def judge_group(manifest: Manifest, check: GroupCheck[Any], group: Group, is_whole: bool) -> list[Finding]:
    """Judges one process group. If `is_whole` is False, the group lost a node, which another finding names."""
    nodes, parts = _nodes(group), list(group.values())
    findings = [*judge_causes(check, group)]
    if secondary_failures := [part.outcome for part in parts if part.outcome and is_secondary_failure(part.outcome)]:
        if any(part.root_problem for part in parts) or not is_whole or not all(part.outcome for part in parts):
            findings += (SECONDARY_FAILURE("skip", node=n) for n in nodes)
        else:
            findings.append(_stall(check, secondary_failures, nodes))
    elif skipped := next((part.outcome for part in parts if part.state == "skipped"), None):
        # With all of the run's nodes present, the check would have had enough ranks.
        is_short = check.is_multi_node and len(nodes) < len(manifest.nodes)
        findings += (
            replace(SECONDARY_FAILURE("skip") if is_short else judge_outcome(skipped), node=node) for node in nodes
        )
    elif not findings and 0 in group and all(part.state == "done" for part in parts):
        findings += _judge_finished(manifest, check, group)
    elif len(nodes) > 1 and (not is_whole or any(part.root_problem for part in parts)):
        causes = failed_nodes(findings)
        findings += (SECONDARY_FAILURE("skip", node=node) for node in nodes if node not in causes)
    return [replace(finding, check=check.name) for finding in unless_required(manifest, check, findings)]


def _judge_finished(manifest: Manifest, check: GroupCheck[Any], group: Group) -> Iterator[Finding]:
    """Judges a group in which all ranks finished. Each node gets its own pass, for the GPUs that its ranks used."""
    first, members = group[0], {part.records.node: part.records for part in group.values()}
    config = node_groups.config_of(manifest.config, first.records.node)
    evidence = Evidence(first.seen, config, first.records.devices.gpus, cpus=first.records.cpus)
    if check.gpu_sets and first.records.inventory:
        evidence = replace(evidence, gpu_inventory=first.records.inventory.gpu_inventory)
    for finding in check.judge(evidence) if first.seen else [validity.MISSING("error")]:
        if finding.is_alarm:
            yield _for_nodes(finding, tuple(members))
        else:
            for node, records in members.items():
                is_result = finding.status == "pass" and not finding.parts and not finding.speed
                yield replace(finding, node=node, parts=parts_used(check, records) if is_result else finding.parts)


def parts_used(check: Check[Any], records: NodeRecords) -> tuple[str, ...]:
    return part_names.of_gpus(check.part_kind, records.devices.gpus[: records.devices.local_size])


def judge_causes(check: GroupCheck[Any], group: Group) -> Iterator[Finding]:
    """Yields the wrong values and the ranks' own problems, which count even if the group is run again."""
    yield from _wrong_values(check, group) if has_wrong_values(group) else ()
    for rank, part in group.items():
        if problem := part.root_problem:
            yield replace(problem, check=check.name, rank=None if part.local_rank is None else rank)


def has_wrong_values(group: Group) -> bool:
    return any(part.example for part in group.values())


def has_wrong_collectives(records: NodeRecords) -> bool:
    """Whether plain collectives gave wrong values within the node. Its partners would then see wrong values too."""
    return has_wrong_values(local_group(collectives.CHECK, records))


def ends_the_stage(check: GroupCheck[Any], records: NodeRecords) -> bool:
    """If plain collectives do not finish within the node, every further check would only wait for its timeout."""
    return check is collectives.CHECK and any(result.state != "done" for result in local_group(check, records).values())


def _wrong_transfers(group: Group) -> set[tuple[int, int]]:
    seen = [(rank, traffic) for rank, part in group.items() for traffic in part.seen]
    copies = {(copy.source, copy.target) for _, traffic in seen for copy in traffic.copies if copy.example}
    return copies | {(sender, rank) for rank, traffic in seen for sender in traffic.senders}


def _wrong_values(check: GroupCheck[Any], group: Group) -> Iterator[Finding]:
    nodes, first = _nodes(group), next(iter(group.values()))
    example = next(part.example for part in group.values() if part.example)
    plain = local_group(collectives.CHECK, first.records) if len(nodes) == 1 else {}
    if check is framework.CHECK and not has_wrong_values(plain):
        message = f"A torch feature gave a wrong result, but plain collectives did not: {example}."
        yield _FRAMEWORK_WRONG("error", message, check=check.name, node=nodes[0])
        return
    named, suspects = faulty_ranks(_wrong_transfers(group) | _wrong_transfers(plain))
    fail = WRONG_VALUES("fail", check=check.name, value=max(1, _count(group)), unit="wrong results", limit=0)
    fail = replace(fail, source="what each rank works out by itself")
    for rank in sorted(named):
        part, local_rank = (
            (group[rank], group[rank].local_rank) if rank in group and first.local_rank is not None else (first, rank)
        )
        message = f"Data that this rank sends or receives is corrupted: {example}."
        finding = replace(fail, message=message, node=part.records.node, gpu=part.records.gpu(local_rank), rank=rank)
        if rank not in group and len(nodes) > 1:
            suspects.add(rank)
        else:
            yield blamed_on_software(finding) if is_most(len(named), len(group)) else finding
    if suspects or not named:
        which = f"ranks {', '.join(map(str, sorted(suspects)[:8]))}" if suspects else "the ranks"
        among = _nodes({rank: group[rank] for rank in suspects if rank in group}) or nodes
        message = f"Wrong values passed between {which}, and no single rank is the clear cause: {example}."
        yield replace(fail, message=message, suspects=among)


def _count(group: Group) -> int:
    return sum(e.wrong + sum(bool(copy.example) for copy in e.copies) for part in group.values() for e in part.seen)


def _stall(check: GroupCheck[Any], secondary_failures: Sequence[Outcome], nodes: tuple[str, ...]) -> Finding:
    first = min(secondary_failures, key=lambda outcome: (outcome.cause not in BY_CAUSE, outcome.state == "cancelled"))
    message = f"The group did not finish, and the records do not show which rank is the cause: {first.description}."
    known = BY_CAUSE.get(first.cause or "")
    action = known.action if known else _OTHER_TORCH if check is framework.CHECK else None
    return _for_nodes(_STALLED("error", message, action), nodes)


def _for_nodes(finding: Finding, nodes: tuple[str, ...]) -> Finding:
    return replace(finding, node=nodes[0]) if len(nodes) == 1 else replace(finding, suspects=nodes)


def _nodes(group: Group) -> tuple[str, ...]:
    return tuple(dict.fromkeys(part.records.node for part in group.values()))
