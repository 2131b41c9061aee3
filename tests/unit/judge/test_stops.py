"""A run that was stopped or suspended gets its true cause, which hides no fault and blames no node."""

import os
import time
from pathlib import Path

import pytest
from made_up_runs import readings
from record_faults import on, slow_rails
from stored_runs import FOUR, NODE_STAGE, A, B, C, D, codes, corrupt_between, hosts, lose, report, slow, store, wrong

from gpu_probe._model.stops import Stop
from gpu_probe._store import stop_notes
from gpu_probe._store.run_folder import RunFolder


def cut(folder, *nodes, seconds_ago=0):
    """Ends the nodes' records in the middle of the node stage."""
    lose(folder, "*", "fabric", "train")
    for path in (path for node in nodes for path in Path(folder).glob(f"*/node.{node}.jsonl")):
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:150]))
        os.utime(path, (time.time() - seconds_ago,) * 2)
    return folder


def stopped(folder, *stop):
    stop_notes.write(RunFolder(folder).current(), Stop(*stop))
    return report(folder)


def by_node(result):
    return {(finding["node"], finding["code"]) for finding in result.alarms}


@pytest.mark.parametrize("cause", ["time-limit", "cancelled", "preempted", "disk-full"])
def test_a_stop_of_the_job_explains_every_gap_and_passes_no_node(cause):
    folder = cut(store("run"), A, B)
    assert by_node(stopped(folder, cause)) == {(node, f"run.{cause}") for node in FOUR}
    assert hosts(folder) == ("", "")


def test_it_hides_neither_a_failure_nor_a_node_that_had_fallen_silent_long_before():
    folder = cut(cut(store("run", wrong(C, 1), **NODE_STAGE), A), B, seconds_ago=600)
    expected = {(A, "run.time-limit"), (B, "node.fell-silent"), (C, "matmul.wrong-values")}
    assert by_node(stopped(folder, "time-limit")) == expected


def test_a_stop_of_one_node_explains_no_other():
    result = stopped(cut(store("run", **NODE_STAGE), A, B), "storage-stalled", "node", A)
    assert by_node(result) == {(A, "run.storage-stalled"), (B, "node.fell-silent")}


def test_a_run_that_had_ended_or_an_unknown_cause_changes_nothing():
    assert stopped(store("whole"), "cancelled").verdict == "pass"
    assert by_node(stopped(cut(store("cut", **NODE_STAGE), A), "of-a-later-release")) == {(A, "node.fell-silent")}


def paused(during, *nodes, seconds=0.1):
    @on(*nodes)
    def change(lines):
        if any(line.get("check") == during for line in lines):
            lines.append({"kind": "alive", "paused": seconds, "during": during})

    return change


def test_a_speed_that_was_measured_across_a_pause_blames_nobody():
    result = report(store("run", slow(A, 1, 0.5), paused("burn"), **NODE_STAGE))
    assert ("error", "run.suspended") in codes(result)
    assert "burn" not in {finding["check"] for finding in result.having(status="fail")}


def test_a_pause_in_another_check_or_on_another_node_excuses_nothing():
    assert hosts(store("check", slow(A, 1, 0.5), paused("pcie"), **NODE_STAGE))[0] == A
    assert hosts(store("node", slow(A, 1, 0.5), paused("burn", B), **NODE_STAGE))[0] == A
    assert hosts(store("link", slow_rails(0.4, [2], D), paused("links", D)))[0] == D


def test_a_slow_link_in_a_suspended_job_makes_no_suspect():
    result = report(store("run", slow_rails(0.4, [2], D), paused("links")))
    assert codes(result) == {("error", "run.suspended")}
    assert not any(finding["suspects"] for finding in result.findings)


def test_wrong_values_fail_whatever_was_suspended():
    assert hosts(store("node", wrong(A, 1), paused("matmul"), **NODE_STAGE))[0] == A
    assert report(store("link", corrupt_between(C, D), paused("links"))).verdict == "fail"


def test_a_suspension_that_did_no_harm_passes():
    assert report(store("run", paused("burn"), paused("links"))).verdict == "pass"


def test_a_load_whose_time_went_by_in_a_pause_does_not_pass():
    assert by_node(report(store("run", paused("burn", B, seconds=8), **NODE_STAGE))) == {(B, "run.suspended")}


def test_a_site_command_that_failed_across_a_pause_blames_nobody():
    @on(A)
    def failed(lines):
        if readings(lines, "host"):
            lines.append({"kind": "reading", "check": "net", "data": {"gpu": None, "exit_code": 124}})
            lines.append({"kind": "outcome", "check": "net", "state": "done"})

    settings = {"nodes": [A], "level": "passive", "checks": {"net": {"command": "timeout 9 ping"}}}
    assert hosts(store("plain", failed, **settings))[0] == A
    assert codes(report(store("paused", failed, paused("net"), **settings))) == {("error", "run.suspended")}
