"""`drain`, on real Slurm."""

import json
import subprocess
from pathlib import Path

import pytest
from helpers import PROBE, run
from stored_runs import NODE_STAGE, A, B, C, D, command, edited, lose, narrow, rewrite, slow, store, wrong

pytestmark = [pytest.mark.slurm, pytest.mark.parametrize("cluster", [4], indirect=True)]


def stored(folder, *changes, names=("node1", "node2", "node3", "node4"), manifest=(), **options):
    """A run whose nodes A to D have the cluster's names."""
    store(folder, *changes, **NODE_STAGE | options)
    for old, new in zip((A, B, C, D), names, strict=True):
        rewrite(folder, f'"{old}"', f'"{new}"')
        for path in Path(folder).glob(f"*/*.{old}.jsonl"):
            path.rename(path.with_name(path.name.replace(old, new)))
        Path(folder, "manifest.json").write_text(Path(folder, "manifest.json").read_text().replace(old, new))
    Path(folder, "manifest.json").write_text(
        json.dumps(json.loads(Path(folder, "manifest.json").read_text()) | dict(manifest))
    )
    return folder


def test_only_a_failed_node_is_drained_with_check_and_gpu_as_the_reason(cluster):
    hostile = "x\" State=RESUME NodeName=ALL '$(touch sprung)'\n|\x1b[2J"
    lose(stored("run", wrong(A, 2, hostile), slow(B, 1, 0.93)), "node3")
    dry = command("drain", "run", "--dry-run")
    assert (dry.returncode, dry.stdout.startswith("Would drain node1: "), cluster.reasons) == (0, True, {})
    assert command("drain", "run").returncode == 0
    [(node, reason)] = cluster.reasons.items()
    assert (node, reason.startswith("gpu-probe: matmul failed on GPU 2 (GPU-00000001-0002")) == ("node1", True)
    assert dry.stdout.strip().endswith(reason) and "State=RESUME" in reason and not Path("sprung").exists()


def test_suspects_drills_strangers_and_signed_off_faults_are_not_drained(cluster):
    tie = (edited(node, "burn", gpu, fingerprint="0" * 12) for node in (A, B) for gpu in range(8))
    waiver = {"check": "matmul", "reason": "known", "expires": "2999-01-01"}
    command("report", stored("repaired", wrong(A, 2), days_ago=1), stored("retest"), "--store")
    folders = {
        "repaired": 2,
        stored("suspects", *tie): 0,
        stored("waived", wrong(A, 2), waivers=[waiver]): 0,
        stored("drill", wrong(A, 2), manifest={"drill": "flipped-bit"}): 3,
        stored("rehearsal", wrong(A, 2), device="cpu"): 3,
        stored("stranger", wrong(A, 2), names=("ALL", "b", "c", "d")): 3,
    }
    assert ({folder: command("drain", folder).returncode for folder in folders}, cluster.reasons) == (folders, {})
    assert (command("drain", "drill", "--force").returncode, list(cluster.reasons)) == (0, ["node1"])


def test_a_reason_is_kept_and_too_many_are_refused(cluster):
    run("scontrol", "update", "NodeName=node1", "State=DRAIN", "Reason=new cables", check=True)
    stored("many", wrong(A, 2), narrow(B, 0), narrow(C, 0))
    refused = command("drain", "many", "--force")
    assert (refused.returncode, "would have drained 2 of 4 nodes (limit 1)" in refused.stderr) == (3, True)
    assert cluster.reasons == {"node1": "new cables"}
    # Those that it holds from earlier runs count too.
    assert [command("drain", stored(node, narrow(node, 0))).returncode for node in (B, C)] == [0, 3]
    assert [command("drain", "many", f"--max-share={share}").returncode for share in ("50", "50%")] == [2, 0]
    assert (cluster.reasons["node1"], sorted(cluster.reasons)) == ("new cables", ["node1", "node2", "node3"])


@pytest.mark.parametrize("allowed", [1, pytest.param(3, marks=pytest.mark.long)])
def test_hooks_that_drain_at_the_same_moment_fill_the_share_and_no_more(cluster, allowed):
    folders = [stored(node, narrow(node, 0)) for node in (A, B, C, D)]
    for process in [subprocess.Popen([*PROBE, "drain", folder, f"--max-share={25 * allowed}%"]) for folder in folders]:
        assert process.wait() in (0, 3)
    assert len(cluster.reasons) == allowed
