"""KILL at seeded random moments, in a folder that already holds a pass."""

import contextlib
import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
from helpers import BRIEF_TRAINING, PROBE, alive, judged, probe, wait_for, without_torch
from logs import WELL, burn_log, nccl_log
from stored_runs import store

RUN = Path("run")
ON_CPU = ["--device=cpu", "--ranks=2"]
# Each command, and the one whose finished folder it starts in.
COMMANDS = {
    "brief": (["run", "--only=inventory"], "brief"),
    "tools": (["run", without_torch(), "--skip=train"], "tools"),
    "compute": (["node", "--device=cpu", "--ranks=1", "--only=inventory,matmul,transfer"], "compute"),
    "fabric": (["fabric", *ON_CPU, "--only=collectives,node-bandwidth"], "compute"),
    "train": (["train", *ON_CPU, "--data=synthetic", *BRIEF_TRAINING], "fabric"),
}


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines(keepends=True) if line.endswith(b"\n")]


def substance(path):
    """How each check and each tool ended, and whether the stage did. Read without the product's help."""
    lines = lines_of(path)
    outcomes = {(line["check"], line.get("slot"), line["state"]) for line in lines if line["kind"] == "outcome"}
    tools = {line["data"].get("exit_code", 0) for line in lines if line["kind"] == "reading"}
    return outcomes, tools, [line["kind"] for line in lines[-1:]]


def manifest_of(folder):
    return json.loads((folder / "manifest.json").read_text())


def record_files(folder):
    """The current attempt's, by stage."""
    attempt = folder / f"attempt-{manifest_of(folder)['attempt']}"
    return {path.name.partition(".")[0]: path for path in attempt.glob("*.jsonl")}


def marked(mark):
    """By their environment, which also finds those that have left their session."""
    found = psutil.process_iter(["environ"])
    return alive(process.pid for process in found if (process.info["environ"] or {}).get("TEST_MARK") == mark)


class Scenario:
    """A command, run once undisturbed to learn its pace and what its whole records hold."""

    def __init__(self, name):
        self.arguments, after = COMMANDS[name]
        self.before, self.finished = Path(f"after-{after}"), Path(f"after-{name}")
        self.pace = 1.0
        self.stage = self.arguments[0].replace("run", "node")
        if after != name:
            shutil.copytree(self.before, self.finished)
        began = time.time()
        result = probe(*self.arguments, "--out", self.finished)
        assert result.returncode == 0, result.stdout + result.stderr
        self.times = [began, *(line["time"] for line in lines_of(record_files(self.finished)[self.stage])), time.time()]
        self.whole = {stage: substance(path) for stage, path in record_files(self.finished).items()}

    def wait_for_a_moment(self, phase, dice, process):
        """Each gap between two records is as likely as another. By time alone, most kills would hit torch's import."""
        old = set(RUN.glob("attempt-*")), set(RUN.glob("*/*.jsonl"))

        def written():
            return b"".join(path.read_bytes() for path in set(RUN.glob("*/*.jsonl")) - old[1])

        if phase == "plan" and dice.random() < 0.75:
            has_come, gap = lambda: set(RUN.glob("attempt-*")) - old[0], 0.01
        elif phase == "report":
            has_come, gap = lambda: b'"ended"' in written(), self.times[-1] - self.times[-2]
        else:
            count = 0 if phase == "plan" else dice.randrange(1, len(self.times) - 2)
            has_come, gap = lambda: written().count(b"\n") >= count, self.times[count + 1] - self.times[count]
        while not has_come() and process.poll() is None:
            time.sleep(0.001 if phase == "plan" else 0.005)
        time.sleep(dice.uniform(0, gap * self.pace))

    def kill(self, phase, victim, dice):
        """Returns the stage that was hit and the verdict, or None if the victim had gone already."""
        shutil.rmtree(RUN, ignore_errors=True)
        shutil.copytree(self.before, RUN)
        mark, old = f"{Path.cwd()} {dice.random()}", set(RUN.glob("*/*.jsonl"))
        with Path("log").open("w") as log:
            command = [*PROBE, *self.arguments, "--out", RUN]
            process = subprocess.Popen(command, stdout=log, stderr=log, env=os.environ | {"TEST_MARK": mark})
        try:
            self.wait_for_a_moment(phase, dice, process)
            stored = {path: path.read_bytes() for path in RUN.glob("*/*.jsonl")}
            has_hit = process.poll() is None and strike(psutil.Process(process.pid), victim, dice)
            code = process.wait()
            wait_for(lambda: not marked(mark), 60)
        finally:
            for pid in marked(mark):
                os.kill(pid, signal.SIGKILL)
        assert all(path.read_bytes().startswith(content) for path, content in stored.items())
        assert "Traceback" not in Path("log").read_text()

        new = set(RUN.glob("*/*.jsonl")) - old
        files, planned = record_files(RUN), manifest_of(RUN)["stages"]
        is_whole = all(stage in files and substance(files[stage]) == self.whole[stage] for stage in planned)
        assert new <= set(files.values())
        verdict = self.check_the_reports(is_whole, victim)
        if victim == "worker":
            assert code == (3 if verdict == "incomplete" else 0)
        if not has_hit or (victim != "worker" and code != -signal.SIGKILL):
            self.pace *= 0.8 if victim != "worker" else 1  # The first run was a slow one.
            return None
        if not new:
            return "plan", "the earlier run's" if is_whole else verdict
        return "report" if is_whole and victim != "worker" else self.stage, verdict

    def check_the_reports(self, is_whole, victim):
        result = judged("report", RUN)
        assert result.code in ((3,) if not is_whole else (0, 3) if victim == "worker" else (0,)), result
        assert all(problem["message"] and problem["action"] for problem in result.problems)
        for path in RUN.glob("report.*"):
            text = path.read_text()
            if path.suffix == ".json":
                said = json.loads(text)["verdict"]
                assert json.loads(text)["attempt"] == result.report["attempt"]
            else:
                said = re.search(r"(PASS|WARN|FAIL|INCOMPLETE): ", text)[1].lower()
                assert result.report["created"] in text or path.suffix == ".html"
            assert said == result.verdict, path
        return result.verdict


def strike(command, victim, dice):
    with contextlib.suppress(psutil.NoSuchProcess):
        supervisor = next(iter(command.children()), command)
        others = sorted(supervisor.children(recursive=True), key=lambda process: process.pid)
        if victim == "worker":  # Or a rank, torchrun, a tool, or a part of its script.
            return bool(others := alive(each.pid for each in others)) and not psutil.Process(dice.choice(others)).kill()
        for process in [command, supervisor, *others] if victim == "job" else [dice.choice([command, supervisor])]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        return True
    return False


@pytest.fixture
def machine(tools, small_model, monkeypatch, tmp_path_factory):
    tools.install("gpu_burn", burn_log(WELL))
    tools.install("all_reduce_perf", nccl_log(ranks=1))
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("t")))


def campaign(kills):
    """`kills` is how many must land, by command and phase."""
    counts, scenarios = Counter(), {}
    for (name, phase), wanted in kills.items():
        scenario = scenarios[name] = scenarios.get(name) or Scenario(name)
        victims = ["supervisor", "job"] if phase in ("plan", "report") else ["worker", "supervisor", "job"]
        landed = 0
        for seed in range(20 + 3 * wanted):
            victim = victims[landed % len(victims)]
            print(name, phase, victim, "seed", seed, file=sys.stderr)
            if hit := scenario.kill(phase, victim, random.Random(f"{name} {phase} {seed}")):
                counts[(victim, *hit)] += 1
                if (landed := landed + 1) == wanted:
                    break
        assert landed == wanted
    print(*(f"{count:4} {', '.join(key)}" for key, count in sorted(counts.items())), sep="\n")
    return counts


def test_a_few_kills_leave_no_false_verdict_and_no_process(machine):
    counts = campaign({("brief", "plan"): 1, ("brief", "stage"): 3, ("brief", "report"): 1})
    assert "incomplete" in {verdict for _, _, verdict in counts}


@pytest.mark.long
@pytest.mark.timeout(3600)
def test_200_kills_leave_no_false_verdict_and_no_process(machine):
    kills = {("compute", "stage"): 15, ("fabric", "stage"): 36, ("train", "stage"): 27, ("tools", "stage"): 42}
    counts = campaign(kills | {("brief", "plan"): 40, ("brief", "report"): 40})
    assert counts.total() == 200
    assert {stage for _, stage, _ in counts} == {"plan", "node", "fabric", "train", "report"}


@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two CPUs")
@pytest.mark.parametrize("victim", ["report", "helper"])
def test_the_judging_of_a_large_run_is_killed(victim):
    store(RUN, nodes=[f"gpu{number:04}" for number in range(1, 131)], level="passive")
    judge = psutil.Popen([*PROBE, "report", RUN, "--output=out.txt"], env=os.environ | {"TEST_MARK": str(Path.cwd())})
    try:
        while not (helpers := judge.children()):
            assert judge.poll() is None
            time.sleep(0.002)
        (judge if victim == "report" else helpers[0]).kill()
        assert judge.wait() == (-signal.SIGKILL if victim == "report" else 0)
        wait_for(lambda: not marked(str(Path.cwd())), 30)
    finally:
        for pid in marked(str(Path.cwd())):
            os.kill(pid, signal.SIGKILL)
