"""The kernel's words of trouble besides Xids: in saved logs, from before a run, and under load."""

import re
import time

import pytest
from kernel_judging import (
    BUS,
    CONFINED,
    DAY,
    GPUS,
    alarms,
    before_the_run,
    codes,
    statuses,
    timed,
    under_load,
)
from kernel_lines import APEI, FAULTS, HEALTHY, NIC, NOT_UNDERSTOOD, OOM_KILL, apei, corrected
from machine import address, xid
from saved import BOOT, WAYS, dmesg, each_line, findings, verdict
from under_load import during_a_burn

from gpu_probe._judge import catalogue
from gpu_probe._model.gpu_inventory import GpuInventory, SilentGpu
from gpu_probe._parsers import kernel_log
from gpu_probe._parsers.kernel_signatures import SIGNATURES

LINE_OF = {name: line for name, _, _, line in reversed(FAULTS)}
START = "Linux version 6.8.0-45-generic (buildd@lcy02) #45-Ubuntu SMP"
DOWN, UP = f"{NIC} ibp94s0: Link down", f"{NIC} ibp94s0: Link up"
each_fault = pytest.mark.parametrize(("name", "status", "part", "line"), FAULTS, ids=[fault[0] for fault in FAULTS])


def fatal_on(place):
    return f"pcieport 0000:10:01.0: AER: Uncorrectable (Fatal) error message received from {place}"


@each_fault
def test_a_fault_gets_its_code_and_names_its_device(name, status, part, line):
    [finding] = findings(dmesg(BOOT, line))
    assert finding.code == f"kernel-log.{name}"
    assert finding.status == status
    assert finding.parts == ((part,) if part else ())
    assert finding.gpu is None
    assert finding.node is None
    assert finding.origin == "log:2"
    assert part.partition(":")[2] in finding.message


@pytest.mark.parametrize(
    ("prefix", "node"),
    [
        ("", None),
        ("[Thu Jul 18 16:04:01 2024] ", None),
        ("2024-07-18T16:04:01,123456+00:00 ", None),
        ("kern  :err   : [ 9120.551020] ", None),
        ("3,3964,9120551020,-;", None),
        ("[ 9120.551020][ T1234] ", None),
        ("2024-07-18 16:04:01 [ 9120.551020] ", None),
        ("Jul 18 16:04:01 gpu7 kernel: ", "gpu7"),
        ("2024-07-18T16:04:01.1+00:00 gpu7 kernel: [ 9120.551020] ", "gpu7"),
        ("gpu7: [ 9120.551020] ", "gpu7"),
        ("gpu7: ", "gpu7"),
        (" 3: [ 9120.551020] ", "task 3"),
    ],
)
def test_every_form_of_the_log_gives_the_same_code_and_the_right_node(prefix, node):
    for name, _, _, line in FAULTS:
        [finding] = findings(f"{prefix}{line}\n")
        assert finding.code == f"kernel-log.{name}", line
        assert finding.node == node, line


@pytest.mark.parametrize("way", WAYS)
def test_a_log_gives_the_same_findings_however_it_was_saved(way):
    text = dmesg(BOOT, *LINE_OF.values(), *NOT_UNDERSTOOD[:2])
    assert [f.message for f in findings(WAYS[way](text))] == [f.message for f in findings(text)]


def test_the_parser_claims_every_line_of_a_fault():
    assert [line for *_, line in FAULTS if not kernel_log.Parser().feed(line)] == []


def test_every_signature_has_a_code_and_an_action():
    for name in (name for name, signature in SIGNATURES.items() if signature.role != "noise"):
        assert catalogue.of_a_run()[f"kernel-log.{name}"].action, name


@pytest.mark.parametrize("line", HEALTHY)
def test_a_line_of_a_healthy_node_stays_quiet(line):
    assert verdict(dmesg(START, BOOT, line)) == "pass"
    assert codes(before_the_run(START, line)) == ["ok"]


def test_a_healthy_node_stays_quiet_over_many_boots():
    boot = each_line("Jul 18 16:04:01 gpu7 kernel: ")("\n".join([START, *HEALTHY, DOWN, UP]))
    assert alarms(boot * 3) == []


def test_an_oom_kill_explains_its_call_trace_but_not_a_bug_after_it():
    assert verdict(dmesg(BOOT, *OOM_KILL)) == "pass"
    assert codes(alarms(dmesg(BOOT, *OOM_KILL, NOT_UNDERSTOOD[0]))) == ["not-understood"]


@pytest.mark.parametrize("line", ["BUG: the loss is NaN", "Oops: no such file", UP, DOWN, "a invoked oom-killer: x"])
def test_a_bare_line_that_proves_nothing_is_not_taken_for_a_kernel_log(line):
    assert not kernel_log.parse([line]).certain


@pytest.mark.parametrize("name", ["nic-power-low", "pcie-uncorrected", "pcie-recovery-failed"])
def test_what_healthy_nodes_print_at_boot_counts_only_later(name):
    line = LINE_OF[name]
    assert verdict(timed((12, line))) == "pass"
    assert verdict(f"[Thu Jul 18 16:04:01 2024] {START}\n[Thu Jul 18 16:04:31 2024] {line}\n") == "pass"
    assert verdict(timed((12, line), (5000, line))) == "warn"
    assert verdict(timed((5000, line), (0, START), (12, line))) == "warn"


def test_a_machine_check_from_before_the_boot_only_warns():
    line = "mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 6: ee2000000040110a"
    assert statuses(alarms(timed((0.3, line), (0.3, "mce: [Hardware Error]: TSC 0 ADDR fef20100")))) == ["warn"]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([START, DOWN], []),
        ([START, DOWN, DOWN, DOWN, DOWN], []),
        ([START, DOWN, UP, DOWN, UP], []),
        ([START, UP, DOWN], ["nic-link-down"]),
        ([START, UP, *[DOWN, UP] * 3], ["nic-link-down"]),
        ([DOWN], ["nic-link-down"]),
    ],
)
def test_a_link_counts_if_it_stays_down_or_flaps_but_a_spare_port_does_not(lines, expected):
    assert codes(alarms(timed(*((5000, line) for line in lines)))) == expected
    assert statuses(before_the_run(*lines)) == ["pass"]


@pytest.mark.parametrize(
    ("count", "gap", "expected"), [(9, 1, "pass"), (10, 1, "warn"), (99, 3600, "pass"), (100, 3600, "warn")]
)
@pytest.mark.parametrize(
    ("name", "lines"),
    [
        ("pcie-corrected-storm", corrected("0000:5e:00.0")),
        ("pcie-corrected-storm", corrected("0000:5e:00.0")[:1]),
        ("pcie-corrected-storm", apei("corrected", "PCIe error", "device_id: 0000:5e:00.0")),
        ("memory-corrected-storm", ["EDAC MC0: 1 CE memory read error on CPU0_DIMM_A1 (channel:0 slot:0)"]),
        ("hardware-corrected-storm", ["mce: [Hardware Error]: Machine check events logged"]),
        ("hardware-corrected-storm", apei("corrected", "memory error")),
    ],
)
def test_corrected_errors_count_only_as_a_storm(name, lines, count, gap, expected):
    [finding] = findings(timed(*((1000 + gap * at, line) for at in range(count) for line in lines)))
    assert finding.status == expected
    assert codes([finding]) == ["ok" if expected == "pass" else name]


def test_a_storm_is_timed_by_the_time_of_day_too():
    def log(stamp):
        return "".join(f"{stamp.format(at)} gpu7 kernel: {corrected('0000:5e:00.0')[1]}\n" for at in range(10, 25))

    assert verdict(log("Jul 18 16:04:{}")) == "warn"
    assert verdict(log("Jul {} 16:04:01")) == "pass"


def test_a_few_corrected_errors_on_each_of_many_devices_are_no_storm():
    assert alarms(timed(*((900, line) for bus in range(30) for line in corrected(f"0000:{bus:02x}:00.0")))) == []


@pytest.mark.parametrize(
    ("lines", "name", "parts"),
    [
        (apei("fatal", "PCIe error", "device_id: 0000:5e:00.0"), "pcie-fatal", ("pci:0000:5e:00.0",)),
        (apei("recoverable", "PCIe error", "device_id: 0000:5e:00.0"), "pcie-uncorrected", ("pci:0000:5e:00.0",)),
        (apei("recoverable", "memory error"), "memory-uncorrectable", ()),
        (apei("fatal", "general processor error"), "firmware-fatal-error", ()),
        ([APEI], "not-understood", ()),
        ([APEI, *apei("corrected", "memory error")], "not-understood", ()),
    ],
)
def test_a_report_of_the_firmware_is_one_finding(lines, name, parts):
    [finding] = alarms(dmesg(BOOT, *lines))
    assert codes([finding]) == [name]
    assert finding.parts == parts


@pytest.mark.parametrize("proof", [f"nvidia {address(1)}: enabling device (0140 -> 0142)", xid(1, 45)])
def test_a_pcie_error_names_the_gpu_if_the_log_shows_that_it_is_one(proof):
    [finding] = alarms(dmesg(proof, fatal_on(address(1)), "pcieport 0000:10:01.0: AER: device recovery failed"))
    assert finding.gpu.pci_address == address(1)
    assert finding.parts == ()


def test_a_gpu_of_one_host_is_no_gpu_of_another():
    [finding] = alarms(f"gpu1: {dmesg(xid(1, 45))}gpu2: {dmesg(fatal_on(address(1)))}")
    assert finding.gpu is None


def test_a_pcie_error_names_a_gpu_of_the_survey():
    assert [finding.gpu for finding in under_load(fatal_on(address(1)))] == [GPUS[1]]


def test_the_driver_names_the_gpu_that_needs_a_reset():
    line = "NVRM: Rate limiting prints for GPU at PCI:0000:1c:00 (1 of 30). The GPU likely needs to be reset."
    assert [finding.gpu for finding in under_load(line)] == [GPUS[1]]


def test_a_confined_job_is_not_told_of_another_jobs_gpu():
    lines = fatal_on(address(1)), "pcieport 0000:10:01.0: AER: device recovery failed"
    assert under_load(*lines, gpu_inventory=CONFINED) == []


@pytest.mark.parametrize(
    ("line", "status"),
    [
        (fatal_on(address(0)), "fail"),
        (LINE_OF["memory-uncorrectable"], "fail"),
        (LINE_OF["nic-firmware-failed"], "warn"),
        (LINE_OF["gpu-reset-required"], "warn"),
    ],
)
def test_a_confined_job_fails_only_for_its_own_gpu_or_the_whole_node(line, status):
    assert statuses(under_load(line, gpu_inventory=CONFINED)) == [status]


@each_fault
def test_an_earlier_fault_warns_unless_only_a_reboot_can_end_it(name, status, part, line):
    lasting = dict.fromkeys(("memory-uncorrectable", "machine-check", "gpu-reboot-required"), "fail")
    passing = dict.fromkeys(("file-server-lost", "peermem-not-loaded"), "pass")
    assert statuses(before_the_run(line)) == [(lasting | passing).get(name, "warn")]
    assert statuses(before_the_run(line, age=8 * DAY)) == ["pass"]


def test_a_record_of_the_previous_boot_does_not_fail_a_repaired_node():
    assert statuses(before_the_run(*apei("fatal", "memory error"), at=2)) == ["warn"]


def test_an_earlier_pcie_error_fails_a_gpu_that_is_gone():
    gpu_inventory = GpuInventory(GPUS[:1], (SilentGpu(GPUS[1], "Unknown Error", lost=False),), bus=BUS)
    assert statuses(before_the_run(fatal_on(address(1)), gpu_inventory=gpu_inventory)) == ["fail"]


@pytest.mark.parametrize("line", NOT_UNDERSTOOD)
def test_an_error_with_no_signature_is_no_pass_and_only_warns_a_run(line):
    [finding] = findings(dmesg(BOOT, line))
    assert finding.code == "kernel-log.not-understood"
    assert finding.status == "error"
    assert finding.origin == "log:2"
    assert line.rstrip(".") in finding.message
    assert statuses(before_the_run(line)) == ["warn"]
    assert statuses(under_load(line)) == ["warn"]


@pytest.mark.parametrize(
    "lines",
    [
        ["Call Trace:"],
        ["WARNING: CPU: 3 PID: 1 at arch/x86/events/core.c:1573 x86_pmu_start+0xc2/0x100", "Call Trace:"],
        ["Uhhuh. NMI received for unknown reason 2d on CPU 12."],
        ["hfi1 0000:18:00.0: a fatal error stopped the device"],
    ],
)
def test_a_warning_with_no_signature_counts_only_in_a_saved_log(lines):
    [finding] = findings(dmesg(BOOT, *lines))
    assert finding.code == "kernel-log.warning-not-understood"
    assert finding.status == "warn"
    assert statuses(before_the_run(*lines)) == ["pass"]
    assert under_load(*lines) == []


def test_the_first_lines_that_are_not_understood_and_the_last_are_listed():
    found = findings(dmesg(*(f"BUG: Bad page state in process python pfn:{at}" for at in range(500))))
    assert [finding.origin for finding in found] == ["log:1", "log:2", "log:3", "log:4", "log:500"]


def test_the_call_trace_of_a_fault_is_not_listed_again():
    assert codes(findings(dmesg(LINE_OF["soft-lockup"], "Modules linked in: nvidia", "Call Trace:"))) == ["soft-lockup"]


def test_a_long_line_full_of_the_tables_words_takes_no_time():
    pieces = [re.sub(r".{12}$", "", line) for *_, line in FAULTS] + ["a" * 99 + " fatal Correct", "NVRM: GPU "]
    began = time.process_time()
    kernel_log.parse(f"[ 1.000000] {f'{piece} ' * (2**16 // len(piece))}" for piece in pieces)
    assert time.process_time() - began < 0.2 * len(pieces)


def test_the_telemetry_tells_of_each_device_that_fails_under_load(node):
    lines = fatal_on(address(3)), fatal_on("0000:5e:00.0"), fatal_on("0000:5f:00.0"), *OOM_KILL
    result = during_a_burn(node, lambda: node.log(*lines))
    assert {alarm["code"] for alarm in result.alarms} == {"kernel-log.pcie-fatal"}
    assert {alarm["gpu"]["index"] for alarm in result.alarms if alarm["gpu"]} == {3}
    assert {part for alarm in result.alarms for part in alarm["parts"]} == {"pci:0000:5e:00.0", "pci:0000:5f:00.0"}
    assert result.verdict == "fail"
