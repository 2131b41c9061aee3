"""Waivers, expected nodes, retests and baselines: each may change a verdict only as far as the evidence goes."""

from datetime import timedelta

import made_up_runs
import pytest
from helpers import DATA, config
from stored_runs import (
    NODE_STAGE,
    A,
    B,
    C,
    D,
    E,
    alarms,
    all_slow,
    command,
    corrupt_between,
    dropped,
    hosts,
    hot,
    lose,
    narrow,
    report,
    rewrite,
    slow,
    store,
    wrong,
)

from gpu_probe import api
from gpu_probe._judge import waivers
from gpu_probe._report.problems import problems

EVERYONE = "gpu[0001-0004]"


def waiver(check="matmul", expires="2999-01-01", more=""):
    return config(f'[[waivers]]\ncheck = "{check}"\nreason = "Ticket 7"\nexpires = {expires}\n{more}')


@pytest.mark.parametrize(
    ("more", "left"),
    [
        ("", []),
        (f'nodes = "{A}"', [B]),
        (f'nodes = ["{A}", "{B}"]', []),
        ("gpu = 5", [A]),
        (f'gpu = "{made_up_runs.uuid(A, 2).upper()}"', [B]),
        ('gpu = "0000:3B:00.0"', [B]),
        ('gpu = "00000000:3B:00.0"', [B]),
        (f'nodes = "{A}"\ngpu = 5', [A, B]),
    ],
)
def test_a_waiver_covers_what_it_names_and_no_more(more, left):
    store("run", wrong(A, 2), wrong(B, 5), narrow(C, 1), **NODE_STAGE)
    assert [node for _, _, node, _ in alarms(report("run", waiver(more=more)))] == [*left, C]


def test_a_waiver_holds_through_its_last_day_and_is_printed_even_unused_or_expired(monkeypatch):
    today = waivers.today()
    monkeypatch.setattr(waivers, "today", lambda: today)  # Midnight may come during the test.
    store("run", wrong(A, 2), **NODE_STAGE)
    held = command("report", "run", waiver(expires=today))
    assert (held.returncode, held.stdout.splitlines()[0]) == (0, "PASS: no fault found beyond what is waived.")
    assert f"WAIVED matmul, until {today} (1 finding): Ticket 7" in held.stdout
    over = command("report", "run", waiver(expires=today - timedelta(1)))
    assert (over.returncode, "EXPIRED waiver of matmul" in over.stdout) == (1, True)
    for form in ("text", "json", "html", "junit", "prometheus"):
        assert "Ticket 7" in command("report", "run", waiver("thermal"), f"--format={form}").stdout


def test_a_waiver_does_not_cover_what_was_not_measured():
    store("run", dropped(A, "matmul"), **NODE_STAGE)
    assert report("run", waiver()).code == 3


def test_a_node_waived_after_the_run_still_owes_the_stages_that_it_missed():
    lose(store("run", wrong(A, 2), only="matmul,train"), A, "train")
    assert (alarms(report("run", waiver())), hosts("run", waiver())) == (
        [("error", "train", A, None)],
        ("", "gpu[0002-0004]"),
    )


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ('[[waivers]]\ncheck = "pcie"\nexpires = 2030-01-01', "reason"),
        ('[[waivers]]\ncheck = "pcie"\nreason = " "\nexpires = 2030-01-01', "reason"),
        ('[[waivers]]\ncheck = "pcie"\nreason = "r"', "expires"),
        ('[[waivers]]\ncheck = "pcie"\nreason = "r"\nexpires = "01/02/2030"', "expires"),
        ('[[waivers]]\ncheck = "pci"\nreason = "r"\nexpires = 2030-01-01', "did you mean 'pcie'"),
        ('[[waivers]]\ncheck = "pcie"\nnode = "a"\nreason = "r"\nexpires = 2030-01-01', "waivers.nodes"),
        ('[[waivers]]\ncheck = "pcie"\nnodes = ""\nreason = "r"\nexpires = 2030-01-01', "nodes"),
        ('expected_nodes = "gpu[1-"', "cannot read the node list"),
    ],
)
def test_a_senseless_sign_off_is_refused_before_a_run_and_after(text, says):
    for arguments in (["plan", "--out=run"], ["report", DATA / "schema-1/h200-pass"]):
        result = command(*arguments, config(text))
        assert (result.returncode, says in result.stderr) == (2, True), result.stderr


def test_an_expected_node_that_was_not_tested_makes_acceptance_incomplete_until_it_is():
    store("run", days_ago=1, expected_nodes="gpu[0001-0005]", **NODE_STAGE)
    assert (alarms(report("run")), hosts("run")) == ([("error", "run", E, None)], ("", EVERYONE))
    store("late", nodes=[E], **NODE_STAGE)
    assert (report("run", "late").code, hosts("run", "late")) == (0, ("", "gpu[0001-0005]"))


def test_a_repaired_node_passes_and_its_failure_stays_visible():
    store("run", wrong(A, 2), days_ago=1, **NODE_STAGE)
    rewrite(store("retest", nodes=[A], **NODE_STAGE), made_up_runs.uuid(A, 2), "GPU-new")
    result = report("run", "retest")
    [cleared] = result.report["retests"][0]["cleared"]
    assert (result.code, cleared["gpu"]["uuid"], hosts("run", "retest")) == (0, made_up_runs.uuid(A, 2), ("", EVERYONE))
    assert len(result.findings) == len(report(store("healthy", **NODE_STAGE)).findings)
    assert f"Cleared: FAIL matmul on {A}, GPU 2" in command("report", "run", "retest").stdout
    assert "1 for 2" in command("report", "run", "retest", "--format=html").stdout


def test_a_problem_of_the_whole_fleet_does_not_hide_the_fault_of_one_gpu():
    store("run", slow(A, 2, 0.8), limits={"transfer_min_gbytes_per_s": 50}, **NODE_STAGE)
    listed = problems(api.load_report("run").findings)
    assert {problem.findings[0].check for problem in listed} == {"transfer", "burn"}


def test_a_problem_that_a_retest_found_again_is_not_told_as_cleared():
    store("run", wrong(A, 2), wrong(A, 5), wrong(B, 2), days_ago=2, **NODE_STAGE)
    store("first", wrong(A, 2), nodes=[A, B], days_ago=1, **NODE_STAGE)
    store("second", nodes=[A], days_ago=0.5, **NODE_STAGE)
    store("third", wrong(A, 2), nodes=[A], **NODE_STAGE)
    retests = report("run", "first", "second", "third").report["retests"]
    assert [len(retest["cleared"]) for retest in retests] == [3, 1, 0]
    assert [[(f["node"], f["gpu"]["index"]) for f in r["found_again"]] for r in retests] == [[(A, 2)], [], []]


@pytest.mark.parametrize(
    ("changes", "settings"),
    [
        ([], NODE_STAGE | {"nodes": [B]}),
        ([], {"nodes": [A], "level": "passive"}),
        ([], {"nodes": [A], "level": "quick", "only": "matmul"}),
        ([], NODE_STAGE | {"nodes": [A], "duration": 1}),
        ([dropped(A, "burn")], NODE_STAGE | {"nodes": [A]}),
        ([all_slow(0.85)], NODE_STAGE | {"nodes": [A]}),
        ([all_slow(0.5)], NODE_STAGE | {"nodes": [A], "limits": {"burn_min_tflops": 1}}),
    ],
    ids=["another node", "passive", "another check", "shorter", "cut short", "slow beside the run's", "own limits"],
)
def test_a_retest_that_proves_less_clears_nothing(changes, settings):
    store("run", slow(A, 2, 0.8), days_ago=1, **NODE_STAGE)
    store("retest", *changes, **settings)
    assert ("fail", "burn", A, 2) in alarms(report("run", "retest"))


def test_what_showed_under_one_load_is_not_cleared_by_another():
    store("run", hot(B, "burn"), days_ago=1, only="matmul,burn")
    codes = [report("run", store(load, nodes=[B], only=load)).code for load in ("matmul", "burn")]
    assert (alarms(report("run")), codes) == ([("fail", "telemetry", B, 3)], [1, 0])


def test_a_bad_path_is_cleared_only_when_its_two_ends_have_met_again():
    store("run", corrupt_between(A, D), days_ago=1, only="links")
    store("others", nodes=made_up_runs.names(8), only="links")
    assert [report("run", retest).code for retest in ("others", store("again", only="links"))] == [1, 0]


def test_a_retest_can_fail_a_node_that_had_passed_and_a_later_one_clear_it():
    store("run", days_ago=2, **NODE_STAGE)
    store("second", narrow(B, 1), nodes=[B], days_ago=1, level="passive")
    store("third", nodes=[B], level="passive")
    assert [report(*folders).code for folders in (["run", "second"], ["run", "second", "third"])] == [1, 0]


def test_a_node_that_missed_the_fabric_owes_it_and_cannot_make_up_for_it_alone():
    store("run", wrong(E, 2), nodes=[A, B, C, D, E], days_ago=1, only="matmul,links")
    lose("run", E, "fabric")
    store("alone", nodes=[E], only="matmul,links")
    store("together", nodes=[A, B, C, E], only="matmul,links")
    assert (alarms(report("run", "alone")), hosts("run", "alone")) == ([("error", "fabric", E, None)], ("", EVERYONE))
    assert (report("run", "together").code, hosts("run", "together")) == (0, ("", "gpu[0001-0005]"))


def test_folders_that_cannot_be_retests_are_refused():
    store("run", days_ago=1, level="passive")
    store("later", level="passive")
    store("rehearsal", level="passive", device="cpu")
    for folders, says in (("later run", "is older than"), ("run run", "same run"), ("run rehearsal", "a rehearsal")):
        result = command("report", *folders.split())
        assert (result.returncode, says in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(("share", "code", "statuses"), [(1, 0, []), (0.93, 0, ["warn"]), (0.88, 3, ["error"])])
def test_a_baseline_shows_that_all_have_slowed_and_blames_no_gpu(share, code, statuses):
    store("accepted", days_ago=9, **NODE_STAGE)
    rewrite(store("run", all_slow(share), **NODE_STAGE), "580.178.04", "595.1")
    result = report("run", "--baseline=accepted")
    assert (report("run").verdict, result.code) == ("pass", code)
    assert alarms(result) == [(status, "baseline", None, None) for status in statuses]
    assert "driver 580.178.04 to 595.1 on 4 of 4 nodes" in command("report", "run", "--baseline=accepted").stdout


@pytest.mark.parametrize(
    ("before", "now", "status"), [(1.04, 0.965, "warn"), (1.1, 0.965, "fail"), (1.1, 0.925, "fail")]
)
def test_a_baseline_names_a_gpu_that_has_lost_more_against_itself_than_against_its_peers(before, now, status):
    store("accepted", slow(C, 4, before), days_ago=9, **NODE_STAGE)
    store("run", slow(C, 4, now), **NODE_STAGE)
    assert (report("run").code, alarms(report("run", "--baseline=accepted"))[0]) == (0, (status, "baseline", C, 4))


def test_a_baseline_with_full_host_names_is_of_the_same_nodes():
    store("accepted", days_ago=9, nodes=[f"{node}.example.org" for node in (A, B, C, D)], **NODE_STAGE)
    rewrite(store("run", **NODE_STAGE), "580.178.04", "595.1")
    told = " ".join(finding["message"] for finding in report("run", "--baseline=accepted").having(check="baseline"))
    assert ("595.1 on 4 of 4 nodes" in told, "not in this run" in told) == (True, False)


def test_a_baseline_with_nothing_to_compare_is_no_pass():
    store("accepted", days_ago=9, level="passive")
    assert report(store("run", **NODE_STAGE), "--baseline=accepted").code == 3
    assert command("report", "run", "--baseline=./run").returncode == 2


@pytest.mark.parametrize(("failed", "retested", "figures"), [("ABCD", "ABCD", 1), ("A", "ABCD", 1), ("ABCD", "ABC", 0)])
def test_only_a_retest_of_all_nodes_gives_the_figures_of_the_whole_job(failed, retested, figures):
    nodes = {"A": A, "B": B, "C": C, "D": D}
    store("run", *(wrong(nodes[name], 0) for name in failed), days_ago=1, limits={"llm_min_mfu": 40})
    retest = store("retest", nodes=[nodes[name] for name in retested])
    own = report(retest).having(code="llm.mfu")
    merged = report("run", retest)
    assert [f["value"] for f in merged.having(code="llm.mfu")] == [f["value"] for f in own][:figures]
    assert len(merged.having(source="limits.llm_min_mfu")) == figures
