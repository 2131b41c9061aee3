"""Holds each node and GPU against the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks.spec import Check
from gpu_probe._judge import catalogue
from gpu_probe._judge.digest import Digest, Digester
from gpu_probe._judge.fingerprints import judge_fingerprints
from gpu_probe._judge.node import as_required, judge_check, on_the_software, unless_required
from gpu_probe._judge.records import NodeRecords
from gpu_probe._judge.speeds import judge_speeds
from gpu_probe._limits import FEWEST_PEERS, is_most
from gpu_probe._records import Finding, Manifest, Stage


def judge_peers(manifest: Manifest, check: Check[Any], nodes: Sequence[Digest], whole_run: bool) -> Iterator[Finding]:
    """A stage's own verdict is not of the `whole_run`, and has no peers to go by."""
    parts = [node.parts[check.name] for node in nodes if check.name in node.parts]
    yield from judge_fingerprints(check, (each for part in parts for each in part.marks))
    in_groups = [part.has_wrong_values for part in parts if part.has_wrong_values is not None]
    everywhere = is_most(sum(in_groups), len(in_groups))
    yield from (on_the_software(finding) if everywhere else finding for part in parts for finding in part.findings)
    on_any_host = [each for part in parts for each in part.speeds if not each.terms.depends_on_host]
    yield from judge_speeds(manifest.config, check, check.stage, on_any_host)
    for members in classes(check, nodes) if check.compare or check.speeds else ():
        own = {node.node: node.parts[check.name] for node in members if check.name in node.parts}
        on_this_host = [each for part in own.values() for each in part.speeds if each.terms.depends_on_host]
        yield from judge_speeds(manifest.config, check, check.stage, on_this_host, _strangers(members))
        if check.compare and (evidence := {node: part.evidence for node, part in own.items() if part.evidence}):
            for finding in _unless_built_so(list(check.compare(evidence)), members):
                is_gap = finding.status == "skip" and catalogue.code_of(finding).gap
                required = whole_run and is_gap and check.name in manifest.config.require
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


def classes(check: Check[Any], nodes: Sequence[Digest]) -> list[list[Digest]]:
    """Groups nodes by machine model and GPU model.

    One or two nodes are too few to be each other's peers, and join the largest class that has the same parts.
    A node that is still alone stays with the largest class of its machine model.
    """
    by_hardware = defaultdict(list)
    for node in nodes:
        by_hardware[node.hardware].append(node)
    found: list[list[Digest]] = []
    for (machine, models), members in sorted(by_hardware.items(), key=lambda item: -len(item[1])):
        hosts: list[list[Digest]] = []
        if len(members) < FEWEST_PEERS:
            hosts += (own for own in found if own[0].hardware[1] == models and _are_alike(check, members[0], own[0]))
        if len(members) == 1:
            hosts += (own for own in found if own[0].hardware[0] == machine and len(own) > 1)
        if hosts:
            hosts[0] += members
        else:
            found.append(members)
    return found


def _are_alike(check: Check[Any], *pair: Digest) -> bool:
    one, other = (node.parts[check.name].evidence if check.name in node.parts else None for node in pair)
    return not (check.are_alike and one and other) or check.are_alike(one, other)


def _unless_built_so(findings: Sequence[Finding], members: Sequence[Digest]) -> Iterator[Finding]:
    """Where the only two nodes of a machine model differ alike from another model, that is only a warning."""
    strangers = _strangers(members)
    machines = {node.node: node.hardware[0] for node in members if node.node in strangers}
    alike = Counter((machines[f.node], f.code, f.parts) for f in findings if f.node in machines and f.node)
    for f in findings:
        if f.status == "fail" and alike[machines.get(f.node or "", ""), f.code, f.parts] > 1 and f.node in machines:
            message = f"{f.message} The other node of its machine model is the same, so it may be built that way."
            yield replace(f, status="warn", message=message)
        else:
            yield f


def _strangers(members: Sequence[Digest]) -> set[str]:
    """The nodes whose peers are mostly of another machine model."""
    machines = Counter(node.hardware[0] for node in members)
    few = {machine for machine, count in machines.items() if count < FEWEST_PEERS and len(machines) > 1}
    return {node.node for node in members if node.hardware[0] in few}
