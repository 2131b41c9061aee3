"""Training through the real command, torchrun and gloo."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import cifar
import psutil
import pytest
from helpers import BRIEF_TRAINING, PROBE, REPO, Verdict, alive, announced_pids, config, judged, records, run, wait_for

TRAIN = ["train", "--device", "cpu", *BRIEF_TRAINING]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def test_the_whole_rehearsal_passes_and_learns_with_neither_torch_nor_nvml_in_the_supervisor():
    program = "import sys, gpu_probe._commands as c; sys.exit(c.main() or {'torch', 'pynvml'} & set(sys.modules) or 0)"
    result = Verdict(
        run(sys.executable, "-c", program, "run", "--device=cpu", "--skip=packages", "--out=run", "--format=json")
    )
    assert (result.code, result.report["stages"]) == (0, {"node": "pass", "fabric": "pass", "train": "pass"}), result
    assert [finding["rank"] for finding in result.having(check="train", status="pass")] == [0, 1]
    assert "could not be downloaded" in result.having(check="train", status="skip")[0]["message"]
    steps = [reading["data"] for reading in records("run", "reading") if reading.get("rank") == 0]
    losses = [loss for data in steps for loss in data["losses"]]
    assert (len(losses), steps[0]["data"], losses[-1] < losses[0] / 2) == (12, "synthetic", True)


def test_one_rank_downloads_and_all_train_on_cifar10(monkeypatch):
    with cifar.served(cifar.archive()) as (url, requests):
        monkeypatch.setenv("CIFAR10_URL", url)
        result = judged(*TRAIN, "--data-path", "my data", "--batches-per-epoch", "2", "--epochs", "2")
    assert (result.code, len(requests)) == (0, 1), result
    assert ["4 steps on cifar10" in finding["message"] for finding in result.having(check="train")] == [True, True]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_cifar10_that_was_demanded_and_cannot_be_had_blames_no_hardware(ranks):
    result = judged(*TRAIN, "--data", "cifar10", "--ranks", ranks)
    assert (result.code, len(result.problems)) == (3, ranks)
    assert all("could not be downloaded" in problem["message"] for problem in result.problems)


@pytest.mark.parametrize(
    ("kind", "says"),
    [
        ("crash", "died without a word"),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [("oom", "out of memory"), ("freeze", "frozen")]),
    ],
)
def test_the_rank_at_fault_is_named_and_its_victim_is_not(fault, kind, says):
    fault(f"train-{kind}@rank1")
    result = judged(*TRAIN, config("[timeouts]\nstep = 12"))
    [problem] = result.problems
    assert (result.code, problem["rank"], says in problem["message"]) == (3, 1, True)
    assert not result.having(check="train", status="pass")


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_the_siblings_that_torchrun_ends_are_not_named(fault, number):
    """Even by a supervisor that gets all the news at once."""
    marker = fault("train-pause@rank1")
    supervisor = subprocess.Popen([*PROBE, *TRAIN, "--out", "run"])
    rank, torchrun = announced_pids(marker)
    supervisor.send_signal(signal.SIGSTOP)
    os.kill(rank, number)
    wait_for(lambda: not alive([torchrun]))
    supervisor.send_signal(signal.SIGCONT)
    assert (supervisor.wait(), [problem["rank"] for problem in judged("report", "run").problems]) == (3, [1])


def test_a_torchrun_that_waits_for_peers_does_not_outlive_a_killed_supervisor(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    run(*PROBE, "plan", "--nodes", "n[1-2]", "--only", "train", "--device", "cpu", "--out", "run", check=True)
    supervisor = subprocess.Popen([*PROBE, "train", "--master_addr", "127.0.0.1", "--out", "run"])
    wait_for(lambda: len(psutil.Process(supervisor.pid).children()) == 3)
    children = [child.pid for child in psutil.Process(supervisor.pid).children()]
    supervisor.kill()
    assert supervisor.wait() == -signal.SIGKILL
    wait_for(lambda: not alive(children), 20)


def test_a_hang_ends_at_the_step_deadline_and_leaves_no_process(fault):
    marker = fault("train-hang@rank1")
    result = judged(*TRAIN, config("[timeouts]\nstep = 12"))
    [problem] = result.problems
    assert (result.code, "no further step within 12 s" in problem["message"]) == (3, True)
    assert not alive(announced_pids(marker))


def test_a_nan_loss_is_no_pass(fault):
    fault("train-nan")
    [problem] = judged(*TRAIN, "--ranks", "1").problems
    assert (problem["status"], problem["message"]) == ("error", "The loss is not finite at step 2.")


def test_ranks_do_not_outlive_a_killed_supervisor(fault):
    marker = fault("train-pause")
    supervisor = subprocess.Popen([*PROBE, *TRAIN, "--ranks", "1", "--out", "run"])
    rank_and_torchrun = announced_pids(marker)
    supervisor.kill()
    supervisor.wait()
    wait_for(lambda: not alive(rank_and_torchrun), 30)
    assert judged("report", "run").problems[0]["message"] == "The node fell silent during train."


def test_a_port_in_use_comes_with_its_cure():
    with socket.create_server(("", 0)) as taken:
        result = judged(*TRAIN, "--ranks", "1", "--master_port", taken.getsockname()[1])
    assert (result.code, result.problems[0]["action"]) == (3, "Choose another --master_port.")


def test_under_the_users_own_torchrun_every_rank_leaves_a_record():
    result = Verdict(run(*TORCHRUN, REPO / "src/gpu_probe/train.py", "--dry_run_cpu", *BRIEF_TRAINING, "--format=json"))
    assert (result.code, [finding["rank"] for finding in result.having(check="train", status="pass")]) == (0, [0, 1]), (
        result
    )
    assert result.having(check="telemetry", status="pass")
    folder = Path(result.report["run_folder"])
    assert judged("report", folder).code == 0
    next(folder.rglob("*+rank1.jsonl")).unlink()
    assert judged("report", folder).code == 3


@pytest.mark.long
def test_under_the_users_own_torchrun_no_gpu_is_no_pass(tools):
    tools.gpus()
    result = run(*TORCHRUN, "-m", "gpu_probe.train")
    assert (result.returncode != 0, "No NVIDIA GPU can be used" in result.stdout) == (True, True)


def test_pyxis_variables_are_not_taken_for_torchrun(monkeypatch):
    for name, value in {"RANK": "3", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.9"}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "gpu_probe.train", "--dry-run-cpu", "--ranks=1", *BRIEF_TRAINING, "--format=json"]
    assert [finding["rank"] for finding in Verdict(run(*command)).having(check="train", status="pass")] == [0]
