"""The fabric stage in the batch job, on real Slurm with 4 to 8 nodes and real network faults."""

import statistics

import pytest
from helpers import announced_pids, judged, records, run, wait_for

pytestmark = pytest.mark.slurm

FABRIC = "--device cpu --ranks 1 --only collectives,links,all-nodes,parallel-groups --distributed-timeout-minutes 0.25"


def on_both_sizes(in_ci):
    sizes = [pytest.param(size, marks=() if size == in_ci else pytest.mark.long) for size in (4, 5)]
    return pytest.mark.parametrize("cluster", sizes, indirect=True)


def submit(cluster, more=""):
    return cluster.submit(f"--nodes={cluster.size}", "--gres=gpu:1", PROBE_ARGS=f"{FABRIC} {more}")


def assert_named_alone(job, cluster, code, *nodes):
    """The others are cleared, and go on to work as one group."""
    assert (job.wait().codes, job.named) == ((code, code, 0), list(nodes))
    result = job.result
    assert result.alarms == result.problems, result
    others = [f"node{number}" for number in range(1, cluster.size + 1) if f"node{number}" not in nodes]
    for check in ("links", "all-nodes"):
        assert sorted({f["node"] for f in result.having(check=check, status="pass") if f["node"]}) == others
    return result.problems


def throttle(cluster, node):
    cluster.manage("exec", node, "sh", "-c", "tc qdisc add dev eth0 root tbf rate 20mbit burst 32kb latency 400ms")


def rounds_of_pairs(job):
    return len({turn["round"] for turn in records(job.folder, "turn") if turn["purpose"] == "adapters"})


@pytest.mark.long
@pytest.mark.parametrize("repeat", range(5))
@pytest.mark.parametrize("cluster", [4, 5, 8], indirect=True)
def test_a_healthy_cluster_passes(cluster, repeat):
    job = cluster.submit(f"--nodes={cluster.size}", "--gres=gpu:1", PROBE_ARGS="--device cpu --only fabric")
    assert assert_named_alone(job, cluster, 0) == []


@on_both_sizes(in_ci=5)
def test_a_throttled_node_is_measured_and_named_in_a_few_rounds(cluster):
    throttle(cluster, "node2")
    [problem] = assert_named_alone(job := submit(cluster), cluster, 1, "node2")
    assert (problem["node"], problem["value"]) == ("node2", pytest.approx(0.0025, rel=0.5))
    assert rounds_of_pairs(job) <= 3 + cluster.size % 2  # A node that rested needs its second partner.
    assert "FAIL: do not train on node2." in job.log


@pytest.mark.long
@pytest.mark.parametrize("cluster", [8], indirect=True)
def test_the_first_four_of_eight_nodes_are_throttled(cluster):
    for node in (slow := [f"node{number}" for number in range(1, 5)]):
        throttle(cluster, node)
    [problem] = assert_named_alone(submit(cluster), cluster, 1, *slow)
    assert problem["code"] == "links.shared-cause"


@pytest.mark.long
@pytest.mark.parametrize("cluster", [2], indirect=True)
def test_rails_that_share_a_slow_nic_share_its_bandwidth(cluster):
    for node in ("node1", "node2"):
        throttle(cluster, node)
    job = submit(cluster, "--ranks 4").wait()
    assert job.codes == (0, 0, 0)
    tops = [
        r["data"]["timings"][-2:]
        for r in records(job.folder, "reading")
        if r["check"] == "links" and "timings" in r["data"]
    ]
    assert statistics.mean(size / seconds for top in tops for size, seconds in top) == pytest.approx(
        20e6 / 8 / 4, rel=0.25
    )


def cut(cluster, node, other):
    chain = "add table inet f; add chain inet f i { type filter hook input priority 0; }"
    cluster.manage("exec", f"node{node}", "nft", f"{chain}; add rule inet f i ip saddr 10.77.0.{other} drop")


@on_both_sizes(in_ci=4)
def test_a_cut_pair_is_found_under_deep_and_both_ends_are_only_suspects(cluster):
    cut(cluster, 3, 4)
    job = submit(cluster, "--level deep --duration 6 --only fabric-load")
    [problem] = assert_named_alone(job, cluster, 1, "node3", "node4")
    assert (problem["node"], "between these nodes did not work" in problem["message"]) == (None, True)
    assert job.result.having(check="links", node=None, unit="% of pairs")[0]["value"] == 100
    assert len(job.result.having(check="fabric-load", status="pass")) == cluster.size - 2


@pytest.mark.long
@pytest.mark.parametrize("cluster", [5], indirect=True)
@pytest.mark.parametrize("pair", [(2, 3), (4, 5), (3, 5)])
def test_below_deep_a_cut_pair_that_stalls_all_is_looked_for(cluster, pair):
    cut(cluster, *pair)
    assert_named_alone(submit(cluster), cluster, 1, *(f"node{end}" for end in pair))


@pytest.mark.parametrize(
    ("cluster", "harm", "node"),
    [
        pytest.param(size, harm, node, marks=() if size == 4 and node == "node1" else pytest.mark.long)
        for harm, node in (("KILL", "node3"), ("STOP", "node2"), ("KILL", "node1"))
        for size in (4, 5)
    ],
    indirect=["cluster"],
)
def test_a_task_that_is_killed_or_stopped_amid_a_round_stops_nobody_else(cluster, fault, harm, node):
    marker = fault(f"fabric-pause@{node}")
    job = submit(cluster)
    _, nursery = announced_pids(marker)
    cluster.manage("exec", node, "bash", "-c", f"kill -{harm} $(cut -d' ' -f4 /proc/{nursery}/stat)")
    [problem] = assert_named_alone(job, cluster, 3, node)
    assert problem["message"] == "The node stopped reporting during links."


@on_both_sizes(in_ci=4)
def test_a_rank_that_corrupts_what_it_sends_is_named_and_each_task_exits_for_its_node(cluster, fault):
    fault("fabric-corrupt@node4")
    task = f"gpu-probe fabric {FABRIC} --out run >/dev/null; echo $SLURMD_NODENAME $?"
    codes = dict(map(str.split, run("srun", f"-N{cluster.size}", "bash", "-c", task).stdout.splitlines()))
    assert codes == {f"node{number}": str(int(number == 4)) for number in range(1, cluster.size + 1)}
    [problem] = judged("report", "run").alarms
    assert (problem["status"], problem["node"], problem["code"]) == ("fail", "node4", "links.wrong-values")


@pytest.mark.long
@pytest.mark.parametrize("cluster", [4], indirect=True)
def test_a_first_node_that_never_arrives_stops_nobody_else(cluster):
    run("srun", "-N4", "-K0", "bash", "-c", f"[ $SLURMD_NODENAME = node1 ] || gpu-probe fabric {FABRIC} --out run")
    result = judged("report", "run")
    assert [problem["node"] for problem in result.alarms] == ["node1"]
    assert len(result.having(check="all-nodes", status="pass")) == 3


@pytest.mark.long
def test_nodes_that_do_not_share_the_run_folder_do_not_pass(cluster):
    result = run("srun", "-N2", "-K0", "gpu-probe", "fabric", *FABRIC.split(), "--out", "/dev/shm/run")
    assert (result.returncode, "share the run folder" in " ".join(result.stdout.split())) == (3, True)


@pytest.fixture
def topology(monkeypatch, tmp_path):
    """Three switches of two nodes each."""
    (tmp_path / "more.conf").write_text("TopologyPlugin=topology/tree\n")
    leaves = "".join(f"SwitchName=leaf{k} Nodes=node[{2 * k - 1}-{2 * k}]\n" for k in (1, 2, 3))
    (tmp_path / "topology.conf").write_text(f"{leaves}SwitchName=spine Switches=leaf[1-3]\n")
    monkeypatch.setenv("MINI_CLUSTER_CONF", str(tmp_path / "more.conf"))
    monkeypatch.setenv("MINI_CLUSTER_TOPOLOGY", str(tmp_path / "topology.conf"))


@pytest.mark.long
@pytest.mark.parametrize("cluster", [6], indirect=True)
def test_slurms_topology_tells_a_switch_from_its_nodes(topology, cluster):
    for node in ("node3", "node4"):
        throttle(cluster, node)
    [problem] = assert_named_alone(submit(cluster), cluster, 1, "node3", "node4")
    assert (problem["node"], problem["message"].startswith("Switch leaf2 ")) == (None, True)


@pytest.mark.long
@pytest.mark.parametrize("cluster", [4], indirect=True)
def test_a_task_that_comes_back_too_late_does_not_make_its_partner_a_suspect(cluster, fault):
    marker = fault("fabric-pause@node2")
    job = submit(cluster)
    _, nursery = announced_pids(marker)
    supervisor = f"$(cut -d' ' -f4 /proc/{nursery}/stat)"
    cluster.manage("exec", "node2", "bash", "-c", f"kill -STOP {supervisor}")
    wait_for(lambda: list(job.folder.glob("*/rounds/2.json")))
    cluster.manage("exec", "node2", "bash", "-c", f"kill -CONT {supervisor}")
    assert "went on without it" in assert_named_alone(job, cluster, 3, "node2")[0]["message"]
