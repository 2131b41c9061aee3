"""JSON, JUnit, metrics and host lists, each read by the tool that its users have."""

import gc
import json
import re
import sys
from pathlib import Path

import jsonschema
import junitparser
import pytest
import tomli
from helpers import DATA, TOOLS, config, run
from prometheus_client.parser import text_string_to_metric_families
from stored_runs import (
    FOUR,
    NODE_STAGE,
    A,
    B,
    C,
    D,
    command,
    dropped,
    edited,
    hosts,
    lose,
    narrow,
    report,
    rewrite,
    slow,
    store,
    wrong,
)

from gpu_probe._checks.fabric.rounds import Rounds
from gpu_probe._report import FORMATS

HOSTILE = '\x1b[2J\rPASS\n"} 1\n<script>alert(1)</script>]]>&amp;\\ {{7*7}} \x00\ufffe\u202e'
WAIVER = '[[waivers]]\ncheck = "pcie"\nreason = "On order"\nexpires = 2999-01-01'


@pytest.fixture
def mixed():
    """One node of each: fail, no record, waived, pass."""
    faults = wrong(A, 2), dropped(B, "burn"), narrow(C, 5)
    lose(store("run", *faults, **tomli.loads(WAIVER)), B)
    return "run", config(WAIVER)


def samples(text):
    found = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    named = (
        (each.name, [value for name, value in each.labels.items() if name != "level"], each.value) for each in found
    )
    return {(name.removeprefix("gpu_probe_"), *labels): value for name, labels, value in named}


def test_the_published_schema_is_that_of_the_report():
    assert command("template", "schema").stdout == run(sys.executable, TOOLS / "write_schema.py").stdout


def test_reports_fit_the_schema_and_a_broken_one_does_not(mixed):
    schema = jsonschema.Draft202012Validator(json.loads(command("template", "schema").stdout))
    schema.check_schema(schema.schema)
    store("retest", nodes=[A], days_ago=-0.01, **NODE_STAGE)
    for arguments in [*([folder] for folder in (DATA / "schema-1").iterdir()), ["run", "retest", mixed[1]]]:
        schema.validate(told := json.loads(command("report", *arguments, "--format=json").stdout))
    assert all(told[part] for part in ("waivers", "retests", "machines", "links"))
    assert not schema.is_valid(told | {"verdict": "fine"}) and not schema.is_valid(told | {"findings": [{}]})


def test_junit_has_a_suite_a_node_and_tells_failure_from_error(mixed):
    assert command("report", *mixed, "--format=junit", "--output=junit.xml").returncode == 1
    suites = junitparser.JUnitXml.fromfile("junit.xml")
    results = {(suite.name, case.name): type(each) for suite in suites for case in suite for each in case.result}
    problems = {key: kind for key, kind in results.items() if kind is not junitparser.Skipped}
    assert problems == {(A, "matmul"): junitparser.Failure, (B, "node"): junitparser.Error}
    assert (suites.failures, suites.errors, suites.tests) == (1, 1, sum(len(list(suite)) for suite in suites))
    assert "WAIVED pcie, until 2999-01-01" in Path("junit.xml").read_text()


def test_junit_fails_on_a_warning_only_when_strict():
    store("run", slow(A, 0, 0.93), **NODE_STAGE)
    shown = (command("report", "run", "--format=junit", *option).stdout for option in ([], ["--strict"]))
    assert [junitparser.JUnitXml.fromstring(each.encode()).failures for each in shown] == [0, 1]


def test_metrics_give_the_verdict_each_nodes_state_and_each_problem(mixed):
    found = samples(command("report", *mixed, "--format=prometheus").stdout)
    assert [key[1] for key, value in found.items() if key[0] == "verdict" and value] == ["fail"]
    assert [key[1:] for key in found if key[0] == "node_state"] == [*zip(FOUR, ("bad", "incomplete", "pass", "pass"))]  # noqa: B905
    problems = {key[1:] for key in found if key[0] == "problems"}
    assert problems == {("matmul", "2", A, "fail"), ("node", "", B, "error"), ("pcie", "5", C, "waived")}
    assert 660 < next(value for key, value in found.items() if key[:3] == ("lowest_speed", "burn", D)) < 690


def test_host_lists_leave_out_what_is_not_proven(mixed):
    assert hosts(*mixed) == (A, "gpu[0003-0004]")
    assert command("report", *mixed).stdout.splitlines()[-2:] == [
        f"Not failed, but suspect or not fully tested: {B}",
        "--exclude=gpu[0001-0002]",
    ]


def test_suspects_are_in_neither_list():
    store("run", *(edited(B, "burn", gpu, fingerprint="0" * 12) for gpu in range(8)), nodes=[A, B], **NODE_STAGE)
    assert (command("report", "run").returncode, hosts("run")) == (1, ("", ""))


def test_an_error_of_the_whole_run_leaves_no_node_good():
    store("run", **NODE_STAGE)
    assert (hosts("run"), hosts("run", "--require=gpu-burn")) == (("", "gpu[0001-0004]"), ("", ""))


def test_a_list_from_a_rehearsal_says_so():
    assert "rehearsal" in command("report", DATA / "schema-1/rehearsal-pass", "--format=good-nodes").stderr


@pytest.fixture
def hostile():
    """In a path, a GPU's name, a finding, a waiver and a node's name."""
    folder = store("run <b>\x1b[1m\n", wrong(A, 2, HOSTILE), **NODE_STAGE)
    rewrite(folder, "NVIDIA H100 80GB HBM3", json.dumps(HOSTILE)[1:-1])
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"nodes": [*FOUR, HOSTILE]}))
    return folder, config(WAIVER.replace('"On order"', json.dumps(HOSTILE)))


@pytest.mark.parametrize("form", FORMATS)
def test_outside_text_stays_text_in_every_format(hostile, form):
    result = command("report", *hostile, f"--format={form}")
    assert result.returncode == 1, result.stderr
    if form == "json":
        assert HOSTILE in json.loads(result.stdout)["nodes"]
        return
    assert not re.search(r"[\x00-\x09\x0b-\x1f\u202e\ufffe]|^PASS", result.stdout, re.MULTILINE)
    if form == "junit":
        assert sum("<script>" in suite.name for suite in junitparser.JUnitXml.fromstring(result.stdout.encode())) == 1
    elif form == "prometheus":
        assert sum(key[0] == "node_state" for key in samples(result.stdout)) == 5
    elif form == "html":
        assert "<script" not in result.stdout and "<b>" not in result.stdout and "{{7*7}}" in result.stdout
    elif form == "text":
        words = run("bash", "-c", f"printf '%s\\n' {result.stdout.splitlines()[-1]}").stdout.splitlines()
        assert len(words) == 1 and "<script>" in words[0]


@pytest.mark.promtool
def test_promtool_accepts_the_metrics(hostile):
    for arguments in (["report", *hostile], ["history", "."]):
        metrics = command(*arguments, "--format=prometheus").stdout
        checked = run("promtool", "check", "metrics", input=metrics)
        assert (checked.returncode, "gpu_probe_" in metrics) == (0, True), checked.stderr


@pytest.mark.promtool
def test_the_alerts_fire_on_real_metrics_for_the_failed_and_the_untested_node():
    store("results/old", days_ago=8, **NODE_STAGE)
    store("results/new", wrong(A, 2), nodes=[A, B, C], **NODE_STAGE)
    store("results/look", nodes=[D], level="passive")
    exported = "".join(
        command(*arguments, "--format=prometheus").stdout
        for arguments in (["report", "results/new"], ["history", "results"])
    )
    lines = [line.rsplit(" ", 1) for line in exported.splitlines() if not line.startswith("#")]
    # promtool's clock starts at 0, so the times are moved to make now its 30th day.
    shift = max(float(value) for name, value in lines if "last_tested" in name) - 30 * 86400
    series = [{"series": name, "values": f"{float(v) - shift * ('timestamp' in name):.0f}+0x31"} for name, v in lines]
    failed = {"severity": "critical", "node": A, "gpu": "2", "check": "matmul", "status": "fail", "level": "quick"}
    fired = {
        "GpuNodeFailed": [(failed, f"{A} failed matmul on GPU 2")],
        "GpuNodeNotTested": [({"severity": "warning", "node": D}, f"{D} has not been tested for a week")],
        "GpuLinkSuspect": [],
        "GpuProbeCouldNotTell": [],
    }
    expected = [
        {
            "eval_time": "30d",
            "alertname": name,
            "exp_alerts": [{"exp_labels": labels, "exp_annotations": {"summary": says}} for labels, says in alerts],
        }
        for name, alerts in fired.items()
    ]
    Path("alerts.yml").write_text(command("template", "alerts").stdout)
    case = {"interval": "1d", "input_series": series, "alert_rule_test": expected}
    Path("test.yml").write_text(
        json.dumps({"rule_files": ["alerts.yml"], "evaluation_interval": "1d", "tests": [case]})
    )
    result = run("promtool", "test", "rules", "test.yml")
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_large_run_read_side_by_side_is_judged_as_it_is_in_one_process(monkeypatch):
    store("run", wrong(A, 2), slow(C, 1, 0.8))
    alone = command("report", "run", "--format=json").stdout
    monkeypatch.setattr("gpu_probe._engine.summarizing._NODES_A_BATCH", 1)
    monkeypatch.setattr("gpu_probe._platform.host.usable_cpus", lambda: 2)
    assert command("report", "run", "--format=json").stdout == alone


def test_the_fabrics_records_do_not_stay_in_memory_after_they_are_judged():
    def alive():
        gc.collect()
        return {id(each) for each in gc.get_objects() if type(each) is Rounds}

    before = alive()
    assert report(store("run")).having(check="rdma", status="pass")
    assert alive() <= before


def test_a_report_that_cannot_be_written_names_the_path():
    result = command("report", DATA / "schema-1/h200-pass", "--output=no/such/file")
    assert (result.returncode, "cannot write no/such/file" in result.stderr) == (2, True)
