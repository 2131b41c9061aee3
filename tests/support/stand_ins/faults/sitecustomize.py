"""Puts a fault into torch, in whichever process uses it. TEST_FAULT is KIND or KIND@WHERE.

WHERE is a host name, a GPU's UUID, "rankN" or "slotN".
Faults that wait announce it by writing process ids to TEST_FAULT_FILE.
Any KIND, "none" too, also gives the stand-in's GPUs the CPU to compute on.
TEST_SMALL_MODEL puts a small model in ResNet50's place. Its value is the seconds that a forward pass is to sleep.
"""

import itertools
import json
import math
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

KIND, _, WHERE = os.environ.get("TEST_FAULT", "").partition("@")
HERE = WHERE in ("", socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), f"rank{os.environ.get('RANK')}")
SHRUNK = 64**3  # The burn's product, on a CPU.


def announce(*pids):
    target = Path(os.environ["TEST_FAULT_FILE"])
    draft = target.with_suffix(f".{os.getpid()}")
    draft.write_text(" ".join(map(str, pids)))
    draft.replace(target)
    return target


def hang(result):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children = [subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, True)]
    announce(os.getpid(), *(child.pid for child in children))
    time.sleep(600)


def pause(result):
    """Until the test removes the file."""
    marker = announce(os.getpid(), os.getppid())
    while marker.exists():
        time.sleep(0.1)


def flood(result):
    """256 MiB, and then last words."""
    for _ in range(4096):
        os.write(2, b"noise " * 10923)
    os.write(2, b"\nlast words\n")
    os.kill(os.getpid(), signal.SIGKILL)


def raising(text):
    def fault(result):
        raise RuntimeError(text)

    return fault


ON_A_PRODUCT = {
    "wrong": lambda result: result[3, 5].add_(1),
    "nan": lambda result: result[3, 5].fill_(float("nan")),
    "hang": hang,
    "unkillable": hang,
    "pause": pause,
    "flood": flood,
    "crash": lambda result: os.kill(os.getpid(), signal.SIGKILL),
    "ecc": raising("CUDA error: uncorrectable ECC error encountered"),
    "oom": raising("CUDA out of memory. Tried to allocate 16.00 MiB"),
}
IN_A_GROUP = {kind: ON_A_PRODUCT[kind] for kind in ("hang", "pause", "crash", "flood")} | {
    "freeze": lambda result: os.kill(os.getpid(), signal.SIGSTOP),
}
IN_A_STEP = {f"train-{kind}": fault for kind, fault in {**IN_A_GROUP, "oom": ON_A_PRODUCT["oom"]}.items()}


def leak(torch):
    kept, ones = [], torch.ones
    torch.ones = lambda *arguments, **options: kept.append(ones(*arguments, **options))


IN_TORCH = {
    "leak": leak,
    "old-kernels": lambda torch: setattr(torch.cuda, "get_arch_list", lambda: ["sm_52", "sm_60", "compute_60"]),
    "no-gloo": lambda torch: setattr(torch.distributed, "is_gloo_available", lambda: False),
}


def on_second_call(owner, name, fault):
    real, calls = getattr(owner, name), itertools.count(1)

    def faulty(*arguments, **options):
        result = real(*arguments, **options)
        if next(calls) == 2:
            fault(result)
        return result

    setattr(owner, name, faulty)


def in_the_second_step(fault):
    steps = itertools.count(1)
    return lambda tapped: tapped.site == "gradient" and next(steps) == 2 and fault(tapped.data)


def small_model():
    from torch import nn

    layers = nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(512, 10)
    model = nn.Sequential(*layers)
    model.register_forward_hook(lambda *_: time.sleep(float(os.environ["TEST_SMALL_MODEL"])))
    return model


def spoil_captures(torch):
    """By a call that CUDA refuses in one."""
    real = torch.nn.functional.cross_entropy

    def cross_entropy(*arguments):
        loss = real(*arguments)
        return loss + 0 * loss.item() if torch.cuda.is_current_stream_capturing() else loss

    torch.nn.functional.cross_entropy = cross_entropy


def upset_training(resnet):
    if "TEST_SMALL_MODEL" in os.environ:
        resnet.network = small_model
    if "TEST_GPUS" in os.environ:
        sys.modules["gpu_probe._checks.workloads.group"].open_device = sys.modules[
            "gpu_probe._checks.workloads.devices"
        ].open_device
    if KIND in IN_A_STEP and HERE:
        sys.modules["gpu_probe._checks.workloads.fault_hook"].hook = in_the_second_step(IN_A_STEP[KIND])
    elif KIND == "last-update" and HERE:
        steps = itertools.count(1)
        sys.modules["gpu_probe._checks.workloads.fault_hook"].hook = lambda tapped: (
            tapped.site == "weights" and next(steps) == 3 and tapped.data.fill_(math.nan)
        )
    elif KIND == "stalled-storage":
        os.fsync = lambda descriptor: time.sleep(600)
    elif KIND == "no-graph":
        spoil_captures(resnet.torch)
    elif KIND == "old-card":
        resnet.torch.cuda.set_per_process_memory_fraction(14e9 / resnet.torch.cuda.mem_get_info()[1])
        resnet.number_type = lambda device: "fp16"


def keep_an_h200s_time(torch, shares):
    """The burn's clock moves only by products, at an H200's rate times each round's share, so no load can upset it."""
    matmul, generator, now, rounds = torch.matmul, torch.Generator, [0.0], []

    def timed(left, right, **options):
        share = shares[min(len(rounds), len(shares)) - 1]
        now[0] += 2 * left.numel() * right.shape[1] * SHRUNK / (662e12 * share)
        return matmul(left, right, **options)

    def next_round(device):
        burner = sys.modules["gpu_probe._checks.compute.workloads.burn"].Burner
        burner.flop = property(lambda self: 2 * math.prod(self.shape) * SHRUNK)
        rounds.append(device)
        return generator(device)

    torch.matmul, torch.Tensor.__matmul__, torch.Generator = timed, timed, next_round
    time.perf_counter = lambda: now[0]


def corrupt_what_is_sent(collectives):
    """Only to other ranks, so that the node alone cannot see it."""
    run = collectives._run

    def corrupting(team, case, seen):
        if team.size > 1 and case.name == "send/receive":
            case.sending.view(-1)[-1] += 1
        run(team, case, seen)

    collectives._run = corrupting


def in_a_group(bandwidth, fault):
    """When it first times a group."""
    by_size = bandwidth.by_size

    def faulty(team, *arguments):
        if HERE or f"slot{team.position}" == WHERE:
            fault(None)
        return by_size(team, *arguments)

    bandwidth.by_size = faulty


def upset_the_fabric():
    from gpu_probe._checks.fabric.workloads import bandwidth, collectives, features

    kind = KIND.removeprefix("fabric-")
    if kind == "corrupt" and HERE:
        corrupt_what_is_sent(collectives)
    elif kind == "few-partners":
        collectives._MOST_PARTNERS = 3
        with Path(os.environ["TEST_FAULT_FILE"]).open("a") as births:
            print(os.getpid(), file=births)
    elif kind == "no-averaging":
        features.nn.parallel.DistributedDataParallel = lambda model, **options: model
    elif kind in IN_A_GROUP:
        in_a_group(bandwidth, IN_A_GROUP[kind])


class WhenAWorkloadIsImported:
    def find_spec(self, name, path=None, target=None):
        if name == "gpu_probe._checks.compute.workloads.gemm" and KIND in ON_A_PRODUCT:
            on_second_call(__import__("torch"), "matmul", ON_A_PRODUCT[KIND] if HERE else id)
        devices = sys.modules.get("gpu_probe._checks.workloads.devices")
        if "TEST_GPUS" in os.environ and hasattr(
            devices, "open_device"
        ):  # NVML's stand-in has GPUs that torch cannot open.
            devices.open_device = lambda kind, *where: devices.torch.device("cpu")
        if name == "gpu_probe._checks.compute.workloads.reference" and KIND.startswith("pace"):
            keep_an_h200s_time(__import__("torch"), json.loads(KIND.removeprefix("pace") or "[1]") if HERE else [1])
        if name == "gpu_probe._checks.compute.workloads.software" and KIND in IN_TORCH:
            IN_TORCH[KIND](__import__("torch"))
        if name == "gpu_probe._checks.workloads.timing" and (
            resnet := sys.modules.get("gpu_probe._checks.training.workloads.resnet")
        ):
            upset_training(resnet)
        if name == "gpu_probe._checks.workloads.group" and KIND == "late-import" and HERE:
            hang(None)


if KIND == "unkillable" and "gpu_probe._engine.worker" not in sys.orig_argv:
    os.kill = lambda pid, number: None  # As for a process stuck in the driver, the supervisor's signals do nothing.
if KIND.startswith("fabric-") and "gpu_probe._engine.fork_server" in sys.orig_argv:
    os.register_at_fork(after_in_child=upset_the_fabric)
if KIND == "late-python" and HERE:
    hang(None)
if KIND == "early-death" and HERE:
    time.sleep(3)
    os.kill(os.getpid(), signal.SIGKILL)
if KIND or "TEST_SMALL_MODEL" in os.environ:
    sys.meta_path.insert(0, WhenAWorkloadIsImported())
