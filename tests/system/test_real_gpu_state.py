"""On a real GPU: the passive level, the environment, the device API, and the stand-ins against the real thing."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import STAND_INS, TOOLS, judged, records, run

from gpu_probe._parsers import nvidia_smi

pytestmark = pytest.mark.gpu

QUERY = "index,name,uuid,temperature.gpu,ecc.errors.uncorrected.volatile.total,clocks_throttle_reasons.active"


def python(program, **variables):
    result = run(sys.executable, "-c", program, env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_a_healthy_gpu_gives_no_warning(gpu):
    result = judged("node", "--level", "passive")
    assert result.verdict == "pass", result
    for check in ("memory-health", "thermal", "pcie"):
        assert result.having(check=check, status="pass")[0]["gpu"].items() >= gpu.items()


def test_the_stand_in_answers_in_the_shapes_of_the_real_library(gpu):
    def shape(answer):
        if isinstance(answer, dict):
            return {name: shape(value) for name, value in answer.items()}
        return list(map(shape, answer)) if isinstance(answer, list) else type(answer)

    program = (TOOLS / "record_nvml.py").read_text().replace("__file__", repr(str(TOOLS / "record_nvml.py")))
    real = python(program)
    paths = f"{STAND_INS / 'nvml'}:{os.environ.get('PYTHONPATH', '')}"
    stand_in = python(program, PYTHONPATH=paths, TEST_GPUS="ok", CUDA_VISIBLE_DEVICES="0")
    # Which calls a GPU supports depends on its model, and on the board that it is on.
    both = [key for key in real.keys() & stand_in.keys() if not {type(real[key]), type(stand_in[key])} & {int}]
    assert len(both) > 25
    assert {key: shape(stand_in[key]) for key in both} == {key: shape(real[key]) for key in both}
    if stand_in["Name"] == real["Name"] and real["NvLinkState 0"] == stand_in["NvLinkState 0"]:
        assert {key: answer for key, answer in stand_in.items() if isinstance(answer, int)} == {
            key: answer for key, answer in real.items() if isinstance(answer, int)
        }


@pytest.mark.parametrize("options", ["-q", "-q -x", f"--query-gpu={QUERY} --format=csv", ""])
def test_nvidia_smi_is_read_as_nvml_is(gpu, options):
    Path("saved").write_text(run("nvidia-smi", *options.split()).stdout)
    assert judged("explain", "saved").verdict == "pass", judged("explain", "saved")
    saved = nvidia_smi.parse(Path("saved").read_text().splitlines()).gpus[0]
    judged("node", "--level", "passive")
    live = {reading["check"]: reading["data"] for reading in records(".", "reading")}
    assert saved.memory.uncorrected == live["memory-health"]["uncorrected"]
    assert saved.thermal.samples[0].temperature_c == pytest.approx(
        live["thermal"]["samples"][0]["temperature_c"], abs=5
    )
    if options.startswith("-q"):
        assert saved.thermal.max_operating_c == pytest.approx(live["thermal"]["max_operating_c"], abs=3)
        for section, check, names in (
            (saved.memory, "memory-health", ["ecc", "corrected", "remap_pending", "remap_failed", "recovery_action"]),
            (saved.thermal, "thermal", ["power_limit_w", "default_power_limit_w", "max_clock_mhz"]),
            (saved.pcie, "pcie", ["width", "max_width", "max_generation", "replays"]),
        ):
            assert {name: getattr(section, name) for name in names} == {name: live[check].get(name) for name in names}


def test_a_gpu_in_use_is_not_loaded(gpu):
    program = "import torch; held = torch.ones(1, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        passive, quick = judged("node", "--level", "passive"), judged("run", "--level", "quick")
        other.communicate(b"\n")
    assert (passive.verdict, quick.code) == ("warn", 3)
    [problem] = quick.problems
    assert (problem["code"], problem["gpu"]["uuid"]) == ("inventory.gpu-busy", gpu["uuid"])
    assert "matmul" not in {outcome["check"] for outcome in records(".", "outcome")}


@pytest.mark.parametrize(("kind", "says"), [("leak", "still in use"), ("old-kernels", "BASE_IMAGE=nvcr.io")])
def test_a_broken_environment_blames_no_hardware(gpu, fault, kind, says):
    fault(kind)
    result = judged("node", "--only", "environment")
    [problem] = result.problems
    assert (result.code, says in problem["message"] + problem["action"]) == (3, True)


def test_the_device_api(gpu):
    program = """
import json, os, torch
from gpu_probe.device import *
device = get_device_from_env()
moved = copy_data_to_device({"a": [torch.ones(2**28)]}, device, non_blocking=True)
os.environ["LOCAL_RANK"] = "1"
try:
    get_device_from_env()
except RuntimeError as error:
    print(json.dumps([str(moved["a"][0].device), str(error), get_gpu_stats(device)]))
"""
    device, error, stats = python(program)
    assert (device, "sees 1 GPU" in error, stats["errors"]) == ("cuda:0", True, {})
    assert stats["memory_used_mib"] > 1024

    without_nvml = "import json, sys; sys.modules['pynvml'] = None; import gpu_probe.device as d; "
    by_smi = python(without_nvml + "print(json.dumps(d.get_gpu_stats('cuda:0')))")
    assert {name: value is None for name, value in by_smi.items()} == {name: v is None for name, v in stats.items()}
    assert by_smi["temperature_c"] == pytest.approx(stats["temperature_c"], abs=10)
