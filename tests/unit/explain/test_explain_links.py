"""Saved output of `ibstat` and of `nvidia-smi nvlink --status`."""

import pytest
from saved import alarms, problems, verdict


def ibstat(*ports):
    """Each port is its state and its rate."""
    return "".join(
        f"CA 'mlx5_{number}'\n\tCA type: MT4129\n\tNumber of ports: 1\n\tNode GUID: 0x1\n\tPort 1:\n"
        f"\t\tState: {state}\n\t\tPhysical state: {'Polling' if state == 'Down' else 'LinkUp'}\n\t\tRate: {rate}\n"
        f"\t\tBase lid: 4\n\t\tLink layer: InfiniBand\n"
        for number, (state, rate) in enumerate(ports)
    )


def nvlinks(*down, name="NVIDIA H100 80GB HBM3", links=18):
    """Each argument holds the links of one GPU that are down."""
    return "".join(
        f"GPU {gpu}: {name} (UUID: GPU-{gpu:08}-aaaa)\n"
        + "".join(f"\t Link {link}: {'<inactive>' if link in its else '26.562 GB/s'}\n" for link in range(links))
        for gpu, its in enumerate(down)
    )


UP = [("Active", 400)]


@pytest.mark.parametrize(
    ("ports", "limits", "expected"),
    [
        (UP * 8, {}, []),
        (UP * 7 + [("Down", 10)], {}, [("warn", "network.port-under-others")]),
        (UP * 7 + [("Active", 200)], {}, [("warn", "network.port-under-others")]),
        (UP * 8 + [("Down", 10)], {}, [("warn", "network.ports-unused")]),
        (UP * 8 + [("Initializing", 400)], {}, [("warn", "network.port-not-active")]),
        (UP * 8 + [("Down", 10)], {"ports": ("mlx5_0",)}, []),
        (UP * 8 + [("Down", 10)], {"ports": ("mlx5_8",)}, [("fail", "network.port-down")]),
        ([("Active", 200)] * 8, {"port_gbps": 400}, [("fail", "network.rate-low")] * 8),
    ],
)
def test_ibstat(ports, limits, expected):
    assert problems(ibstat(*ports), **limits) == expected


def test_ibstat_that_ends_within_a_ca_does_not_pass():
    lines = ibstat(*UP * 2).splitlines(keepends=True)
    assert [end for end in range(1, len(lines) + 1) if verdict("".join(lines[:end])) != "incomplete"] == [10, 20]


def test_nvlinks_that_are_down_fail_their_gpu():
    assert verdict(nvlinks(*[()] * 8)) == "pass"
    found = alarms(nvlinks(*[()] * 7, (6, 7)))
    assert [(f.status, f.code, f.gpu.index, f.value) for f in found] == [("fail", "nvlink.links-down", 7, 16)]


def test_a_gpu_whose_links_are_all_inactive_fails():
    last = "GPU 7: NVIDIA H100 80GB HBM3 (UUID: GPU-7)\n"
    last += "NVML: Unable to retrieve NVLink information as all links are inActive\n"
    assert [(f.status, f.gpu.index) for f in alarms(nvlinks(*[()] * 7) + last)] == [("fail", 7)]


def test_a_list_that_ends_within_a_gpu_neither_passes_nor_fails():
    lines = nvlinks(*[()] * 8).splitlines(keepends=True)
    assert {verdict("".join(lines[:end])) for end in range(1, len(lines)) if end % 19} == {"incomplete"}


def test_a_list_of_gpus_before_the_links_changes_nothing():
    assert verdict(nvlinks(*[()] * 8, links=0) + nvlinks(*[()] * 8)) == "pass"
