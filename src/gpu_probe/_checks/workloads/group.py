"""The process group of one torchrun job."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from gpu_probe._checks.workloads.devices import open_device
from gpu_probe._model.records import Gpu
from gpu_probe._platform import progress_marker

_TEXT_BYTES = 1024
_open_stores: list[dist.Store] = []  # Rank 0 may host the store's server, which stops with its last reference.


@dataclass(frozen=True)
class Group:
    rank: int
    size: int
    device: torch.device
    timeout: timedelta

    @contextlib.contextmanager
    def waiting(self, collective: str) -> Iterator[None]:
        """Marks the rank as waiting, until the device has also finished the collective."""
        with progress_marker.waiting(collective):
            yield
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)

    def gather_text(self, text: str, about: str) -> list[str]:
        """Returns every rank's `text`, by rank. Sends plain bytes: torch's object collectives unpickle peer data."""
        padded = bytearray(text.encode(errors="replace")[:_TEXT_BYTES].ljust(_TEXT_BYTES, b"\0"))
        local = torch.frombuffer(padded, dtype=torch.uint8).to(self.device)
        gathered = [torch.empty_like(local) for _ in range(self.size)]
        with self.waiting(f"the all-gather about {about}"):
            dist.all_gather(gathered, local)
        return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in torch.stack(gathered).cpu().numpy()]

    def gather_numbers(self, numbers: Sequence[int], about: str) -> list[list[int]]:
        """Returns every rank's `numbers`, by rank. All ranks must give equally many."""
        local = torch.tensor(numbers, dtype=torch.int64, device=self.device)
        gathered = [torch.empty_like(local) for _ in range(self.size)]
        with self.waiting(f"the all-gather about {about}"):
            dist.all_gather(gathered, local)
        return torch.stack(gathered).tolist()

    def highest(self, numbers: Sequence[int], about: str) -> list[int]:
        """Returns the highest of all ranks' numbers at each position. Unlike a gather, it is quick at any size."""
        with self.waiting(f"the all-reduce about {about}"):
            local = torch.tensor(numbers, dtype=torch.int64, device=self.device)
            dist.all_reduce(local, dist.ReduceOp.MAX)
        return local.tolist()

    def split(self, parts: Iterable[range]) -> dist.ProcessGroup:
        """Forms a process group of each range of ranks, and returns the one that this rank is in."""
        with self.waiting("the forming of FSDP's groups"):
            own, _ = dist.new_subgroups_by_enumeration(list(map(list, parts)), self.timeout)
        assert isinstance(own, dist.ProcessGroup)
        return own


def leave() -> None:
    """Destroys the process group, so that what this rank has sent reaches the others before it exits."""
    if dist.is_initialized():
        dist.destroy_process_group()


def join(kind: str, gpus: tuple[Gpu, ...], node: str, timeout_seconds: float) -> Group:
    """Joins the process group. Call it before any other use of CUDA in this process."""
    local_rank, local_size = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    progress_marker.working("the opening of its device")
    if kind == "cuda":
        show_gpus(gpus, node, local_rank, local_size, one_node=local_size == int(os.environ["WORLD_SIZE"]))
        # The device comes first: otherwise every rank's first collective runs on GPU 0.
        device = open_device(
            kind, gpus[local_rank % len(gpus)], None if local_rank < len(gpus) else local_rank % len(gpus)
        )
    else:
        open_device(kind, None)
        device = torch.device("cpu")  # gloo has no collectives for mps.
    with progress_marker.waiting("the forming of the group"):
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=(timeout := timedelta(seconds=timeout_seconds)))
    return Group(dist.get_rank(), dist.get_world_size(), device, timeout)


def show_gpus(gpus: tuple[Gpu, ...], node: str, local_rank: int, local_size: int, one_node: bool) -> None:
    """Makes the GPUs visible to CUDA and NCCL. NCCL allows two ranks on one GPU only if their host ids differ."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid or "" for gpu in gpus)
    if local_size > len(gpus):
        os.environ["NCCL_HOSTID"] = f"{node}-{local_rank}"
        if one_node:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_IB_DISABLE", "1")


def ask_first_rank(text: str, answer: Callable[[list[str]], bytes], timeout_seconds: float) -> bytes:
    """Sends every rank's `text` to rank 0, and returns its answer. It uses torchrun's store, so it needs no group."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timedelta(seconds=timeout_seconds)))
    store = dist.PrefixStore(f"gpu-probe/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}", store)
    _open_stores.append(store)
    store.set(str(rank), text)
    if rank == 0:
        store.set("answer", answer([store.get(str(other)).decode() for other in range(size)]).decode())
    return bytes(store.get("answer"))
