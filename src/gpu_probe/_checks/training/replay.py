"""Every rank runs the same training steps alone, so that DDP's averaging cannot hide silent data corruption."""

import math
from collections.abc import Iterator

import msgspec

from gpu_probe._checks.training import frame, train
from gpu_probe._model.check import TrainingCheck
from gpu_probe._model.codes import RETEST, Code, with_limit
from gpu_probe._model.comparisons import Fingerprint, Fingerprints, SameReadingCount, Symptom
from gpu_probe._model.config import Config
from gpu_probe._model.quantities import Tally
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence, Task

_UNSTEADY = Code("replay.unsteady", "Repeats of the same training steps give different bits.", RETEST)
_NOT_FINITE = Code(
    "replay.not-finite",
    "The loss or the gradient is not finite, in steps that cannot diverge.",
    "If only this GPU is affected, exclude the node. If others are too, try another build of torch.",
)
_NOT_REPEATED = Code("replay.not-repeated", "The steps were not repeated.", "Run again.")
_OK = Code("replay.ok", "The same training steps repeat bit for bit.")


class Repeat(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    steps: Tally
    conditions: str
    fingerprint: str
    is_finite: bool = True
    differs_from: int | None = None
    """The first step at which this repeat differs from the first repeat."""


def sizes(config: Config) -> tuple[int, int]:
    """Returns the number of repeats, and the number of steps in each."""
    if config.rehearsal:
        return 2, 2
    steps, batch_size = config.training_size
    # A repeat has to fit into the timeout of one step.
    return 30 if config.level == "deep" else 3, max(2, min(steps, 50, 50 * 1024 // batch_size))


def measure(task: Task) -> Iterator[Repeat]:
    replica, (repeats, steps) = train.replica_of(task.config, task.gpus), sizes(task.config)
    conditions, first = replica.replay_conditions(steps), None
    for _ in range(repeats):
        step_results, fingerprint = replica.replay(steps)
        first = first or step_results
        differing = (step for step, (a, b) in enumerate(zip(step_results, first, strict=True), 1) if repr(a) != repr(b))
        yield Repeat(
            steps=steps,
            conditions=conditions,
            fingerprint=fingerprint,
            is_finite=all(math.isfinite(loss) for loss, _ in step_results),
            differs_from=next(differing, None),
        )
        # Without this barrier, a fast rank would later wait for all of a straggler's remaining repeats at once.
        replica.group.gather_text("", "the replay")


def _unsteady(evidence: Evidence[Repeat]) -> list[Repeat]:
    return [repeat for repeat in evidence.readings if repeat.fingerprint != evidence.readings[0].fingerprint]


def judge(evidence: Evidence[Repeat]) -> Iterator[Finding]:
    repeats, steps = evidence.readings, evidence.readings[0].steps
    if unsteady := _unsteady(evidence):
        step = min(repeat.differs_from or steps for repeat in unsteady)
        finding = _UNSTEADY("fail", f"Repeats of the same {steps} steps give different bits from step {step}.")
        yield with_limit(finding, len(unsteady), "repeats", 0, "its own first result")
    elif not all(repeat.is_finite for repeat in repeats):
        yield _NOT_FINITE("error")
    elif len(repeats) < 2 or not all(repeat.steps for repeat in repeats):
        yield _NOT_REPEATED("error")
    else:
        yield _OK("pass", f"{steps} forward and backward steps, run {len(repeats)} times, repeat bit for bit.")


def fingerprints(evidence: Evidence[Repeat]) -> Iterator[Fingerprint]:
    if not _unsteady(evidence):
        first = evidence.readings[0]
        yield Fingerprint("the gradients of the same training steps", first.conditions, first.fingerprint)


CHECK = TrainingCheck(
    name="replay",
    proves="The same training steps give the same bits each time, and on every GPU.",
    level="quick",
    reading=Repeat,
    measure=measure,
    judge=judge,
    timeout=frame.start_deadline,
    rules=[Fingerprints(fingerprints), Symptom(lambda evidence: bool(_unsteady(evidence))), SameReadingCount()],
)
