"""A site's own commands as checks, through the real command line on a node of stand-in GPUs."""

import json
from pathlib import Path

import pytest
from helpers import alive, config, judged, probe, uuid
from stored_runs import codes, command, hosts, report

pytestmark = pytest.mark.usefixtures("node")

MOUNTED = '[checks.mounted]\ncommand = "touch ran; test -e mounted || { echo no lustre >&2; exit 1; }"\n'


def run_only(names, text, out="run"):
    return judged("run", config(text), "--level=passive", f"--only={names}", f"--out={out}")


def test_each_way_of_ending_gives_its_code_and_nothing_is_left_running():
    sections = {
        "good": 'command = ["true"]',
        "bad": 'command = "seq 100; echo \'<b>[/x] gone</b>\'; exit 7"\naction = "Mount it."',
        "binary": r'''command = "printf '\\377\\376 noise'; exit 1"''',
        "nagios": 'command = "exit 1"\nexit_codes = "nagios"',
        "absent": 'command = ["no-such-program"]',
        "absent-in-a-shell": 'command = "no-such-program"',
        "bad-syntax": 'command = "if ( then"',
        "killed": 'command = "kill -9 $$"',
        "hung": 'command = "trap \'\' TERM; sleep 600 & echo $! $$ > hung.pids; wait"\ntimeout = "1s"',
        "forks": 'command = "sleep 600 & echo $! > forks.pids"',
        "reads": 'command = "cat"\ntimeout = 30',
    }
    result = run_only(",".join(sections), "".join(f"[checks.{name}]\n{text}\n" for name, text in sections.items()))
    assert {f["check"]: (f["status"], f["code"]) for f in result.findings if f["check"] in sections} == {
        "good": ("pass", "command.ok"),
        "bad": ("fail", "command.failed"),
        "binary": ("fail", "command.failed"),
        "nagios": ("warn", "command.warning"),
        "absent": ("error", "command.not-started"),
        "absent-in-a-shell": ("error", "command.not-started"),
        "bad-syntax": ("error", "command.not-started"),
        "killed": ("error", "command.killed"),
        "hung": ("error", "command.timeout"),
        "forks": ("pass", "command.ok"),
        "reads": ("pass", "command.ok"),
    }
    [bad] = result.having(check="bad")
    assert bad["message"].endswith("100 / <b>[/x] gone</b>")
    assert bad["action"] == "Mount it."
    assert result.code == 1
    assert alive(int(pid) for path in Path().glob("*.pids") for pid in path.read_text().split()) == []
    assert "<b>" not in command("report", "run", "--format=html").stdout


def test_per_gpu_names_the_gpu_that_failed():
    script = 'test "$CUDA_VISIBLE_DEVICES" = "$GPU_PROBE_GPU_UUID" && test "$GPU_PROBE_GPU_INDEX" != 5'
    result = run_only("each", f"[checks.each]\nper = 'gpu'\ncommand = '{script}'")
    assert [(f["code"], f["gpu"]["uuid"]) for f in result.alarms] == [("command.failed", uuid(5))]
    assert len(result.having(check="each", status="pass")) == 7


def test_a_failure_can_be_waived_retested_and_followed_in_the_history_and_is_never_run_by_a_report():
    first = run_only("mounted", MOUNTED, "results/1")
    assert codes(first) == {("fail", "command.failed")}
    Path("ran").unlink()
    [node] = first.report["nodes"]
    assert hosts("results/1") == (node, "")
    waiver = '[[waivers]]\ncheck = "mounted"\nreason = "known"\nexpires = 2999-01-01'
    assert report("results/1", config(waiver)).code == 0
    assert report("results/1", config(MOUNTED)).code == 1
    assert not Path("ran").exists()

    run_only("mounted", '[checks.mounted]\ncommand = "true"', "another-command")
    assert report("results/1", "another-command").code == 1

    Path("mounted").touch()
    run_only("mounted", MOUNTED, "results/2")
    assert report("results/1", "results/2").code == 0
    changes = json.loads(command("history", "results", "--format=json").stdout)["changes"]
    assert [(change["state"], change["check"]) for change in changes] == [("recovered", "mounted")]


def test_another_command_is_no_recovery():
    run_only("mounted", MOUNTED, "results/1")
    run_only("mounted", '[checks.mounted]\ncommand = "true"', "results/2")
    changes = json.loads(command("history", "results", "--format=json").stdout)["changes"]
    assert [(change["state"], change["check"]) for change in changes] == [("new", "mounted")]


def test_a_command_that_the_run_did_not_have_is_listed_and_can_be_required():
    run_only("pcie", "", "run")
    assert report("run", config(MOUNTED)).having(check="mounted", code="run.not-planned")
    required = report("run", config(MOUNTED), "--require=mounted")
    assert (required.code, codes(required)) == (3, {("error", "run.required-not-planned")})
    assert hosts("run", config(MOUNTED), "--require=mounted")[1] == ""


def test_a_command_that_only_the_run_folder_names_is_never_run():
    assert probe("plan", config(MOUNTED), "--level=passive", "--only=mounted", "--out=run").returncode == 0
    assert probe("node", "--out=run").returncode == 2
    assert not Path("ran").exists()
    assert probe("node", "--out=run", config(MOUNTED)).returncode == 1
    assert Path("ran").exists()


def test_the_gpus_vote_on_the_standard_output_and_on_nothing_else():
    scripts = {
        "healthy": "echo 2.5; date +%N >&2",
        "lasting": "test $GPU_PROBE_GPU_INDEX = 5 && echo 2.6 || echo 2.5; echo done",
        "passing": "test $GPU_PROBE_GPU_INDEX = 2 && mkdir once && echo 2.6 || echo 2.5",
        "crashes": "echo 2.5; test $GPU_PROBE_GPU_INDEX != 7",
        "timestamps": "date +%N",
        "silent": "echo; echo 2.5 >&2",
        "endless": "yes",
    }
    text = "".join(
        f"[checks.{name}]\nper = 'gpu'\nvote = true\ncommand = '{script}'\n" for name, script in scripts.items()
    )
    result = run_only(",".join(scripts), text)
    assert {(f["check"], f["code"], f["status"] == "fail" and f["gpu"]["index"]) for f in result.alarms} == {
        ("lasting", "command.outvoted", 5),
        ("passing", "command.outvoted", 2),
        ("crashes", "command.failed", 7),
        ("timestamps", "command.no-majority", False),
        ("silent", "command.no-vote", False),
        ("endless", "command.no-vote", False),
    }
    assert [finding["value"] for finding in result.having(code="command.outvoted")] == [2, 1]
    passes = [len(result.having(check=name, status="pass")) for name in scripts]
    assert passes == [8, 7, 7, 7, 0, 0, 0]
    assert next(Path("run").rglob("lasting.*.gpu5.run2.out")).read_text() == "2.6\ndone\n"


def test_a_vote_needs_a_run_for_each_gpu():
    assert probe("run", config("[checks.mine]\ncommand = 'true'\nvote = true")).returncode == 2


def test_a_retest_of_one_node_votes_with_the_nodes_of_the_first_run(monkeypatch):
    settings = config("[checks.own]\nper = 'gpu'\nvote = true\ncommand = 'cat $GPU_PROBE_NODE'")

    def tested(folder, *nodes):
        probe("plan", settings, "--level=passive", "--only=own", f"--nodes={','.join(nodes)}", f"--out={folder}")
        for node in nodes:
            monkeypatch.setenv("SLURMD_NODENAME", node)
            probe("node", settings, f"--out={folder}")
        return folder

    for node, result in {"n1": "1", "n2": "9", "n3": "1"}.items():
        Path(node).write_text(result)
    assert codes(report(tested("run", "n1", "n2", "n3"), tested("same", "n2"))) == {("error", "command.node-differs")}
    Path("n2").write_text("1")
    assert report("run", tested("repaired", "n2")).verdict == "pass"
