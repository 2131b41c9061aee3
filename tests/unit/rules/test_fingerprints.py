"""GPUs held against each other bit for bit, on stored records."""

import pytest
from h100_copies import alarms, fleet, named

from gpu_probe._judge import judge

CASE = "bf16 attention"


def giving(digests, wrong=(), other_software=()):
    """A character for each GPU of the run, in order. The positions in `wrong` were beyond the host's bound."""
    order = iter(enumerate(digests))

    def change(node, gpu, check, readings):
        if check == "arithmetic":
            position, readings[0]["fingerprints"][CASE] = next(order)
            if position in wrong:
                readings[0]["wrong"] = {CASE: "[0] is 1, not 2"}
            if position in other_software:
                readings[0]["conditions"] = "other"

    return change


@pytest.mark.parametrize(
    ("digests", "wrong", "found"),
    [
        ("aaaa", (), []),
        ("aba", (), [("fail", "n1")]),
        ("aaabc", (), [("fail", "n3"), ("fail", "n4")]),
        ("ab", (), [("fail", ("n0", "n1"))]),
        ("aabb", (), [("fail", ("n0", "n1", "n2", "n3"))]),
        ("aabc", (), [("fail", ("n0", "n1", "n2", "n3"))]),
        ("b", (0,), [("fail", "n0")]),
        ("ab", (1,), [("fail", "n1")]),
        ("bc", (0, 1), [("fail", "n0"), ("fail", "n1")]),
        ("bb", (0, 1), [("error", "n0"), ("error", "n1")]),
    ],
)
def test_the_vote(digests, wrong, found):
    run = fleet(giving(digests, wrong), nodes=len(digests), gpus=1)
    assert [(status, who) for status, _, who, _ in named(run)] == found


@pytest.mark.parametrize(
    ("check", "symptom", "if_on_most"),
    [
        ("matmul", {"wrong": 9, "example": "[0] is 1, not 2"}, "error"),
        ("arithmetic", {"unsteady": {CASE: "[0] is 1, not 2"}}, "error"),
        ("burn", {"wrong": 1500, "example": "[0] is 1, not 2"}, "error"),
        ("burn", {"wrong": 1, "example": "[0] is 1, not 2"}, "fail"),
    ],
)
@pytest.mark.parametrize("faulty", [2, 3])
def test_what_most_gpus_get_wrong_alike_blames_no_hardware(check, symptom, if_on_most, faulty):
    run = fleet(
        lambda node, gpu, name, readings: name == check and gpu < faulty and readings[0].update(symptom), gpus=4
    )
    assert named(run) == [(if_on_most if faulty == 3 else "fail", check, "n0", gpu) for gpu in range(faulty)]


def test_two_gpus_of_one_node_that_disagree_are_both_suspects():
    [tie] = alarms(fleet(giving("ab"), gpus=2))
    assert (tie.node, tie.gpu, tie.suspects) == (None, None, ("n0",))
    assert "n0 GPU 0 (GPU-00000000" in tie.message and "n0 GPU 1 (GPU-00000001" in tie.message


def test_other_conditions_are_not_compared_and_the_report_says_so():
    run = fleet(giving("aab", other_software=[2]), gpus=3)
    told = [(f.status, f.gpu and f.gpu.index) for f in judge(run).findings if f.check == "arithmetic"][3:]
    assert (named(run), told) == ([], [("pass", None), ("skip", 2)])


def test_the_burns_references_are_compared_too():
    def change(node, gpu, check, readings):
        if (node, gpu, check) == (1, 3, "burn"):
            readings[0]["fingerprint"] = "other"

    assert named(fleet(change, nodes=2)) == [("fail", "burn", "n1", 3)]


@pytest.mark.parametrize(
    ("check", "spoil"),
    [
        ("arithmetic", lambda readings: readings[0].update(cases=0)),
        ("transfer", lambda readings: readings.pop()),
        ("memory", lambda readings: readings.pop()),
        (
            "memory",
            lambda readings: readings[-1]["coverage"].update(tested=readings[-1]["coverage"]["free"] * 94 // 100),
        ),
        ("burn", lambda readings: readings[0].update(products=0)),
        ("burn", lambda readings: readings[0].update(fingerprint=None)),
        ("burn", lambda readings: readings[0].update(wrong="many")),
        ("burn", list.clear),
    ],
)
def test_a_check_that_did_not_do_its_work_is_no_pass(check, spoil):
    run = fleet(lambda node, gpu, name, readings: name == check and spoil(readings), gpus=1)
    assert named(run) == [("error", check, "n0", 0)]


def test_equal_readings_are_judged_once_and_each_gpu_keeps_its_own_finding():
    def change(node, gpu, check, readings):
        if check == "matmul" and (node, gpu) in ((0, 3), (1, 6)):
            readings[-1] |= {"wrong": 1, "example": "[0] is 1, not 2"}

    run = fleet(change, nodes=2)
    assert named(run) == [("fail", "matmul", "n0", 3), ("fail", "matmul", "n1", 6)]
    assert len({(f.node, f.gpu) for f in judge(run).findings if (f.check, f.status) == ("matmul", "pass")}) == 14
