"""Holds each node and GPU against the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._judge import catalogue
from gpu_probe._judge.node import judge_check
from gpu_probe._judge.node_summary import NodeSummary, Summarizer
from gpu_probe._model.check import Check
from gpu_probe._model.comparisons import AcrossNodes, AcrossRanks, Speeds, Symptom
from gpu_probe._model.records import Finding, Manifest, Stage
from gpu_probe._rules.fingerprints import judge_fingerprints
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.outcomes import as_required, blamed_on_software, unless_required
from gpu_probe._rules.speeds import judge_speeds
from gpu_probe._rules.votes import FEWEST_PEERS, is_most


def judge_peers(
    manifest: Manifest, check: Check[Any], nodes: Sequence[NodeSummary], whole_run: bool
) -> Iterator[Finding]:
    """A stage's own verdict is not of the `whole_run`, and has no peers to go by."""
    parts = [node.parts[check.name] for node in nodes if check.name in node.parts]
    yield from judge_fingerprints(check, (each for part in parts for each in part.marks))
    in_groups = [part.has_wrong_values for part in parts if part.has_wrong_values is not None]
    everywhere = is_most(sum(in_groups), len(in_groups))
    yield from (blamed_on_software(finding) if everywhere else finding for part in parts for finding in part.findings)
    on_any_host = [each for part in parts for each in part.speeds if not each.terms.depends_on_host]
    yield from judge_speeds(manifest.config, check, check.stage, on_any_host)
    across_nodes = check.rule(AcrossNodes)
    for members in classes(check, nodes) if across_nodes or check.has_rule(Speeds) else ():
        own = {node.node: node.parts[check.name] for node in members if check.name in node.parts}
        on_this_host = [each for part in own.values() for each in part.speeds if each.terms.depends_on_host]
        yield from judge_speeds(manifest.config, check, check.stage, on_this_host, _strangers(members))
        if across_nodes and (evidence := {node: part.evidence for node, part in own.items() if part.evidence}):
            for finding in _unless_built_so(list(across_nodes.judge(evidence)), members):
                is_gap = finding.status == "skip" and catalogue.code_of(finding).gap
                required = whole_run and is_gap and check.name in manifest.config.require
                yield replace(as_required(finding) if required else finding, check=check.name)


def judge_ranks(manifest: Manifest, check: Check[Any], nodes: Iterable[NodeSummary]) -> Iterator[Finding]:
    """Of one run. The ranks of another trained a model of their own."""
    ranks = [rank for node in nodes if check.name in node.parts for rank in node.parts[check.name].ranks]
    found = list(rule.judge(ranks)) if (rule := check.rule(AcrossRanks)) and ranks else []
    if all(rank.is_done for rank in ranks):  # Else the reason is told elsewhere.
        found = unless_required(manifest, check, found)
    return (replace(finding, check=check.name) for finding in found)


def own_findings(checks: Sequence[Check[Any]], nodes: Sequence[NodeSummary]) -> dict[str, list[Finding]]:
    """By node. A symptom that most GPUs of one model share blames none of them."""
    like_most: dict[str, set[tuple[str, int | None]]] = defaultdict(set)
    for name in (check.name for check in checks if check.has_rule(Symptom)):
        found = [(node.node, *each) for node in nodes if name in node.parts for each in node.parts[name].symptoms]
        models, alike = Counter(each[2] for each in found), Counter(each[2:] for each in found)
        for node, local_rank, model, shown in found:
            if shown and is_most(alike[model, shown], models[model]):
                like_most[node].add((name, local_rank))
    own: dict[str, list[Finding]] = {}
    for summary in nodes:
        own[summary.node], shared = [], like_most.get(summary.node, ())
        for key, findings in summary.judged.items():
            own[summary.node] += map(blamed_on_software, findings) if key in shared else findings
    return own


def judge_alone(manifest: Manifest, stage: Stage, check: Check[Any], records: NodeRecords) -> list[Finding]:
    """What a node can say of one check as soon as it has ended."""
    judged = {
        (check.name, local_rank): judge_check(manifest, stage, records, check, local_rank)
        for local_rank in records.local_ranks(check)
    }
    summary = Summarizer(manifest, stage).of_checks(records, [check], judged)
    among_its_gpus = () if check.has_rule(AcrossNodes) else judge_peers(manifest, check, [summary], whole_run=False)
    return [*own_findings([check], [summary])[records.node], *judge_ranks(manifest, check, [summary]), *among_its_gpus]


def classes(check: Check[Any], nodes: Sequence[NodeSummary]) -> list[list[NodeSummary]]:
    """Groups nodes by machine model and GPU model.

    One or two nodes are too few to be each other's peers, and join the largest class that has the same parts.
    A node that is still alone stays with the largest class of its machine model.
    """
    by_hardware = defaultdict(list)
    for node in nodes:
        by_hardware[node.hardware].append(node)
    found: list[list[NodeSummary]] = []
    for (machine, models), members in sorted(by_hardware.items(), key=lambda item: -len(item[1])):
        hosts: list[list[NodeSummary]] = []
        if len(members) < FEWEST_PEERS:
            hosts += (own for own in found if own[0].hardware[1] == models and _are_alike(check, members[0], own[0]))
        if len(members) == 1:
            hosts += (own for own in found if own[0].hardware[0] == machine and len(own) > 1)
        if hosts:
            hosts[0] += members
        else:
            found.append(members)
    return found


def _are_alike(check: Check[Any], *pair: NodeSummary) -> bool:
    one, other = (node.parts[check.name].evidence if check.name in node.parts else None for node in pair)
    are_alike = rule.are_alike if (rule := check.rule(AcrossNodes)) else None
    return not (are_alike and one and other) or are_alike(one, other)


def _unless_built_so(findings: Sequence[Finding], members: Sequence[NodeSummary]) -> Iterator[Finding]:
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


def _strangers(members: Sequence[NodeSummary]) -> set[str]:
    """The nodes whose peers are mostly of another machine model."""
    machines = Counter(node.hardware[0] for node in members)
    few = {machine for machine, count in machines.items() if count < FEWEST_PEERS and len(machines) > 1}
    return {node.node for node in members if node.hardware[0] in few}
