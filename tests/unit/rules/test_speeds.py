"""Is this number normal? The table, peers, causes and excuses, on stored records and on saved output."""

import random
from pathlib import Path

import msgspec
import pytest
from h100_copies import alarms, fleet, named
from helpers import Verdict, config
from logs import WELL, burn_log, captured
from stored_runs import command, report

from gpu_probe._checks import CHECKS
from gpu_probe._judge import judge, survivors
from gpu_probe._model.config import Limits
from gpu_probe._model.gpu_state import Card
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.speeds import needs_remeasuring
from gpu_probe._rules.tables import speeds
from gpu_probe._store.run_folder import RunFolder

FIELDS = {"burn": "tflops", "memory": "gbps", "transfer": "gbps"}


def slowed(*shares, check="burn", who=lambda node, gpu: gpu == 5, card=None, reading=None, **setting):
    """One measurement for each share, on the GPUs that `who` picks."""

    def change(node, gpu, name, readings):
        if name != check:
            return
        timed = [each for each in readings if FIELDS[check] in each]
        readings[:] = [each for each in readings if each not in timed]
        for number, share in enumerate(shares):
            for each in map(dict, timed):
                each |= {"number": number, "began": each["began"] + 30 * number} if check == "burn" else reading or {}
                if who(node, gpu):
                    each[FIELDS[check]] *= share
                    each["setting"] = each["setting"] | setting | {"card": each["setting"]["card"] | (card or {})}
                    each |= reading or {}
                readings.append(each)

    return change


def everyone(node, gpu):
    return True


def test_stored_records_of_8_gpus_with_one_12_percent_slow_name_that_one():
    run = fleet(slowed(0.88, 0.88))
    attempt = RunFolder(Path("run")).publish(run.manifest)
    attempt.record_path("node", "n0").write_bytes(msgspec.json.Encoder().encode_lines(run.records["node", "n0"]))
    [problem] = report("run").alarms
    assert (problem["status"], problem["gpu"]["index"], problem["source"]) == ("fail", 5, "the median of 8 peers")
    assert (problem["value"], problem["limit"]) == pytest.approx(
        (0.88 * problem["expected"], 0.9 * problem["expected"]), abs=0.1
    )
    text = command("report", "run").stdout
    assert "FAIL burn on n0, GPU 5" in text and "12% slow" in text and len(text.splitlines()) <= 24


@pytest.mark.parametrize(
    ("shares", "status"),
    [
        ((0.96, 0.96), None),
        ((0.93, 0.93), "warn"),
        ((0.88, 1), None),
        ((1, 0.88), None),
        ((0.88,), "warn"),
        ((0.8,), "fail"),
        ((1, 1, 0.5, 1, 1), None),
        ((1, 0.5, 1, 0.5, 1), "fail"),
        ((1, 0.88, 0.88, 1), "fail"),
    ],
)
def test_a_gpu_is_blamed_only_for_a_speed_that_is_borne_out(shares, status):
    assert named(fleet(slowed(*shares))) == ([(status, "burn", "n0", 5)] if status else [])


def test_a_slowdown_in_a_long_burn_says_when_it_began():
    [problem] = alarms(fleet(slowed(1, 1, 1, 0.8, 0.8)))
    assert "It first slowed 90 s into the burn, at " in problem.message


@pytest.mark.parametrize("check", ["burn", "memory"])
@pytest.mark.parametrize(("share", "status"), [(0.9, None), (0.8, "warn"), (0.65, "fail")])
def test_gpus_that_are_all_slow_alike_are_held_against_the_table(check, share, status):
    run = fleet(slowed(share, share, check=check, who=everyone), gpus=3)
    assert named(run) == [(status, check, "n0", gpu) for gpu in range(3) if status]


def test_a_slow_node_is_found_by_the_other_nodes_and_does_not_train():
    run = fleet(slowed(0.88, 0.88, who=lambda node, gpu: node == 2), nodes=4, gpus=2)
    assert named(run) == [("fail", "burn", "n2", 0), ("fail", "burn", "n2", 1)]
    both = msgspec.structs.replace(run, manifest=msgspec.structs.replace(run.manifest, stages=("node", "train")))
    assert survivors(both, "train") == ("n0", "n1", "n3")


def test_a_healthy_fleet_with_noise_gets_no_fail():
    noise = random.Random(0)

    def change(node, gpu, check, readings):
        for each in (each for each in readings if FIELDS.get(check) in each):
            each[FIELDS[check]] *= noise.gauss(1, 0.015)

    assert judge(fleet(change, nodes=32)).verdict in ("pass", "warn")


@pytest.mark.parametrize(
    ("state", "status", "says"),
    [
        ({"throttle_reasons": ["power_cap", "sw_thermal"]}, "fail", "The cause is heat"),
        ({"throttle_reasons": ["hw_slowdown", "power_brake"]}, "fail", "The cause is the power brake"),
        ({"throttle_reasons": ["hw_slowdown"]}, "fail", "because of heat or power"),
        ({"card": {"power_limit_w": 400}}, "fail", "power limit is set to 400 W, not 700"),
        ({"card": {"power_limit_w": 650}}, "fail", "no cause except"),
        ({"outside_torch_mib": 9000, "card": {"c2c": True}}, "fail", "no cause except"),
        ({"card": {"clock_setting_mhz": 900}}, "fail", "clock is set to 900 MHz"),
        ({}, "fail", "no cause except the power cap"),
        ({"processes": 2}, "error", "a neighbour"),
        ({"outside_torch_mib": 9000}, "error", "a neighbour"),
        ({"reading": {"ran_dry": True}}, "error", "the host"),
    ],
)
def test_a_slowdown_has_its_cause(state, status, says):
    [problem] = alarms(fleet(slowed(0.6, 0.6, **state)))
    assert (problem.status, problem.gpu.index, says in problem.message) == (status, 5, True), problem


def test_a_disturbed_measurement_bears_out_no_other():
    def change(node, gpu, check, readings):
        slowed(0.6, 0.5)(node, gpu, check, readings)
        if (gpu, check) == (5, "burn"):
            readings[-1]["ran_dry"] = True

    assert named(fleet(change)) == [("error", "burn", "n0", 5)]


def test_a_neighbour_that_the_site_expects_is_no_error():
    assert named(fleet(slowed(0.6, 0.6, processes=2), share_gpus=True)) == []


@pytest.mark.parametrize(
    ("share", "card"),
    [(0.65, {"power_limit_w": 400}), (0.55, {"clock_setting_mhz": 1000}), (0.12, {"is_slice": True, "sms": 16})],
)
def test_capped_nodes_and_slices_are_not_failed_against_a_whole_card(share, card):
    def capped(share):
        return fleet(slowed(share, share, who=lambda node, gpu: node == 0, card=card), nodes=3, gpus=4)

    assert named(capped(share)) == []
    status = "warn" if "is_slice" in card else "fail"
    assert named(capped(share / 5)) == [(status, "burn", "n0", gpu) for gpu in range(4)]


def test_a_power_cap_does_not_excuse_slow_memory():
    run = fleet(slowed(0.5, 0.5, check="memory", who=everyone, card={"power_limit_w": 400}), gpus=1)
    assert named(run) == [("warn", "memory", "n0", 0)]


def test_the_sites_floor_is_for_whole_cards():
    change = slowed(0.12, who=everyone, card={"is_slice": True, "sms": 16})
    assert named(fleet(change, limits=Limits(burn_min_tflops=600))) == []


def test_a_slow_gpu_is_no_pass_where_all_have_neighbours():
    def change(node, gpu, check, readings):
        slowed(0.88 if gpu == 5 else 1, who=everyone, processes=2)(node, gpu, check, readings)

    assert named(fleet(change)) == [("error", "burn", "n0", 5)]


def test_a_narrower_slot_is_no_peer_of_the_others():
    assert named(fleet(slowed(0.5, check="transfer", card={"pcie_width": 8}, reading={"near": True}))) == []


@pytest.mark.parametrize(
    ("model", "nodes", "share", "again"),
    [(None, 2, 0.97, False), (None, 1, 0.93, True), ("NVIDIA B200", 1, 2, False), ("NVIDIA B200", 2, 2, True)],
)
def test_a_node_measures_again_wherever_other_nodes_could_get_it_blamed(model, nodes, share, again):
    run = fleet(slowed(share, who=everyone, card=model and {"model": model}), nodes=nodes)
    assert (
        needs_remeasuring(run.manifest, CHECKS["burn"], NodeRecords("n0", run.records["node", "n0"], [CHECKS["burn"]]))
        == again
    )


@pytest.mark.parametrize(("near", "status"), [(True, "fail"), (False, "warn")])
def test_a_host_link_fails_only_against_peers_that_are_placed_alike(near, status):
    run = fleet(slowed(0.3, 0.3, check="transfer", reading={"near": near}))
    assert named(run) == [(status, "transfer", "n0", 5)] * 2
    assert {f.status for f in alarms(fleet(slowed(0.1, 0.1, check="transfer", who=everyone)))} == {"warn"}


@pytest.mark.parametrize(
    ("limit", "check"),
    [("burn_min_tflops", "burn"), ("memory_min_gbytes_per_s", "memory"), ("transfer_min_gbytes_per_s", "transfer")],
)
def test_the_sites_floor_takes_the_tables_place(limit, check):
    assert named(fleet(slowed(0.1, 0.1, check=check, who=everyone), limits=Limits(**{limit: 1}))) == []
    found = alarms(fleet(slowed(1, 1, check=check), gpus=1, limits=Limits(**{limit: 9999})))
    assert {(f.status, f.check, f.source) for f in found} == {("fail", check, f"limits.{limit}")}


@pytest.mark.parametrize(
    ("model", "tflops", "gbps"),
    [
        ("Tesla V100-SXM2-32GB", -125, -900),
        ("Tesla T4", -65, -300),
        ("NVIDIA A10", -125, -600),
        ("NVIDIA L4", -121, -300),
        ("NVIDIA L40S", -362, -864),
        ("NVIDIA A100-PCIE-40GB", 224, -1555),
        ("NVIDIA A100 80GB PCIe", -312, -1935),
        ("NVIDIA A100-SXM4-40GB", -312, -1555),
        ("NVIDIA A100-SXM4-80GB", 270, 1700),
        ("NVIDIA H100 PCIe", -756, -2000),
        ("NVIDIA H100 NVL", -835, None),
        ("NVIDIA H200", 662, 4150),
        ("NVIDIA GH200 480GB", 705, None),
        ("NVIDIA B200", -2250, -8000),
        ("NVIDIA GB200", 1550, -8000),
        ("NVIDIA B300 SXM6 AC", -2250, -8000),
        ("NVIDIA H200 NVL", None, None),
        ("NVIDIA A10G", None, None),
        ("NVIDIA L40", None, None),
    ],
)
def test_the_table(model, tflops, gbps):
    """A negative figure is the datasheet's, from which one is derived."""
    for reference, figure, share in ((speeds.burn, tflops, 1550 / 2500), (speeds.memory, gbps, 1700 / 2039)):
        found = reference(Card(model=model), Limits())
        if figure is None or figure > 0:
            assert (found and (found.value, found.fail)) == (figure and (figure, 0.7 * figure))
        else:
            assert (found.value, found.fail) == (pytest.approx(-figure * share), None)
            assert found.source == "derived from the datasheet"


def test_an_unknown_model_gets_a_derived_figure_that_can_only_warn():
    [finding] = alarms(fleet(slowed(0.1, 0.1, who=everyone, card={"model": "NVIDIA X1"}), gpus=1))
    assert (finding.status, finding.source, round(finding.expected)) == ("warn", "derived from its SMs and clock", 664)
    run = fleet(slowed(1, who=everyone, card={"model": "NVIDIA X1", "capability": "13.0"}), gpus=1)
    [speed] = (finding for finding in judge(run).findings if finding.speed == "bf16")
    assert (speed.status, "not judged" in speed.message) == ("skip", True)


def explained(text, *options):
    Path("saved.log").write_text(text)
    result = Verdict(command("explain", "saved.log", *options, "--format=json"))
    return result.verdict, [finding for finding in result.findings if finding["speed"]]


def gpu_burn(gflops, *, model="NVIDIA H200", mode="FLOATS"):
    told = f"Initialized device 0 with 9 MB of memory (9 MB available, using 8 MB of it), using {mode}\n" * bool(mode)
    return f"GPU 0: {model} (UUID: GPU-1)\n{told}" + burn_log(WELL).replace("50000", str(gflops))


@pytest.mark.parametrize(
    ("log", "verdict", "expected"),
    [
        (captured("ok-h200"), "pass", 51000),
        (captured("ok-h200-tensor-cores"), "pass", 349000),
        (gpu_burn(41000), "warn", 51000),
        (gpu_burn(25000), "fail", 51000),
        (gpu_burn(51000, mode="FLOATS, using Tensor Cores"), "fail", 349000),
        (gpu_burn(25000, mode=""), "warn", 51000),
        (gpu_burn(120000, mode=""), "warn", 349000),
        (gpu_burn(25000, mode="DOUBLES"), "pass", None),
        (gpu_burn(25000, model="NVIDIA X1"), "pass", None),
        (gpu_burn(25000).replace("\n", "\n  MIG 3g.71gb     Device  0: (UUID: MIG-1)\n", 1), "pass", None),
        (gpu_burn(25000).replace("\n", "\nGPU 1: NVIDIA L4 (UUID: GPU-2)\n", 1), "pass", None),
    ],
    ids=range(11),
)
def test_explain_says_whether_a_gpu_burn_figure_is_normal(log, verdict, expected):
    found, [speed] = explained(log)
    assert (found, speed["expected"], speed["status"] == "skip") == (verdict, expected, expected is None)


@pytest.mark.parametrize("rate", ["0", "inf"])
def test_explain_refuses_a_rate_of_gpu_burn_that_cannot_be_true(rate):
    Path("saved.log").write_text(gpu_burn(rate))
    assert {problem["code"] for problem in Verdict(command("explain", "saved.log", "--format=json")).problems} == {
        "reading.impossible"
    }


def test_explain_allows_for_the_sites_power_cap():
    assert explained(gpu_burn(30000), config("[limits]\npower_limit_w = 400"))[0] == "pass"


def test_explain_names_the_slow_one_of_several():
    log = "GPU 0: NVIDIA X1 (UUID: GPU-1)\n" + burn_log(WELL, WELL, WELL).replace(
        "50000 Gflop/s)  ", "40000 Gflop/s)  "
    )
    assert [(speed["status"], speed["gpu"]["index"]) for speed in explained(log)[1]] == [
        ("pass", 0),
        ("pass", 1),
        ("fail", 2),
    ]


def all_reduce(busbw, model="NVIDIA H200", ranks=8, size=8 << 30, hosts=1, factor=None, operation="sum  -1"):
    half = f"1000  {busbw / (factor or 2 * (ranks - 1) / ranks):.2f}  {busbw}  0"
    lines = [
        f"# nThread 1 nGpus {ranks} minBytes {size} maxBytes {size} step: 2(factor)",
        *(f"#  Rank {r} Group 0 Pid 1 on n{r % hosts} device {r} [0000:1b:00] {model}" for r in range(ranks)),
        "#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong",
        f"  {size}  {size // 4}  float  {operation}  {half}  {half}",
        "# Out of bounds values : 0 OK",
        f"# Avg bus bandwidth    : {busbw}",
    ]
    return "\n".join(lines)


@pytest.mark.parametrize(
    ("log", "verdict", "expected"),
    [
        (all_reduce(470), "pass", 473),
        (all_reduce(366), "warn", 473),
        (all_reduce(200), "fail", 473),
        (all_reduce(0.07), "fail", 473),
        (all_reduce(360, ranks=4), "pass", 363),
        (all_reduce(250, "NVIDIA GB200", 4, 8 << 20), "pass", 253),
        (all_reduce(250, "NVIDIA GB200", 4, 256 << 20), "fail", 594),
        (all_reduce(200, ranks=2), "pass", 119.94),
        (all_reduce(200, size=1 << 20), "pass", None),
        (all_reduce(200, hosts=2), "pass", None),
        (all_reduce(200, factor=7 / 8), "pass", None),
        (all_reduce(200, factor=1, operation="sum  0"), "pass", None),
    ],
    ids=range(12),
)
def test_explain_says_whether_an_all_reduce_is_normal_for_that_gpu_rank_count_and_size(log, verdict, expected):
    found, [speed] = explained(log)
    assert (found, speed["expected"], speed["status"] == "skip") == (verdict, expected, expected is None)


@pytest.mark.parametrize("check", ["burn", "memory"])
def test_a_finished_check_with_no_speed_is_no_pass(check):
    def forget(node, gpu, name, readings):
        for reading in readings if (gpu, name) == (2, check) else ():
            reading.pop("setting", None)

    assert named(fleet(forget)) == [("error", check, "n0", 2)]


def test_speeds_below_zero_among_peers_that_can_only_warn_are_no_pass():
    run = fleet(slowed(-1, -1, check="transfer", who=everyone, card={"pcie_generation": None}, reading={"near": False}))
    assert {(f.status, f.code) for f in alarms(run)} == {("error", "reading.impossible")}
