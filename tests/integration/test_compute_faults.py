"""What the report says of each fault of the compute checks: on a real GPU, and on the CPU behind stand-in GPUs."""

import re
import subprocess
import sys

import pytest
from helpers import PROBE, config, judged, probe, records, uuid

LOADS = "matmul,arithmetic,transfer,memory,burn"
ANY_SPEED = "[limits]\nburn_min_tflops = 1e-9\nmemory_min_gbps = 1e-9\ntransfer_min_gbps = 1e-9"
# By fault: the checks that must fail, and what each must say.
CAUGHT = {
    "flipped-bit": {"burn": r"^1 of [\d,]+ products .* first was \d+ s into the burn.* \[3, 5\] .*\(bits 0x1\)"},
    "nan": {"burn": r"^1 of [\d,]+ products .* \[3, 5\] is nan"},
    "same-wrong-element": {
        "matmul": r"\[3, 5\] is 100, not",
        "arithmetic": r"more than rounding.* \[3, 5\] is 100, not",
        "burn": r"more than rounding.* \[3, 5\] is 100, not",
    },
    "one-type": {"matmul": r"elements of fp16 products are wrong", "arithmetic": r"in fp16 products, fp16 reductions:"},
    "unsteady": {"arithmetic": r"Repeats give different bits in fp32 products: .*\[3, 5\]"},
    "stuck-bit": {"memory": r"at offset 0x91a28, bits 0x0000000000020000 are wrong"},
    "aliased-addresses": {"memory": r"offset 0x2000 holds what was written to 0x402000"},
    "corrupted-upload": {"transfer": r"1 of 8 copies to device .* offset 0x0, bits 0x0000000000000001"},
    "corrupted-download": {"transfer": r"1 of 8 copies to host .* offset 0x0, bits 0x0000000000000001"},
}


def drill(fault, *options):
    probe("plan", "--inject", fault, "--out", "run", *options, check=True)
    return judged("node", "--out", "run")


def assert_caught(result, fault, gpu_uuid):
    assert (result.code, result.report["drill"]) == (1, fault), result
    assert [(p["check"], p["status"], p["gpu"]["uuid"]) for p in result.alarms] == [
        (check, "fail", gpu_uuid) for check in sorted(CAUGHT[fault], key=lambda check: check != "matmul")
    ], result
    for problem in result.problems:
        assert re.search(CAUGHT[fault][problem["check"]], problem["message"]), problem
        assert not result.having(check=problem["check"], gpu=problem["gpu"], status="pass", speed=None)


@pytest.mark.parametrize("name", CAUGHT)
def test_a_fault_is_caught_and_named_on_the_cpu(tools, fault, name):
    fault("none")
    # The fault is in the first GPU's worker. An innocent one beside it could become a suspect.
    tools.gpus(*["ok"] * (2 if name == "one-type" else 1))
    result = drill(name, "--only", LOADS, "--skip", "telemetry", "--duration", "1", config(ANY_SPEED))
    assert_caught(result, name, uuid(0))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CAUGHT)
def test_a_fault_is_caught_and_named_on_a_gpu(gpu, name):
    result = drill(name, "--only", ",".join(CAUGHT[name]), "--duration", "2")
    print(*(problem["message"] for problem in result.alarms), sep="\n")
    assert_caught(result, name, gpu["uuid"])


def assert_35_percent_slow(result):
    [problem] = result.alarms
    assert (result.code, problem["check"], problem["source"]) == (1, "burn", "gpu-probe's measurement")
    assert problem["value"] / problem["expected"] == pytest.approx(0.65, abs=0.03)
    assert len([reading for reading in records("run", "reading") if "tflops" in reading["data"]]) == 2


def test_a_gpu_slowed_by_35_percent_fails_against_the_table_on_the_cpu(tools, fault):
    fault("pace")
    assert_35_percent_slow(drill("slow", "--only", "burn", "--duration", "3"))


@pytest.mark.gpu
def test_a_gpu_slowed_by_35_percent_fails_against_the_table(gpu):
    result = drill("slow", "--only", "burn", "--duration", "3")
    print(*(problem["message"] for problem in result.alarms))
    assert_35_percent_slow(result)


def test_a_steady_lowest_bit_is_outvoted(tools, fault):
    fault("none")
    tools.gpus("ok", "ok", "ok")
    [problem] = drill("steady-lowest-bit", "--only", "arithmetic").alarms
    assert (problem["status"], problem["gpu"]["uuid"]) == ("fail", uuid(0))
    assert "differ from those that 2 others agree on, in fp32 products" in problem["message"]


def test_a_drill_is_stamped_and_does_not_outlast_its_attempt():
    result = drill("steady-lowest-bit", "--only", "arithmetic", "--device", "cpu")
    [problem] = result.alarms
    assert (result.code, problem["node"], len(problem["suspects"])) == (1, None, 1)
    assert probe("report", "run").stdout.startswith("DRILL, with the fault steady-lowest-bit. REHEARSAL")
    result = judged("node", "--only", "arithmetic", "--device", "cpu", "--ranks", "1", "--out", "run")
    assert (result.code, result.report["drill"]) == (0, None)


@pytest.mark.gpu
def test_a_real_neighbour_is_named_and_no_hardware_is_blamed(gpu):
    load = "import sys, torch; sys.stdin.read(); a = torch.randn(8192, 8192).cuda()\nwhile True: (a @ a).sum().item()"
    with subprocess.Popen([sys.executable, "-c", load], stdin=subprocess.PIPE) as neighbour:
        try:
            command = [*PROBE, "node", "--only", "burn", "--duration", "3", "--out", "run"]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as run:
                next(line for line in run.stderr if "burn: running" in line)
                neighbour.stdin.close()  # Only now: a GPU that is busy from the start is not loaded.
                run.communicate()
        finally:
            neighbour.kill()
    [problem] = judged("report", "run").alarms
    assert (problem["status"], "a neighbour" in problem["message"]) == ("error", True), problem
