"""The rules of `llm`, on stored runs of made-up nodes."""

import made_up_llm
import pytest
from helpers import config
from made_up_runs import readings
from record_faults import on, other_model
from stored_runs import FOUR, A, B, C, alarms, codes, command, hosts, report, store

STEP_TIMES = ("seconds", "median", "longest")


def run(*changes, folder="run", **settings):
    return store(folder, *changes, **{"only": "llm", "skip": "telemetry"} | settings)


def parts(lines, name, local_rank=None):
    return [data[name] for data in readings(lines, "llm", local_rank) if name in data]


def edited(name, *nodes, local_rank=None, **fields):
    return on(*nodes)(lambda lines: [part.update(fields) for part in parts(lines, name, local_rank)])


def scaled(name, fields, factor, *nodes, local_rank=None):
    @on(*nodes)
    def change(lines):
        for part in parts(lines, name, local_rank):
            part.update({field: part[field] * factor for field in fields})

    return change


def slow_steps(factor, in_node=None):
    return scaled("window", STEP_TIMES, factor), scaled("plan", ["node_step"], in_node or factor)


def outvoted(node, *local_ranks, **fields):
    def change(at, lines):
        for end in parts(lines, "end"):
            end["outvoted"] += len(local_ranks)
        for local_rank in local_ranks if at == node and readings(lines, "llm") else ():
            readings(lines, "llm", local_rank)[2].update(made_up_llm.dissent(**fields))
            parts(lines, "end", local_rank)[0]["is_voter"] = False

    return change


def cut_after(readings_kept):
    """As when the job is killed."""

    @on()
    def change(lines):
        kept = [id(data) for slot in range(8) for data in readings(lines, "llm", slot)[:readings_kept]]
        lines[:] = [line for line in lines if line.get("check") != "llm" or id(line.get("data")) in kept]

    return change


def test_a_healthy_job_has_every_figure_and_a_pass_for_each_gpu():
    result = report(run())
    assert result.verdict == "pass"
    assert [finding["value"] for finding in result.having(code="llm.agrees")] == [100] * 32
    assert len(result.having(check="llm", code="speed.ok")) == 32
    [tokens], [mfu], [scaling] = (result.having(code=f"llm.{name}") for name in ("throughput", "mfu", "scaling"))
    assert mfu["value"] == pytest.approx(100 * 0.8 * 543 / 989, abs=0.01)
    assert tokens["value"] == pytest.approx(0.8 * 543e12 / 8.09e9, rel=0.001)
    assert scaling["value"] == 97


@pytest.mark.parametrize(
    ("dissent", "code"),
    [
        ({}, "llm.lasting-fault"),
        ({"wrong_tries": 1}, "llm.passing-fault"),
        ({"subject": "replica", "tries": 1, "wrong_tries": 1}, "llm.replica-differs"),
        ({"is_decided": False, "is_steady": False, "voters": 1, "agreeing": 0}, "llm.lasting-fault"),
    ],
)
def test_a_lost_vote_fails_that_gpu_and_the_other_nodes_are_good(dissent, code):
    result = report(run(outvoted(B, 3, **dissent)))
    assert alarms(result) == [("fail", "llm", B, 3)]
    assert (result.alarms[0]["code"], result.alarms[0]["parts"]) == (code, ["operator:attention"])
    assert hosts("run") == (B, "gpu[0001,0003-0004]")


@pytest.mark.parametrize(
    ("dissent", "expected"),
    [
        ({"alike": 1}, ("fail", "llm.shared-fault")),
        ({"subject": "average"}, ("fail", "llm.wrong-average")),
        ({"is_decided": False}, ("fail", "llm.tie")),
        ({"is_decided": False, "is_steady": False}, ("error", "llm.not-repeatable")),
        ({"is_decided": False, "is_steady": False, "voters": 1, "step": 1}, ("error", "llm.not-repeatable")),
        ({"subject": "replica", "is_odd_kind": True}, ("error", "llm.mixed-replicas")),
    ],
)
def test_what_no_single_gpu_can_be_blamed_for_is_one_finding_with_suspects(dissent, expected):
    [alarm] = report(run(outvoted(B, 3, **dissent), outvoted(C, 3, **dissent))).alarms
    assert ((alarm["status"], alarm["code"]), alarm["suspects"]) == (expected, [B, C])
    assert hosts("run") == ("", "gpu[0001,0004]")


def test_most_gpus_outvoted_in_one_operator_point_to_the_software():
    result = report(run(*(outvoted(node, *range(8)) for node in (A, B, C))))
    assert codes(result) == {("error", "llm.lasting-fault")}


def test_a_killed_job_keeps_its_fault_and_its_curves_and_passes_nobody():
    run(outvoted(B, 3), cut_after(4))
    assert hosts("run") == (B, "")
    assert "Tokens/s of each GPU" in command("report", "run", "--format=html").stdout


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (edited("window", loss=8.9), "llm.not-learning"),
        (
            on()(
                lambda lines: [
                    parts(lines, "window", slot)[-1].update(loss=90) for slot in range(8) if parts(lines, "window")
                ]
            ),
            "llm.not-learning",
        ),
        (edited("end", is_finite=False), "llm.diverged"),
        (edited("window", B, local_rank=1, loss=None), "llm.diverged"),
        (edited("window", B, local_rank=1, checked=0), "llm.steps-missing"),
        (scaled("window", ["ended"], 0.5), "llm.steps-missing"),
        (edited("end", B, local_rank=1, is_voter=False), "run.still-owed"),
        (scaled("window", STEP_TIMES, 0.1), "reading.impossible"),
    ],
)
def test_a_run_that_proves_nothing_is_an_error_and_blames_nobody(change, expected):
    assert codes(report(run(change))) == {("error", expected)}
    assert hosts("run")[0] == ""


def test_stored_replicas_that_differ_fail_although_the_ranks_saw_nothing():
    [alarm] = report(run(edited("end", B, local_rank=2, replica=["other", "0e7408cea84f"]))).alarms
    assert (alarm["code"], alarm["node"], alarm["rank"]) == ("train.replica-differs", B, 10)


def test_the_straggler_is_named_and_not_the_ranks_that_wait_for_it():
    waiting = scaled("window", STEP_TIMES, 2), scaled("plan", ["node_step"], 2, B)
    assert alarms(report(run(scaled("alone", ["tflops"], 0.5, B, local_rank=5), *waiting))) == [("fail", "llm", B, 5)]


def test_gpus_that_are_all_slow_fail_against_the_measured_value():
    result = report(run(scaled("alone", ["tflops"], 0.6), *slow_steps(1 / 0.6)))
    assert codes(result) == {("fail", "speed.low"), ("warn", "llm.slow")}


def test_a_node_that_is_slow_with_fast_gpus_is_named():
    result = report(run(scaled("plan", ["node_step"], 1.25, C), scaled("window", STEP_TIMES, 1.25)))
    assert [(alarm["code"], alarm["node"]) for alarm in result.alarms] == [("llm.node-slow", C)]


def test_a_slow_majority_of_nodes_is_not_the_reference():
    result = report(run(scaled("plan", ["node_step"], 1.35, A, B, C), scaled("window", STEP_TIMES, 1.35)))
    assert [(alarm["code"], alarm["node"]) for alarm in result.alarms] == [("llm.node-slow", n) for n in (A, B, C)]


def test_slow_links_are_no_excuse_on_a_whole_nvlink_board():
    assert codes(report(run(edited("plan", seconds_in_node=0.7), *slow_steps(3)))) == {("warn", "llm.slow")}


def test_a_floor_that_is_missed_beside_another_process_is_an_error():
    neighbour = on(B)(lambda lines: [alone["setting"].update(processes=2) for alone in parts(lines, "alone", 0)])
    assert codes(report(run(neighbour), config("limits.llm_min_mfu = 50"))) == {("error", "speed.disturbed")}


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (edited("plan", B, local_rank=6, node_fingerprint="other"), "bits.outvoted"),
        (edited("alone", B, local_rank=6, fingerprints=["other"]), "bits.outvoted"),
        (edited("alone", B, local_rank=6, fingerprints=["7be1a0c94d2e661", "other"]), "llm.passing-fault"),
    ],
)
def test_wrong_bits_in_the_work_that_is_only_timed_fail_the_gpu(change, code):
    [alarm] = report(run(change)).alarms
    assert (alarm["code"], alarm["node"], alarm["gpu"]["index"]) == (code, B, 6)


def test_poor_scaling_warns_only_if_the_network_is_fast_enough():
    assert ("warn", "llm.scales-poorly") in codes(report(run(*slow_steps(2, in_node=1))))
    on_ethernet = report(run(*slow_steps(3, in_node=1), edited("plan", seconds_across_nodes=0.7), folder="ethernet"))
    assert on_ethernet.verdict == "pass"
    assert on_ethernet.having(code="llm.network-bound")


@pytest.mark.parametrize(
    "unlike_ours",
    [
        (other_model("NVIDIA Z90"), scaled("alone", ["tflops"], 0.3), *slow_steps(4)),
        (edited("plan", seconds_in_node=0.6, shards=4), *slow_steps(3)),
        (edited("plan", limit="memory"), *slow_steps(2)),
    ],
    ids=["unknown GPU", "no NVLink", "smaller model"],
)
def test_a_healthy_cluster_that_is_slower_than_ours_passes(unlike_ours):
    assert report(run(*unlike_ours)).verdict == "pass"


@pytest.mark.parametrize(
    ("setting", "met", "missed"), [("tokens_per_s", 53_000, 54_000), ("mfu", 43, 44), ("scaling", 96, 98)]
)
def test_a_floor_fails_the_job_and_names_no_node(setting, met, missed):
    assert report(run(), config(f"limits.llm_min_{setting} = {met}")).verdict == "pass"
    [alarm] = report("run", config(f"limits.llm_min_{setting} = {missed}")).alarms
    assert (alarm["status"], alarm["code"], alarm["node"], alarm["limit"]) == ("fail", "llm.under-floor", None, missed)


def test_a_smaller_model_does_not_reach_the_floor_for_tokens_by_being_small():
    shape = {"width": 4096, "layers": 2, "length": 2048, "batch": 8, "vocabulary": 8192}
    result = report(run(edited("plan", shape=shape, limit="network")), config("limits.llm_min_tokens_per_s = 48000"))
    assert codes(result) == {("fail", "llm.under-floor")}


@pytest.mark.parametrize("change", [other_model("NVIDIA Z90"), edited("plan", ranks_per_gpu=2)])
def test_a_floor_with_no_figure_is_an_error(change):
    result = report(run(change, *slow_steps(2)), config("limits.llm_min_mfu = 10"))
    assert codes(result) == {("error", "llm.floor-not-judged")}


def test_a_floor_that_is_a_share_in_place_of_a_percentage_is_refused():
    assert command("report", run(), config("limits.llm_min_mfu = 0.45")).returncode == 2


def test_a_gpu_that_is_too_old_is_a_skip_unless_the_check_is_required():
    def too_old(node, lines):
        first = [readings(lines, "llm", slot)[0] for slot in range(8) if readings(lines, "llm")]
        for data in first:
            data.update(plan=None, unsuited={"reason": "Too old.", "is_this_gpu": node == A})
        lines[:] = [
            line for line in lines if line.get("check") != "llm" or "unsuited" in line.get("data", ["unsuited"])
        ]

    result = report(run(too_old, only="train"))
    assert result.verdict == "pass"
    assert {f["code"] for f in result.having(check="llm")} == {"llm.gpu-unsuited", "llm.other-gpu-unsuited"}
    assert ("error", "run.required-not-run") in codes(report("run", "--require=llm"))


def test_a_lasting_fault_is_cleared_by_a_vote_but_not_by_a_gpu_that_repeats_itself():
    run(outvoted(B, 0), gpus=1)
    lone = edited("window", checked=1)
    assert report("run", run(lone, folder="lone", nodes=[B], gpus=1)).verdict == "fail"
    assert report("run", run(folder="again", nodes=FOUR[:3], gpus=1)).verdict == "pass"
