"""What `explain` knows of GPU models: their boards, their links' speed, and how hot their memory may be."""

import pytest
from logs import H100, MIB, sweep
from saved import alarms, problems, query

from gpu_probe._rules import tables

TWO = ("wren1", "wren2")
MODULES = ["NVIDIA A800-SXM4-80GB", "NVIDIA H800", "NVIDIA H20"]


def rows(model, gpus):
    return "index, name, temperature.gpu\n" + "".join(f"{index}, {model}, 40\n" for index in range(gpus))


@pytest.mark.parametrize(("model", "status"), [*((model, "fail") for model in MODULES), ("NVIDIA H100", "warn")])
def test_every_module_has_the_floor_for_nvlink(model, status):
    assert problems(sweep(11, model)) == [(status, "speed.low")]
    assert problems(sweep(150, model)) == []


@pytest.mark.parametrize("model", ["H100 PCIe", "H100 NVL", "H800 PCIe", "H800 NVL", "A800 80GB PCIe", "H200 NVL"])
def test_a_card_has_no_floor(model):
    assert problems(sweep(11, f"NVIDIA {model}")) == []


@pytest.mark.parametrize("model", ["NVIDIA H800", "NVIDIA H100"])
def test_a_floor_for_speeds_sets_no_number_of_links(model):
    assert tables.model(model).nvlinks is None


def test_a_run_between_nodes_that_is_too_slow_for_any_network_warns():
    [finding] = alarms(sweep(0.11, ranks=16, hosts=TWO))
    assert finding.code == "nccl-tests.network-slow"
    assert finding.status == "warn"
    assert finding.node is None
    assert finding.value == 0.11


@pytest.mark.parametrize(("gbps", "mib"), [(1.1, 128), (0.11, 1)])
def test_slow_ethernet_and_small_messages_do_not_warn(gbps, mib):
    assert problems(sweep(gbps, ranks=16, hosts=TWO, largest=mib * MIB)) == []


@pytest.mark.parametrize(("provider", "expected"), [("tcp;ofi_rxm", [("warn", "nccl-tests.sockets")]), ("efa", [])])
def test_libfabric_over_tcp_is_sockets(provider, expected):
    debug = f"wren1:77:78 [0] NCCL INFO NET/OFI Selected provider is {provider} (found 2 nics)"
    assert problems(sweep(3, ranks=16, hosts=TWO, debug=debug)) == expected


@pytest.mark.parametrize("model", [H100, *MODULES])
def test_seven_gpus_of_a_board_warn(model):
    [finding] = alarms(rows(model, 7))
    assert finding.code == "explain.seven-gpus"
    assert finding.status == "warn"
    assert finding.limit == 8


@pytest.mark.parametrize(("model", "gpus"), [(H100, 3), (H100, 5), (H100, 6), (H100, 8), ("NVIDIA L40S", 7)])
def test_a_share_of_a_board_and_seven_cards_pass(model, gpus):
    assert problems(rows(model, gpus)) == []


@pytest.mark.parametrize(("degrees", "expected"), [(94, []), (99, [("warn", "thermal.too-hot")])])
def test_hot_memory_warns_where_the_card_gives_its_limit_only_as_a_margin(degrees, expected):
    assert problems(query(Memory_Current_Temp=f"{degrees} C")) == expected
