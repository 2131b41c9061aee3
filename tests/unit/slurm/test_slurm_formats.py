import pytest

from gpu_probe._slurm.hostlists import expand_hosts, fold_hosts
from gpu_probe._slurm.job import parse_job


@pytest.mark.parametrize(
    ("gres", "gpus"),
    [
        ("GRES=gpu:2(IDX:0-1)", 2),
        ("GRES=gpu:h100:8(IDX:0-7)", 8),
        ("GRES=gpu:2080:4(IDX:0,2-4)", 4),
        ("GRES=nic:4(IDX:0-3),gpu:a100:1(IDX:0),gpu:v100:2(IDX:1-2)", 3),
        ("GRES=gpu(CNT:4)", 4),
        ("GRES=", 0),
    ],
)
def test_granted_gpus(gres, gpus):
    description = "JobId=1\n   ReqNodeList=(null) ExcNodeList=x\n   NodeList=n[08-09]\n"
    description += f"     Nodes=n[08-09] CPU_IDs=0-7 Mem=1 {gres}\n"
    assert parse_job(description).granted == {"n08": gpus, "n09": gpus}


def test_no_answer_from_slurm_is_not_an_empty_cluster_of_lost_nodes():
    job = parse_job("slurm_load_jobs error: Socket timed out\nReachable=\n")
    assert (job.granted, job.reachable) == ({}, frozenset())


def test_host_lists_keep_their_padding_and_fold_back():
    names = expand_hosts("r1n[008-010],r2n008,login")
    assert set(names) == {"r1n008", "r1n009", "r1n010", "r2n008", "login"}
    assert expand_hosts(fold_hosts(names)) == names


@pytest.mark.parametrize(
    ("sharing", "is_limited"),
    [("OK", True), ("NO", False), ("NO Exclusive=NO", True), ("NO Exclusive=USER", True), ("NO Exclusive=NODE", False)],
)
def test_only_an_exclusive_job_is_free_of_its_gpus_a_task(sharing, is_limited):
    job = parse_job(f"JobId=1\n   OverSubscribe={sharing} Contiguous=0\n   TresPerTask=gres:gpu:1\n")
    assert job.limits_gpus_a_task == is_limited
