"""Judges the speed of each GPU, of each node and of the whole job. Ranks that only wait are never blamed."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe._checks.compute import throughput
from gpu_probe._checks.training.llm.readings import Plan, Progress
from gpu_probe._checks.training.llm.sizing import STANDARD
from gpu_probe._checks.training.llm.summary import RankRun
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.comparisons import Rank, Speed
from gpu_probe._model.config import Config
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence
from gpu_probe._rules import tables, validity
from gpu_probe._rules.outcomes import disturbed
from gpu_probe._rules.tables import speeds as normal
from gpu_probe._rules.votes import MIN_PEERS

_NARROWEST_JUDGED = 2048
_LEAST_OF_THE_REFERENCE, _LEAST_OF_THE_PEERS, _LEAST_SCALING = 0.7, 0.85, 75
_HIDDEN_SHARE = 0.4
"""Collectives can hide behind the backward pass if they take at most this share of a step."""
_ASSUMED_SPREAD = 0.02
_NEIGHBOUR = "another process on a GPU, or too few CPUs"
_LOOK_AT_THE_JOB = (
    "If a GPU or a node is named as slow, fix that first. Otherwise check the results of the fabric stage, "
    "NCCL's variables, and that each rank has at least two CPUs of its own."
)

_THROUGHPUT = Code("llm.throughput", "The tokens per second of each GPU, with the optimizer and all checks.")
_MFU = Code("llm.mfu", "The model FLOPs utilisation: the model's operations per second, as a share of the GPU's peak.")
_NO_PEAK = Code("llm.no-peak", "The MFU is not known, because the GPU's peak rate is not in gpu-probe's table.")
_STEP_TIME = Code("llm.step-time", "The time that a training step takes.")
_SCALING = Code("llm.scaling", "The speed of a step across all nodes, compared with the same step within one node.")
_NETWORK_BOUND = Code(
    "llm.network-bound",
    "The network is too slow to hide this model's gradients, so the scaling is not judged.",
    "The fabric stage judges the network. To judge the scaling too, set limits.llm_min_scaling.",
)
_SLOW = Code(
    "llm.slow", "The whole job is far slower than on healthy GPUs of its model.", _LOOK_AT_THE_JOB, is_timed=True
)
_SCALES_POORLY = Code(
    "llm.scales-poorly",
    "A step across all nodes is much slower than within one node, although the network is fast enough.",
    "Look for congestion and for errors on the switches' ports, and run `gpu-probe fabric --level deep`.",
    is_timed=True,
    cleared_by=_SCALING,
)
_NODE_SLOW = Code(
    "llm.node-slow",
    "A node trains more slowly than its peers, and its GPUs' own speeds do not explain that.",
    "Check the node's NVLinks, its CPU clocks and binding, and other processes on it.",
    is_timed=True,
)
_REACHES_FLOOR = Code("llm.reaches-floor", "The job is as fast as the site's floor requires.")
_UNDER_FLOOR = Code("llm.under-floor", "The job is slower than the site's floor.", _LOOK_AT_THE_JOB, is_timed=True)
_FLOOR_NOT_JUDGED = Code(
    "llm.floor-not-judged",
    "The site has set a floor, but the run gave no figure to compare with it.",
    "Give each rank a GPU of its own. For a GPU whose peak is not known, use limits.llm_min_tokens_per_s.",
)

_Ranks = Sequence[Rank[RankRun]]


def own_speeds(evidence: Evidence[Progress]) -> Iterator[Speed]:
    """Yields the speed of the rank's own compute, which names a straggler."""
    plan, alone = evidence.readings[0].plan, [reading.alone for reading in evidence.readings if reading.alone]
    if not plan or not alone:
        return
    card, measured = alone[-1].setting.card, [(speed.tflops, speed.setting) for speed in alone]
    is_standard = plan.alone.width == STANDARD.width and plan.ranks_per_gpu == 1
    reference = normal.llm_layer(card, evidence.config.limits) if is_standard else None
    name, ceiling = f"one layer of width {plan.alone.width}", normal.max_tflops(card)
    speed = throughput.speed(evidence, name, "TFLOP/s", measured, reference, ceiling, plan.first_step[1])
    if plan.device == "cuda" and plan.alone.width < _NARROWEST_JUDGED:
        yield replace(speed, peers=None, unjudged="in so small a layer, where the host limits the speed")
    else:
        yield replace(speed, assumed_spread=_ASSUMED_SPREAD)


class _Job(NamedTuple):
    plan: Plan
    ranks: _Ranks
    step_seconds: float

    @property
    def run(self) -> RankRun:
        return self.ranks[0].summary

    @property
    def tokens_per_second(self) -> float:
        return self.plan.shape.tokens * self.plan.ranks_per_gpu / self.step_seconds

    @property
    def tflops(self) -> float:
        return self.tokens_per_second * self.plan.shape.flop_per_token / 1e12

    @property
    def is_disturbed(self) -> bool:
        return any(rank.summary.is_disturbed for rank in self.ranks)

    @property
    def is_judged(self) -> bool:
        return not self.run.is_rehearsal and self.plan.ranks_per_gpu == 1


def judge(ranks: _Ranks, plan: Plan) -> Iterator[Finding]:
    """Takes ranks whose records are whole. All ranks keep the same pace, so any of them show the job's speed."""
    job = _Job(plan, ranks, statistics.median(rank.summary.step_seconds for rank in ranks))
    if not validity.is_possible(job.tflops, max(normal.max_tflops(rank.summary.card) for rank in ranks)):
        yield validity.impossible_speed("The training speed", job.tflops, "TFLOP/s")
        return
    median, longest = statistics.median(r.summary.median for r in ranks), max(r.summary.longest for r in ranks)
    yield from (*_throughput(job), *_mfu(job))
    message = f"A step takes {1000 * median:,.1f} ms (median), and {1000 * longest:,.1f} ms at the most."
    yield _STEP_TIME("pass", message, value=round(1000 * median, 3), unit="ms")
    if node_steps := [
        rank.summary.plan.node_step for rank in ranks if rank.summary.plan and rank.summary.plan.node_step
    ]:
        # One node cannot know whether another node, or the network, has held it up.
        yield from _scaling(job, max(node_steps), median) if len(ranks) == plan.world else ()
        yield from _slow_nodes(job) if job.is_judged else ()


def _throughput(job: _Job) -> Iterator[Finding]:
    rate, shape = job.tokens_per_second, job.plan.shape
    message = f"{rate:,.0f} tokens/s for each GPU, with {shape} ({shape.parameters:,} parameters)."
    finding = _THROUGHPUT("pass", message, value=round(rate, 1), unit="tokens/s")
    if job.is_judged:
        finding = replace(finding, speed=f"training of {shape}")
    if (expected := _expected_tflops(job)) and len(job.ranks) == job.plan.world:
        expected_rate = rate * expected[0] / job.tflops
        limit = round(_LEAST_OF_THE_REFERENCE * expected_rate, 1)
        if rate < limit:
            message = f"{message} One healthy GPU on its own reaches {expected_rate:,.0f}."
            finding = replace(finding, status="warn", code=_SLOW.name, message=message, action=_SLOW.action)
        finding = replace(finding, expected=round(expected_rate, 1), limit=limit, source=expected[1])
    yield finding
    # The floor is for the standard model. A smaller one would reach it too easily, and a deeper one never.
    standard_rate = 1e12 * job.tflops / STANDARD.flop_per_token
    yield from _floor(job, "llm_min_tokens_per_s", standard_rate, "tokens/s", f"The speed, converted to {STANDARD},")


def _expected_tflops(job: _Job) -> tuple[float, str] | None:
    """Returns the reference, lowered for the slowest GPU, or None if it does not apply to this job."""
    plan, runs = job.plan, [rank.summary for rank in job.ranks]
    references = {normal.llm_step(run.card, run.limits) for run in runs}
    # A whole NVLink board has no slow links by design.
    is_board = tables.is_whole_board(job.run.card.model, plan.shards) and job.run.limits.nvlinks != 0
    collectives = max(0 if is_board else plan.seconds_in_node, plan.seconds_across_nodes)
    waits_for_links = collectives > _HIDDEN_SHARE * _compute_seconds(job)
    if not job.is_judged or plan.limit or waits_for_links or None in references or job.is_disturbed:
        return None
    reference = min(filter(None, references), key=lambda reference: reference.value)
    own = [run.own_tflops for run in runs]
    return reference.value * min(own) / statistics.median(own), reference.source


def _compute_seconds(job: _Job) -> float:
    shape, own = job.plan.shape, statistics.median(rank.summary.own_tflops for rank in job.ranks)
    return shape.tokens * shape.flop_per_token / (own * 1e12)


def _mfu(job: _Job) -> Iterator[Finding]:
    peaks = [normal.peak_tflops(rank.summary.card) for rank in job.ranks]
    percent, shape = None, job.plan.shape
    if all(peaks):
        peak = statistics.fmean(filter(None, peaks))
        percent = 100 * job.tflops / peak
        message = (
            f"MFU {percent:.1f}%: {job.tflops:,.0f} of a peak of {peak:,.0f} TFLOP/s. A token counts as "
            f"6 x parameters + 12 x layers x width x length = {shape.flop_per_token / 1e9:.3g} GFLOP."
        )
        yield _MFU("pass", message, value=round(percent, 2), unit="%")
    elif not job.run.is_rehearsal:
        yield _NO_PEAK("skip", f"{_NO_PEAK.meaning} Each GPU reaches {job.tflops:,.3g} TFLOP/s.")
    yield from _floor(job, "llm_min_mfu", percent, "%", "The MFU")


def _scaling(job: _Job, node_step: float, step: float) -> Iterator[Finding]:
    percent, across = 100 * node_step / step, job.plan.seconds_across_nodes
    message = (
        f"Scaling efficiency {percent:.0f}%, compared with {1000 * node_step:,.1f} ms a step within the slowest node."
    )
    finding = _SCALING("pass", message, value=round(percent, 1), unit="%")
    if not job.is_judged or job.is_disturbed or job.run.limits.llm_min_scaling:
        yield from [finding] * (percent >= (job.run.limits.llm_min_scaling or 0) or not job.is_judged)
    elif across > _HIDDEN_SHARE * node_step:
        message = f"{message} It is not judged, as the network needs {1000 * across:,.0f} ms for a step's gradients."
        yield _NETWORK_BOUND("skip", message, value=finding.value, unit="%")
    else:
        finding = _SCALES_POORLY("warn", message) if percent < _LEAST_SCALING else finding
        yield with_limit(finding, round(percent, 1), "%", _LEAST_SCALING, tables.DEFAULT_SOURCE)
    yield from _floor(job, "llm_min_scaling", percent, "%", "The scaling efficiency")


def _floor(job: _Job, setting: str, value: float | None, unit: str, subject: str) -> Iterator[Finding]:
    if not (floor := getattr(job.run.limits, setting)) or job.run.is_rehearsal:
        return
    if value is None or not job.is_judged:
        yield _FLOOR_NOT_JUDGED("error", f"limits.{setting} is set, but this run gave no figure to compare with it.")
        return
    finding = _REACHES_FLOOR("pass", f"{subject} is {value:,.1f} {unit}.")
    if value < floor:
        finding = _UNDER_FLOOR("fail", f"{subject} is {value:,.1f} {unit}, which is under the site's floor.")
        finding = disturbed(finding, _NEIGHBOUR, Config()) if job.is_disturbed else finding
    yield with_limit(finding, round(value, 1), unit, floor, f"limits.{setting}")


def _slow_nodes(job: _Job) -> Iterator[Finding]:
    """Compares each node's step, taken with no other node, with its peers'. A slow GPU has a finding of its own."""
    by_node, by_kind = defaultdict(list), defaultdict[str, dict[str, tuple[float, float]]](dict)
    for rank in job.ranks:
        by_node[rank.node].append(rank.summary)
    for node, runs in by_node.items():
        if (plan := runs[0].plan) and plan.node_step and not any(run.is_disturbed for run in runs):
            by_kind[plan.first_step[1]][node] = plan.node_step, min(run.own_tflops for run in runs)
    for nodes in (nodes for nodes in by_kind.values() if len(nodes) >= MIN_PEERS):
        usual_step, usual_tflops = sorted(nodes.values())[(len(nodes) - 1) // 4]  # Most of the nodes may be slow.
        for node, (step, tflops) in nodes.items():
            limit = usual_step * max(1, usual_tflops / tflops) / _LEAST_OF_THE_PEERS
            if step > limit:
                message = f"Its own step takes {1000 * step:,.0f} ms, and its peers' take {1000 * usual_step:,.0f} ms."
                source = f"the fastest quarter of {len(nodes):,} nodes"
                yield with_limit(
                    _NODE_SLOW("warn", message, node=node), round(1000 * step, 1), "ms", round(1000 * limit, 1), source
                )
