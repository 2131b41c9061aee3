"""A drained node stays visible until it has passed a test."""

import json
import re
from pathlib import Path

import pytest
from stored_runs import A, B, C, D, codes, command, hosts, narrow, report, store

from gpu_probe._store.run_folder import RunFolder

REASON = "gpu-probe: pcie failed <b>\x1b[2J"


def night(folder, *changes, nodes=(A, B, C), drained=(D,), **settings):
    store(folder, *changes, nodes=nodes, level="passive", **settings)
    RunFolder(Path(folder)).current().store_drained(dict.fromkeys(drained, REASON))
    return folder


@pytest.mark.parametrize("tested", [(A, B, C), (A, B, C, D)])
def test_the_night_does_not_turn_green_and_the_node_is_not_good(tested):
    result = report(night("run", nodes=tested))
    assert (result.verdict, codes(result)) == ("warn", {("warn", "run.awaiting-repair")})
    assert hosts("run") == ("", "gpu[0001-0003]")
    assert command("report", "run", "--format=awaiting-repair").stdout == f"{D}\n"


@pytest.mark.parametrize("form", ["text", "html", "junit", "prometheus"])
def test_every_format_shows_it(form):
    shown = command("report", night("run"), f"--format={form}").stdout
    assert "awaiting-repair" in shown or "Awaiting repair" in shown
    assert "\x1b" not in shown
    assert form == "text" or "<b>" not in shown


def test_an_expected_node_keeps_the_run_incomplete_and_a_failed_one_stays_bad():
    assert codes(report(night("run", expected_nodes=D))) == {("error", "run.awaiting-repair")}
    assert hosts(night("failed", narrow(D, 1), nodes=(A, B, C, D)))[0] == D


def test_a_retest_replaces_it():
    night("run", days_ago=1)
    assert report("run", store("good", nodes=[A, D], level="passive")).verdict == "pass"
    assert hosts("run", store("bad", narrow(D, 1), nodes=[A, D], level="passive"))[0] == D


def test_history_lists_it_from_the_first_night_until_it_passes():
    def waiting():
        history = json.loads(command("history", "results", "--format=json").stdout)
        return [(repair["node"], repair["since"]) for repair in history["awaiting_repair"]], history["changes"]

    first = report(night("results/1", days_ago=4)).report["created"]
    night("results/2", days_ago=3)
    store("results/3", nodes=[A], level="passive", days_ago=2)
    assert waiting() == ([(D, first)], [])
    store("results/4", level="passive", days_ago=1)
    assert waiting() == ([], [])


@pytest.mark.parametrize("form", ["text", "html"])
def test_a_retest_with_expected_nodes_excludes_only_what_failed(form):
    settings = {"nodes": [A, B], "level": "passive", "expected_nodes": "gpu[0001-0064]"}
    assert "--exclude" not in command("report", store("good", **settings), f"--format={form}").stdout
    shown = command("report", store("bad", narrow(A, 1), **settings), f"--format={form}").stdout
    assert re.findall(r"--exclude=([^\s<]+)", shown) == [A]
