"""What a run of nccl-tests says about the links: NCCL's own lines, and the floor for an NVLink node."""

import json

import pytest
from helpers import CAPTURES
from logs import H100, MIB, nccl_log, sweep
from saved import alarms, each_line, findings, problems, smi

from gpu_probe._checks.fabric import node_bandwidth
from gpu_probe._checks.tools import nccl_tests
from gpu_probe._model.comparisons import Speeds
from gpu_probe._model.config import Config, Limits
from gpu_probe._model.records import Gpu
from gpu_probe._model.task import Evidence
from gpu_probe._model.traffic import Route, Timing, Traffic
from gpu_probe._parsers.nccl_tests import parse
from gpu_probe._rules.speeds import judge_speeds
from gpu_probe._rules.tables.speeds import over_nvlink
from gpu_probe._rules.timed import Timed

A100, V100, GB200 = "NVIDIA A100-SXM4-80GB", "Tesla V100-SXM2-32GB", "NVIDIA GB200"
TWO = ("wren1", "wren2")
LOW = ("fail", "speed.low")
THROUGH_HOST = "Channel 00 : 0[0] -> 1[1] via SHM/direct/direct"


def info(*texts, host="wren1"):
    return "".join(f"{host}:77:78 [0] NCCL INFO {text}\n" for text in texts)


def event(text, host="wren2"):
    return f"{host}:77:78 [0] transport/net_ib.cc:115 NCCL WARN NET/IB : {text}\n"


def live(check, reading, model=H100, gpus=8, **limits):
    config = Config(limits=Limits(**limits))
    evidence = Evidence([reading], config, tuple(Gpu(index, name=model) for index in range(gpus)), cpus=64)
    found = [
        *check.judge(evidence),
        *judge_speeds(config, check, None, [*map(Timed.of, check.rule(Speeds).of(evidence))]),
    ]
    return [(finding.status, finding.code) for finding in found if finding.is_alarm]


def live_tool(text, **settings):
    return live(nccl_tests.CHECK, nccl_tests.AllReduce(parse(text.splitlines())), **settings)


def live_ranks(gbps, size=1024 * MIB, ranks=8, route=None, **settings):
    timing = Timing(size, size * 2 * (ranks - 1) / ranks / 1e9 / gbps)
    return live(node_bandwidth.CHECK, Traffic(ranks=ranks, timings=[timing] * 2, route=route), gpus=ranks, **settings)


@pytest.mark.parametrize(
    "model", [H100, "NVIDIA H200", "NVIDIA A100-SXM4-40GB", V100, "NVIDIA B200", "NVIDIA B300 SXM6"]
)
@pytest.mark.parametrize("mib", [32, 128, 512, 2048])
def test_a_whole_board_at_the_speed_of_pcie_fails_at_any_size(model, mib):
    assert problems(sweep(11, model, largest=mib * MIB)) == [LOW]


def test_the_slow_node_is_named():
    assert [finding.node for finding in alarms(sweep(14))] == ["wren1"]


@pytest.mark.parametrize(
    "log",
    [sweep(14, ranks=2), sweep(14, ranks=4), sweep(14, GB200, 2), sweep(14, factor=7 / 8), sweep(5, largest=MIB)],
    ids=["two GPUs", "four GPUs", "GB200", "another collective", "a small size"],
)
def test_where_healthy_hardware_could_be_as_slow_it_only_warns(log):
    assert problems(log) == [("warn", "speed.low")]


@pytest.mark.parametrize(
    ("gbps", "model", "ranks"),
    [
        *((366, "NVIDIA H200", 8), (360, H100, 4), (110, H100, 2), (682, "NVIDIA B200", 8), (680, GB200, 4)),
        *((232, A100, 8), (70, A100, 2), (110, V100, 8), (8, V100, 2), (8, V100, 4)),
        *((14, "NVIDIA H100 PCIe", 8), (3, "NVIDIA L4", 4)),
    ],
)
@pytest.mark.parametrize("latency", [10e-6, 120e-6])
def test_healthy_hardware_is_above_the_floor_at_every_size(gbps, model, ranks, latency):
    sizes = [size for size in (4096 << power for power in range(18)) if model != GB200 or size < 8 * MIB]
    assert [size for size in sizes if problems(sweep(gbps, model, ranks, largest=size, latency=latency))] == []


@pytest.mark.captures
def test_every_row_of_the_healthy_captures_is_well_above_the_floor():
    for entry in json.loads((CAPTURES / "manifest.json").read_text()):
        log = parse((CAPTURES / entry["file"]).read_text().splitlines())
        for row in (row for row in log.rows if len(set(log.hosts)) == 1 and row.size_bytes >= 4096):
            floor = over_nvlink(log.models[0], len(log.hosts), row.size_bytes, Limits(), bool(log.all_reduce))
            assert row.busbw > 1.5 * floor.warn, (entry["file"], row)


def test_several_nodes_have_no_nvlink_floor():
    assert problems(sweep(14, ranks=16, hosts=TWO)) == []


@pytest.mark.parametrize("limits", [{"nvlinks": 0}, {"nccl_min_busbw": 10}])
def test_the_sites_limits_replace_the_floor(limits):
    assert problems(sweep(14), **limits) == []
    assert live_tool(sweep(14), **limits) == []
    assert live_ranks(14, **limits) == []


def test_the_live_checks_have_the_floor():
    assert live_tool(sweep(14, largest=1024 * MIB)) == [LOW]
    assert live_ranks(14) == [LOW]


def test_the_floor_adds_no_alarm_to_the_tables():
    assert live_tool(sweep(14, A100, largest=1024 * MIB), model=A100) == [LOW]
    assert live_ranks(14, size=4096 * MIB) == [LOW]


def test_node_bandwidth_is_held_to_the_sites_floor_where_the_table_has_none():
    assert live_ranks(150, nccl_min_busbw=300) == [LOW]


def test_node_bandwidth_blames_no_hardware_without_peer_access():
    assert live_ranks(14, route=Route(through_host=True)) == [("error", "speed.software-fallback")]


def test_a_saved_run_with_one_rank_warns():
    assert problems(nccl_log(ranks=1)) == [("warn", "nccl-tests.one-rank")]


def test_a_live_run_on_a_node_with_one_gpu_passes():
    assert live_tool(sweep(1000, ranks=1), gpus=1) == []


SOCKETS = [info("Using network Socket"), info("Channel 00/0 : 0[0] -> 8[0] [send] via NET/Socket/0")]


@pytest.mark.parametrize("debug", SOCKETS)
@pytest.mark.parametrize("prefix", ["", "0: ", "wren1: "])
def test_sockets_between_nodes_warn_and_name_no_node(debug, prefix):
    [finding] = alarms(each_line(prefix)(sweep(1.2, ranks=16, hosts=TWO, debug=debug)))
    assert (finding.status, finding.code) == ("warn", "nccl-tests.sockets")
    assert finding.named == ()


def test_nccls_lines_count_before_the_header_too():
    assert problems(SOCKETS[0] + sweep(1.2, ranks=16, hosts=TWO)) == [("warn", "nccl-tests.sockets")]


def test_sockets_under_the_sites_floor_blame_no_hardware():
    log = sweep(1.2, ranks=16, hosts=TWO, debug=SOCKETS[0])
    assert problems(log, nccl_min_busbw=100) == [("error", "nccl-tests.sockets")]


@pytest.mark.parametrize(
    "log",
    [
        sweep(360, debug=SOCKETS[0]),
        sweep(600, GB200, hosts=TWO, debug=SOCKETS[0] + info("Channel 00/0 : 3[3] -> 4[0] via P2P/MNNVL")),
        sweep(300, ranks=16, hosts=TWO, debug=info("Bootstrap : Using eth0:10.0.0.1<0>", "Using network IB")),
        sweep(300, ranks=16, hosts=TWO) + SOCKETS[0],
        sweep(9, "NVIDIA L40S", debug=info(THROUGH_HOST)),
        sweep(9, V100, 4, debug=info(THROUGH_HOST)),
        sweep(300, ranks=16, hosts=TWO, debug=event("mlx5_2:1 Got async event : port active")),
    ],
    ids=["one node", "NVLink domain", "InfiniBand", "a later program", "PCIe cards", "a mesh", "port active"],
)
def test_healthy_lines_of_nccl_raise_no_alarm(log):
    assert problems(log) == []


@pytest.mark.parametrize("line", [THROUGH_HOST, "P2P is disabled between connected GPUs 1 and 0."])
def test_a_low_speed_without_peer_access_is_put_down_to_that(line):
    assert problems(sweep(14, debug=info(line))) == [("error", "speed.software-fallback")]


def test_missing_peer_access_counts_under_another_ranks_label():
    log = each_line("0: ")(sweep(14, ranks=16, hosts=TWO))
    log = log.replace("0: #  size", f"9: {info(THROUGH_HOST, host='wren2')}0: #  size")
    assert problems(log) == [("warn", "nccl-tests.no-peer-access")]


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("mlx5_3:1 Got async event : port error", ("port:mlx5_3:1",)),
        ("mlx5_3:1 Got async error event: port error", ("port:mlx5_3:1",)),
        ("ibp24s0:1 Got non-fatal async event: port error(10)", ("port:ibp24s0:1",)),
        ("mlx5_3:1 async fatal event: local catastrophic error", ("port:mlx5_3:1",)),
        ("Got async event : port error", ()),
    ],
)
@pytest.mark.parametrize("place", ["among the lines", "inside a row", "labelled", "in a job's log"])
def test_a_port_error_names_its_host_and_port_once(text, parts, place):
    table, lines = sweep(300, ranks=16, hosts=TWO), event(text) * 3
    log = {
        "among the lines": table.replace("#  size", lines + "#  size"),
        "inside a row": table.replace("      -1", "      -1" + lines, 1),
        "labelled": each_line("0: ")(table) + each_line("9: ")(lines),
        "in a job's log": smi("table.txt") + lines,
    }[place]
    [finding] = alarms(log)
    assert (finding.status, finding.code) == ("warn", "nccl.port-error")
    assert finding.named == ("wren2",)
    assert finding.parts == parts


def test_warnings_do_not_crowd_out_the_tools_own_failure():
    log = sweep(360, debug=event("mlx5_2:1 Got async event : port active") * 9)
    assert problems(log + "wren1: Test NCCL failure common.cu:1 'internal error'\n") == [("error", "tool.unfinished")]


def test_a_derived_figure_says_so():
    [speed] = [finding for finding in findings(sweep(360)) if finding.speed]
    assert speed.code == "speed.ok"
    assert speed.source == "derived from 18 NVLinks a GPU"
