"""Puts into findings what the rounds of pairs show: the node, rail, path or switch at fault, or the suspects."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpu_probe._checks import links, seated
from gpu_probe._checks.causes import from_error
from gpu_probe._checks.spec import CPUS_PER_GPU, RETEST
from gpu_probe._fabric import grading
from gpu_probe._fabric.inference import Fault, is_widespread
from gpu_probe._formats.slurm import fold_hosts
from gpu_probe._judge import rails
from gpu_probe._judge.node import on_the_software, troubled
from gpu_probe._judge.rounds import PATHS, Rounds
from gpu_probe._judge.speeds import rounded
from gpu_probe._limits import FEWEST_PEERS, is_most
from gpu_probe._records import Finding, Purpose, Status
from gpu_probe._traffic import timing_of

_FAR_TOO_SLOW = 0.5
_ACTIONS = {
    "node": "Exclude the node, and check the adapter, its cable, the switch port and the node's firewall.",
    "switch": "Check the switch, its uplinks and their error counts, then test its nodes again.",
    "path": "Both work with other nodes: check the route between them, and firewall rules that name them.",
    "passing": "Run again. If it comes back, check the ports and the route between these nodes.",
    "uneven": "Check the switches' uplinks. If the network is built so, give Slurm its topology.conf.",
    "undecided": "Run again with proven nodes. If none can connect, check firewalls and NCCL_SOCKET_IFNAME.",
}
_NVLINK_ACTION = "Check the NVLinks, the cable cartridge, the switch trays and that nvidia-imex runs on each node."


def judge_links(known: Rounds) -> list[Finding]:
    findings = [problem for part in known.rail_problems() if (problem := part.own_problem)]
    for path in PATHS:
        alike, faults = defaultdict(list), known.diagnoses[path].faults
        for fault in faults:
            merges = fault.kind == "uneven" or (fault.kind == "undecided" and len(fault.nodes) == 1)
            alike[fault.kind, fault.evidence.grade, fault.switch or (None if merges else fault.nodes)].append(fault)
        showing: dict[str, set[str]] = defaultdict(set)
        for fault in faults:
            showing[fault.evidence.grade].update(fault.nodes)
        findings += (_finding(known, path, same, len(showing[grade])) for (_, grade, _), same in alike.items())
    findings += rails.judge_rails(known, troubled(findings))
    named = {node for finding in findings if finding.is_alarm for node in finding.named}
    for path in PATHS:
        findings += (finding for finding in _passes(known, path) if finding.node not in named)
        findings += _coverage(known, path)
    return [replace(finding, check=links.CHECK.name) for finding in findings]


def _finding(known: Rounds, path: Purpose, faults: Sequence[Fault], alike: int) -> Finding:
    """`faults` are one and the same on several rails, or nodes of a switch. `alike` nodes have such a symptom."""
    fault = min(faults, key=lambda fault: fault.evidence.trial.gbps or 0)
    kind, (trial, grade, usual) = fault.kind, fault.evidence
    nodes = tuple(dict.fromkeys(node for each in faults for node in each.nodes))
    records, bad = known.nodes[fault.nodes[0]], sorted({each.rail for each in faults})
    action = _NVLINK_ACTION if path == "nvlink" else RETEST if (kind, grade) == ("node", "wrong") else _ACTIONS[kind]
    finding = Finding(
        _status(known, fault, is_widespread(alike, len(known.places[path]))),
        f"{_subject(known, path, fault, bad)} {_symptom(known, fault)}.",
        action,
    )
    if grade in ("slow", "low") and trial.gbps and usual:
        line = known.lines.good if grade == "low" else known.lines.slow
        finding = replace(
            finding, value=_figure(trial.gbps), unit="GB/s", limit=_figure(line * usual), speed=_name(path)
        )
        finding = replace(finding, expected=_figure(usual), source="the median of its peers")
    if cause := _other_cause(known, path, fault):
        status: Status = "error" if finding.status == "fail" else finding.status
        finding = replace(finding, status=status, message=f"{finding.message} {cause[0]}", action=cause[1])
    if grade == "wrong" and alike > 2 and is_most(alike, len(known.places[path])):
        finding = on_the_software(finding)
    if kind != "node":
        return replace(finding, suspects=nodes)
    return replace(finding, node=nodes[0], gpu=records.gpu(bad[0]) if len(bad) == 1 else None)


def _status(known: Rounds, fault: Fault, widespread: bool) -> Status:
    trial, grade, usual = fault.evidence
    if grade == "wrong":
        return "fail"
    # One path, or many nodes, may be a little slow by how the network is built and routed.
    enough = known.config.limits.rail_min_gbps or _FAR_TOO_SLOW * (usual or 0)
    mild = grade == "slow" and (trial.gbps or 0) >= enough and (widespread or fault.kind not in ("node", "switch"))
    if (mild and fault.kind != "switch") or grade == "low" or fault.kind == "passing":
        return "warn"
    return "error" if fault.kind in ("undecided", "uneven") else "fail"


def _subject(known: Rounds, path: Purpose, fault: Fault, bad: Sequence[int]) -> str:
    node, what = fault.nodes[0], "NVLink" if path == "nvlink" else "link"
    if len(bad) < known.nodes[node].devices.slots:
        what = f"{what} on rail{'s' * (len(bad) > 1)} {', '.join(map(str, bad))}"
    if fault.kind == "node" and (
        ports := {p for rail in bad for p in known.route(node, fault.evidence.trial._replace(rail=rail)).ports}
    ):
        what += f" ({', '.join(sorted(ports))})"
    return {
        "node": f"With {len(fault.partners)} proven nodes ({fold_hosts(fault.partners[:4])}), its {what}",
        "switch": f"Switch {fault.switch} is the likely cause: to proven nodes beyond it, the {what}",
        "path": f"In two tries, the {what} between these two",
        "passing": f"In one of two tries, the {what} between these two",
        "uneven": f"These are fast with some nodes and slow with many: at worst, the {what}",
        "undecided": f"No proven node could tell which end is at fault: the {what}",
    }[fault.kind]


def _symptom(known: Rounds, fault: Fault) -> str:
    trial, grade, usual = fault.evidence
    ends = [known.end(node, trial) for node in trial.pair]
    if grade == "wrong":
        return f"carried wrong values: {next(end.example for end in ends if end.example)}"
    if grade == "broken" or not trial.gbps or not usual:
        details = (end.outcome.detail.rstrip(".") for end in ends if end.outcome and end.state != "done")
        return f"did not get through: {next(details, 'there is no result')[:200]}"
    return f"ran at {rounded(trial.gbps)} GB/s, {min(1 - trial.gbps / usual, 0.99):.0%} slow; expected {rounded(usual)}"


def _other_cause(known: Rounds, path: Purpose, fault: Fault) -> tuple[str, str] | None:
    """One that is not the link's hardware."""
    trial, grade, _ = fault.evidence
    for node in fault.nodes if grade != "wrong" else ():
        records = known.nodes[node]
        if cause := rails.fallback(known, node, path, trial, slow=grade != "broken"):
            return cause
        if (outcome := known.end(node, trial).outcome) and (cure := from_error(outcome.detail, "").action):
            return "That cause is known.", cure
        if grade != "broken" and (records.cpus or math.inf) < CPUS_PER_GPU * len(records.devices.gpus):
            return f"{node} has too few CPUs to feed its GPUs.", "Run again with --cpus-per-gpu=4."
    return None


def _passes(known: Rounds, path: Purpose) -> Iterator[Finding]:
    best: dict[str, dict[int, grading.Trial]] = defaultdict(dict)
    partners = defaultdict(set)
    for trial in known.trials[path]:
        for node, partner in (trial.pair, trial.pair[::-1]) if trial.gbps else ():
            partners[node].add(partner)
            best[node][trial.rail] = max(trial, best[node].get(trial.rail, trial), key=lambda each: each.gbps or 0)
    kinds = Counter(place.kind for place in known.places[path].values())
    for node, by_rail in best.items():
        slowest, slots = min(by_rail.values(), key=lambda trial: trial.gbps or 0), known.nodes[node].devices.slots
        timed, gbps = timing_of(known.end(node, slowest).seen), slowest.gbps or 0
        assert timed
        count = len(partners[node])
        yield Finding("pass", f"Right values with {count:,} other node{'s' * (count > 1)}, by {path}.", node=node)
        told = f"{_name(path)} at {rounded(gbps)} GB/s, {seated.latency(timed)}"
        speed = Finding(
            "pass", f"{told}; in line with its peers.", node=node, value=_figure(gbps), unit="GB/s", speed=_name(path)
        )
        within = known.within(node) if path == "nvlink" and known.lines == grading.JUDGED else None
        if within and gbps < _FAR_TOO_SLOW * within:
            message = f"{told}: under half of the {rounded(within)} within the node."
            speed = replace(speed, status="warn", message=message, action=_NVLINK_ACTION, limit=_figure(within / 2))
            speed = replace(speed, source="derived from the all-reduce within the node")
        elif known.lines == grading.UNTIMED:
            speed = replace(speed, status="skip", message=f"{told}; not judged, as ranks share a GPU.")
        elif kinds[known.places[path][node].kind] < FEWEST_PEERS:
            speed = replace(speed, status="skip", message=f"{told}; too few peers to compare.")
        elif known.lines == grading.REHEARSED:
            speed = replace(speed, message=f"{told}; with gloo, only a quarter of the peers' would fail.")
        elif usual := known.diagnoses[path].usual[slowest]:
            limit = _figure(known.lines.slow * usual)
            speed = replace(speed, expected=_figure(usual), limit=limit, source="the median of its peers")
        yield speed
        if len(by_rail) < slots:
            yield Finding("skip", f"{slots - len(by_rail)} of its {slots} rails had no partner.", node=node)


def _coverage(known: Rounds, path: Purpose) -> Iterator[Finding]:
    if met := len({trial.pair for trial in known.trials[path]}):
        domains = Counter(place.domain for place in known.places[path].values())
        pairs = sum(math.comb(nodes, 2) for nodes in domains.values())
        told = f"{met:,} of {pairs:,} pairs of nodes were tried by {path} ({math.floor(1000 * met / pairs) / 10:g}%)."
        action = "Raise fabric.pairs_budget for more." if known.config.level == "deep" else "--level deep tries all."
        finding = Finding("pass", told) if met == pairs else Finding("skip", told, action)
        yield replace(finding, value=round(100 * met / pairs, 2), unit="% of pairs")


def _name(path: Purpose) -> str:
    return "NVLink between nodes" if path == "nvlink" else "Slowest rail"


def _figure(gbps: float) -> float:
    return float(f"{gbps:.4g}")
