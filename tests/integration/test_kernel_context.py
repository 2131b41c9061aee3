"""Kernel messages whose meaning depends on the log around them: the boot, the device, and earlier counts."""

import time

import pytest
from kernel_judging import DAY, alarms, before_the_run, codes, statuses, stored, timed
from kernel_lines import NIC, NIC_PART, PORT, PORT_PART, corrected
from machine import address
from saved import BOOT, dmesg, findings, problems, smi, verdict
from under_load import during_a_burn

from gpu_probe._checks.health import kernel_faults
from gpu_probe._parsers import kernel_log
from gpu_probe._parsers.kernel_signatures import SIGNATURES

START = "Linux version 6.8.0-45-generic (buildd@lcy02) #45-Ubuntu SMP"
PLUGGED, UNPLUGGED = (f"{NIC}: Port module event: module 0, Cable {state}" for state in ("plugged", "unplugged"))
CORRECTED = corrected("0000:5e:00.0")[0]
UNSTAMPED = f"""{START}
Command line: BOOT_IMAGE=/vmlinuz root=UUID=1 ro
ACPI Error: Aborting method _SB.PCI0._OSC due to previous error (AE_ALREADY_EXISTS)
pci 0000:3a:01.0: BAR 7: failed to assign [io  size 0x1000]
platform regulatory.0: Direct firmware load for regulatory.db failed with error -2
{PORT}: pciehp: Slot(4): Card not present
"""


def test_the_table_refers_only_to_its_own_signatures():
    assert {name for entry in SIGNATURES.values() for name in (*entry.after, *entry.superseded_by)} <= set(SIGNATURES)


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("NVRM: This PCI I/O region assigned to your NVIDIA device is invalid:", "gpu-not-started"),
        ("NVRM: GPU2 _kgspBootGspRm: unexpected WPR2 already up, cannot proceed with booting GSP", "gpu-not-started"),
        ("nvidia-modeset: ERROR: GPU:2: Idling display engine timed out", "warning-not-understood"),
        ("NVRM: Attempting to remove minor device 2 with non-zero usage count!", "warning-not-understood"),
        ("nvidia_uvm: Unknown symbol nvUvmInterfaceRegisterGpu (err -2)", "warning-not-understood"),
        (f"{NIC}: the reset takes too long, giving up", "warning-not-understood"),
    ],
)
def test_a_drivers_other_trouble_is_no_pass(line, code):
    assert codes(alarms(dmesg(BOOT, line))) == [code]


def test_a_card_that_is_not_present_counts_only_after_the_boot():
    line = f"{PORT}: pciehp: Slot(4): Card not present"
    assert verdict(timed((4, line))) == "pass"
    [finding] = alarms(timed((DAY, f"{PORT}: pciehp: Slot(4): Link Down"), (DAY, line)))
    assert codes([finding]) == ["pcie-link-down"]
    assert finding.parts == (PORT_PART,)
    assert codes(alarms(timed((DAY, line)))) == ["pcie-link-down"]


@pytest.mark.parametrize(
    ("lines", "parts"),
    [([UNPLUGGED], []), ([PLUGGED, UNPLUGGED, PLUGGED], []), ([PLUGGED, UNPLUGGED], [(NIC_PART,)])],
)
def test_a_cable_counts_if_it_was_plugged_and_stays_unplugged(lines, parts):
    found = alarms(timed(*((5000, line) for line in (START, *lines))))
    assert codes(found) == ["nic-cable-unplugged"] * len(parts)
    assert [finding.parts for finding in found] == parts


def limited(place, lanes, speed="32.0"):
    link = f"limited by 16.0 GT/s PCIe x{lanes} link at 0000:10:01.0"
    own = f"(capable of 504.112 Gb/s with {speed} GT/s PCIe x16 link)"
    return f"pci {place}: 63.012 Gb/s available PCIe bandwidth, {link} {own}", f"nvidia {place}: enabling device"


@pytest.mark.parametrize("lanes", [1, 4, 8])
def test_a_narrow_link_names_its_gpu_in_a_saved_log(lanes):
    [finding] = alarms(dmesg(*limited(address(1), lanes)))
    assert codes([finding]) == ["gpu-link-narrow"]
    assert finding.gpu.pci_address == address(1)
    assert statuses(before_the_run(*limited(address(1), lanes))) == ["pass"]


@pytest.mark.parametrize(
    "lines",
    [limited(address(1), 16), limited(address(1), 8, "16.0"), limited("0009:01:00.0", 1), limited(address(1), 4)[:1]],
    ids=["all lanes", "a card for x8", "Grace", "no GPU"],
)
def test_a_link_that_may_be_narrow_by_design_passes(lines):
    assert verdict(dmesg(BOOT, *lines)) == "pass"


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([f"message repeated 250 times: [ {CORRECTED}]"], ["pcie-corrected-storm"]),
        ([f"message repeated 20 times: [ {CORRECTED}]"], []),
        (["aer_ratelimit: 70 callbacks suppressed", CORRECTED], ["pcie-corrected-storm"]),
        (["aer_ratelimit: 70 callbacks suppressed", *[CORRECTED] * 10], ["pcie-corrected-storm"]),
        (["mce_notify_irq: 70 callbacks suppressed"], ["hardware-corrected-storm"]),
    ],
)
def test_errors_that_the_log_only_counts_are_part_of_a_storm(lines, expected):
    assert codes(alarms(dmesg(*lines))) == expected


@pytest.mark.parametrize(("gap", "most"), [(5, 12), (90, 1)])
def test_a_minute_goes_on_from_one_part_of_a_log_to_the_next(gap, most):
    parser = None
    for at in range(12):
        parser = kernel_log.Parser(parser)
        parser.feed(timed((DAY + at * gap, CORRECTED)))
    assert [event.most_in_a_minute for event in parser.events()] == [most]


def test_the_parts_of_a_log_add_up_to_a_storm():
    parts = kernel_faults.with_running_totals([stored([CORRECTED] * 4, DAY)] * 25)
    assert [kernel_faults.judge(event, is_live=True).status for [event] in parts] == ["pass"] * 24 + ["warn"]


def test_the_telemetry_sees_a_storm_that_is_spread_over_two_windows(node):
    def harm():
        node.log(*[CORRECTED] * 6)
        time.sleep(6)
        node.log(*[CORRECTED] * 6)

    assert [alarm["code"] for alarm in during_a_burn(node, harm).alarms] == ["kernel-log.pcie-corrected-storm"]


def test_a_healthy_boot_log_with_no_stamps_passes():
    assert codes(findings(UNSTAMPED)) == ["ok"]
    assert kernel_log.parse(UNSTAMPED.splitlines()).lines == 5


@pytest.mark.parametrize(
    ("rest", "status"),
    [("ERROR the job has lost a rank", "error"), (f"{smi('table.txt')}Failed to mount /data", "warn")],
)
def test_a_boot_log_with_no_stamps_does_not_hide_later_trouble(rest, status):
    assert problems(f"{UNSTAMPED}{rest}\n") == [(status, "explain.trouble-not-understood")]


@pytest.mark.parametrize("line", [START, "Command line: fit.py data.root=/dev/shm", UNSTAMPED.splitlines()[1]])
def test_a_version_or_a_command_line_is_no_kernel_log(line):
    assert verdict(f"{line}\n") == "incomplete"
