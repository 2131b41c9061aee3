"""What sysfs shows of RoCE's and EFA's ports, and the rules for their counters under load."""

from types import SimpleNamespace

import pytest

from gpu_probe._checks.health import drift, network, ports
from gpu_probe._model.config import Config, Limits
from gpu_probe._model.task import Evidence
from gpu_probe._platform import sysfs

HCA = "sys/class/infiniband"


def efa(node, name="rdmap79s0", **interface):
    node.port(name, layer="Unknown", rate="100 Gb/sec (4X EDR)")
    node.write(f"{HCA}/{name}/device/vendor", "0x1d0f")
    (node.root / HCA / name / "device/driver").symlink_to("../../bus/pci/drivers/efa")
    for file, content in interface.items():
        node.write(f"{HCA}/{name}/device/net/ens5/{file}", f"{content}\n")


def at_rest(**limits):
    evidence = Evidence([ports.Ports(sysfs.ports())], Config(limits=Limits(**limits)), ())
    return [(finding.status, finding.code) for finding in network.judge(evidence)]


def under_load(node, file, before, after, seconds=30):
    node.write(f"{HCA}/{file}", before)
    old = sysfs.ports()
    node.write(f"{HCA}/{file}", after)
    return [(finding.status, finding.code, *finding.parts) for finding in ports.changes(old, sysfs.ports(), seconds)]


@pytest.mark.parametrize(
    ("interface", "expected"),
    [
        ({"carrier": 1}, [("pass", "network.ok")]),
        ({"carrier": 0}, [("fail", "network.port-down")]),
        ({"operstate": "down"}, [("pass", "network.ok"), ("skip", "network.link-not-shown")]),
        ({}, [("pass", "network.ok"), ("skip", "network.link-not-shown")]),
    ],
)
def test_an_efa_port_is_only_as_active_as_its_interface(node, interface, expected):
    efa(node, **interface)
    assert at_rest(ports=("rdmap79s0",)) == expected


@pytest.mark.parametrize(
    ("file", "before", "after", "code"),
    [
        ("device/net/ens5/carrier", 1, 0, "network.port-went-down"),
        ("device/net/ens5/carrier_down_count", 1, 2, "network.port-went-down"),
        ("hw_counters/no_completion_cmds", 0, 1, "network.nic-hangs"),
    ],
)
def test_an_efa_device_that_fails_under_load_is_named(node, file, before, after, code):
    efa(node, carrier=1)
    assert under_load(node, f"rdmap79s0/{file}", before, after) == [("fail", code, "port:rdmap79s0:1")]


@pytest.mark.parametrize(
    ("counter", "allowed", "code"),
    [
        ("hw_counters/packet_seq_err", 600, "network.packet-loss"),
        ("hw_counters/local_ack_timeout_err", 60, "network.packet-loss"),
        ("hw_counters/roce_adp_retrans", 600, "network.packet-loss"),
        ("hw_counters/unresponsive_remote_events", 60, "network.packet-loss"),
        ("counters/port_xmit_discards", 6000, "network.packet-loss"),
        ("hw_counters/rx_icrc_encapsulated", 2, "network.errors-high"),
    ],
)
def test_a_counter_warns_of_its_port_above_its_rate(node, counter, allowed, code):
    for name in ("mlx5_0", "mlx5_1"):
        node.port(name, layer="Ethernet")
    file, old = f"mlx5_1/ports/1/{counter}", 10**9
    assert under_load(node, file, old, old + allowed) == []
    assert under_load(node, file, old, old + allowed + 1) == [("warn", code, "port:mlx5_1:1")]
    assert under_load(node, file, old, old + allowed + 1, seconds=600) == []
    assert at_rest() == [("pass", "network.ok")]


def test_firmware_is_compared_within_each_model_of_nic(node):
    def after_adding(model, version):
        node.write(f"{HCA}/{model}/hca_type", model)
        node.write(f"{HCA}/{model}/fw_ver", version)
        return Evidence(list(drift.measure(SimpleNamespace(gpus=()))), Config(), ())

    changes = {"n1": ("MT4129", "28.41.1000"), "n2": ("MT4125", "22.39.1002"), "n3": ("MT4129", "28.36.1010")}
    nodes = {name: after_adding(*change) for name, change in changes.items()}
    assert [(f.code, f.node) for f in drift.compare(nodes) if f.is_alarm] == [("drift.differs", "n3")]
