"""all_reduce_perf across the node's GPUs: right values, a whole table, and the usual bandwidth."""

import os
from collections.abc import Iterator

from msgspec.structs import replace

from gpu_probe import _limits
from gpu_probe._checks import upstream
from gpu_probe._checks.spec import RETEST, Check, Evidence, Speed, Task
from gpu_probe._codes import Code
from gpu_probe._formats import nccl_tests
from gpu_probe._limits import speeds as normal
from gpu_probe._quantities import (
    MOST_NVLINK_GBPS,
)
from gpu_probe._records import Finding

CHECK_LINKS = "Exclude the node, and look at `nvidia-smi nvlink --status` and `nvidia-smi topo -m`."
_MARGIN_SECONDS = 30

_WRONG_VALUES = Code("nccl-tests.wrong-values", "NCCL returned wrong values.", RETEST)
_UNCHECKED = Code(
    "nccl-tests.unchecked",
    "nccl-tests ran with checking off, so its OK says nothing about the values.",
    "Run it with -c 1.",
)
_OK = Code("nccl-tests.ok", "nccl-tests ran to its end with right values.")
_ONE_GPU = Code("nccl-tests.one-gpu", "With one GPU there is no bandwidth to judge.")


class AllReduce(upstream.ToolRun[nccl_tests.NcclLog], frozen=True):
    pass


def measure(task: Task) -> Iterator[AllReduce]:
    env = {"NCCL_TESTS_OUTPUT": os.devnull, "NCCL_TESTS_TIMEOUT": str(int(task.config.timeouts.check))}
    yield AllReduce(*upstream.run_script("run_nccl.sh", task, nccl_tests.parse, [], env))


def judge(evidence: Evidence[AllReduce]) -> Iterator[Finding]:
    run = evidence.readings[0]
    log, ranks = run.output, len(run.output.hosts)
    if log.wrong or log.out_of_bounds:
        value, unit = (log.wrong, "wrong elements") if log.wrong else (log.out_of_bounds, "failed checks")
        yield _WRONG_VALUES("fail", value=value, unit=unit, limit=0, source="nccl-tests")
    elif problem := _gap(run, len(evidence.gpus)):
        yield upstream.unfinished(run, problem, log.complaints)
    elif not log.checked:
        # A live run asks for checking. Only a saved log may have gone without on purpose.
        yield _UNCHECKED("error" if evidence.gpus else "warn")
    elif ranks == 1 and not (log.average_too_low and log.peak_busbw):
        yield _OK("pass", f"Right values at {log.sizes} sizes, on one GPU.")
        yield _ONE_GPU("skip")
    else:
        yield _judge_bandwidth(evidence, log)


def _gap(run: AllReduce, gpus: int) -> str | None:
    log = run.output
    if not log.rows:
        return "nccl-tests measured nothing"
    ended = log.out_of_bounds is not None and log.average_busbw is not None
    if log.broken_rows or log.sizes < (log.expected_rows or 0) or not ended:
        return f"nccl-tests' table is not whole: it has {log.sizes} of {log.expected_rows or 'its'} sizes"
    if not log.hosts:
        return "nccl-tests' list of ranks is missing"
    if gpus and len(log.hosts) != gpus:
        return f"nccl-tests ran on {len(log.hosts)} GPUs, not {gpus}"
    if len(log.hosts) < log.least_ranks:
        return f"nccl-tests lists only {len(log.hosts)} of {log.least_ranks} ranks"
    if len(log.hosts) > 1 and not log.peak_busbw:
        return "nccl-tests moved no data"
    if (run.exit_code and not log.average_too_low) or any(line.startswith("Test ") for line in log.complaints):
        return "nccl-tests printed its table but did not end cleanly"
    return None


def _judge_bandwidth(evidence: Evidence[AllReduce], log: nccl_tests.NcclLog) -> Finding:
    peak, floor = log.peak_busbw or 0, evidence.config.limits.nccl_min_busbw
    measured = f"Right values on {len(log.hosts)} GPUs, with a peak bus bandwidth of {peak:g} GB/s"
    finding = _OK("pass", f"{measured}.", value=peak, unit="GB/s")
    if floor:
        finding = replace(finding, limit=floor, source="limits.nccl_min_busbw")
    if not log.average_too_low and not (floor and peak < floor):
        return finding
    if evidence.starved:
        message = f"{measured}: too low, but not judged, as {evidence.cpus:g} CPUs cannot feed these GPUs."
        return replace(finding, status="error", message=message, action="Run again with --cpus-per-gpu=4.")
    under = "and an average under NCCL_TESTS_MIN_BW" if log.average_too_low else "under the site's floor"
    return replace(finding, status="fail", message=f"{measured}, {under}.", action=CHECK_LINKS)


def speeds(evidence: Evidence[AllReduce]) -> Iterator[Speed]:
    """At the largest size that the table knows. A site's floor takes the table's place."""
    log = evidence.readings[0].output
    rates = {row.size_bytes: row.busbw for row in log.rows if row.busbw}
    ranks = len(log.hosts)
    if not rates or ranks < max(2, log.least_ranks) or not log.models:
        return
    comparable = log.all_reduce and len(set(log.hosts)) == len(log.models) == 1
    floor = evidence.config.limits.nccl_min_busbw
    size, norm = (comparable and not floor and normal.all_reduce(log.models[0], ranks, rates)) or (max(rates), None)
    amount = f"{size / 2**20:,.0f} MiB" if size >= 2**20 else f"{size:,} B"
    yield Speed(
        name=f"{'All-reduce' if log.all_reduce else 'Bus bandwidth'} of {amount} on {ranks} GPUs",
        unit="GB/s",
        values=[rates[size]],
        norm=norm,
        ceiling=MOST_NVLINK_GBPS,
        depends_on_host=not _limits.is_whole_board(log.models[0], ranks),
        has_own_floor=bool(floor),
        # Other GPUs of the same node may be joined by other links.
        peers=(log.models[0], tuple(gpu.index for gpu in evidence.gpus)) if comparable else None,
        action=CHECK_LINKS,
        excuses=[evidence.excuse_for_a_tool(*evidence.gpus)],
    )


CHECK = Check(
    name="nccl-tests",
    proves="All-reduce over the node's GPUs gives right values, at the usual bandwidth.",
    level="standard",
    scope="node",
    reading=AllReduce,
    measure=measure,
    judge=judge,
    speeds=speeds,
    deadline=lambda config: config.timeouts.build + config.timeouts.check + _MARGIN_SECONDS,
)
