"""Crash real NCCL jobs on one GPU, and write their logs and the truth to OUT/seen and OUT/unseen. Needs root.

Each node is a torchrun agent with a host name of its own, and the ranks talk over sockets. There is no Slurm, so this
script puts srun's task labels before the lines, and ends the other agents as srun does. No fault reaches the driver.
"""

import argparse
import contextlib
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import cases
from cases import Case

NEED_SLURM = {"port_in_use", "absent_node", "lost_node", "restarts"}
FAULTS = [fault for fault, blame in cases.BLAME.items() if blame != "scheduler" and fault not in NEED_SLURM]
HOSTS = ["gpu-a1", "gpu-a2", "gpu-a3"]
SECONDS_FOR_OTHER_NODES = 25  # As with `srun --wait`.


def variables(case: Case, notes: Path, rng: random.Random) -> dict[str, str]:
    dumps = case.folder / "trace_rank_" if case.dumps != "none" else notes / "trace_rank_"
    chosen = {
        "NCCL_SOCKET_IFNAME": "lo",
        "NCCL_IB_DISABLE": "1",
        "NCCL_DEBUG": rng.choice(["", "WARN", "INFO"]),
        "OMP_NUM_THREADS": rng.choice(["", "1"]),
        "TORCH_FR_DUMP_TEMP_FILE": str(dumps),
        "TORCH_FR_BUFFER_SIZE": "0" if case.dumps == "none" and rng.random() < 0.5 else "2000",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000",  # By default, a rank waits for a minute before it aborts.
    }
    return {name: value for name, value in {**os.environ, **chosen}.items() if value}


def start_agents(case: Case, notes: Path, backend: str, rng: random.Random) -> list[subprocess.Popen[bytes]]:
    program = cases.program(case, notes, rng.randrange(2, 5), rng)
    program += f" --backend {backend} --steps 5 --first-timeout 60 --timeout 12"
    options = f"--nnodes {case.nodes} --nproc-per-node {case.per_node} --master-addr {HOSTS[0]}"
    options += f" --master-port {20000 + 100 * (case.folder.parent.name == 'seen') + int(case.folder.name[4:])}"
    options += rng.choice(["", "", " --log-dir logs --tee 3", " --log-dir logs --redirects 3"])
    (notes / "hosts").write_text("".join(f"127.0.0.{n} {name}\n" for n, name in enumerate(["localhost", *HOSTS], 1)))
    env, log, agents = variables(case, notes, rng), f"slurm-{rng.randrange(1000, 9999)}.out", []
    for node, host in enumerate(HOSTS[: case.nodes]):
        output = f"> >(sed -u 's/^/{node}: /' >>{log})" if case.labels else f">>{log}"
        script = f"hostname {host} && mount --bind {notes}/hosts /etc/hosts && exec {case.python}"
        script += f" -m torch.distributed.run {options} --node-rank {node} {program} {output} 2>&1"
        agents.append(subprocess.Popen(["unshare", "--uts", "--mount", "bash", "-c", script], cwd=case.folder, env=env))
    return agents


def wait_for(agents: list[subprocess.Popen[bytes]], kill_on_bad_exit: bool) -> None:
    while all(agent.poll() is None for agent in agents):
        time.sleep(0.2)
    has_failed = any(agent.returncode for agent in agents)
    deadline = time.monotonic() + (0 if kill_on_bad_exit and has_failed else SECONDS_FOR_OTHER_NODES)
    for agent in agents:
        with contextlib.suppress(subprocess.TimeoutExpired):
            agent.wait(max(0, deadline - time.monotonic()))
        agent.terminate()
    for agent in agents:
        agent.wait()


def make(case: Case, backend: str, seed: int) -> None:
    case.folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        rng = random.Random(f"{seed} {case.folder.parent.name} {case.folder.name}")
        agents = start_agents(case, Path(temporary), backend, rng)
        wait_for(agents, case.kill_on_bad_exit)
        if not any(agent.returncode for agent in agents):  # NCCL does not notice every mismatch.
            case = replace(case, fault="none")
        cases.write_truth(replace(case, launcher="torchrun"), version("torch"), Path(temporary), HOSTS)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--parallel", type=int, default=10, help="how many jobs run at a time")
    parser.add_argument("--backend", default="nccl", help="gloo tries this script without a GPU")
    args = parser.parse_args()
    planned = cases.plan(args.out.resolve(), {sys.executable: version("torch")}, FAULTS, random.Random(args.seed))
    # Hangs take longest, and so start first.
    missing = sorted((c for c in planned if not c.folder.exists()), key=lambda c: c.fault not in cases.COLLECTIVE)
    with ThreadPoolExecutor(args.parallel) as pool:
        list(pool.map(lambda case: make(case, args.backend, args.seed), missing))


if __name__ == "__main__":
    main()
