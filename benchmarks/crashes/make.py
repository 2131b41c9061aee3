"""Crash real gloo jobs on Slurm, and write their logs and the truth to OUT/seen and OUT/unseen.

Run it on a cluster from `tests/tools/mini-cluster.sh up 9`, because two nodes get crashed. Preemption needs the lines
`PreemptType=preempt/partition_prio` and `PreemptMode=CANCEL` in MINI_CLUSTER_CONF and, once the cluster is up,
`scontrol create PartitionName=urgent Nodes=ALL PriorityTier=2`.

A second run with the same arguments makes only the jobs whose folders are missing.
"""

import argparse
import random
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cases
from cases import BLAME, Case

HERE = Path(__file__).resolve().parent


def run(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def batch_script(case: Case, notes: Path, rng: random.Random) -> str:
    fault, torchrun, port = case.fault, case.launcher == "torchrun", rng.randrange(20000, 30000)
    program = cases.program(case, notes, rng.randrange(3, 25), rng) + f" --dumps {case.dumps}"
    program += " --steps 9999 --pause 0.5" * (BLAME[fault] in ("scheduler", "machine"))
    program += " --timeout 25" * (fault == "restarts")
    srun = "srun" + " --label" * case.labels + " --kill-on-bad-exit" * case.kill_on_bad_exit
    # Without --wait, a task that hangs would keep the job until its time limit.
    srun += " --wait=15" * (fault in ("hang", "subgroup_hang", "absent_node", "port_in_use"))
    logs = rng.choice(["one", "one", "split", "ranks"])
    if torchrun:
        options = f"--nnodes {case.nodes} --nproc-per-node {case.per_node}" + " --max-restarts 1" * (
            fault == "restarts"
        )
        if fault == "port_in_use" or (fault != "restarts" and rng.random() < 0.4):
            options += f" --node-rank $SLURM_NODEID --master-addr $MASTER_ADDR --master-port {port}"
        else:
            options += f" --rdzv-backend c10d --rdzv-endpoint $MASTER_ADDR:{port} --rdzv-id $SLURM_JOB_ID"
        options += " --rdzv-conf timeout=20,join_timeout=20" * (fault == "absent_node")
        options += f" --log-dir logs {rng.choice(['--tee', '--redirects'])} 3" * (logs == "ranks")
        stall = (
            f"((SLURM_NODEID != {case.ranks[0] // case.per_node})) || sleep 3600; " if fault == "absent_node" else ""
        )
        srun += f" bash -c '{stall}exec {Path(case.python).with_name('torchrun')} {options} {program}'"
    else:
        srun += " --output=rank-%t.log" * (logs == "ranks") + f" {case.python} {program}"
    listener = f"import socket, time; server = socket.create_server(('', {port})); time.sleep(300)"
    lines = [
        "#!/bin/bash",
        f"#SBATCH --job-name=train --exclusive --nodes={case.nodes} --time={1 if fault == 'time_limit' else 4}",
        f"#SBATCH --ntasks-per-node={1 if torchrun else case.per_node} --{'no-' * (fault != 'requeue')}requeue",
        "#SBATCH --error=slurm-%j.err" * (logs == "split"),
        "ulimit -c 0",
        f"export MASTER_ADDR=$(hostname) MASTER_PORT={port} PYTHONDONTWRITEBYTECODE=1",
        "export OMP_NUM_THREADS=1" * (not torchrun or rng.random() < 0.5),
        "export TORCH_FR_BUFFER_SIZE=2000" * (case.dumps != "none"),
        f'{case.python} -c "{listener}" &' * (fault == "port_in_use"),
        srun,
    ]
    return "\n".join(filter(None, lines)) + "\n"


def make(case: Case, version: str, seed: int) -> None:
    """Run one job to its end, and add it to its half's truth.json."""
    case.folder.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as temporary:
        notes = Path(temporary)
        rng = random.Random(f"{seed} {case.folder.parent.name} {case.folder.name}")
        (notes / "batch").write_text(batch_script(case, notes, rng))
        job = run("sbatch", "--parsable", "--chdir", case.folder, notes / "batch")
        hosts: list[str] = []
        disturbed = False
        while state := run("squeue", "-h", "-j", job, "-o", "%T %N"):
            if state.startswith("RUNNING") and not hosts:
                hosts = run("scontrol", "show", "hostnames", state.split()[1]).split()
            if disturbed and state.startswith("PENDING"):
                run("scancel", job)
            if hosts and not disturbed and (notes / "training").exists():
                disturbed = True
                time.sleep(3)
                disturb(case, job, hosts)
            time.sleep(1)
        cases.write_truth(case, version, notes, hosts)


def disturb(case: Case, job: str, hosts: list[str]) -> None:
    """Cause the faults that come from outside a running job."""
    match case.fault:
        case "cancel":
            run("scancel", job)
        case "requeue":
            run("scontrol", "requeue", job)
        case "preemption":
            run("sbatch", "-p", "urgent", "--exclusive", "-w", hosts[0], "-o", "/dev/null", "--wrap", "true")
        case "lost_node":
            run(HERE.parents[1] / "tests/tools/mini-cluster.sh", "crash", hosts[case.ranks[0] // case.per_node])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--python", action="append", required=True, help="a Python with torch; give one per version")
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--parallel", type=int, default=2, help="how many jobs run at a time")
    args = parser.parse_args()
    query = "from importlib.metadata import version; print(version('torch'))"
    versions = {python: run(python, "-c", query) for python in args.python}
    faults = [fault for fault in BLAME if fault != "cuda_oom"]
    planned = cases.plan(args.out.resolve(), versions, faults, random.Random(args.seed))
    missing = [case for case in planned if not case.folder.exists()]
    with ThreadPoolExecutor(args.parallel) as pool:
        list(pool.map(lambda case: make(case, versions[case.python], args.seed), missing))


if __name__ == "__main__":
    main()
