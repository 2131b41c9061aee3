"""Holds the faults that enter one node's recorded readings, because no drill may cause them in real hardware."""

import copy
from collections.abc import Callable
from typing import Any

import msgspec

from gpu_probe._checks.health.ports import is_named
from gpu_probe._checks.workloads import kernel_faults
from gpu_probe._drill import platform_edits
from gpu_probe._drill.spec import SLICES_VARY, CannotInject
from gpu_probe._model.records import Manifest
from gpu_probe._parsers import kernel_log
from gpu_probe._rules import tables

Line = dict[str, Any]


class Node:
    """A node's records, as JSON. The fault goes to the node's first GPU."""

    def __init__(self, lines: list[Line], manifest: Manifest) -> None:
        self.lines, self.manifest, self.limits = lines, manifest, manifest.config.limits
        self.gpu: Line = next(line for line in lines if line["kind"] == "devices")["gpus"][0]

    def readings(self, check: str) -> list[Line]:
        lines = [line for line in self.lines if line.get("check") == check and not line.get("slot")]
        if not (readings := [line["data"] for line in lines if "data" in line]):
            raise CannotInject(
                next((line["detail"] for line in lines if "detail" in line), f"{check} measured nothing")
            )
        return readings

    def state(self, check: str, *needed: str) -> Line:
        return _showing(self.of_gpu(self.readings(check)), *needed)

    def of_gpu(self, sections: list[Line]) -> Line:
        return next(section for section in sections if section["gpu"]["index"] == self.gpu["index"])

    def gpu_inventory(self) -> Line:
        gpu_inventory: Line = self.readings("inventory")[0]["survey"]
        return gpu_inventory

    def last_counts(self) -> Line:
        """Returns the counters at the end of the load. It adds them first, as unchanged counters are not stored."""
        windows = [window for window in self.readings("telemetry") if "counts" in window]
        latest = next(window["counts"] for window in reversed(windows) if "memory" in window["counts"])
        counts: Line = copy.deepcopy(latest) | {"time": windows[-1]["counts"]["time"]}
        windows[-1]["counts"] = counts
        return counts

    def xid(self, code: int, **more: object) -> Line:
        return {"kind": "Xid", "code": code, "address": self.gpu["pci_address"], "lines": 1, **more}


Edit = Callable[[Node], object]


def _showing(section: Line, *fields: str) -> Line:
    """Returns the section if it has the fields. A fault that the hardware cannot report must not count as caught."""
    for field in (field for field in fields if section.get(field) is None):
        raise CannotInject(f"the GPU does not show its {field}")
    return section


def _set(check: str, **fields: object) -> Edit:
    return lambda node: node.state(check, *fields).update(fields)


def _lose_the_gpu(node: Node) -> None:
    gpu_inventory = node.gpu_inventory()
    gpu_inventory["gpus"].remove(node.gpu)
    gpu_inventory["silent"].append({"gpu": node.gpu, "error": "GPU is lost", "lost": True})


def _hold_the_gpu(node: Node) -> None:
    if node.manifest.config.share_gpus:
        raise CannotInject("share_gpus allows it")
    node.gpu_inventory()["busy"].append({"gpu": node.gpu, "pids": [4242], "used_mib": 9000})


def _turn_ecc_off(node: Node) -> None:
    if node.limits.ecc is False or (node.limits.ecc is None and tables.model(node.gpu["name"]).ecc_optional):
        raise CannotInject("ECC is not asked for here")
    node.state("memory-health", "ecc")["ecc"] = False


def _overheat(node: Node) -> None:
    section = node.state("thermal", "slowdown_c")
    for sample in section["samples"]:
        sample["temperature_c"] = section["slowdown_c"] + 1


def _brake(node: Node) -> None:
    for sample in node.state("thermal")["samples"]:
        _showing(sample, "throttle_reasons")["throttle_reasons"] = ["hw_slowdown", "power_brake"]


def _halve_the_power_limit(node: Node) -> None:
    section = node.state("thermal", "power_limit_w")
    section["power_limit_w"] = (node.limits.power_limit_w or section["power_limit_w"]) / 2


def _pcie(node: Node, needed: str) -> Line:
    if (link := node.state("pcie", needed)).get("c2c"):
        raise CannotInject("the GPU is not attached by PCIe")
    return link


def _narrow_the_link(node: Node) -> None:
    _pcie(node, "width")["width"] = 2


def _drop_an_nvlink(node: Node) -> None:
    if not (links := node.state("nvlink")).get("up"):
        raise CannotInject("the GPU has no NVLink")
    links.setdefault("down", []).append(links["up"].pop())


def _active_port(node: Node, ports: list[Line]) -> Line:
    needed = (port for port in ports if not node.limits.ports or is_named(port["name"], node.limits.ports))
    if not (port := next((port for port in needed if port.get("state") == "ACTIVE"), None)):
        raise CannotInject("the node has no active InfiniBand, RoCE or EFA port")
    return port


def _drop_a_port(node: Node) -> None:
    _active_port(node, node.readings("network")[0]["ports"]).update(state="DOWN", physical_state="Polling")


def _flap_a_port(node: Node) -> None:
    if "link_downed" not in (counts := _active_port(node, node.last_counts().get("ports", [])).get("counts", {})):
        raise CannotInject("the port does not count how often it went down")
    counts["link_downed"] += 1


def _lose_packets(node: Node) -> None:
    if "packet_seq_err" not in (counts := _active_port(node, node.last_counts().get("ports", [])).get("counts", {})):
        raise CannotInject("the port does not count lost packets")
    counts["packet_seq_err"] += 1_000_000


def _fail_a_test_of_dcgm(node: Node) -> None:
    index, test = node.gpu["index"], node.readings("dcgm")[0]["diag"]["tests"][-1]
    test["results"] = [[gpu, "fail" if gpu == index else status] for gpu, status in test["results"]]
    test["problems"] = [{"text": f"Found 7 faulty memory elements on GPU {index}", "gpu": index, "error_id": 52}]


def _log_an_xid(node: Node) -> None:
    [log] = node.readings("kernel-log")
    log["events"].append(node.xid(48, uptime=log["uptime"]))


def _hear_an_xid(node: Node) -> None:
    if not (window := node.readings("telemetry")[-1]).get("hears_xids"):
        raise CannotInject("neither the kernel log nor NVML reports Xids here")
    window.setdefault("events", []).append(node.xid(79))


def _events(message: str, uptime: float) -> list[Line]:
    """The message goes through the real parser, so that the drill tests its signature too."""
    events: list[Line] = msgspec.to_builtins(kernel_log.parse([f"3,1,{int(uptime * 1e6)},-;{message}"]).events())
    return events


def _log_a_nic_fault(node: Node) -> None:
    [log] = node.readings("kernel-log")
    # No real device is in this PCI domain, so the fault cannot land on a GPU.
    message = "mlx5_core ffff:5e:00.0: poll_health:819:(pid 0): device's health compromised - reached miss count"
    log["events"] += _events(message, log["uptime"])


def _hear_a_pcie_error(node: Node) -> None:
    # NVML does not report this, so the kernel log must be readable.
    if "kernel-log" in node.manifest.checks:
        node.readings("kernel-log")
    address = _showing(node.gpu, "pci_address")["pci_address"]
    message = f"nvidia {address}: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer"
    node.readings("telemetry")[-1].setdefault("events", []).extend(_events(message, uptime=3600))


def _count_an_ecc_error(node: Node) -> None:
    _showing(node.of_gpu(node.last_counts()["memory"]), "uncorrected")["uncorrected"] += 1


def _in_the_burn(node: Node, field: str, value: object) -> None:
    if "burn" not in node.manifest.checks:  # Then the fault never shows.
        return
    if not (windows := [w for w in node.readings("telemetry") if w.get("load") == "burn" and "gpus" in w]):
        raise CannotInject("the burn was not sampled")
    for table in (window["gpus"][0] for window in windows):
        _showing({field: table[field][0]}, field)
        table[field] = [value] * len(table[field])


def _lower_the_generation(node: Node) -> None:
    _pcie(node, "max_generation")
    _in_the_burn(node, "pcie_generation", 1)


def _change_a_fingerprint(node: Node) -> None:
    marks = node.readings("arithmetic")[0]["fingerprints"]
    marks["fp32 products"] = "0" * len(marks["fp32 products"])


def _slower(check: str, field: str, share: float, **setting: object) -> Edit:
    def edit(node: Node) -> None:
        for reading in (reading for reading in node.readings(check) if field in reading):
            if reading["setting"]["card"].get("is_slice"):
                raise CannotInject(SLICES_VARY)
            reading[field] *= 1 - share
            reading["setting"].update(setting)

    return edit


def _slow_on_another_board(node: Node) -> None:
    node.readings("inventory")[0]["machine"] = "Another board"
    _slower("burn", "tflops", 0.2)(node)


def _outvote_an_sm(node: Node) -> None:
    dissent = {"sm": kernel_faults.SM, "unit": "tensor-bf16", "threads": 1, "first_thread": 77}
    node.readings("sm")[-1]["dissents"] = [dissent]


def _cut_short(node: Node) -> None:
    del node.lines[len(node.lines) // 2 :]


EDITS: dict[str, Edit] = {
    "lost-gpu": _lose_the_gpu,
    "busy-gpu": _hold_the_gpu,
    "other-driver": lambda node: node.gpu_inventory().update(driver="470.57.02"),
    "not-as-ordered": lambda node: node.gpu_inventory().update(driver="390.157"),
    "ecc-off": _turn_ecc_off,
    "overheated": _overheat,
    "power-brake": _brake,
    "low-power-limit": _halve_the_power_limit,
    "narrow-pcie": _narrow_the_link,
    **platform_edits.EDITS,
    "old-xid": _log_an_xid,
    "xid-under-load": _hear_an_xid,
    "old-nic-fault": _log_a_nic_fault,
    "pcie-error-under-load": _hear_a_pcie_error,
    "heat-under-load": lambda node: _in_the_burn(node, "throttle_reasons", ["hw_slowdown", "hw_thermal"]),
    "slow-pcie-under-load": _lower_the_generation,
    "outvoted-bits": _change_a_fingerprint,
    "outvoted-sm": _outvote_an_sm,
    "absent-sm": lambda node: node.readings("sm")[-1].update(absent={"fp32": 1}),
    "uncorrectable-ecc": _set("memory-health", uncorrected=2),
    "ecc-under-load": _count_an_ecc_error,
    "remap-pending": _set("memory-health", remap_pending=True),
    "remap-failed": _set("memory-health", remap_failed=True),
    "slower-than-peers": _slower("burn", "tflops", 0.2, throttle_reasons=["power_cap"]),
    "slowed-by-heat": _slower("burn", "tflops", 0.2, throttle_reasons=["sw_thermal"]),
    "slow-on-another-board": _slow_on_another_board,
    "impossible-speed": lambda node: node.readings("burn")[-1].update(tflops=1e6),
    "slow-memory": _slower("memory", "gbps", 0.2),
    "slow-host-link": _slower("transfer", "gbps", 0.5),
    "nvlink-down": _drop_an_nvlink,
    "port-down": _drop_a_port,
    "dcgm-fault": _fail_a_test_of_dcgm,
    "port-flap": _flap_a_port,
    "packet-loss": _lose_packets,
    "silent-node": _cut_short,
}
