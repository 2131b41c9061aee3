"""The environment and host checks. What needs CUDA is judged here from readings, and measured in the GPU tests."""

import msgspec
import pytest
from helpers import config, judged

from gpu_probe._checks.compute import environment
from gpu_probe._checks.compute.environment import Environment, Leak, Part
from gpu_probe._checks.health import host
from gpu_probe._model.config import Config
from gpu_probe._model.task import Evidence

NGC_24_07 = ["sm_52", "sm_60", "sm_61", "sm_70", "sm_72", "sm_75", "sm_80", "sm_86", "sm_87", "sm_90", "compute_90"]
VERSIONS = {"torch": "2.4.0a0", "torch.distributed": "yes", "CUDA": "12.5", "NCCL": "2.22.3", "cuDNN": "9.2.1"}
GIB = 2**30


def judge(capability=(9, 0), architectures=NGC_24_07, leak=(0, 2), **versions):
    found = Environment(
        versions=VERSIONS | versions,
        model="GPU",
        capability=capability,
        architectures=architectures,
        memory_mib={"total": 143155, "allocated": 0, "cached": 0},
    )
    [finding] = environment.judge(Evidence([Part(found), Part(leak=leak and Leak(*leak))], Config()))
    return finding.status, f"{finding.message} {finding.action}"


@pytest.mark.parametrize(
    ("reading", "status", "says"),
    [
        (
            {},
            "pass",
            "CUDA 12.5, NCCL 2.22.3, cuDNN 9.2.1; GPU, capability 9.0, MiB: 143,155 total, 0 allocated, 0 cached",
        ),
        ({"capability": (8, 9)}, "pass", "8.9"),
        ({"capability": (10, 3), "architectures": ["sm_100"]}, "pass", "10.3"),
        ({"capability": (10, 3), "architectures": ["sm_100a"]}, "error", "pytorch:25.12-py3"),
        ({"capability": (10, 0)}, "error", "BASE_IMAGE=nvcr.io/nvidia/pytorch:25.05-py3"),
        ({"capability": (7, 0), "architectures": ["sm_75", "sm_120"]}, "error", "pytorch:24.07-py3"),
        ({"capability": (7, 0), "architectures": ["sm_75"], "cuDNN": None}, "error", "pytorch:24.07-py3"),
        ({"capability": (5, 2)}, "error", "the minimum is 6.0"),
        ({"NCCL": None, "cuDNN": None}, "error", "has no usable NCCL, cuDNN"),
        ({"leak": (2, 0)}, "error", "still in use"),
        ({"leak": (0, 512)}, "error", "still in use"),
        ({"leak": None}, "error", "no recorded result"),
    ],
)
def test_the_environment(reading, status, says):
    found, text = judge(**reading)
    assert (found, says in text) == (status, True), text


def test_a_missing_backend_or_package_is_named(fault, tmp_path, monkeypatch):
    fault("no-gloo")
    (tmp_path / "Broken_Package.py").write_text("raise OSError('libfoo.so is missing')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    (tmp_path / "crasher.py").write_text("import os; os._exit(9)")
    site = config('packages = ["json", "Broken_Package", "crasher", "not_there"]')
    result = judged("node", "--device", "cpu", "--ranks", "1", "--only", "environment,packages", site)
    assert result.code == 3
    says = (
        "has no usable gloo",
        "Broken_Package does not import (OSError: libfoo.so",
        "crasher does not import (Python ended with code 9",
        "not_there does not import",
    )
    assert [problem["code"] for problem in result.problems] == ["environment.library-missing", "packages.import-failed"]
    for text in says:
        assert text in " ".join(problem["message"] for problem in result.problems)


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({}, []),
        ({"swap_used": 8 * GIB}, []),
        ({"swap_used": 8 * GIB, "ram_available": 50 * GIB}, ["swapping"]),
        ({"ram_available": 15 * GIB}, ["Little RAM"]),
        ({"shm_free": 64 << 20}, ["--ipc=host"]),
        ({"results_free": 0}, ["Disk space for results"]),
        ({"shm_free": None}, ["unknown"]),
    ],
)
def test_the_host(change, says):
    sizes = {"ram": 1000 * GIB, "ram_available": 900 * GIB, "swap": 8 * GIB, "swap_used": 0, "memlock": None}
    have = host.Resources(gpus=8, rdma=True, shm_free=GIB, results_free=GIB, **sizes)
    findings = [
        f
        for f in host.judge(Evidence([msgspec.structs.replace(have, **change)], Config(), loading=True))
        if f.status != "pass"
    ]
    assert all(text in finding.message + finding.action for text, finding in zip(says, findings, strict=True))
