"""Results storage that can stall or fill up: a real file system on a loop device."""

import os
import shutil
from pathlib import Path

import pytest
from helpers import run


class Storage:
    def __init__(self, path):
        self.path = path

    def stall(self):
        """Every write then blocks, and not even SIGKILL ends it."""
        run("fsfreeze", "--freeze", self.path, check=True)

    def recover(self):
        run("fsfreeze", "--unfreeze", self.path)

    def fill(self):
        for size in ("1M", "1K"):
            run("dd", "if=/dev/zero", f"of={self.path}/filler-{size}", f"bs={size}", "conv=fsync")


@pytest.fixture
def storage(tmp_path):
    """Name it before `cluster`, whose hosts see only the mounts that exist when they start."""
    if os.geteuid() or not all(map(shutil.which, ("mkfs.ext4", "fsfreeze"))):
        pytest.skip("needs root, mkfs.ext4 and fsfreeze")
    (path := tmp_path / "storage").mkdir()
    run("mkfs.ext4", "-q", "-m0", "-b1024", "storage.img", "16M", check=True)
    if run("mount", "-o", "loop", "storage.img", path).returncode:
        pytest.skip("needs a loop device")
    path.chmod(0o777)
    yield Storage(path)
    Storage(path).recover()
    run("umount", "--lazy", path)
    Path("storage.img").unlink()
