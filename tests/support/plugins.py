"""Installs plug-in packages where only this test's processes see them."""

import shutil
import sys

import pytest
from helpers import REPO, run


def installed(package):
    """Returns the folder into which pip has installed the package."""
    site = package.with_name("installed")
    result = run(
        sys.executable, "-m", "pip", "install", "--no-index", "--no-build-isolation", "--target", site, package
    )
    assert result.returncode == 0, result.stderr
    return site


@pytest.fixture(scope="session")
def built_example(tmp_path_factory):
    return installed(shutil.copytree(REPO / "examples/site-checks", tmp_path_factory.mktemp("example") / "source"))


@pytest.fixture
def example(built_example, monkeypatch):
    """The repository's example package, installed by pip."""
    monkeypatch.setenv("PYTHONPATH", str(built_example), prepend=":")


@pytest.fixture
def plug_in(tmp_path, monkeypatch):
    """Returns a function that installs a module, with an entry point for each name and attribute given."""
    site = tmp_path / "site"
    (site / "mine-1.dist-info").mkdir(parents=True)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")

    def install(source, **attributes):
        (site / "mine.py").write_text(f"from gpu_probe.api import *\n{source}")
        (site / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1\n")
        entries = (f"{name} = mine:{attribute}\n" for name, attribute in attributes.items())
        (site / "mine-1.dist-info/entry_points.txt").write_text("".join(["[gpu_probe.checks]\n", *entries]))

    return install
