"""Storage, streams, names, clocks and input that are not as they should be."""

import contextlib
import gzip
import json
import os
import random
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from helpers import (
    BRIEF_TRAINING,
    DATA,
    PROBE,
    STAND_INS,
    Verdict,
    announced_pids,
    config,
    judged,
    probe,
    records,
    run,
    uuid,
    wait_for,
)
from logs import WELL, burn_log, nccl_log
from machine import xid
from stored_runs import A, B, alarms, command, narrow, report, store

from gpu_probe._explain import text

PASSIVE = ["--level=passive"]
INVENTORY = ["--only=inventory"]
MIB = 2**20
long = pytest.mark.long


def started(*arguments, **variables):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": os.environ | variables}
    return subprocess.Popen([*PROBE, *map(str, arguments), "--format=json"], **options)


def finished(process):
    out, err = process.communicate()
    return Verdict(subprocess.CompletedProcess((), process.returncode, out, err))


def reports(folder):
    return sorted(path.name for path in Path(folder).glob("report.*"))


def refused(result, *says):
    return result.returncode == 2 and all(words in result.stderr for words in says)


@pytest.fixture
def gate(tools, tmp_path):
    """gpu-burn makes this file, and waits until the test has removed it."""
    wait = f"touch {tmp_path}/gate; while [ -e {tmp_path}/gate ]; do sleep 0.05; done"
    tools.install("gpu_burn", burn_log(WELL), then=wait)
    return tmp_path / "gate"


# Storage


class Disk:
    """A small tmpfs, in a namespace that goes with its process."""

    def __init__(self, shell):
        self._shell, self.path = shell, Path(f"/proc/{shell.pid}/root{Path.cwd()}/disk")
        self.run = self.path / "run"

    def mount(self, options):
        print(f"mount {options} disk; echo $?", file=self._shell.stdin, flush=True)
        assert self._shell.stdout.readline() == "0\n"

    def fill(self):
        with pytest.raises(OSError, match="No space"):
            (self.path / "filler").write_bytes(bytes(2 * MIB))


@pytest.fixture
def disk():
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or run(*private, "true").returncode:
        pytest.skip("needs user namespaces")
    Path("disk").mkdir()
    with subprocess.Popen([*private, "sh"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell:
        mounted = Disk(shell)
        mounted.mount("-t tmpfs -o size=1m tmpfs")
        yield mounted


@pytest.mark.parametrize(("state", "says"), [("full", "No space left"), ("read-only", "Read-only file system")])
def test_storage_that_takes_nothing_is_refused_and_can_still_be_read(disk, state, says):
    store(disk.path / "old", nodes=[A], level="passive")
    assert command("plan", *PASSIVE, "--out", disk.path / "planned").returncode == 0
    disk.fill() if state == "full" else disk.mount("-o remount,bind,ro")
    for arguments in ("run --out", "plan --out", "node --out"):
        assert refused(command(*arguments.split(), disk.run, *PASSIVE), says, str(disk.run))
    assert refused(command("node", "--out", disk.path / "planned"), says, "planned")
    assert (report(disk.path / "planned").code, report(disk.path / "old").code) == (3, 0)
    assert command("history", disk.path).returncode == 0
    stores = command("report", disk.path / "old", "--store")
    assert refused(stores, says) and stores.stdout.startswith("PASS")


def test_an_old_pass_does_not_stand_in_for_a_run_that_found_no_room(disk):
    command("report", store(disk.run, nodes=[A], level="passive"), "--store")
    disk.fill()
    assert refused(command("run", *PASSIVE, "--out", disk.run), "No space left")
    assert refused(command("report", disk.run), "could not start") and not reports(disk.run)
    [kept] = disk.run.glob("attempt-made-up-*")
    assert (kept / "report.txt").read_text().startswith("PASS") and list(kept.glob("*.jsonl"))


def test_a_report_that_cannot_be_replaced_does_not_stay(disk):
    command("report", store(disk.run, nodes=[A], level="passive"), "--store")
    disk.fill()
    result = command("report", disk.run, "--store", "--require=gpu-burn")
    assert refused(result, "No space left") and result.stdout.startswith("INCOMPLETE")
    assert [path.name for path in disk.run.iterdir() if path.is_file()] == ["manifest.json"]


@pytest.mark.parametrize(("gpus", "code"), [pytest.param(["ok"], 3, marks=long), (["ok", "lost"], 1)])
def test_storage_that_fills_under_a_tool_is_named_and_an_earlier_failure_stands(disk, tools, gpus, code):
    tools.gpus(*gpus)
    fill = f"head -c 2M /dev/zero >{disk.path}/filler 2>/dev/null; seq 5000; cat {shlex.quote(str(Path.cwd()))}/burn"
    Path("burn").write_text(burn_log(WELL))
    tools.install("gpu_burn", "", then=fill)
    result = judged("run", "--only=inventory,gpu-burn", "--skip=telemetry", "--out", disk.run)
    assert (result.code, report(disk.run).code, reports(disk.run)) == (code, code, [])
    assert re.search(r"cannot write \S+: No space left", result.log, re.IGNORECASE)
    assert "no report was stored" in result.log


@pytest.mark.parametrize(("stage", "state", "code"), [("run", "ok", 3), ("node", "lost", 1)])
def test_a_quota_that_ends_amid_the_records_keeps_what_was_measured(tools, stage, state, code):
    tools.gpus("ok", state)
    result = Verdict(run("prlimit", "--fsize=3500", *PROBE, stage, *PASSIVE, "--out=run", "--format=json"))
    assert (result.code, report("run").code) == (code, code)
    assert "stopped early: cannot write" in result.log and ".jsonl: File too large" in result.log
    assert result.having(check="inventory")


def test_whole_records_keep_their_verdict_where_no_report_fits(tools):
    result = Verdict(run("prlimit", "--fsize=3500", *PROBE, "run", *INVENTORY, "--out=run", "--format=json"))
    assert (result.code, report("run").code, reports("run")) == (0, 0, [])
    assert "no report was stored" in result.log and "File too large" in result.log


@long
@pytest.mark.parametrize("stage", ["fabric", "train"])
def test_storage_that_fills_under_ranks_blames_none_of_them(disk, fault, small_model, stage):
    marker = fault(f"{stage}-pause@{'slot0' if stage == 'fabric' else 'rank0'}")
    process = started(stage, "--device=cpu", "--data=synthetic", "--out", disk.run)
    announced_pids(marker)
    disk.fill()
    marker.unlink()
    result = finished(process)
    assert (result.code, report(disk.run).code, "No space left" in result.log) == (3, 3, True)
    assert not [problem for problem in result.problems if problem["rank"] is not None]


def test_a_folder_that_goes_missing_amid_a_run(gate):
    process = started("run", "--only=gpu-burn", "--skip=telemetry", "--out=run")
    wait_for(gate.exists)
    shutil.rmtree("run")
    gate.unlink()
    result = finished(process)
    assert (result.code, "stopped early" in result.log, "No such file" in result.log) == (3, True, True)


def test_a_node_that_sees_another_folder_than_the_plans(tools, monkeypatch):
    command("plan", "--nodes=n[1-2]", *INVENTORY, "--out=run")
    for node, folder in (("n1", "run"), ("n2", "its-own/run")):
        monkeypatch.setenv("SLURMD_NODENAME", node)
        assert command("node", *INVENTORY, "--out", folder).returncode == 0
    [problem] = report("run").problems
    assert (problem["node"], "share the run folder" in problem["action"]) == ("n2", True)


def test_a_run_that_ends_after_another_has_taken_its_folder_leaves_no_report_there(gate):
    process = started("run", "--only=gpu-burn", "--skip=telemetry", "--out=run")
    wait_for(gate.exists)
    command("plan", "--out=run")
    gate.unlink()
    result = finished(process)
    assert (result.code, "another run has started" in result.log) == (0, True)
    assert (report("run").code, reports("run")) == (3, [])


@long
@pytest.mark.slurm
def test_a_job_whose_id_has_come_round_again_and_that_cannot_start(cluster, tools):
    command("report", store("results/1", level="passive"), "--store")
    tools.install("gpu-probe", "", then="exit 1")
    job = cluster.submit("-N1", "--gpus-per-node=1").wait()
    assert (job.number, job.codes) == ("1", (3, 3, 3))
    assert (job.folder / "report.txt").read_text().startswith("INCOMPLETE") and reports(job.folder) == ["report.txt"]
    assert refused(command("report", job.folder), "could not start")
    assert next(job.folder.glob("attempt-made-up-*/report.txt")).read_text().startswith("PASS")


@long
def test_two_jobs_share_a_node_and_a_working_folder(tools, fault, small_model):
    tools.gpus("ok", "ok")
    fault(f"wrong@{uuid(1)}")
    options = ["--only=inventory,matmul,collectives", "--distributed-backend=gloo"]
    jobs = [started("run", *options, CUDA_VISIBLE_DEVICES=uuid(gpu), SLURM_JOB_ID=str(7 + gpu)) for gpu in (0, 1)]
    sound, faulty = map(finished, jobs)
    assert (sound.code, faulty.code) == (0, 1), (sound, faulty)
    assert {finding["gpu"]["uuid"] for finding in sound.findings if finding["gpu"]} == {uuid(0)}
    assert sorted(report(folder).code for folder in Path("gpu-probe-results").iterdir()) == [0, 1]


@long
def test_two_jobs_train_on_a_node_at_once(small_model):
    jobs = [started("train", "--device=cpu", "--ranks=1", "--data=synthetic", *BRIEF_TRAINING) for _ in range(2)]
    assert [finished(job).code for job in jobs] == [0, 0]


# Damage


@pytest.fixture
def stored():
    return Path(shutil.copytree(DATA / "schema-1/rehearsal-pass", "stored"))


def sparse(path, size):
    with Path(path).open("ab") as file:
        file.truncate(size)


def a_pipe(path):
    path.unlink()
    os.mkfifo(path)


def replacing(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


DAMAGE = {
    "a later kind": (replacing(b'"kind":"devices"', b'"kind":"topology"'), "from a later gpu-probe"),
    "a senseless count": (replacing(b'"slots":', b'"slots":99999999999'), "line 3 of"),
    "not UTF-8": (replacing(b'"hostname":"', b'"hostname":"\xff'), "line 1 of"),
    "cut short": (lambda path: os.truncate(path, path.stat().st_size - 20), "stopped reporting"),
    "another kind of file": (lambda path: path.write_bytes(b"?\n" * 10 * MIB), "line 1 of"),
    "outsized": (lambda path: sparse(path, 4096 * MIB + 1), "larger than 4,096 MiB"),
    "a pipe": (a_pipe, "not a regular file"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_records_are_named(stored, kind):
    damage, says = DAMAGE[kind]
    damage(next(stored.rglob("node.*.jsonl")))
    result = report(stored)
    assert result.code == 3 and [problem for problem in result.problems if says in problem["message"]], result


@pytest.mark.parametrize(
    ("damage", "says"),
    [
        (lambda path: sparse(path, 64 * MIB + 1), "larger than 64 MiB"),
        (a_pipe, "not a regular file"),
        (lambda path: path.write_text(""), "damaged"),
        (replacing(b"{", b'{"more":' + b"[" * 100_000), "damaged"),
        (lambda path: path.write_text(json.dumps(json.loads(path.read_text()) | {"stages": []})), "no stage"),
    ],
)
def test_a_damaged_manifest_is_named(stored, damage, says):
    damage(stored / "manifest.json")
    assert refused(command("report", stored), "manifest.json", says)


@long
@pytest.mark.parametrize("name", ["h200-train", "h100-quick", "fabric-fail"])
def test_no_changed_byte_stops_the_report(name):
    folder, dice = Path(shutil.copytree(DATA / "schema-1" / name, "stored")), random.Random(name)
    paths = [folder / "manifest.json", *sorted(folder.rglob("*.jsonl"))]
    for _ in range(200):
        whole = (path := dice.choice(paths)).read_bytes()
        at = dice.randrange(len(whole))
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << dice.randrange(8)]) + whole[at + 1 :])
        result = command("report", folder, "--format", dice.choice(["text", "json", "html"]))
        assert "a bug in gpu-probe" not in result.stderr, (whole[max(0, at - 40) : at + 1], result.stderr)
        path.write_bytes(whole)


# Paths


@pytest.mark.parametrize("locale", [{"LANG": "C", "LC_ALL": "C"}, pytest.param({"LANG": "C.UTF-8"}, marks=long)])
def test_paths_with_spaces_and_other_alphabets(tools, monkeypatch, locale):
    for name, value in locale.items():
        monkeypatch.setenv(name, value)
    tools.install("gpu_burn", burn_log(WELL))
    results, site = Path("Zürich 結果 $x").absolute(), Path("réglages 1.toml")
    site.write_text('only = "gpu-burn"\nskip = "telemetry"\n[train]\ndata_path = "données 1"', "utf-8")
    folder = probe("plan", "--config", site, "--out", results / "run 1").stdout.removesuffix("\n")
    result = probe("node", "--out", folder)
    assert (folder, result.returncode) == (str(results / "run 1"), 0)
    assert f"Run folder: {folder}" in " ".join(result.stdout.split())
    assert probe("report", folder, "--store", "--format=html", "--output", results / "é.html").returncode == 0


@pytest.mark.parametrize("option", ["--out", "--data_path", "--nodes", "--master_addr"])
def test_a_name_that_is_not_text_is_refused(option):
    assert refused(command("plan", option, os.fsdecode(b"caf\xe9")), "is not valid text")
    assert not list(Path().iterdir())


def test_a_run_can_be_read_wherever_it_was_copied_to_even_in_an_ascii_locale():
    folder = store("run", narrow(A, 0), nodes=[A], level="passive").rename(os.fsdecode(b"caf\xe9"))
    site = config("[[waivers]]\ncheck = 'pcie'\nreason = 'Zürich'\nexpires = 2999-01-01")
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    result = probe("report", folder, site, "--store", env=ascii_only)
    assert (result.returncode, "Zürich" in result.stdout, len(reports(folder))) == (0, True, 3)


# Clocks


@pytest.fixture
def clock(monkeypatch, tmp_path):
    if not shutil.which("cc"):
        pytest.skip("needs cc")
    run("cc", "-shared", "-fPIC", "-o", "clock.so", STAND_INS / "clock.c", check=True)
    monkeypatch.setenv("LD_PRELOAD", str(tmp_path / "clock.so"))


@pytest.mark.parametrize(
    "options", [INVENTORY, pytest.param(["--device=cpu", "--ranks=1", "--only=links,all-nodes,train"], marks=long)]
)
def test_nodes_whose_clocks_are_days_apart_pass_together(tools, clock, small_model, options):
    job = {"SLURM_JOB_ID": str(os.getpid()), "SLURM_JOB_END_TIME": str(int(time.time()) + 3600)}
    nodes = {"n1": "200000", "n2": "-200000"}
    command("plan", "--nodes=n[1-2]", *options, "--data=synthetic", "--master_addr=127.0.0.1", "--out=run")
    for stage in json.loads(Path("run/manifest.json").read_text())["stages"]:
        tasks = [started(stage, "--out=run", **job, SLURMD_NODENAME=n, TEST_CLOCK=off) for n, off in nodes.items()]
        assert [finished(task).code for task in tasks] == [0, 0]
    times = [began["time"] for began in records("run", "began")]
    assert (report("run").code, max(times) - min(times) > 399_000) == (0, True)


def test_a_clock_that_is_past_the_jobs_end_refuses_no_burn(tools, monkeypatch):
    tools.install("squeue", "59:00\n")
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) - 7200))
    assert command("plan", "--duration=10m").returncode == 0
    assert refused(command("plan", "--duration=2h"), "59.0 min")


def test_a_pass_from_the_future_does_not_bury_todays_failure():
    store("results/ahead", days_ago=-2, nodes=[A], level="passive")
    store("results/today", narrow(A, 0), nodes=[A], level="passive")
    history = json.loads(command("history", "results", "--format=json").stdout)
    assert ([change["state"] for change in history["changes"]], history["runs"]) == (["new"], 1)
    assert "check the clocks" in history["left_out"][0]
    assert refused(command("report", "results/ahead", "results/today"), "clocks")


# Host names


def spelt(folder, domain):
    """As if the made-up run's nodes had had that domain."""
    for path in [*Path(folder).rglob("manifest.json"), *Path(folder).rglob("*.jsonl")]:
        path.write_text(path.read_text().replace(f'"{A}"', f'"{A}{domain}"'))
        path.rename(path.with_name(path.name.replace(A, A + domain)))
    return folder


@pytest.mark.parametrize(("planned", "own"), [("n1.example.org", "n1"), ("N1", "n1.example.org")])
def test_a_node_joins_a_plan_that_has_its_name_in_another_form(tools, monkeypatch, planned, own):
    command("plan", "--nodes", planned, *INVENTORY, "--out=run")
    monkeypatch.setenv("SLURMD_NODENAME", own)
    assert probe("node", "--out=run").returncode == 0
    assert (report("run").code, report("run").report["nodes"]) == (0, [planned])


@long
@pytest.mark.parametrize("start", [["torchrun", "--standalone", "-m", "gpu_probe.train"], []])
def test_ranks_take_the_plans_name_too(small_model, monkeypatch, start):
    options = ["--device=cpu", "--ranks=1", "--data=synthetic", *BRIEF_TRAINING, "--out=run"]
    command("plan", "--nodes=n1.example.org", "--stages=train", *options)
    monkeypatch.setenv("SLURMD_NODENAME", "n1")
    assert run(*(start or [*PROBE, "train"]), *options).returncode == 0
    assert {finding["node"] for finding in report("run").having(status="pass")} - {None} == {"n1.example.org"}


@pytest.mark.parametrize(("planned", "own"), [("n1.a,n1.b", "n1"), ("n1.a", "n1.b"), ("10.0.0.1", "10"), ("n10", "n1")])
def test_a_name_that_may_be_anothers_joins_no_plan(monkeypatch, planned, own):
    command("plan", "--nodes", planned, *INVENTORY, "--out=run")
    monkeypatch.setenv("SLURMD_NODENAME", own)
    assert refused(command("node", "--out=run"), f"{own} is not a node of the run")


@pytest.mark.parametrize(
    ("domain", "written", "is_meant"),
    [("", f"{A}.a", True), (".a", A, True), (".a", f"{A}.b", False), ("", f"{A}.a,{A}.b", False)],
)
def test_expected_nodes_and_waivers_in_another_form(domain, written, is_meant):
    spelt(store("sound", nodes=[A], level="passive"), domain)
    assert report("sound", "--expected-nodes", written).code == (0 if is_meant else 3)
    spelt(store("narrow", narrow(A, 0), nodes=[A], level="passive"), domain)
    result = report("narrow", config(f"[[waivers]]\ncheck='pcie'\nnodes='{written}'\nreason='x'\nexpires=2999-01-01"))
    assert (result.alarms == [], result.report["waivers"][0]["findings"]) == (is_meant, is_meant)


@pytest.mark.parametrize(("first", "later", "clears"), [("", ".a", True), (".a", "", True), (".a", ".b", False)])
def test_a_retest_and_history_follow_a_node_in_another_form(first, later, clears):
    spelt(store("results/run", narrow(A, 0), nodes=[A, B], days_ago=1, level="passive"), first)
    spelt(store("results/retest", nodes=[A], level="passive"), later)
    result = report("results/run", "results/retest")
    assert {node for _, _, node, _ in alarms(result)} == (set() if clears else {A + first})
    history = json.loads(command("history", "results", "--format=json").stdout)
    assert len(history["last_tested"]) == len(result.report["nodes"]) == (2 if clears else 3)


@long
@pytest.mark.slurm
def test_a_node_is_drained_under_slurms_name(cluster, tools):
    tools.gpus("lost")
    probe("run", *INVENTORY, "--out=run", env=os.environ | {"SLURMD_NODENAME": "node2.example.org"})
    assert (probe("drain", "run").returncode, list(cluster.reasons)) == (0, ["node2"])


# Streams


def without_stdout(how, *arguments):
    if how != "a broken pipe":
        return run("bash", "-c", f'exec "$@" {how}', "-", *PROBE, *arguments)
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer) as pipe:
        return subprocess.run([*PROBE, *arguments], stdout=pipe, stderr=subprocess.PIPE, text=True)


SILENCED = {
    "run --only=inventory --out=new": 1,
    "report results/old --store": 1,
    "plan --out=new": 0,
    "node --only=inventory --out=new": 1,
    "fabric --only=collectives --out=new": 1,
    "train --out=new": 1,
    "report results/old --format=bad-nodes": 1,
    "explain dmesg.txt": 1,
    "history results": 0,
    "drain results/sound": 0,
    "prune results --keep-days=1": 0,
    "checks": 0,
    "template sbatch": 0,
}


@pytest.mark.parametrize(
    ("arguments", "how"),
    [
        pytest.param(arguments, how, marks=[long] if at > 1 else [])
        for at, arguments in enumerate(SILENCED)
        for how in (">&-", "a broken pipe")
    ],
)
def test_a_closed_stdout_changes_neither_the_exit_code_nor_what_is_stored(tools, arguments, how):
    tools.gpus("lost")
    Path("dmesg.txt").write_text(xid(0, 79))
    old = store("results/old", narrow(A, 0), nodes=[A], days_ago=9, level="passive")
    store("results/sound", nodes=[A], level="passive")
    result = without_stdout(how, *arguments.split())
    assert (result.returncode, "Error" in result.stderr) == (SILENCED[arguments], False), result.stderr
    assert "stdout is closed" in result.stderr
    if "--store" in arguments or (SILENCED[arguments] and "--out=new" in arguments):
        assert Path(old if "--store" in arguments else "new", "report.txt").read_text().startswith("FAIL")


@pytest.mark.parametrize(
    ("arguments", "how", "code", "says"),
    [
        ("run --only=inventory", "<&- >&- 2>&-", 0, ""),
        ("report absent", "2>/dev/full", 2, ""),
        ("template sbatch", ">/dev/full", 3, "No space left"),
        ("explain dmesg.txt", ">/dev/full", 1, "No space left"),
        pytest.param("explain -", "<&-", 2, "stdin, which is closed", marks=long),
        pytest.param("--help", "a broken pipe", 0, "", marks=long),
        pytest.param("run --nonsense", "2>/dev/full", 2, "", marks=long),
    ],
)
def test_other_streams_that_are_closed_or_full(tools, arguments, how, code, says):
    Path("dmesg.txt").write_text(xid(0, 79))
    result = without_stdout(how, *arguments.split())
    assert (result.returncode, says in result.stderr) == (code, True)


# Floods


def watched(*arguments):
    """The verdict, the size of the largest file, and the most memory of the supervisor or a worker without torch."""
    process, largest, fattest = started(*arguments, "--out=run"), 0, 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error, OSError):
            for each in (supervisor := psutil.Process(process.pid), *supervisor.children()):
                largest = max(
                    [largest, *(Path(file.path).stat().st_size for file in each.open_files() if "w" in file.mode)]
                )
                fattest = max(
                    fattest, 0 if "--device=cpu" in arguments and each != supervisor else each.memory_info().rss
                )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=0.05)
    return finished(process), max(largest, *(path.stat().st_size for path in Path("run").rglob("*"))), fattest


@long
@pytest.mark.parametrize(
    ("check", "tool", "flood"),
    [
        ("gpu-burn", "gpu_burn", "tr '\\0' x </dev/zero"),
        ("gpu-burn", "gpu_burn", "yes 'Error: no good'"),
        ("gpu-burn", "gpu_burn", 'yes "40.0%  proc\'d: 80 (50000 Gflop/s)   errors: 0   temps: 40 C"'),
        ("nccl-tests", "all_reduce_perf", f"yes '{[line for line in nccl_log().splitlines() if 'float' in line][-1]}'"),
    ],
)
def test_a_tool_that_prints_without_end(tools, check, tool, flood):
    tools.install(tool, "", then=flood)
    result, largest, fattest = watched("node", f"--only=inventory,{check}")
    assert (result.code, [problem["check"] for problem in result.problems]) == (3, [check])
    assert "printed too much output" in result.problems[0]["message"]
    assert largest < 32 * MIB and fattest < 300 * MIB
    assert next(Path("run").rglob("*.jsonl")).stat().st_size < MIB


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("flood", "node --only=matmul"),
        pytest.param("fabric-flood", "fabric --only=node-bandwidth --ranks=2", marks=long),
        pytest.param("train-flood", "train --data=synthetic", marks=long),
    ],
)
def test_a_worker_or_rank_that_floods_its_output_keeps_its_last_words(fault, small_model, kind, arguments):
    fault(kind + "@slot0" * kind.startswith("fabric"))
    stage, *options = arguments.split()
    result, largest, fattest = watched(stage, "--device=cpu", "--ranks=1", "--skip=telemetry", *options)
    assert (result.code, 15 * MIB < largest < 17 * MIB, fattest < 150 * MIB) == (3, True, True), largest
    assert [outcome for outcome in records("run", "outcome") if "last words" in outcome.get("trace", "")]


# Input


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (b"duration = 30s\r\n", "`duration = 30s`. Write key = value. Put words and times in plain quotes"),
        ("level =\xa0'quick'".encode(), "`level =\\xa0'quick'`"),
        ("# Zürich".encode("cp1252"), "save it as UTF-8"),
        (b"[limits]\nlevel = 'quick'", "level belongs above the first [section]"),
        (b"NCCL_MIN_BUSBW = 400", "nccl_min_busbw belongs under [limits]"),
        (b"LEVLE = 'quick'", "did you mean 'level'"),
        (b"skip = ['GPU_Brun']", "did you mean 'gpu-burn'"),
        (b"only = " + b"[" * 5000, "nested too deeply"),
        (b"ranks = " + b"9" * 5000, "ranks"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_config_file_that_cannot_be_used_names_the_cause(content, says):
    Path("site.toml").write_bytes(content)
    assert refused(command("plan", "--config=site.toml"), says)


def test_a_config_file_from_windows_reaches_the_plan():
    Path("site.toml").write_text('Level = "Quick"\r\nDuration = "30s"\r\n[Timeouts]\r\nStep = "5M"\r\n', "utf-8-sig")
    planned = json.loads(probe("plan", "--config=site.toml", "--format=json").stdout)["config"]
    assert (planned["level"], planned["duration"], planned["timeouts"]["step"]) == ("quick", 30, 300)


@pytest.mark.parametrize(
    "nodes", ["n[1-100001]", "n[1-99999999999]", "n[1-90000000/2]", "r[1-9999]n[1-9999],r[2-5]n[0-7]", "n" * 300]
)
def test_an_outsized_node_list_is_refused(nodes):
    for option in ("--nodes", "--expected-nodes"):
        assert refused(command("plan", option, nodes), "the node list")


def test_outsized_input_to_explain(monkeypatch):
    sparse("huge.log", 2048 * MIB + 1)
    assert refused(command("explain", "huge.log"), "larger than 2 GiB")
    monkeypatch.setattr(text, "MAX_BYTES", MIB)
    Path("packed.gz").write_bytes(gzip.compress(burn_log(WELL).encode() + bytes(4 * MIB)))
    for name in ("packed.gz", "/dev/zero"):
        result = Verdict(command("explain", name, "--format=json"))
        assert (result.code, "is larger than" in result.problems[-1]["message"]) == (3, True)
