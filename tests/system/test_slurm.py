"""The batch file and one-off sruns, on real Slurm."""

import json
import shutil
import sys
from pathlib import Path

import cifar
import pytest
from cluster import BRIEF, Job
from helpers import BRIEF_TRAINING, REPO, announced_pids, config, judged, records, run, uuid, wait_for, without_torch
from logs import WELL, burn_log

from gpu_probe._store.results_folder import foreign_files

pytestmark = pytest.mark.slurm

THREE = ["--nodes=3", "--gres=gpu:1"]
TWO = ["--nodes=2", "--gpus-per-node=1"]
ALL = ["node1", "node2", "node3"]


def impatient():
    return f"{BRIEF} " + config("[timeouts]\nsilence = 8")


@pytest.mark.parametrize(
    "checks", ["--only burn,links,all-nodes,train", pytest.param("--skip packages", marks=pytest.mark.long)]
)
def test_the_job_passes(cluster, checks):
    job = cluster.submit(*THREE, PROBE_ARGS=f"--device cpu --ranks 1 {checks}").wait()
    assert (job.codes, job.trained) == ((0, 0, 0), ALL)
    assert job.result.having(check="burn", node=None)[0]["message"] == "3 workers agree bit for bit."
    assert len(job.result.having(check="all-nodes", stage="fabric", status="pass")) == 3
    assert "written on node1 and read on node3" in job.result.having(check="checkpoint", status="pass")[0]["message"]
    assert "3 x cpu" in job.result.trained[0]["message"]
    live, _, after = job.log.partition(run("gpu-probe", "report", job.folder.resolve()).stdout)
    assert after and len(live.splitlines()) <= 3 * 3, job.log
    assert json.loads((job.folder / "report.json").read_text())["verdict"] == "pass"
    assert foreign_files(job.folder) == []
    assert "Loss of each rank" in (job.folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("size", "gpus"),
    [
        ("--nodes=3 --gpus=5", [2, 1, 2]),
        ("--nodes=2 --gpus-per-node=1 --exclusive", [2, 1]),
        pytest.param("--nodes=2 --gpus-per-task=1 --exclusive", [2, 1], marks=pytest.mark.long),
        pytest.param("--nodes=3 --gres=gpu:1 --exclusive", [2, 1, 2], marks=pytest.mark.long),
    ],
)
def test_every_granted_gpu_of_unequal_nodes_is_tested(cluster, tools, size, gpus):
    tools.gpus("ok", "ok")
    nodes = f"--nodelist=node[1-{len(gpus)}]"
    job = cluster.submit(*size.split(), nodes, PROBE_ARGS="--level passive", SRUN_ARGS="--label").wait()
    counted = [(finding["value"], finding["limit"]) for finding in job.result.having(check="inventory")]
    assert (job.codes, counted) == ((0, 0, 0), [(count, count) for count in gpus])
    assert all(began["variables"]["SLURM_GPUS_ON_NODE"] for began in records(job.folder, "began"))


@pytest.mark.parametrize("others", [["node2"], pytest.param(["node2", "node3"], marks=pytest.mark.long)], ids=len)
def test_a_node_that_computes_wrongly_is_named_and_the_others_train(cluster, fault, others):
    fault("wrong@node1")
    size = f"--nodes={len(others) + 1}", f"--gpus={2 * len(others) + 1}", f"--nodelist=node1,{','.join(others)}"
    job = cluster.submit(*size, TRAIN_ARGS="--epochs 1 --batches_per_epoch 1 --batch_size 2").wait()
    assert (job.codes, job.named, job.trained) == ((1, 1, 0), ["node1"], others)
    assert "FAIL: do not train on node1." in job.log


@pytest.mark.parametrize(
    ("harm", "trains"),
    [
        ("KILL", False),
        *(pytest.param(harm, True, marks=pytest.mark.long) for harm in ("KILL", "STOP", "link")),
    ],
)
def test_a_node_lost_in_its_checks_is_named_and_the_others_go_on(cluster, fault, harm, trains):
    marker = fault("pause@node2")
    job = cluster.submit(*THREE, PROBE_ARGS=impatient() + " --skip train" * (not trains))
    _, supervisor = announced_pids(marker)
    if harm == "link":
        cluster.cut_link("node2")
    else:
        cluster.manage("exec", "node2", "bash", "-c", f"kill -{harm} {supervisor}")
    marker.unlink()
    assert (job.wait().codes, job.named, job.trained) == ((3, 3, 0), ["node2"], ["node1", "node3"] * trains)


@pytest.mark.long
def test_a_node_that_slurm_gives_up_on_does_not_end_the_others(cluster, fault):
    marker = fault("pause@node2")
    job = cluster.submit(*THREE)
    announced_pids(marker)
    cluster.cut_link("node2")
    assert (job.wait().codes, job.named, job.trained) == ((3, 3, 0), ["node2"], ["node1", "node3"])


@pytest.mark.long
def test_a_node_cut_off_from_the_start_does_not_hide_the_others(cluster):
    job = cluster.submit(*THREE, "--hold", PROBE_ARGS=f"{BRIEF},train")
    cluster.cut_link("node3")
    run("scontrol", "release", job.number, check=True)
    assert (job.wait().codes, job.named) == ((3, 3, 0), ["node3"])
    assert [finding["node"] for finding in job.result.having(check="host", status="pass")] == ["node1", "node2"]


@pytest.mark.long
@pytest.mark.parametrize("node", ["node2", "node1"])
def test_a_training_rank_that_dies_is_named_alone(cluster, fault, node):
    fault(f"train-crash@{node}")
    job = cluster.submit(*TWO, PROBE_ARGS=f"{BRIEF},matmul").wait()
    assert (job.codes, job.named) == ((3, 0, 3), [node])


@pytest.mark.long
@pytest.mark.parametrize("harm", ["KILL", "STOP", "link"])
def test_a_node_lost_in_training_is_named_alone(cluster, fault, harm):
    marker = fault("train-pause@node2")
    site = config("[timeouts]\nsilence = 8\nstep = 15")
    job = cluster.submit(*THREE, PROBE_ARGS=f"{BRIEF} {site}")
    _, torchrun = announced_pids(marker)
    if harm == "link":
        cluster.cut_link("node2")
        marker.unlink()
    else:
        cluster.manage("exec", "node2", "bash", "-c", f"kill -{harm} $(cut -d' ' -f4 /proc/{torchrun}/stat)")
    assert (job.wait().codes, job.named) == ((3, 0, 3), ["node2"])


@pytest.mark.long
@pytest.mark.parametrize("node", ["node1", "node2"])
def test_a_training_rank_that_hangs_is_named_alone(cluster, fault, node):
    fault(f"train-hang@{node}")
    job = cluster.submit(*THREE, PROBE_ARGS=f"--device cpu --ranks 2 --only train {config('timeouts.step = 10')}")
    assert (job.wait().codes, job.named) == ((3, 0, 3), [node])
    assert all("waiting for no other rank, in step 2" in problem["message"] for problem in job.result.problems)


@pytest.mark.long
def test_a_node_that_never_starts_its_training_is_named_alone(cluster, tools):
    tools.install(
        "gpu-probe", "", then=f'[ $SLURMD_NODENAME$1 != node2train ] && exec {sys.executable} -m gpu_probe "$@"'
    )
    site = config("timeouts.start = 25")
    job = cluster.submit(*THREE, PROBE_ARGS=f"--device cpu --ranks 1 --only train --data synthetic {site}")
    assert (job.wait().codes, job.named) == ((3, 0, 3), ["node2"])


@pytest.mark.long
def test_a_loopback_endpoint_ends_all_nodes_at_once_with_its_cure(cluster):
    job = cluster.submit(*TWO, PROBE_ARGS="--device cpu --ranks 1 --only train --master_addr localhost").wait()
    [problem] = job.result.alarms
    assert (job.codes, "loopback address" in problem["message"], "--master_addr" in problem["action"]) == (
        (3, 0, 3),
        1,
        1,
    )
    assert {outcome["state"] for outcome in records(job.folder, "outcome") if outcome["node"] == "node1"} >= {
        "cancelled"
    }


@pytest.mark.long
def test_a_first_node_that_hangs_at_start_does_not_stop_the_others(cluster, tools):
    hang_on_node1 = f'[ $SLURMD_NODENAME != node1 ] || sleep 600; exec {sys.executable} -m gpu_probe "$@"'
    tools.install("gpu-probe", "", then=hang_on_node1)
    job = cluster.submit(*TWO, PROBE_ARGS="--level passive --data synthetic", START_SECONDS="5").wait()
    assert (job.codes, job.named) == ((3, 3, 0), ["node1"])
    assert [finding["node"] for finding in job.result.having(check="host", status="pass")] == ["node2"]


@pytest.mark.long
def test_when_no_node_passes_nothing_trains(cluster, fault):
    fault("ecc")
    job = cluster.submit(*TWO).wait()
    assert (job.codes, job.named, job.trained) == ((1, 1, 3), ["node1", "node2"], [])


@pytest.mark.long
def test_near_the_time_limit_the_report_is_still_written(cluster, fault):
    marker = fault("pause@node2")
    job = cluster.submit(*TWO)
    announced_pids(marker)
    run("scancel", "--batch", "--signal=TERM", job.number, check=True)
    assert (job.wait().codes, "node2" in job.named) == ((3, 3, 3), True)
    assert "INCOMPLETE" in (job.folder / "report.txt").read_text()


def has_ended(record_file, check):
    whole_lines = record_file.read_text().split("\n")[:-1]
    return any((line["kind"], line.get("check")) == ("outcome", check) for line in map(json.loads, whole_lines))


@pytest.mark.parametrize("end", ["scancel", pytest.param("time limit", marks=pytest.mark.long)])
def test_a_job_that_is_ended_leaves_a_report_of_what_it_measured(cluster, fault, end):
    marker = fault("pause@node2")
    # Without the early signal, which would come before the limit.
    options = ["--time=3", "--signal=B:CONT@1"] * (end != "scancel")
    job = cluster.submit(*TWO, *options, PROBE_ARGS=f"{BRIEF},train")
    announced_pids(marker)
    wait_for(lambda: any(has_ended(path, "host") for path in job.folder.glob("*/node.node1.jsonl")))
    ending = f"scancel {job.number}" if end == "scancel" else f"scontrol update JobId={job.number} TimeLimit=1"
    run(*ending.split(), check=True)
    cluster.wait_until_empty()
    stored = json.loads((job.folder / "report.json").read_text())
    measured = [f["node"] for f in stored["findings"] if (f["check"], f["status"]) == ("host", "pass")]
    assert (stored["verdict"], measured, "node2" in job.named) == ("incomplete", ["node1", "node2"], True)
    assert all("INCOMPLETE" in (job.folder / name).read_text() for name in ("report.txt", "report.html"))


@pytest.mark.parametrize(
    ("settings", "code", "says"),
    [
        ({"PROBE_ARGS": "--level quik"}, 2, "did you mean 'quick'"),
        ({"PROBE_ARGS": "--level deep --duration 1h"}, 2, "shorten --duration"),
        ({"PROBE_ARGS": "--config 'no such.toml'"}, 2, "/no such.toml"),
        ({"TRAIN_ARGS": "--epochs '$(touch sprung)'"}, 2, "train.epochs"),
        ({"CONTAINER_RUNTIME": "docker"}, 2, "must be pyxis, apptainer or none"),
        ({"CONTAINER_RUNTIME": "pyxis", "RESULTS_DIR": "a b"}, 2, "cannot mount"),
        ({"CONTAINER_RUNTIME": "pyxis"}, 3, "No hardware is blamed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_set_up_problem_is_not_a_fail(cluster, settings, code, says):
    job = cluster.submit(*TWO, **settings).wait()
    assert (job.codes, says in job.log, Path("sprung").exists()) == ((code,) * 3, True, False)


@pytest.mark.long
def test_the_shipped_image_must_have_its_tools(cluster, tools):
    tools.install("gpu_burn", burn_log(WELL))
    arguments = {"PROBE_ARGS": f"{without_torch()},train"}
    assert cluster.submit(*TWO, **arguments).wait().codes == (0, 0, 0)
    job = cluster.submit(*TWO, **arguments, GPU_PROBE_IMAGE="1").wait()
    assert (job.codes, {problem["check"] for problem in job.result.problems}) == ((3, 3, 0), {"nccl-tests"})
    assert job.result.having(check="gpu-burn")[0]["gpu"]["uuid"] == uuid(0)


def test_a_one_off_needs_no_plan_and_an_old_pass_does_not_stand_in(cluster, tools):
    node = ["srun", "-N3", "--gres=gpu:1", "-K0", "bash", "-c"]
    command = "gpu-probe node --level passive --out run"
    assert run(*node, command).returncode == 0
    assert (judged("report", "run").code, judged("report", "run").report["nodes"]) == (0, ALL)
    run(*node, f"[ $SLURMD_NODENAME = node2 ] || {command}")
    assert [problem["node"] for problem in judged("report", "run").problems] == ["node2"]


def test_a_node_whose_port_is_down_fails_by_its_peers(cluster, node, tmp_path):
    for name in ALL:
        node.port("mlx5_0", state="1: DOWN" if name == "node2" else "4: ACTIVE")
        shutil.copytree(node.root, name)
    command = f"GPU_PROBE_HOST_ROOT={tmp_path}/$SLURMD_NODENAME gpu-probe node --level passive --out run"
    assert run("srun", "-N3", "--gres=gpu:1", "bash", "-c", command).returncode == 0
    result = judged("report", "run")
    assert (result.code, [(problem["node"], problem["check"]) for problem in result.problems]) == (
        1,
        [("node2", "network")],
    )
    assert len(result.having(check="drift", status="pass")) == 3


def test_settings_given_with_export_do_not_cost_the_steps_their_path(cluster):
    settings = "CONTAINER_RUNTIME=none,RESULTS_DIR=results,PROBE_ARGS=--device=cpu --level=passive"
    script = (REPO / "submit_gpu_probe.sbatch").read_text()
    Path("job.sbatch").write_text(
        script.replace("shopt ", f"export PATH={Path(sys.executable).parent}:$PATH\nshopt ", 1)
    )
    number = run("sbatch", "--parsable", *TWO, f"--export={settings}", "job.sbatch", check=True).stdout.strip()
    assert Job(number).wait().codes == (0, 0, 0)


def test_several_tasks_a_node_are_refused(cluster):
    result = run("srun", "-N1", "-n2", "gpu-probe", "node", "--device", "cpu")
    assert (result.returncode, "--ntasks-per-node=1" in result.stderr) == (2, True)


@pytest.mark.long
def test_a_data_path_that_is_not_shared_is_named(cluster):
    Path("cifar.tar.gz").write_bytes(cifar.archive())
    private = "/dev/shm/data"  # Each host has its own.
    cluster.manage("exec", "node1", "install", "-D", "cifar.tar.gz", f"{private}/cifar-10-python.tar.gz")
    train = ["gpu-probe", "train", "--device=cpu", "--ranks=1", "--data=cifar10", f"--data_path={private}", "--out=run"]
    assert run("srun", "-N2", "-K0", *train, *BRIEF_TRAINING).returncode == 3
    messages = {problem["message"] for problem in judged("report", "run").problems}
    assert messages == {f"{private} is not shared: the first node has CIFAR10 there, but not node2."}


@pytest.mark.long
def test_unequal_numbers_of_ranks_train_together(cluster):
    train = f"gpu-probe train --device cpu --ranks $((SLURM_NODEID + 1)) --out run {' '.join(BRIEF_TRAINING)}"
    assert run("srun", "-N2", "bash", "-c", train).returncode == 0
    assert [finding["rank"] for finding in judged("report", "run").trained] == [0, 1, 2]


def test_a_one_off_refuses_a_burn_that_outlasts_its_job(cluster):
    result = run("srun", "--time=20", "gpu-probe", "node", "--level=deep", "--device=cpu", "--out=run")
    assert (result.returncode, "takes 30.5 min" in result.stderr, Path("run").exists()) == (2, True, False), result
