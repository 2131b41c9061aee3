import json
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from helpers import DATA, REPO, judged, probe, run

from gpu_probe._checks import CHECKS


def test_the_wheel_carries_the_scripts_and_the_requirements():
    source = shutil.copytree(REPO, "source", symlinks=True, ignore=shutil.ignore_patterns(".*", "tests", "*.egg-info"))
    run(
        sys.executable,
        "-m",
        "pip",
        "wheel",
        "--no-deps",
        "--no-build-isolation",
        "--no-index",
        f"./{source}",
        check=True,
    )
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        for name in ("run_nccl.sh", "run_gpu_burn.sh", "upstream_tool.sh", "submit_gpu_probe.sbatch"):
            assert wheel.read(f"gpu_probe/_assets/{name}") == (REPO / name).read_bytes()
        assert wheel.read("gpu_probe/_limits/xids.toml") and wheel.read("gpu_probe/_limits/gpus.toml")
        metadata = wheel.read(next(name for name in wheel.namelist() if name.endswith("METADATA"))).decode()
    for requirement in re.findall(r"^\w[^;\n]*", (REPO / "requirements.txt").read_text(), re.MULTILINE):
        assert f"Requires-Dist: {requirement}" in metadata


def test_the_bounds_keep_an_ngc_images_own_torch():
    from packaging.requirements import Requirement

    bounds = {r.name: r for r in map(Requirement, re.findall(r"^\w.*", (REPO / "requirements.txt").read_text(), re.M))}
    assert bounds["torch"].specifier.contains("2.4.0a0+3bcc3cddb5.nv24.7", prereleases=True)
    assert bounds["torchvision"].specifier.contains("0.19.0a0", prereleases=True)


@pytest.fixture
def no_torch(monkeypatch, tmp_path):
    Path("light").mkdir()
    for name in ("torch", "torchvision", "numpy"):
        Path(f"light/{name}.py").write_text(f"raise ModuleNotFoundError('No module named {name}')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "light"), prepend=":")


def test_the_light_install_reports_and_runs_the_passive_level(tools, no_torch):
    assert judged("run", "--level", "passive").code == judged("report", DATA / "schema-1/rehearsal-pass").code == 0
    assert judged("explain", DATA / "gpu-burn/faulty-h200.txt").code == 1
    for stage in ("node", "fabric", "train"):
        result = judged(stage, "--device", "cpu", "--ranks", "1")
        assert (result.code, "No module named" in result.problems[0]["message"]) == (3, True), result


def test_checks_lists_them_all_and_the_manual_describes_each():
    assert [check["name"] for check in json.loads(probe("checks", "--format", "json").stdout)["checks"]] == list(CHECKS)
    assert all(f"`{name}`" in (REPO / "docs/checks.md").read_text() for name in CHECKS)


def test_the_batch_file_is_a_template():
    assert probe("template", "sbatch").stdout == (REPO / "submit_gpu_probe.sbatch").read_text()


def test_the_entrypoint_knows_every_command():
    for command in re.findall(r"^    (\w+) ", probe("--help").stdout, re.MULTILINE):
        assert run(REPO / "entrypoint.sh", command, "--help").stdout.startswith(f"usage: gpu-probe {command}")
