"""The `llm` check on a real GPU, beside the same model's bare loop. Name the parts to run, or none for all.

    runs    Healthy runs of the check alone: alarms, MFU, power, and the fingerprint of the first step.
    loop    The bare loop, which is not deterministic and checks nothing, and what each kind of check costs.
    whole   `gpu-probe run`, and the part of it that `llm` takes.
    deep    A short burn-in at `deep`: the memory that it fills, and whether that stays flat.

Targets: an MFU of 45%, 90% of the power limit, 0.85 of the bare loop, 10% for the checks, 30 s of at most 140 s.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from measuring import PROBE, seconds

LOOP_SECONDS, DEEP_SECONDS = 5, 40


class Run:
    def __init__(self, *arguments: str, config: str = "") -> None:
        with tempfile.TemporaryDirectory(dir=".") as folder:
            (site := Path(folder, "site.toml")).write_text(config)
            options = [f"--out={folder}/run", f"--config={site}", "--data=synthetic"]
            self.seconds, _ = seconds([*PROBE, *arguments, *options])
            self.report = json.loads(Path(folder, "run/report.json").read_text())
            lines = [
                line for path in Path(folder).glob("run/*/train.*.jsonl") for line in path.read_text().splitlines()
            ]
        self.records = list(map(json.loads, lines))
        for finding in self.report["findings"]:
            if finding["status"] not in ("pass", "skip"):
                print("    ALARM", finding["check"], finding["code"], finding["message"])

    def stored(self, part: str, check: str = "llm") -> list[Any]:
        return [r["data"][part] for r in self.records if r.get("check") == check and part in r.get("data", {})]

    def value(self, *codes: str) -> float:
        return next(f["value"] for f in self.report["findings"] if f["check"] == "llm" and f["code"] in codes)

    def power_share(self) -> float:
        """Returns the median of the telemetry's samples from the first step to the last, as a share of the limit."""
        ours = [r["time"] for r in self.records if r.get("check") == "llm" and r["kind"] == "reading"]
        windows = [r["data"] for r in self.records if r.get("data", {}).get("load") == "llm" and "gpus" in r["data"]]
        samples = [pair for w in windows for pair in zip(w["times"], w["gpus"][0]["power_w"], strict=True)]
        watts = statistics.median(power for moment, power in samples if ours[0] <= moment <= ours[-1])
        return float(watts / self.stored("alone")[0]["setting"]["card"]["power_limit_w"])

    def __str__(self) -> str:
        [plan], layer = self.stored("plan"), [speed["tflops"] for speed in self.stored("alone")]
        return (
            f"{self.report['verdict']} in {self.seconds:.1f} s, {plan['shape']['layers']} layers, "
            f"{self.value('llm.throughput'):,.0f} tokens/s, MFU {self.value('llm.mfu'):.1f}%, "
            f"{self.power_share():.1%} of the power limit, {self.value('llm.repeats', 'llm.agrees')}% checked, "
            f"loss {self.value('llm.learns'):.4f}, first step {'/'.join(plan['first_step'])}, one layer {layer}"
        )


def runs(number: int) -> float:
    """Returns the median tokens/s."""
    made = [Run("train", "--only=llm") for _ in range(number)]
    print(*made, sep="\n")
    print(f"{sum(run.report['verdict'] != 'pass' for run in made)} of {number} runs have an alarm, on", end=" ")
    print(*(f"{gpu['name']} {gpu['uuid']}" for gpu in made[0].report["machines"][0]["gpus"]))
    return statistics.median(run.value("llm.throughput") for run in made)


def whole() -> None:
    run = Run("run")
    [took] = (r["seconds"] for r in run.records if r.get("check") == "llm" and r.get("state") == "done")
    has_gpu_burn = any(f["check"] == "gpu-burn" and f["status"] == "pass" for f in run.report["findings"])
    print(f"gpu-probe run, {'with' if has_gpu_burn else 'without'} gpu-burn: {run}\n    llm took {took:.1f} s")


def deep() -> None:
    run = Run("train", "--only=llm", "--level=deep", config=f"checks.llm.seconds = {DEEP_SECONDS}")
    reserved = [window["memory_mib"] for window in run.stored("window")]
    print(f"deep: {run}\n    MiB in each window: {reserved} of {run.stored('plan')[0]['memory_mib']}")


def loop(ours: float | None) -> None:
    """All loops use the check's own model, FSDP and AdamW. This process then holds the GPU, so it comes last."""
    os.environ.update(RANK="0", WORLD_SIZE="1", LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
    import torch
    import torch.distributed as dist
    from torch.nn.attention import SDPBackend

    from gpu_probe._checks.training.llm.sizing import STANDARD
    from gpu_probe._checks.training.llm.workloads.decoder import Layer
    from gpu_probe._checks.training.llm.workloads.sharded import ShardedModel
    from gpu_probe._checks.training.llm.workloads.tokens import Tokens
    from gpu_probe._checks.workloads import repeatable

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.cuda.set_device(device := torch.device("cuda", 0))
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    model, tokens = ShardedModel(STANDARD, 0, device, dist.group.WORLD, None), Tokens(STANDARD, 0, device)
    batches = [tokens.batch(step, 0) for step in range(64)]
    layers = [layer for layer in model._model.modules() if isinstance(layer, Layer)]

    def rate(step: Callable[[torch.Tensor], object]) -> float:
        for batch in batches[:3]:
            step(batch)
        torch.cuda.synchronize()
        began, taken = time.perf_counter(), 0
        while time.perf_counter() < began + LOOP_SECONDS:
            step(batches[(taken := taken + 1) % len(batches)])
        torch.cuda.synchronize()
        return taken * STANDARD.tokens / (time.perf_counter() - began)

    def bare(batch: torch.Tensor) -> None:
        model._optimizer.zero_grad()
        model._model(batch).backward()
        model._optimizer.step()

    def checked(batch: torch.Tensor) -> None:
        model.compute(batch, "", is_checked=True)
        model.update("", is_checked=True).read()

    model._optimizer.param_groups[0]["lr"] /= 5  # The bare loop has no warm-up.
    rates, usual = {}, layers[0].attention_kernels
    for name, kernels in {"cuDNN attention": [SDPBackend.CUDNN_ATTENTION], "flash attention": usual}.items():
        for layer in layers:
            layer.attention_kernels = kernels
        rates[name] = rate(bare)
    fastest = max(rates.values())
    repeatable.make_deterministic()
    rates["deterministic"] = unchecked = rate(bare)
    rates["every step checked, as with several GPUs"] = every_step = rate(checked)
    print("tokens/s of the bare loop:", ", ".join(f"{name} {value:,.0f}" for name, value in rates.items()))
    for name, value in {"gpu-probe on one GPU": ours, "every step checked": every_step}.items():
        if value:
            print(f"{name}: {value / fastest:.3f} of the fastest bare loop, checks cost {1 - value / unchecked:.1%}")
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["runs", "whole", "deep", "loop"])
    parser.add_argument("--runs", type=int, default=10)
    arguments = parser.parse_args()
    ours = runs(arguments.runs) if "runs" in arguments.parts else None
    for part in (part for part in (whole, deep) if part.__name__ in arguments.parts):
        part()
    if "loop" in arguments.parts:
        loop(ours)


if __name__ == "__main__":
    main()
