"""Storage that stalls, a driver that hangs, a process that is stopped or killed: the real command on one node."""

import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import PROBE, alive, announced_pids, config, judged, probe, records, wait_for

from gpu_probe._platform import capture

BURN = ["node", "--device=cpu", "--ranks=1", "--only=matmul", "--skip=telemetry"]


def start(*arguments):
    return subprocess.Popen([*PROBE, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def scratch(monkeypatch):
    """TMPDIR must be short."""
    monkeypatch.setenv("TMPDIR", folder := f"/tmp/gp{os.getpid()}")
    Path(folder).mkdir()
    yield Path(folder)
    subprocess.run(["rm", "-r", folder])


@pytest.mark.parametrize("signalled", [False, pytest.param(True, marks=pytest.mark.long)])
def test_storage_that_stalls_ends_the_workers_and_the_command(storage, fault, signalled):
    marker = fault("hang")
    process = start(*BURN, config(f"timeouts.silence = {600 if signalled else 4}"), f"--out={storage.path}/run")
    workers = announced_pids(marker)
    storage.stall()
    if signalled:
        process.terminate()
    _, log = process.communicate(timeout=60)
    assert process.returncode == 3
    assert "has not answered" in log
    assert alive(workers) == []
    storage.recover()
    assert judged("report", storage.path / "run").verdict == "incomplete"


@pytest.mark.long
def test_storage_that_is_stalled_from_the_start_or_only_briefly(storage):
    storage.stall()
    arguments = ["node", "--device=cpu", "--only=host", f"--out={storage.path}/run"]
    assert probe(*arguments, config("timeouts.silence = 4"), timeout=60).returncode == 3
    process = start(*arguments)
    time.sleep(8)
    storage.recover()
    assert process.wait() == 0


@pytest.mark.parametrize("since", ["the start", "the inventory"])
def test_a_gpu_that_hangs_the_driver_is_named(node, since):
    node.set(5, {"state": "hang"} if since == "the start" else {"EnforcedPowerLimit": "hang"})
    result = judged("node", "--only=inventory,thermal", config("timeouts.check = 5"))
    hangs = result.having(code="gpu.hangs", status="error")
    assert [(finding["gpu"]["index"], finding["gpu"]["pci_address"]) for finding in hangs] == [(5, "0000:20:00.0")]
    assert result.code == 3


def test_a_run_that_is_going_says_so_until_it_is_killed_and_the_next_run_clears_up(fault, scratch):
    marker = fault("hang")
    process = start(*BURN, "--out=run")
    announced_pids(marker)
    assert {problem["code"] for problem in judged("report", "run").problems} == {"run.still-running"}
    [live] = scratch.iterdir()
    (scratch / "gpu-probe-results").mkdir()
    assert probe("node", "--device=cpu", "--only=host").returncode == 0
    assert live.exists()

    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for signal_number in (signal.SIGSTOP, signal.SIGKILL):
        for member in family:
            member.send_signal(signal_number)
    process.communicate()
    wait_for(lambda: not alive(member.pid for member in family))
    assert {problem["code"] for problem in judged("report", "run").problems} == {"node.fell-silent"}
    assert probe("node", "--device=cpu", "--only=host").returncode == 0
    assert [path.name for path in scratch.iterdir()] == ["gpu-probe-results"]


@pytest.mark.long
def test_the_time_of_a_suspension_counts_for_no_deadline(fault):
    marker = fault("pause")
    process = start(*BURN, config("timeouts.check = 20"), "--out=run")
    announced_pids(marker)
    family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
    for member in family:
        member.suspend()
    time.sleep(25)
    for member in family:
        member.resume()
    time.sleep(1)
    marker.unlink()
    assert process.wait() == 0
    assert [beat["during"] for beat in records("run", "alive") if beat.get("paused", 0) > 20] == ["matmul"]


def test_a_flood_in_nccls_log_takes_bounded_space_and_keeps_the_first_warning(fault, scratch):
    marker = fault("nccl-flood")
    result = judged("fabric", "--device=cpu", "--ranks=2", "--only=collectives", "--out=run")
    assert 0 < int(marker.read_text()) < 2 * capture.MAX_BYTES
    assert any("the first warning" in outcome.get("nccl_warning", "") for outcome in records("run", "outcome"))
    assert (result.code, list(scratch.iterdir())) == (3, [])
