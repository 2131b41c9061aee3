"""Builds the torchrun command that starts this node's ranks, and reads what became of them."""

import re
import socket
from typing import NamedTuple

from gpu_probe._engine import parent_watchdog
from gpu_probe._engine.planning import StagePlan
from gpu_probe._model.errors import SetupError
from gpu_probe._platform import addresses, host, processes
from gpu_probe._slurm import slurm_env

# By default torch aborts a rank whose peer is gone, and the victim then looks like the culprit.
RANK_ENV = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "NCCL_ASYNC_ERROR_HANDLING": None}

_FIX_ADDRESS = "Give --master_addr an address of the first node that all nodes can reach, or fix DNS or /etc/hosts."


def command(plan: StagePlan, node: str, local_size: int, timeout_seconds: float, supervisor: str) -> list[str]:
    """Uses the static rendezvous, because with c10d's the nodes advertise names that their peers may not resolve."""
    nodes, settings = plan.node_list.nodes, plan.config.train
    port = settings.master_port or (addresses.free_port() if len(nodes) == 1 else slurm_env.job_port())
    options = {
        "nnodes": len(nodes),
        "node-rank": nodes.index(node),
        "nproc-per-node": local_size,
        "max-restarts": 0,
        "rdzv-backend": "static",
        "rdzv-endpoint": f"{_master_address(plan)}:{port}",
        "rdzv-conf": f"timeout={int(timeout_seconds)}",
    }
    flags = [f"--{name}={value}" for name, value in options.items()]
    rank = ["-m", "gpu_probe.train", f"--supervisor={supervisor}"]
    return [*parent_watchdog.command("torch.distributed.run"), *flags, *rank]


class Started(NamedTuple):
    rank: int
    seconds: float


def started(torchrun: processes.ProcessTree) -> dict[int, Started]:
    """Returns the ranks that have a process, by local rank."""
    return {
        int(env["LOCAL_RANK"]): Started(int(env["RANK"]), seconds)
        for env, seconds in torchrun.environments()
        if "TORCHELASTIC_RUN_ID" in env
    }


class Failure(NamedTuple):
    local_rank: int
    rank: int | None
    code: int


def first_failure(output: str) -> Failure | None:
    """Returns the rank whose failure made torchrun end the others."""
    if not (failed := re.search(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)", output)):
        return None
    listed = re.search(rf"rank +: (\d+) \(local_rank: {failed[2]}\)", output)
    return Failure(int(failed[2]), int(listed[1]) if listed else None, int(failed[1]))


def _master_address(plan: StagePlan) -> str:
    """Returns the rendezvous address. torch would retry one that cannot work until its timeout, and not say why."""
    node_list, given = plan.node_list, plan.config.train.master_addr
    if len(node_list.nodes) == 1 and not given:
        return "127.0.0.1"
    hostname = node_list.master_addr or node_list.nodes[0]
    names = [given] if given else list(dict.fromkeys((hostname, node_list.nodes[0])))
    resolved = {name: address for name in names if (address := addresses.resolve(name.strip("[]")))}
    if not resolved:
        raise SetupError(f"the rendezvous address is {names[0]}, which cannot be resolved here", _FIX_ADDRESS)
    # Outside Slurm, several nodes may be one machine.
    is_elsewhere = bool(node_list.launch) and hostname not in (socket.gethostname(), host.node_name())
    if usable := [name for name, address in resolved.items() if not (is_elsewhere and addresses.is_loopback(address))]:
        return usable[0]
    name, address = next(iter(resolved.items()))
    raise SetupError(f"the rendezvous address is {name}, which here is the loopback address {address}", _FIX_ADDRESS)
