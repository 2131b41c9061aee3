"""Checks from other packages, through the real command line."""

import json
import sys
from pathlib import Path

import pytest
from helpers import REPO, config, judged, probe, run
from plugins import installed
from stored_runs import codes, command, hosts, report

from gpu_probe import api

CODES = 'OK, BAD = Code("mine.ok", "Fine."), Code("mine.bad", "Bad.", "Fix it.")\n'


def scratch(path=".", limit=0):
    return config(f'[checks.scratch-space]\npath = "{path}"\nmin_free_gib = {limit}')


def test_the_example_package_runs_and_a_login_node_without_it_does_not_pass_the_run(example):
    result = judged("run", "--device=cpu", "--only=scratch-space,sorting,packages", scratch(), "--out=run")
    assert result.code == 0
    assert len(result.having(code="scratch-space.ok")) == 1
    assert len(result.having(code="sorting.ok")) == 2

    without = report("run")  # This process does not see the package.
    assert codes(without) == {("error", "run.unknown-check")}
    assert without.code == 3
    assert hosts("run")[1] == ""
    assert api.load_report("run").verdict == "incomplete"
    assert "scratch-space" in command("drain", "run", "--dry-run").stdout
    left_out = json.loads(command("history", ".", "--format=json").stdout)["left_out"]
    assert any("scratch-space" in entry for entry in left_out)


def test_a_plug_ins_limit_is_applied_by_the_report_which_needs_no_torch(example, node):
    assert judged("run", "--level=passive", scratch(), "--out=run").having(code="scratch-space.ok")
    scratch(limit=1e12)
    script = """
import sys
from gpu_probe.api import load_report
print(load_report("run").verdict != "fail", "torch" in sys.modules)
print(*(f.code for f in load_report("run", config="site.toml").findings if f.status == "fail"))
"""
    assert run(sys.executable, "-c", script).stdout.split() == ["True", "False", "scratch-space.low"]
    assert "scratch-space.low" in probe("checks", "--codes").stdout


def test_a_retest_clears_a_plug_ins_failure_only_with_the_same_settings(example, node):
    def run_on(path, out):
        return judged("run", "--level=passive", "--only=scratch-space", scratch(path), f"--out={out}").code

    assert run_on("scratch", "first") == 3
    assert run_on(".", "elsewhere") == 0
    assert judged("report", "first", "elsewhere").code == 3
    Path("scratch").mkdir()
    assert run_on("scratch", "retest") == 0
    assert judged("report", "first", "retest").code == 0


@pytest.mark.parametrize("section", ["min_free_gb = 1", 'min_free_gib = "much"'])
def test_a_plug_ins_bad_setting_is_refused_before_anything_runs(example, section):
    result = probe("run", "--device=cpu", config(f"[checks.scratch-space]\n{section}"), "--out=run")
    assert result.returncode == 2
    assert "checks.scratch-space.min_free_g" in result.stderr
    assert not Path("run").exists()


BUGS = {
    # The check's name, its measure and judge, and the finding that it must give.
    "healthy": ("[1]", "[OK('pass')]", "pass"),
    "failing": ("[1]", "[BAD('fail')]", "fail"),
    "raises": ("1 / 0", "[OK('pass')]", "error"),
    "exits": ("os._exit(0)", "[OK('pass')]", "error"),
    "hangs": ("time.sleep(600)", "[OK('pass')]", "error"),
    "unread": ("[]", "[OK('pass')]", "error"),
    "mistyped": ("['one']", "[OK('pass')]", "error"),
    "unstorable": ("[object()]", "[OK('pass')]", "error"),
    "silent": ("[1]", "[]", "error"),
    "unjudged": ("[1]", "1 / 0", "error"),
    "quits": ("[1]", "sys.exit(0)", "error"),
    "misspelt": ("[1]", "[BAD('failed')]", "error"),
    "boolean": ("[1]", "[False]", "error"),
    "prints": ("print('measuring') or [1]", "print('judging') or [OK('pass')]", "pass"),
    "last": ("[1]", "[OK('pass')]", "pass"),
}


def test_a_bug_in_a_plug_in_is_an_error_of_its_own_check_alone(plug_in, node):
    source = [f"import os, sys, time\nprint('loading')\n{CODES}"]
    for name, (measure, judge, _) in BUGS.items():
        functions = f"measure=lambda task: {measure}, judge=lambda evidence: {judge}"
        fields = f"level='passive', reading=int, timeout={2 if name == 'hangs' else 60}, {functions}"
        source.append(f"{name} = NodeCheck(name='{name}', proves='Little.', {fields})\n")
    plug_in("".join(source), **{name: name for name in BUGS})
    result = judged("run", "--level=passive", f"--only={','.join(BUGS)}")
    statuses = {name: {f["status"] for f in result.having(check=name)} - {"skip"} for name in BUGS}
    assert statuses == {name: {status} for name, (_, _, status) in BUGS.items()}


def test_a_judge_that_only_skips_does_not_pass_the_node(plug_in, node):
    fields = "level='passive', reading=int, measure=lambda task: [1], judge=lambda evidence: [OK('skip')]"
    plug_in(f"{CODES}CHECK = NodeCheck(name='mine', proves='Nothing.', {fields})", mine="CHECK")
    assert codes(judged("run", "--level=passive", "--only=mine,pcie")) == {("error", "coverage.owed")}


@pytest.mark.parametrize(
    "source",
    [
        "import no_such_module",
        "CHECK = 'a string'",
        "CHECK = NodeCheck(name='other', proves='', reading=int, measure=list, judge=list)",
        "CHECK = GpuCheck(name='mine', proves='', level='passive', reading=int, measure=list, judge=list)",
    ],
)
def test_a_plug_in_that_cannot_be_loaded_stops_the_run_unless_it_is_skipped(plug_in, source):
    plug_in(source, mine="CHECK")
    refused = probe("plan", "--device=cpu", "--out=run")
    assert refused.returncode == 2
    assert "mine:CHECK" in refused.stderr
    assert probe("plan", "--device=cpu", "--out=run", "--skip=mine").returncode == 0


def test_the_manuals_plug_in_works_when_installed_as_the_manual_says(node, tmp_path, monkeypatch):
    blocks = (REPO / "docs/add-a-check.md").read_text().split("```")[1::2]
    Path("package").mkdir()
    for name, sign in {"numa_balancing.py": "CHECK = ", "pyproject.toml": "[project]"}.items():
        [block] = [block for block in blocks if sign in block]
        Path("package", name).write_text(block.partition("\n")[2])
    monkeypatch.setenv("PYTHONPATH", str(installed(tmp_path / "package")), prepend=":")
    [finding] = judged("run", "--level=passive").having(check="numa-balancing")
    setting = Path("/proc/sys/kernel/numa_balancing")
    assert finding["status"] == ("skip" if not setting.exists() else "warn" if int(setting.read_text()) else "pass")
