"""Where the best reference is missing, the next best is used. Healthy machines of other builds stay unblamed."""

import made_up_runs
import pytest
from made_up_runs import readings
from record_faults import NCCL_WARNING, copies, kind, on, other_board, other_model, port, raising, scaled, slow_rails
from stored_runs import FOUR, NODE_STAGE, A, B, C, D, codes, hosts, report, store

ALL, THREE = "gpu[0001-0004]", "gpu[0001,0003-0004]"
EIGHT = made_up_runs.names(8)
FABRIC = {"only": "fabric"}
UNKNOWN = other_model("NVIDIA X9000")
NVLINK_ERROR = "AcceleratorError: CUDA error: uncorrectable NVLink error detected during the execution"


@pytest.mark.parametrize(
    ("fault", "code"),
    [
        (port(2, B, state="DOWN"), "network.port-down"),
        (port(2, B, gbps=100), "network.rate-under-peers"),
        (scaled("burn", "tflops", 0.84, B), "speed.low"),
        (scaled("memory", "gbps", 0.8, B), "speed.low"),
        (on()(len), None),
        (slow_rails(0.8, [5], B), "links.node-faulty"),
        (slow_rails(0.75, range(8), B), "links.node-faulty"),
    ],
)
def test_another_boards_name_does_not_take_a_nodes_peers_away(fault, code):
    result = report(store("run", fault, other_board(B), skip="train,nccl-tests,gpu-burn,telemetry"))
    assert codes(result) == ({("fail", code)} if code else set())
    assert hosts("run") == ((B, THREE) if code else ("", ALL))


def test_a_speed_that_depends_on_the_host_blames_no_node_of_another_model():
    slow = scaled("transfer", "gbps", 0.6, B)
    assert codes(report(store("one", slow, other_board(B), **NODE_STAGE))) == {("error", "speed.low-on-other-host")}
    assert hosts("one") == ("", THREE)
    floor = {"transfer_min_gbps": 20}
    assert report(store("floor", slow, other_board(B), limits=floor, **NODE_STAGE)).verdict == "pass"


def test_three_nodes_of_another_host_are_their_own_reference():
    changes = scaled("transfer", "gbps", 0.6, *EIGHT[:3]), other_board(*EIGHT[:3])
    assert report(store("run", *changes, nodes=EIGHT, **NODE_STAGE)).verdict == "pass"


def test_a_node_with_other_nics_is_not_expected_to_have_its_neighbours_ports():
    @on(B)
    def two_ports(lines):
        for found in readings(lines, "network"):
            found["ports"][1:] = [found["ports"][1] | {"state": "DOWN"}]

    assert report(store("run", two_ports, other_board(B), level="passive")).verdict == "pass"


@pytest.mark.parametrize(("share", "status"), [(0.55, "error"), (0.8, "error"), (0.88, "warn")])
def test_a_slow_majority_of_an_unknown_model_is_not_the_norm(share, status):
    result = report(store("run", scaled("burn", "tflops", share, A, B, C), UNKNOWN, only="burn"))
    assert (status, "speed.majority-low") in codes(result)
    assert {finding["node"] for finding in result.alarms} == {A, B, C}
    assert hosts("run") == ("", D if status == "error" else ALL)


@pytest.mark.parametrize(
    ("changes", "limits"),
    [
        pytest.param([scaled("burn", "tflops", 1.2, A)], {}, id="the table says that the others are healthy"),
        pytest.param([scaled("burn", "tflops", 1.2, A), UNKNOWN], {"burn_min_tflops": 600}, id="the site does"),
        pytest.param([scaled("burn", "tflops", 1.07, A), UNKNOWN], {}, id="they are only a little faster"),
        pytest.param([made_up_runs.slowed({(A, 0): 1.3, (B, 0): 1.3}), UNKNOWN], {}, id="they are only two"),
    ],
)
def test_a_few_fast_gpus_do_not_condemn_the_rest(changes, limits):
    assert report(store("run", *changes, only="burn", limits=limits)).verdict == "pass"


def test_a_slow_majority_of_rails_is_not_the_norm():
    nodes = made_up_runs.names(20)
    slow = [node for node in nodes if node not in (*nodes[:2], *nodes[10:12])]
    [alarm] = report(store("run", slow_rails(0.8, range(8), *slow), nodes=nodes, only="links")).alarms
    assert (alarm["status"], alarm["code"], alarm["suspects"]) == ("warn", "links.majority-slow", slow)


@pytest.mark.parametrize(("share", "status", "good"), [(0.8, "warn", ALL), (0.6, "warn", ALL), (0.3, "error", "")])
def test_a_rail_that_is_slow_on_every_node_points_to_no_node(share, status, good):
    [alarm] = report(store("run", slow_rails(share, [6]), only="links")).alarms
    assert (alarm["status"], alarm["code"], alarm["parts"]) == (status, "links.rail-slow-everywhere", ["rail:6"])
    assert (alarm["node"], alarm["suspects"]) == (None, [])
    assert hosts("run") == ("", good)


def test_between_only_two_nodes_a_slow_rail_makes_both_suspects():
    [alarm] = report(store("run", slow_rails(0.78, [1]), nodes=(A, B), only="links")).alarms
    assert (alarm["code"], alarm["suspects"]) == ("links.rail-under-others", [A, B])


def test_the_site_can_accept_a_slower_rail():
    assert report(store("run", slow_rails(0.7, [6]), only="links", limits={"rail_min_gbps": 30})).verdict == "pass"


def test_suspects_of_a_warning_stay_good():
    [alarm, *_] = report(store("run", slow_rails(0.65, range(8)), **FABRIC)).alarms
    assert (alarm["status"], bool(alarm["suspects"])) == ("warn", True)
    assert hosts("run") == ("", ALL)


@pytest.mark.parametrize("fields", [{"state": "DOWN"}, {"gbps": 200}])
def test_a_port_is_compared_with_the_nodes_other_ports(fields):
    [alone] = report(store("one", port(3, **fields), nodes=[A], level="passive")).alarms
    assert (alone["status"], alone["code"], alone["node"]) == ("warn", "network.port-under-others", A)
    [everywhere] = report(store("all", port(3, **fields), level="passive")).alarms
    assert (everywhere["code"], everywhere["node"]) == ("network.port-slow-everywhere", None)
    assert everywhere["parts"] == ["port:mlx5_3:1"]


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param([400] * 8 + [200, None], id="storage on the same kind of NIC"),
        pytest.param([400, None] * 4, id="dual ports with one cable each"),
        pytest.param([400] * 4 + [100], id="a NIC for every two GPUs"),
        pytest.param([200, None], id="one NIC"),
    ],
)
def test_ports_that_differ_by_design_are_no_warning(layout):
    @on()
    def lay_out(lines):
        for found in readings(lines, "network"):
            states = ({"gbps": gbps} if gbps else {"state": "DOWN", "gbps": 10} for gbps in layout)
            found["ports"] = [found["ports"][0] | own | {"name": f"mlx5_{at}:1"} for at, own in enumerate(states)]

    assert report(store("run", lay_out, level="passive")).verdict == "pass"


@pytest.mark.parametrize("nodes", [[A], FOUR], ids=len)
def test_all_ports_down_is_a_warning(nodes):
    result = report(store("run", *(port(at, state="DOWN") for at in range(8)), nodes=nodes, level="passive"))
    assert codes(result) == {("warn", "network.all-ports-down")}


@pytest.mark.parametrize(("gpus", "warns"), [(7, True), (6, True), (3, True), (8, False), (4, False), (1, False)])
def test_an_nvswitch_board_that_lacks_a_gpu_warns_with_no_config_and_no_peers(gpus, warns):
    result = report(store("run", nodes=[A], gpus=gpus, only="inventory"))
    assert codes(result) == ({("warn", "inventory.board-incomplete")} if warns else set())


def test_seven_gpus_are_no_warning_for_pcie_cards_or_where_the_site_expects_seven():
    assert not report(store("cards", other_model("NVIDIA L40S"), nodes=[A], gpus=7, only="inventory")).alarms
    assert not report(store("meant", nodes=[A], gpus=7, only="inventory", gpus_per_node=7)).alarms


@pytest.mark.parametrize("model", ["NVIDIA H100 80GB HBM3", "NVIDIA H800"])
@pytest.mark.parametrize(("gbps", "status"), [(5, "fail"), (240, "fail"), (300, "warn")])
def test_on_an_nvswitch_board_every_pair_counts(model, gbps, status):
    slow = copies(lambda *way: way == (6, 1), B, gbps=gbps)
    [alarm] = report(store("run", slow, other_model(model), only="peer-copies")).alarms
    assert (alarm["status"], alarm["code"], alarm["node"]) == (status, "peer-copies.pair-slow", B)
    assert (alarm["gpu"], alarm["parts"]) == (None, ["gpu-pair:1-6"])


def test_a_board_on_which_most_pairs_are_slow_fails():
    slow = copies(lambda source, target: source // 2 != target // 2, gbps=40)
    assert ("fail", "peer-copies.pair-slow") in codes(report(store("run", slow, nodes=[A], only="peer-copies")))


def test_missing_peer_access_on_a_board_is_no_pass():
    [alarm] = report(store("run", copies(lambda *way: set(way) == {2, 3}, B, direct=False), only="peer-copies")).alarms
    assert (alarm["status"], alarm["code"], alarm["parts"]) == ("error", "peer-copies.no-peer-access", ["gpu-pair:2-3"])


@pytest.mark.parametrize("model", ["NVIDIA H100 NVL", "NVIDIA A100 80GB PCIe", "Tesla V100-SXM2-32GB"])
def test_pairs_that_differ_by_design_pass(model):
    unbridged = copies(lambda source, target: source // 2 != target // 2, gbps=20, direct=False)
    assert report(store("run", unbridged, other_model(model), only="peer-copies")).verdict == "pass"


@pytest.mark.parametrize("check", ["train", "all-nodes", "collectives"])
def test_an_nvlink_error_that_nearly_all_ranks_report_makes_suspects(check):
    result = report(store("run", raising(check, NVLINK_ERROR, slots=range(7)), only=check))
    [alarm] = result.having(code="cuda.nvlink-uncorrectable")
    assert (alarm["node"], alarm["suspects"]) == (None, list(FOUR))
    assert hosts("run") == ("", "")


def test_an_nvlink_error_on_one_node_is_that_nodes():
    lost = raising("train", f"DistBackendError: NCCL error, ncclRemoteError. NCCL said: {NCCL_WARNING}", A, C, D)
    assert hosts(store("run", raising("train", NVLINK_ERROR, B), lost, only="train"))[0] == B


def test_ecc_errors_on_two_nodes_are_two_faults():
    ecc = raising("train", "RuntimeError: CUDA error: uncorrectable ECC error encountered", A, B, slots=[2])
    assert hosts(store("run", ecc, only="train"))[0] == "gpu[0001-0002]"


@pytest.mark.parametrize(("count", "slow"), [(8, 4), (8, 5), (16, 12)])
def test_fast_nodes_get_to_meet_each_other_if_the_first_round_is_slow(count, slow):
    nodes = made_up_runs.names(count)
    result = report(store("run", slow_rails(0.75, range(8), *nodes[:slow]), nodes=nodes, only="links"))
    assert {node for f in result.alarms for node in f["suspects"] or [f["node"]]} == set(nodes[:slow])


def test_three_fast_rails_show_that_five_are_slow():
    result = report(store("run", slow_rails(0.76, range(5)), only="links"))
    assert [alarm["parts"] for alarm in result.alarms] == [[f"rail:{rail}"] for rail in range(5)]


def test_most_ports_down_is_a_warning():
    result = report(store("run", *(port(at, state="DOWN") for at in range(7)), nodes=[A], level="passive"))
    assert codes(result) == {("warn", "network.most-ports-down")}


def test_a_power_limit_near_the_default_does_not_take_a_nodes_peers_away():
    @on(B)
    def cap(lines):
        for data in readings(lines, "burn"):
            data["setting"]["card"]["power_limit_w"] = 690

    assert hosts(store("run", cap, scaled("burn", "tflops", 0.84, B), only="burn")) == (B, THREE)


@pytest.mark.parametrize("machine", [[], [other_board(B)]], ids=len)
def test_a_board_with_seven_gpus_fails_among_boards_with_eight(machine):
    @on(B)
    def lose_one(lines):
        for stock in readings(lines, "inventory"):
            del stock["survey"]["gpus"][7], stock["survey"]["bus"][7]
            stock["survey"]["total"] = 7
        for devices in kind(lines, "devices"):
            devices.update(gpus=devices["gpus"][:7], local_size=7)

    assert ("fail", "drift.gpu-missing") in codes(report(store("run", lose_one, *machine, only="inventory,drift")))


@pytest.mark.parametrize(("others", "alarms"), [(1, {("error", "links.slow-with-other-gpus")}), (2, set())])
def test_nodes_with_other_gpus_are_not_blamed_for_slower_rails(others, alarms):
    slower = EIGHT[:others]
    changes = other_model("NVIDIA L40S", *slower), slow_rails(0.8, range(8), *slower)
    assert codes(report(store("run", *changes, nodes=EIGHT[:6], only="links"))) == alarms


def test_two_nodes_of_another_model_that_are_cabled_alike_only_warn():
    result = report(store("run", other_board(A, B), port(7, A, B, state="DOWN"), nodes=EIGHT, level="passive"))
    assert codes(result) == {("warn", "network.port-down")}


def test_a_board_whose_pairs_are_all_slow_warns():
    slow = copies(lambda *way: True, gbps=25)
    assert codes(report(store("run", slow, nodes=[A], only="peer-copies"))) == {("warn", "peer-copies.board-slow")}
