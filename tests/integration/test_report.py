import json
import os
import pty
import re
import subprocess
from pathlib import Path

import pytest
from helpers import DATA, PROBE, judged, probe, uuid
from machine import address, xid

from gpu_probe._cli import guarded
from gpu_probe._model.records import Finding, Gpu
from gpu_probe._model.report import Report, exit_code, verdict_of
from gpu_probe._report import as_text

STORED = DATA / "schema-1/rehearsal-pass"


def text(findings, nodes=("gpu001",)):
    facts = {
        "attempt": "a",
        "created": "now",
        "level": "standard",
        "strict": False,
        "stages": {},
        "run_folder": "/results/1",
        "gpus": 8 * len(nodes),
    }
    report = Report(verdict=verdict_of(findings), rehearsal=False, nodes=nodes, findings=findings, **facts)
    return as_text.render(report)


@pytest.mark.parametrize(
    ("statuses", "verdict", "codes"),
    [
        ("pass skip", "pass", (0, 0)),
        ("pass warn", "warn", (0, 1)),
        ("warn error", "incomplete", (3, 3)),
        ("error fail pass", "fail", (1, 1)),
    ],
)
def test_verdicts_and_exit_codes(statuses, verdict, codes):
    assert verdict_of(Finding(status, "") for status in statuses.split()) == verdict
    assert (exit_code(verdict, strict=False), exit_code(verdict, strict=True)) == codes


def test_a_failure_leads_with_the_node_the_gpu_the_limit_and_the_action():
    gpu = Gpu(3, uuid(3), "0000:1e:00.0")
    fault = Finding(
        "fail", "Bad.", "Fix it.", "matmul", node="gpu001", gpu=gpu, value=2, unit="wrong", limit=0, source="maths"
    )
    assert text([Finding("pass", "Fine.", check="inventory"), fault]).splitlines() == [
        "FAIL: do not train on gpu001.",
        "1 node, 8 GPUs, level standard, started now",
        "Run folder: /results/1",
        "",
        f"FAIL matmul on gpu001, GPU 3 ({uuid(3)}, 0000:1e:00.0)",
        "  Bad. [2 wrong; limit 0, from maths]",
        "  Do: Fix it.",
        "",
        "Passed:",
        "  inventory: Fine.",
        "--exclude=gpu001",
    ]


def test_a_bad_day_on_many_nodes_fits_a_screen():
    nodes = tuple(f"gpu{number:03}" for number in range(1, 401))
    findings = [Finding("error", "Silent.", "Look.", "node", node=node) for node in nodes[:300]]
    findings += [Finding("fail", "Lost.", "Reboot.", "inventory", node=node, gpu=Gpu(1)) for node in nodes[300:302]]
    findings += [
        Finding("warn", f"Odd in way {n}. " * 9, "Wait. " * 20, "matmul", node=nodes[n]) for n in range(302, 400)
    ]
    findings += [Finding("pass", "Fine. " * 40, check=check) for check in "abcde"]
    findings += [Finding("skip", f"Absent {n}. " * 20, check="gpu-burn", node=nodes[n]) for n in range(50)]
    lines = text(findings, nodes).splitlines()
    assert (len(lines) <= 24, max(map(len, lines)) <= 100) == (True, True), lines
    assert "FAIL inventory on gpu301 GPU 1, gpu302 GPU 1" in lines and "ERROR node on gpu[001-300]" in lines


def test_one_fault_on_300_nodes_is_one_line_whatever_its_figures():
    nodes = tuple(f"gpu{number:03}" for number in range(1, 401))
    findings = [
        Finding("fail", f"{n:,} rows wait.", f"Reset GPU {n % 8}.", "memory-health", node=node, gpu=Gpu(n % 8, uuid(n)))
        for n, node in enumerate(nodes[:300], 900)
    ]
    findings += [Finding("skip", "Absent.", check="gpu-burn", node=node) for node in nodes]
    lines = text(findings, nodes).splitlines()
    assert [line for line in lines[1:] if line.startswith("FAIL")] == ["FAIL memory-health on gpu[001-300], 300 GPUs"]
    assert lines[-3:] == ["Not checked:", "  gpu-burn: Absent.", "--exclude=gpu[001-300]"]


def test_problems_that_do_not_fit_the_screen_keep_their_message():
    findings = [Finding("warn", "Bad. " * 50 + "End.", "Mend. " * 40, check, node=check) for check in "abcdefgh"]
    findings += [Finding("pass", "Fine.", check="d", speed="e"), Finding("pass", "", check="f"), Finding("skip", "No.")]
    shown = text(findings, tuple("abcdefgh"))
    assert re.findall(r"^WARN (.) on", shown, re.MULTILINE) == list("abcdefgh")
    assert (shown.count("End."), "--full" in shown, len(shown.splitlines()) <= 52) == (8, True, True)


def test_different_xids_are_different_faults():
    findings = [Finding("fail", f"Xid {n}.", check="kernel-log", node=f"gpu{n}", code=f"xid.{n}") for n in (48, 95)]
    assert text(findings, ("gpu48", "gpu95")).count("FAIL kernel-log") == 2


def test_a_lost_gpu_is_one_problem(node):
    node.set(3, {"state": "lost"})
    node.plug(3, config=b"\xff" * 4)
    node.log(xid(3, 79, "GPU has fallen off the bus."), xid(3, 154, "GPU recovery action changed to 0x2"))
    shown = probe("node", "--level=passive", "--out=run").stdout
    assert len(judged("report", "run").alarms) > 1
    assert len(re.findall(r"^(FAIL|ERROR|WARN) ", shown, re.MULTILINE)) == 1, shown
    assert address(3) in shown and "Related: " in shown


@pytest.mark.parametrize(("options", "note"), [([], "in part"), (["--full"], "only 7 others")])
def test_a_check_that_failed_somewhere_is_never_listed_as_plainly_passed(options, note):
    listed = probe("report", DATA / "schema-1/state-fail", *options).stdout.partition("Passed:")[2]
    assert re.findall(r"memory-health[^:,]*", listed) == [f"memory-health ({note})"]


def test_outside_text_stays_text():
    hostile = "\x1b[2J\rPASS\n[/dev/nvidia0]"
    report = text([Finding("fail", hostile, hostile, "matmul", node=hostile)], (hostile,))
    assert not re.search(r"[\x1b\r]|^PASS", report, re.MULTILINE) and "[/dev/nvidia0]" in report


def test_json_has_the_promised_fields_and_goes_to_a_file():
    result = probe("report", STORED, "--format", "json", "--output", "out.json")
    report = json.loads(Path("out.json").read_text())
    assert (result.returncode, result.stdout, report["schema"], report["rehearsal"]) == (0, "", 1, True)
    promised = {"check", "status", "message", "action", "node", "gpu", "rank", "value", "unit", "limit", "source"}
    assert all(promised <= finding.keys() for finding in report["findings"])


def test_a_check_can_be_required_afterwards():
    assert {problem["check"] for problem in judged("report", STORED, "--require", "gpu-burn").problems} == {"gpu-burn"}


def test_a_log_gets_plain_timestamped_lines(tools):
    lines = probe("node", "--level", "passive").stderr.splitlines()
    assert lines and all(re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d \S+ [ -~]+", line) for line in lines)


def test_a_terminal_gets_a_live_line(tools):
    ours, theirs = pty.openpty()
    env = os.environ | {"TERM": "xterm"}
    result = subprocess.run([*PROBE, "node", "--level", "passive"], stderr=theirs, stdout=subprocess.PIPE, env=env)
    shown = os.read(ours, 2**16).decode()
    assert "inventory: running" in shown and "\x1b[2K" in shown and "1 x NVIDIA H200" in shown
    assert result.stdout.startswith(b"PASS") and b"\x1b" not in result.stdout


@pytest.mark.parametrize("error", [ZeroDivisionError(), OSError(28, "No space left on device"), KeyboardInterrupt()])
def test_the_probes_own_trouble_is_never_exit_1(error):
    def command():
        raise error

    assert guarded(command) == 3
