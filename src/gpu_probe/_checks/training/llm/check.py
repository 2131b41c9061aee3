"""Burns in with a Llama-style training run, and judges the records of all its ranks together."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from gpu_probe._checks.training import replicas
from gpu_probe._checks.training.llm import corruption, measuring, readings, speed_rules
from gpu_probe._checks.training.llm.readings import Plan, Progress, Settings
from gpu_probe._checks.training.llm.summary import RankRun
from gpu_probe._model.check import TrainingCheck
from gpu_probe._model.codes import Code, with_limit
from gpu_probe._model.comparisons import AcrossRanks, Fingerprint, Fingerprints, Rank, Speeds, Symptom
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence
from gpu_probe._rules.outcomes import SECONDARY_FAILURE
from gpu_probe._rules.tables import DEFAULT_SOURCE

_LEARNING_MARGIN, _EXPLODED = 0.9, 2
_OTHER_TORCH = "Run again with another --seed. If this repeats, try another build of torch."
_SMALLER_BECAUSE = {
    "memory": "a GPU has too little free memory for more",
    "network": "the links between the GPUs are too slow for more",
    "settings": "[checks.llm] allows no more",
}

_UNSUITED = Code("llm.gpu-unsuited", "The GPU is too old or too small to train the model.", gap="not-applicable")
_OTHER_UNSUITED = Code(
    "llm.other-gpu-unsuited",
    "Another GPU of the job is too old or too small to train the model.",
    "Run the training stage without that GPU's node.",
    gap="left-out",
)
_SMALLER_MODEL = Code("llm.smaller-model", "The model is smaller than the one that large, well-connected GPUs get.")
_STEPS_MISSING = Code(
    "llm.steps-missing", "The rank's steps are not all recorded, or do not fill the planned time.", "Run again."
)
_LEARNS = Code("llm.learns", "The loss fell as it should.")
_NOT_LEARNING = Code("llm.not-learning", "The loss did not fall as it should.", _OTHER_TORCH, cleared_by=_LEARNS)
_DIVERGED = Code(
    "llm.diverged", "The loss or a weight is not finite, and no vote shows why.", _OTHER_TORCH, cleared_by=_LEARNS
)

_Ranks = Sequence[Rank[RankRun]]


def judge_alone(evidence: Evidence[Progress]) -> Iterator[Finding]:
    if unsuited := evidence.readings[0].unsuited:
        yield (_UNSUITED if unsuited.is_this_gpu else _OTHER_UNSUITED)("skip", unsuited.reason)
    elif len(_of_the_layer(evidence)) > 1 and not _has_lost_a_vote(evidence):
        yield corruption.PASSING("fail", "While one layer was timed, its repeats of the same work gave different bits.")


def _of_the_layer(evidence: Evidence[Progress]) -> set[str]:
    return {result for reading in evidence.readings if reading.alone for result in reading.alone.fingerprints}


def _has_lost_a_vote(evidence: Evidence[Progress]) -> bool:
    return any(reading.dissent for reading in evidence.readings)


def judge(all_ranks: _Ranks) -> Iterator[Finding]:
    yield from corruption.judge(all_ranks)
    whole, has_diverged = [], False
    for rank in (rank for rank in all_ranks if rank.is_done and not rank.summary.dissent and not rank.summary.unsuited):
        run, end = rank.summary, rank.summary.end
        if end and (not end.is_voter or (end.outvoted and not end.is_finite)):
            yield rank.attribute(SECONDARY_FAILURE("skip"))
        elif end and (not end.is_finite or (run.is_whole and run.lowest_loss is None)):
            has_diverged = True
        elif run.plan and run.is_whole and run.checked:
            whole.append(rank)
        else:
            yield rank.attribute(_STEPS_MISSING("error"))
    if has_diverged:
        yield _DIVERGED("error")
    elif whole and (plan := whole[0].summary.plan):
        yield from _judge_whole(whole, plan)


def _judge_whole(ranks: _Ranks, plan: Plan) -> Iterator[Finding]:
    learning, differing = _learning(ranks, plan), list(_replicas(ranks))
    yield from (learning, *differing)
    if plan.limit:
        yield _SMALLER_MODEL("skip", f"The model has only {plan.shape}, because {_SMALLER_BECAUSE[plan.limit]}.")
    if learning.is_alarm or any(finding.suspects for finding in differing):
        return
    named = {(finding.node, finding.rank) for finding in differing}
    yield from (rank.attribute(_passed(rank.summary)) for rank in ranks if (rank.node, rank.number) not in named)
    if not any(rank.summary.end and rank.summary.end.outvoted for rank in ranks):  # Tries cost time.
        yield from speed_rules.judge(ranks, plan) if all(rank.summary.own_tflops > 0 for rank in ranks) else ()


def _passed(run: RankRun) -> Finding:
    share = round(100 * run.checked / run.steps, 1)
    if run.checked == run.steps and run.plan:
        message = f"In all {run.steps:,} steps, the bits of every operator were those of the other ranks."
        has_one_gpu = run.plan.world == run.plan.ranks_per_gpu
        return (corruption.REPEATS if has_one_gpu else corruption.AGREES)(
            "pass", message, value=share, unit="% of steps"
        )
    message = f"{run.checked:,} of {run.steps:,} steps were repeated, with the same bits in every operator."
    return corruption.REPEATS("pass", message, value=share, unit="% of steps")


def _learning(ranks: _Ranks, plan: Plan) -> Finding:
    first = statistics.median(rank.summary.first_loss or 0 for rank in ranks)
    lowest = statistics.median(rank.summary.lowest_loss or 0 for rank in ranks)
    limit = _LEARNING_MARGIN * min(first, math.log(plan.shape.vocabulary))
    if (last := statistics.median(rank.summary.last_loss for rank in ranks)) > _EXPLODED * first:
        lowest = last
    change = f"from {first:.3g} to {lowest:.3g} in {ranks[0].summary.steps:,} steps"
    if 0 < lowest <= limit:
        finding = _LEARNS("pass", f"The loss fell {change}.")
    else:
        finding = _NOT_LEARNING("error", f"Training does not learn: the loss went {change}.")
    return with_limit(finding, round(lowest, 4), "loss", round(limit, 4), DEFAULT_SOURCE)


def _replicas(ranks: _Ranks) -> Iterator[Finding]:
    """Compares the stored fingerprints of each shard. The ranks have compared them too, after every step."""
    by_shard = defaultdict(list)
    for rank in ranks:
        if end := rank.summary.end:
            by_shard[end.shard].append((rank, end.replica))
    findings = dict.fromkeys(f for same in by_shard.values() if len(same) > 1 for f in replicas.judge(same))
    alarms = [finding for finding in findings if finding.is_alarm]
    yield from alarms or list(findings)[:1]


def fingerprints(evidence: Evidence[Progress]) -> Iterator[Fingerprint]:
    """This work is the same in every run, so a retest can vote on it with the GPUs of the earlier run."""
    if not (plan := evidence.readings[0].plan) or _has_lost_a_vote(evidence):
        return
    digest, conditions = plan.first_step
    yield Fingerprint("the first training step", conditions, digest)
    if plan.node_fingerprint:
        yield Fingerprint("the steps within the node", conditions, plan.node_fingerprint)
    if len(results := _of_the_layer(evidence)) == 1:
        yield Fingerprint(f"one layer of width {plan.alone.width}", conditions, results.pop())


def _progress(reading: Progress) -> str:
    if not (window := reading.window) or window.loss is None:
        return ""
    pace = f"{1000 * window.median:,.0f} ms a step"
    return f"step {window.last_step:,} after {window.ended:,.0f} s, {pace}, loss {window.loss:.3g}"


CHECK = TrainingCheck(
    name=readings.NAME,
    proves="A Llama-style model trains under FSDP at normal speed, and the GPUs agree on every operator's bits.",
    level="standard",
    reading=Progress,
    measure=measuring.measure,
    judge=judge_alone,
    timeout=lambda config: config.timeouts.start,
    duration=readings.planned_seconds,
    progress=_progress,
    settings=Settings,
    rules=[
        Speeds(speed_rules.own_speeds),
        AcrossRanks(RankRun.of, judge),
        Fingerprints(fingerprints),
        Symptom(lambda evidence: len(_of_the_layer(evidence)) > 1),
    ],
)
