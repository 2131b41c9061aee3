"""What the judge makes of stored training runs, on 4 nodes with 8 GPUs each."""

import pytest
from made_up_runs import readings
from stored_runs import FOUR, A, B, C, D, E, alarms, command, hosts, lose, report, store

from gpu_probe._engine.worker import outcome_of
from gpu_probe._parsers.error_text import classified
from gpu_probe._rules.outcomes import is_secondary_failure, judge_outcome

ALL = "gpu[0001-0004]"


def judged(*changes, folder="run", **settings):
    return report(store(folder, *changes, only="train", skip="llm", **settings))


def ranks(edit, check="train", at=None):
    """Edits the readings of one rank, given as node and slot, or of all."""

    def change(node, lines):
        for local_rank in range(8):
            if at in (None, (node, local_rank)) and (found := readings(lines, check, local_rank)):
                edit(found)

    return change


def first(**fields):
    return lambda found: found[0].update(fields)


def last(**fields):
    return lambda found: found[-1].update(fields)


def losses(value):
    return lambda found: [each.update(losses=[value] * len(each.get("losses", ()))) for each in found]


def slower(factors):
    return lambda found: found[-1]["times"].update(compute=[0.008 * factor for factor in factors])


def test_a_healthy_run_has_its_figures_on_the_screen():
    result = judged()
    assert (result.verdict, len(result.trained), len(result.having(check="checkpoint", status="pass"))) == (
        "pass",
        32,
        4,
    )
    figures = {finding["unit"]: finding["value"] for finding in result.having(check="train", status="pass", node=None)}
    assert [figures[unit] for unit in ("images/s", "ms", "%")] == pytest.approx([32 * 1024 / 0.0097, 9.6, 92.7], 1e-3)
    text = command("report", "run").stdout
    assert all(each in text for each in ("10.1 ms (p99)", "Scaling efficiency 93%", "32 replicas", "992 MB/s"))


@pytest.mark.parametrize(
    ("factors", "found"),
    [([2] * 4, ["fail"]), ([1, 1, 2, 2], ["fail"]), ([1.08] * 4, ["warn"]), ([1, 1, 1, 2], []), ([1.03] * 4, [])],
)
def test_a_straggler_is_named_and_those_that_wait_for_it_are_not(factors, found):
    waiting = ranks(lambda each: each[-1]["times"].update(mean=0.0177, median=0.0176))
    result = judged(waiting, ranks(slower(factors), at=(B, 3)))
    assert alarms(result) == [(status, "train", B, 3) for status in found]
    assert [alarm["rank"] for alarm in result.alarms] == [11] * len(found)


def test_a_rank_that_is_slow_without_its_graph_is_not_blamed():
    result = judged(ranks(slower([4] * 4), at=(B, 3)), ranks(first(why_eager="it failed"), at=(B, 3)))
    assert (result.verdict, len(result.having(check="train", status="skip", rank=11))) == ("pass", 2)


@pytest.mark.parametrize(
    ("loss", "sizes", "status"),
    [
        (2.0, {}, "pass"),
        (2.2, {}, "error"),
        (40.0, {}, "error"),
        (2.2, {"planned": 100, "stride": 2}, "skip"),
        (2.2, {"batch_size": 32}, "skip"),
        (2.2, {"batch_size": 256, "world": 1}, "skip"),
        (2.2, {"lr": 1e-4}, "skip"),
        (1.0, {"planned": 5}, "skip"),
        (40.0, {"planned": 5}, "skip"),
        (1e9, {"planned": 5}, "error"),
    ],
)
def test_a_run_must_learn_unless_it_is_too_short_to_tell(loss, sizes, status):
    result = judged(ranks(losses(loss)), ranks(first(**sizes)))
    [learning] = [finding for finding in result.findings if "he loss " in finding["message"]]
    assert (learning["status"], learning["node"], learning["suspects"]) == (status, None, [])
    assert hosts("run") == ("", "" if status == "error" else ALL)


@pytest.mark.parametrize(
    ("others", "source", "found"),
    [
        ({}, {}, ("fail", "train", C, 5)),
        ({}, {"highest_loss": 500}, ("fail", "train", C, 5)),
        ({"number_type": "fp16"}, {}, ("error", "train", C, 5)),
        ({"highest_loss": 3e12}, {}, ("error", "train", None, None)),
        ({}, {"not_finite_from": 101}, ("error", "train", None, None)),
    ],
    ids=["one rank first", "after a rise of its own", "fp16", "after an explosion", "all at once"],
)
def test_a_nan_is_pinned_only_on_a_rank_that_had_it_alone_in_a_sane_run(others, source, found):
    everywhere = ranks(first(**{"not_finite_from": 101, "highest_loss": 2.4, **others}))
    result = judged(everywhere, ranks(first(**{"not_finite_from": 100, **source}), at=(C, 5)))
    assert (alarms(result), result.trained, hosts("run")[1]) == ([found], [], "")


@pytest.mark.parametrize(("conditions", "status"), [("7f3750384b66", "fail"), ("other torch", "error")])
def test_an_odd_replica_is_named(conditions, status):
    result = judged(ranks(last(replica=["odd", conditions]), at=(A, 0)))
    assert (alarms(result), len(result.trained)) == ([(status, "train", A, 0)], 31)


def test_replicas_with_no_majority_give_suspects():
    result = judged(
        *(ranks(last(replica=["odd", "7f3750384b66"]), at=(n, local_rank)) for n in (A, B) for local_rank in range(8))
    )
    assert ([alarm["suspects"] for alarm in result.alarms], hosts("run")) == ([list(FOUR)], ("", ""))


@pytest.mark.parametrize(("nodes", "suspects", "good"), [([B], [B], "gpu[0001,0003-0005]"), ([B, C], [*FOUR, E], "")])
def test_ranks_that_differ_alike_point_to_a_link_and_to_no_gpu(nodes, suspects, good):
    odd = (
        ranks(last(replica=["odd", "7f3750384b66"]), at=(node, local_rank)) for node in nodes for local_rank in range(8)
    )
    [alarm] = judged(*odd, nodes=[*FOUR, E]).alarms
    assert (alarm["suspects"], "fabric" in alarm["action"], hosts("run")[0]) == (suspects, True, "")
    assert hosts("run")[1] == good


def test_a_rank_whose_loss_strays_is_named():
    assert alarms(judged(ranks(losses(9.0), at=(C, 1)))) == [("fail", "train", C, 1)]


def test_ranks_that_differ_without_the_checkpoint_do_not_prove_it():
    other = ranks(
        lambda found: found[1:] and found[1]["ends"][1].update(next_losses=[9], resumed_losses=[9]), "checkpoint"
    )
    assert [finding["status"] for finding in judged(other).having(check="checkpoint")] == ["skip"]
    assert report("run", "--require=checkpoint").verdict == "incomplete"


def each(**fields):
    return lambda found: [reading.update(fields) for reading in found]


def on_node(node, edit, check="train"):
    return [ranks(edit, check, at=(node, local_rank)) for local_rank in range(8)]


@pytest.mark.parametrize(
    ("fault", "blind", "nodes"),
    [
        (on_node(B, each(fingerprint="odd"), "replay"), [ranks(each(conditions="seed 1"), "replay")], [B]),
        (on_node(B, each(fingerprint="odd"), "replay")[:1], on_node(B, each(conditions="own"), "replay")[:1], [B]),
        (on_node(B, slower([2] * 4)), [ranks(slower([2] * 4)), ranks(first(data="synthetic"))], [B]),
        ([ranks(losses(2.3))], [ranks(losses(2.3)), ranks(first(lr=1e-4))], FOUR),
    ],
    ids=["another seed", "not compared", "other data", "too short to tell"],
)
def test_a_retest_clears_only_what_it_could_have_seen(fault, blind, nodes):
    verdict = judged(*fault, days_ago=1).verdict
    store("blind", *blind, nodes=nodes, only="train")
    store("fair", nodes=nodes, only="train")
    assert (verdict != "pass", report("run", "blind").verdict, report("run", "fair").verdict) == (True, verdict, "pass")


def test_a_replay_that_is_unsteady_everywhere_blames_the_software():
    result = judged(ranks(last(fingerprint="other", differs_from=7), "replay"))
    assert ({alarm["status"] for alarm in result.alarms}, len(result.alarms)) == ({"error"}, 32)


@pytest.mark.parametrize(
    ("end", "fields", "status", "says"),
    [
        (0, {"problem": "No space left on device"}, "error", "cannot write a checkpoint: No space"),
        (1, {"problem": "No such file or directory"}, "error", f"{D} cannot read the checkpoint that {A} wrote"),
        (1, {"digest": "other", "size_bytes": 4096}, "fail", "came back with 4,096 bytes"),
        (1, {"resumed_losses": [1.375, 1.6]}, "error", "resumes with the losses"),
        (0, {"next_losses": [1.375, None]}, "error", "not finite"),
        (1, {"next_losses": [None, None]}, "error", "not finite"),
        (1, {"next_losses": [None, None], "resumed_losses": [None, None]}, "error", "not finite"),
        (1, {"resumed_losses": [], "next_losses": []}, "error", "resumes with the losses"),
    ],
)
def test_a_checkpoint_that_does_not_come_back_blames_no_node(end, fields, status, says):
    [alarm] = judged(ranks(lambda found: found[1:] and found[1]["ends"][end].update(fields), "checkpoint")).alarms
    assert (alarm["status"], alarm["node"], says in alarm["message"]) == (status, None, True)
    assert not hosts("run")[0]


@pytest.mark.parametrize(
    "edit",
    [
        last(losses=[]),
        first(planned=0),
        first(stride=0),
        slower([0]),
        slower([]),
        last(replica=None),
        last(times=None),
        last(setting=None),
    ],
)
def test_a_record_that_lacks_a_part_is_no_pass(edit):
    assert alarms(judged(ranks(edit, at=(B, 1)))) == [("error", "train", B, 1)]


def test_the_others_do_not_vouch_for_a_node_whose_records_are_lost():
    lose(store("run", only="train"), D)
    assert (alarms(report("run")), hosts("run")[1]) == ([("error", "train", D, None)], "gpu[0001-0003]")


def test_a_retest_has_replicas_of_its_own_and_must_train_as_much():
    store("run", ranks(last(replica=["odd", "7f3750384b66"]), at=(B, 2)), only="train", days_ago=1)
    anew = ranks(last(replica=["anew", "7f3750384b66"]))
    store("short", anew, nodes=[B], only="train", train={"epochs": 1})
    store("whole", anew, nodes=[B], only="train")
    assert (report("run", "short").verdict, report("run", "whole").verdict) == ("fail", "pass")


NCCL = "NCCL error in: NCCLUtils.cpp:93, unhandled system error, NCCL version 2.29.3\n" + "More words. " * 50


@pytest.mark.parametrize(
    ("error", "cure"),
    [
        ("The server socket has failed to listen. EADDRINUSE, message: address already in use", "--master_port"),
        (f"{NCCL}Last error:\nError while creating shared memory segment /dev/shm/nccl-x (size 1)", "/dev/shm"),
        (f"{NCCL}Last error:\nCall to ibv_reg_mr failed with error Cannot allocate memory", "ulimit -l"),
        (f"{NCCL}Last error:\nCuda failure 2 'out of memory'", "--batch_size"),
        ("Error 802: system not yet initialized", "nvidia-fabricmanager"),
        (f"{NCCL}Last error:\nFailed to bind NVLink SHARP (NVLS) Multicast memory", "nvidia-fabricmanager"),
    ],
)
def test_a_known_error_comes_with_its_cure_and_is_not_taken_for_a_lost_peer(error, cure):
    outcome = classified(outcome_of(RuntimeError(error), "train"))
    finding = judge_outcome(outcome)
    assert (finding.status, cure in finding.action, is_secondary_failure(outcome)) == ("error", True, False)
    assert error[-25:] in outcome.detail
