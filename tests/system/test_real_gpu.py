"""On a real GPU, with the real gpu-burn and NCCL."""

import shutil
import sys

import pytest
from helpers import REPO, STAND_INS, Verdict, judged, records, run, without_torch

pytestmark = pytest.mark.gpu


@pytest.fixture
def real_burn(bridge, monkeypatch, gpu):
    monkeypatch.setenv("GPU_BURN_BIN", str(bridge / "gpu_burn"))
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{bridge}:/usr/local/cuda/lib64", prepend=":")


def test_a_healthy_gpu_passes(real_burn, gpu):
    result = judged("run", "--duration", "8")
    assert (result.verdict, result.report["rehearsal"]) == ("pass", False), result
    assert [finding["stage"] for finding in result.having(check="telemetry", status="pass")] == [
        "node",
        "fabric",
        "train",
    ]
    assert not result.having(check="telemetry", status="skip", stage="node"), result
    windows = [reading["data"] for reading in records(".", "reading") if reading["data"].get("load") == "gpu-burn"]
    assert max(max(table["utilization_percent"]) for window in windows for table in window.get("gpus", ())) > 90
    speeds = {(finding["check"], finding["status"]) for finding in result.findings if finding["speed"]}
    judged_speeds = ("transfer", "memory", "burn", "gpu-burn", "llm")
    assert speeds == {(check, "pass") for check in judged_speeds} | {("train", "skip")}
    [coverage] = [part["data"]["coverage"] for part in records(".", "reading") if "coverage" in part["data"]]
    assert coverage["patterns"] == 10
    assert coverage["tested"] > 0.98 * coverage["free"]
    for check in ("environment", "matmul", "arithmetic", "transfer", "memory", "burn", "gpu-burn", "replay"):
        [finding] = result.having(check=check, status="pass", speed=None)
        assert finding["gpu"].items() >= gpu.items()
    assert [finding["message"] for finding in result.trained] == ["400 steps on synthetic images, 1 x cuda in bf16."]
    assert result.having(check="train", status="pass", unit="loss")[0]["value"] < 1
    assert not any("without a CUDA graph" in finding["message"] for finding in result.findings)


@pytest.mark.parametrize(("kind", "code", "status"), [("big", 1, "fail"), ("die", 3, "error")])
def test_a_fault_in_gpu_burn_names_the_gpu(real_burn, gpu, monkeypatch, kind, code, status):
    monkeypatch.setenv("FAULT", kind)
    result = judged("run", "--duration", "6", without_torch())
    [problem] = result.problems
    assert (result.code, problem["status"], problem["check"]) == (code, status, "gpu-burn")
    assert problem["gpu"].items() >= gpu.items()
    assert run(REPO / "run_gpu_burn.sh", 6).returncode == code


def test_a_wrong_product_names_the_gpu(gpu, fault):
    fault("wrong")
    [problem] = judged("node", "--only", "matmul").problems
    assert (problem["status"], problem["value"], problem["gpu"]["uuid"]) == ("fail", 1, gpu["uuid"])


@pytest.mark.parametrize(("kind", "number_type", "is_eager"), [("no-graph", "bf16", True), ("old-card", "fp16", False)])
def test_training_does_without_a_graph_and_with_a_16_gb_card_that_has_no_bf16(gpu, fault, kind, number_type, is_eager):
    fault(kind)
    result = judged("train", "--epochs=1", "--skip=llm")
    assert (result.verdict, result.trained[0]["message"][-5:-1]) == ("pass", number_type), result
    assert result.having(check="train", status="pass", unit="loss")
    assert any("It trained without a CUDA graph" in finding["message"] for finding in result.findings) == is_eager


def test_the_users_own_torchrun(gpu):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    result = Verdict(run(*command, REPO / "src/gpu_probe/train.py", "--batches_per_epoch=2", "--format=json"))
    assert (result.code, len(result.trained)) == (0, 2), result
    assert result.having(check="telemetry", status="pass")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_a_tool_is_built_for_this_gpu(gpu, monkeypatch):
    monkeypatch.setenv("NCCL_TESTS_SOURCE", str(STAND_INS / "nccl-tests"))
    capability = run("nvidia-smi", "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader").stdout.strip()
    script = run(REPO / "run_nccl.sh")
    assert script.returncode == 0, script.stderr
    assert f"for sm_{capability.replace('.', '')}\n" in script.stderr
