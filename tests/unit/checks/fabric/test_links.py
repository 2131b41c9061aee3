"""What the rounds and the judge make of made-up fabrics: rails, paths, switches, ports and NCCL's fallbacks."""

import itertools

import pytest
from simulated_fabric import WRONG, Fabric, by_infiniband, timed

from gpu_probe._model.records import Nic
from gpu_probe._model.traffic import Route
from gpu_probe._parsers import nccl_log


def healthy(ends, rail, purpose):
    return 48


def with_bad(bad, result):
    return lambda ends, rail, purpose: result if bad <= ends else 48


def purposes(fabric):
    return [each.purpose for each in fabric.rounds]


def test_a_healthy_fabric_takes_two_rounds_of_pairs_and_says_what_it_left():
    fabric = Fabric(64, healthy).run()
    assert (fabric.report.verdict, purposes(fabric)) == ("pass", ["adapters", "adapters", "all"])
    assert [each.limit for each in fabric.having(speed="Slowest rail", status="pass")] == [43.2] * 64
    assert fabric.having(unit="% of pairs")[0].message == "64 of 2,016 pairs of nodes were tested over NICs (3.1%)."
    assert "through mlx5_0:1, reaches 96% of its port's rate" in fabric.having(speed="Rail by its port")[0].message


@pytest.mark.parametrize("nodes", [3, 4, 5, 64])
@pytest.mark.parametrize(("result", "says"), [(20, "58% below"), (None, "did not work"), (WRONG, "Wrong values")])
def test_a_bad_node_is_named_and_left_out_of_the_group_of_all(nodes, result, says):
    fabric = Fabric(nodes, with_bad({"n1"}, result)).run()
    assert (fabric.named, says in fabric.alarms[0].message, fabric.alarms[0].gpu) == ([("fail", "n1")], True, None)
    assert purposes(fabric).count("adapters") <= 3 + (nodes == 5)  # One of five rests in each round, and needs two.
    assert {*fabric.rounds[-1].groups[0].nodes} == {*fabric.records} - {"n1"}


def test_two_bad_nodes_of_four_do_not_pass_by_meeting_a_good_one_each():
    fabric = Fabric(4, lambda ends, rail, purpose: 40 if ends & {"n0", "n1"} else 48).run()
    assert fabric.named == [("fail", "n0"), ("fail", "n1")]


def test_a_node_a_little_under_its_peers_warns():
    assert Fabric(16, with_bad({"n3"}, 44.5)).run().named == [("warn", "n3")]


def test_one_bad_rail_names_its_gpu_and_port():
    fabric = Fabric(8, lambda ends, rail, purpose: 24 if rail == 2 and "n5" in ends else 48, rails=4).run()
    [alarm] = fabric.alarms
    assert (alarm.node, alarm.gpu.index, alarm.value, alarm.limit) == ("n5", 2, 24, 43.2)
    assert "its link on rail 2 (mlx5_2:1) ran at 24 GB/s" in alarm.message


@pytest.mark.parametrize(("result", "status"), [(None, "fail"), (WRONG, "fail"), (10, "fail"), (40, "warn")])
def test_deep_finds_a_bad_path_between_two_good_nodes(result, status):
    fabric = Fabric(10, with_bad({"n2", "n9"}, result), level="deep").run()
    assert (fabric.named, fabric.having(unit="% of pairs")[0].value) == ([(status, ["n2", "n9"])], 100)


def test_a_sweep_that_runs_out_of_time_says_what_it_covered():
    [coverage] = Fabric(16, healthy, level="deep").run(sweeps=2).having(unit="% of pairs")
    assert (coverage.status, 25 < coverage.value <= 34, "pairs_budget" in coverage.action) == ("skip", True, True)


def test_when_all_together_stall_the_pair_is_looked_for_and_the_others_try_again():
    fabric = Fabric(10, with_bad({"n2", "n9"}, None)).run()
    assert (fabric.named, purposes(fabric).count("all")) == ([("fail", ["n2", "n9"])], 2)
    assert len(fabric.having(check="all-nodes", status="pass", speed=None)) == 8


def test_a_stall_of_all_that_stays_unexplained_is_no_pass():
    fabric = Fabric(10, with_bad({"n2", "n9"}, None)).run(sweeps=0)
    assert (fabric.report.verdict, len(fabric.alarms[0].suspects)) == ("incomplete", 10)


@pytest.mark.parametrize(
    ("once", "named"), [(20, []), (None, [("warn", ["n0", "n4"])]), (WRONG, [("fail", ["n0", "n4"])])]
)
def test_what_happens_once_is_forgiven_only_if_it_was_slowness(once, named):
    results = [once]
    link = lambda ends, rail, purpose: results.pop() if results and ends == {"n0", "n4"} else 48  # noqa: E731
    assert Fabric(8, link).run().named == named


@pytest.mark.parametrize(("result", "status"), [(None, "error"), (WRONG, "fail"), (20, "error")])
def test_two_nodes_give_suspects(result, status):
    fabric = Fabric(2, with_bad({"n1"}, result), rails=1).run()
    assert fabric.named == [(status, ["n0", "n1"])]


def leaf(node):
    return f"leaf{int(node[1:]) // 4}"


@pytest.mark.parametrize("leaves", [3, 8])
@pytest.mark.parametrize("only_uplinks", [False, True])
def test_a_bad_switch_is_named_and_its_nodes_are_suspects(leaves, only_uplinks):
    def link(ends, rail, purpose):
        switches = {*map(leaf, ends)}
        return 20 if "leaf1" in switches and (len(switches) > 1 or not only_uplinks) else 48

    fabric = Fabric(4 * leaves, link, about=lambda node: {"switch": leaf(node)}).run()
    assert (fabric.named, fabric.alarms[0].message[:12]) == ([("fail", ["n4", "n5", "n6", "n7"])], "Switch leaf1")


def test_a_bad_node_under_a_good_switch_is_still_the_node():
    fabric = Fabric(16, with_bad({"n5"}, 20), about=lambda node: {"switch": leaf(node)}).run()
    assert fabric.named == [("fail", "n5")]


def test_nodes_of_another_kind_are_held_against_their_own():
    old = {"n0", "n1", "n2", "n9"}

    def about(node):
        kind = "EFA" if node == "n9" else "RoCE" if node in old else "InfiniBand"
        return {"hardware": kind, "adapters": tuple(Nic(f"mlx5_{rail}:1", kind, 400) for rail in range(2))}

    assert Fabric(10, lambda ends, rail, purpose: 38 if ends & old else 48, about=about).run().named == []


@pytest.mark.parametrize(("gbps", "verdict"), [(24, "incomplete"), (30, "warn"), (36, "pass")])
def test_a_fabric_that_is_slow_everywhere_does_not_pass_by_its_peers(gbps, verdict):
    fabric = Fabric(8, lambda ends, rail, purpose: gbps).run()
    assert fabric.report.verdict == verdict
    assert [f"mlx5_{rail}:1" in alarm.message for rail, alarm in enumerate(fabric.alarms)] == [True, True] * (gbps < 36)


def test_the_sites_floor_takes_the_ports_place():
    def verdict(floor):
        return Fabric(8, lambda ends, rail, purpose: 20, limits={"rail_min_gbps": floor}).run().report.verdict

    assert (verdict(19), verdict(21)) == ("pass", "fail")


@pytest.mark.parametrize(
    ("floor", "others_gbps", "missed"),
    [(45, 400, None), (49, 400, 49), (100, 400, 100), (45, 200, None), (24.5, 200, None)],
)
def test_a_groups_floor_holds_unless_the_partners_ports_are_too_slow_for_it(floor, others_gbps, missed):
    def about(node):
        return {
            "adapters": tuple(Nic(f"mlx5_{n}:1", "InfiniBand", 400 if node == "n0" else others_gbps) for n in (0, 1))
        }

    groups = [{"nodes": "n0", "limits": {"rail_min_gbps": floor}}]
    fabric = Fabric(2, lambda ends, rail, purpose: 0.96 * others_gbps / 8, about=about, groups=groups).run()
    assert {alarm.limit for alarm in fabric.alarms if alarm.code == "links.under-port-rate"} == {missed} - {None}


def test_a_trial_with_a_slower_partner_does_not_hide_a_missed_floor():
    def about(node):
        return {"adapters": tuple(Nic(f"mlx5_{n}:1", "InfiniBand", 400 if node < "n2" else 200) for n in (0, 1))}

    def link(ends, rail, purpose):
        return 22 if ends == {"n0", "n1"} else 23 if "n0" in ends else 24

    groups = [{"nodes": "n0", "limits": {"rail_min_gbps": 24}}]
    alarms = Fabric(4, link, about=about, level="deep", groups=groups).run().alarms
    assert {(alarm.code, alarm.limit) for alarm in alarms if alarm.status == "fail"} == {("links.under-port-rate", 24)}


@pytest.mark.parametrize(("ports", "verdict"), [(1, "pass"), (4, "warn")])
def test_rails_that_share_a_port_are_held_against_their_share_but_idle_ports_are_told(ports, verdict):
    fabric = Fabric(
        4,
        lambda ends, rail, purpose: 12,
        rails=4,
        about=lambda node: {"adapters": tuple(Nic(f"mlx5_{n}:1", "InfiniBand", 400) for n in range(ports))},
        route=lambda node, rail, purpose: by_infiniband(node, 0, purpose),
    )
    assert fabric.run().report.verdict == verdict


def test_a_port_whose_name_sysfs_lacks_is_still_held_against_a_rate():
    unknown = Route(network="IB", ports=("other:1",), gpudirect=True)
    assert Fabric(4, lambda *_: 5, route=lambda *_: unknown).run().report.verdict == "incomplete"


def test_a_warning_about_a_path_does_not_excuse_rails_under_half():
    slower = [{"n0", "n1"}, {"n2", "n3"}]
    assert Fabric(4, lambda ends, *_: 18 if ends in slower else 22).run().report.verdict == "incomplete"


def in_tiers(beyond):
    return lambda ends, rail, purpose: 48 if len({*map(leaf, ends)}) == 1 else beyond


@pytest.mark.parametrize("level", ["standard", "deep"])
@pytest.mark.parametrize("nodes", [5, 6, 7, 8, 16])
def test_a_network_that_is_slower_across_switches_passes_where_slurm_gives_them(nodes, level):
    fabric = Fabric(nodes, in_tiers(42), about=lambda node: {"switch": leaf(node)}, level=level).run()
    # The fifth node is alone on its switch, so its own link could be the slow part.
    lone = [("warn", "links.node-or-uplink-slow", "n4")] * (nodes == 5)
    assert [(alarm.status, alarm.code, alarm.node) for alarm in fabric.alarms] == lone


@pytest.mark.parametrize("level", ["standard", "deep"])
@pytest.mark.parametrize("nodes", [7, 8, 16])
@pytest.mark.parametrize(("beyond", "limits"), [(42, {}), (23, {"rail_min_gbps": 20})])
def test_and_at_most_warns_where_it_does_not(nodes, level, beyond, limits):
    assert Fabric(nodes, in_tiers(beyond), level=level, limits=limits).run().report.verdict in ("pass", "warn")


def test_a_bad_node_is_still_named_in_such_a_network():
    link = lambda ends, *more: 15 if "n5" in ends else in_tiers(42)(ends, *more)  # noqa: E731
    assert [named for named in Fabric(16, link, level="deep").run().named if named[0] != "warn"] == [("fail", "n5")]


def test_wrong_values_between_all_nodes_point_to_the_software():
    [alarm] = Fabric(8, lambda *_: WRONG).run().alarms
    assert (alarm.status, "software" in alarm.message) == ("error", True)


def test_nvlink_between_nodes_that_is_slow_everywhere_warns():
    fabric = Fabric(4, healthy, about=racks)
    for node in fabric.records:
        fabric.read(node, "node-bandwidth", 0, None, timed(600))
    assert {(alarm.status, alarm.speed) for alarm in fabric.run().alarms} == {("warn", "NVLink between nodes")}


@pytest.mark.parametrize(("gbps", "verdict"), [(45, "pass"), (20, "incomplete")])
def test_efa_ports_that_nccl_does_not_name_add_up(gbps, verdict):
    adapters = tuple(Nic(f"rdmap{number}:1", "EFA", 100) for number in range(8))
    fabric = Fabric(
        4,
        lambda ends, rail, purpose: gbps,
        about=lambda node: {"adapters": adapters},
        route=lambda node, rail, purpose: Route(network="AWS Libfabric", gpudirect=True),
    )
    assert fabric.run().report.verdict == verdict


def falling_back(nodes, route):
    return lambda node, rail, purpose: route if node in nodes else by_infiniband(node, rail, purpose)


def test_sockets_beside_an_active_port_are_an_error_with_the_cure():
    sockets = falling_back({"n0", "n1", "n2", "n3"}, Route(network="Socket", ports=("eth0",), gpudirect=False))
    fabric = Fabric(4, healthy, route=sockets).run()
    assert fabric.named == [("error", f"n{number}") for number in range(4)]
    assert fabric.alarms[0].message == "NCCL used TCP sockets although the InfiniBand port mlx5_0:1 is active."
    assert "NCCL_IB_DISABLE" in fabric.alarms[0].action


@pytest.mark.parametrize(("named", "verdict"), [([], "warn"), (["mlx5_0"], "pass")])
def test_an_idle_port_that_the_site_does_not_name_is_not_the_fabrics(named, verdict):
    def by_one_port(node, rail, purpose):
        return by_infiniband(node, 0, purpose)

    fabric = Fabric(4, lambda *_: 12, rails=4, route=by_one_port, limits={"ports": named})
    assert fabric.run().report.verdict == verdict


@pytest.mark.parametrize(
    ("route", "result", "says"),
    [(Route(network="Socket"), None, "TCP sockets"), (Route(network="IB", gpudirect=False), 15, "GPUDirect")],
)
def test_a_node_on_which_nccl_fell_back_is_named_with_the_cause_and_its_hardware_is_not_blamed(route, result, says):
    fabric = Fabric(8, with_bad({"n3"}, result), route=falling_back({"n3"}, route)).run()
    assert (fabric.named, says in fabric.alarms[0].message) == ([("error", "n3")], True)


def racks(node):
    return {"nvlink_domain": f"rack{int(node[1:]) // 4}"}


@pytest.mark.parametrize(("path", "says"), [("adapters", "its link"), ("nvlink", "its NVLink")])
def test_an_nvlink_domain_is_a_class_of_its_own(path, says):
    def link(ends, rail, purpose):
        assert purpose == "adapters" or len({racks(node)["nvlink_domain"] for node in ends}) == 1
        return (48 if purpose == "adapters" else 600) / (2 if "n6" in ends and purpose == path else 1)

    fabric = Fabric(8, link, about=racks).run()
    assert (fabric.named, says in fabric.alarms[0].message) == ([("fail", "n6")], True)


def test_an_nvlink_domain_that_nccl_does_not_use_is_told():
    fabric = Fabric(4, healthy, about=racks, route=lambda node, rail, _: by_infiniband(node, rail, "adapters")).run()
    assert (fabric.report.verdict, "nvidia-imex" in fabric.alarms[0].action) == ("incomplete", True)


@pytest.mark.parametrize(("settings", "about"), [({"device": "cpu"}, {"timed": False}), ({}, {"timed": False})])
def test_with_gloo_only_a_quarter_fails_and_on_shared_gpus_no_speed_does(settings, about):
    def named(gbps):
        return Fabric(4, with_bad({"n1"}, gbps), about=lambda node: about, **settings).run().named

    assert (named(13), named(11)) == ([], [("fail", "n1")] * bool(settings))


def test_all_together_far_under_their_links_warn_and_under_the_sites_floor_fail():
    assert Fabric(4, healthy, rails=1, across=10).run().report.verdict == "warn"
    assert Fabric(4, healthy, across=80, limits={"all_nodes_min_busbw": 90}).run().report.verdict == "fail"


def log(*lines):
    return "".join(f"n1:7:9 [0] NCCL INFO {line}\n" for line in lines)


TWO_PORTS = "NET/IB : Using [0]mlx5_0:1/IB [1]mlx5_3:1/IB [RO]; OOB ib0:10.0.0.1<0>"
SENT = "Channel 00/0 : 0[0] -> 1[0] [send] via NET/"


@pytest.mark.parametrize(
    ("lines", "route"),
    [
        (
            [TWO_PORTS, "Using network IB", f"{SENT}IB/1/GDRDMA"],
            Route(network="IB", ports=("mlx5_3:1",), gpudirect=True),
        ),
        (
            ["NET/IB : Using [0]mlx5_0_dma:1/IB", f"{SENT}IB/0"],
            Route(network="IB", ports=("mlx5_0:1",), gpudirect=False),
        ),
        ([TWO_PORTS, f"{SENT}IBext_v8/0"], Route(network="IBext_v8", ports=("mlx5_0:1",), gpudirect=False)),
        (
            [
                "NET/IB : Using [0]={[0] a:1/RoCE, [1] a:2/RoCE} [1]={[2] b:1/RoCE, [3] b:2/RoCE}",
                f"{SENT}IB/1(3)/GDRDMA",
            ],
            Route(network="IB", ports=("b:1", "b:2"), gpudirect=True),
        ),
        (
            [
                TWO_PORTS,
                "NET/IB : Made virtual device [2] name=mlx5_0+mlx5_3 speed=4 ndevs=2",
                f"{SENT}IB/2/GDRDMA(PCI)",
            ],
            Route(network="IB", ports=("mlx5_0:1", "mlx5_3:1"), gpudirect=True),
        ),
        (
            [TWO_PORTS, "NET/Socket : Using [0]eth0:10.0.0.1<0>", f"{SENT}Socket/0"],
            Route(network="Socket", ports=("eth0",), gpudirect=False),
        ),
        (
            ["Using network AWS Libfabric", f"{SENT}AWS Libfabric/3/GDRDMA"],
            Route(network="AWS Libfabric", gpudirect=True),
        ),
        (
            ["Channel 00 : 0[0] -> 1[1] via SHM/direct/direct", "2 coll channels, 0 nvls channels, 2 p2p channels"],
            Route(through_host=True, nvls=False),
        ),
        (["2 coll channels, 0 nvls channels", "24 coll channels, 16 nvls channels"], Route(nvls=True)),
    ],
)
def test_the_route_in_nccls_log(lines, route):
    assert nccl_log.route(log(*lines)) == route


def leaf_of(node, size):
    return f"leaf{int(node[1:]) // size}"


def capped(size, across, slow=(), gbps=0):
    """A pair is as fast as its narrowest part: a slow node, or the uplinks."""

    def link(ends, rail, purpose):
        return min(gbps if ends & {*slow} else 48, 48 if len({leaf_of(end, size) for end in ends}) == 1 else across)

    return link


@pytest.mark.parametrize(("nodes", "size"), [(64, 16), (15, 5)])
@pytest.mark.parametrize("slow", ["n0", "n4", "n9"])
def test_oversubscribed_uplinks_do_not_hide_a_slow_node(nodes, size, slow):
    link, about = capped(size, 24, [slow], 29), lambda node: {"switch": leaf_of(node, size)}
    assert Fabric(nodes, link, about=about, limits={"rail_min_gbps": 20}).run().named == [("fail", slow)]


@pytest.mark.parametrize("across", [12, 24, 42])
@pytest.mark.parametrize(("nodes", "size"), [(24, 8), (32, 8), (17, 4)])
def test_tiers_that_slurm_does_not_know_make_no_node_bad(nodes, size, across):
    assert [f for f in Fabric(nodes, capped(size, across)).run().alarms if f.node and f.status == "fail"] == []


@pytest.mark.parametrize("count", [2, 3])
def test_slow_neighbours_that_are_fast_with_each_other_share_an_uplink(count):
    behind = {f"n{number}" for number in range(count)}
    [alarm] = Fabric(24, lambda ends, *_: 36 if len(ends & behind) == 1 else 48).run().alarms
    assert (alarm.code, set(alarm.suspects)) == ("links.shared-cause", behind)


def test_a_switch_that_reaches_the_sites_floor_only_warns():
    def link(ends, rail, purpose):
        return 40 if len({*map(leaf, ends)}) > 1 and "leaf1" in map(leaf, ends) else 48

    fabric = Fabric(16, link, about=lambda node: {"switch": leaf(node)}, limits={"rail_min_gbps": 30}).run()
    assert fabric.named == [("warn", ["n4", "n5", "n6", "n7"])]


def test_a_node_that_is_far_too_slow_at_times_is_told():
    speeds = itertools.cycle([14, 48, 48])
    [alarm] = Fabric(16, lambda ends, *_: next(speeds) if "n2" in ends else 48, rails=1, level="deep").run().alarms
    assert (alarm.status, alarm.code, alarm.node) == ("warn", "links.node-intermittent", "n2")


def test_a_small_run_far_under_its_ports_rate_looks_for_two_fast_nodes():
    slow = [f"n{number}" for number in range(6)]
    assert Fabric(8, capped(8, 48, slow, 36)).run().named == [("fail", slow)]
