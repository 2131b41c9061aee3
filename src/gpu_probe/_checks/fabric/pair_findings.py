"""Turns the diagnosis of the pairs into findings that name the faulty node, rail, path or switch, or the suspects."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import replace

from gpu_probe._checks.fabric import grading, link_noise, port_rates
from gpu_probe._checks.fabric.link_faults import Fault
from gpu_probe._checks.fabric.pair_diagnosis import testable_rails
from gpu_probe._checks.fabric.pair_results import PairResults
from gpu_probe._checks.fabric.port_rates import PortRates
from gpu_probe._checks.fabric.rounds import PATHS
from gpu_probe._model import part_names
from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding, Purpose, Status
from gpu_probe._model.task import CPUS_PER_GPU
from gpu_probe._rules.error_causes import by_cause
from gpu_probe._rules.outcomes import SECONDARY_FAILURE, blamed_on_software, failed_nodes
from gpu_probe._rules.speeds import rounded
from gpu_probe._rules.votes import MIN_PEERS, is_most
from gpu_probe._slurm.hostlists import fold_hosts

_FAR_TOO_SLOW, _CLEARLY_SLOW = 0.5, 0.8
_LEAST_OF_AN_UPLINK = 1 / grading.MAX_OVERSUBSCRIBED
_BY_KIND = {
    "node": Code(
        "links.node-faulty",
        "A node's rail is slow or broken with several known good nodes.",
        "Exclude the node, and check the NIC, its cable, the switch port and the node's firewall.",
        is_timed=True,
    ),
    "intermittent": Code(
        "links.node-intermittent",
        "A node's rail was fast in some trials, and far slower than congestion explains with several other nodes.",
        "Check the NIC's error counters, its cable and the switch port, and test the node again.",
        is_timed=True,
    ),
    "switch": Code(
        "links.switch-faulty",
        "The nodes of one switch are slow or cut off from the others.",
        "Check the switch, its uplinks and their error counts, then test its nodes again.",
        is_timed=True,
    ),
    "shared": Code(
        "links.shared-cause",
        "Many nodes, or several consecutive ones, have the same bad link, which points to one cause.",
        "Check what these nodes share: their leaf switch and its uplinks, NIC firmware and settings. "
        "If they are slower by design, describe the network in Slurm's topology.conf.",
        is_timed=True,
    ),
    "path": Code(
        "links.path-faulty",
        "Two nodes that work with others are slow or broken with each other.",
        "Both work with other nodes: check the route between them, and firewall rules that name them.",
        is_timed=True,
    ),
    "passing": Code(
        "links.path-failed-once",
        "The path between two nodes failed once, and then worked.",
        "Run again. If it happens again, check the ports and the route between these nodes.",
        is_timed=True,
    ),
    "uneven": Code(
        "links.network-uneven",
        "Many nodes are fast with some partners and slow with others.",
        "Check the switches' uplinks. If this is by design, describe the network in Slurm's topology.conf.",
        is_timed=True,
    ),
    "undecided": Code(
        "links.undecided",
        "A link is slow or broken, and no known good node shows which end is at fault.",
        "Run again with known good nodes. If none can connect, check firewalls and NCCL_SOCKET_IFNAME.",
        is_timed=True,
    ),
}
_UNCONFIRMED = Code(
    "links.slow-unconfirmed",
    "A rail was slow with known good nodes, but in too few trials to rule out congestion.",
    "Test it again, together with known good nodes, while the network is quiet.",
    is_timed=True,
)
_NODE_OR_UPLINK = Code(
    "links.node-or-uplink-slow",
    "The only node on its switch is slow with the other nodes, so its own link or the switch's uplink is slow.",
    "Test it with another node on its switch. Check its NIC, its cable, and the switch's uplinks. "
    "If they are slower by design, set limits.rail_min_gbytes_per_s.",
    is_timed=True,
)
OF_ONE_SLOW_NODE = (_BY_KIND["node"], _UNCONFIRMED)
OF_THE_NETWORK = (_BY_KIND["uneven"], _BY_KIND["shared"], _BY_KIND["switch"])
UNDECIDED = _BY_KIND["undecided"]
OF_A_DIAGNOSIS = frozenset(code.name for code in _BY_KIND.values())
_OF_ONE_NODE = ("node", "intermittent")
_NVLINK_ACTION = "Check the NVLinks, the cable cartridge, the switch trays and that nvidia-imex runs on each node."

ALL_PAIRS_TRIED = Code("links.all-pairs-tried", "Every pair of nodes was tested.")
_SOME_PAIRS_TRIED = Code(
    "links.some-pairs-tried", "Only some of the pairs of nodes were tested.", "--level deep tests all pairs."
)
_KINDS_APART = Code(
    "links.kinds-not-compared",
    "The nodes differ in their GPUs or NICs. The speed between two kinds of node has no peers to be compared with.",
    "To judge it, set limits.all_nodes_min_busbw.",
)
_TOO_FEW_CPUS = Code(
    "links.too-few-cpus",
    "A link is slow, but a node has too few CPUs to feed its GPUs.",
    "Run again with --cpus-per-gpu=4.",
)
_OTHER_GPUS = Code(
    "links.slow-with-other-gpus",
    "A node's rails are slow, but its only peers have another GPU model.",
    "Test it together with another node that has the same GPU model.",
    is_timed=True,
)
_LIKE_PEERS = Code("links.like-peers", "The node's slowest rail is as fast as its peers'.")
_NOT_JUDGED = Code("links.speed-not-judged", "The speed of the node's rails could not be compared with peers.")
_NVLINK_SLOW = Code(
    "links.nvlink-slow",
    "NVLink between nodes has less than half of its speed within the node.",
    _NVLINK_ACTION,
    is_timed=True,
)
_NO_SUCH_RAIL = Code("links.no-such-rail", "No other node has these rails.", gap="not-applicable")


def judge_pairs(results: PairResults) -> list[Finding]:
    findings = [*results.end_problems(), *results.unpaired_problems(), *_warnings(results)]
    for path in PATHS:
        merged, faults = defaultdict(list), _faults(results, path)
        for fault in faults:
            merges = fault.kind == "uneven" or (fault.kind == "undecided" and len(fault.nodes) == 1)
            merged[fault.kind, fault.evidence.grade, fault.switch or (None if merges else fault.nodes)].append(fault)
        nodes_by_grade: dict[str, set[str]] = defaultdict(set)
        for fault in faults:
            nodes_by_grade[fault.evidence.grade].update(fault.nodes)
        findings += (
            _finding(results, path, same, len(nodes_by_grade[grade])) for (_, grade, _), same in merged.items()
        )
    if results.check.has_rule(PortRates):
        findings += port_rates.judge_rails(results, failed_nodes(findings), _named(findings))
    if results.nic_test:
        findings += list(results.nic_test.judge(results, findings))
    alarms = [finding for finding in findings if finding.is_alarm]
    for path in PATHS:
        findings += _results(results, path, alarms)
        findings += () if results.nic_test else _pairs_tried(results, path)
    findings += _looped_back(results, alarms)
    has_kinds = len({place.kind for place in results.places["adapters"].values()}) > 1
    if results.thresholds == grading.JUDGED and has_kinds and not results.nic_test:
        findings.append(_KINDS_APART("skip"))
    return [replace(finding, check=results.check.name) for finding in findings]


def _faults(results: PairResults, path: Purpose) -> list[Fault]:
    """A NIC that has been fast is not slow. The other pair checks look for slow paths and switches."""
    faults = results.diagnoses[path].faults
    if not (faults and results.nic_test):
        return faults
    proven = results.nic_test.proven_rails(results)
    return [
        fault
        for fault in faults
        if fault.evidence.grade in grading.FAILED or any((node, fault.rail) not in proven for node in fault.nodes)
    ]


def _looped_back(results: PairResults, alarms: Sequence[Finding]) -> Iterator[Finding]:
    """Yields a pass for each rail of a lone node that has no fail or error."""
    failed = {part for alarm in alarms if alarm.status != "warn" for part in alarm.parts}
    passes: dict[tuple[str, Finding], list[str]] = defaultdict(list)
    for node, rail, _, end in results.finished_ends() if results.looped_back else ():
        if failed.isdisjoint(part_names.rails([rail])) and (finding := end.first("pass")):
            passes[node, finding] += *part_names.rails([rail]), *part_names.ports(end.route.ports)
    for (node, finding), parts in passes.items():
        yield replace(finding, node=node, parts=tuple(dict.fromkeys(parts)))


def _warnings(results: PairResults) -> Iterator[Finding]:
    """Yields each warning of the check's `judge` once for each pair. One pair cannot show which end causes it."""
    warnings: dict[tuple[str, grading.Pair], Finding] = {}
    for path, trials in results.trials.items():
        for trial in trials:
            for warning in (f for node in trial.pair for f in results.end(node, trial).findings if f.status == "warn"):
                transport = results.rounds.transport(trial.pair[0], path)
                first = warnings.get(key := (warning.code, trial.pair)) or replace(warning, parts=())
                parts = tuple(dict.fromkeys((*first.parts, *part_names.rails([trial.rail]))))
                warnings[key] = replace(first, suspects=trial.pair, parts=parts, transport=transport)
    yield from warnings.values()


def _failure(results: PairResults, trial: grading.Trial) -> Finding:
    return next(filter(None, (results.end(node, trial).first("fail") for node in trial.pair)))


def _named(findings: Sequence[Finding]) -> set[str]:
    return {node for finding in findings if finding.is_alarm for node in finding.named}


def _finding(results: PairResults, path: Purpose, faults: Sequence[Fault], affected: int) -> Finding:
    """Merges one fault on several rails, or on a switch's nodes. `affected` is how many nodes have this symptom."""
    fault = min(faults, key=lambda fault: (not fault.is_confirmed, fault.evidence.trial.gbps or 0))
    kind, (trial, grade, peer_median, *_) = fault.kind, fault.evidence
    nodes = tuple(dict.fromkeys(node for other in faults for node in other.nodes))
    records, bad = results.nodes[fault.nodes[0]], sorted({other.rail for other in faults})
    code = _BY_KIND[kind] if fault.is_confirmed else _UNCONFIRMED
    finding = code(
        _status(results, fault),
        f"{_subject(results, path, fault, bad)} {_symptom(results, fault)}."
        + " Congestion could still be the cause." * (not fault.is_confirmed),
        _NVLINK_ACTION if path == "nvlink" else None,
        parts=(*part_names.rails(bad), *(_ports(results, nodes[0], trial, bad) if kind in _OF_ONE_NODE else ())),
        transport=results.rounds.transport(nodes[0], path),
    )
    if grade == "wrong":  # Wrong values have a code of their own, so that nothing that excuses a slow link hides them.
        failure = _failure(results, trial)
        action = failure.action if kind == "node" and path != "nvlink" else finding.action
        finding = replace(finding, code=failure.code, action=action)
    if (kind, grade) == ("undecided", "wrong"):
        finding = replace(finding, action="Test each of these nodes again, together with known good nodes.")
    if grade in ("slow", "low") and trial.gbps and peer_median:
        threshold = results.thresholds.good if grade == "low" else results.thresholds.slow
        finding = replace(
            finding, value=_figure(trial.gbps), unit="GB/s", limit=_figure(threshold * peer_median), speed=_name(path)
        )
        finding = replace(finding, expected=_figure(peer_median), source="the median of its peers")
    if _may_be_its_uplink(results, path, fault):
        finding = replace(
            finding,
            status="warn" if fault.evidence.share >= _FAR_TOO_SLOW else "error",
            code=_NODE_OR_UPLINK.name,
            message=f"{finding.message} It is the only node on its switch, so that switch's uplink may be the cause.",
            action=_NODE_OR_UPLINK.action,
        )
    if cause := _other_cause(results, path, fault):
        status: Status = "error" if finding.status == "fail" else finding.status
        message = f"{finding.message} {cause.message}"
        finding = replace(finding, status=status, code=cause.code, message=message, action=cause.action)
    if grade == "wrong" and affected > 2 and is_most(affected, len(results.places[path])):
        finding = blamed_on_software(finding)
    if kind not in _OF_ONE_NODE:
        return replace(finding, suspects=nodes)
    return replace(finding, node=nodes[0], gpu=records.gpu(bad[0]) if len(bad) == 1 else None)


def _may_be_its_uplink(results: PairResults, path: Purpose, fault: Fault) -> bool:
    is_lone = fault.kind == "node" and results.places[path][fault.nodes[0]].is_lone
    return is_lone and fault.evidence.grade not in grading.FAILED and fault.evidence.share >= _LEAST_OF_AN_UPLINK


def _ports(results: PairResults, node: str, trial: grading.Trial, rails: Sequence[int]) -> tuple[str, ...]:
    """Returns the ports of these rails. A retest must use the same ports."""
    return part_names.ports(
        sorted({port for rail in rails for port in results.route(node, trial._replace(rail=rail)).ports})
    )


def _status(results: PairResults, fault: Fault) -> Status:
    kind, evidence, floor = fault.kind, fault.evidence, results.floor(*fault.evidence.trial.pair)
    if evidence.grade == "wrong":
        return "fail"
    reaches_floor = bool(floor) and (evidence.trial.gbps or 0) >= (floor or 0)
    is_mild = evidence.grade == "slow" and (reaches_floor if floor else evidence.share >= link_noise.UNDER_HALF)
    # One path, or many nodes, may be a little slow because of the network's design and routing.
    is_excused = {"node": False, "shared": reaches_floor, "switch": reaches_floor}.get(kind, True)
    if not fault.is_confirmed:
        is_excused = is_excused or fault.was_good or evidence.share >= _CLEARLY_SLOW
    if (is_mild and is_excused) or evidence.grade == "low" or kind in ("passing", "intermittent"):
        return "warn"
    return "error" if kind in ("undecided", "uneven") or not fault.is_confirmed else "fail"


def _subject(results: PairResults, path: Purpose, fault: Fault, bad: Sequence[int]) -> str:
    node, what = fault.nodes[0], "NVLink" if path == "nvlink" else "link"
    if len(bad) < results.nodes[node].devices.local_size:
        what = f"{what} on rail{'s' * (len(bad) > 1)} {', '.join(map(str, bad))}"
    if fault.kind in _OF_ONE_NODE and (
        ports := {p for rail in bad for p in results.route(node, fault.evidence.trial._replace(rail=rail)).ports}
    ):
        what += f" ({', '.join(sorted(ports))})"
    partners = "such as " * (len(fault.partners) > 4) + fold_hosts(fault.partners[:4])
    return {
        "node": f"With {len(fault.partners)} known good nodes ({partners}), its {what}",
        "intermittent": f"It was fast in other trials. But with several known good nodes, its {what}",
        "shared": f"These nodes have the same problem, so one cause is likely. With known good nodes, their {what}",
        "switch": f"Switch {fault.switch} is the likely cause: to known good nodes on other switches, the {what}",
        "path": f"In several tries, the {what} between these nodes",
        "passing": f"In one of two tries, the {what} between these nodes",
        "uneven": f"These nodes are fast with some partners and slow with many. With those, the {what}",
        "undecided": f"No known good node could show which end is at fault: the {what}",
    }[fault.kind]


def _symptom(results: PairResults, fault: Fault) -> str:
    trial, grade, peer_median, *_ = fault.evidence
    ends = [results.end(node, trial) for node in trial.pair]
    if grade == "wrong":
        return f"failed the check. {_failure(results, trial).message.rstrip('.')}"
    if grade == "broken" or not trial.gbps or not peer_median:
        details = (end.outcome.description for end in ends if end.outcome and not end.is_done)
        return f"did not work: {next(details, 'there is no result')[:200]}"
    loss = min(1 - trial.gbps / peer_median, 0.99)
    return f"ran at {rounded(trial.gbps)} GB/s, {loss:.0%} below the expected {rounded(peer_median)}"


def _other_cause(results: PairResults, path: Purpose, fault: Fault) -> Finding | None:
    """Looks for a cause that is not the link's hardware."""
    trial, grade, *_ = fault.evidence
    for node in fault.nodes if grade != "wrong" else ():
        records, outcome = results.nodes[node], results.end(node, trial).outcome
        if cause := port_rates.fallback(results, node, path, trial, slow=grade != "broken"):
            return replace(cause, message=f"The cause is that {cause.message}")
        # A bad cable causes completion errors too, so only the protection error excuses the link.
        known = outcome.cause if outcome and outcome.cause not in ("retries-exceeded", "completion-error") else None
        if cause := by_cause(known, "This error has a known cause."):
            return cause
        if grade != "broken" and (records.cpus or math.inf) < CPUS_PER_GPU * len(records.devices.gpus):
            return _TOO_FEW_CPUS("error", f"{node} has too few CPUs to feed its GPUs.")
    if grade in ("slow", "low") and fault.kind == "node" and results.rounds.has_unique_gpu_model(fault.nodes[0]):
        return _OTHER_GPUS("error", "Its only peers have another GPU model, which may explain this.")
    return None


def _results(results: PairResults, path: Purpose, alarms: Sequence[Finding]) -> Iterator[Finding]:
    """Yields each node's pass for the rails that have no fail or error, and says why any other rail has no result."""
    partners, alarmed, named = defaultdict(set), defaultdict[str, set[str]](set), _named(alarms)
    passes: dict[tuple[str, int], Finding] = {}
    for trial in results.trials[path]:
        for node, partner in (trial.pair, trial.pair[::-1]) if trial.gbps else ():
            partners[node].add(partner)
            if finding := results.end(node, trial).first("pass"):
                passes[node, trial.rail] = finding
    for alarm in alarms:
        for node in alarm.named:
            alarmed[node].update(alarm.parts if alarm.status != "warn" else ())
    testable, kinds = (
        testable_rails(results.places[path]),
        Counter(place.kind for place in results.places[path].values()),
    )
    for node, by_rail in results.best[path].items():
        place: dict[str, Any] = {"node": node, "transport": results.rounds.transport(node, path)}
        rail_parts, count = part_names.rails(range(results.nodes[node].devices.local_size)), len(partners[node])
        tested = (rail for rail in by_rail if (node, rail) in passes and rail_parts[rail] not in alarmed[node])
        if passed := {rail: passes[node, rail] for rail in tested}:
            slowest = passed[min(passed, key=lambda rail: by_rail[rail].gbps or 0)]
            over = "NVLink" if path == "nvlink" else "the network"
            message = f"{slowest.message} Tested with {count:,} other node{'s' * (count > 1)} over {over}."
            ports = {port for rail in passed for port in results.route(node, by_rail[rail]).ports}
            parts = (*part_names.rails(passed), *part_names.ports(sorted(ports)))
            yield replace(slowest, message=message, parts=parts, **place)
        if results.check.bandwidth and node not in named and node in testable:
            yield replace(_speed(results, path, node, kinds[results.places[path][node].kind]), **place)
        untested = (
            rail
            for rail in range(testable.get(node, 0))
            if rail not in by_rail and rail_parts[rail] not in alarmed[node]
        )
        if owed := part_names.rails(untested):
            yield SECONDARY_FAILURE("skip", parts=owed, **place)
        if unmatched := tuple(
            part for rail, part in enumerate(rail_parts) if rail >= testable.get(node, 0) and rail not in by_rail
        ):
            yield _NO_SUCH_RAIL(
                "skip", f"{len(unmatched)} of its {len(rail_parts)} rails had no partner.", parts=unmatched, **place
            )


def _speed(results: PairResults, path: Purpose, node: str, peers: int) -> Finding:
    slowest = min(results.best[path][node].values(), key=lambda trial: trial.gbps or 0)
    gbps = slowest.gbps or 0
    summary = f"{_name(path)} at {rounded(gbps)} GB/s"
    figure: dict[str, Any] = {"value": _figure(gbps), "unit": "GB/s", "speed": _name(path)}
    fills_the_rails = results.check.has_rule(PortRates) and results.thresholds == grading.JUDGED
    intra_node = results.rounds.intra_node_gbps(node) if path == "nvlink" and fills_the_rails else None
    if intra_node and gbps < _FAR_TOO_SLOW * intra_node:
        message, source = (
            f"{summary}: less than half of the {rounded(intra_node)} within the node.",
            "derived from the all-reduce within the node",
        )
        return _NVLINK_SLOW("warn", message, limit=_figure(intra_node / 2), source=source, **figure)
    if results.thresholds == grading.UNTIMED:
        return _NOT_JUDGED("skip", f"{summary}; not judged, because ranks share a GPU.", **figure)
    if peers < MIN_PEERS:
        return _NOT_JUDGED("skip", f"{summary}; too few peers to compare.", **figure)
    if results.thresholds == grading.REHEARSED:
        return _LIKE_PEERS("pass", f"{summary}; with gloo, it fails only below a quarter of the peer median.", **figure)
    if peer_median := results.diagnoses[path].graded[slowest].peer_median:
        figure |= {"expected": _figure(peer_median), "limit": _figure(results.thresholds.slow * peer_median)}
        figure["source"] = "the median of its peers"
    return _LIKE_PEERS("pass", f"{summary}; in line with its peers.", **figure)


def _pairs_tried(results: PairResults, path: Purpose) -> Iterator[Finding]:
    if tested := len({trial.pair for trial in results.trials[path]}):
        domains = Counter(place.domain for place in results.places[path].values())
        pairs = sum(math.comb(nodes, 2) for nodes in domains.values())
        over, percent = "NVLink" if path == "nvlink" else "NICs", math.floor(1000 * tested / pairs) / 10
        message = f"{tested:,} of {pairs:,} pairs of nodes were tested over {over} ({percent:g}%)."
        action = "Raise fabric.pairs_budget for more." if results.config.level == "deep" else "--level deep tests all."
        finding = ALL_PAIRS_TRIED("pass", message) if tested == pairs else _SOME_PAIRS_TRIED("skip", message, action)
        yield replace(finding, value=round(100 * tested / pairs, 2), unit="% of pairs")


def _name(path: Purpose) -> str:
    return "NVLink between nodes" if path == "nvlink" else "Slowest rail"


def _figure(gbps: float) -> float:
    return float(f"{gbps:.4g}")
