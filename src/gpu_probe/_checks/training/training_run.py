"""Defines what each rank records of a training run, and judges the records of all ranks together."""

import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Annotated

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.compute.throughput import Setting
from gpu_probe._checks.training import replicas
from gpu_probe._model.codes import RETEST, Code, with_limit
from gpu_probe._model.comparisons import Rank
from gpu_probe._model.quantities import Duration, Loss, Size
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence
from gpu_probe._rules.outcomes import SECONDARY_FAILURE
from gpu_probe._rules.tables import DEFAULT_SOURCE
from gpu_probe._rules.votes import MIN_PEERS, is_most

WARM_UP = 2
"""The number of steps that are not timed: NCCL connects in the first, and DDP arranges its buckets in the second."""
_RANDOM_GUESS_LOSS = math.log(10)
_MARGIN = 0.9
_LAST_SHARE = 0.2
_MIN_STEPS = 10  # In fewer steps, the loss can fall by chance.
# At these sizes and above, healthy runs on CIFAR10 easily beat the margin: see docs/training.md.
_ENOUGH_STEPS, _ENOUGH_LR_TIMES_STEPS = 200, 2
_ENOUGH_IMAGES_PER_RANK, _ENOUGH_IMAGES_PER_STEP = 64, 512
_EXPLODED, _BEYOND_RECOVERY = 10 * _RANDOM_GUESS_LOSS, 1000
_NOT_THE_HARDWARE = "Restore --lr if you changed it. If not, try --data synthetic, or another build of torch."


_LEARNS = Code("train.learns", "The loss fell as it should.")
_DIVERGED = Code(
    "train.diverged",
    "The loss is not finite, and no rank stands out as its source.",
    _NOT_THE_HARDWARE,
    cleared_by=_LEARNS,
)
_OLD_RECORDS = Code(
    "train.old-records", "This run has an old record format, which shows only whether the loss is finite."
)
_END_NOT_RECORDED = Code(
    "train.end-not-recorded", "The rank's parameters, first loss or times are not recorded.", "Run again."
)
_STEPS_MISSING = Code("train.steps-missing", "Not all training steps are recorded.", "Run again.")
_OK = Code("train.ok", "The rank completed all its training steps.")
_NOT_FINITE = Code(
    "train.not-finite", "One rank's loss or gradient became NaN or infinite before that of the other ranks.", RETEST
)
_TOO_SHORT = Code(
    "train.too-short",
    "The run is too short to tell whether it learns.",
    "The default sizes and --lr are enough on a GPU.",
)
_NOT_LEARNING = Code("train.not-learning", "The loss did not fall as it should.", _NOT_THE_HARDWARE, cleared_by=_LEARNS)
_LOSS_DIFFERS = Code("train.loss-differs", "One rank's loss is far above the others'.", RETEST, cleared_by=_LEARNS)
_NOT_TIMED = Code("train.not-timed", "The run is too short to be timed.")
_THROUGHPUT = Code("train.throughput", "The throughput of all ranks together, in images per second.")
_STEP_TIME = Code("train.step-time", "The time that a training step takes.")
_SCALING_EFFICIENCY = Code(
    "train.scaling-efficiency", "The speed of a step, compared with a step with no communication."
)
_SYNTHETIC_DATA = Code(
    "train.synthetic-data",
    "Synthetic images were used instead of CIFAR10.",
    "To train on CIFAR10, put cifar-10-python.tar.gz in a --data_path that all nodes share.",
)
_NO_CUDA_GRAPH = Code("train.no-cuda-graph", "The rank trained without a CUDA graph, which loads the GPU less.")


class StepTimes(msgspec.Struct, frozen=True):
    """The seconds per step, after the warm-up."""

    mean: Duration
    median: Duration
    p99: Duration
    alone: Duration
    """The median time of a step with no communication."""
    compute: Annotated[list[Duration], msgspec.Meta(min_length=1)]
    """The median time of the forward and backward pass, for each quarter of the run if it is long enough."""


class Steps(msgspec.Struct, omit_defaults=True):
    """What is new since the previous reading. A loss of None stands for NaN or infinity."""

    planned: Size = 0
    stride: Annotated[int, msgspec.Meta(ge=1)] = 1
    batch_size: Size = 0
    world: Size = 0
    lr: float = 0
    device: str = ""
    number_type: str = "fp32"
    data: str = ""
    note: str = ""
    why_eager: str = ""
    first_loss: Loss | None = None
    losses: list[Loss | None] = []
    """Each entry is the mean loss of `stride` steps."""
    not_finite_from: int | None = None
    """The first step at which the loss or the rank's own gradient was not finite."""
    highest_loss: float | None = None
    """The highest loss before the step `not_finite_from`."""
    times: StepTimes | None = None
    setting: Setting | None = None
    replica: tuple[str, str] | None = None
    """The fingerprint of the parameters at the end, and the conditions on which their bits may depend."""
    seconds: float | None = None
    """Only the oldest record format has this field. That format has nothing to judge except the losses."""


class RankSummary(msgspec.Struct, frozen=True):
    """A summary of one rank's training run."""

    about: Steps
    recorded: int
    """The number of steps that are recorded."""
    not_finite_from: float
    """The first step that was not finite, or infinity if there was none."""
    highest_loss: float
    last_loss: float
    times: StepTimes | None
    replica: tuple[str, str] | None

    @classmethod
    def of(cls, evidence: Evidence[Steps]) -> "RankSummary":
        readings, first = evidence.readings, evidence.readings[0]
        losses = [loss for reading in readings for loss in reading.losses]
        finite = [loss for loss in losses if loss is not None]
        not_finite = next((reading for reading in readings if reading.not_finite_from), Steps())
        first_null_step = first.stride * losses.index(None) + 1 if None in losses else math.inf
        last = finite[-math.ceil(_LAST_SHARE * len(finite)) :] or [math.nan]
        return cls(
            about=replace(first, losses=[]),
            recorded=min(len(losses) * first.stride, first.planned),
            not_finite_from=not_finite.not_finite_from or first_null_step,
            highest_loss=max([not_finite.highest_loss or 0, *finite]),
            last_loss=sum(last) / len(last),
            times=readings[-1].times if readings[-1].setting else None,
            replica=readings[-1].replica,
        )


_Ranks = Sequence[Rank[RankSummary]]


def judge_first_layout(evidence: Evidence[Steps]) -> Iterator[Finding]:
    first, *later = evidence.readings
    if first.seconds is None:
        return
    summary, seconds = RankSummary.of(evidence), sum(reading.seconds or 0 for reading in later)
    if summary.not_finite_from < math.inf:
        yield _DIVERGED("error", f"The loss is not finite at step {summary.not_finite_from}.")
    else:
        rate = round((first.planned - 1) * first.batch_size / seconds, 1) if seconds else None
        yield _missing_steps(summary) or replace(_finished(first), value=rate, unit="images/s")
    yield _OLD_RECORDS("skip")


def judge(all_ranks: _Ranks) -> Iterator[Finding]:
    if not (ranks := [rank for rank in all_ranks if rank.summary.about.seconds is None]):
        return
    done = [rank for rank in ranks if rank.is_done]
    if (step := min(rank.summary.not_finite_from for rank in ranks)) < math.inf:
        yield from _not_finite(ranks, int(step))
        return
    complete = []
    for rank in done:
        if short := _missing_steps(rank.summary):
            yield rank.attribute(short)
        elif not (rank.summary.replica and rank.summary.about.first_loss) or (
            not rank.summary.times and rank.summary.recorded > WARM_UP
        ):
            yield rank.attribute(_END_NOT_RECORDED("error"))
        else:
            complete.append(rank)
    if not complete:
        return
    learning = _learning(complete)
    differing = [
        *replicas.judge([(rank, rank.summary.replica) for rank in complete if rank.summary.replica]),
        *(() if learning.is_alarm else _loss_outliers(complete)),
    ]
    yield from (*differing, learning, *_notes(complete))
    if learning.is_alarm:
        return
    finished, named = _finished(complete[0].summary.about), {(finding.node, finding.rank) for finding in differing}
    if not any(finding.suspects for finding in differing):
        yield from (rank.attribute(finished) for rank in complete if (rank.node, rank.number) not in named)
    yield from _speed(complete)


def _missing_steps(summary: RankSummary) -> Finding | None:
    if 0 < summary.recorded == summary.about.planned:
        return None
    return _STEPS_MISSING("error", f"Only {summary.recorded} of {summary.about.planned} steps are recorded.")


def _finished(about: Steps) -> Finding:
    ranks = f"{about.world} x {about.device} in {about.number_type}"
    return _OK("pass", f"{about.planned} steps on {about.data} images, {ranks}.")


def _not_finite(ranks: _Ranks, step: int) -> Iterator[Finding]:
    """Blames the ranks that had a NaN first, since DDP spreads one rank's NaN to all ranks in the next step."""
    first = [rank for rank in ranks if rank.summary.not_finite_from == step]
    later = [rank for rank in ranks if rank.summary.not_finite_from > step]
    still_finite = [rank for rank in later if rank.summary.recorded >= step or rank.summary.not_finite_from < math.inf]
    exploded = any(rank.summary.highest_loss > _EXPLODED for rank in still_finite)
    if exploded or not still_finite or is_most(len(first), len(first) + len(still_finite)):
        world = ranks[0].summary.about.world
        if len(ranks) < world:
            message = f"The loss is not finite from step {step}, by the records of {len(ranks)} of {world} ranks."
            yield _DIVERGED(
                "error", message, "`gpu-probe report` on all ranks' records shows where it began.", unit="loss"
            )
        else:
            message = f"Training diverged: the loss is not finite from step {step}, and no rank stands out."
            yield _DIVERGED("error", message, unit="loss")
        return
    message = f"Its loss or gradient is not finite at step {step}, unlike that of {len(still_finite):,} other rank(s)."
    finding = _NOT_FINITE("fail", message, value=step, unit="step", source="the other ranks")
    if first[0].summary.about.number_type == "fp16":
        finding = replace(finding, status="error", action="fp16 can overflow: run again with another --seed.")
    yield from (rank.attribute(finding) for rank in first)
    secondary = {rank.node for rank in later} - {rank.node for rank in first}
    yield from (SECONDARY_FAILURE("skip", node=node) for node in sorted(secondary))


def _learning(ranks: _Ranks) -> Finding:
    about = ranks[0].summary.about
    first = statistics.median(rank.summary.about.first_loss or 0 for rank in ranks)
    last, limit = statistics.median(rank.summary.last_loss for rank in ranks), _MARGIN * min(first, _RANDOM_GUESS_LOSS)
    change = f"from {first:.3g} to {last:.3g} in {about.planned} steps"
    finding = _LEARNS("pass", f"The loss fell {change}.", value=round(last, 4), unit="loss")
    if last <= limit and about.planned >= _MIN_STEPS:
        return replace(finding, limit=round(limit, 4), source=DEFAULT_SOURCE)
    if not _is_long_enough(about) and last < _BEYOND_RECOVERY:
        return _TOO_SHORT("skip", f"The run is too short to tell whether it learns: the loss went {change}.")
    message = f"Training does not learn: the loss went {change}."
    return _NOT_LEARNING(
        "error", message, value=finding.value, unit="loss", limit=round(limit, 4), source=DEFAULT_SOURCE
    )


def _is_long_enough(about: Steps) -> bool:
    return (
        about.planned >= _ENOUGH_STEPS
        and about.planned * about.lr >= _ENOUGH_LR_TIMES_STEPS
        and about.batch_size >= _ENOUGH_IMAGES_PER_RANK
        and about.batch_size * about.world >= _ENOUGH_IMAGES_PER_STEP
    )


def _loss_outliers(ranks: _Ranks) -> Iterator[Finding]:
    """Yields the ranks with a much higher loss. Over thousands of images, healthy ranks have almost the same loss."""
    peer_median = statistics.median(rank.summary.last_loss for rank in ranks)
    limit = round(2 * peer_median + 1, 4)
    for rank in ranks if len(ranks) >= MIN_PEERS and _is_long_enough(ranks[0].summary.about) else ():
        if (loss := rank.summary.last_loss) > limit:
            finding = _LOSS_DIFFERS("fail", f"Its loss ends at {loss:.3g}, and the other ranks' at {peer_median:.3g}.")
            yield rank.attribute(with_limit(finding, round(loss, 4), "loss", limit, "the other ranks"))


def _speed(ranks: _Ranks) -> Iterator[Finding]:
    about, timed = ranks[0].summary.about, [rank.summary.times for rank in ranks if rank.summary.times]
    if not timed:
        yield _NOT_TIMED("skip")
        return
    mean, median, p99, alone = (
        statistics.median(getattr(times, name) for times in timed) for name in ("mean", "median", "p99", "alone")
    )
    rate, efficiency = about.world * about.batch_size / mean, 100 * alone / median
    yield _THROUGHPUT("pass", f"{rate:,.0f} images/s in total.", value=round(rate, 1), unit="images/s")
    message = f"A step takes {1000 * median:,.1f} ms (median), {1000 * p99:,.1f} ms (p99)."
    yield _STEP_TIME("pass", message, value=round(1000 * median, 3), unit="ms")
    message = f"Scaling efficiency {efficiency:.0f}%, compared with {1000 * alone:,.1f} ms with no communication."
    yield _SCALING_EFFICIENCY("pass", message, value=round(efficiency, 1), unit="%")


def _notes(ranks: _Ranks) -> Iterator[Finding]:
    if note := ranks[0].summary.about.note:
        yield _SYNTHETIC_DATA("skip", f"Synthetic images were used: {note}.")
    for rank in ranks:
        if why := rank.summary.about.why_eager:
            message = f"It trained without a CUDA graph, which loads the GPU less: {why.rstrip('.')}."
            yield rank.attribute(_NO_CUDA_GRAPH("skip", message))
