"""Each fault of training through the real command, in the last of three ranks: with gloo, and with NCCL on a GPU."""

import re
from pathlib import Path

import pytest
from helpers import config, judged, probe, records, uuid

# By fault: the check that must tell of it, the status, and what it must say.
CAUGHT = {
    "wrong-gradient": ("replay", "fail", r"differ from those that 2 others agree on"),
    "unsteady-gradient": ("replay", "fail", r"different bits from step 2"),
    "drifting-replica": ("train", "fail", r"parameters differ at the end from those that 2 other ranks agree on"),
    "nan-gradient": ("train", "fail", r"not finite at step 2"),
    "killed-rank": ("train", "error", r"exited without reporting an error, in step 3, after the all-reduce of step 2"),
    "hung-rank": ("train", "error", r"hung for \d+ s.* in step 3, after the all-reduce of step 2.* threading.py:\d+"),
    "corrupted-checkpoint": ("checkpoint", "fail", r"came back corrupted"),
}
REPEATS = ("unsteady-gradient", "corrupted-checkpoint")


def drill(fault, *options):
    brief = [
        "--only=train",
        "--level=quick",
        "--data=synthetic",
        "--epochs=1",
        "--out=run",
        config("timeouts.step = 8"),
    ]
    probe("plan", "--inject", fault, *brief, *options, check=True)
    return judged("train", "--out", "run")


def assert_caught(result, fault):
    check, status, says = CAUGHT[fault]
    [alarm] = result.alarms
    print(alarm["message"])
    assert (alarm["check"], alarm["status"], result.code) == (check, status, 1 if status == "fail" else 3), result
    assert (alarm["rank"], bool(re.search(says, alarm["message"]))) == (None if check == "checkpoint" else 2, True)
    assert check != "train" or 2 not in [finding["rank"] for finding in result.trained]
    assert not list(Path("run").rglob("checkpoint.*"))


@pytest.mark.parametrize("fault", [pytest.param(name, marks=[pytest.mark.long] * (name in REPEATS)) for name in CAUGHT])
def test_a_fault_is_pinned_on_its_rank_with_gloo(small_model, fault):
    assert_caught(drill(fault, "--device=cpu", "--ranks=3", "--skip=telemetry"), fault)


@pytest.mark.gpu
@pytest.mark.parametrize("fault", CAUGHT)
def test_a_fault_is_pinned_on_its_rank_with_nccl(gpu, fault):
    assert_caught(drill(fault, "--ranks=3", "--batches_per_epoch=5"), fault)


def compute_and_step_seconds():
    times = {r["rank"]: r["data"]["times"] for r in records("run", "reading") if "times" in r["data"] and "rank" in r}
    return [(min(times[rank]["compute"]), times[rank]["median"]) for rank in range(3)]


@pytest.mark.long
def test_a_rank_with_double_the_compute_time_is_named_and_its_victims_are_not(tools, fault, small_model, monkeypatch):
    fault("none")
    tools.gpus("ok", "ok", "ok")
    monkeypatch.setenv("TEST_SMALL_MODEL", "0.25")  # A sleep sets the pace, so that a busy machine does not.
    result = drill("slow-rank", "--batches_per_epoch=14", "--batch_size=2", "--skip=telemetry,replay,checkpoint")
    [problem] = result.problems
    assert (problem["status"], problem["rank"], problem["gpu"]["uuid"]) == ("fail", 2, uuid(2)), result
    assert problem["source"] == "the median of 3 peers"
    (victim, victims_step), _, (culprit, _) = compute_and_step_seconds()
    assert victim < 0.5 <= culprit <= 1.1 * victims_step


@pytest.mark.gpu
def test_a_slow_nccl_rank_shows_in_its_own_compute_time_but_a_shared_gpu_is_not_judged(gpu):
    result = drill("slow-rank", "--ranks=3", "--batches_per_epoch=14", "--skip=replay,checkpoint")
    print(seconds := compute_and_step_seconds())
    assert (result.verdict, max(range(3), key=lambda rank: seconds[rank][0])) == ("pass", 2), result
    assert sum("where ranks share a GPU" in finding["message"] for finding in result.findings) == 3
