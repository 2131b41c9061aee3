"""The fabric stage on one node through the real command: gloo on the CPU, and NCCL ranks that share one real GPU."""

import subprocess

import msgspec
import pytest
from helpers import PROBE, alive, announced_pids, judged, probe, records, wait_for
from simulated_fabric import Fabric, timed

from gpu_probe._model.records import Outcome
from gpu_probe._model.traffic import Copy, Route, Timing, Traffic

CPU = ["fabric", "--device", "cpu"]
TWO_BY_TWO = ["--ranks=4", "--tensor-model-parallel-size=2", "--pipeline-model-parallel-size=2"]
ON_A_NODE = {"collectives", "node-bandwidth", "framework", "parallel-groups"}


def passed(result):
    return {finding["check"] for finding in result.having(status="pass")} - {"telemetry"}


def test_a_node_alone_passes_with_torch_imported_once(monkeypatch, tmp_path, fault):
    forks = fault("fabric-few-partners")  # So that 4 ranks take the all-to-all of a large group too.
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    result = judged(*CPU, *TWO_BY_TWO, "--use-tp-pp-dp-mapping", "--level=deep", "--duration=6", "--out=run")
    assert (result.verdict, passed(result)) == ("pass", {*ON_A_NODE, "fabric-load"}), result
    assert {f["check"] for f in result.having(message="It needs two nodes.")} == {"links", "all-nodes"}
    groups = [
        r["data"]["ranks"] for r in records("run", "reading") if (r["check"], r.get("slot")) == ("collectives", 0)
    ]
    assert groups == [1, 2, 3, 4]
    # The supervisor, the store, the copies, and each rank with its two loaders.
    assert len(forks.read_text().split()) == 1 + 1 + 1 + 4 * 3
    [log] = tmp_path.glob("run/*/logs/fabric.*.log")
    assert sum(line.split("|")[-1].strip() == "torch" for line in log.read_text().splitlines()) == 1


def drill(*options):
    probe("plan", "--inject", "corrupt-sender", "--only", "fabric", "--out", "run", *options, check=True)
    return judged("fabric", "--out", "run")


def assert_only_the_first_rank_fails(result, checks):
    assert {(alarm["check"], alarm["status"], alarm["rank"]) for alarm in result.alarms} == {
        (c, "fail", 0) for c in checks
    }
    assert result.code == 1


def test_a_corrupting_rank_is_named_by_every_check():
    assert_only_the_first_rank_fails(drill("--device=cpu", "--ranks=2", "--pipeline-model-parallel-size=2"), ON_A_NODE)


def test_a_feature_that_is_wrong_while_collectives_are_right_blames_no_hardware(fault):
    fault("fabric-no-averaging")
    [problem] = judged(*CPU, "--only", "collectives,framework").alarms
    assert (problem["check"], problem["status"], "a DDP fit" in problem["message"]) == ("framework", "error", True)


@pytest.mark.parametrize(
    ("kind", "rank", "says"),
    [
        ("crash", 1, "exited without reporting an error"),
        ("hang", None, "no progress for 15 s"),
        pytest.param("freeze", 1, "frozen", marks=pytest.mark.long),
    ],
)
def test_a_rank_that_dies_or_hangs_costs_its_check_and_no_other(fault, kind, rank, says):
    marker = fault(f"fabric-{kind}@slot1")
    result = judged(*CPU, "--only", "node-bandwidth,parallel-groups", "--distributed-timeout-minutes=0.25")
    [problem] = result.alarms
    assert (result.code, problem["rank"], says in problem["message"]) == (3, rank, True)
    assert passed(result) == {"parallel-groups"}
    assert kind != "hang" or not alive(announced_pids(marker))


def test_nothing_outlives_a_killed_supervisor(fault):
    marker = fault("fabric-pause@slot1")
    with subprocess.Popen([*PROBE, *CPU, "--only", "node-bandwidth", "--out", "run"]) as supervisor:
        rank_and_fork_server = announced_pids(marker)
        supervisor.kill()
    wait_for(lambda: not alive(rank_and_fork_server), 30)
    assert judged("report", "run").problems[0]["message"] == "The node stopped reporting during node-bandwidth."


def test_one_rank_skips_what_needs_two(tools, fault):
    fault("none")
    result = judged("fabric", "--distributed-backend", "gloo", "--skip", "framework")
    needing_two = {finding["check"] for finding in result.having(status="skip", message="It needs two GPUs.")}
    assert (result.code, needing_two) == (0, {"peer-copies", *ON_A_NODE} - {"framework"}), result
    assert any("gloo ran on the CPU" in finding["message"] for finding in result.having(status="skip"))


def test_copies_between_gpus_leave_a_matrix(tools, fault):
    fault("none")
    tools.gpus("ok", "ok", "ok")
    result = judged("fabric", "--only", "peer-copies", "--out", "run")
    ways = [copy[:2] for reading in records("run", "reading") for copy in reading["data"].get("copies", ())]
    assert (result.code, ways) == (0, [[0, 1], [0, 2], [1, 0], [1, 2], [2, 0], [2, 1]]), result


def test_with_no_gpu_nothing_passes(tools):
    tools.gpus()
    [problem] = judged("fabric").alarms
    assert (problem["status"], "No NVIDIA GPU can be used" in problem["message"]) == ("error", True)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([*CPU, "--ranks=4", "--tensor-model-parallel-size=3"], "does not divide the 4 ranks"),
        (["run", "--pipeline-model-parallel-size=2"], "does not divide the 1 ranks"),
        (["plan", "--nodes=n[1-3]", "--ranks=2", *TWO_BY_TWO[1:]], "does not divide the 6 ranks"),
        ([*CPU, "--distributed-backend=nccl"], "nccl needs GPUs"),
        ([*CPU, "--distributed-backend=mpi"], "unknown fabric.distributed_backend"),
        ([*CPU, "--tensor-model-parallel-size=0"], "fabric.tensor_model_parallel_size"),
        ([*CPU, "--distributed-timeout-minutes=nan"], "fabric.distributed_timeout_minutes"),
        ([*CPU, "--level=passive"], "select no check of the fabric stage"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_settings_that_cannot_work_are_refused_before_anything_starts(tools, tmp_path, arguments, says):
    result = probe(*arguments, "--out", "run")
    assert (result.returncode, says in result.stderr, (tmp_path / "run").exists()) == (2, True, False), result.stderr


def test_bus_bandwidth_is_nccl_tests():
    assert [Timing(2 * 10**9, 0.5).bus_gbps(ranks) for ranks in (2, 8)] == [4, 7]


def judged_nodes(check, readings_of, nodes=3):
    """Stored records of nodes with 8 GPUs. `readings_of(node)` gives those of the first slot."""
    fabric = Fabric(nodes, None, rails=8, only=[check])
    for node in fabric.records:
        for local_rank in [None] if check == "peer-copies" else range(8):
            fabric.read(
                node, check, local_rank, None, *([Traffic(ranks=8, results=1)] if local_rank else readings_of(node))
            )
            fabric.write(node, Outcome(check=check, local_rank=local_rank, state="done"))
    return fabric.run()


@pytest.mark.parametrize(
    ("gbps", "route", "status", "says"),
    [
        (360, Route(nvls=True), "fail", "24% slow"),
        (360, Route(nvls=False), "error", "did not use NVLS"),
        (200, Route(nvls=False), "fail", "58% slow"),
        (20, Route(through_host=True), "error", "peer access"),
    ],
)
def test_a_slow_node_is_named_and_a_fallback_is_its_cause(gbps, route, status, says):
    def readings(node):
        return [timed(gbps if node == "n1" else 473, 8, 2**32), Traffic(route=route if node == "n1" else None)]

    fabric = judged_nodes("node-bandwidth", readings)
    assert (fabric.named, says in fabric.alarms[0].message, fabric.alarms[0].gpu) == ([(status, "n1")], True, None)


@pytest.mark.parametrize(("gbps", "size"), [(250, 2**32), (10, 2**30), (0.1, 2**24)])
def test_nodes_that_are_all_slow_fail_against_the_table_even_at_a_size_that_it_lacks(gbps, size):
    fabric = judged_nodes("node-bandwidth", lambda node: [timed(gbps, 8, size)])
    assert [(alarm.status, alarm.expected) for alarm in fabric.alarms] == [("fail", 473)] * 3


@pytest.mark.parametrize(
    "reading",
    [{"route": {}}, {"ranks": 8, "timings": [[8, 0]]}, {"timings": [[8, 1]]}, {"ranks": 8, "timings": [[0, 1]]}],
)
def test_a_timing_that_is_missing_or_senseless_is_an_error(reading):
    assert judged_nodes("node-bandwidth", lambda node: [reading], nodes=1).named == [("error", "n0")]


@pytest.mark.parametrize(
    ("change", "is_hit", "named"),
    [
        ({"gbps": [250, 250]}, lambda way: 5 in way, [("fail", "n0", 5)]),
        ({"gbps": [250, 250]}, lambda way: way[1] == 5, [("fail", "n0", 5)]),
        ({"example": "in a copy"}, lambda way: way[0] == 5, [("fail", "n0", 5)]),
        ({"example": "in a copy"}, lambda way: way == (5, 2), [("fail", ("n0",), None)]),
    ],
)
def test_copies_name_the_gpu_that_all_bad_ways_have_in_common(change, is_hit, named):
    copies = [Copy(source, target, [370, 370], True) for source in range(8) for target in range(8) if source != target]
    copies = [msgspec.structs.replace(c, **change) if is_hit((c.source, c.target)) else c for c in copies]
    alarms = judged_nodes("peer-copies", lambda node: [Traffic(copies=copies)], nodes=1).alarms
    assert {(each.status, each.node or each.suspects, each.gpu and each.gpu.index) for each in alarms} == set(named)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [["--ranks=2", "--pipeline-model-parallel-size=2"], TWO_BY_TWO], ids=["2", "4"])
def test_nccl_ranks_that_share_a_gpu_pass(gpu, options):
    result = judged("fabric", *options, "--level=deep", "--duration=12", "--out=run")
    print(
        [(outcome["check"], outcome.get("seconds")) for outcome in records("run", "outcome") if not outcome.get("slot")]
    )
    assert (result.verdict, passed(result)) == ("pass", {*ON_A_NODE, "fabric-load"}), result
    assert "SyncBatchNorm" in result.having(check="framework", status="pass")[0]["message"]
    routes = [reading["data"]["route"] for reading in records("run", "reading") if "route" in reading["data"]]
    assert routes[0] == {"network": "Socket", "ports": ["lo"], "gpudirect": False, "nvls": False}


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [2, 4])
def test_a_corrupting_nccl_rank_is_named(gpu, ranks):
    assert_only_the_first_rank_fails(drill(f"--ranks={ranks}"), ON_A_NODE)


@pytest.mark.gpu
def test_one_gpu_passes_and_says_what_needs_two(gpu):
    result = judged("fabric")
    assert (result.verdict, passed(result)) == ("pass", {"collectives", "framework"}), result
