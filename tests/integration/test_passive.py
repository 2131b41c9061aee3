"""The passive level through the real command, on a stand-in node with 8 GPUs."""

import os
import resource
import shutil
from pathlib import Path

import pytest
from helpers import PROBE, Verdict, config, judged, probe, records, run, uuid
from host_tree import Host
from machine import LINKS, address, xid
from stored_runs import command

from gpu_probe._platform import sysfs

NO_PERMISSION, NOT_SUPPORTED, LOST, UNKNOWN = 4, 3, 15, 999
REASONS = "CurrentClocksEventReasons"
BUSY = {"ComputeRunningProcesses": [1, {"pid": 4242}], "MemoryInfo_v2": [{"used": 2**30, "free": 2**36}]}


def passive(*options):
    """Without the host check, which would judge the machine that the tests run on."""
    return judged("run", "--level", "passive", "--skip", "host", *options)


def alarms(result):
    return [(alarm["check"], alarm["status"], alarm["gpu"] and alarm["gpu"]["index"]) for alarm in result.alarms]


def test_a_healthy_node_passes_and_says_what_it_covered(node):
    result = passive("--out", "run")
    assert result.verdict == "pass", result
    for check in ("memory-health", "thermal", "pcie", "nvlink"):
        assert [finding["gpu"]["uuid"] for finding in result.having(check=check, status="pass")] == list(
            map(uuid, range(8))
        )
    text = command("report", "run").stdout
    assert len(text.splitlines()) <= 24 and all(f" {finding['check']}" in text for finding in result.findings)


def test_a_translating_iommu_is_the_only_alarm_of_an_otherwise_healthy_server(node):
    Host(node.root, rails=8).iommu("DMA-FQ")
    assert [alarm["code"] for alarm in passive().alarms] == ["platform.iommu-translates"]


def test_the_harmless_readings_of_healthy_gpus(node):
    node.set(0, {REASONS: [0x4], "PowerUsage": [699_000], "UtilizationRates": [{"gpu": 100}]})
    node.set(1, {"PcieReplayCounter": [67], "CurrPcieLinkGeneration": [1]})
    node.set(2, {"TotalEccErrors 0 0": [12], "TotalEccErrors 1 1": [2], "RemappedRows": [1, 2, 0, 0]})
    node.set(3, {"GraphicsRunningProcesses": [1, {"pid": 7}], "MemoryInfo_v2": [{"used": 2**30}]})
    node.set(4, {"ValidateInforom": NO_PERMISSION, "ApplicationsClock 0": 26, "RepairStatus": 13})
    node.set(7, {"ComputeRunningProcesses": 13, "GraphicsRunningProcesses": 13})
    node.log(*(xid(7, 31, f"name={name}, Ch 8") for name in ("python", "python3", "pt_main_thread")))
    node.log("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 22013, Non-fatal, Link 4 Minion Link DLREQ interrupt")
    node.set(5, {REASONS: [0x21]})
    node.log("NVRM: GPU0 kfbhubService: FBHUB Interrupt detected. Clearing it.", xid(6, 13), xid(6, 45), xid(6, 43))
    node.plug(9, kind="0x068000")
    result = passive()
    assert result.verdict == "pass", result


# The answers of one GPU, then the check, status and a part of the action that they must bring.
FAULTS = {
    "uncorrectable ECC": ({"TotalEccErrors 1 0": [2]}, "memory-health", "fail", "reset the GPU"),
    "many corrected": ({"TotalEccErrors 0 0": [10_001]}, "memory-health", "warn", "--level deep"),
    "ECC off": ({"EccMode": [0, 0]}, "memory-health", "warn", "nvidia-smi -e 1"),
    "ECC going off": ({"EccMode": [1, 0]}, "memory-health", "warn", "nvidia-smi -e 1"),
    "remap pending": ({"RemappedRows": [0, 1, 1, 0]}, "memory-health", "fail", "reset the GPU"),
    "remap failed": ({"RemappedRows": [0, 9, 0, 1]}, "memory-health", "fail", "replaced"),
    "unrepairable": ({"UnrepairableMemoryFlag": [{"unrepairableMemory": 1}]}, "memory-health", "fail", "replaced"),
    "SRAM": ({"SramEccErrorStatus": [{"bThresholdExceeded": 1}]}, "memory-health", "fail", "replaced"),
    "repair pending": ({"RepairStatus": [{"bTpcRepairPending": 1}]}, "memory-health", "fail", "reset the GPU"),
    "retirement pending": ({"RetiredPagesPendingStatus": [1]}, "memory-health", "fail", "reset the GPU"),
    "60 retired pages": ({"RetiredPages 0": [50], "RetiredPages 1": [10]}, "memory-health", "fail", "replaced"),
    "recovery by reset": ({"Field 230 0": [1, 4]}, "memory-health", "fail", "reset the GPU"),
    "recovery by reboot": ({"Field 230 0": [1, 2]}, "memory-health", "fail", "reboot the node"),
    "recovery of IMEX": ({"Field 230 0": [1, 5]}, "memory-health", "error", "nvidia-imex"),
    "InfoROM": ({"ValidateInforom": 14}, "memory-health", "warn", "flash the InfoROM"),
    "a reading fails": ({"RemappedRows": UNKNOWN}, "memory-health", "error", "nvidia-smi -q"),
    "lost between calls": ({"PcieReplayCounter": LOST}, "pcie", "fail", "reboot the node"),
    "at slowdown": ({"Temperature 0": [89]}, "thermal", "fail", "fans"),
    "at the top temperature": ({"Temperature 0": [87]}, "thermal", "warn", "fans"),
    "hot memory": ({"Field 82 0": [1, 96]}, "thermal", "warn", "fans"),
    "no margin left": (
        {"TemperatureThreshold 1": 3, "TemperatureThreshold 3": 3, "MarginTemperature": [{"marginTemperature": -1}]},
        *("thermal", "warn", "fans"),
    ),
    "thermal slowdown": ({REASONS: [0x48]}, "thermal", "fail", "fans"),
    "driver's slowdown": ({REASONS: [0x20]}, "thermal", "warn", "fans"),
    "hardware slowdown": ({REASONS: [0x8]}, "thermal", "fail", "cooling"),
    "power brake": ({REASONS: [0x88]}, "thermal", "fail", "power supplies"),
    "power limit": ({"EnforcedPowerLimit": [500_000]}, "thermal", "warn", "nvidia-smi -pl 700"),
    "clock set low": ({"ApplicationsClock 0": [1200]}, "thermal", "warn", "nvidia-smi -rac"),
    "clock locked low": ({REASONS: [0x2], "UtilizationRates": [{"gpu": 99}]}, "thermal", "warn", "nvidia-smi -rgc"),
    "a sensor fails": ({"Temperature 0": UNKNOWN}, "thermal", "error", "nvidia-smi -q"),
    "narrow link": ({"CurrPcieLinkWidth": [8]}, "pcie", "fail", "reseated"),
    "replays": ({"PcieReplayCounter": [20_000]}, "pcie", "warn", "reseated"),
    "NVLink down": ({"NvLinkState 7": [0]}, "nvlink", "fail", "reset all its GPUs"),
    "all NVLinks down": ({f"NvLinkState {link}": [0] for link in LINKS}, "nvlink", "fail", "reset all its GPUs"),
    "no NVLink shown": ({f"NvLinkState {link}": 3 for link in LINKS}, "nvlink", "fail", "reset all its GPUs"),
    "a bad route": ({"GpuFabricInfoV": [{"state": 3, "healthMask": 0x9A}]}, "nvlink", "fail", "reset all"),
    "no partition": ({"GpuFabricInfoV": [{"state": 3, "healthMask": 0x400}]}, "nvlink", "error", "fabricmanager"),
    "NVLink errors": ({"Field 162 3": [3, 11]}, "nvlink", "warn", "reset all its GPUs"),
    "NVLink errors up to Ampere": (
        {**{f"Field 163 {link}": 3 for link in LINKS}, "NvLinkErrorCounter 3 2": [10**7]},
        *("nvlink", "warn", "reset all its GPUs"),
    ),
    "no fabric manager": ({"GpuFabricInfoV": [{"state": 2}]}, "nvlink", "error", "nvidia-fabricmanager"),
    "fabric refused": ({"GpuFabricInfoV": [{"state": 3, "status": 23}]}, "nvlink", "error", "nvidia-fabricmanager"),
    "fabric unhealthy": ({"GpuFabricInfoV": [{"state": 3, "healthSummary": 2}]}, "nvlink", "fail", "reset all"),
    "fabric degraded": ({"GpuFabricInfoV": [{"state": 3, "healthMask": 1}]}, "nvlink", "warn", "reset all"),
    "lost": ({"state": "lost"}, "inventory", "fail", "reboot the node"),
    "silent": ({"state": "unknown"}, "inventory", "error", "nvidia-smi -L"),
    "no address": ({"PciInfo": UNKNOWN}, "inventory", "error", "nvidia-smi -L"),
    "in use": (BUSY, "inventory", "warn", "End that work"),
    "in use by a hidden process": ({"MemoryInfo_v2": [{"used": 2**30}]}, "inventory", "warn", "End that work"),
    "MIG with no slice": ({"MigMode": [1, 1], "MaxMigDeviceCount": [7]}, "inventory", "error", "Create slices"),
}


def in_fours(status):
    names = [name for name, (_, _, own, _) in FAULTS.items() if own == status]
    runs = -(-len(names) // 4)
    return [names[first::runs] for first in range(runs)]


@pytest.mark.parametrize(
    "faults",
    [
        *(names for status in ("fail", "error", "warn") for names in in_fours(status)),
        *(pytest.param([name], marks=pytest.mark.long) for name in FAULTS),
    ],
    ids=", ".join,
)
def test_a_fault_names_its_gpu_and_its_action(node, faults):
    first = list(FAULTS).index(faults[0])
    placed = {(first + at) % 8: FAULTS[name] for at, name in enumerate(faults)}
    for gpu, (answers, *_) in placed.items():
        node.set(gpu, answers)
    result = passive()
    assert sorted(alarms(result)) == sorted((check, status, gpu) for gpu, (_, check, status, _) in placed.items())
    for alarm in result.alarms:
        gpu = alarm["gpu"]["index"]
        assert (alarm["gpu"]["pci_address"], placed[gpu][3] in alarm["action"]) == (address(gpu), True)
    assert result.code == {"fail": 1, "error": 3, "warn": 0}[result.alarms[0]["status"]]
    assert len(result.having(check="thermal", status="pass")) >= 8 - len(faults)


@pytest.mark.parametrize(
    ("answers", "accepts", "demands"),
    [
        ({"EnforcedPowerLimit": [500_000]}, "power_limit_w = 500", "power_limit_w = 600"),
        ({"ApplicationsClock 0": [1200]}, "sm_clock_mhz = 1200", "sm_clock_mhz = 1500"),
        ({"CurrPcieLinkWidth": [8]}, "pcie_width = 8", "pcie_width = 16"),
        ({"EccMode": [0, 0]}, "ecc = false", "ecc = true"),
        ({"NvLinkState 7": [0], "GpuFabricInfoV": 3}, "nvlinks = 17", "nvlinks = 18"),
    ],
)
def test_the_sites_limit_takes_the_place_of_the_cards(node, answers, accepts, demands):
    node.set_all(answers)
    assert len(passive("--out", "run").alarms) == 8
    assert judged("report", "run", config(f"[limits]\n{accepts}")).verdict == "pass"
    assert len(judged("report", "run", config(f"[limits]\n{demands}")).having(status="fail")) == 8


def test_what_a_gpu_does_not_offer_is_not_checked_and_can_be_required(node):
    node.set_all(dict.fromkeys(["EccMode", "RemappedRows", *(f"TotalEccErrors {k}" for k in ("0 0", "1 0", "1 1"))], 3))
    result = passive("--out", "run")
    assert (result.verdict, {finding["status"] for finding in result.having(check="memory-health")}) == (
        "pass",
        {"skip"},
    )
    assert {p["check"] for p in judged("report", "run", "--require", "memory-health,drift").problems} == {
        "memory-health",
        "drift",
    }


def test_grace_has_pcie_x1_and_no_fabric_manager_on_the_host(node):
    grace = {"Name": ["NVIDIA GB200"], "CurrPcieLinkWidth": [1], "C2cModeInfoV": [{"isC2cEnabled": 1}]}
    node.set_all(grace | {"MemoryInfo_v2": [{"used": 2**32}]})
    assert passive().verdict == "pass"
    node.set(2, {"GpuFabricInfoV": [{"state": 2}]})
    [problem] = passive().problems
    assert "switch trays" in problem["action"] and "nvidia-fabricmanager" not in problem["action"]


def test_cards_with_no_bridge_have_their_nvlinks_down(node):
    node.set_all({"Name": ["NVIDIA H100 PCIe"], "GpuFabricInfoV": 3, **{f"NvLinkState {n}": [0] for n in LINKS}})
    assert passive().verdict == "pass"


@pytest.mark.parametrize(
    ("visible", "name", "fabric", "down", "status"),
    [
        ("0", "NVIDIA H200", True, LINKS, "fail"),
        ("0", "NVIDIA H200", False, LINKS, None),
        ("0,1,2,3", "NVIDIA H200", True, range(9), "warn"),
        ("0,1,2,3,4,5,6,7", "NVIDIA H200", True, range(2), "fail"),
        ("0,1", "Tesla V100-SXM2-32GB", False, LINKS, "warn"),
        ("0,1,2,3,4,5,6,7", "NVIDIA A100-SXM4-80GB", False, LINKS, "error"),
        ("0,1,2,3", "NVIDIA GB200", False, LINKS, "error"),
        ("0", "NVIDIA Z900", True, LINKS, "fail"),
    ],
)
def test_links_that_are_down_on_every_gpu_alike(node, monkeypatch, visible, name, fabric, down, status):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    node.set_all({"Name": [name], "GpuFabricInfoV": [{"state": 3 * fabric}], **{f"NvLinkState {n}": [0] for n in down}})
    assert {alarm["status"] for alarm in passive().alarms} == {status} - {None}


@pytest.mark.parametrize(("counts", "status"), [((4, 4, 5, 5), "warn"), ((6, 6, 6, 0), "fail")])
def test_half_of_a_mesh_has_unequal_counts(node, monkeypatch, counts, status):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
    node.set_all({"Name": ["Tesla V100-SXM2-16GB"], "GpuFabricInfoV": 3})
    for gpu, count in enumerate(counts):
        node.set(gpu, {f"NvLinkState {link}": [link < count] if link < 6 else 3 for link in LINKS})
    assert {alarm["status"] for alarm in passive().alarms} == {status}


@pytest.mark.parametrize(("config_space", "status"), [(b"\xff" * 4, "fail"), (b"\xde\x10\x35\x23", "error")])
def test_an_unknown_error_blames_a_gpu_only_if_the_bus_has_lost_it_too(node, config_space, status):
    node.set(3, {"state": "unknown"})
    node.plug(3, config_space)
    [alarm] = passive().alarms
    assert (alarm["status"], alarm["gpu"]["pci_address"]) == (status, address(3))


@pytest.mark.parametrize(("product", "ports"), [("SMDL=SW_MNG", "1 of 1"), ("ConnectX-7", "2 of 2")])
def test_the_adapter_that_manages_the_nvswitches_is_no_network_port(node, product, ports):
    node.port("mlx5_0")
    node.port("mlx5_1")
    for function in range(4):
        node.write(f"sys/bus/pci/devices/0000:05:00.{function}/vpd", product if function < 2 else "")
    (node.root / "sys/class/infiniband/mlx5_1/device").symlink_to(node.root / "sys/bus/pci/devices/0000:05:00.3")
    assert passive("--only", "network").having(check="network")[0]["message"].startswith(ports)


def test_mig_turns_an_a100s_links_off_and_a_t4_may_have_eight_lanes(node):
    node.set(1, {"MigMode": [1, 1], "MaxMigDeviceCount": [7], "slices": 1, **{f"NvLinkState {n}": [0] for n in LINKS}})
    assert passive().verdict == "pass"
    node.set_all({"Name": ["Tesla T4"]})
    node.set(2, {"CurrPcieLinkWidth": [8]})
    assert passive().verdict == "pass"


def test_a_grant_that_followed_the_loss_of_a_gpu_does_not_hide_it(node, monkeypatch):
    node.tools.gpus(*["ok"] * 7)
    unplug(node, 7)
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "7")
    [problem] = passive(config("gpus_per_node = 8")).problems
    assert (problem["status"], problem["value"], problem["limit"], problem["source"]) == ("fail", 7, 8, "gpus_per_node")


def unplug(node, gpu):
    shutil.rmtree(node.root / f"sys/bus/pci/devices/{address(gpu)}")


@pytest.mark.parametrize(
    ("bus", "expected", "status", "says", "named"),
    [
        ("gone", "site", "fail", "Only 7 of 8 GPUs are on the PCI bus", False),
        ("gone", "slurm", "fail", "Only 7 of 8 GPUs are on the PCI bus", False),
        ("dead", None, "fail", "fallen off the PCI bus", True),
        ("dead", "slurm", "fail", "fallen off the PCI bus", True),
        ("fine", "site", "error", "Only 7 of 8 GPUs can be seen", True),
        ("fine", None, "error", "shows 7 of 8 GPUs on the PCI bus", True),
    ],
)
def test_seven_of_eight(node, monkeypatch, bus, expected, status, says, named):
    node.tools.gpus(*["ok"] * 7)
    {"gone": lambda: unplug(node, 7), "dead": lambda: node.plug(7, b"\xff" * 4), "fine": list}[bus]()
    if expected == "slurm":
        monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    [problem] = passive(config("gpus_per_node = 8" if expected == "site" else "")).alarms
    assert (problem["status"], says in problem["message"]) == (status, True), problem
    assert (problem["gpu"] and problem["gpu"]["pci_address"]) == (address(7) if named else None)


@pytest.mark.parametrize(
    "fence", [{"SLURM_GPUS_ON_NODE": "2"}, {"NVIDIA_VISIBLE_DEVICES": "0,1"}, {"CUDA_VISIBLE_DEVICES": "0,1"}, {}]
)
def test_a_job_with_some_of_the_gpus_answers_for_those_alone(node, monkeypatch, fence):
    node.tools.gpus("ok", "ok")
    node.plug(5, b"\xff" * 4)
    node.log(xid(5, 79), xid(6, 48))
    for name, value in fence.items():
        monkeypatch.setenv(name, value)
    result = passive(config("" if fence else "gpus_per_node = 2"))
    unchecked, counted = (finding["message"] for finding in result.having(check="inventory"))
    assert (result.verdict, address(5) in unchecked, "of 8 on the node" in counted) == ("pass", True, True)


@pytest.mark.parametrize(
    ("visible", "tested"), [("5,2", [5, 2]), (f"{uuid(6)}, {uuid(1)[:12]}", [6, 1]), ("3,3", [3]), ("7,", [7])]
)
def test_cuda_visible_devices(node, monkeypatch, visible, tested):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    node.set(0, {"state": "lost"})
    node.set(4, {REASONS: [0x88], **BUSY})
    result = passive()
    assert (result.verdict, [finding["gpu"]["index"] for finding in result.having(check="pcie")]) == ("pass", tested)


def test_mig_slices_are_counted_and_their_card_is_judged(node, monkeypatch):
    node.set(2, {"MigMode": [1, 1], "MaxMigDeviceCount": [7], "slices": 2, "Temperature 0": [90]})
    assert alarms(passive(config("gpus_per_node = 8"))) == [("thermal", "fail", 2)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-00000002-0002-0000-0000-000000000000")
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "1")
    result = judged("node", "--only", "inventory,thermal,gpu-burn", "--skip", "telemetry")
    assert [(alarm["check"], alarm["gpu"]["uuid"]) for alarm in result.alarms] == [("thermal", uuid(2))]
    assert result.having(check="inventory")[0]["message"].startswith("1 x NVIDIA H200 MIG")
    assert "MIG is on" in result.having(check="gpu-burn", status="skip")[0]["message"]


def test_a_driver_and_library_mismatch_blames_no_hardware(node):
    node.tools.gpus("mismatch")
    node.log(xid(1, 48))
    result = passive()
    assert (result.code, "reboot the node" in result.problems[0]["action"]) == (3, True)


def test_with_no_gpu_that_answers_the_kernel_log_still_says_why(node):
    node.tools.gpus("no-driver")
    node.log(xid(1, 79), seconds_ago=30)
    [failed] = passive().having(status="fail")
    assert (failed["check"], failed["gpu"]["pci_address"]) == ("kernel-log", address(1))


def test_an_earlier_xid_warns_while_its_gpu_answers_and_ages_away(node):
    node.log(xid(3, 119), seconds_ago=20)
    result = passive("--out", "run")
    assert (alarms(result), result.alarms[0]["gpu"]["uuid"]) == ([("kernel-log", "warn", 3)], uuid(3))
    assert "before this run" in result.alarms[0]["message"] and "reset the GPU" in result.alarms[0]["action"]
    assert judged("report", "run", config('[limits]\nxid_history = "10s"')).verdict == "pass"


def test_an_earlier_xid_fails_a_gpu_that_is_gone(node):
    node.set(4, {"state": "unknown"})
    node.log(f"NVRM: The NVIDIA GPU {address(4)}", "NVRM: (PCI ID: 10de:2335) installed in this system has")
    node.log("NVRM: fallen off the bus and is not responding to commands.")
    assert alarms(passive()) == [("kernel-log", "fail", 4), ("inventory", "error", 4)]


def test_a_programs_xid_is_held_against_the_gpu_only_if_it_follows_it(node):
    node.log(*(xid(2, 31, f"pid=1, name={program}, Ch 8") for program in ("python", "lammps", "gmx")))
    assert alarms(passive()) == [("kernel-log", "warn", 2)]


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_text("")], ids=["absent", "empty"])
def test_a_kernel_log_that_cannot_be_read_is_not_checked(node, harm):
    harm(node.root / "dev/kmsg")
    result = passive("--out", "run")
    assert (result.verdict, [finding["status"] for finding in result.having(check="kernel-log")]) == ("pass", ["skip"])
    assert judged("report", "run", "--require", "kernel-log").code == 3


@pytest.mark.skipif(not os.access("/dev/kmsg", os.R_OK), reason="needs the kernel log")
def test_the_real_kernel_log_is_read_to_its_end(tools, monkeypatch):
    monkeypatch.delenv("GPU_PROBE_HOST_ROOT")
    passive("--only", "kernel-log")
    [outcome] = [outcome for outcome in records(".", "outcome") if outcome["check"] == "kernel-log"]
    assert outcome["state"] == ("done" if run("dmesg").stdout else "skipped")


@pytest.mark.parametrize(
    ("port", "limits", "status", "says"),
    [
        ({"state": "1: DOWN"}, "", None, ""),
        ({"state": "1: DOWN"}, 'ports = ["mlx5_0"]', None, ""),
        ({"state": "1: DOWN"}, 'ports = "mlx5_0, mlx5_1:1"', "fail", "mlx5_1:1 is DOWN (Polling)"),
        ({"state": "2: INIT"}, "", "warn", "subnet manager"),
        ({"state": "2: INIT"}, 'ports = ["mlx5_1"]', "error", "subnet manager"),
        ({}, 'ports = ["mlx5_9"]', "error", "no port mlx5_9"),
        ({"rate": "200 Gb/sec (2X NDR)"}, "port_gbps = 400", "fail", "low rate"),
        ({"rate": "100 Gb/sec (1X NDR)"}, "", "warn", "single lane"),
        ({"rate": "25 Gb/sec (1X EDR)", "layer": "Ethernet"}, "", None, ""),
        ({"link_downed": 11}, "", "warn", "link_downed"),
        ({"link_downed": 1, "symbol_error": "N/A (no PMA)"}, "", None, ""),
        ({"symbol_error": 65535}, "", "warn", "symbol_error"),
    ],
)
def test_network_ports(node, port, limits, status, says):
    node.port("mlx5_0")
    node.port("mlx5_1", **port)
    found = passive("--only", "network", config(f"[limits]\n{limits}")).alarms
    assert [(alarm["status"], says in alarm["message"] + alarm["action"]) for alarm in found] == [
        (status, True)
    ] * bool(status)


def test_roce_counts_its_flaps_on_its_interface_and_efa_is_known_by_its_driver(node):
    node.port("mlx5_0", layer="Ethernet")
    node.port("rdmap79s0", layer="Unknown", rate="100 Gb/sec (4X EDR)")
    node.write("sys/class/infiniband/rdmap79s0/device/vendor", "0x1d0f")
    (node.root / "sys/class/infiniband/rdmap79s0/device/driver").symlink_to("../../bus/pci/drivers/efa")
    [finding] = passive("--only", "network").having(code="network.ok")
    assert finding["message"] == "2 of 2 ports active: EFA at 100 Gb/s, RoCE at 400 Gb/s."
    node.write("sys/class/infiniband/mlx5_0/device/net/eth2/carrier_down_count", "40\n")
    assert [alarm["value"] for alarm in passive("--only", "network").alarms] == [40]


def test_a_low_limit_on_locked_memory_matters_only_beside_rdma(node):
    def limited():
        def lower():
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))

        result = Verdict(run(*PROBE, "node", "--only", "host", "--format", "json", preexec_fn=lower))
        return any("LimitMEMLOCK" in alarm["action"] for alarm in result.alarms)

    assert not limited()
    node.port("mlx5_0")
    assert limited()


def test_the_jobs_own_limits_count_where_it_loads_the_gpus(node, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    node.write("proc/self/cgroup", "0::/slurm/job_7/step_0\n")
    node.write("sys/fs/cgroup/slurm/job_7/memory.max", 2**30)
    node.write("sys/fs/cgroup/slurm/job_7/step_0/memory.max", "max\n")
    assert not [alarm for alarm in judged("node", "--only", "host").alarms if "Ask for more" in alarm["action"]]
    found = judged("node", "--only", "host,gpu-burn").alarms[:2]
    assert [(alarm["value"], alarm["unit"], alarm["limit"]) for alarm in found] == [(1, "CPUs", 16), (1, "GiB", 16)]


def test_a_gpu_in_use_is_left_out_of_every_load(node):
    node.set(1, BUSY)
    node.tools.install("gpu_burn", "")
    [problem, *_] = judged("node", "--only", "gpu-burn").problems
    assert (problem["status"], problem["gpu"]["index"]) == ("error", 1)
    assert problem["message"] == "The GPU is in use by process 4242 (1,024 MiB), so no load test ran on it."
    assert node.tools.call("gpu_burn")[2].split(",") == [uuid(gpu) for gpu in range(8) if gpu != 1]
    probe("node", "--only", "gpu-burn", config("share_gpus = true"))
    assert uuid(1) in node.tools.call("gpu_burn")[2]
    assert passive(config("share_gpus = true")).verdict == "pass"


def test_serial_numbers_reach_the_report_and_are_no_drift(node):
    node.set(2, {"Serial": ["1650000000002"]})
    result = judged("node", "--level=passive")
    serials = {uuid(index): f"165000000000{2 * (index == 2)}" for index in range(8)}
    assert (result.verdict, result.report["machines"][0]["serials"]) == ("pass", serials)


def test_virtual_functions_show_their_physical_port(node):
    def plug(adapter, address, model, physical=None):
        node.port(adapter, layer="Ethernet")
        node.write(f"sys/class/infiniband/{adapter}/hca_type", f"{model}\n")
        node.write(f"sys/bus/pci/devices/{address}/vendor", "0x15b3\n")
        (node.root / f"sys/class/infiniband/{adapter}/device").symlink_to(node.root / f"sys/bus/pci/devices/{address}")
        if physical:
            (node.root / f"sys/bus/pci/devices/{address}/physfn").symlink_to(f"../{physical}")

    plug("mlx5_0", "0000:40:00.0", "MT4129")
    plug("mlx5_1", "0000:40:00.1", "MT4129")
    plug("mlx5_2", "0000:40:00.2", "MT4126", physical="0000:40:00.0")
    plug("mlx5_3", "0000:40:01.2", "MT4126", physical="0000:40:00.1")
    for function in (0, 1):  # A virtual machine does not see the physical function.
        plug(f"mlx5_{4 + function}", f"0000:50:00.{function}", "MT4126")
    assert sysfs.hcas()[-1].pci_address == "0000:50:00.1"
    assert [nic.function_of for nic in sysfs.nics()] == [None, None, "mlx5_0:1", "mlx5_1:1", *["0000:50:00"] * 2]


def test_the_spec_is_compared_with_what_the_driver_and_sysfs_say(node):
    for number, firmware in enumerate(["28.43.1014", "28.39.1002"]):
        node.port(f"mlx5_{number}")
        node.write(f"sys/class/infiniband/mlx5_{number}/hca_type", "MT4129\n")
        node.write(f"sys/class/infiniband/mlx5_{number}/fw_ver", f"{firmware}\n")
    node.write("proc/cpuinfo", "processor\t: 0\nmodel name\t: Intel(R) Xeon(R) Platinum 8480+\n")
    gpus = 'gpu_model = "H200"\ngpu_count = 8\ngpu_memory_gib = 141\npcie_generation = 5\ndriver = "580"\n'
    nics = 'nic_model = "ConnectX-7"\nnic_count = 2\nnic_firmware = "28.43"\n'
    result = passive(config(f'[spec]\n{gpus}{nics}cpu_model = "Intel Xeon Platinum 8480+"\nram_gib = 1e6'))
    assert [alarm["parts"] for alarm in result.problems] == [["spec:ram_gib"], ["spec:nic_firmware"]]
    assert len(result.having(code="spec.met")) == 8
