"""The `llm` check through the real command: real FSDP with gloo, and with NCCL on a GPU."""

import os
import signal
import subprocess
from pathlib import Path

import pytest
from helpers import PROBE, config, judged, probe, records, wait_for
from stored_runs import codes, command

from gpu_probe._drill import spec

FAULTS = {name: fault for name, fault in spec.faults().items() if fault.scenario == "llm" and not fault.is_timed}
IN_CI = (
    "llm-attention-bit",
    "llm-optimizer-bit",
    "llm-one-off-bit",
    "llm-all-gather",
    "llm-reduction",
    "llm-hung-rank",
)
ON_THE_CPU = ("--only=llm", "--device=cpu", "--skip=telemetry", "--out=run")


def drill(fault, ranks):
    probe("plan", f"--inject={fault}", *ON_THE_CPU, f"--ranks={ranks}", config("timeouts.step = 6"), check=True)
    return judged("train", "--out=run")


def on_nodes(nodes, ranks, *options):
    """Each node is a process on this machine."""
    names, port = [f"n{number}" for number in range(1, nodes + 1)], 20_000 + os.getpid() % 10_000
    rendezvous = "--master_addr=127.0.0.1", f"--master_port={port}"
    probe("plan", f"--nodes={','.join(names)}", f"--ranks={ranks}", *ON_THE_CPU, *rendezvous, *options, check=True)
    tasks = [subprocess.Popen([*PROBE, "train", "--out=run"], env=os.environ | {"SLURMD_NODENAME": n}) for n in names]
    return [task.wait() for task in tasks], judged("report", "run")


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.long] * (n not in IN_CI)) for n in FAULTS])
def test_a_fault_is_pinned_on_its_rank_and_operator(name):
    result, fault = drill(name, 3), FAULTS[name]
    [alarm], rank = result.alarms, 2 if fault.blames == "gpu" else None
    assert (alarm["rank"], alarm["code"], tuple(alarm["parts"])) == (rank, *fault.codes, fault.parts)
    if alarm["status"] == "fail":  # The others are tested to the end.
        assert [finding["rank"] for finding in result.having(code="llm.agrees")] == [0, 1]


def test_a_checksum_notices_one_bit_and_values_that_have_only_moved():
    import torch

    from gpu_probe._checks.training.llm.workloads.checksums import Ledger, Operator

    right = torch.randn(256, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    changed = [right.clone() for _ in range(6)]
    changed[0].view(torch.int16)[-1, -1] ^= 1
    changed[1][:2] = right[:2].flip(0)
    changed[2][:16, :16], changed[2][:16, 512:528] = right[:16, 512:528], right[:16, :16]
    changed[3][[0, 128], 3] *= -1
    changed[4][0, :2] = right[0, :2].flip(0)
    changed[5] = right.roll(1, 0)
    ledger = Ledger()
    for tensor in (right, right.clone(), *changed):
        ledger.add(Operator("", ""), tensor)
    first, again, *others = ledger.read()
    assert first == again
    assert first not in others


def test_sharded_within_two_nodes_and_replicated_across_them():
    exit_codes, result = on_nodes(2, 2)
    assert (exit_codes, result.verdict) == ([0, 0], "pass")
    assert len(result.having(code="llm.agrees")) == 4
    assert result.having(code="llm.scaling")
    ends = [record["data"]["end"] for record in records("run", "reading") if "end" in record["data"]]
    assert len({(end["shard"], end["replica"][0]) for end in ends}) == len({end["replica"][0] for end in ends}) == 2


@pytest.mark.long
@pytest.mark.parametrize(("nodes", "ranks"), [(2, 2), (3, 1), (2, 4)])
@pytest.mark.parametrize("name", ["llm-optimizer-bit", "llm-one-off-bit", "llm-all-gather"])
def test_a_fault_on_one_of_several_nodes_fails_only_that_node(name, nodes, ranks):
    exit_codes, result = on_nodes(nodes, ranks, f"--inject={name}")
    [alarm] = result.alarms
    assert (alarm["rank"], tuple(alarm["parts"])) == (nodes * ranks - 1, FAULTS[name].parts)
    assert exit_codes == [0] * (nodes - 1) + [1]


@pytest.mark.long
def test_two_ranks_cannot_tell_which_of_them_is_always_wrong():
    assert codes(drill("llm-norm-bit", 2)) == {("fail", "llm.tie")}


def test_a_lone_rank_repeats_itself_and_running_out_of_memory_blames_no_hardware(fault):
    [repeats] = judged("train", *ON_THE_CPU, "--ranks=1").having(code="llm.repeats")
    assert repeats["value"] == 10
    fault("llm-oom")
    assert codes(judged("train", *ON_THE_CPU, "--ranks=1")) == {("error", "cuda.out-of-memory")}


@pytest.mark.long
def test_a_killed_burn_in_keeps_what_it_has_measured():
    settings = config("checks.llm.seconds = 600\ntimeouts.step = 4")
    task = subprocess.Popen([*PROBE, "train", *ON_THE_CPU, "--ranks=2", settings])
    wait_for(lambda: sum(path.read_text().count('"window"') for path in Path("run").glob("*/*.jsonl")) >= 8)
    task.send_signal(signal.SIGKILL)
    task.wait()
    assert judged("report", "run").verdict == "incomplete"
    assert "Tokens/s of each GPU" in command("report", "run", "--format=html").stdout


@pytest.mark.gpu
def test_a_real_gpu_trains_the_standard_model(gpu):
    result = judged("train", "--only=llm")
    assert result.verdict == "pass", result
    assert result.having(code="llm.repeats")[0]["gpu"].items() >= gpu.items()
    assert not result.having(code="llm.smaller-model")


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "code"), [("llm-8-gib", "llm.smaller-model"), ("llm-no-bf16", "llm.gpu-unsuited")])
def test_a_gpu_that_is_small_or_old_has_no_alarm(gpu, fault, kind, code):
    fault(kind)
    result = judged("train", "--epochs=1", config("checks.llm.seconds = 1"))
    assert (result.verdict, len(result.having(code=code))) == ("pass", 1), result
