"""A small DDP training program, into which one fault is injected on chosen ranks.

Tracebacks quote this file, so the lines that fail read like those of an ordinary program.
"""

import argparse
import ctypes
import logging
import os
import signal
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

RANK = int(os.environ.setdefault("RANK", os.environ.get("SLURM_PROCID", "")))
WORLD_SIZE = int(os.environ.setdefault("WORLD_SIZE", os.environ.get("SLURM_NTASKS", "")))


class ShardError(Exception):
    """A data shard cannot be used."""


def fault_at(step: int) -> str:
    """Return the fault that is due on this rank, and leave a note for make.py. Step 0 is the start-up."""
    if step != args.step or RANK not in args.ranks:
        return ""
    (args.notes / f"fault-{RANK}").touch()
    return args.fault


def collate(steps: list[int]) -> torch.Tensor:
    if args.fault == "dataloader" and fault_at(steps[0]):
        Path(f"data/shard-{steps[0]:05}.bin").read_bytes()
    return torch.randn(8, 16)


def prepare(batch: torch.Tensor, step: int) -> torch.Tensor:
    match fault_at(step):
        case "exception" | "restarts":
            batch = batch.view(-1, 24)
        case "assert":
            assert len(batch) == 16, f"expected 16 samples, got {len(batch)}"
        case "custom_exception":
            raise ShardError("shard 17 has a bad checksum")
        case "sys_exit":
            sys.exit(3)
        case "os_exit":
            os._exit(2)
        case "sigkill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "segfault":
            ctypes.string_at(0)
        case "abort":
            os.abort()
        case "memory_error":
            bytearray(1 << 62)
        case "cuda_oom":
            torch.empty(1 << 40, device=batch.device)
        case "hang":
            time.sleep(3600)
        case "nan":
            batch = batch.log()
        case "caught_exception":
            try:
                Path("cache/index.json").read_text()
            except OSError:
                logging.exception("Could not read the cache, rebuilding it")
    return batch


def train() -> None:
    device = torch.device("cuda:0" if args.backend == "nccl" else "cpu")
    if device.type == "cuda":
        os.environ["NCCL_HOSTID"] = f"rank-{RANK}"  # Otherwise NCCL refuses several ranks on one GPU.
        torch.cuda.set_device(device)
    dist.init_process_group(args.backend, timeout=args.first_timeout or args.timeout)
    group = None
    if args.fault == "subgroup_hang" or args.subgroups:
        halves = [list(range(i, WORLD_SIZE, 2)) for i in (0, 1)]
        group, _ = dist.new_subgroups_by_enumeration(halves, args.first_timeout or args.timeout)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1).to(device))
    steps = range(1, args.steps + 1)
    loader = torch.utils.data.DataLoader(steps, collate_fn=collate, num_workers=int(args.fault == "dataloader"))
    for step, batch in enumerate(loader, 1):
        fault = fault_at(step)
        batch = prepare(batch.to(device), step)
        loss = (model(batch) - batch[:, :1]).square().mean()
        if not loss.isfinite():
            raise FloatingPointError(f"loss is {loss.item()} at step {step}")
        loss.backward()
        for parameter in model.parameters():
            parameter.data -= 0.02 * parameter.grad
        model.zero_grad()
        time.sleep(3600 if fault == "subgroup_hang" else args.pause)
        if group:
            dist.all_reduce(torch.ones(4, device=device), group=group)
        metrics = loss.detach().repeat(256 if fault == "wrong_size" else 64)
        if fault == "wrong_op":
            dist.all_gather([metrics.clone() for _ in range(WORLD_SIZE)], metrics)
        else:
            dist.all_reduce(metrics)
        if RANK == 0 or args.all_print:
            print(f"step {step} loss {metrics[0] / WORLD_SIZE:.4f}", flush=True)
        if fault != "skipped_collective":
            dist.barrier()
        (args.notes / "training").touch()
        if step == 1 and args.first_timeout:
            for started in {None, group}:
                dist.distributed_c10d._set_pg_timeout(args.timeout, started)
    dist.destroy_process_group()


def dump() -> None:
    Path(f"trace_rank_{RANK}").write_bytes(torch._C._distributed_c10d._dump_fr_trace())


def on_sigterm(number: int, _frame: object) -> None:
    dump()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def seconds(text: str) -> timedelta:
    return timedelta(seconds=int(text))


def main() -> None:
    # The ranks wait for each other's imports, so that a short timeout is safe on a loaded machine.
    (args.notes / f"host-{RANK}").write_text(socket.gethostname())
    while len(list(args.notes.glob("host-*"))) < WORLD_SIZE:
        time.sleep(0.1)
    match fault_at(0):
        case "early_exception":
            int(os.environ["SHARD_COUNT"])
        case "missing_module":
            import sentencepiece  # noqa: F401
        case "absent_node":
            time.sleep(3600)
    if "sigterm" in args.dumps:
        signal.signal(signal.SIGTERM, on_sigterm)
    try:
        train()
    except Exception:
        if "exception" in args.dumps:
            dump()
        raise


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--notes", type=Path, required=True, help="a shared folder for what only make.py may know")
    parser.add_argument("--fault", default="none")
    parser.add_argument("--ranks", type=int, nargs="*", default=[])
    parser.add_argument("--step", type=int, default=12)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--pause", type=float, default=0.02, help="seconds that each step takes")
    parser.add_argument("--timeout", type=seconds, default="10")
    parser.add_argument("--first-timeout", type=seconds, help="a longer timeout until the first step has ended")
    parser.add_argument("--backend", default="gloo")
    parser.add_argument("--dumps", default="none", help="when to dump: exception, sigterm or exception+sigterm")
    parser.add_argument("--subgroups", type=int, default=0)
    parser.add_argument("--all-print", type=int, default=0)
    args = parser.parse_args()
    main()
