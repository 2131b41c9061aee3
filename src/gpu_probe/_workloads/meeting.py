"""Forms a group of ranks for the fabric stage, at a store that one of their nodes keeps."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from gpu_probe._config import Config
from gpu_probe._errors import Obstacle
from gpu_probe._records import Gpu
from gpu_probe._system import addresses, host
from gpu_probe._traffic import Seat
from gpu_probe._workloads import group
from gpu_probe._workloads.devices import open_device

_A_DAY = timedelta(days=1)  # The supervisor's deadline comes first, so that it sees who is waiting.


@dataclass(frozen=True)
class Team:
    members: Sequence[int]
    """By their ranks in the whole group."""
    position: int
    device: torch.device
    handle: dist.ProcessGroup | None = None

    @property
    def size(self) -> int:
        return len(self.members)

    def wait(self) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def highest(self, value: float) -> float:
        """For decisions that all must take alike."""
        tensor = torch.tensor([value], dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.handle)
        return float(tensor.item())

    def split(self, parts: Sequence[Sequence[int]]) -> "Team | None":
        """This rank's own part of the whole group. All ranks must ask, with the same parts."""
        own = None
        for members in parts:
            handle: Any = None if len(members) == self.size else dist.new_group(list(members), timeout=_A_DAY)
            if self.position in members:
                own = Team(members, members.index(self.position), self.device, handle)
        return own


def open_store() -> dist.TCPStore:
    return dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=_A_DAY, wait_for_workers=False)


@contextlib.contextmanager
def met(seat: Seat, config: Config, gpus: tuple[Gpu, ...], slot: int, check: str) -> Iterator[Team]:
    """The group outlasts the check. No rank ends before all are done, or it would take their data with it."""
    store, team = _meet(seat, config, gpus, slot)
    yield team
    team.wait()
    if store.add(f"{check}/done", 1) == seat.size:
        store.set(f"{check}/over", "")
    store.wait([f"{check}/over"])


@functools.cache
def _meet(seat: Seat, config: Config, gpus: tuple[Gpu, ...], slot: int) -> tuple[dist.Store, Team]:
    if config.backend == "nccl":
        group.show_gpus(gpus, host.node_name(), slot, seat.slots, one_node=seat.nodes == 1)
        device = open_device("cuda", gpus[slot % len(gpus)], slot % len(gpus))
    else:
        device = torch.device("cpu")  # gloo has only some collectives for CUDA, and none for mps.
    address = _address(seat.hosts) if seat.nodes > 1 else "127.0.0.1"
    store = dist.PrefixStore(seat.key, dist.TCPStore(address, seat.port, timeout=_A_DAY, wait_for_workers=False))
    dist.init_process_group(config.backend, store=store, rank=seat.rank, world_size=seat.size, timeout=_A_DAY)
    return store, Team(range(seat.size), seat.rank, device)


def _address(names: Sequence[str]) -> str:
    """A loopback address comes last: it is right only where several nodes share one machine."""
    found = [address for name in names if (address := addresses.resolve(name))]
    if not found:
        raise Obstacle(f"the name {names[0]} cannot be resolved here", "Add the nodes to DNS or to /etc/hosts.")
    return min(found, key=addresses.is_loopback)
