"""The drill's faults of `llm` with gloo on a real Slurm cluster, in the last rank of the last of three nodes."""

import pytest
from helpers import config, judged, run

from gpu_probe._drill import spec

pytestmark = pytest.mark.slurm

FAULTS = {name: fault for name, fault in spec.faults().items() if fault.scenario == "llm"}


def train(cluster, name, *options):
    plan = "--only=llm", "--skip=telemetry", f"--inject={name}", config("timeouts.step = 10"), *options
    script = f"gpu-probe plan {' '.join(plan)} --out=run && srun --ntasks-per-node=1 gpu-probe train --out=run"
    submitted = run("sbatch", "--parsable", "--nodes=3", "--gpus=5", f"--wrap={script}", check=True)
    cluster.job(submitted.stdout.strip()).wait_for_end()
    return judged("report", "run")


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if not fault.is_timed])
def test_a_fault_is_pinned_on_its_rank_and_operator(cluster, name):
    result, fault = train(cluster, name, "--device=cpu", "--ranks=2"), FAULTS[name]
    [alarm] = result.alarms
    assert (alarm["code"], tuple(alarm["parts"])) == (*fault.codes, fault.parts)
    culprit = ("node3", 5, []) if fault.blames == "gpu" else (None, None, ["node3"])
    assert (alarm["node"], alarm["rank"], alarm["suspects"]) == culprit


def test_a_slow_rank_is_named_among_nodes_with_unequal_numbers_of_gpus(cluster, tools, fault, monkeypatch):
    fault("none")
    tools.gpus("ok", "ok")
    monkeypatch.setenv("TEST_LAYER_SECONDS", "0.05")  # A sleep sets the pace, so that a busy machine does not.
    result = train(cluster, "llm-slow-rank")
    [problem] = result.problems
    assert (problem["node"], problem["rank"], problem["code"]) == ("node3", 4, "speed.low")
    assert len(result.having(code="llm.agrees")) == 5
