"""Holds each node and GPU against the others."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks.spec import Check
from gpu_probe._judge.fingerprints import judge_fingerprints
from gpu_probe._judge.groups import judge_own_groups
from gpu_probe._judge.node import NodeRecords, as_required
from gpu_probe._judge.speeds import judge_speeds
from gpu_probe._limits import is_most
from gpu_probe._records import Finding, Manifest


def judge_peers(manifest: Manifest, check: Check[Any], nodes: Sequence[NodeRecords]) -> Iterator[Finding]:
    whole_run = len(nodes) == len(manifest.nodes)  # A stage's own verdict has no peers to go by.
    yield from judge_fingerprints(manifest, check, nodes)
    if check.stage == "fabric" and not check.meets_other_nodes:
        yield from judge_own_groups(manifest, check, nodes)
    for members in classes(nodes) if check.compare or check.speeds else ():
        yield from judge_speeds(manifest, check, members)
        if check.compare and (evidence := {r.node: e for r in members for _, e in r.each_evidence(manifest, check)}):
            for finding in check.compare(evidence):
                required = whole_run and finding.status == "skip" and check.name in manifest.config.require
                yield replace(as_required(finding) if required else finding, check=check.name)


def note_shared_symptoms(manifest: Manifest, check: Check[Any], nodes: Sequence[NodeRecords]) -> None:
    """Among GPUs of one model. Comes before the nodes' own judging, which it changes."""
    if symptom := check.symptom:
        found = [
            (records, slot, evidence.gpu and evidence.gpu.name, symptom(evidence))
            for records in nodes
            for slot, evidence in records.each_evidence(manifest, check)
        ]
        models, alike = Counter(each[2] for each in found), Counter(each[2:] for each in found)
        for records, slot, model, shown in found:
            if shown and is_most(alike[model, shown], models[model]):
                records.like_most.add((check.name, slot))


def classes(nodes: Sequence[NodeRecords]) -> Iterator[list[NodeRecords]]:
    """By machine model and GPU model. A node alone with its GPU model stays with its machine's largest class."""
    machines: dict[str, dict[object, list[NodeRecords]]] = defaultdict(lambda: defaultdict(list))
    for records in nodes:
        stock = records.inventory
        models = frozenset(gpu.name for gpu in stock.survey.cards) if stock else None
        machines[stock.machine if stock else ""][models].append(records)
    for by_model in machines.values():
        largest, *others = sorted(by_model.values(), key=len, reverse=True)
        yield [*largest, *(members[0] for members in others if len(members) == 1 and len(largest) > 1)]
        yield from (members for members in others if len(members) > 1 or len(largest) == 1)
