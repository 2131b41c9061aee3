"""The command that starts this node's ranks, and the address at which they meet the others."""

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

_CURE = "Give --master_addr an address of the first node that all reach, or mend DNS or /etc/hosts."


def command(plan: StagePlan, node: str, local_size: int, timeout_seconds: float, supervisor: str) -> list[str]:
    """The static rendezvous: with c10d's, nodes advertise names that their peers may not resolve."""
    nodes, settings, drill = plan.node_list.nodes, plan.config.train, plan.attempt.manifest.fault_on(node)
    port = settings.master_port or (addresses.free_port() if len(nodes) == 1 else slurm_env.job_port())
    options = {
        "nnodes": len(nodes),
        "node-rank": nodes.index(node),
        "nproc-per-node": local_size,
        "max-restarts": 0,
        "rdzv-backend": "static",
        "rdzv-endpoint": f"{_first_node(plan)}:{port}",
        "rdzv-conf": f"timeout={int(timeout_seconds)}",
    }
    tied = parent_watchdog.command("torch.distributed.run")
    rank = ["gpu_probe._drill.rank", drill, supervisor] if drill else ["gpu_probe.train", f"--supervisor={supervisor}"]
    return [*tied, *(f"--{name}={value}" for name, value in options.items()), "-m", *rank]


class Started(NamedTuple):
    rank: int
    seconds: float


def started(torchrun: processes.ProcessTree) -> dict[int, Started]:
    """By slot, the ranks that have a process."""
    return {
        int(env["LOCAL_RANK"]): Started(int(env["RANK"]), seconds)
        for env, seconds in torchrun.environments()
        if "TORCHELASTIC_RUN_ID" in env
    }


class Death(NamedTuple):
    local_rank: int
    rank: int | None
    code: int


def first_death(output: str) -> Death | None:
    """The rank for whose sake torchrun ended the others."""
    if not (failed := re.search(r"failed \(exitcode: (-?\d+)\) local_rank: (\d+)", output)):
        return None
    listed = re.search(rf"rank +: (\d+) \(local_rank: {failed[2]}\)", output)
    return Death(int(failed[2]), int(listed[1]) if listed else None, int(failed[1]))


def _first_node(plan: StagePlan) -> str:
    """torch would try an address that cannot work until its time-out, and then not say why."""
    node_list, given = plan.node_list, plan.config.train.master_addr
    if len(node_list.nodes) == 1 and not given:
        return "127.0.0.1"
    hostname = node_list.master_addr or node_list.nodes[0]
    names = [given] if given else list(dict.fromkeys((hostname, node_list.nodes[0])))
    found = {name: address for name in names if (address := addresses.resolve(name.strip("[]")))}
    if not found:
        raise SetupError(f"the ranks are to meet at {names[0]}, which cannot be resolved here", _CURE)
    # Outside Slurm, several nodes may be one machine.
    is_elsewhere = bool(node_list.launch) and hostname not in (socket.gethostname(), host.node_name())
    if usable := [name for name, address in found.items() if not (is_elsewhere and addresses.is_loopback(address))]:
        return usable[0]
    name, address = next(iter(found.items()))
    raise SetupError(f"the ranks are to meet at {name}, which here is the loopback address {address}", _CURE)
