"""A wrong value counts even if the records do not show with which nodes it was measured."""

import copy

import pytest
from stored_runs import A, B, C, D, codes, hosts, report, store

UNKNOWN = ("error", "fabric.partner-unknown")
FABRIC = {"gpus": 2, "only": "links,all-nodes"}


def timed(lines, check):
    found = (line for line in lines if line["kind"] == "reading" and line["check"] == check)
    return [line for line in found if "timings" in line["data"]]


@pytest.mark.parametrize("check", ["links", "all-nodes"])
@pytest.mark.parametrize("place", [{"round": 99}, {"slot": 7}])
def test_a_wrong_value_in_an_unknown_round_or_rank_keeps_its_node_from_passing(check, place):
    def add(node, lines):
        for line in timed(lines, check)[: node == A]:
            lines.append(extra := copy.deepcopy(line) | place)
            extra["data"].update(wrong=5, example="1 for 2")

    store("run", add, **FABRIC)
    assert codes(report("run")) == {UNKNOWN}
    assert hosts("run") == ("", "gpu[0002-0004]")


@pytest.mark.parametrize("at", [A, B, C, D])
@pytest.mark.parametrize("garbled", [{"partner": "other"}, {"purpose": "nvlink"}])
def test_two_ends_that_disagree_about_their_pair_pass_neither_node_and_blame_none(at, garbled):
    def garble(node, lines):
        for line in lines if node == at else ():
            if line["kind"] == "turn" and line.get("partner"):
                line.update(garbled)

    store("run", garble, **FABRIC)
    result = report("run")
    assert result.code == 3
    assert len({at, *(finding["node"] for finding in result.having(code=UNKNOWN[1]))}) >= 2
    assert result.having(code=UNKNOWN[1], node=at)
