import subprocess

import pytest


@pytest.fixture(autouse=True)
def no_processes(monkeypatch):
    """Keeps these tests fast. One that needs a process belongs in tests/integration."""
    monkeypatch.setattr(subprocess.Popen, "_execute_child", lambda _, command, *rest: pytest.fail(f"started {command}"))
