"""The faults that only tests need. Like the drill's, they enter a workload through gpu-probe's fault hook.

TEST_FAULT is KIND or KIND@WHERE. WHERE is a host name, a GPU's UUID, "rankN" in training, or "slotN" for local rank N.
The kind "none" injects nothing. A fault that waits announces itself by writing process ids to TEST_FAULT_FILE.
"""

import functools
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

from gpu_probe._checks.workloads import fault_hook, kernel_faults
from gpu_probe._platform import imports

KIND, _, WHERE = os.environ.get("TEST_FAULT", "").partition("@")
PRODUCTS = ("exact", "arithmetic", "reference", "burn")
SHRUNK = 64**3  # On a CPU, the burn's product is this many times smaller.


def is_here(local_rank=None):
    names = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), f"rank{os.environ.get('RANK')}"
    return WHERE in ("", f"slot{local_rank}", *names)


def announce(*pids):
    target = Path(os.environ["TEST_FAULT_FILE"])
    draft = target.with_suffix(f".{os.getpid()}")
    draft.write_text(" ".join(map(str, pids)))
    draft.replace(target)
    return target


# Faults in a tapped result, or in the process at that moment.


def hang(data):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    children = [subprocess.Popen(["sleep", "600"], start_new_session=apart) for apart in (False, True)]
    announce(os.getpid(), *(child.pid for child in children))
    time.sleep(600)


def pause(data):
    """Waits until the test removes the file."""
    marker = announce(os.getpid(), os.getppid())
    while marker.exists():
        time.sleep(0.1)


def crash(data):
    os.kill(os.getpid(), signal.SIGKILL)


def flood(data):
    """Prints 256 MiB and a last line, and dies."""
    for _ in range(4096):
        os.write(2, b"noise " * 10923)
    os.write(2, b"\nlast words\n")
    crash(data)


def flood_nccl_log():
    """Logs 128 MiB as NCCL does, announces the size of the scratch folder, and fails."""
    with Path(os.environ["NCCL_DEBUG_FILE"]).open("w") as log:
        print("node:1:1 [0] transport/net_ib.cc:1 NCCL WARN the first warning", file=log)
        for _ in range(128):
            log.write("node:1:1 [0] NCCL INFO NET/IB : retrying, as so often before...\n" * 2**14)
    announce(sum(path.stat().st_size for path in Path(os.environ["TMPDIR"]).glob("nccl-*")))
    raise RuntimeError("NCCL gave up")


def raising(text):
    def fault(data):
        raise RuntimeError(text)

    return fault


def at_tap(number, sites, fault):
    taps = itertools.count(1)
    return lambda tapped: tapped.site in sites and next(taps) == number and fault(tapped.data)


EFFECTS = {
    "wrong": lambda data: data[3, 5].add_(1),
    "nan": lambda data: data[3, 5].fill_(math.nan),
    "hang": hang,
    "pause": pause,
    "flood": flood,
    "crash": crash,
    "freeze": lambda data: os.kill(os.getpid(), signal.SIGSTOP),
    "ecc": raising("CUDA error: uncorrectable ECC error encountered"),
    "oom": raising("CUDA out of memory. Tried to allocate 16.00 MiB"),
}
ONCE_A_PROCESS = {
    **{kind: at_tap(2, PRODUCTS, effect) for kind, effect in EFFECTS.items()},
    **{f"train-{kind}": at_tap(2, ["gradient"], effect) for kind, effect in EFFECTS.items()},
    "llm-oom": at_tap(1000, ["operator"], EFFECTS["oom"]),
    "last-update": at_tap(3, ["weights"], lambda weights: weights.fill_(math.nan)),
}


def wrong_product_and_sm(tapped):
    ONCE_A_PROCESS["wrong-burn"](tapped)
    kernel_faults.HOOKS["sm-steady-bit"](tapped)


ONCE_A_PROCESS["wrong-burn"] = at_tap(2, ["burn"], EFFECTS["wrong"])
ONCE_A_PROCESS["wrong-burn-and-sm"] = wrong_product_and_sm


def corrupt_what_is_sent(tapped):
    if tapped.site == "sent":
        tapped.data.view(-1)[-1] += 1


# Faults in the software around a workload, by the check before which they are set up.


def leak(torch):
    kept, ones = [], torch.ones
    torch.ones = lambda *arguments, **options: kept.append(ones(*arguments, **options))


def keep_an_h200s_time(torch):
    """The burn's clock moves only by products, at an H200's rate times each round's share, so no load can upset it."""
    from gpu_probe._checks.compute.workloads.burn import Burner

    shares = json.loads(KIND.removeprefix("pace") or "[1]") if is_here() else [1]
    matmul, generator, now, rounds = torch.matmul, torch.Generator, [0.0], []

    def timed(left, right, **options):
        share = shares[min(len(rounds), len(shares)) - 1]
        now[0] += 2 * left.numel() * right.shape[1] * SHRUNK / (662e12 * share)
        return matmul(left, right, **options)

    def next_round(device):
        rounds.append(device)
        return generator(device)

    Burner.flop = property(lambda self: 2 * math.prod(self.shape) * SHRUNK)
    torch.matmul, torch.Tensor.__matmul__, torch.Generator = timed, timed, next_round
    time.perf_counter = lambda: now[0]


def few_partners(torch):
    from gpu_probe._checks.fabric.workloads import collectives

    collectives._MAX_PARTNERS = 3


def no_averaging(torch):
    torch.nn.parallel.DistributedDataParallel = lambda model, **options: model


def late_import(torch):
    if is_here():
        imports.import_without_gc = hang


def spoil_graph_capture(torch):
    """Makes a call that CUDA refuses while it captures a graph."""
    real = torch.nn.functional.cross_entropy

    def cross_entropy(*arguments):
        loss = real(*arguments)
        return loss + 0 * loss.item() if torch.cuda.is_current_stream_capturing() else loss

    torch.nn.functional.cross_entropy = cross_entropy


def old_card(torch):
    from gpu_probe._checks.training.workloads import resnet

    def number_type(device):
        """This is first called once the rank has opened its GPU."""
        torch.cuda.set_per_process_memory_fraction(14e9 / torch.cuda.mem_get_info()[1])
        return "fp16"

    resnet.number_type = number_type


def only_8_gib_free(torch):
    """Leaves the rest of a real GPU's memory taken for as long as the rank lives."""
    torch.cuda.empty_cache()
    torch.taken_by_a_test = torch.empty(torch.cuda.mem_get_info()[0] - 8 * 2**30, dtype=torch.uint8, device="cuda")


IN_SOFTWARE = {
    "leak": ("environment", leak),
    "old-kernels": ("environment", lambda torch: setattr(torch.cuda, "get_arch_list", lambda: OLD_KERNELS)),
    "no-gloo": ("environment", lambda torch: setattr(torch.distributed, "is_gloo_available", lambda: False)),
    "pace": ("burn", keep_an_h200s_time),
    "fabric-few-partners": ("collectives", few_partners),
    "fabric-no-averaging": ("framework", no_averaging),
    "late-import": ("train", late_import),
    "stalled-storage": ("checkpoint", lambda torch: setattr(os, "fsync", lambda descriptor: time.sleep(600))),
    "no-graph": ("train", spoil_graph_capture),
    "old-card": ("train", old_card),
    "llm-8-gib": ("llm", only_8_gib_free),
    "llm-no-bf16": ("llm", lambda torch: setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))),
}
OLD_KERNELS = ["sm_52", "sm_60", "compute_60"]


@functools.cache
def set_up_once(fault):
    import torch

    fault(torch)


def arm(task):
    """Runs in the worker or rank before each check."""
    if software := IN_SOFTWARE.get(KIND.partition("[")[0]):
        if task.check == software[0]:
            set_up_once(software[1])
    elif not is_here(task.local_rank):
        return
    elif KIND in ONCE_A_PROCESS:
        fault_hook.hook = ONCE_A_PROCESS[KIND]
    elif KIND == "nccl-flood" and task.local_rank == 0:
        flood_nccl_log()
    elif KIND == "fabric-corrupt":  # Only what goes to other nodes is wrong, so that the node alone cannot see it.
        fault_hook.hook = corrupt_what_is_sent if task.rank_info and task.rank_info.nodes > 1 else None
    elif KIND.startswith("fabric-"):  # These strike in every check that times a process group.
        fault_hook.hook = at_tap(1, ["timed"], EFFECTS[KIND.removeprefix("fabric-")])


def note_fork():
    with Path(os.environ["TEST_FAULT_FILE"]).open("a") as forks:
        print(os.getpid(), file=forks)


def at_start_up():
    """Runs the faults that come before a rank has run any of gpu-probe's code."""
    if KIND == "late-python" and is_here():
        hang(None)
    elif KIND == "early-death" and is_here():
        time.sleep(3)
        crash(None)
    elif KIND == "stalled-records" and is_here() and "node" in sys.orig_argv:
        calls, fsync = itertools.count(), os.fsync
        os.fsync = lambda descriptor: fsync(descriptor) if next(calls) < 4 else time.sleep(600)
    elif KIND == "fabric-few-partners":
        os.register_at_fork(after_in_child=note_fork)
