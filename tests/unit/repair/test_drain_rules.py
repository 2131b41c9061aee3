"""Which findings take a node out of service, by the `[drain]` settings."""

import itertools
from pathlib import Path

import pytest
from helpers import config
from made_up_runs import readings
from record_faults import on
from stored_runs import NODE_STAGE, A, B, command, edited, narrow, store, wrong

from gpu_probe import _library
from gpu_probe._repair import reasons
from gpu_probe._repair.drain_rules import DrainRules
from gpu_probe._repair.memory import Memory
from gpu_probe._store.run_folder import RunFolder

UPTIME = 10**6
NUMBERS = itertools.count(1)


def look(*changes, drained=True, state="state.json", options=None, **rules):
    """Stores a hook's run, and returns the code or the check for which it drains the node."""
    number = next(NUMBERS)
    folder = store(
        f"run{number}", *changes, days_ago=1 / number, **{"nodes": [A], "level": "passive"} | (options or {})
    )
    return judge(folder, drained, state, **rules)


def judge(folder, drained=True, state="state.json", **rules):
    report, settings = _library.judge_stored([folder], {"drain": rules})
    drain_rules = DrainRules(RunFolder(folder).current(), report, settings, Memory(state and Path(state)))
    chosen = drain_rules.choose()
    drain_rules.remember(lambda event: drained)
    causes = [reasons.cause_in(choice.reason) for choice in chosen.values()]
    return next((cause.code or cause.check for cause in causes), None)


def logged(*events):
    """Each event is an Xid and its age in seconds."""

    @on(A)
    def change(lines):
        if not readings(lines, "kernel-log"):
            return
        address = readings(lines, "inventory")[0]["survey"]["gpus"][1]["pci_address"]
        stored = [
            {"kind": "Xid", "code": c, "address": address, "lines": 1, "uptime": UPTIME - age} for c, age in events
        ]
        readings(lines, "kernel-log")[0].update(events=stored, uptime=UPTIME)

    return change


def no_driver(error, **survey):
    @on(A)
    def change(lines):
        for inventory in readings(lines, "inventory"):
            inventory["survey"].update(gpus=[], error=error, **survey)
        lines[:] = [line for line in lines if line.get("check", "inventory") == "inventory"]
        for devices in (line for line in lines if line["kind"] == "devices"):
            devices.update(gpus=[], slots=0)

    return change


def ended(check, **outcome):
    @on(A)
    def change(lines):
        for line in (line for line in lines if line["kind"] == "outcome" and line["check"] == check):
            line.update(outcome)

    return change


def hung(seconds, gpu, state="interrupted"):
    call = {"name": "DeviceGetPowerUsage", "seconds": seconds, "gpu": {"index": 3} if gpu else None}
    return ended("thermal", state=state, detail="stopped", nvml_call=call)


MISMATCH = no_driver("Driver/library version mismatch")
CRASH = ended("pcie", state="crashed", detail="the worker died")
ALL_RULES = {"unusable": True, "fatal_events": True, "repeats": 2}


def test_the_default_drains_failures_only():
    assert [look(change) for change in (narrow(A, 1), MISMATCH, logged((48, 60)), CRASH)] == ["pcie", None, None, None]
    assert look(narrow(A, 1), failures=False) is None


def test_a_healthy_node_is_never_drained():
    assert [look(**ALL_RULES) for _ in range(3)] == [None] * 3


@pytest.mark.parametrize(
    ("change", "code"),
    [
        (MISMATCH, "cuda.driver-mismatch"),
        (no_driver("Driver Not Loaded"), "inventory.no-gpu"),
        (no_driver("NVML Shared Library Not Found", confined=True), None),
        (hung(30, gpu=True), "gpu.hangs"),
        (hung(3, gpu=True), None),
        (hung(3, gpu=True, state="timeout"), "gpu.hangs"),
        (hung(25, gpu=False), None),
        (hung(33, gpu=False), "gpu.driver-hangs"),
        (CRASH, None),
    ],
)
def test_what_counts_as_unusable(change, code):
    assert look(change, unusable=True) == code


@pytest.mark.parametrize(
    ("event", "code"), [((48, 60), "xid.48"), ((48, 86400), None), ((13, 60), None), ((63, 60), None)]
)
def test_a_first_look_drains_for_a_recent_fatal_event_only(event, code):
    assert look(logged(event), fatal_events=True) == code


def test_an_event_drains_once_however_long_ago_the_last_look_was():
    assert look(logged(), fatal_events=True) is None
    assert look(logged((48, 7200)), fatal_events=True) == "xid.48"
    assert look(logged((48, 7200)), fatal_events=True) is None
    assert look(logged((48, 5)), fatal_events=True) == "xid.48"


def test_an_event_stays_new_until_the_node_could_be_drained():
    change = logged((48, 60), (95, 86400))
    assert look(change, drained=False, fatal_events=True) == "xid.48"
    assert look(change, fatal_events=True) == "xid.48"
    assert look(change, fatal_events=True) is None


def test_a_look_that_missed_the_kernel_log_forgets_nothing():
    assert look(logged((48, 60)), fatal_events=True) == "xid.48"
    assert look(MISMATCH, fatal_events=True) is None
    assert look(logged((48, 60)), fatal_events=True) is None


def test_a_nightly_run_does_not_drain_for_an_event_that_the_hook_may_have_dealt_with():
    nightly = {"nodes": [A, B]}
    assert look(logged(), options=nightly, fatal_events=True) is None
    assert look(logged((48, 7200)), options=nightly, fatal_events=True) is None


def test_a_waived_event_does_not_drain():
    waiver = {"code": "xid.48", "reason": "known", "expires": "2999-01-01"}
    assert look(logged((48, 60)), options={"waivers": [waiver]}, fatal_events=True) is None


def test_an_error_drains_when_it_has_repeated_in_a_row():
    changes = [[CRASH], [CRASH], [], [CRASH], [MISMATCH], [CRASH], [CRASH], [CRASH]]
    assert [look(*change, repeats=3) for change in changes] == [None] * 7 + ["check.crashed"]


def test_one_run_counts_once():
    folder = store("run", CRASH, nodes=[A], level="passive")
    assert [judge(folder, repeats=2) for _ in range(3)] == [None] * 3


def test_a_node_that_was_not_tested_is_not_drained_for_that():
    assert look(options={"expected_nodes": B}, repeats=1, codes=["run.node-not-tested"]) is None


def test_a_listed_code_drains_even_as_a_warning_and_an_event_only_once():
    ecc_off = edited(A, "memory-health", 0, ecc=False)
    assert look(ecc_off, codes=["memory-health.ecc-off"]) == "memory-health.ecc-off"
    assert [look(logged((48, 60)), codes=["xid.48"]) for _ in range(2)] == ["xid.48", None]


def test_a_state_file_that_is_not_ours_is_left_alone_and_hides_no_failure():
    Path("notes").write_text("mine")
    assert look(narrow(A, 1), state="notes") == "pcie"
    assert Path("notes").read_text() == "mine"


def test_the_reason_tells_a_retest_the_load():
    folder = store("run", wrong(A, 2, "x" * 500), **NODE_STAGE | {"duration": 7200})
    report, settings = _library.judge_stored([folder])
    [choice] = DrainRules(RunFolder(folder).current(), report, settings, Memory(None)).choose().values()
    assert reasons.cause_in(choice.reason) == ("matmul", None, "quick", 7200, None)
    assert len(choice.reason) <= 200


@pytest.mark.parametrize("setting", ['codes = ["xid.4888"]', "repeats = 0", "unusable = 'maybe'", "fatal = true"])
def test_a_bad_setting_is_refused(setting):
    assert command("drain", store("run", level="passive"), config(f"[drain]\n{setting}")).returncode == 2
