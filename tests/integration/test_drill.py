"""`gpu-probe drill`, and that its scorecard can say no."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
from dcgm_output import json_4
from helpers import DATA, PROBE, REPO, alive, config, judged, probe, uuid, wait_for
from host_tree import Host
from msgspec.structs import replace
from stored_runs import store

from gpu_probe._checks.compute.sm_votes import UNITS
from gpu_probe._checks.workloads import kernel_faults
from gpu_probe._checks.workloads.faults import HOOKS
from gpu_probe._drill import platform_edits, scoring, spec
from gpu_probe._drill.edits import EDITS
from gpu_probe._engine import judging
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._store.run_folder import RunFolder

FAULTS = spec.faults()
NEEDS_LINKS = {"nvlink-down", "port-down", "port-flap", "packet-loss", *platform_edits.EDITS}
NEED_MORE_THAN_A_CPU = {"slow", "slow-rank", "llm-slow-rank", "slow-rdma", "outvoted-command"}
NOT_RECORDED = {*NEEDS_LINKS, "dcgm-fault"}
IN_KERNELS = {name for name, fault in FAULTS.items() if fault.scenario in ("kernels", "pulse")}
MARKS = ("detected", "right_culprit", "nobody_else_blamed", "right_action")


class Card:
    def __init__(self, *options):
        done = probe("drill", "--out=drill", "--format=json", *options)
        assert done.stdout, done.stderr
        self.code, self.json = done.returncode, json.loads(done.stdout)
        self.scores = {score["name"]: score for score in self.json["faults"]}
        self.not_run = {name for name, score in self.scores.items() if score["not_run"]}
        self.caught = {name for name, score in self.scores.items() if all(score[mark] for mark in MARKS)}
        self.missed = {name for name, score in self.scores.items() if not score["detected"]} - self.not_run
        self.text = Path("drill/scorecard.txt").read_text()

    def __repr__(self):
        return self.text


def rehearsed(faults, *options):
    return Card("--device=cpu", f"--only={','.join(faults)}", *options)


def test_every_fault_has_one_way_in_and_is_in_the_manual():
    assert set(EDITS) == {name for name, fault in FAULTS.items() if fault.enters == "readings"}
    assert set(HOOKS) == set(FAULTS) - set(EDITS) - IN_KERNELS - {"failed-command", "outvoted-command"}
    assert {f"sm-bit-{unit}" for unit in UNITS} | set(kernel_faults.HOOKS) == IN_KERNELS
    listed = json.loads(probe("drill", "--list", "--format=json").stdout)["faults"]
    assert len(listed) >= 30
    areas = {"state", "arithmetic", "sm", "memory", "speed", "fabric", "training", "llm", "storage", "hangs"}
    assert {row["area"] for row in listed} == areas
    manual = (REPO / "docs/detection.md").read_text()
    assert [row["name"] for row in listed if f"`{row['name']}`" not in manual] == []


def test_every_fault_expects_codes_that_exist():
    known = set((DATA / "codes.txt").read_text().split())
    assert [name for name, fault in FAULTS.items() if not fault.codes or set(fault.codes) - known] == []


def test_a_sites_command_that_fails_on_one_node_is_caught_there():
    card = rehearsed(["failed-command"])
    finding = card.scores["failed-command"]["finding"]
    assert card.code == 0, card
    assert card.caught == {"failed-command"}
    assert finding["code"] == "command.failed"
    assert finding["node"] == "drill4"
    passes = judged("report", "drill/failed-command").having(code="command.ok")
    assert [passed["node"] for passed in passes] == ["drill1", "drill2", "drill3"]


def test_the_recorded_faults_are_caught_and_every_run_is_stamped():
    card = rehearsed(EDITS)
    assert (card.code, card.caught, card.not_run) == (0, set(EDITS) - NOT_RECORDED, NOT_RECORDED), card
    assert card.text.startswith("DRILL. REHEARSAL, no NVIDIA GPU was tested. PASS: 29 of 29 faults caught")
    assert {path.parent.name for path in Path("drill").glob("*/report.txt")} == {*card.caught, "control-copies-1"}
    assert all(path.read_text().startswith("DRILL, with ") for path in Path("drill").glob("*/report.txt"))
    assert "not draining on a drill" in probe("drain", "drill/lost-gpu").stderr
    assert "drills do not count" in probe("history", "drill").stderr


@pytest.mark.parametrize("check", ["memory-health", "thermal", "pcie", "kernel-log", "drift", "telemetry", "memory"])
def test_turning_a_check_off_makes_its_recorded_faults_missed_and_no_others(check):
    card = rehearsed(EDITS, f"--skip={check}")
    assert card.missed >= {name for name in set(EDITS) - NEEDS_LINKS if FAULTS[name].checks == (check,)} != set()
    assert (card.code, {FAULTS[name].checks for name in card.missed}) == (1, {(check,)}), card
    assert card.caught == set(EDITS) - card.missed - card.not_run


@pytest.mark.long
def test_a_live_fault_is_caught_unless_its_check_is_off():
    card = rehearsed(["stuck-bit", "flipped-bit"], config('skip = ["burn", "arithmetic", "matmul"]'))
    assert (card.code, card.caught, card.missed) == (1, {"stuck-bit"}, {"flipped-bit"}), card
    assert "MISSED flipped-bit" in card.text
    assert judged("report", "drill/flipped-bit").verdict == "pass"


def test_a_fault_in_a_kernel_is_caught_if_the_gpu_has_its_unit(cuda_node, monkeypatch):
    cuda_node.keep_gpus(1)
    monkeypatch.setenv("TEST_CUDA", "capability=80")
    card = Card("--only=sm-bit-shuffles,sm-bit-tensor-fp8")
    assert (card.code, card.caught, card.not_run) == (0, {"sm-bit-shuffles"}, {"sm-bit-tensor-fp8"}), card


@pytest.mark.long
def test_every_fault_in_a_kernel_is_caught(cuda_node):
    faults = IN_KERNELS - {"sm-rare-operand"}  # The stand-in draws too few operands.
    card = Card(f"--only={','.join(faults)}")
    assert (card.code, card.caught) == (0, faults), card


def test_what_shows_only_in_the_burn_is_missed_without_it():
    assert rehearsed(["heat-under-load", "xid-under-load"], "--skip=burn").missed == {"heat-under-load"}


def test_the_users_own_files_and_runs_stay():
    store("drill/real", level="passive", days_ago=40)
    Path("drill/scorecard.md").touch()
    rehearsed(["ecc-off"])
    assert probe("drill", "--device=cpu", "--skip=brun", "--out=drill").returncode == 2
    assert {path.suffix for path in Path("drill").glob("scorecard.*")} == {".md", ".txt", ".json"}
    assert probe("prune", "drill", "--keep-days=30").stdout == ""


def test_a_waiver_and_a_stage_that_is_off_make_misses_too():
    waiver = config('[[waivers]]\ncheck = "pcie"\nreason = "old risers"\nexpires = 2999-01-01')
    card = rehearsed(["narrow-pcie", "hung-rank", "ecc-off"], waiver, "--skip=train")
    assert (card.code, card.missed, card.caught) == (1, {"narrow-pcie", "hung-rank"}, {"ecc-off"}), card


def test_the_machines_own_readings_are_used_and_its_own_alarm_counts_once(node, fault, monkeypatch):
    fault("none")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    Host(node.root, rails=8)
    for counter in ("counters/link_downed", "hw_counters/packet_seq_err"):
        node.write(f"sys/class/infiniband/mlx5_0/ports/1/{counter}", 0)
    node.set(1, {"EnforcedPowerLimit": [500_000]})
    faults = {*NEEDS_LINKS, "lost-gpu", "low-power-limit", "steady-lowest-bit"}
    card = Card(f"--only={','.join(faults)}", "--skip=environment,arithmetic,transfer,memory,burn,sm")
    assert (card.code, card.caught, card.not_run) == (1, faults - card.not_run, {"steady-lowest-bit"}), card
    assert (card.json["rehearsal"], card.text.count("ALARM with no fault injected")) == (False, 1)
    assert {(finding["check"], finding["gpu"]["index"]) for finding in card.json["findings"]} == {("thermal", 1)}


PASSIVE_ONLY = "--skip=environment,matmul,arithmetic,transfer,memory,burn,sm"


def test_dcgm_is_drilled_only_where_the_site_asks_for_it(node):
    node.keep_gpus(2)
    node.tools.install("dcgmi", json_4({"pcie": ["Pass", "Pass"], "memory": ["Pass", "Pass"]}))
    assert Card("--only=dcgm-fault", PASSIVE_ONLY).not_run == {"dcgm-fault"}
    card = Card("--only=dcgm-fault", PASSIVE_ONLY, config("[checks.dcgm]"))
    assert (card.code, card.caught) == (0, {"dcgm-fault"}), card


def test_a_sites_own_settings_make_no_false_miss(node):
    node.port("mlx5_0")
    node.port("mlx5_1")
    site = config('share_gpus = true\n[limits]\necc = false\npower_limit_w = 300\nports = ["mlx5_1"]')
    card = Card("--only=busy-gpu,ecc-off,low-power-limit,port-down", PASSIVE_ONLY, site)
    assert (card.code, card.not_run) == (0, {"busy-gpu", "ecc-off"}), card


@pytest.mark.parametrize(("nodes", "missed", "alarms"), [("this-node", {"overheated"}, 0), ("another", set(), 1)])
def test_only_this_nodes_waivers_count(node, monkeypatch, nodes, missed, alarms):
    monkeypatch.setenv("SLURMD_NODENAME", "this-node")
    node.set(0, {"EnforcedPowerLimit": [500_000]})
    waiver = f'[[waivers]]\ncheck = "thermal"\nnodes = "{nodes}"\ngpu = "{uuid(0)}"\nreason = "x"\nexpires = 2999-01-01'
    card = Card("--only=overheated", PASSIVE_ONLY, config(waiver))
    assert (card.missed, f"an alarm in {alarms} of 1 healthy run" in card.text) == (missed, True), card


@pytest.mark.long
@pytest.mark.parametrize(
    ("answers", "pace", "left_out"),
    [
        ({"Name": ["NVIDIA L40S"]}, 0.3, {"slow"}),  # An L40S cannot reach an H200's speed.
        ({"MigMode": [1, 1], "MaxMigDeviceCount": [7], "slices": 1}, 1, {"slow", "slow-memory", "corrupt-sender"}),
    ],
)
def test_what_could_never_fail_here_is_not_run(node, fault, monkeypatch, answers, pace, left_out):
    fault(f"pace[{pace}]")
    node.set(0, answers)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("TEST_CUDA", f"memory-gbps={2130 if pace == 1 else 350}")
    card = Card(f"--only=lost-gpu,{','.join(left_out)}", "--skip=environment,matmul,arithmetic,transfer")
    assert (card.not_run, card.caught) == (left_out, {"lost-gpu"}), card


@pytest.fixture
def brake():
    rehearsed(["power-brake"])
    attempt = RunFolder(Path("drill/power-brake")).current()
    report = judging.judge(attempt)
    [alarm] = [finding for finding in report.findings if finding.is_alarm]

    def marks(*findings, fault=FAULTS["power-brake"], standing=()):
        score = scoring.score(fault, attempt.manifest, replace(report, findings=findings), standing)
        return tuple(mark for mark in MARKS if not getattr(score, mark))

    return alarm, marks


def test_each_mark_can_be_lost(brake):
    alarm, lost = brake
    assert lost(alarm) == ()
    assert lost() == lost(replace(alarm, status="warn")) == ("detected", "right_culprit", "right_action")
    assert lost(replace(alarm, check="burn")) == lost()
    assert lost(alarm, standing=[alarm]) == MARKS
    for elsewhere in ({"node": "drill1"}, {"gpu": Gpu(1)}, {"node": None, "suspects": ("drill3", "drill4")}):
        assert lost(replace(alarm, **elsewhere)) == ("right_culprit", "nobody_else_blamed")
        assert lost(alarm, replace(alarm, **elsewhere)) == ("nobody_else_blamed",)
    assert lost(replace(alarm, gpu=None)) == ("right_culprit",)
    assert lost(alarm, Finding("error", "Of no node.")) == ("nobody_else_blamed",)
    assert lost(replace(alarm, message="Other words.", action="Other words.")) == ()
    assert lost(replace(alarm, code="thermal.too-hot")) == ("right_action",)
    assert lost(replace(alarm, action="")) == ("right_action",)
    in_an_sm = replace(FAULTS["power-brake"], parts=("sm:3",))
    assert lost(replace(alarm, parts=("sm:3", "sm:4")), fault=in_an_sm) == ("right_culprit",)
    only_an_error = replace(FAULTS["power-brake"], statuses=("error",))
    assert lost(replace(alarm, status="error"), alarm, fault=only_an_error) == ("nobody_else_blamed",)


@pytest.mark.parametrize(
    ("options", "code", "says"),
    [
        (["--only=fliped-bit"], 2, "did you mean 'flipped-bit'"),
        (["--only=,"], 2, "names no fault"),
        (["--skip=brun", "--device=cpu"], 2, "did you mean 'burn'"),
        (["--controls=0"], 2, "1 to 1000"),
        (["--device=cpu", "--only=state", "--out=/proc/none"], 2, "cannot write"),
        ([], 3, "no NVIDIA GPU can be used"),
        (["--device=cpu", "--only=slow"], 3, "Not run, because a rehearsal does not judge speed: slow."),
    ],
)
def test_a_drill_that_cannot_run_is_no_pass(tools, options, code, says):
    tools.gpus()
    done = probe("drill", *options)
    assert (done.returncode, says in done.stdout + done.stderr) == (code, True), done


def test_a_machine_with_no_healthy_run_is_not_scored(tools):
    done = probe("drill", "--only=nan", "--skip=environment,arithmetic,transfer,memory,burn,sm")
    assert (done.returncode, done.stdout, "the drill needs a healthy run" in done.stderr) == (3, "", True)


def test_no_variable_and_no_setting_switches_a_fault_on(monkeypatch):
    for name in ("DRILL", "FAULT", "INJECT", "GPU_PROBE_DRILL", "GPU_PROBE_FAULT", "GPU_PROBE_INJECT"):
        monkeypatch.setenv(name, "stuck-bit")
    result = judged("node", "--device=cpu", "--ranks=1", "--only=memory")
    assert (result.verdict, result.report["drill"]) == ("pass", None)
    assert probe("node", config('drill = "stuck-bit"')).returncode == 2
    package = REPO / "src/gpu_probe"
    sources = [*package.glob("_drill/*.py"), *package.glob("_checks/workloads/*fault*.py")]
    assert [path.name for path in sources if re.search(r"environ\b|getenv", path.read_text())] == []


def test_a_run_folder_can_select_a_built_in_fault_but_no_module():
    Path("planted.py").write_text("open('imported', 'w')")
    probe("plan", "--inject=nan", "--device=cpu", "--ranks=1", "--only=matmul", "--skip=telemetry", "--out=run")
    manifest = Path("run/manifest.json")
    manifest.write_text(manifest.read_text().replace('"nan"', '"planted"'))
    result = judged("node", "--out=run")
    assert result.report["drill"] == "planted"
    assert [problem["code"] for problem in result.problems] == ["check.crashed"]
    assert not Path("imported").exists()


@pytest.mark.parametrize("number", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=pytest.mark.long)])
def test_ending_a_drill_leaves_no_load_and_no_earlier_scorecard(number):
    rehearsed(["ecc-off"])
    with subprocess.Popen([*PROBE, "drill", "--device=cpu", "--only=nan", "--out=drill"]) as drill:
        wait_for(lambda: len(psutil.Process(drill.pid).children(recursive=True)) >= 6)
        family = [child.pid for child in psutil.Process(drill.pid).children(recursive=True)]
        os.kill(drill.pid, number)
    assert drill.returncode == (3 if number == signal.SIGTERM else -number)
    wait_for(lambda: not alive(family), 20)
    assert not list(Path("drill").glob("scorecard.*"))


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_the_whole_rehearsal():
    card = Card("--device=cpu")
    assert (card.code, card.not_run) == (0, {*NOT_RECORDED, *IN_KERNELS, *NEED_MORE_THAN_A_CPU}), card
    assert card.caught == set(FAULTS) - card.not_run


@pytest.mark.long
@pytest.mark.gpu
@pytest.mark.timeout(900)
@pytest.mark.parametrize("with_torchrun", [False, True], ids=["without-torchrun", "with-torchrun"])
def test_the_whole_drill_on_a_gpu(with_torchrun):
    """It runs in two halves, so that each fits into a short allocation."""
    faults = {name for name, fault in FAULTS.items() if (fault.scenario in ("training", "llm")) == with_torchrun}
    card = Card(f"--only={','.join(faults)}")
    print(card)
    assert card.code == 0, card
    assert len(card.caught) > 0.75 * len(faults), card


@pytest.mark.long
@pytest.mark.slurm
def test_under_srun_each_node_drills_by_itself(cluster):
    command = ["srun", "--nodes=2", "--ntasks-per-node=1", *PROBE, "drill", "--device=cpu", "--only=nan", "--out=drill"]
    assert subprocess.run(command, check=False).returncode == 0
    assert sorted(path.parent.name for path in Path("drill").glob("*/scorecard.txt")) == ["node1", "node2"]


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_node_that_prints_another_result_loses_the_vote(node, gpus):
    node.keep_gpus(gpus)
    scorecard = json.loads(probe("drill", "--only=outvoted-command", "--format=json", "--out=drill").stdout)
    [score] = scorecard["faults"]
    assert (scorecard["verdict"], score["finding"]["status"]) == ("pass", "fail" if gpus == 1 else "error")
