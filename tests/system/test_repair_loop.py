"""Out of service and back in, on real Slurm. A user with no rights submits the jobs, and root runs the hook."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from cluster import USER
from helpers import PROBE, TOOLS, config, judged, probe, run, wait_for
from machine import xid
from slurm_site import WORN_OUT, accept, hook

pytestmark = pytest.mark.slurm
long = pytest.mark.long

RECOMMENDED = "[drain]\nunusable = true\nfatal_events = true\nrepeats = 3"


def run_hook(cluster, script, node):
    cluster.manage("exec", node, "env", "-i", script)
    return run(TOOLS / "mini-cluster.sh", "exec", node, "cat", "/run/gpu-probe/last.txt").stdout


def drain(node, reason):
    run("scontrol", "update", f"NodeName={node}", "State=DRAIN", f"Reason={reason}", check=True)


@pytest.fixture
def retest(unprivileged, site, monkeypatch):
    """Makes the command by which root retests a run."""
    monkeypatch.setenv("CONTAINER_RUNTIME", "none")
    on_head = [TOOLS / "mini-cluster.sh", "exec", "head"]
    return lambda folder, *options, by=on_head: [*by, *PROBE, "retest", folder, f"--user={USER}", *options]


def nightly(cluster, site):
    accept(cluster, site.acceptance(TEXTFILE_DIR=site.folder, NODES="node[1,3-4]"))
    return max(site.runs, key=lambda folder: (folder / "manifest.json").stat().st_mtime)


@pytest.mark.parametrize("cluster", [4], indirect=True)
def test_the_whole_loop(unprivileged, site, retest):
    cluster, site_config = unprivileged, config('expected_nodes = "node[1,3-4]"')
    site.set("node3", WORN_OUT)
    run_hook(cluster, hook(site, DRAIN="yes"), "node3")
    [(node, reason)] = cluster.reasons.items()
    assert node == "node3"

    night = nightly(cluster, site)
    assert [(f["code"], f["node"]) for f in judged("report", night).alarms] == [("run.awaiting-repair", "node3")]
    assert site.told == [" > warn  (node3): WARN: no fault found, but read the warnings. Awaiting repair: node3."]
    assert 'node="node3",state="awaiting-repair"} 1' in Path("gpu_probe.prom").read_text()
    assert 'awaiting_repair_since_timestamp_seconds{node="node3"}' in Path("gpu_probe_history.prom").read_text()

    # A user's job waits for the node all the time.
    thief = ["sbatch", "--parsable", "--nodelist=node3", "--time=1", f"--wrap=touch {site.folder}/landed"]
    run(*cluster.submitter, *thief, check=True)
    unrepaired = run(*retest(night, "--resume", site_config))
    assert unrepaired.returncode == 1, unrepaired
    assert (cluster.reasons, cluster.reservations, Path("landed").exists()) == ({"node3": reason}, [], False)

    site.set("node3", {})
    repaired = run(*retest(night, "--resume", site_config))
    assert repaired.returncode == 0, repaired
    assert "--exclude" not in repaired.stdout
    assert (cluster.reasons, cluster.reservations) == ({}, [])
    wait_for(Path("landed").exists)
    assert {folder.owner() for folder in site.runs} == {USER}
    assert json.loads(probe("history", "results", "--format=json").stdout)["awaiting_repair"] == []
    nightly(cluster, site)
    assert site.told[-1].startswith("warn > pass  ():")


@pytest.fixture
def failed_night(unprivileged, site):
    """A run that node3 has failed, and for which it is drained. The node has been repaired since."""
    site.set("node3", WORN_OUT)
    job = unprivileged.submit("--nodes=3", "--gpus-per-node=1", "--exclusive", PROBE_ARGS="--level passive").wait()
    assert probe("drain", job.folder).returncode == 0
    site.set("node3", {})
    return job.folder


@long
def test_only_a_node_that_gpu_probe_drained_and_that_passed_the_same_test_is_resumed(
    unprivileged, failed_night, retest
):
    ours = unprivileged.reasons["node3"]
    assert run(*retest(failed_night)).returncode == 0
    assert unprivileged.reasons == {"node3": ours}
    held = {
        "node1": "new cables",
        "node2": "gpu-probe: burn failed on GPU 0: slow [level deep, burn 1800 s]",
    }
    for node, reason in held.items():
        drain(node, reason)
    assert run(*retest(failed_night, "--resume", "--nodes=node[1-3]")).returncode == 0
    assert (unprivileged.reasons, unprivileged.reservations) == (held, [])


@long
def test_a_dry_run_and_a_user_without_rights_change_nothing(unprivileged, failed_night, retest):
    before = unprivileged.reasons
    dry = run(*retest(failed_night, "--dry-run", "--resume"))
    assert dry.returncode == 0
    assert run("bash", "-n", input=dry.stdout).returncode == 0
    assert "--nodelist=node[1-3]" in dry.stdout
    refused = run(*retest(failed_night, "--resume", by=unprivileged.submitter))
    assert refused.returncode == 3
    assert f"--user={USER} --resume" in refused.stderr
    assert (unprivileged.reasons, unprivileged.reservations, run("squeue", "--noheader").stdout) == (before, [], "")


@long
def test_a_node_that_is_not_drained_is_retested_without_rights(unprivileged, failed_night, retest):
    run("scontrol", "update", "NodeName=node3", "State=UNDRAIN", check=True)
    wait_for(lambda: unprivileged.state_of("node3") == "idle")
    assert run(*retest(failed_night, by=unprivileged.submitter)).returncode == 0


@pytest.mark.parametrize(
    ("moment", "harm"),
    [
        ("open", signal.SIGKILL),
        *(
            pytest.param(moment, harm, marks=long)
            for moment in ("waiting", "open", "running")
            for harm in (signal.SIGINT, signal.SIGHUP, signal.SIGKILL)
            if (moment, harm) != ("open", signal.SIGKILL)
        ),
    ],
)
def test_a_retest_that_is_ended_leaves_no_reservation_and_the_node_drained(
    unprivileged, failed_night, retest, site, moment, harm
):
    cluster, before, options = unprivileged, unprivileged.reasons, []
    if moment == "waiting":
        run("sbatch", "--nodelist=node1", "--wrap=sleep 600", check=True)
        wait_for(lambda: cluster.state_of("node1") == "mixed")
    elif moment == "open":
        options = ["--sbatch-args=--hold"]
    else:
        site.set("node3", {"state": "hang"})
    process = subprocess.Popen(retest(failed_night, "--resume", *options), start_new_session=True)
    is_there = {
        "waiting": lambda: "PD" in run("squeue", "--noheader", "--format=%t").stdout,
        "open": lambda: not cluster.reasons,
        "running": lambda: cluster.state_of("node3").startswith("draining"),
    }
    wait_for(is_there[moment])
    assert cluster.reservations
    assert probe("report", failed_night, "--drained=node[1-3]", "--format=good-nodes").stdout == (
        "" if moment == "open" else "node[1-2]\n"
    )
    os.killpg(process.pid, harm)
    process.wait()
    wait_for(lambda: not cluster.reservations, 30)
    assert cluster.reasons == before
    assert "retest" not in run("squeue", "--noheader", "--states=PD,R", "--format=%j").stdout


@long
def test_a_node_that_was_rebooted_for_its_repair_comes_back(unprivileged, failed_night, retest):
    reason = unprivileged.reasons["node3"]
    run("scontrol", "update", "NodeName=node3", "State=DOWN", f"Reason={reason}", check=True)
    assert run(*retest(failed_night, "--resume")).returncode == 0
    wait_for(lambda: unprivileged.state_of("node3") == "idle")


@long
def test_a_hook_that_drains_the_node_again_does_not_leave_the_retest_waiting(unprivileged, failed_night, retest, site):
    site.set("node3", WORN_OUT)
    unprivileged.configure(f"Prolog={hook(site, DRAIN='yes', KEEP_JOB_OFF='yes')}")
    assert run(*retest(failed_night, "--resume")).returncode in (1, 3)
    assert (list(unprivileged.reasons), unprivileged.reservations) == (["node3"], [])
    site.set("node3", {})
    wait_for(lambda: not run("squeue", "--noheader").stdout)
    assert run(*retest(failed_night, "--resume")).returncode == 0
    assert unprivileged.reasons == {}


@pytest.mark.parametrize(
    ("trouble", "says"),
    [
        ("mismatch", "inventory reported cuda.driver-mismatch"),
        ("xid", "kernel-log reported xid.48 on GPU 1"),
        pytest.param("hang", "inventory reported gpu.hangs on GPU 1 (0000:1c:00.0)", marks=long),
    ],
)
def test_the_recommended_setting_drains_what_the_default_leaves_in_service(node, cluster, site, trouble, says):
    for gpu in range(2, 8):
        run("rm", "-r", node.root / f"sys/bus/pci/devices/0000:{0x1B + gpu:02x}:00.0", check=True)
    if trouble == "xid":
        node.log(xid(1, 48), seconds_ago=60)
    elif trouble == "hang":
        site.set("node3", {"state": "hang"})
    else:
        site.program.write_text(site.program.read_text().replace("TEST_GPUS=ok,ok", "TEST_GPUS=mismatch"))
    run_hook(cluster, hook(site, DRAIN="yes"), "node3")
    assert cluster.reasons == {}
    cluster.manage("exec", "node3", "rm", "-r", "/run/gpu-probe")
    config(RECOMMENDED)
    script, began = hook(site, DRAIN="yes", CONFIG=site.folder / "site.toml"), time.monotonic()
    print(run_hook(cluster, script, "node3"), f"{time.monotonic() - began:.0f} s")
    assert cluster.reasons["node3"].startswith(f"gpu-probe: {says}")
    if trouble == "xid":  # After a reset, the line is still in the log.
        run("scontrol", "update", "NodeName=node3", "State=UNDRAIN", check=True)
        run_hook(cluster, script, "node3")
        assert cluster.reasons == {}
        drain("node3", "new cables")  # Whoever resumes the node knows nothing of the next Xid.
        node.log(xid(0, 95))
        run_hook(cluster, script, "node3")
        run("scontrol", "update", "NodeName=node3", "State=UNDRAIN", check=True)
        run_hook(cluster, script, "node3")
        assert "xid.95" in cluster.reasons["node3"]


def test_a_prolog_keeps_the_job_off_the_bad_node(unprivileged, site):
    site.set("node1", WORN_OUT)
    unprivileged.configure(f"Prolog={hook(site, DRAIN='yes', KEEP_JOB_OFF='yes')}")
    sbatch = ["sbatch", "--parsable", "--gpus=2", "--nodes=1", "--wrap=hostname >>ran"]
    job = unprivileged.job(run(*unprivileged.submitter, *sbatch, check=True).stdout.strip())
    wait_for(lambda: job.field("Restarts") == "1" and job.field("JobState") == "PENDING")
    assert job.field("Priority") != "0"  # It is not held.
    run("scontrol", "update", f"JobId={job.number}", "StartTime=now", check=True)
    unprivileged.wait_until_empty()
    assert Path("ran").read_text() == "node3\n"
    assert unprivileged.reasons["node1"].startswith("gpu-probe: memory-health")


@long
def test_a_prolog_that_may_drain_no_more_nodes_lets_the_job_run(unprivileged, site):
    drain("node2", "gpu-probe: pcie failed")
    site.set("node1", WORN_OUT)
    unprivileged.configure(f"Prolog={hook(site, DRAIN='yes', KEEP_JOB_OFF='yes')}")
    assert run(*unprivileged.submitter, "srun", "--nodelist=node1", "true").returncode == 0
    assert list(unprivileged.reasons) == ["node2"]


@long
def test_a_prolog_does_not_bring_back_a_job_that_was_cancelled_meanwhile(unprivileged, site):
    site.set("node1", WORN_OUT)
    config(f"[checks.wait]\ncommand = 'touch {site.folder}/in-prolog; sleep 3'")
    unprivileged.configure(f"Prolog={hook(site, DRAIN='yes', KEEP_JOB_OFF='yes', CONFIG=site.folder / 'site.toml')}")
    job = unprivileged.job(run("sbatch", "--parsable", "--nodelist=node1", "--wrap=true").stdout.strip())
    wait_for(Path("in-prolog").exists)
    run("scancel", job.number, check=True)
    wait_for(lambda: unprivileged.has("node1", "/run/gpu-probe/last.txt"))
    time.sleep(3)
    assert job.field("JobState") in ("CANCELLED", "COMPLETING")


@long
def test_a_hook_whose_folder_is_full_still_drains_and_leaves_no_old_pass(cluster, site):
    full = "mkdir /run/gpu-probe; mount -t tmpfs -o size=4m tmpfs /run/gpu-probe"
    cluster.manage("exec", "node3", "sh", "-ec", full)
    script = hook(site, DRAIN="yes", TEXTFILE_DIR="/run/gpu-probe")
    run_hook(cluster, script, "node3")
    assert cluster.has("node3", "/run/gpu-probe/gpu_probe_passive.prom")
    cluster.manage("exec", "node3", "sh", "-c", "cat /dev/zero >/run/gpu-probe/filler; true")
    site.set("node3", WORN_OUT)
    run_hook(cluster, script, "node3")
    assert list(cluster.reasons) == ["node3"]
    assert not cluster.has("node3", "/run/gpu-probe/gpu_probe_passive.prom")


@long
def test_missing_rights_are_told_at_the_start(unprivileged, site):
    assert run(*unprivileged.submitter, *PROBE, "drain", "--check").returncode == 3
    assert probe("drain", "--check").returncode == 0
    started = accept(unprivileged, site.acceptance(DRAIN="yes", NODES="node1"))
    assert "DRAIN=yes will not work" in started.stderr
    assert "DRAIN=yes does not work" in next(Path("results").glob(".*/report.txt")).read_text()
    assert "DRAIN=yes will not work" in run_hook(unprivileged, hook(site, DRAIN="yes", MAX_SHARE="5"), "node1")


@long
def test_a_follow_up_job_that_cannot_run_does_not_block_the_next_night(unprivileged, site):
    held = {"CONCLUDE_ARGS": "--hold --time=1", "SBATCH_ARGS": "--gpus-per-node=1 --time=1"}
    script = site.acceptance(**held, DEADLINE="70seconds", CONCLUDE_SECONDS=1, PROBE_ARGS="--only inventory")
    run(*unprivileged.submitter, script, check=True)
    assert "still in the queue" in run(*unprivileged.submitter, script).stderr
    time.sleep(72)
    assert "submitted" in run(*unprivileged.submitter, script).stdout
    assert site.told[0].startswith(" > pass")
