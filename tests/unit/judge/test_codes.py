"""Codes: that every finding has one, that nothing decides on wording, and that errors are classified once."""

import ast
import itertools
import json
import re
from pathlib import Path

import msgspec
import pytest
from helpers import DATA, REPO, config
from record_faults import NCCL_WARNING, copies, port, raising, scaled, slow_rails, stalled_alone
from stored_runs import A, B, C, codes, command, dropped, edited, hosts, hot, narrow, report, store, wrong

from gpu_probe._engine import judging
from gpu_probe._engine.worker import outcome_of
from gpu_probe._judge.verdicts import node_states
from gpu_probe._model.records import Finding, Outcome
from gpu_probe._parsers.error_text import classified
from gpu_probe._report.problems import problems
from gpu_probe._rules.error_causes import BY_CAUSE
from gpu_probe._rules.outcomes import is_secondary_failure
from gpu_probe._rules.speed_keys import _SUFFIXES
from gpu_probe._store.run_folder import RunFolder

ILLEGAL = "AcceleratorError: CUDA error: an illegal memory access was encountered"
INVALID = "DistBackendError: NCCL error in: NCCLUtils.cpp:77, invalid usage, NCCL version 2.27.5 ncclInvalidUsage: This"
PROTECTION = "nccl.local-protection-error"
LOST_PEER = "DistBackendError: NCCL error: remote process exited or there was a network error, ncclRemoteError: A call"


def listed():
    return {entry["code"]: entry for entry in json.loads(command("checks", "--codes", "--format=json").stdout)["codes"]}


def test_every_code_is_listed_with_its_meaning():
    entries, text = listed(), command("checks", "--codes").stdout
    assert entries["pcie.width-low"]["action"]
    for code, entry in entries.items():
        assert re.fullmatch(r"[a-z-]+\.[a-z0-9-]+", code)
        assert f"{code}\n    {entry['meaning']}\n" in text


def test_no_released_code_goes_away():
    """Add new codes to the file. Users' waivers and programs rely on those that are there."""
    assert sorted(listed()) == (DATA / "codes.txt").read_text().split()


def test_findings_are_made_only_from_codes():
    sources = (path for path in (REPO / "src/gpu_probe").rglob("*.py") if path.name != "codes.py")
    calls = ((path, node) for path in sources for node in ast.walk(ast.parse(path.read_text())))
    assert [path for path, node in calls if isinstance(node, ast.Call) and ast.unparse(node.func) == "Finding"] == []


def test_the_manual_names_only_codes_that_exist():
    families = "|".join({code.partition(".")[0] for code in listed()} - {"train", "fabric", "report", "run"})
    named = {
        code
        for page in REPO.glob("docs/*.md")
        for code in re.findall(rf"`((?:{families})\.[a-z0-9-]+)`", page.read_text())
    }
    files = {name for name in named if name.endswith(".py")} | {"job.state"}
    speed_keys = {f"{check}.{suffix}" for check, own in _SUFFIXES.items() for suffix in own.values()}
    assert named - files - speed_keys - set(listed()) == set()
    assert "pcie.width-low" in named


def outvoted(node, lines):
    for line in lines if node == B else ():
        if line.get("check") == "arithmetic" and line.get("slot") == 2 and "data" in line:
            line["data"]["fingerprints"]["fp32 products"] = "0" * 12


def lost_gpu(node, lines):
    for gpu_inventory in (line["data"]["survey"] for line in lines if node == B and "survey" in line.get("data", ())):
        gpu_inventory["silent"] = [{"gpu": gpu_inventory["gpus"].pop(), "error": "GPU is lost", "lost": True}]


def drifting_replica(node, lines):
    for line in lines if node == B else ():
        if line.get("slot") == 1 and "replica" in line.get("data", ()):
            line["data"]["replica"][0] = "other"


RUNS = {
    "healthy": ([], {}),
    "several faults": ([wrong(A, 1), narrow(B, 2), port(1, C, state="DOWN"), hot(A, "burn")], {}),
    "lost GPU": ([lost_gpu, narrow(B, 1)], {"level": "passive"}),
    "heat under one load": ([hot(B, "gpu-burn")], {"skip": "fabric,train"}),
    "outvoted": ([outvoted], {"only": "arithmetic"}),
    "slow GPUs": ([scaled("burn", "tflops", 0.8, B)], {"only": "burn"}),
    "cut short": ([dropped(B, "memory")], {"level": "quick"}),
    "slow rail and pair": (
        [slow_rails(0.5, [3], B), copies(lambda *way: way == (1, 2), C, gbps=9)],
        {"only": "fabric"},
    ),
    "stalled": ([stalled_alone(B)], {"only": "fabric"}),
    "illegal access": ([raising("links", f"{ILLEGAL}. NCCL said: {NCCL_WARNING}", B)], {"only": "links"}),
    "lost peer": ([raising("train", ILLEGAL, B), raising("train", LOST_PEER, A, C)], {"only": "train"}),
    "replica": ([drifting_replica], {"only": "train"}),
    "not finite": ([edited(B, "train", 0, not_finite_from=3)], {"only": "train"}),
}


def decisions(folders):
    first, *later = (RunFolder(Path(folder)).current() for folder in folders)
    result = judging.judge(first, later)

    def names(findings):
        return [(f.status, f.code, f.check, f.named, f.gpu, f.parts) for f in findings]

    return {
        "verdicts": (result.verdict, result.stages),
        "nodes": node_states(result),
        "findings": names(result.findings),
        "cleared": [names(retest.cleared) for retest in result.retests],
        "folds": [(names(each.findings), names(each.effects)) for each in problems(result.findings)],
        "coverage": [msgspec.structs.replace(entry, reason="") for entry in result.coverage if entry.state == "owed"],
    }


def store_as_today_with_nonsense(folder):
    for path in Path(folder).glob("*/*.jsonl"):
        lines = [json.loads(line) for line in path.read_text().splitlines()]
        for line in (line for line in lines if line["kind"] == "outcome"):
            line |= msgspec.to_builtins(classified(msgspec.convert(line, Outcome)))
            line |= {field: "wibble" for field in ("detail", "action", "trace", "nccl_warning") if line.get(field)}
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))


@pytest.mark.parametrize("name", RUNS)
def test_nonsense_in_place_of_every_message_changes_no_decision(name, monkeypatch):
    changes, settings = RUNS[name]
    store("run", *changes, nodes=(A, B, C), days_ago=1, **settings)
    store("whole", nodes=(A, B, C), **settings)
    store("less", nodes=[B], **settings | {"ranks": 1, "skip": "gpu-burn"})
    questions = [["run"], ["run", "whole"], ["run", "less"]]
    expected = list(map(decisions, questions))
    assert (expected[0]["verdicts"][0] == "pass") == (name == "healthy")
    assert expected[1]["verdicts"][0] == "pass"
    assert {code for _, code, *_ in expected[0]["findings"]} <= set(listed())

    store_as_today_with_nonsense("run")
    counter = itertools.count()
    for field in ("message", "action", "unit", "source"):  # No two reads give the same text.
        monkeypatch.setattr(Finding, field, property(lambda _: f"wibble {next(counter)}"))
    assert list(map(decisions, questions)) == expected
    assert next(counter) > 100


@pytest.mark.parametrize(
    ("detail", "fields", "code"),
    [
        (ILLEGAL, ("AcceleratorError", "cudaErrorIllegalAddress", None), "cuda.error"),
        (INVALID, ("DistBackendError", None, "ncclInvalidUsage"), "nccl.invalid-usage"),
        (
            "RuntimeError: CUDA error: unspecified launch failure",
            ("RuntimeError", "cudaErrorLaunchFailure", None),
            "cuda.error",
        ),
        (
            "DistBackendError: NCCL error, ncclInternalError: check failed",
            ("DistBackendError", None, "ncclInternalError"),
            "nccl.internal-error",
        ),
        ("KeyError: 'rank'", ("KeyError", None, None), "check.raised"),
    ],
)
def test_nccls_warning_does_not_turn_a_ranks_own_error_into_a_bad_cable(detail, fields, code):
    old = f"{detail}. NCCL said: {NCCL_WARNING}"
    outcome = classified(Outcome(check="links", state="raised", detail=old))
    assert (outcome.exception, outcome.cuda_error, outcome.nccl_result) == fields
    assert (outcome.detail, outcome.nccl_warning) == (detail, NCCL_WARNING)

    result = report(store("run", raising("links", old, B, slots=[3]), only="links"))
    assert codes(result) == {("error", code)}
    assert NCCL_WARNING in result.alarms[0]["message"]
    assert hosts("run") == ("", "gpu[0001,0003-0004]")


def test_a_link_on_which_only_the_peer_is_lost_is_still_blamed():
    def cut(node, lines):
        if B in (node, *(line.get("partner") for line in lines)):
            raising("links", f"{LOST_PEER}. NCCL said: {NCCL_WARNING}", slots=[3])(node, lines)

    assert codes(report(store("run", cut, only="links"))) == {("fail", "links.node-faulty")}


@pytest.mark.parametrize(
    ("status", "expected"),
    [(12, ("fail", "links.node-faulty")), (10, ("fail", "links.node-faulty")), (4, ("error", PROTECTION))],
)
def test_only_a_protection_error_excuses_a_broken_link(status, expected):
    warning = NCCL_WARNING.replace("status=5", f"status={status}")

    def cut(node, lines):
        if B in {node, *(line.get("partner") for line in lines if line["kind"] == "turn")}:
            raising("links", f"{LOST_PEER}. NCCL said: {warning}", slots=[3])(node, lines)

    assert codes(report(store("run", cut, only="links"))) == {expected}


def test_training_that_stalls_on_a_completion_error_gets_its_action():
    error = f"{LOST_PEER}. NCCL said: {NCCL_WARNING.replace('status=5', 'status=12')}"
    [stall] = report(store("run", raising("train", error), only="train")).having(code="train.stalled")
    assert stall["action"] == BY_CAUSE["retries-exceeded"].action


def test_an_error_is_classified_only_once():
    outcome = classified(outcome_of(ConnectionResetError("Connection reset by peer"), "train"))
    assert (outcome.exception, is_secondary_failure(outcome)) == ("ConnectionResetError", True)
    assert classified(msgspec.structs.replace(outcome, detail=ILLEGAL)).cause == outcome.cause


def waiver(text):
    return config(f'[[waivers]]\n{text}\nreason = "known"\nexpires = 2999-01-01')


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ('code = "pcie.width-low"', {"pcie.replays-high"}),
        ('code = " PCIe.Width_Low"\ncheck = "pcie"', {"pcie.replays-high"}),
        ('code = "pcie.width-low"\ncheck = "telemetry"', {"pcie.replays-high", "pcie.width-low"}),
        ('check = "pcie"', set()),
    ],
)
def test_a_waiver_can_name_a_code(text, left):
    result = report(store("run", edited(B, "pcie", 1, width=8, replays=10**6), level="passive"), waiver(text))
    assert {code for _, code in codes(result)} == left
    assert result.report["waivers"][0]["findings"] == 2 - len(left)


@pytest.mark.parametrize(("text", "says"), [('code = "pcie.width-lo"', "'pcie.width-low'"), ('gpu = "1"', "`code`")])
def test_a_waiver_of_nothing_known_is_refused(text, says):
    result = command("report", store("run", level="passive"), waiver(text))
    assert result.returncode == 2
    assert says in result.stderr
