"""Tells a fault of the hardware from one of NCCL's or perftest's set-up, where only one of them is bad on a rail."""

from collections.abc import Sequence, Set

from msgspec.structs import replace

from gpu_probe._checks.fabric import links, pair_findings, port_rates
from gpu_probe._checks.fabric.pair_results import PairResults
from gpu_probe._checks.rdma import floors
from gpu_probe._checks.rdma.floor_findings import GPU_SLOW
from gpu_probe._checks.rdma.readings import NAME
from gpu_probe._model import part_names
from gpu_probe._model.codes import Code
from gpu_probe._model.records import Finding

_NCCL_SETUP = Code(
    "links.nccl-setup",
    "NCCL is slow on a rail on which perftest is fast, from host memory and from GPU memory.",
    "Compare NCCL's settings with those of a good node: the NCCL_ variables, /etc/nccl.conf, the topology file and the "
    "network plug-in. Check that the job's CPUs are on the GPU's NUMA node.",
    is_timed=True,
)
_ONLY_PERFTEST = Code(
    "rdma.only-perftest-fails",
    "perftest does not work on a rail on which NCCL does, so the hardware is not blamed.",
    "perftest needs a TCP connection to any port of the partner, and pairs the NICs in the order of the PCI bus. Check "
    "the firewall and the GID index, and name the ports of the compute network in limits.ports.",
    is_timed=True,
)
_OF_ONE_NODE = {code.name for code in pair_findings.OF_ONE_SLOW_NODE}
_OF_NCCLS_SPEED = {*_OF_ONE_NODE, port_rates.UNDER_PORT_RATE.name}
_OF_THE_NETWORK = {code.name for code in pair_findings.OF_THE_NETWORK}

_Rail = tuple[str, str]
"""A node, and the name of one of its rails."""


def reconcile(results: PairResults, findings: Sequence[Finding]) -> list[Finding]:
    of_links = [finding for finding in findings if finding.check == links.CHECK.name and finding.transport == "rdma"]
    if not any(finding.is_alarm for finding in findings):
        return list(findings)
    works = {rail for finding in of_links if finding.status == "pass" for rail in _rails(finding)}
    works -= {rail for finding in of_links if finding.is_alarm for rail in _rails(finding)}
    fast = _always_fast(results)
    gpu_is_slow = {rail for finding in findings if finding.code == GPU_SLOW.name for rail in _rails(finding)}
    network_is_slow = _slowed_by_the_network(of_links)
    return [_reconciled(finding, works, fast, gpu_is_slow, network_is_slow) for finding in findings]


def _slowed_by_the_network(of_links: Sequence[Finding]) -> set[_Rail]:
    """Returns the rails for which `links`, which has met more partners, found a cause that is not their own node."""
    shared = (finding for finding in of_links if finding.code in _OF_THE_NETWORK)
    own = (finding for finding in of_links if finding.is_alarm and finding.node)
    return {rail for finding in shared for rail in _rails(finding)} - {rail for f in own for rail in _rails(f)}


def _reconciled(
    finding: Finding,
    nccl_works: Set[_Rail],
    perftest_is_fast: Set[_Rail],
    gpu_is_slow: Set[_Rail],
    network_is_slow: Set[_Rail],
) -> Finding:
    if not finding.is_alarm or not (rails := _rails(finding)):
        return finding
    is_slow_nccl = finding.check == links.CHECK.name and finding.speed and finding.code in _OF_NCCLS_SPEED
    if is_slow_nccl and finding.transport == "rdma" and rails <= perftest_is_fast:
        return _with_cause(finding, _NCCL_SETUP, "perftest is fast on the same rail, from host and from GPU memory.")
    if is_slow_nccl and rails <= gpu_is_slow:
        message = f"{finding.message} perftest is slow on this rail from GPU memory, and faster from host memory."
        return replace(finding, message=message, action=GPU_SLOW.action)
    is_slow_perftest = finding.check == NAME and finding.speed and finding.code in _OF_ONE_NODE
    if is_slow_perftest and finding.status == "fail" and rails <= network_is_slow:
        as_suspect = replace(finding, node=None, gpu=None, suspects=finding.named)
        why = "NCCL's trials point to the network between these nodes."
        return _with_cause(as_suspect, pair_findings.UNDECIDED, why)
    is_broken = finding.check == NAME and not finding.speed and finding.code in pair_findings.OF_A_DIAGNOSIS
    if is_broken and rails <= nccl_works:
        return _with_cause(finding, _ONLY_PERFTEST, "NCCL works on the same rail.")
    return finding


def _with_cause(finding: Finding, code: Code, why: str) -> Finding:
    status = "error" if finding.status == "fail" else finding.status
    return replace(finding, status=status, code=code.name, message=f"{finding.message} {why}", action=code.action)


def _rails(finding: Finding) -> set[_Rail]:
    return {(node, part) for node in finding.named for part in finding.parts if part_names.is_a("rail", part)}


def _always_fast(results: PairResults) -> set[_Rail]:
    """A port that was slow once may be slow only on some paths, which NCCL may have met."""
    fast = {
        (figure.port.node, figure.port.rail)
        for figure in floors.of(results).gpu
        if figure.status == "pass"
        and all(min(trial.host_gbps, trial.from_gpu_gbps or 0) >= (figure.limit or 0) for trial in figure.port.trials)
    }
    return {(node, part_names.rails([rail])[0]) for node, rail in fast & floors.proven_rails(results)}
