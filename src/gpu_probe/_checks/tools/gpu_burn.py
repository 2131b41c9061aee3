"""Runs gpu-burn on all GPUs at once, and judges its text: it exits 0 on FAULTY, and prints OK after no work."""

import math
import os
from collections.abc import Iterator

from msgspec.structs import replace

from gpu_probe._checks.tools import upstream
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.comparisons import Speed, Speeds
from gpu_probe._model.config import Config
from gpu_probe._model.gpu_state import Card
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._model.task import Evidence, Task
from gpu_probe._parsers import gpu_burn
from gpu_probe._rules import validity
from gpu_probe._rules.tables import speeds as normal

_DEFAULT_SECONDS = 30
_GRACE_SECONDS = 45
_STALL_SECONDS = 5
_FIND_THE_CAUSE = "Exclude the node, and run `gpu-probe node --level quick` on it, which also looks for the cause."

_NO_SPEED = Code(
    "gpu-burn.no-speed",
    "gpu-burn reported a speed only for its first batch, which is not judged.",
    "Run it for longer.",
    is_unavailable=True,
    is_timed=True,
)
_WRONG_VALUES = Code("gpu-burn.wrong-values", "gpu-burn counted wrong results.", RETEST)
_FAULTY = Code("gpu-burn.faulty", "gpu-burn reports the GPU as FAULTY, but its error counts are missing.", RETEST)
_OK = Code("gpu-burn.ok", "gpu-burn finished with no errors.")


class Burn(upstream.ToolRun[gpu_burn.BurnLog], frozen=True):
    pass


def seconds(config: Config) -> int:
    return math.ceil(config.duration) if config.duration and config.level != "deep" else _DEFAULT_SECONDS


def measure(task: Task) -> Iterator[Burn]:
    # The script's default is 10 s, which a cold driver with many GPUs can use up at start-up.
    grace = os.environ.get("GPU_BURN_GRACE") or str(int(min(_GRACE_SECONDS, 10 + task.config.timeouts.check)))
    arguments = [str(seconds(task.config))]
    yield Burn(*upstream.run_script("run_gpu_burn.sh", task, gpu_burn.parse, arguments, {"GPU_BURN_GRACE": grace}))


def judge(evidence: Evidence[Burn]) -> Iterator[Finding]:
    run = evidence.readings[0]
    log, gpus = run.output, evidence.gpus
    stopped = sum(burned.died or not burned.products for burned in log.gpus)
    findings = [_judge_gpu(run, burned, stopped) for burned in log.gpus]
    identified = gpus if len(gpus) == len(log.gpus) else [None] * len(log.gpus)
    impossible = [_impossible(burned, _card(evidence, gpu)) for gpu, burned in zip(identified, log.gpus, strict=True)]
    yield from (replace(finding, gpu=gpu) for finding, gpu in zip(impossible, identified, strict=True) if finding)
    if not findings:
        yield upstream.unfinished(run, "gpu-burn tested no GPU", log.complaints)
    elif (expected := len(gpus) or log.tested or len(findings)) != len(findings):
        yield upstream.unfinished(run, f"gpu-burn reported on {len(findings)} GPUs, not {expected}", log.complaints)
        # The positions no longer identify the GPUs, but wrong results still fail the node.
        yield from (finding for finding in findings if finding.status == "fail")
    elif all(finding.status == "pass" for finding in findings) and (run.exit_code or log.complaints):
        yield upstream.unfinished(run, "gpu-burn reported OK but did not exit cleanly", log.complaints)
    else:
        kept = [index for index, finding in enumerate(findings) if finding.is_alarm or not impossible[index]]
        yield from (replace(findings[index], gpu=identified[index]) for index in kept)
        untimed = (index for index in kept if findings[index].status == "pass" and not log.gpus[index].rates)
        yield from (_NO_SPEED("skip", gpu=gpus[index] if gpus else None) for index in untimed)


def _card(evidence: Evidence[Burn], gpu: Gpu | None) -> Card:
    models = evidence.readings[0].output.models
    return evidence.cards.get((gpu and gpu.uuid) or "") or Card(model=models[0] if len(models) == 1 else None)


def _ceiling(card: Card) -> float:
    return 1000 * normal.max_tflops(card)


def _impossible(gpu: gpu_burn.BurnedGpu, card: Card) -> Finding | None:
    """Checks every rate, because the median would hide a few impossible ones. Before its first batch a GPU has none."""
    if gpu.impossible_rate:
        return upstream.impossible_figure("gpu-burn", gpu.impossible_rate)
    last = [gpu.gflops] if gpu.products and (gpu.gflops is not None or not gpu.rates) else []
    ceiling = _ceiling(card)
    for rate in (*gpu.rates, *last, *filter(None, [gpu.max_gflops])):
        if not validity.is_possible(rate, ceiling):
            return validity.impossible_speed("gpu-burn's rate", rate, "GFLOP/s")
    return None


def _judge_gpu(run: Burn, gpu: gpu_burn.BurnedGpu, stopped: int) -> Finding:
    log = run.output
    if gpu.max_errors or (gpu.reported == "FAULTY" and gpu.products and not gpu.died):
        message = f"gpu-burn counted wrong results in {gpu.products} products."
        return _WRONG_VALUES("fail", message, value=gpu.max_errors or None, unit="errors", limit=0, source="gpu-burn")
    if gpu.reported == "FAULTY" and not (log.records or log.complaints or gpu.died):
        return _FAULTY("fail")
    if gpu.died:
        problem = "gpu-burn's worker died"
    elif not gpu.products:
        problem = "gpu-burn finished no work on the GPU"
    elif gpu.reported != "OK":
        problem = "gpu-burn stopped before its verdict"
    elif log.copies is not None and log.copies < 2:
        problem = "gpu-burn had memory for only one result, so it compared nothing"
    elif _stalled(gpu, log.seconds):
        problem = f"gpu-burn finished no work on the GPU after {gpu.last_batch_percent:g}% of the run"
    else:
        value = gpu.median_gflops or gpu.gflops
        return _OK("pass", f"No errors in {gpu.products} products.", value=value, unit="GFLOP/s")
    finding = upstream.unfinished(run, problem, log.complaints)
    # An error line does not name its worker, so it fails a GPU only if no other GPU stopped.
    return finding if stopped == 1 and (gpu.died or not gpu.products) else replace(finding, status="error")


def speeds(evidence: Evidence[Burn]) -> Iterator[Speed]:
    log, saved = evidence.readings[0].output, evidence.gpu_inventory is None
    if len(log.gpus) != len(evidence.gpus):
        return
    mode = log.mode if saved else "fp32"
    for gpu, burned in zip(evidence.gpus, log.gpus, strict=True):
        card = _card(evidence, gpu)
        # The judge reports an impossible rate. That GPU's other rates use the same clock, so they are dropped.
        if (gflops := burned.median_gflops) and not burned.died and not _impossible(burned, card):
            yield Speed(
                name=mode or "Products",
                unit="GFLOP/s",
                values=[gflops],
                reference=normal.gpu_burn(card, evidence.config.limits, mode, log.matrix_size, gflops),
                peers=None if len(log.models) > 1 and saved else (card.model, log.matrix_size),
                settings=card.settings,
                peers_can_fail=bool(card.model),
                ceiling=_ceiling(card),
                depends_on_host=False,
                action=_FIND_THE_CAUSE,
                confounders=[evidence.tool_confounder(gpu)],
                gpu=gpu,
            )


def _stalled(gpu: gpu_burn.BurnedGpu, length: int | None) -> bool:
    """Returns whether the GPU stopped making progress. gpu-burn reports OK for one that hangs after its first batch."""
    # The start-up time does not count towards the time of a batch.
    batch_percent = (gpu.last_batch_percent - gpu.first_batch_percent) / max(gpu.batches - 1, 1)
    if not length:  # Old versions of gpu-burn do not print the duration.
        length, batch_percent = _DEFAULT_SECONDS, batch_percent or gpu.first_batch_percent
    return 100 - gpu.last_batch_percent > max(100 * _STALL_SECONDS / length, 3 * batch_percent)


CHECK = NodeCheck(
    name="gpu-burn",
    proves="Every GPU completes gpu-burn's burn-in with no mismatch between its results.",
    level="standard",
    per="gpu",
    reading=Burn,
    measure=measure,
    judge=judge,
    loads_gpus=True,
    timeout=lambda config: config.timeouts.build + config.timeouts.check + _GRACE_SECONDS,
    duration=lambda config: 0 if config.rehearsal else seconds(config),
    rules=[Speeds(speeds)],
)
