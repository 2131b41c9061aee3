"""The node stage through the real command: real workers and torch, with stand-ins for NVML and the tools."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import (
    BUILT_IN,
    PROBE,
    Verdict,
    alive,
    announced_pids,
    config,
    judged,
    probe,
    records,
    run,
    uuid,
    wait_for,
    without_torch,
)
from logs import BURNS, WELL, burn_log, nccl_log
from stored_runs import command

CPU = ["--device", "cpu", "--ranks", "1", without_torch("matmul")]
NO_TORCH = [without_torch()]
RUNNER = [sys.executable, "-m", "gpu_probe.runner", "--test"]


def test_a_rehearsal_passes_and_says_first_that_it_is_one():
    result = probe("node", "--device", "cpu", "--out", "résultats [1]")
    assert result.returncode == 0
    assert result.stdout.startswith("REHEARSAL, no NVIDIA GPU was tested. PASS")
    assert result.stdout == command("report", "résultats [1]").stdout
    assert Path("résultats [1]/report.txt").read_text() == command("report", "résultats [1]", "--full").stdout
    assert {(o["check"], o["slot"]) for o in records(".", "outcome") if o["state"] == "done" and "slot" in o} == {
        (check, local_rank) for check in BUILT_IN if check not in ("sm", "packages") for local_rank in (0, 1)
    }


@pytest.mark.parametrize("kind", ["wrong", "nan"])
def test_one_wrong_element_fails(fault, kind):
    fault(kind)
    result = judged("node", *CPU)
    [problem] = result.problems
    assert (result.code, problem["check"], problem["value"], problem["limit"]) == (1, "matmul", 1, 0)
    assert "[3, 5]" in problem["message"]


@pytest.mark.parametrize(
    ("kind", "code", "says"), [("crash", 3, "signal 9"), ("oom", 3, "other processes"), ("ecc", 1, "ECC")]
)
def test_only_the_drivers_own_word_makes_a_crash_a_fail(fault, kind, code, says):
    fault(kind)
    result = judged("node", *CPU)
    [problem] = result.problems
    assert (result.code, says in problem["message"] + problem["action"]) == (code, True)


def test_a_tool_that_hangs_and_ignores_term_ends_and_the_other_results_are_kept(tools, tmp_path):
    hang = f"trap '' TERM; sleep 600 & echo $$ $! >{tmp_path}/pids; wait"
    tools.install("all_reduce_perf", "", then=hang)
    tools.install("gpu_burn", burn_log(WELL))
    result = judged("node", *NO_TORCH, config("[timeouts]\ncheck = 6\nbuild = 1"))
    assert (result.code, [problem["check"] for problem in result.problems]) == (3, ["nccl-tests"])
    assert {"inventory", "gpu-burn"} <= {finding["check"] for finding in result.having(status="pass")}
    assert not alive(announced_pids(tmp_path / "pids"))


def test_a_check_that_hangs_and_ignores_term_ends_at_its_deadline(tools, fault):
    marker = fault("hang")
    tools.install("gpu_burn", burn_log(WELL))
    result = judged("node", without_torch("matmul"), config("[timeouts]\ncheck = 25"))
    [problem] = result.problems
    assert (result.code, problem["message"]) == (3, "The check did not end within its 25 s.")
    assert {"inventory", "gpu-burn"} <= {finding["check"] for finding in result.having(status="pass")}
    [outcome] = [outcome for outcome in records(".", "outcome") if outcome["state"] == "timeout"]
    assert "in verify_product" in outcome["trace"]
    assert not alive(announced_pids(marker))


@pytest.mark.long
def test_a_worker_that_will_not_die_is_abandoned_and_its_gpu_gets_no_more_load(tools, fault):
    fault("hang")
    tools.install("gpu_burn", burn_log(WELL))
    # The supervisor's signals do nothing, as with a process that is stuck in the driver.
    program = "import os, sys, gpu_probe._cli as c; os.kill = lambda pid, number: None; sys.exit(c.main())"
    options = ["--only=matmul,gpu-burn", "--skip=telemetry", config("[timeouts]\ncheck = 6"), "--format=json"]
    result = Verdict(run(sys.executable, "-c", program, "node", *options))
    assert (result.code, [problem["check"] for problem in result.problems]) == (3, ["matmul", "gpu-burn", "node"])
    assert not (tools.folder / "gpu_burn.call").exists()


def test_another_jobs_gpus_do_not_touch_the_verdict(tools, monkeypatch):
    tools.gpus("denied", "ok", "lost")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert judged("node", "--level", "passive").code == 0
    assert [gpu["index"] for gpu in records(".", "devices")[0]["gpus"]] == [1]


@pytest.mark.parametrize(
    "number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.long), signal.SIGKILL]
)
def test_ending_the_supervisor_leaves_no_load_and_no_pass(fault, number):
    marker = fault("hang")
    # A shell starts its background jobs with SIGINT ignored.
    supervisor = subprocess.Popen(["env", "--default-signal=INT", *PROBE, "run", *CPU, "--out", "run"])
    pids = announced_pids(marker)
    supervisor.send_signal(number)
    assert supervisor.wait() == (-number if number == signal.SIGKILL else 3)
    wait_for(lambda: not alive(pids), 10)
    report = judged("report", "run")
    says = "stopped reporting" if number == signal.SIGKILL else f"interrupted by {number.name}"
    assert (report.verdict, says in report.problems[0]["message"]) == ("incomplete", True)


@pytest.mark.parametrize(
    ("states", "visible", "why"),
    [(["no-driver"], None, "Driver Not Loaded"), ([], None, "shows none"), (["ok"], "", "selects none of the 1")],
)
def test_no_gpu_is_one_sentence_and_no_fallback(tools, monkeypatch, states, visible, why):
    tools.gpus(*states)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    result = judged("run")
    [problem] = result.problems
    assert (result.code, result.report["rehearsal"], result.having(status="pass")) == (3, False, [])
    assert problem["message"].startswith("No NVIDIA GPU can be used") and why in problem["message"]
    assert "--device cpu" in problem["action"]


@pytest.mark.parametrize(("state", "code"), [("lost", 1), ("unknown", 3)])
def test_a_gpu_that_does_not_answer_is_named_and_the_others_are_still_tested(tools, state, code):
    tools.gpus("ok", state, "ok")
    tools.install("gpu_burn", burn_log(WELL, WELL))
    result = judged("node", "--only", "gpu-burn")
    assert (result.code, [problem["gpu"]["index"] for problem in result.problems]) == (code, [1])
    assert [finding["gpu"]["index"] for finding in result.having(check="gpu-burn", speed="fp32")] == [0, 2]


def test_a_driver_that_hangs_costs_one_deadline(tools):
    tools.gpus("hang")
    result = judged("run", config("[timeouts]\ncheck = 6"))
    assert (result.code, [problem["check"] for problem in result.problems]) == (3, ["inventory"])


@pytest.mark.parametrize(
    ("variables", "site", "code"),
    [
        ({}, "gpus_per_node = 2", 0),
        ({}, "gpus_per_node = 8", 3),
        ({"SLURM_GPUS_ON_NODE": "3"}, "", 3),
        ({"SLURM_GPUS_ON_NODE": "1", "CUDA_VISIBLE_DEVICES": "1"}, "gpus_per_node = 8", 0),
        ({"CUDA_VISIBLE_DEVICES": "0,5"}, "", 3),
    ],
)
def test_the_count_of_gpus(tools, monkeypatch, variables, site, code):
    tools.gpus("ok", "ok")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert judged("run", "--level", "passive", config(site)).code == code


def test_a_faulty_gpu_is_named_by_uuid_whatever_cudas_numbering(tools, monkeypatch):
    tools.gpus("ok", "ok", "lost", "ok")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"3,{uuid(1)[:12]}")
    tools.install("gpu_burn", BURNS["faulty"][0])
    result = judged("run", *NO_TORCH, "--duration", "12")
    [problem] = result.problems
    assert (result.code, problem["check"]) == (1, "gpu-burn")
    assert problem["gpu"] == {"index": 1, "uuid": uuid(1), "pci_address": "0000:1c:00.0", "name": "NVIDIA H200"}
    arguments, _, visible = tools.call("gpu_burn")
    assert (arguments.split()[-1], visible) == ("12", f"{uuid(3)},{uuid(1)}")
    assert result.having(check="train")[0]["status"] == "skip"


def test_each_gpu_has_its_own_worker(tools, fault):
    tools.gpus("ok", "ok")
    fault(f"wrong@{uuid(1)}")
    findings = judged("node", "--only", "matmul").having(check="matmul", unit="wrong elements")
    assert [(finding["gpu"]["uuid"], finding["status"]) for finding in findings] == [
        (uuid(0), "pass"),
        (uuid(1), "fail"),
    ]


@pytest.mark.parametrize("checks", [BUILT_IN[:2], pytest.param(BUILT_IN, marks=pytest.mark.long)], ids=len)
def test_a_gpu_that_torch_cannot_open_blames_no_hardware(tools, checks):
    result = judged("node", "--level", "quick", without_torch(*checks))
    assert (result.code, [(problem["check"], problem["gpu"]["index"]) for problem in result.problems]) == (
        3,
        [(check, 0) for check in checks if check != "packages"],
    )


def test_the_bandwidth_is_logged_and_can_be_judged_again(tools, monkeypatch):
    tools.gpus("ok", "ok")
    tools.install("all_reduce_perf", nccl_log())
    result = judged("node", "--only", "nccl-tests", "--out", "run")
    assert (result.code, "400 GB/s" in result.log) == (0, True)
    assert next(Path("run").rglob("nccl-tests.*.log")).read_text().startswith(nccl_log())
    assert not Path("nccl.txt").exists()
    [problem] = judged("report", "run", config("[limits]\nnccl_min_busbw = 450")).problems
    assert (problem["value"], problem["limit"]) == (400, 450)


def test_an_absent_tool_is_a_skip_with_its_cure_unless_required(tools):
    optional = judged("node", *NO_TORCH)
    assert optional.code == 0
    assert all(optional.having(check=tool, status="skip")[0]["action"] for tool in ("gpu-burn", "nccl-tests"))
    required = judged("node", *NO_TORCH, "--require", "gpu-burn")
    assert (required.code, [problem["check"] for problem in required.problems]) == (3, ["gpu-burn"])
    assert judged("node", "--only", "gpu-burn").problems[0]["message"] == "Nothing was measured."


@pytest.mark.parametrize("variable", ["GPU_BURN_BIN", "GPU_BURN_SOURCE"])
def test_a_tool_that_was_named_and_is_not_there_is_an_error(tools, monkeypatch, variable):
    monkeypatch.setenv(variable, "mistyped")
    [problem] = judged("node", "--only", "inventory,gpu-burn").problems
    assert (problem["status"], variable in problem["message"]) == ("error", True)


def test_the_runner_requires_both_tools_and_exits_0_or_1(tools):
    tools.install("gpu_burn", burn_log(WELL))
    without = Verdict(run(*RUNNER, *NO_TORCH, "--format", "json"))
    assert (without.code, without.verdict) == (1, "incomplete")
    tools.install("all_reduce_perf", nccl_log(ranks=1))
    assert run(*RUNNER, *NO_TORCH).returncode == 0
    assert [run(*RUNNER, *wrong).returncode for wrong in (["--nonsense"], ["--skip", "gpu-burn"])] == [1, 1]


def test_the_run_folder_holds_no_secret(tools, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    monkeypatch.setenv("GPU_BURN_URL", "http://me:hunter2@127.0.0.1:9/x")
    assert probe("node", *NO_TORCH, "--out", "run").returncode == 0
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]
