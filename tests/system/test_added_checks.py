"""A site's command and plug-in checks in the batch job, on real Slurm."""

import pytest
from helpers import config, probe

pytestmark = pytest.mark.slurm

CORRUPTING = """
import dataclasses, os
from site_checks import send_recv

def measure(task):
    for reading in send_recv.measure(task):
        yield send_recv.Received(reading.wrong + (os.environ["SLURMD_NODENAME"] == "node2"))

CHECK = dataclasses.replace(send_recv.CHECK, name="corrupting", measure=measure)
"""


@pytest.mark.parametrize("cluster", [5], indirect=True)
def test_a_command_and_a_second_pair_check_each_name_their_node(cluster, example, plug_in):
    plug_in(CORRUPTING, corrupting="CHECK")
    site = config("[checks.mounted]\ncommand = 'test $GPU_PROBE_NODE != node5'")
    options = f"--device cpu --ranks 1 --only mounted,corrupting,send-recv {site}"
    job = cluster.submit("--nodes=5", "--gres=gpu:1", PROBE_ARGS=options).wait()
    assert job.codes[0] == 1
    assert {(f["status"], f["check"], f["node"]) for f in job.result.alarms} == {
        ("fail", "mounted", "node5"),
        ("fail", "corrupting", "node2"),
    }
    assert probe("report", job.folder, "--format=good-nodes").stdout.strip() == "node[1,3-4]"
    assert probe("drain", job.folder, "--force", "--max-share=50%").returncode == 0
    assert sorted(cluster.reasons) == ["node2", "node5"]
