"""Measures all-reduce among a node's GPUs by size, and their copies to and from the host while all of them copy."""

from collections.abc import Iterator

from gpu_probe._checks.fabric import group_setup
from gpu_probe._checks.tools.nccl_tests import CHECK_LINKS
from gpu_probe._model.check import GroupCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.comparisons import Reference, Speed, Speeds
from gpu_probe._model.quantities import LINK_SPREAD, MAX_HOST_LINK_GBPS
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._model.traffic import TOO_SLOW_TO_GROW, Route, Traffic, timing_of
from gpu_probe._rules import tables
from gpu_probe._rules.tables import speeds as normal

_LARGEST = 4 * group_setup.GIB
_LINKS_OF_NVLS_MODELS = 18
_MIN_WITHOUT_NVLS = 0.7  # H200 keeps 77% and B200 81%.
_LEAST_ON_OTHER_HOST = 0.45  # Some mainboards have one PCIe uplink for two GPUs.
_HOST_SPREAD = 0.06
_CHECK_THE_HOST = (
    "Check the uplinks of the PCIe switches, that no memory module is missing, and other jobs' use of the host."
)
_NO_PEER_ACCESS = (
    "The cause is that NCCL copied through the host, because the GPUs have no peer access.",
    "Unset NCCL_P2P_DISABLE and NCCL_P2P_LEVEL, and check `nvidia-smi topo -p2p r`, ACS and the IOMMU.",
)
_NO_NVLS = (
    "The cause is that NCCL did not use NVLS.",
    "Unset NCCL_NVLS_ENABLE and NCCL_ALGO, and check the fabric manager and NCCL's version (2.17 or later).",
)

_OK = Code("node-bandwidth.ok", "All-reduce among the node's ranks gave correct sums at every size.")


def measure(task: Task) -> Iterator[Traffic]:
    from gpu_probe._checks.fabric.workloads import bandwidth, host_copies

    with group_setup.group(task, needs_two=True) as group:
        seen = bandwidth.by_size(group, group_setup.largest(task, _LARGEST))
        seen.timings = seen.timings if group.position == 0 else ()  # All ranks have the same timings.
        has_copies = group.device.type == "cuda" and task.config.reaches("standard")
        seen.subjects = 2 * (has_copies and group.position == 0)
        yield seen
        if has_copies:
            copies = list(host_copies.all_at_once(group, task.gpus[(task.local_rank or 0) % len(task.gpus)]))
            yield from copies if group.position == 0 else ()


def judge(evidence: Evidence[Traffic]) -> Iterator[Finding]:
    if not (timed := timing_of(evidence.readings)):
        yield group_setup.NO_TIMING
        return
    yield _OK(
        "pass", f"Correct sums up to {group_setup.amount(timed.timings[-1].size_bytes)}; {group_setup.latency(timed)}."
    )


def speeds(evidence: Evidence[Traffic]) -> Iterator[Speed]:
    timed, gpus = timing_of(evidence.readings), evidence.gpus
    if not timed:
        return
    model, size = str(gpus[0].name) if gpus else "", timed.timings[-1].size_bytes
    size, reference = normal.all_reduce(model, timed.ranks, {item.size_bytes for item in timed.timings}) or (size, None)
    if (
        not reference and timed.timings[-1].seconds > TOO_SLOW_TO_GROW
    ):  # It was too slow to reach the sizes in the table.
        _, reference = normal.all_reduce(model, timed.ranks, [_LARGEST]) or (size, None)
    values = [float(f"{item.bus_gbps(timed.ranks):.6g}") for item in timed.timings if item.size_bytes == size]
    route = next((item.route for item in evidence.readings if item.route), Route())
    fallback = _NO_PEER_ACCESS if route.through_host else None
    has_nvls = tables.model(model).nvlinks == _LINKS_OF_NVLS_MODELS and reference and timed.ranks > 4
    if has_nvls and reference and route.nvls is False and max(values) >= _MIN_WITHOUT_NVLS * reference.value:
        fallback = fallback or _NO_NVLS
    reference = reference or _without_the_table(evidence, timed, model, max(values))
    yield Speed(
        name=f"All-reduce on {timed.ranks} ranks",
        unit="GB/s",
        values=values,
        reference=reference,
        # Other GPUs of a node may have other links. A test that stopped at a small size keeps its peers.
        peers=(model, evidence.positions[: timed.ranks]),
        ceiling=normal.max_all_reduce_gbps(model),
        depends_on_host=not tables.is_whole_board(model, timed.ranks),
        assumed_spread=LINK_SPREAD,
        action=CHECK_LINKS,
        confounders=[evidence.tool_confounder(*gpus)] * len(values),
        unjudged="with gloo"
        if evidence.config.backend == "gloo"
        else "as ranks share a GPU" * (timed.ranks > len(gpus)),
        fallback=fallback,
    )
    yield from _host_copies(evidence, model)


def _host_copies(evidence: Evidence[Traffic], model: str) -> Iterator[Speed]:
    """How many GPUs share a PCIe uplink or a memory channel is a matter of design, so only peers are a reference."""
    for seen in (seen for seen in evidence.readings if seen.throughput):
        assert seen.throughput
        yield Speed(
            name=seen.subject,
            unit="GB/s",
            values=seen.throughput.gbps,
            reference=None,
            peers=(model, evidence.positions[: seen.ranks]),
            ceiling=seen.ranks * MAX_HOST_LINK_GBPS,
            assumed_spread=_HOST_SPREAD,
            least_on_other_host=_LEAST_ON_OTHER_HOST,
            has_only_peers=True,
            peers_can_fail=False,
            action=_CHECK_THE_HOST,
            confounders=[evidence.tool_confounder(*evidence.gpus)] * len(seen.throughput.gbps),
            unjudged="as ranks share a GPU" * (seen.ranks > len(evidence.gpus)),
        )


def _without_the_table(evidence: Evidence[Traffic], timed: Traffic, model: str, gbps: float) -> Reference | None:
    limits, last = evidence.config.limits, timed.timings[-1]
    if not (reference := normal.over_nvlink(model, timed.ranks, last.size_bytes, limits)):
        return None
    if site := normal.configured_all_reduce(limits):
        # The site's limit is for all of the node's GPUs, and for large messages.
        is_large = last.size_bytes >= group_setup.GIB or last.seconds > TOO_SLOW_TO_GROW
        return site if is_large and timed.ranks == len(evidence.gpus) else None
    # This minimum is too loose to pass a small message.
    return reference if last.size_bytes >= normal.BANDWIDTH_BOUND_BYTES or gbps < reference.warn else None


CHECK = GroupCheck(
    name="node-bandwidth",
    proves="All-reduce among a node's GPUs is correct at every size, and reaches the expected bus bandwidth.",
    level="quick",
    reading=Traffic,
    measure=measure,
    judge=judge,
    is_complete=lambda seen, local_rank, local_size: (
        group_setup.verified(seen) == [local_size] and group_setup.has_all_subjects(seen)
    ),
    rules=[Speeds(speeds)],
)
