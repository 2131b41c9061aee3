"""A slice of the fleet scorecard, and the cases that it must keep right. benchmarks/fleet.py runs all of it."""

import ast
import itertools
import random
import tempfile
from pathlib import Path

import pytest
from helpers import REPO
from simulator import faults, hardware, network, scorecard, shapes
from simulator.job import Job
from stored_runs import report

from gpu_probe._checks.fabric import size_sweep

LINKS = {"only": "links", "skip": "telemetry"}
QUIET = {"congestion": 0, "link": 0.005}


@pytest.fixture
def run():
    """Runs a job in memory, because the journal syncs every record."""
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        yield lambda cluster, **settings: Job(cluster, Path(tempfile.mkdtemp(dir=scratch)), **settings)


def draw(shape, nodes, seed=0, has_topology=False, **noise):
    cluster = shapes.draw(shape, nodes, seed, gpu_spread=(0.005, 0.005), **noise)
    cluster.has_topology = has_topology
    return cluster


def slowed(cluster, nodes, share=0.75, kind="slow-rails"):
    for at in nodes:
        faults.inject(cluster, kind, cluster.nodes[at], share, local_rank=1)
    return cluster


def codes(job):
    return {(alarm.status, alarm.code) for alarm in job.alarms}


def notes(job):
    return {finding.code for finding in job.report.findings if finding.status == "skip"}


def named(job):
    return sorted({int(node[3:]) - 1 for alarm in job.alarms for node in alarm.named})


def test_the_truth_imports_no_rule_or_limit():
    imported = {
        (path.name, node.module, *(alias.name for alias in node.names))
        for path in (REPO / "tests/support/simulator").glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom) and "gpu_probe" in ast.unparse(node) and path.name != "job.py"
    }
    assert imported == {("network.py", "gpu_probe._checks.fabric", "size_sweep")}


def test_the_report_command_agrees_with_the_simulated_job(run):
    job = run(slowed(draw("hgx", 5), [2]))
    stored = report(job.attempt.folder.path)
    assert [(f["code"], f["node"]) for f in stored.alarms] == [(f.code, f.node) for f in job.alarms] != []


@pytest.mark.parametrize("nodes", [1, 2, 6])
@pytest.mark.parametrize("shape", shapes.SHAPES)
def test_a_healthy_cluster_exits_0(run, shape, nodes):
    job = run(shapes.draw(shape, nodes, 0, congestion=0.05))
    assert [alarm for alarm in job.alarms if alarm.status != "warn"] == []
    assert job.report.verdict in ("pass", "warn")


@pytest.mark.parametrize("kind", faults.KINDS)
def test_a_fault_names_its_node_and_no_other(run, kind):
    cluster = draw("nvl72" if "rack" in kind else "hgx", 4, seed=2)
    for node in cluster.nodes if "rack" in kind else ():
        node.rack = 0
    assert named(run(slowed(cluster, [2], kind=kind))) == [2]


@pytest.mark.parametrize("seed", range(15))
def test_a_drawn_faulty_cluster_has_no_false_pass_and_no_false_blame(seed):
    counts = scorecard.score(scorecard.case("faulty", seed, 8), "/dev/shm").counts
    assert counts["faulty"] > 0
    assert (counts["missed"], counts["healthy bad"]) == (0, 0)


@pytest.mark.parametrize("seed", [1087, 2170, 2378, 2398, 2628, 2708, 3817, 5126, 6112, 6148, 8422, 200059])
def test_hard_draws_blame_no_healthy_node(seed):
    counts = scorecard.score(scorecard.case("faulty", seed), "/dev/shm").counts
    assert (counts["missed"], counts["healthy bad"]) == (0, 0)


@pytest.mark.parametrize("seed", [9000104, 9000462, 9000593])
def test_a_majority_with_slow_host_memory_does_not_become_the_reference(seed):
    assert scorecard.score(scorecard.case("faulty", seed), "/dev/shm").counts["missed"] == 0


def test_perftest_blames_no_node_for_uplinks_that_nccl_has_found():
    counts = scorecard.score(scorecard.case("faulty", 9000000, 8), "/dev/shm").counts
    assert (counts["missed"], counts["healthy bad"], counts["faulty bad"]) == (0, 0, 0)


def test_the_scorecard_counts_a_missed_fault_and_a_false_blame(run):
    job = run(slowed(draw("hgx", 6, **QUIET), [2]), **LINKS)
    job.cluster.faults[:] = [hardware.Fault("slow-rails", "gpu0005", ("links",))]
    counts = scorecard.score_job(scorecard.case("faulty", 0, 6), job).counts
    assert (counts["missed"], counts["healthy bad"]) == (1, 1)


@pytest.mark.parametrize("whole_pairs", [False, True])
def test_congestion_convicts_no_node(run, whole_pairs):
    jobs = (run(draw("hgx", 8, seed, congestion=0.05, congests_whole_pairs=whole_pairs), **LINKS) for seed in range(15))
    assert [job.alarms for job in jobs] == [[]] * 15


def test_a_slow_node_is_confirmed_while_the_others_rest(run):
    job = run(slowed(draw("hgx", 32, **QUIET), [5]), **LINKS)
    assert codes(job) == {("fail", "links.node-faulty")}
    assert [len(past.groups) for past in job.rounds] == [16, 16, 16, 1]


@pytest.mark.parametrize("has_topology", [False, True])
@pytest.mark.parametrize(("nodes", "slow"), [(8, range(4)), (32, range(13)), (16, range(0, 16, 2)), (64, range(32))])
def test_many_slow_nodes_do_not_hide_behind_one_pairing(run, nodes, slow, has_topology):
    job = run(slowed(draw("hgx", nodes, has_topology=has_topology, **QUIET), slow), **LINKS)
    assert (job.report.verdict, named(job)) == ("fail", list(slow))


def test_no_half_of_eight_nodes_hides(run):
    for slow in (sorted(random.Random(seed).sample(range(8), 4)) for seed in range(12)):
        assert named(run(slowed(draw("nvl72", 8, **QUIET), slow), **LINKS)) == slow


def test_sixteen_consecutive_slow_nodes_are_suspects_of_one_cause(run):
    job = run(slowed(draw("hgx", 96), range(40, 56)), **LINKS)
    assert [(alarm.status, alarm.code, len(alarm.suspects)) for alarm in job.alarms] == [
        ("fail", "links.shared-cause", 16)
    ]
    assert set(job.states.values()) == {"pass", "suspect"}


def test_consecutive_nodes_with_different_speeds_each_have_their_own_fault(run):
    cluster = draw("hgx", 24, **QUIET)
    for at, share in enumerate((0.2, 0.4, 0.6, 0.8), 3):
        slowed(cluster, [at], share)
    assert codes(run(cluster, **LINKS)) == {("fail", "links.node-faulty")}


@pytest.mark.parametrize(
    ("share", "limits", "alarm"),
    [
        (0.8, {}, ("warn", "links.uplinks-slow")),
        (0.4, {}, ("error", "links.under-port-rate")),
        (0.2, {}, ("error", "links.under-port-rate")),
        (0.7, {"rail_min_gbytes_per_s": 40}, ("fail", "links.under-port-rate")),
    ],
)
def test_slow_uplinks_between_only_two_switches_are_told(run, share, limits, alarm):
    cluster = draw("hgx", 8, has_topology=True, **QUIET)
    for at, node in enumerate(cluster.nodes):
        node.leaf = at // 4
    faults.damage_leaf(cluster, 1, share, only_uplinks=True)
    assert alarm in codes(run(cluster, limits=limits, **LINKS))


def test_a_link_that_is_10_percent_slow_is_named_within_six_rounds():
    counts = scorecard.score(scorecard.case("slow-link", 0, 100), "/dev/shm").counts
    assert (counts["named"], counts["faulty"], counts["healthy bad"]) == (10, 10, 0)


@pytest.mark.parametrize(
    ("rounds", "share", "alarms"),
    [
        (1, 1, set()),
        (2, 0.5, {("fail", "links.node-faulty")}),
        (2, 0.7, {("error", "links.slow-unconfirmed")}),
        (2, 0.85, {("warn", "links.slow-unconfirmed")}),
    ],
)
def test_a_run_with_few_rounds_keeps_a_fair_verdict(run, rounds, share, alarms):
    job = run(slowed(draw("hgx", 8, **QUIET), [3], share), max_rounds=rounds, **LINKS)
    assert (codes(job), named(job)) == (alarms, [3] * bool(alarms))


def test_a_run_with_one_round_in_which_every_pair_had_a_slow_node_warns(run):
    job = run(slowed(draw("hgx", 8, **QUIET), range(4)), max_rounds=1, **LINKS)
    assert codes(job) == {("warn", "links.under-port-rate")}


def test_rails_that_share_a_port_are_timed_together(run, monkeypatch):
    def fastest_share():
        cluster = draw("pcie-ethernet", 2, **QUIET)
        speeds = [f.value for f in run(cluster, **LINKS).report.findings if f.speed == "Slowest rail"]
        return 8 * max(speeds) / cluster.nodes[0].ports[0].carries

    assert fastest_share() == pytest.approx(1, abs=0.02)
    monkeypatch.setattr(size_sweep, "RAIL_WAIT_SECONDS", 0)
    assert fastest_share() > 1.1


@pytest.mark.parametrize(
    ("variables", "transport", "alarms", "is_noted"),
    [
        ({}, "auto", {("error", "links.sockets-beside-rdma")}, False),
        ({"NCCL_IB_DISABLE": "0"}, "auto", {("error", "links.sockets-beside-rdma")}, False),
        ({"NCCL_IB_DISABLE": "1"}, "auto", set(), True),
        ({"NCCL_NET": "socket"}, "auto", set(), True),
        ({}, "tcp", set(), False),
    ],
)
def test_tcp_beside_a_nic_that_can_do_rdma(run, variables, transport, alarms, is_noted):
    cluster = draw("unused-rdma", 3)
    cluster.variables, cluster.settings = variables, {"fabric": {"transport": transport}}
    job = run(cluster, **LINKS)
    assert (codes(job), "links.rdma-switched-off" in notes(job)) == (alarms, is_noted)


def test_tcp_can_be_declared_after_the_run(run, tmp_path):
    cluster = draw("unused-rdma", 3)
    cluster.variables, cluster.settings = {}, {}
    folder = run(cluster, **LINKS).attempt.folder.path
    (tmp_path / "site.toml").write_text('[fabric]\ntransport = "tcp"\n')
    assert (report(folder).code, report(folder, "--config", tmp_path / "site.toml").code) == (3, 0)


def test_infiniband_that_is_switched_off_warns(run):
    cluster = draw("unused-rdma", 3)
    cluster.variables, cluster.settings = {"NCCL_IB_DISABLE": "1"}, {}
    for port in (port for node in cluster.nodes for port in node.ports if port.kind == "RoCE"):
        port.kind = "InfiniBand"
    assert codes(run(cluster, **LINKS)) == {("warn", "links.rdma-switched-off")}


def test_a_management_port_does_not_set_the_bar(run):
    job = run(slowed(draw("aws-p6", 4, **QUIET), range(4), 0.4), **LINKS)
    assert codes(job) == {("error", "links.under-port-rate")}


@pytest.mark.parametrize(
    ("ports", "alarms"),
    [
        pytest.param([(8, "MT4129", 400), (2, "MT4123", 200)], set(), id="storage of another model"),
        pytest.param([(4, "MT4129", 400), (1, "MT4123", 100)], set(), id="one NIC for two GPUs"),
        pytest.param([(8, "MT4129", 400), (4, "MT4129", 100)], set(), id="management of the same model"),
        pytest.param([(8, "MT4129", 400), (2, "MT4129", 200)], {("warn", "network.spare-ports")}, id="cannot tell"),
        pytest.param([(9, "MT4129", 400), (1, "MT4129", 200)], {("fail", "network.rate-low")}, id="degraded"),
        pytest.param([(7, "MT4129", 400), (1, "MT4123", 200)], {("fail", "network.rate-low")}, id="wrong spare part"),
        pytest.param(
            [(2, "MT4129", 400), (8, "MT4123", 200)], {("fail", "network.rate-low")}, id="only storage is fast"
        ),
    ],
)
def test_port_gbps_holds_the_fabrics_ports_and_not_the_others(run, ports, alarms):
    cluster, models = draw("hgx", 1), [model for count, *model in ports for _ in range(count)]
    cluster.nodes[0].ports = [hardware.Port(f"mlx5_{at}:1", "InfiniBand", *model) for at, model in enumerate(models)]
    assert codes(run(cluster, only="network", limits={"port_gbps": 400})) == alarms


@pytest.mark.parametrize(("slower", "alarms"), [(1, {("warn", "network.other-rate")}), (2, set())])
def test_nodes_with_slower_ports_are_held_to_their_own_rate(run, slower, alarms):
    cluster = draw("roce-bonds", 8, **QUIET)
    for port in (port for node in cluster.nodes[:slower] for port in node.ports):
        port.gbps, port.carries = port.gbps / 2, port.carries / 2
    assert codes(run(cluster, only="network,links", skip="telemetry")) == alarms


def test_a_slow_node_among_those_with_slower_ports_is_named(run):
    cluster = draw("roce-bonds", 9, **QUIET)
    for port in (port for node in cluster.nodes[:4] for port in node.ports):
        port.gbps, port.carries = port.gbps / 2, port.carries / 2
    assert named(run(slowed(cluster, [1]), only="network,links", skip="telemetry")) == [1]


def test_mig_slices_cannot_give_a_tool_that_the_user_requires(run):
    assert codes(run(draw("mig", 1), require="gpu-burn")) == {("error", "run.required-not-run")}


def test_a_speed_with_no_close_reference_and_no_peers_says_so(run):
    cluster = draw("export-models", 1)
    assert "speed.loosely-judged" not in notes(run(cluster, only="burn"))
    del cluster.nodes[0].granted[2:]
    assert "speed.loosely-judged" in notes(run(cluster, only="burn"))


@pytest.mark.parametrize(
    ("spread", "share", "status"),
    [(0.005, 0.97, "warn"), (0.02, 0.94, None), (0.02, 0.88, "fail"), (0.03, 0.87, "fail"), (0.03, 0.895, "warn")],
)
def test_the_warning_line_follows_the_spread_and_a_failure_stays_one(run, spread, share, status):
    cluster = shapes.draw("hgx", 8, 2, gpu_spread=(spread, spread), repeat=0)
    paces = sorted(gpu.pace["compute"] for node in cluster.nodes for gpu in node.gpus)
    cluster.nodes[3].gpus[0].pace["compute"] = share * paces[32]
    assert [(f.status, f.node) for f in run(cluster, only="burn").alarms] == [(status, "gpu0004")] * bool(status)


def test_a_slow_half_of_the_gpus_does_not_widen_the_line(run):
    cluster = draw("unknown-model", 8)
    for gpu in (gpu for node in cluster.nodes[:4] for gpu in node.gpus):
        gpu.pace["compute"] *= 0.8
    job = run(cluster, only="burn")
    assert (job.report.verdict in ("fail", "incomplete"), named(job)) == (True, [0, 1, 2, 3])


def test_two_fast_gpus_of_eight_show_that_six_are_slow(run):
    cluster = draw("pcie-ethernet", 1)
    for gpu in cluster.nodes[0].gpus[:6]:
        gpu.pace["compute"] *= 0.75
    assert [(f.code, f.gpu.index) for f in run(cluster, only="burn").alarms] == [
        ("speed.majority-low", index) for index in range(6)
    ]


@pytest.mark.parametrize(("nodes", "alarm"), [(8, ("warn", "speed.low-in-same-slot")), (4, ("fail", "speed.low"))])
def test_a_slot_that_is_slow_on_every_node_fails_no_node(run, nodes, alarm):
    cluster = draw("pcie-ethernet", 8)
    for node in cluster.nodes[:nodes]:
        node.gpus[6].pace["host-link"] = 0.85
    assert codes(run(cluster, only="transfer")) == {alarm}


@pytest.mark.parametrize(
    ("variables", "transport", "status"),
    [({}, "auto", "fail"), ({}, "tcp", "warn"), ({"NCCL_IB_DISABLE": "1"}, "auto", "warn")],
)
def test_an_rdma_port_that_no_job_uses_fails_no_node(run, variables, transport, status):
    cluster = draw("unused-rdma", 4)
    cluster.variables, cluster.settings = variables, {"fabric": {"transport": transport}}
    cluster.nodes[1].ports[1].state = "DOWN"
    assert (status, "network.port-down") in codes(run(cluster, only="network"))


def test_storage_ports_that_keep_their_rate_do_not_fail_nodes_with_slower_rails(run):
    cluster = draw("hgx", 8)
    for node in cluster.nodes:
        for at, port in enumerate(node.ports[:10]):
            port.kind, port.adapter = "InfiniBand", "MT4129"
            port.gbps = 200 if at < 8 and node in cluster.nodes[:3] else 400
    assert codes(run(cluster, only="network")) == set()


@pytest.mark.parametrize(
    ("paces", "status"),
    [
        pytest.param([0.895, 0.97, 1, 1, 1.03, 1.04], "warn", id="peers that differ"),
        pytest.param([0.895, 1, 1, 1, 1, 1], "fail", id="equal peers"),
        pytest.param([0.85, 0.91, 1, 1, 1.07, 1.09], "fail", id="no spread excuses it"),
    ],
)
def test_the_median_of_a_few_peers_is_as_exact_as_they_are_alike(run, paces, status):
    cluster = draw("hgx", 1, repeat=0)
    del cluster.nodes[0].granted[len(paces) :]
    for gpu, pace in zip(cluster.nodes[0].granted, paces, strict=True):
        gpu.pace["compute"] = pace
    assert {f.status for f in run(cluster, only="burn").alarms if f.gpu.index == 0} == {status}


@pytest.mark.parametrize("kind", ["slow-rail", "slow-rails"])
@pytest.mark.parametrize(
    ("share", "alarms"),
    [
        (1, set()),
        (0.9, {("warn", "links.node-or-uplink-slow")}),
        (0.8, {("warn", "links.node-or-uplink-slow")}),
        (0.4, {("error", "links.node-or-uplink-slow")}),
        (0.2, {("fail", "links.node-faulty")}),
    ],
)
def test_a_slow_node_that_is_alone_on_one_of_two_switches_is_named(run, kind, share, alarms):
    cluster = draw("hgx", 4, has_topology=True, **QUIET)
    for at, node in enumerate(cluster.nodes):
        node.leaf = int(at == 3)
    job = run(slowed(cluster, [3], share, kind), **LINKS)
    assert codes(job) == alarms
    assert named(job) == [3] * bool(alarms)


def test_a_floor_accepts_the_slower_uplink_of_a_node_that_is_alone_on_its_switch(run):
    cluster = draw("hgx", 4, has_topology=True, **QUIET)
    for at, node in enumerate(cluster.nodes):
        node.leaf = int(at == 3)
    faults.damage_leaf(cluster, 1, 0.8, only_uplinks=True)
    assert run(cluster, limits={"rail_min_gbytes_per_s": 30}, **LINKS).alarms == []


def with_slower_ports(cluster, nodes):
    for port in (port for at in nodes for port in cluster.nodes[at].ports):
        port.gbps, port.carries = port.gbps / 2, port.carries / 2
    return cluster


@pytest.mark.parametrize("share", [0.3, 0.49, 0.75])
@pytest.mark.parametrize(("nodes", "per_leaf"), [(4, 2), (8, 4)])
def test_a_node_whose_peers_are_all_behind_a_slow_uplink_does_not_fail(run, nodes, per_leaf, share):
    cluster = with_slower_ports(draw("hgx", nodes, **QUIET), range(per_leaf - 1))
    for at, node in enumerate(cluster.nodes):
        node.leaf = at // per_leaf
    faults.damage_leaf(cluster, 1, share, only_uplinks=True)
    job = run(cluster, **LINKS)
    assert "links.undecided" in {code for _, code in codes(job)}
    assert "bad" not in job.states.values()


@pytest.mark.parametrize("share", [0.3, 0.49, 0.75])
def test_a_slow_node_still_fails_beside_nodes_of_another_kind(run, share):
    job = run(slowed(with_slower_ports(draw("hgx", 8, **QUIET), range(3)), [3], share), **LINKS)
    assert [node for node, state in job.states.items() if state == "bad"] == ["gpu0004"]


def congest(monkeypatch, shares):
    """`shares` says, for the name of a node, what congestion leaves of each of its first trials."""
    rails, left = network.rails, {node: iter(own) for node, own in shares.items()}

    def congested(cluster, one, other, over_nvlink=False):
        share = min(next(left.get(node.name, iter(())), 1) for node in (one, other))
        return [rail._replace(pace=share * rail.pace) for rail in rails(cluster, one, other, over_nvlink)]

    monkeypatch.setattr(network, "rails", congested)


@pytest.mark.parametrize("shape", ["pcie-ethernet", "roce-bonds"])
def test_congestion_on_the_only_fast_pair_does_not_hide_a_slow_node(run, monkeypatch, shape):
    cluster = draw(shape, 3, **QUIET)
    for port in (port for node in cluster.nodes for port in node.ports):
        # Neither TCP nor a bond that shows half of its rate has to come near the rate.
        port.gbps, port.carries = (100, 11.5) if shape == "pcie-ethernet" else (200, 46.5)
    congest(monkeypatch, {"gpu0001": [0.75]})
    assert named(run(slowed(cluster, [2]), **LINKS)) == [2]


def test_a_rail_that_was_also_good_is_no_error_when_the_trials_run_out(run, monkeypatch):
    congest(monkeypatch, {"gpu0004": [0.7, 1, 0.6, 0.7, 0.6]})
    job = run(draw("hgx", 8, **QUIET), max_rounds=5, **LINKS)
    assert codes(job) == {("warn", "links.slow-unconfirmed")}


def test_no_node_behind_a_slow_uplink_passes_because_it_met_only_its_neighbours():
    counts = scorecard.score(scorecard.case("faulty", 8742, 9), "/dev/shm").counts
    assert (counts["faulty"], counts["faulty pass"]) == (4, 0)


@pytest.mark.parametrize("seed", [1367, 1499, 1559, 3091, 3144, 3166])
def test_a_slow_link_among_four_nodes_does_not_become_its_own_reference(seed):
    assert scorecard.score(scorecard.case("slow-link", seed, 4), "/dev/shm").counts["named"] == 1


@pytest.mark.parametrize(("seed", "nodes"), [(20131, 4), (20311, 4), (20188, 9)])
def test_one_congested_trial_does_not_turn_a_slow_uplink_into_a_bad_node(seed, nodes):
    counts = scorecard.score(scorecard.case("faulty", seed, nodes), "/dev/shm").counts
    assert (counts["missed"], counts["healthy bad"]) == (0, 0)


@pytest.mark.parametrize("names_ports", [True, False])
@pytest.mark.parametrize(("granted", "seed"), [(2, 0), (3, 1), (4, 2)])
@pytest.mark.parametrize("slow", [[], [5]])
def test_any_gpus_of_nodes_with_one_nic_for_two_are_judged_by_their_share(run, names_ports, granted, seed, slow):
    cluster = draw("hgx", 8, seed, **QUIET)
    cluster.network = "IB" if names_ports else "Libfabric"
    for node in cluster.nodes:
        for gpu in node.gpus[1::2]:
            node.ports.remove(gpu.ports[0])
            gpu.ports = node.gpus[gpu.position - 1].ports
        node.leaf, node.granted = 0, sorted(cluster.chance.sample(node.gpus, granted), key=lambda gpu: gpu.position)
    job = run(slowed(cluster, slow, 0.3), **LINKS)
    assert set(slow) <= set(named(job))
    assert {node for node, state in job.states.items() if state == "bad"} <= {cluster.nodes[at].name for at in slow}
    assert bool(job.alarms) == bool(slow)


@pytest.mark.parametrize(
    ("nodes", "alarm"), [([1], ("fail", "links.node-faulty")), ([1, 6], ("warn", "links.slower-port"))]
)
def test_a_single_port_at_a_lower_rate_fails_only_if_no_other_node_has_that_rate(run, nodes, alarm):
    cluster = draw("pcie-ethernet", 8, **QUIET)
    for port in (cluster.nodes[at].gpus[0].ports[0] for at in nodes):
        port.gbps, port.carries = port.gbps / 4, port.carries / 4
    job = run(cluster, **LINKS)
    assert codes(job) == {alarm}
    assert named(job) == nodes


def test_one_gpus_nvlink_that_is_slow_in_a_whole_rack_is_reported(run):
    cluster = draw("nvl72", 8, **QUIET)
    for node in cluster.nodes:
        node.rack = 0
    job = run(slowed(cluster, range(8), 0.6, "slow-rack-nvlink"), **LINKS)
    [alarm] = job.alarms
    assert (alarm.code, alarm.transport, alarm.parts) == ("links.rail-slow-everywhere", "nvlink", ("rail:1",))


def test_two_nodes_with_most_ports_at_half_their_rate_do_not_hide_each_other(run):
    cluster = draw("hgx", 8, **QUIET)
    for at, rail in itertools.product((2, 5), range(6)):
        faults.inject(cluster, "port-at-half-rate", cluster.nodes[at], local_rank=rail)
    job = run(cluster, **LINKS)
    assert codes(job) == {("warn", "links.slower-port")}
    assert named(job) == [2, 5]
