"""`history` and `prune`, on a folder of stored runs."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import DATA
from made_up_runs import names, uuid
from stored_runs import A, B, C, D, command, corrupt_between, dropped, hot, lose, narrow, rewrite, slow, store, wrong

from gpu_probe._store.results_folder import foreign_files

LIGHT = {"level": "quick", "only": "matmul,pcie,burn", "skip": "telemetry"}


def runs(*days, **settings):
    """Each day's faults, the oldest first."""
    for number, changes in enumerate(days):
        store(f"results/{number}", *changes, days_ago=len(days) - number, **LIGHT | settings)


def history():
    result = command("history", "results", "--format=json")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def changes():
    return {(change["state"], change["node"], change["gpu"], change["check"]) for change in history()["changes"]}


def test_what_is_new_what_stays_and_what_has_recovered():
    runs([], [wrong(A, 1), narrow(B, 2)], [narrow(B, 2), wrong(C, 3)])
    assert changes() == {("recovered", A, "1", "matmul"), ("still", B, "2", "pcie"), ("new", C, "3", "matmul")}
    assert [(each["uuid"], each["nodes"]) for each in history()["repeat_offenders"]] == [(None, [B]), (uuid(B, 2), [B])]
    assert f"New:\n  FAIL matmul on {C} GPU 3 ({uuid(C, 3)})" in command("history", "results").stdout


@pytest.mark.parametrize(
    ("faults", "settings"),
    [
        ([], LIGHT | {"nodes": [B, C]}),
        ([], {"level": "passive"}),
        ([], LIGHT | {"duration": 1}),
        ([dropped(A, "matmul")], LIGHT),
    ],
    ids=["not in the run", "a lower level", "a shorter run", "cut short"],
)
def test_what_was_not_tested_again_has_not_recovered(faults, settings):
    runs([wrong(A, 1)])
    store("results/later", *faults, **settings)
    assert [state for state, *_ in changes()] == ["new"]


def test_what_showed_under_one_load_has_not_recovered_under_another():
    store("results/1", hot(B, "burn"), days_ago=2, only="burn")
    for load, state in (("matmul", "new"), ("burn", "recovered")):
        store(f"results/{load}", days_ago=state == "new", only=load)
        assert changes() == {(state, B, "3", "telemetry")}


def test_a_bad_path_is_followed_until_its_ends_meet_again():
    runs([corrupt_between(A, D)], [corrupt_between(A, D)], only="links")
    store("results/others", nodes=names(8), days_ago=0.5, **LIGHT | {"only": "links"})
    assert changes() == {("still", "gpu[0001,0004]", None, "links")}
    assert "suspects gpu[0001,0004]: failed 2 of 3 runs (links)" in command("history", "results").stdout
    store("results/again", **LIGHT | {"only": "links"})
    assert changes() == {("recovered", "gpu[0001,0004]", None, "links")}


def test_a_gpu_is_followed_to_another_node_and_a_node_through_its_gpus():
    runs([wrong(A, 1), wrong(C, 0)], [wrong(B, 6), wrong(C, 7)])
    rewrite("results/1", uuid(A, 1), "GPU-spare")
    rewrite("results/1", uuid(B, 6), uuid(A, 1))
    offenders = {(each["uuid"], *each["nodes"]): each["failed_runs"] for each in history()["repeat_offenders"]}
    assert offenders == {(uuid(A, 1), A, B): 2, (None, C): 2}


def test_a_gpu_that_was_replaced_has_not_recovered():
    runs([wrong(A, 1)], [])
    rewrite("results/1", uuid(A, 1), "GPU-spare")
    assert changes() == {("removed", A, "1", "matmul")}


def test_a_slow_decline_is_named_while_every_run_passes_and_one_bad_day_is_not():
    runs(*([slow(A, 4, 1.02 - 0.004 * day), slow(B, 0, 0.96 if day == 15 else 1)] for day in range(16)), nodes=[A, B])
    found = history()
    assert (found["changes"], [(each["uuid"], each["check"]) for each in found["declines"]]) == (
        [],
        [(uuid(A, 4), "burn")],
    )


def test_a_node_counts_as_tested_only_when_it_got_a_verdict():
    runs([], [], expected_nodes="gpu[0001-0005]")
    lose("results/1", D)
    tested = history()["last_tested"]
    assert (tested[D]["quick"] < tested[A]["quick"], tested["gpu0005"]) == (True, {})
    store("results/look", only="pcie")
    assert sorted(history()["last_tested"][A]) == ["passive", "quick"]
    assert "  never: gpu0005\n" in command("history", "results").stdout


def test_the_index_never_overrules_the_run_folders():
    runs([wrong(A, 1)], [wrong(A, 1)])
    first, index = history(), Path("results/.history-index")
    assert "reading" not in command("history", "results").stderr
    (index / "0").write_bytes(b"\x00junk")
    assert history() == first
    shutil.rmtree(index)
    assert history() == first
    rewrite("results/1", '"wrong":1,"example":"1 for 2"', '"wrong":0')
    assert changes() == {("recovered", A, "1", "matmul")}
    shutil.rmtree("results/0")
    assert (changes(), [path.name for path in index.iterdir()]) == (set(), ["1"])


def test_rehearsals_and_damaged_folders_are_left_out_and_said_to_be():
    runs([], [])
    shutil.copytree(DATA / "schema-1/rehearsal-pass", "results/rehearsal")
    Path("results/1/manifest.json").write_text("{")
    Path("results/data").mkdir()
    found = history()
    assert (found["runs"], found["changes"], len(found["left_out"])) == (1, [], 2)


@pytest.mark.parametrize(("path", "says"), [("nowhere", "cannot read"), ("results/0", "give its parent folder")])
def test_a_wrong_folder_is_named(path, says):
    runs([])
    result = command("history", path)
    assert (result.returncode, says in result.stderr) == (2, True), result.stderr


def test_pruning_removes_only_old_runs_that_hold_nothing_else():
    for name, days in {"old": 40, "signed": 40, "with a log": 40, "young": 20, "newest": 1}.items():
        store(f"results/{name}", nodes=[A], days_ago=days, level="passive")
    command("report", "results/old", "--store")
    Path("results/signed/report.signed.pdf").touch()
    (next(Path("results/with a log").glob("*/logs")) / "nvidia-bug-report.log").touch()
    Path("results/data").mkdir()
    Path("results/accepted").symlink_to(store("elsewhere", nodes=[A], days_ago=99, level="passive").absolute())
    before = sorted(Path().rglob("*"))
    assert "Would remove" in command("prune", "results", "--keep-days=30", "--dry-run").stdout
    assert (command("prune", "results", "--keep-days=0").returncode, sorted(Path().rglob("*"))) == (2, before)
    assert command("prune", "results", "--keep-days=30").returncode == 0
    assert sorted(Path().rglob("*")) == [path for path in before if "old" not in path.parts]


def test_pruning_keeps_the_newest_run_however_old():
    runs([], [], [], level="passive", only="pcie")
    command("prune", "results", "--keep-days=1")
    assert [path.name for path in Path("results").iterdir()] == ["2"]


@pytest.mark.parametrize("folder", sorted((DATA / "schema-1").iterdir()), ids=lambda folder: folder.name)
def test_pruning_knows_all_the_files_of_a_real_run(folder):
    assert foreign_files(folder) == []
