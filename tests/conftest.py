import os
import shutil
import subprocess
import sys
from pathlib import Path

import cuda_stand_in
import pytest
from helpers import CAPTURES, STAND_INS, TOOLS, Tools, run
from hypothesis import settings
from machine import Node

pytest_plugins = ["cluster", "image", "plugins", "slurm_site", "storage"]

settings.register_profile("seeded", derandomize=True, max_examples=100, deadline=None, database=None)
settings.load_profile("seeded")

NOWHERE = "http://127.0.0.1:9/nothing"
TRAINING_TESTS = ("test_training.py", "test_training_faults.py", "test_llm.py")
NEEDS = {
    "slurm": ["slurmctld", "slurmd", "sbatch", "munged", "ip", "tc", "nft", "unshare", "nsenter"],
    "image": ["buildah", "podman", "runc", "mmdebstrap", "nvcc"],
    "gpu": ["nvidia-smi"],
    "ptxas": ["ptxas"],
    "browser": ["chromium", "chromedriver"],
    "promtool": ["promtool"],
    "prometheus": ["prometheus", "prometheus-node-exporter"],
}


def pytest_sessionstart():
    if shutil.which("g++"):
        cuda_stand_in.build()


def pytest_runtest_setup(item):
    for marker, programs in NEEDS.items():
        if item.get_closest_marker(marker):
            if missing := [program for program in programs if not shutil.which(program)]:
                pytest.skip(f"needs {', '.join(missing)}")
            if marker in ("slurm", "image") and os.geteuid() != 0:
                pytest.skip("needs root")
    if item.get_closest_marker("gpu") and subprocess.run(["nvidia-smi", "-L"], capture_output=True).returncode:
        pytest.skip("needs an NVIDIA GPU")
    if item.get_closest_marker("captures") and not CAPTURES.is_dir():
        pytest.skip(f"needs {CAPTURES}")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The image is built once. Tests with many processes go one after another, as their deadlines assume."""
    for item in items:
        if item.get_closest_marker("image") or item.path.name in TRAINING_TESTS:
            item.add_marker(pytest.mark.xdist_group("image and training"))
        elif any(item.get_closest_marker(marker) for marker in ("slurm", "gpu")):
            item.add_marker(pytest.mark.xdist_group("clusters"))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI installs all that it can, so there any other skip is a test that silently did not run."""
    report = yield
    may_skip = item.get_closest_marker("gpu") or item.get_closest_marker("captures")
    if report.skipped and os.environ.get("FORBID_SKIPS") and not may_skip:
        report.outcome, report.longrepr = "failed", f"skipped although FORBID_SKIPS is set: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """No test reaches the network, the user's cache or an outer Slurm job. Only GPU tests see the real sysfs."""
    for name in list(os.environ):
        if name.startswith(("SLURM", "GPU_BURN_", "NCCL_TESTS_", "GPU_PROBE_")):
            monkeypatch.delenv(name)
    for name in ("CIFAR10_URL", "GPU_BURN_URL", "NCCL_TESTS_URL"):
        monkeypatch.setenv(name, NOWHERE)
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("GPU_PROBE_HOST_ROOT", str(tmp_path / "host"))
        monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("GPU_PROBE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NCCL_TESTS_OUTPUT", str(tmp_path / "nccl.txt"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def fault(monkeypatch, tmp_path):
    """Switches on a fault of stand_ins/faults/injected_faults.py. Returns the file in which it announces itself.

    With any fault, even "none", stand-in GPUs compute on the CPU.
    """

    def inject(kind):
        monkeypatch.setenv("PYTHONPATH", str(STAND_INS / "faults"), prepend=":")
        monkeypatch.setenv("TEST_FAULT", kind)
        monkeypatch.setenv("TEST_FAULT_FILE", str(tmp_path / "fault"))
        return tmp_path / "fault"

    return inject


@pytest.fixture
def small_model(monkeypatch):
    """Trains a small model, which goes through the same loop as ResNet50 in a fraction of the time."""
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS / "faults"), prepend=":")
    monkeypatch.setenv("TEST_SMALL_MODEL", "0")


@pytest.fixture
def tools(monkeypatch, tmp_path):
    """A machine with stand-in GPUs, on which stand-in tools can be installed."""
    machine = Tools(tmp_path / "bin -h-l", monkeypatch)
    machine.gpus("ok")
    return machine


@pytest.fixture
def node(tools, tmp_path, monkeypatch):
    """A healthy node with 8 stand-in GPUs, and a sysfs and kernel log to go with them."""
    return Node(tools, tmp_path / "host", monkeypatch)


@pytest.fixture
def cuda_node(node, monkeypatch):
    """A node with two stand-in GPUs that run the kernels, and on which torch cannot be imported."""
    node.keep_gpus(2)
    node.write("light/torch.py", "raise ModuleNotFoundError('this is the light install')")
    monkeypatch.setenv("PYTHONPATH", str(node.root / "light"), prepend=":")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(cuda_stand_in.FOLDER))
    return node


@pytest.fixture
def gpu(monkeypatch):
    """The first real GPU, as nvidia-smi names it."""
    answer = run("nvidia-smi", "--id=0", "--query-gpu=uuid,pci.bus_id", "--format=csv,noheader").stdout
    uuid, address = answer.strip().split(", ")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", uuid)
    return {"index": 0, "uuid": uuid, "pci_address": address.lower()[4:]}


@pytest.fixture(scope="session")
def bridge(tmp_path_factory):
    """Debian's gpu-burn, ready to run on CUDA 13. TEST_BRIDGE names one that prepare.sh has made elsewhere."""
    if prepared := os.environ.get("TEST_BRIDGE"):
        return Path(prepared)
    folder = tmp_path_factory.mktemp("bridge")
    if subprocess.run(["bash", TOOLS / "gpu-burn-bridge/prepare.sh", folder]).returncode:
        pytest.skip("needs Debian's gpu-burn: see tests/tools/gpu-burn-bridge/prepare.sh")
    return folder
