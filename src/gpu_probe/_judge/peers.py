"""Holds each node and GPU against the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks.spec import Check
from gpu_probe._judge.digest import Digest, Digester
from gpu_probe._judge.fingerprints import judge_fingerprints
from gpu_probe._judge.node import as_required, judge_check, on_the_software, unless_required
from gpu_probe._judge.records import NodeRecords
from gpu_probe._judge.speeds import judge_speeds
from gpu_probe._limits import is_most
from gpu_probe._records import Finding, Manifest, Stage


def judge_peers(manifest: Manifest, check: Check[Any], nodes: Sequence[Digest], whole_run: bool) -> Iterator[Finding]:
    """A stage's own verdict is not of the `whole_run`, and has no peers to go by."""
    parts = [node.parts[check.name] for node in nodes if check.name in node.parts]
    yield from judge_fingerprints(check, (each for part in parts for each in part.marks))
    in_groups = [part.has_wrong_values for part in parts if part.has_wrong_values is not None]
    everywhere = is_most(sum(in_groups), len(in_groups))
    yield from (on_the_software(finding) if everywhere else finding for part in parts for finding in part.findings)
    for members in classes(nodes) if check.compare or check.speeds else ():
        own = {node.node: node.parts[check.name] for node in members if check.name in node.parts}
        yield from judge_speeds(manifest.config, check, check.stage, [s for part in own.values() for s in part.speeds])
        if check.compare and (evidence := {node: part.evidence for node, part in own.items() if part.evidence}):
            for finding in check.compare(evidence):
                required = whole_run and finding.status == "skip" and check.name in manifest.config.require
                yield replace(as_required(finding) if required else finding, check=check.name)


def judge_ranks(manifest: Manifest, check: Check[Any], nodes: Iterable[Digest]) -> Iterator[Finding]:
    """Of one run. The ranks of another trained a model of their own."""
    ranks = [rank for node in nodes if check.name in node.parts for rank in node.parts[check.name].ranks]
    found = list(check.together(ranks)) if check.together and ranks else []
    if all(rank.is_done for rank in ranks):  # Else the reason is told elsewhere.
        found = unless_required(manifest, check, found)
    return (replace(finding, check=check.name) for finding in found)


def own_findings(checks: Sequence[Check[Any]], nodes: Sequence[Digest]) -> dict[str, list[Finding]]:
    """By node. A symptom that most GPUs of one model share blames none of them."""
    like_most: dict[str, set[tuple[str, int | None]]] = defaultdict(set)
    for name in (check.name for check in checks if check.symptom):
        found = [(node.node, *each) for node in nodes if name in node.parts for each in node.parts[name].symptoms]
        models, alike = Counter(each[2] for each in found), Counter(each[2:] for each in found)
        for node, slot, model, shown in found:
            if shown and is_most(alike[model, shown], models[model]):
                like_most[node].add((name, slot))
    own: dict[str, list[Finding]] = {}
    for digest in nodes:
        own[digest.node], shared = [], like_most.get(digest.node, ())
        for key, findings in digest.judged.items():
            own[digest.node] += map(on_the_software, findings) if key in shared else findings
    return own


def judge_alone(manifest: Manifest, stage: Stage, check: Check[Any], records: NodeRecords) -> list[Finding]:
    """What a node can say of one check as soon as it has ended."""
    judged = {(check.name, slot): judge_check(manifest, stage, records, check, slot) for slot in records.slots(check)}
    digest = Digester(manifest, stage).of_checks(records, [check], judged)
    among_its_gpus = () if check.compare else judge_peers(manifest, check, [digest], whole_run=False)
    return [*own_findings([check], [digest])[records.node], *judge_ranks(manifest, check, [digest]), *among_its_gpus]


def classes(nodes: Sequence[Digest]) -> Iterator[list[Digest]]:
    """By machine model and GPU model. A node alone with its GPU model stays with its machine's largest class."""
    machines: dict[str, dict[object, list[Digest]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        machine, models = node.hardware
        machines[machine][models].append(node)
    for by_model in machines.values():
        largest, *others = sorted(by_model.values(), key=len, reverse=True)
        yield [*largest, *(members[0] for members in others if len(members) == 1 and len(largest) > 1)]
        yield from (members for members in others if len(members) > 1 or len(largest) == 1)
