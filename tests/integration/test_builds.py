"""Cloning, building and caching, with real git, make and nvcc on tiny local projects."""

import shutil
import subprocess
from pathlib import Path

import pytest
from helpers import REPO, STAND_INS, git_repository, judged, run

pytestmark = pytest.mark.skipif(not all(map(shutil.which, ("nvcc", "git", "make"))), reason="needs nvcc, git and make")

BURN, NCCL = REPO / "run_gpu_burn.sh", REPO / "run_nccl.sh"


@pytest.fixture
def upstream(tools, tmp_path, monkeypatch):
    for name, prefix in (("gpu-burn", "GPU_BURN"), ("nccl-tests", "NCCL_TESTS")):
        monkeypatch.setenv(f"{prefix}_COMMIT", git_repository(name, tmp_path / "upstream" / name))
        monkeypatch.setenv(f"{prefix}_URL", f"file://{tmp_path}/upstream/{name}")
    return tmp_path / "upstream"


def built():
    return sorted(path.name for path in Path("cache/tools").iterdir())


def kernel():
    result = run(BURN, "--build-only")
    assert result.returncode == 0, result.stderr
    return Path(result.stdout.strip()).with_name("compare.fatbin").read_bytes()


def test_the_pinned_commit_is_built_once_and_then_serves_offline(upstream):
    first = judged("node", "--only", "gpu-burn,nccl-tests")
    assert [finding["check"] for finding in first.having(status="pass")] == ["nccl-tests", "gpu-burn", "telemetry"], (
        first
    )
    shutil.rmtree(upstream)
    for script in (BURN, NCCL):
        again = run(script)
        assert (again.returncode, "building" in again.stderr) == (0, False)
    assert Path("cache/tools").stat().st_mode & 0o777 == 0o700


def test_it_builds_for_the_visible_gpus_or_else_for_all(upstream, tools):
    tools.gpus("ok", capability="8.0")
    assert (b"sm_80" in kernel(), b"sm_90" in kernel()) == (True, False)
    tools.gpus()
    assert (b"sm_80" in kernel(), b"sm_90" in kernel()) == (True, True)


def test_a_build_for_other_gpus_is_refused_and_blames_no_hardware(upstream, monkeypatch):
    monkeypatch.setenv("CUDA_ARCHITECTURES", "8.0")
    result = run(BURN)
    assert (result.returncode, "no code for this GPU (sm_90)" in result.stderr) == (4, True)


def test_a_gpu_newer_than_the_toolkit(upstream, tools):
    tools.gpus("ok", capability="99.0")
    result = run(BURN)
    assert (result.returncode, "cannot build for sm_990" in result.stderr) == (4, True)


def test_twenty_nodes_share_one_cache(upstream):
    nodes = [subprocess.Popen([BURN], stdout=subprocess.DEVNULL) for _ in range(20)]
    assert [node.wait() for node in nodes] == [0] * 20
    assert len(built()) == 1


def test_a_source_folder_is_left_alone_and_rebuilt_when_it_changes(tools, monkeypatch):
    source = Path(shutil.copytree(STAND_INS / "gpu-burn", "my source"))
    monkeypatch.setenv("GPU_BURN_SOURCE", "my source")
    assert "1111 Gflop/s" in run(BURN).stdout
    (source / "main.c").write_text((source / "main.c").read_text().replace("1111", "2222"))
    assert "2222 Gflop/s" in run(BURN).stdout
    assert sorted(path.name for path in source.iterdir()) == ["Makefile", "compare.cu", "main.c"]


@pytest.mark.parametrize(
    ("variable", "value", "says"),
    [
        ("GPU_BURN_COMMIT", "HEAD", "broken on purpose"),
        ("GPU_BURN_COMMIT", "f" * 40, "could not be cloned"),
        ("GPU_BURN_URL", "http://me:secret@127.0.0.1:9/x", "cloned from http://127.0.0.1:9/x."),
        ("CUDA_HOME", "absent", "no nvcc"),
    ],
)
def test_a_tool_that_cannot_be_had_says_why_and_caches_nothing(upstream, monkeypatch, variable, value, says):
    Path("cache/tools").mkdir(parents=True)
    monkeypatch.setenv(variable, value)
    result = run(BURN)
    assert (result.returncode, built()) == (4, [])
    assert says in result.stderr and "Fix: " in result.stderr and "secret" not in result.stderr


def test_a_cache_that_others_can_write_is_refused(upstream):
    Path("cache").mkdir()
    Path("cache").chmod(0o777)
    result = run(BURN)
    assert (result.returncode, "by this user alone" in result.stderr) == (4, True)


def test_an_installed_binary_comes_first(upstream, tools):
    tools.install("gpu_burn", "")
    assert run(BURN, "--build-only").stdout == f"{tools.folder / 'gpu_burn'}\n"
    assert not Path("cache").exists()
