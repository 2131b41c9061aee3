"""Training through the real command, torchrun and gloo."""

import itertools
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import cifar
import psutil
import pytest
from helpers import BRIEF_TRAINING, PROBE, REPO, Verdict, alive, announced_pids, config, judged, run, wait_for

pytestmark = pytest.mark.usefixtures("small_model")

TRAIN = ["train", "--device", "cpu", *BRIEF_TRAINING]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]


def test_the_whole_rehearsal_passes_and_learns_with_neither_torch_nor_nvml_in_the_supervisor(monkeypatch):
    monkeypatch.delenv("TEST_SMALL_MODEL")
    program = "import sys, gpu_probe._cli as c; sys.exit(c.main() or {'torch', 'pynvml'} & set(sys.modules) or 0)"
    result = Verdict(
        run(sys.executable, "-c", program, "run", "--device=cpu", "--skip=packages", "--out=run", "--format=json")
    )
    assert (result.code, result.report["stages"]) == (0, {"node": "pass", "fabric": "pass", "train": "pass"}), result
    assert [finding["rank"] for finding in result.trained] == [0, 1]
    assert any("could not be downloaded" in skip["message"] for skip in result.having(check="train", status="skip"))
    assert result.trained[0]["message"] == "12 steps on synthetic images, 2 x cpu in fp32."
    figures = {finding["unit"]: finding["value"] for finding in result.having(check="train", status="pass", node=None)}
    assert (figures.keys(), figures["loss"] < 2) == ({None, "loss", "images/s", "ms", "%"}, True)
    assert result.having(check="replay", message="2 ranks agree bit for bit.")
    assert result.having(check="checkpoint", status="pass")[0]["message"].startswith("188 MB")
    assert not list(Path("run").rglob("checkpoint.*"))


def test_one_rank_downloads_and_all_train_on_cifar10(monkeypatch):
    with cifar.served(cifar.archive()) as (url, requests):
        monkeypatch.setenv("CIFAR10_URL", url)
        result = judged(*TRAIN, "--data-path", "my data", "--batches-per-epoch", "2", "--epochs", "2")
    assert (result.code, len(requests)) == (0, 1), result
    assert ["4 steps on cifar10" in finding["message"] for finding in result.trained] == [True, True]


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
@pytest.mark.long
def test_cifar10_that_was_demanded_and_cannot_be_had_blames_no_hardware(ranks):
    result = judged(*TRAIN, "--data", "cifar10", "--ranks", ranks)
    assert (result.code, len(result.problems)) == (3, ranks)
    assert all("could not be downloaded" in problem["message"] for problem in result.problems)


@pytest.mark.long
@pytest.mark.parametrize(("kind", "says"), [("oom", "out of memory"), ("freeze", "frozen")])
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
    command = subprocess.Popen([*PROBE, *TRAIN, "--out", "run"])
    rank, torchrun = announced_pids(marker)
    [supervisor] = psutil.Process(command.pid).children()
    supervisor.send_signal(signal.SIGSTOP)
    os.kill(rank, number)
    wait_for(lambda: not alive([torchrun]))
    supervisor.send_signal(signal.SIGCONT)
    assert (command.wait(), [problem["rank"] for problem in judged("report", "run").problems]) == (3, [1])


def test_a_torchrun_that_waits_for_peers_does_not_outlive_a_killed_supervisor(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    run(*PROBE, "plan", "--nodes", "n[1-2]", "--only", "train", "--device", "cpu", "--out", "run", check=True)
    supervisor = subprocess.Popen([*PROBE, "train", "--master_addr", "127.0.0.1", "--out", "run"])
    wait_for(lambda: len(psutil.Process(supervisor.pid).children(recursive=True)) == 4)
    children = [child.pid for child in psutil.Process(supervisor.pid).children(recursive=True)]
    supervisor.kill()
    assert supervisor.wait() == -signal.SIGKILL
    wait_for(lambda: not alive(children), 20)


def test_a_run_that_diverges_on_all_ranks_blames_no_node():
    result = judged(*TRAIN, "--lr=1e9", "--epochs=9", "--skip=telemetry")
    [problem] = result.alarms
    assert (result.code, problem["node"], problem["suspects"], "--lr" in problem["action"]) == (3, None, [], True)
    assert (result.trained, len(result.having(check="replay", status="pass"))) == ([], 3)


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "says"), [("late-python", "never joined"), ("late-import", "in the import of torch. Its stack ends at")]
)
def test_a_rank_that_never_joins_is_named_and_leaves_no_process(fault, kind, says):
    marker = fault(f"{kind}@rank1")
    [problem] = judged(*TRAIN, "--data=synthetic", config("[timeouts]\nstart = 40")).alarms
    assert (problem["status"], problem["rank"], says in problem["message"]) == ("error", 1, True), problem
    assert not alive(announced_pids(marker))


@pytest.mark.long
def test_a_rank_that_dies_before_it_has_called_in_is_named_and_its_siblings_are_not(fault):
    fault("early-death@rank2")
    [problem] = judged(*TRAIN, "--ranks=3").alarms
    assert (problem["rank"], "ended with code -9" in problem["message"]) == (2, True), problem


@pytest.mark.long
def test_weights_that_the_last_step_spoils_are_no_pass(fault):
    fault("last-update")
    alarms = judged(*TRAIN, "--require=checkpoint").alarms
    assert [(alarm["check"], alarm["status"], alarm["node"]) for alarm in alarms] == [
        (check, "error", None) for check in ("train", "checkpoint")
    ]


@pytest.mark.long
def test_storage_that_stalls_blames_no_node(fault):
    fault("stalled-storage")
    [problem] = judged(*TRAIN, "--out=run", config("timeouts.step = 8")).alarms
    assert (problem["check"], problem["node"], "not done within 6 s" in problem["message"]) == (
        "checkpoint",
        None,
        True,
    )
    assert not list(Path("run").rglob("checkpoint.*"))


@pytest.mark.long
@pytest.mark.parametrize("seed", range(10))
def test_a_healthy_resnet_passes_on_every_seed(monkeypatch, seed):
    monkeypatch.delenv("TEST_SMALL_MODEL")
    result = judged("train", "--device=cpu", "--data=synthetic", f"--seed={seed}", f"--ranks={1 + seed % 3}")
    assert (result.verdict, len(result.trained)) == ("pass", 1 + seed % 3), result


def test_the_batches_are_the_images_cropped_and_flipped(monkeypatch):
    import torch

    from gpu_probe._checks.training.workloads import images, resnet

    monkeypatch.setattr(resnet, "network", lambda: torch.nn.Linear(1, 1))
    pixels = torch.randint(1, 256, (5, 3, 32, 32), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    inputs, labels = resnet.Pass(torch.device("cpu"), images.Images(pixels, torch.arange(5), ""), 1500, seed=0).batch()
    padded, moves = torch.nn.functional.pad(pixels, (4,) * 4), {}
    for label, top, left, flip in itertools.product(range(5), range(9), range(9), ([], [2])):
        moves[label, padded[label, :, top : top + 32, left : left + 32].flip(flip).numpy().tobytes()] = top, left, *flip
    restored = (inputs * 64 + 128).to(torch.uint8).numpy()
    seen = {moves[label, image.tobytes()] for image, label in zip(restored, labels.tolist(), strict=True)}
    assert (len(seen), labels.bincount().tolist()) == (2 * 9 * 9, [300] * 5)


@pytest.mark.parametrize(("capability", "name"), [((7, 0), "fp16"), ((7, 5), "fp16"), ((8, 0), "bf16")])
def test_fp16_is_for_gpus_that_have_no_bf16(monkeypatch, capability, name):
    from gpu_probe._checks.training.workloads import resnet

    monkeypatch.setattr(resnet.torch.cuda, "get_device_capability", lambda device: capability)
    assert resnet.number_type(resnet.torch.device("cuda")) == name


@pytest.mark.long
def test_ranks_do_not_outlive_a_killed_supervisor(fault):
    marker = fault("train-pause")
    supervisor = subprocess.Popen([*PROBE, *TRAIN, "--ranks", "1", "--out", "run"])
    rank_and_torchrun = announced_pids(marker)
    supervisor.kill()
    supervisor.wait()
    wait_for(lambda: not alive(rank_and_torchrun), 30)
    assert judged("report", "run").problems[0]["message"] == "The node stopped reporting during train."


def test_a_port_in_use_comes_with_its_cure():
    with socket.create_server(("", 0)) as taken:
        result = judged(*TRAIN, "--ranks", "1", "--master_port", taken.getsockname()[1])
    assert (result.code, result.problems[0]["action"]) == (3, "Choose another --master_port.")


def test_an_endpoint_that_cannot_be_resolved_comes_with_its_cure():
    [problem] = judged(*TRAIN, "--ranks=1", "--master_addr=no..such").alarms  # Refused without asking a name server.
    assert ("no..such, which cannot be resolved" in problem["message"], "--master_addr" in problem["action"]) == (1, 1)


@pytest.mark.long
@pytest.mark.long
def test_under_the_users_own_torchrun_a_hung_rank_is_named(fault):
    fault("train-pause@rank1")
    options = ["--dry_run_cpu", *BRIEF_TRAINING, config("timeouts.step = 8"), "--format=json"]
    result = Verdict(run(*TORCHRUN, "-m", "gpu_probe.train", *options))
    [problem] = result.alarms
    assert (result.code, problem["rank"]) == (1, 1)  # The code is torchrun's.
    assert re.search(r"in step 2, after the all-reduce of step 1. Its stack ends at \S+ in pause", problem["message"])


def test_under_the_users_own_torchrun_every_rank_leaves_a_record():
    result = Verdict(run(*TORCHRUN, REPO / "src/gpu_probe/train.py", "--dry_run_cpu", *BRIEF_TRAINING, "--format=json"))
    assert (result.code, [finding["rank"] for finding in result.trained]) == (0, [0, 1]), result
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


@pytest.mark.long
def test_pyxis_variables_are_not_taken_for_torchrun(monkeypatch):
    for name, value in {"RANK": "3", "LOCAL_RANK": "0", "WORLD_SIZE": "8", "MASTER_ADDR": "127.0.0.9"}.items():
        monkeypatch.setenv(name, value)
    command = [sys.executable, "-m", "gpu_probe.train", "--dry-run-cpu", "--ranks=1", *BRIEF_TRAINING, "--format=json"]
    assert [finding["rank"] for finding in Verdict(run(*command)).trained] == [0]
