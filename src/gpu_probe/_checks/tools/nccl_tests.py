"""Runs all_reduce_perf on the node's GPUs, and checks for correct values, a complete table and normal bandwidth."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from gpu_probe._checks.tools import nccl_lines, upstream
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.comparisons import Reference, Speed, Speeds
from gpu_probe._model.config import Limits
from gpu_probe._model.quantities import LINK_SPREAD, MAX_NVLINK_GBPS
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task
from gpu_probe._parsers import nccl_tests
from gpu_probe._rules import tables, validity
from gpu_probe._rules.tables import speeds as normal

CHECK_LINKS = "Exclude the node, and look at `nvidia-smi nvlink --status` and `nvidia-smi topo -m`."
_MARGIN_SECONDS = 30
_NONZERO_RATE_BYTES = 4096  # With a latency under 1 ms, this size gives at least 0.01 GB/s.
_CLEARLY_MOVING_GBPS = 1
_ROUNDING_GBPS = 0.005
_SLOWEST_NETWORK_GBPS = 0.5  # This is under half of what 10 Gb/s Ethernet carries.

_WRONG_VALUES = Code("nccl-tests.wrong-values", "NCCL returned wrong values.", RETEST)
_UNCHECKED = Code(
    "nccl-tests.unchecked",
    "nccl-tests ran with checking off, so its OK says nothing about the values.",
    "Run it with -c 1.",
)
_OK = Code("nccl-tests.ok", "nccl-tests finished with correct values.")
_UNDER_FLOOR = Code(
    "nccl-tests.under-floor",
    "The bus bandwidth is below limits.nccl_min_busbw or NCCL_TESTS_MIN_BW.",
    CHECK_LINKS,
    is_timed=True,
)
_ONE_GPU = Code("nccl-tests.one-gpu", "With one GPU there is no bandwidth to judge.")
_ONE_RANK = Code(
    "nccl-tests.one-rank",
    "The run had one rank, so it tested no link.",
    "Run it with -g and the number of GPUs. To run it as several tasks, build it with MPI=1.",
)
_NETWORK_SLOW = Code(
    "nccl-tests.network-slow",
    "The bandwidth between the nodes for large messages is lower than on any network used for training.",
    "Run it with NCCL_DEBUG=INFO to see which network NCCL uses. Then run it on pairs of nodes to find a slow link.",
    is_timed=True,
)
_TOO_SMALL = Code(
    "nccl-tests.sizes-too-small", "The messages were too small to show any bandwidth.", "Run it with -e 1G."
)


class AllReduce(upstream.ToolRun[nccl_tests.NcclLog], frozen=True):
    pass


def measure(task: Task) -> Iterator[AllReduce]:
    env = {"NCCL_TESTS_OUTPUT": os.devnull, "NCCL_TESTS_TIMEOUT": str(int(task.config.timeouts.check))}
    yield AllReduce(*upstream.run_script("run_nccl.sh", task, nccl_tests.parse, [], env))


def judge(evidence: Evidence[AllReduce]) -> Iterator[Finding]:
    log = evidence.readings[0].output
    findings = list(_judge_table(evidence))
    if impossible := _impossible(log):
        findings = [*(finding for finding in findings if finding.is_alarm), impossible]
    yield from findings
    yield from map(nccl_lines.port_finding, log.port_errors)
    cause = nccl_lines.slow_transport(log, evidence.config.limits)
    # The finding for a low speed already names this cause.
    is_low = any(speed.reference and speed.values[0] < speed.reference.warn for speed in speeds(evidence))
    if cause and not is_low and all(finding.code != cause.name for finding in findings):
        yield cause("warn")
    elif not (cause or impossible or evidence.config.limits.nccl_min_busbw):
        yield from _slow_network(log)


def _slow_network(log: nccl_tests.NcclLog) -> Iterator[Finding]:
    """Warns only of a bandwidth that is low for every network, because a log does not show the link rate."""
    size, gbps = max(((row.size_bytes, row.busbw) for row in log.rows if row.busbw), default=(0, 0))
    if len(set(log.hosts)) > 1 and size >= normal.BANDWIDTH_BOUND_BYTES and gbps < _SLOWEST_NETWORK_GBPS:
        message = f"The bus bandwidth between the nodes is {gbps:g} GB/s at {_format_size(size)}, too low for training."
        yield _NETWORK_SLOW(
            "warn", message, value=gbps, unit="GB/s", limit=_SLOWEST_NETWORK_GBPS, source=tables.DEFAULT_SOURCE
        )


def _judge_table(evidence: Evidence[AllReduce]) -> Iterator[Finding]:
    run = evidence.readings[0]
    log, ranks = run.output, len(run.output.hosts)
    is_live = bool(evidence.gpus)
    if log.wrong or log.out_of_bounds:
        value, unit = (log.wrong, "wrong elements") if log.wrong else (log.out_of_bounds, "failed checks")
        yield _WRONG_VALUES("fail", value=value, unit=unit, limit=0, source="nccl-tests")
    elif problem := _why_incomplete(run, len(evidence.gpus)):
        yield upstream.unfinished(run, problem, log.complaints)
    elif not log.checked:
        # A live run always turns checking on. Only a saved log may have it off on purpose.
        yield _UNCHECKED("error" if is_live else "warn")
    elif ranks == 1 and not (log.average_too_low and log.peak_busbw):
        yield _OK("pass", f"Correct values at {log.sizes} sizes, on one GPU.")
        # A live run is known to have used all of the node's GPUs.
        yield _ONE_GPU("skip") if is_live else _ONE_RANK("warn")
    elif not _impossible(log):
        yield _judge_bandwidth(evidence, log) if log.peak_busbw else _TOO_SMALL("error" if is_live else "warn")


def _impossible(log: nccl_tests.NcclLog) -> Finding | None:
    """Returns the error for an impossible bandwidth. With one rank, 0 is normal, and so is NaN where the time is 0."""
    has_links = max(len(log.hosts), log.least_ranks) > 1
    if has_links and log.impossible_cell:
        return upstream.impossible_figure("nccl-tests", log.impossible_cell)
    never_zero = nccl_tests.NEVER_ZERO_BYTES if log.peak_busbw else _NONZERO_RATE_BYTES
    for row in log.rows:
        may_be_zero = not has_links or row.size_bytes < never_zero
        if not validity.is_possible(row.busbw, MAX_NVLINK_GBPS) and not (row.busbw == 0 and may_be_zero):
            if has_links or row.busbw is not None:
                return validity.impossible_speed(
                    f"The bus bandwidth at {_format_size(row.size_bytes)}", row.busbw, "GB/s"
                )
        elif (row.busbw or 0) >= _CLEARLY_MOVING_GBPS:
            never_zero = min(never_zero, row.size_bytes)
    if log.average_busbw and not validity.is_possible(log.average_busbw, MAX_NVLINK_GBPS):
        return validity.impossible_speed("The average bus bandwidth", log.average_busbw, "GB/s")
    return None


def _why_incomplete(run: AllReduce, gpus: int) -> str | None:
    log = run.output
    if not log.rows:
        return "nccl-tests measured nothing"
    ended = log.out_of_bounds is not None and log.average_busbw is not None
    if log.broken_rows or log.sizes < (log.expected_rows or 0) or not ended:
        return f"nccl-tests' table is incomplete: it has {log.sizes} of {log.expected_rows or 'its'} sizes"
    if not log.hosts:
        return "nccl-tests' list of ranks is missing"
    if gpus and len(log.hosts) != gpus:
        return f"nccl-tests ran on {len(log.hosts)} GPUs, not {gpus}"
    if len(log.hosts) < log.least_ranks:
        return f"nccl-tests lists only {len(log.hosts)} of {log.least_ranks} ranks"
    if (run.exit_code and not log.average_too_low) or any(line.startswith("Test ") for line in log.complaints):
        return "nccl-tests printed its table but did not exit cleanly"
    return None


def _judge_bandwidth(evidence: Evidence[AllReduce], log: nccl_tests.NcclLog) -> Finding:
    peak, floor = log.peak_busbw or 0, evidence.config.limits.nccl_min_busbw
    measured = f"Correct values on {len(log.hosts)} GPUs, with a peak bus bandwidth of {peak:g} GB/s"
    finding = _OK("pass", f"{measured}.", value=peak, unit="GB/s")
    if floor:
        finding = replace(finding, limit=floor, source="limits.nccl_min_busbw")
    if not log.average_too_low and not (floor and peak < floor):
        return finding
    finding = replace(finding, code=_UNDER_FLOOR.name)
    if evidence.starved:
        message = f"{measured}: too low, but not judged, because {evidence.cpus:g} CPUs are too few for these GPUs."
        return replace(finding, status="error", message=message, action="Run again with --cpus-per-gpu=4.")
    if cause := nccl_lines.slow_transport(log, evidence.config.limits):
        message = f"{measured}: too low. {cause.meaning}"
        return replace(finding, status="error", code=cause.name, message=message, action=cause.action)
    under = "and an average under NCCL_TESTS_MIN_BW" if log.average_too_low else "under the site's floor"
    return replace(finding, status="fail", message=f"{measured}, {under}.", action=_UNDER_FLOOR.action)


def speeds(evidence: Evidence[AllReduce]) -> Iterator[Speed]:
    """Yields the bandwidth at the largest size that speeds.toml knows.

    If it knows none, or the site has set a floor, the largest measured size is used.
    """
    log, limits = evidence.readings[0].output, evidence.config.limits
    rates = {row.size_bytes: row.busbw for row in log.rows if row.busbw}
    ranks = len(log.hosts)
    # The judge reports an impossible figure. The others use the same clock, so they are dropped.
    if not rates or ranks < max(2, log.least_ranks) or not log.models or _impossible(log):
        return
    one_node = len(set(log.hosts)) == len(log.models) == 1
    comparable, floor = log.all_reduce and one_node, limits.nccl_min_busbw
    size, reference = (comparable and not floor and normal.all_reduce(log.models[0], ranks, rates)) or (
        max(rates),
        None,
    )
    if one_node and not floor and not reference:
        reference = _derived_reference(log, size, rates[size], limits)
    cause = nccl_lines.slow_transport(log, limits)
    yield Speed(
        name=f"{'All-reduce' if log.all_reduce else 'Bus bandwidth'} of {_format_size(size)} on {ranks} GPUs",
        unit="GB/s",
        values=[rates[size]],
        reference=reference,
        ceiling=normal.max_all_reduce_gbps(log.models[0]),
        depends_on_host=not tables.is_whole_board(log.models[0], ranks),
        has_own_floor=bool(floor),
        # Other GPUs of the same node may be joined by other links.
        peers=(log.models[0], evidence.positions) if comparable else None,
        assumed_spread=LINK_SPREAD,
        action=CHECK_LINKS,
        confounders=[evidence.tool_confounder(*evidence.gpus)],
        fallback=(cause.meaning, cause.action) if cause else None,
    )


def _derived_reference(log: nccl_tests.NcclLog, size: int, gbps: float, limits: Limits) -> Reference | None:
    """Returns a loose derived floor. For a small message or another collective it can flag a speed, but not pass it."""
    reference = normal.over_nvlink(log.models[0], len(log.hosts), size, limits, bool(log.all_reduce))
    can_pass = log.all_reduce and size >= normal.BANDWIDTH_BOUND_BYTES
    return reference if reference and (can_pass or gbps + _ROUNDING_GBPS < reference.warn) else None


def _format_size(size: int) -> str:
    return f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size:,} B"


CHECK = NodeCheck(
    name="nccl-tests",
    proves="All-reduce over the node's GPUs gives correct values, at the expected bandwidth.",
    level="standard",
    reading=AllReduce,
    measure=measure,
    judge=judge,
    loads_gpus=True,
    timeout=lambda config: config.timeouts.build + config.timeouts.check + _MARGIN_SECONDS,
    rules=[Speeds(speeds)],
)
