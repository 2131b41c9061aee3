"""The vote on what a site's command prints, over several nodes."""

import pytest

from gpu_probe._checks.tools import command_votes
from gpu_probe._checks.tools.command_votes import Ballot, Output
from gpu_probe._model.records import Gpu


def judged(*nodes, kinds=None):
    """Each node is a text with a word for each GPU, and each word has a letter for each run.

    A capital letter stands for an output with one more line.
    """
    ballots_by_node = {}
    for number, words in enumerate(nodes):
        outputs = (
            [Output(letter, 1, 1 + letter.isupper(), letter.strip("_")) for letter in word] for word in words.split()
        )
        ballots = [Ballot(Gpu(index), kinds and kinds[number], own, "") for index, own in enumerate(outputs)]
        ballots_by_node[f"n{number}"] = ballots
    findings = command_votes.judge(ballots_by_node)
    return [(f.status, f.code.removeprefix("command."), *f.named, f.gpu and f.gpu.index) for f in findings]


def alarms(*nodes):
    return [finding for finding in judged(*nodes) if finding[0] != "pass"]


def test_equal_outputs_pass_each_gpu():
    assert judged("aa aa") == [("pass", "agrees", "n0", 0), ("pass", "agrees", "n0", 1)]
    assert judged("aa") == [("pass", "repeats", "n0", 0)]


@pytest.mark.parametrize("wrong", ["bb", "ab", "ba", "bc", "__", "a_"])
def test_the_gpu_that_differs_from_a_majority_is_never_good(wrong):
    [(status, _, node, index)] = alarms("aa aa", f"aa {wrong}")
    assert (status, node, index) == ("error" if wrong == "__" else "fail", "n1", 1)


def test_a_node_with_one_gpu_can_be_outvoted():
    assert alarms("aa", "aa", "bb") == [("fail", "outvoted", "n2", 0)]


def test_a_whole_node_that_differs_alike_is_an_error():
    assert {alarm[:3] for alarm in alarms("aa aa", "aa aa", "bb bb")} == {("error", "node-differs", "n2")}


@pytest.mark.parametrize(
    "nodes",
    [["ab ab ab"], ["aa bb cc"], ["aa aa", "bb bb"], ["aa bb"], ["ab"], ["aa ab"], ["aa aa bb cc dd"]],
    ids=[
        "the time",
        "the GPU's number",
        "the host name",
        "two GPUs",
        "one GPU",
        "one of two is unsteady",
        "coarse noise",
    ],
)
def test_output_that_is_not_repeatable_blames_no_gpu_and_passes_none(nodes):
    assert [finding[:2] for finding in judged(*nodes)] == [("error", "no-majority")]


def test_a_faulty_gpu_on_a_node_that_differs_is_the_only_one_to_fail():
    assert [alarm for alarm in alarms(*["aa aa aa"] * 2, "bb cc bb") if alarm[0] == "fail"] == [
        ("fail", "outvoted", "n2", 1)
    ]


def test_a_message_that_only_the_first_process_prints_blames_no_gpu():
    assert alarms("aa Aa aa") == [("error", "other-lines", "n0", 1)]


def test_nothing_printed_or_a_missing_run_is_no_vote():
    assert {finding[:2] for finding in judged("__ __ a")} == {("error", "no-vote")}


def test_each_kind_of_gpu_votes_apart():
    assert {finding[0] for finding in judged("aa aa aa", "bb", kinds="xy")} == {"pass"}
