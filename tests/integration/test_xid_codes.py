"""Each Xid has its own code, and an Xid 45 stands for the cause that it names."""

import msgspec
import pytest
from helpers import config, judged
from kernel_judging import WHOLE_NODE, before_the_run, codes, statuses
from kernel_lines import HEALTHY
from machine import address, xid
from saved import dmesg, findings

from gpu_probe._checks.health import kernel_log as check
from gpu_probe._judge import catalogue
from gpu_probe._parsers import kernel_log


@pytest.mark.parametrize(("cause", "status"), [(149, "warn"), (48, "fail"), (74, "fail"), (31, "warn")])
def test_an_xid_45_stands_for_the_cause_that_it_names(cause, status):
    [finding] = findings(dmesg(*[xid(1, 45, f"pid=6, name=python3, Ch 00000001 caused by previous Xid {cause}")] * 3))
    assert finding.code == f"xid.{cause}"
    assert finding.status == status
    assert finding.gpu.pci_address == address(1)


def test_a_cause_that_has_its_own_line_is_told_once():
    log = dmesg(xid(1, 149, "NETIR Fatal XC0"), xid(1, 45, "Ch 1 caused by previous Xid 149"))
    assert statuses(findings(log)) == ["fail"]


def test_an_earlier_programs_fault_named_by_an_xid_45_passes():
    assert statuses(before_the_run(xid(1, 45, "Ch 1 caused by previous Xid 31"))) == ["pass"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (xid(1, 79), "xid.79"),
        (xid(1, 9999), "xid.other"),
        (xid(1, 154, "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"), "xid.154"),
        ("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 10003, Non-fatal, x", "sxid.10003"),
        ("nvidia-nvswitch0: SXid (PCI:0000:05:00.0): 79, Fatal, x", "sxid.other"),
    ],
)
def test_each_xid_has_its_own_code(line, code):
    assert codes(findings(dmesg(line))) == [code]
    assert catalogue.of_a_run()[code].gpu_is_gone == (code == "xid.79")


def test_an_event_of_an_older_or_a_newer_version_is_judged():
    old = b'{"kind":"Xid","code":48,"address":"0000:1b:00.0","lines":1}'
    new = b'{"kind":"signature","signature":"not-invented-yet","lines":1}'
    events = msgspec.json.decode(b"[%b,%b]" % (old, new), type=list[kernel_log.Event])
    assert codes(finding for _, finding in check.judge_events(events, WHOLE_NODE)) == ["xid.48", "not-understood"]


def test_a_run_tells_of_an_earlier_fault_and_a_waiver_may_name_one_xid(node):
    node.log(xid(1, 48), xid(1, 63), "nvme nvme0: controller is down; will reset", *HEALTHY)
    waiver = config('[[waivers]]\ncode = "xid.63"\nreason = "remapped"\nexpires = 2999-01-01')
    result = judged("run", "--level", "passive", "--skip", "host", waiver)
    assert {alarm["code"] for alarm in result.alarms} == {"xid.48", "kernel-log.nvme-failed"}
    assert result.verdict == "warn"
