"""run_nccl.sh and run_gpu_burn.sh by themselves, with a stand-in for the tool."""

import re
import subprocess
from pathlib import Path

import pytest
from helpers import CAPTURES, REPO, alive, announced_pids, run, uuid, wait_for
from logs import ALL_REDUCES, BURNS, WELL, burn_log, nccl_log

BURN, NCCL = REPO / "run_gpu_burn.sh", REPO / "run_nccl.sh"
HANG = "trap '' TERM; sleep 600 & echo $$ $! >{0}.new; mv {0}.new {0}; wait"


def exit_code(statuses):
    return 1 if "fail" in statuses else 3 if "error" in statuses else 0


@pytest.mark.parametrize("case", BURNS)
def test_gpu_burns_script_agrees_with_the_judge(tools, case):
    text, statuses = BURNS[case]
    tools.install("gpu_burn", text)
    assert run(BURN).returncode == exit_code(statuses)


@pytest.mark.parametrize("case", ALL_REDUCES)
def test_nccl_tests_script_agrees_with_the_judge(tools, case):
    text, status = ALL_REDUCES[case]
    tools.install("all_reduce_perf", text)
    assert run(NCCL).returncode == exit_code([status])


@pytest.mark.captures
def test_the_scripts_on_other_peoples_captures(tools):
    for path in (CAPTURES / "nccl-tests").iterdir():
        tools.install("all_reduce_perf", path.read_text())
        assert run(NCCL).returncode == (0 if path.name.startswith("allreduce") else 3), path.name
        assert run(NCCL, "-c", "0").returncode == (3 if path.name.startswith("mpirun") else 0), path.name
    tools.install("gpu_burn", (CAPTURES / "gpu-burn/ok-8xa100-raw-carriage-returns.txt").read_bytes().decode())
    assert run(BURN).returncode == 0


@pytest.mark.parametrize(
    ("script", "name", "text"), [(BURN, "gpu_burn", burn_log(WELL)), (NCCL, "all_reduce_perf", nccl_log())]
)
def test_a_bad_exit_code_is_not_hidden_by_clean_text(tools, script, name, text):
    tools.install(name, text, then="exit 7")
    result = run(script)
    assert (result.returncode, "exited with code 7" in result.stderr) == (3, True)


@pytest.mark.parametrize(
    ("script", "name", "text"), [(BURN, "gpu_burn", burn_log(WELL)), (NCCL, "all_reduce_perf", nccl_log())]
)
def test_the_scripts_own_variables_do_not_replace_the_callers(tools, monkeypatch, script, name, text):
    own = set(re.findall(r"\b([A-Za-z_]+)\+?=", script.read_text() + (REPO / "upstream_tool.sh").read_text()))
    own -= {"CALLERS_VARIABLES", "LC_ALL", "LD_LIBRARY_PATH", "CUDA_HOME", "NCCL_HOME"}
    assert {"FAULT", "GPUS", "seconds"} <= own
    for variable in own:
        monkeypatch.setenv(variable, "the caller's")
    tools.install(name, text, then=f"env >{Path.cwd()}/seen")
    assert run(script).returncode == 0
    seen = Path("seen").read_text().splitlines()
    assert [variable for variable in own if f"{variable}=the caller's" not in seen] == []


def test_gpu_burn_gets_30_seconds_no_long_sleep_and_no_path(tools):
    tools.install("gpu-burn", burn_log(WELL))
    (tools.folder / "compare.ptx").touch()
    assert run(BURN).returncode == 0
    assert tools.call("gpu-burn")[:2] == ["-m 4096 -stts 1 -c compare.ptx 30", str(tools.folder)]


@pytest.mark.parametrize("arguments", [["0"], ["30s"], ["-d"], ["5", "6"], ["$(reboot)"]])
def test_a_bad_duration_is_refused(tools, arguments):
    tools.install("gpu_burn", burn_log(WELL))
    assert run(BURN, *arguments).returncode == 2


@pytest.mark.parametrize(("visible", "count"), [(None, 3), ("2,0", 2), (uuid(1), 1)])
def test_all_reduce_runs_on_the_visible_gpus_with_further_arguments_last(tools, monkeypatch, visible, count):
    tools.gpus("ok", "ok", "ok")
    tools.install("all_reduce_perf", nccl_log())
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    result = run(NCCL, "-e", "8G")
    assert tools.call("all_reduce_perf")[0] == f"-b 8 -e 1G -f 8 -g {count} -c 1 -e 8G"
    assert result.stdout == Path("nccl.txt").read_text() == nccl_log()
    assert "400 GB/s" in result.stderr


@pytest.mark.parametrize(
    ("why", "code"), [("GPU is lost. Reboot the system to recover this GPU", 1), ("Unknown Error", 3)]
)
def test_a_gpu_that_nvidia_smi_cannot_reach_is_not_left_out(tools, why, code):
    listing = f"0, {uuid(0)}, 9.0\nUnable to determine the device handle for GPU0000:1C:00.0: {why}\n"
    tools.install("nvidia-smi", listing, then="exit 15")
    tools.install("gpu_burn", burn_log(WELL))
    tools.install("all_reduce_perf", nccl_log(ranks=1))
    assert (run(BURN).returncode, run(NCCL).returncode) == (code, code)


def test_gpu_burn_must_cover_every_visible_gpu(tools):
    tools.gpus("ok", "ok")
    tools.install("gpu_burn", burn_log(WELL))
    result = run(BURN)
    assert (result.returncode, "1 of 2 GPUs" in result.stderr) == (3, True)


def test_no_visible_gpu_is_no_pass(tools, monkeypatch):
    tools.install("all_reduce_perf", nccl_log())
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run(NCCL).returncode == 3


@pytest.mark.parametrize("victim", ["file", "folder", "absent"])
def test_a_planted_link_is_not_followed(tools, victim):
    tools.install("all_reduce_perf", nccl_log())
    Path("file").write_text("precious")
    Path("folder").mkdir()
    Path("nccl.txt").symlink_to(victim)
    assert run(NCCL).returncode == 0
    assert (Path("nccl.txt").is_symlink(), Path("nccl.txt").read_text()) == (False, nccl_log())
    assert (Path("file").read_text(), list(Path("folder").iterdir()), Path("absent").exists()) == (
        "precious",
        [],
        False,
    )


def test_an_old_pass_does_not_outlast_a_run_that_could_not_start(tools):
    Path("nccl.txt").write_text(nccl_log())
    assert (run(NCCL).returncode, Path("nccl.txt").read_text()) == (4, "")


@pytest.mark.parametrize(("command", "name"), [([BURN, 1], "gpu_burn"), ([NCCL], "all_reduce_perf")])
def test_a_tool_that_hangs_is_killed_with_its_children(tools, monkeypatch, tmp_path, command, name):
    monkeypatch.setenv("GPU_BURN_GRACE", "2")
    monkeypatch.setenv("NCCL_TESTS_TIMEOUT", "2")
    tools.install(name, burn_log(WELL) + nccl_log(), then=HANG.format(tmp_path / "pids"))
    result = run(*command)
    assert (result.returncode, "timed out" in result.stderr) == (3, True)
    wait_for(lambda: not alive(announced_pids(tmp_path / "pids")), 5)


def test_wrong_results_before_a_hang_are_a_fault(tools, monkeypatch):
    monkeypatch.setenv("GPU_BURN_GRACE", "2")
    tools.install("gpu_burn", BURNS["faulty"][0], then="sleep 600")
    assert run(BURN, 1).returncode == 1


def test_ending_the_script_ends_the_tool(tools, tmp_path):
    tools.install("gpu_burn", "", then=HANG.format(tmp_path / "pids"))
    script = subprocess.Popen([BURN])
    pids = announced_pids(tmp_path / "pids")
    script.terminate()
    assert script.wait() == 3
    wait_for(lambda: not alive(pids), 5)


def test_a_flood_of_output_is_cut_off(tools):
    tools.install("gpu_burn", "", then='yes "40.0%  proc\'d: -1 (0 Gflop/s)   errors: -1  (DIED!)  temps: 40 C"')
    result = run(BURN, 5)
    assert (result.returncode, len(result.stdout) < 20 * 2**20) == (3, True)
