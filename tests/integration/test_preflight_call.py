"""`gpu_probe.api.preflight()`, as a training script calls it."""

import json
import os
import signal
import sys
from pathlib import Path

import pytest
from helpers import run, uuid

from gpu_probe import api

SCRIPT = """
import json, os, pathlib, sys
from gpu_probe import api
try:
    report = api.preflight(config="site.toml")
except api.PreflightError as error:
    report = error.report
tested = [finding.gpu.index for finding in report.findings if finding.code == "sm.ok"]
pathlib.Path(f"rank{os.environ['LOCAL_RANK']}.json").write_text(json.dumps([report.verdict, tested]))
"""


@pytest.fixture(autouse=True)
def site(monkeypatch, tmp_path):
    Path("site.toml").write_text('skip = ["host"]')
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.delenv("LOCAL_RANK", raising=False)


def gpus_in(report):
    return [finding.gpu.index for finding in report.findings if finding.code == "sm.ok"]


def test_it_returns_the_report_and_leaves_the_caller_as_it_was(cuda_node):
    def state():
        return dict(os.environ), [signal.getsignal(number) for number in signal.Signals], Path.cwd()

    before = state()
    report = api.preflight(config="site.toml")
    assert (report.verdict, gpus_in(report)) == ("pass", [0, 1])
    assert state() == before
    assert list(Path("tmp").iterdir()) == []


def test_it_raises_with_the_node_and_the_gpu_and_keeps_the_run(cuda_node, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "gpu1")
    cuda_node.set(1, {"RemappedRows": [0, 0, 0, 1]})
    with pytest.raises(api.PreflightError, match=f"gpu1 GPU 1 .*{uuid(1)}") as raised:
        api.preflight(config="site.toml")
    assert api.load_report(raised.value.report.run_folder).verdict == "fail"


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({"LOCAL_RANK": "0", "CUDA_VISIBLE_DEVICES": "1,0"}, [1]),
        ({"LOCAL_RANK": "1", "CUDA_VISIBLE_DEVICES": uuid(0)}, [0]),
        (
            {"LOCAL_RANK": "1", "SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "gpu[1-4]"}
            | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_GPUS_ON_NODE": "2"},
            [1],
        ),
    ],
)
def test_a_rank_tests_only_its_own_gpu(cuda_node, monkeypatch, variables, gpus):
    Path("site.toml").write_text('only = ["inventory", "sm"]\ngpus_per_node = 2\nexpected_nodes = "gpu[1-4]"')
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert gpus_in(api.preflight(config="site.toml", out="runs")) == gpus
    assert len(list(Path("runs").glob("*/report.json"))) == 1


def test_no_gpu_raises(tools):
    tools.gpus("no-driver")
    with pytest.raises(api.PreflightError) as raised:
        api.preflight()
    assert raised.value.report.verdict == "incomplete"


@pytest.mark.parametrize(
    ("settings", "local_rank", "says"),
    [
        ("levle = 1", "", "levle"),
        ('only = ["inventory"]', "", "site.toml"),
        ("", "-1", "LOCAL_RANK"),
        ('skip = ["transfer", "memory", "sm"]', "0", "site.toml"),
    ],
)
def test_settings_that_cannot_test_a_gpu_are_a_usage_error(cuda_node, monkeypatch, settings, local_rank, says):
    Path("site.toml").write_text(settings)
    monkeypatch.setenv("LOCAL_RANK", local_rank)
    with pytest.raises(api.UsageError, match=says):
        api.preflight(config="site.toml")


@pytest.mark.long
def test_under_torchrun_each_rank_tests_its_own_gpu(cuda_node, monkeypatch):
    (cuda_node.root / "light/torch.py").unlink()
    cuda_node.set(1, {"RemappedRows": [0, 0, 0, 1]})
    Path("train.py").write_text(SCRIPT)
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    result = run(sys.executable, *launcher, "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "train.py")
    assert result.returncode == 0, result.stderr
    assert [json.loads(Path(f"rank{rank}.json").read_text()) for rank in (0, 1)] == [["pass", [0]], ["fail", [1]]]


@pytest.mark.gpu
def test_on_a_real_gpu_it_neither_starts_nor_disturbs_the_callers_cuda(gpu):
    program = """
import torch
from gpu_probe import api
print(api.preflight().verdict, torch.cuda.is_initialized())
held = torch.arange(2**28, device="cuda")
print(api.preflight().verdict, int(held.sum()) == 2**27 * (2**28 - 1))
"""
    Path("train.py").write_text(program)
    result = run(sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "train.py")
    assert result.stdout == "pass False\npass True\n", result.stderr
