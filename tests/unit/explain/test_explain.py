"""`gpu-probe explain`: every format, cut short and mixed."""

import gzip
import itertools
import re
from collections import Counter

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from logs import BURNS, DEBUG_LINE, WELL, burn_log, nccl_log
from machine import xid
from saved import (
    BOOT,
    FALLEN,
    LOGS,
    captures,
    dmesg,
    each_line,
    findings,
    query,
    smi,
    substance,
    two_gpus,
    verdict,
)

from gpu_probe._parsers import kernel_log, nvidia_smi

FAILING = [name for name, (_, expected) in LOGS.items() if expected == "fail"]
HEALTHY = [name for name, (_, expected) in LOGS.items() if expected == "pass"]


@pytest.mark.parametrize(
    ("prefix", "node"),
    [
        ("[Thu Jul 18 16:04:01 2024] ", None),
        ("2024-07-18T16:04:01,123456+00:00 ", None),
        ("4,3964,206764307,-;", None),
        ("<4>[ 12.000001] ", None),
        ("Jul 18 16:04:01 gpu7 kernel: ", "gpu7"),
        ("2024-07-18T16:04:01.1+00:00 gpu7 kernel: [ 12.000001] ", "gpu7"),
        ("Jul 18 16:04:01 10.0.0.7 kern.warn kernel: ", "10.0.0.7"),
        ("<4>1 2024-07-18T16:04:01Z gpu7 kernel - - - ", "gpu7"),
        ("gpu7: [ 12.000001] ", "gpu7"),
        ("", None),
    ],
)
def test_every_form_of_the_kernel_log(prefix, node):
    assert verdict(f"{prefix}{BOOT}\n") == ("pass" if prefix else "incomplete")
    [finding] = findings(each_line(prefix)("\n".join([BOOT, *FALLEN, ""])))
    assert (finding.status, finding.node, finding.gpu.pci_address, finding.origin) == (
        "fail",
        node,
        "0000:1c:00.0",
        "log:4",
    )


@pytest.mark.parametrize("delimiter", [";", "\t", '","'])
def test_csv_that_has_been_through_a_spreadsheet(delimiter):
    text = LOGS["csv, remap"][0]
    saved = text.replace(", ", delimiter)
    saved = each_line('"', '"')(saved) if '"' in delimiter else saved.replace(".00 W", ",00 W")
    assert substance(saved) == substance(text)


def test_a_run_that_was_cut_short_does_not_borrow_the_next_ones_end():
    for text, cut in (
        (burn_log(WELL), "80.0%"),
        (nccl_log(), "  4096"),
        (query(), "Retired"),
        (smi("q.xml"), "<temperature"),
    ):
        assert Counter(f.status for f in findings(text.partition(cut)[0] + "\n" + text))["error"] == 1, cut


def test_nor_does_it_swallow_a_run_of_another_kind():
    for first, second in itertools.permutations(["-q, power brake", "-q -x, ECC", "csv, remap", "table, ECC"], 2):
        cut = "".join(LOGS[first][0].splitlines(keepends=True)[: 1 if first.startswith("csv") else 8])
        assert verdict(cut + LOGS[second][0]) == "fail", (first, second)


def test_tasks_that_print_at_once_are_told_apart_by_their_labels():
    logs = [burn_log(WELL, WELL), BURNS["faulty"][0], nccl_log(), query(), dmesg(BOOT, xid(2, 48))]
    labelled = [each_line(f"{task}: ")(text).split("\n") for task, text in enumerate(logs)]
    mixed = "\n".join(line for lines in itertools.zip_longest(*labelled) for line in lines if line)
    problems = [(f.node, f.check, f.gpu.label) for f in findings(mixed) if f.status not in ("pass", "skip")]
    assert problems == [("task 1", "gpu-burn", "1"), ("task 4", "kernel-log", "0000:1d:00.0")]


def test_mpirun_tags_the_pieces_of_a_row():
    text = each_line("[1,0]<stdout>:")(nccl_log(check="3", between=f"[1,1]<stdout>:{DEBUG_LINE}"))
    assert substance(text) == substance(nccl_log(check="3"))
    assert substance(each_line("[1,0]<stdout>:")(nccl_log(between="[1,0]<stdout>:"))) == substance(nccl_log())


@pytest.mark.parametrize(
    "content",
    [
        "",
        "\n\n",
        "hello\n",
        "[  12.000001] starting nvidia-smi\n",
        "a, b.c\n1, 2\n",
        "Xid is a word\n",
        " Product Name          : SuperServer\n",
        b"\x1f\x8b",
        b"\0" * 99,
    ],
)
def test_a_file_with_nothing_recognisable_is_incomplete(content):
    assert [finding.status for finding in findings(content)] == ["error"]


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (two_gpus(query(), query()).rpartition("GPU 00000000:00:07.0")[0], "has 1 of 2 GPUs"),
        (query().partition("Remapped Rows")[0], "it is truncated"),
        (smi("q.txt", (r" +Remapping Failure.*\n", "")), "no line for remap failed"),
        (smi("q.xml").partition("<temperature>")[0], "it is truncated"),
        (smi("query.csv").rpartition(", Enabled")[0], "a row is truncated"),
        (smi("table.txt").partition("| N/A")[0], "lines are incomplete"),
        (dmesg(BOOT) + "NVRM: Xid (PCI:0000:1b:00): 11", "missing or truncated"),
        (gzip.compress(query().encode())[:-6], "cannot be read to its end"),
        (nccl_log() + each_line("(Worker pid=7) ")(smi("table.txt")), "unknown prefix"),
        (nccl_log() + each_line("(Worker pid=7) ")(smi("query.csv")), "unknown prefix"),
        (nccl_log() + "./all_gather_perf: error while loading shared libraries: libnccl.so.2\n", "libnccl.so.2"),
        (nccl_log() + "There are not enough slots available in the system\n", "not enough slots"),
        (burn_log(WELL) + "Initialized device 0 with 81251 MB of memory\n", "tested no GPU"),
        (dmesg(BOOT) + "[  101.000000] NVRM: Xi", "missing or truncated"),
        (
            re.sub(
                r"(\|   0  N.*\n.*\n)", lambda rows: rows[1] + rows[1].replace("   0 ", "   2 ", 1), smi("table.txt")
            ),
            "GPU 1 is missing",
        ),
        ("GPU 0: NVIDIA H200 (UUID: GPU-1)\n", "lists 1 GPU, but"),
    ],
    ids=lambda value: value if len(value) < 40 else "",
)
def test_it_says_what_is_missing(content, says):
    [problem] = [finding for finding in findings(content) if finding.status in ("fail", "error")]
    assert (problem.status, says in problem.message) == ("error", True), problem


# What is left of each of these is enough to keep a log from passing.
EVIDENCE = (
    *(
        "Xid (",
        "fallen off the bus",
        "FAULTY",
        "FAILED",
        "(WARNING!)",
        "is lost",
        "requires reset",
        "0x0000000000000088",
    ),
    *(": Yes", ">Yes", "Slowdown  ", "slowdown>Active", ": -3 C", ": Reset", ": 3\n", "parity>1", ", Yes", " 2 |"),
    *("  3\n", "e+06", "  3gpu-07", "100.00  3", "1, 2\n", "58, 2", "power cables", "fatal error"),
)
HARMLESS = set((query() + smi("q.xml")).splitlines(keepends=True))


def holds_evidence(text):
    lines = set(text.splitlines(keepends=True)) - HARMLESS
    return any(mark in line for line in lines for mark in EVIDENCE)


def assert_no_damage_gives_a_pass(text, beside="", stride=1):
    lines = text.splitlines(keepends=True)
    ends = list(itertools.accumulate(map(len, lines)))
    damaged = [
        *("".join(lines[:at] + lines[at + 1 :]) for at in range(0, len(lines), stride)),
        *(text[:end] for end in ends[::stride]),
        *(text[end:] for end in ends[::stride]),
    ]
    for rest in damaged:
        assert verdict(beside + rest) != "pass" or not holds_evidence(rest), rest[-1500:]


@pytest.mark.parametrize("stride", [29, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("name", FAILING)
def test_no_lost_line_start_or_end_makes_a_failing_log_pass_while_evidence_is_left(name, stride):
    text = LOGS[name][0]
    assert holds_evidence(text)
    assert_no_damage_gives_a_pass(text, stride=1 if len(text) < 8000 else stride)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in FAILING if not LOGS[name][0].startswith("index, ")])
def test_nor_beside_a_healthy_log(name):
    """But for CSV of bare numbers, which without its header is evidence of nothing."""
    assert_no_damage_gives_a_pass(LOGS[name][0], beside=dmesg(BOOT))


@given(st.sampled_from(FAILING), st.data())
def test_no_cut_at_any_byte_makes_a_failing_log_pass_while_evidence_is_left(name, data):
    text = LOGS[name][0]
    rest = text[: data.draw(st.integers(0, len(text)))]
    assert verdict(rest) != "pass" or not holds_evidence(rest)


@given(st.sampled_from(HEALTHY), st.data())
def test_no_cut_and_no_lost_line_makes_a_healthy_log_fail(name, data):
    text = LOGS[name][0]
    lines = text.splitlines(keepends=True)
    del lines[data.draw(st.integers(0, len(lines) - 1))]
    assert "fail" not in (verdict("".join(lines)), verdict(text[: data.draw(st.integers(0, len(text)))]))


SCRAPS = st.binary(max_size=8) | st.sampled_from([b"9" * 5000, b"-1", b"nan", b"1e999", b"\n", b"\r", b"<", b'"', b","])


@given(st.sampled_from(list(LOGS)), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), SCRAPS), max_size=30))
def test_no_bytes_put_into_a_log_crash_a_parser(name, edits):
    content = bytearray(LOGS[name][0].encode())
    for where, length, scrap in edits:
        at = int(where * len(content))
        content[at : at + length] = scrap
    assert findings(bytes(content))


@given(st.sampled_from([b"", b"\x1f\x8b\x08", b"\xff\xfe", b"BZh9", b"\xfd7zXZ\0", b"<nvidia_smi_log>"]), st.binary())
@example(b"", b"\xff\xfe\0\0\xff\xff\xff\xff")
def test_no_bytes_at_all_crash_it_or_pass(start, rest):
    assert verdict(start + rest) == "incomplete"


def test_wrong_values_name_their_host_or_suspect_all_of_them():
    [one, _], [two, _] = findings(nccl_log(check="3")), findings(nccl_log(check="3").replace("gpu-07", "gpu-08", 1))
    assert (one.node, two.node, two.suspects) == ("gpu-07", None, ("gpu-08", "gpu-07"))


@pytest.mark.parametrize("error", ["ECC error encountered", "NVLink error detected during the execution"])
def test_a_programs_uncorrectable_error_fails(error):
    assert verdict(f"{nccl_log()}RuntimeError: CUDA error: uncorrectable {error}\n") == "fail"


@pytest.mark.parametrize(
    ("code", "expected", "says"),
    [
        (151, "fail", "key"),
        (167, "warn", "PCIe"),
        (169, "warn", "halted"),
        (171, "fail", "DRAM"),
        (172, "fail", "SRAM"),
    ],
)
def test_the_xids_of_recent_drivers_are_known(code, expected, says):
    [alarm] = (finding for finding in findings(dmesg(BOOT, xid(0, code))) if finding.is_alarm)
    assert (alarm.status, says in alarm.message) == (expected, True)


def test_a_denied_dmesg_is_not_checked():
    denied = "dmesg: read kernel buffer failed: Operation not permitted\n"
    assert [(f.check, f.status) for f in findings(denied + nccl_log())] == [
        ("kernel-log", "skip"),
        ("nccl-tests", "pass"),
        ("nccl-tests", "skip"),
    ]
    assert verdict(denied) == "incomplete"


def test_a_fault_is_still_told_after_thousands_of_healthy_runs():
    found = findings(nccl_log() * 300 + nccl_log(check="3"))
    assert (len(found) < 50, [f.check for f in found if f.status == "fail"]) == (True, ["nccl-tests"])


@pytest.mark.captures
def test_the_values_in_the_captured_kernel_logs():
    for entry, text in captures("kernel-log"):
        events = kernel_log.parse(text.splitlines()).events()
        found = {
            "xids": [{"code": e.code, "pci": e.address[:-2], "lines": e.lines} for e in events if e.kind == "Xid"],
            "sxids": [{"code": e.code, "pci": e.address, "lines": e.lines} for e in events if e.kind == "SXid"],
            "fallen_off_bus": [event.address[:-2] for event in events if event.kind == "off the bus"],
        }
        assert found == entry["values"], entry["file"]


@pytest.mark.captures
def test_the_values_in_the_captures_of_nvidia_smi():
    for entry, text in captures("nvidia-smi"):
        printout, listed = nvidia_smi.parse(text.splitlines()), Counter(map(nvidia_smi.listed, text.splitlines()))
        gpus = printout.gpus
        samples = [gpu.thermal.samples[0] for gpu in gpus]
        found = {
            "gpus": len(gpus) or listed["GPU"],
            "mig_devices": listed["MIG"],
            "attached_gpus": printout.attached,
            "temps": [sample.temperature_c for sample in samples],
            "hw_slowdown_active": sum("hw_slowdown" in (sample.throttle_reasons or ()) for sample in samples),
            "hw_power_brake_active": sum("power_brake" in (sample.throttle_reasons or ()) for sample in samples),
        }
        for gpu in gpus[:1]:
            found |= {
                "remapped_uncorrectable": gpu.memory.remapped_uncorrectable,
                "remap_pending": gpu.memory.remap_pending,
            }
            found |= {"message": gpu.thermal.errors.get("fan"), "cells": as_cells(gpu)}
        assert {name: found[name] for name in entry["values"]} == entry["values"], entry["file"]


def as_cells(state):
    def cell(value, form="{}"):
        return "[N/A]" if value is None else form.format(value)

    [sample], memory = state.thermal.samples, state.memory
    return {
        "name": memory.gpu.name,
        "pci.bus_id": "0000" + memory.gpu.pci_address,
        "temperature.gpu": cell(sample.temperature_c, "{:g}"),
        "utilization.gpu [%]": cell(sample.utilization_percent, "{:g} %"),
        "clocks_event_reasons.active": "0x0000000000000000" if sample.throttle_reasons == [] else "",
        "ecc.errors.uncorrected.volatile.total": cell(memory.uncorrected),
        "remapped_rows.pending": cell({True: "Yes", False: "No"}.get(memory.remap_pending)),
        "mig.mode.current": cell({True: "Enabled", False: "Disabled"}.get(state.mig)),
        "gpu_recovery_action": memory.recovery_action,
    }


@pytest.mark.captures
@pytest.mark.long
def test_no_damage_makes_a_failing_capture_pass():
    for entry, text in captures(""):
        if entry["verdicts"] == ["fail"]:
            assert_no_damage_gives_a_pass(text, stride=1 + len(text) // 10_000)


def test_a_figure_that_was_cut_before_its_unit_blames_no_gpu():
    thresholds = smi("q.txt", (r"GPU Slowdown T.Limit Temp +: -2 C", "GPU Slowdown Temp : 89 C"))
    for figure in (r"Slowdown Temp : 8", r"Current +: 1(?=6x)", r"Current Power Limit +: 70"):
        rest = thresholds[: re.search(figure, thresholds).end()]
        assert {finding.status for finding in findings(rest)} & {"fail", "warn", "error"} == {"error"}, figure


def test_another_programs_clients_are_not_gpu_burns():
    assert verdict(query() + "No clients connected\n") == "pass"
