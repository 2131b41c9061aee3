"""What users install: a wheel, a git URL and the README's light install, each in a new venv outside the checkout."""

import json
import os
import re
import shutil
import venv
from importlib import metadata
from pathlib import Path

import pytest
from helpers import DATA, REPO, Verdict, probe, run
from logs import WELL, burn_log, nccl_log
from packaging.requirements import Requirement
from stored_runs import command

from gpu_probe._checks import CHECKS
from gpu_probe._report import FORMATS

pytestmark = pytest.mark.xdist_group("installs")

REQUIREMENTS = (REPO / "requirements.txt").read_text()
ASSETS = REPO / "src/gpu_probe/_assets"
TEMPLATES = {
    "sbatch": REPO / "submit_gpu_probe.sbatch",
    "config": ASSETS / "site.toml",
    "acceptance": ASSETS / "acceptance.sh",
    "scrontab": ASSETS / "acceptance.scrontab",
    "cron": ASSETS / "acceptance.cron",
    "hook": ASSETS / "hook.sh",
    "preflight": ASSETS / "preflight.sh",
    "alerts": ASSETS / "alerts.yml",
    "dashboard": ASSETS / "dashboard.json",
    "schema": ASSETS / "report.schema.json",
}
NOT_IN_A_CLONE = (".git", ".venv*", ".*_cache", ".hypothesis", "__pycache__", "*.egg-info", "build", "dist")
TOO_LARGE = ("tests", "gpu-probe-results", "*.sqsh", "*.sif")
# pip reads the second as the value of "build isolation", so 0 turns that off.
OFFLINE = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_NO_CACHE_DIR": "1", "PIP_CONFIG_FILE": os.devnull}


def requirements(text):
    return [Requirement(line) for line in re.findall(r"^\w.*", text, re.MULTILINE)]


def distributions(wanted):
    """The installed ones that these requirements bring, with all that they need."""
    found, seen, due = {}, set(), [(requirement, "") for requirement in wanted]
    while due:
        requirement, extra = due.pop()
        if requirement.marker and not requirement.marker.evaluate({"extra": extra}):
            continue
        distribution = found.setdefault(requirement.name, metadata.distribution(requirement.name))
        for extra in {"", *requirement.extras}:
            if (requirement.name, extra) not in seen:
                seen.add((requirement.name, extra))
                due += [(Requirement(line), extra) for line in distribution.requires or ()]
    return found.values()


class Install:
    """A venv with links to this one's copies of `wanted`, so that pip needs no index. It sees nothing else."""

    def __init__(self, folder, wanted):
        self.bin, self.clone = folder / "venv/bin", folder / "clone"
        venv.create(folder / "venv", symlinks=True)
        self.site = next(folder.glob("venv/lib/*/site-packages"))
        for distribution in distributions(requirements(f"{wanted}\npip\nsetuptools")):
            for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
                if not (self.site / name).is_symlink():
                    (self.site / name).symlink_to(distribution.locate_file(name))
        (self.bin / "pip").write_text(f'#!/bin/sh\nexec "{self.bin}/python" -m pip "$@"\n')
        (self.bin / "pip").chmod(0o755)
        shutil.copytree(REPO, self.clone, symlinks=True, ignore=shutil.ignore_patterns(*NOT_IN_A_CLONE, *TOO_LARGE))

    def by(self, script):
        """Then removes the clone, so that nothing can still come from there."""
        env = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "PYTHONPATH"))}
        result = run("bash", "-ec", f'. "{self.bin}/activate"\n{script}', cwd=self.clone, env=env | OFFLINE)
        assert result.returncode == 0, result.stdout + result.stderr
        shutil.rmtree(self.clone)
        return self

    def probe(self, *arguments):
        return run(self.bin / "gpu-probe", *arguments)

    def judged(self, *arguments):
        return Verdict(self.probe(*arguments, "--format", "json"))

    def finds(self, *modules):
        code = f"import importlib.util as u; print(*(s.origin for s in map(u.find_spec, {modules}) if s), sep='\\n')"
        return run(self.bin / "python", "-c", code, check=True).stdout.strip().splitlines()


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source archive, as `python -m build` does."""
    return Install(tmp_path_factory.mktemp("wheel"), REQUIREMENTS).by(
        "python -c 'from setuptools import build_meta; build_meta.build_sdist(\"dist\")'\n"
        "pip wheel --no-deps --wheel-dir dist dist/*.tar.gz\n"
        "pip install dist/*.whl"
    )


@pytest.fixture(scope="module")
def git(tmp_path_factory):
    return Install(tmp_path_factory.mktemp("git"), REQUIREMENTS).by(
        "git init; git add .; git -c user.name=test -c user.email=test@example.org commit -m all\n"
        'pip install "git+file://$PWD"'
    )


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    [line] = re.findall(r"^grep .*requirements\.txt.*", (REPO / "README.md").read_text(), re.MULTILINE)
    asked_for = run("bash", "-c", line.partition("|")[0], cwd=REPO, check=True).stdout
    return Install(tmp_path_factory.mktemp("light"), asked_for).by(line)


@pytest.fixture
def installed(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def no_checkout(monkeypatch):
    """Must come before the fixtures that put stand-ins on that path."""
    monkeypatch.delenv("PYTHONPATH", raising=False)


def both(slow=()):
    ways = [pytest.param(way, marks=[pytest.mark.long] * (way in slow)) for way in ("wheel", "git")]
    return pytest.mark.parametrize("installed", ways, indirect=True)


def contents(package):
    files = (path for path in package.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(package): path.read_bytes() for path in files}


@both()
def test_an_install_has_every_file_and_requirement(no_checkout, installed):
    assert installed.finds("gpu_probe") == [str(installed.site / "gpu_probe/__init__.py")]
    assert contents(installed.site / "gpu_probe") == contents(REPO / "src/gpu_probe")
    [distribution] = metadata.distributions(name="gpu-probe", path=[str(installed.site)])
    assert set(requirements(REQUIREMENTS)) <= set(map(Requirement, distribution.requires))


@both(slow=["git"])
def test_an_install_prints_every_template(no_checkout, installed):
    assert f"{{{','.join(TEMPLATES)}}}" in installed.probe("template", "--help").stdout
    for name, path in TEMPLATES.items():
        assert installed.probe("template", name).stdout == path.read_text()
    preset = installed.probe("template", "config", "--preset=acceptance").stdout
    assert preset == (ASSETS / "acceptance.toml").read_text()


@both(slow=["git"])
def test_an_install_runs_both_tools_by_its_own_scripts_and_config(no_checkout, installed, tools):
    tools.gpus("ok", "ok")
    tools.install("gpu_burn", burn_log(WELL, WELL))
    tools.install("all_reduce_perf", nccl_log())
    Path("site.toml").write_text(installed.probe("template", "config").stdout)
    result = installed.judged("node", "--only", "gpu-burn,nccl-tests", "--config", "site.toml")
    assert result.code == 0, result
    assert {"gpu-burn", "nccl-tests"} <= {finding["check"] for finding in result.having(status="pass")}


def test_an_install_starts_its_own_workers(no_checkout, wheel):
    result = wheel.judged("run", "--device", "cpu", "--ranks", "1", "--only", "matmul")
    assert (result.code, len(result.having(check="matmul", status="pass"))) == (0, 1), result


@both(slow=["wheel", "git"])
def test_an_install_rehearses_the_whole_job(no_checkout, installed):
    result = installed.judged("run", "--device", "cpu", "--out", "run")
    assert (result.code, result.report["rehearsal"]) == (0, True), result
    passed = {finding["check"] for finding in result.having(status="pass")}
    assert {"burn", "packages", "collectives", "train", "replay", "checkpoint"} <= passed
    assert Path("run/report.html").exists()


def test_the_light_install_has_neither_torch_nor_numpy(no_checkout, light):
    assert light.finds("gpu_probe", "torch", "torchvision", "numpy") == [str(light.site / "gpu_probe/__init__.py")]


@pytest.mark.parametrize("form", FORMATS)
def test_the_light_install_reports_as_the_full_one_does(no_checkout, light, form):
    arguments = "report", DATA / "schema-1/fabric-fail", "--format", form
    result = light.probe(*arguments)
    assert (result.returncode, result.stdout) == (1, command(*arguments).stdout), result.stderr


def test_the_light_install_explains_and_keeps_a_history(no_checkout, light):
    result = light.judged("explain", DATA / "gpu-burn/faulty-h200.txt", DATA / "nvidia-smi/q.xml")
    assert [(problem["check"], problem["status"]) for problem in result.problems] == [("gpu-burn", "fail")]
    result = light.probe("history", shutil.copytree(DATA / "schema-1", "results"))
    assert (result.returncode, "memory-health" in result.stdout) == (0, True), result.stderr


def test_the_light_install_runs_the_passive_level(no_checkout, light, node):
    node.set(3, {"RemappedRows": [0, 0, 0, 1]})
    result = light.judged("run", "--level", "passive")
    assert (result.code, [(f["check"], f["gpu"]["index"]) for f in result.problems]) == (1, [("memory-health", 3)])


@pytest.mark.parametrize("stage", ["node", "fabric", "train"])
def test_the_light_install_says_what_a_load_lacks(no_checkout, light, stage):
    result = light.judged(stage, "--device", "cpu", "--ranks", "1")
    assert (result.code, "No module named" in result.problems[0]["message"]) == (3, True), result


def test_the_bounds_keep_an_ngc_images_own_torch():
    bounds = {requirement.name: requirement for requirement in requirements(REQUIREMENTS)}
    assert bounds["torch"].specifier.contains("2.4.0a0+3bcc3cddb5.nv24.7", prereleases=True)
    assert bounds["torchvision"].specifier.contains("0.19.0a0", prereleases=True)


def test_checks_lists_them_all_and_the_manual_describes_each():
    assert [check["name"] for check in json.loads(probe("checks", "--format", "json").stdout)["checks"]] == list(CHECKS)
    assert all(f"`{name}`" in (REPO / "docs/checks.md").read_text() for name in CHECKS)


def test_the_entrypoint_knows_every_command():
    for name in re.findall(r"^    (\w+) ", probe("--help").stdout, re.MULTILINE):
        assert run(REPO / "entrypoint.sh", name, "--help").stdout.startswith(f"usage: gpu-probe {name}")
