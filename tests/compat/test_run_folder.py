"""Attempts, plans, and records that are not whole."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import DATA, judged, probe
from stored_runs import A, B, C, D, alarms, corrupt_between, hot, narrow, readings, report, store

from gpu_probe._judge import judge
from gpu_probe._store.run_folder import RunFolder

PASSIVE = ["--level", "passive", "--out", "run"]


@pytest.fixture
def stored():
    return Path(shutil.copytree(DATA / "schema-1/rehearsal-pass", "stored"))


def verdict(folder):
    return judge(RunFolder(folder).current().load()).verdict


@pytest.mark.parametrize("folder", sorted((DATA / "schema-1").iterdir()), ids=lambda path: path.name)
def test_a_stored_run_of_schema_1_opens_whole(folder):
    """Never change these folders: users have their like. The faults in those that fail were put in."""
    then, now = json.loads((folder / "report.json").read_text()), judged("report", folder)

    def substance(findings):
        keys = ("check", "status", "node", "gpu", "rank", "value", "limit", "suspects")
        # A speed's limit comes from the table, which may be corrected.
        kept = (finding | {"limit": None} if finding.get("speed") else finding for finding in findings)
        # The passes of these checks have since gained a value.
        kept = (f | {"value": None} if f["status"] == "pass" and f["check"] in ("pcie", "nvlink") else f for f in kept)
        return [[finding[key] for key in keys] for finding in kept if finding["status"] != "skip"]

    assert (now.verdict, now.report["rehearsal"]) == (then["verdict"], then["rehearsal"])
    # The nodes of batch-fail had stand-in GPUs with the same UUIDs, which the release that stored it did not notice.
    repeated = now.having(code="inventory.uuid-repeated")
    assert bool(repeated) == (folder.name == "batch-fail")
    assert substance(f for f in now.findings if f not in repeated) == substance(then["findings"])


def test_no_cut_and_no_lost_line_leaves_a_pass_or_makes_a_fail(stored):
    assert verdict(stored) == "pass"
    for path in stored.rglob("*.jsonl"):
        whole = path.read_bytes()
        lines = whole.splitlines(keepends=True)
        cuts = [whole[:end] for end in range(0, len(whole) - 1, 37)]
        holes = [
            b"".join([*lines[:at], filler, *lines[at + 1 :]]) for at in range(len(lines)) for filler in (b"", b"\0\0\n")
        ]
        for damaged in cuts + holes:
            path.write_bytes(damaged)
            assert verdict(stored) == "incomplete", damaged
        path.unlink()
        assert verdict(stored) == "incomplete"
        path.write_bytes(whole)


@pytest.mark.parametrize(
    ("old", "new"),
    [('"wrong":0', '"wrong":null'), ('"elements":2097152', '"elements":0'), ('"attempt":"', '"attempt":"other-')],
)
def test_a_reading_that_is_unknown_empty_or_another_attempts_is_no_pass(stored, old, new):
    path = next(stored.rglob("node.*.jsonl"))
    path.write_text(path.read_text().replace(old, new))
    assert verdict(stored) == "incomplete"


def test_a_failure_survives_the_loss_of_all_that_follows(stored):
    path = next(stored.rglob("node.*.jsonl"))
    before, _, after = path.read_text().partition('"wrong":0')
    path.write_text(before + '"wrong":2' + after.partition("\n")[0] + "\n")
    assert verdict(stored) == "fail"


def test_records_that_a_tool_spread_over_lines_give_the_same_findings():
    folder = store("run", narrow(A, 1), hot(B, "burn"), corrupt_between(C, D))
    before = report(folder)
    for path in folder.glob("*/*.jsonl"):
        path.write_text(
            "".join(f"{json.dumps(json.loads(line), indent=2)}\n" for line in path.read_text().splitlines())
        )
    assert before.verdict == "fail"
    assert report(folder).findings == before.findings


def test_a_gpu_whose_first_counts_are_lost_is_not_passed_over():
    def change(node, lines):
        for first in readings(lines, "telemetry")[:1]:
            del first["counts"]["pcie"][8 - (node == B) :]

    result = report(store("run", change))
    assert (result.verdict, set(alarms(result))) == ("incomplete", {("error", "telemetry", B, None)})


@pytest.mark.parametrize(("old", "new", "says"), [('"schema": 1', '"schema": 2', "upgrade"), ("{", "", "damaged")])
def test_a_manifest_that_cannot_be_read(stored, old, new, says):
    (stored / "manifest.json").write_text((stored / "manifest.json").read_text().replace(old, new, 1))
    result = probe("report", stored)
    assert (result.returncode, says in result.stderr) == (2, True)


def test_a_plan_is_incomplete_until_every_node_has_run(tools, monkeypatch):
    assert probe("plan", "--nodes", "gpu[08-09]", *PASSIVE).stdout == f"{Path('run').absolute()}\n"
    for node, silent in (("gpu09", ["gpu08"]), ("gpu08", [])):
        monkeypatch.setenv("SLURMD_NODENAME", node)
        assert judged("node", "--out", "run").code == 0
        assert [problem["node"] for problem in judged("report", "run").problems] == silent


@pytest.mark.parametrize("by_srun", [False, True])
def test_one_node_run_again_does_not_drop_the_others_failure(tools, monkeypatch, by_srun):
    probe("plan", "--nodes", "n[1-3]", *PASSIVE)
    for step, (node, state, code) in enumerate([("n1", "lost", 1), ("n2", "ok", 0), ("n2", "ok", 2)]):
        slurm = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": str(step), "SLURM_STEP_NODELIST": node} if by_srun else {}
        for name, value in {"SLURMD_NODENAME": node, "TEST_GPUS": state, **slurm}.items():
            monkeypatch.setenv(name, value)
        assert probe("node", "--out", "run").returncode == code
    assert [problem["node"] for problem in judged("report", "run").problems] == ["n1", "n3"]


def test_training_again_does_not_drop_the_node_stage(stored, monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "node1")
    result = probe("train", "--device", "cpu", "--out", stored)
    assert (result.returncode, "would drop its node stage" in result.stderr) == (2, True)


def test_a_stage_may_not_depart_from_its_plan(tools, monkeypatch):
    probe("plan", "--out", "run")
    result = probe("node", "--device", "cpu", "--out", "run")
    assert (result.returncode, "planned with device = 'cuda'" in result.stderr) == (2, True)
    monkeypatch.setenv("SLURMD_NODENAME", "stranger")
    assert "stranger is not a node of the run" in probe("node", "--out", "run").stderr


@pytest.mark.parametrize("stage", ["node", "fabric", "train"])
def test_a_stage_may_not_change_the_transport_of_its_plan(tools, tmp_path, stage):
    (tmp_path / "tcp.toml").write_text('[fabric]\ntransport = "tcp"\n')
    probe("plan", "--out", "run")
    result = probe(stage, "--config", tmp_path / "tcp.toml", "--out", "run")
    assert (result.returncode, "fabric.transport" in result.stderr) == (2, True)


def test_a_reused_folder_keeps_the_old_attempt_and_does_not_count_it(tools):
    first = judged("node", *PASSIVE)
    probe("plan", *PASSIVE)
    assert (first.code, judged("report", "run").code, Path("run/report.txt").exists()) == (0, 3, False)
    assert Path(f"run/attempt-{first.report['attempt']}/report.txt").read_text().startswith("PASS")
    assert judged("node", *PASSIVE).code == 0
    tools.gpus("lost")
    assert judged("node", *PASSIVE).code == judged("report", "run").code == 1


def test_training_after_a_failed_node_stage_does_not_erase_the_failure(tools):
    tools.gpus("lost")
    probe("node", "--out", "run")
    result = probe("train", "--out", "run")
    assert (result.returncode, "left out" in result.stderr) == (3, True)
    assert judged("report", "run").report["stages"] == {"node": "fail", "train": "incomplete"}


def test_a_stage_does_not_answer_for_another_stages_required_check(tools):
    assert judged("node", "--only", "inventory", "--require", "train", "--out", "run").code == 0
    assert [problem["check"] for problem in judged("report", "run").problems] == ["train"]


def test_a_node_that_passed_but_never_trained_is_incomplete(tools):
    probe("plan", "--only", "inventory,train", "--out", "run")
    assert probe("node", "--out", "run").returncode == 0
    assert judged("report", "run").report["stages"] == {"node": "pass", "train": "incomplete"}
