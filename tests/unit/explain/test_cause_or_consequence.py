"""Errors that look like the cause of a crash, but follow from it or have nothing to do with it."""

import pytest
from crashes import ECC, answer, communicator, diagnosis, raised, steps, timeouts, torchrun
from saved import explained

OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB"
PEER_MEMORY = "RuntimeError: CUDA error: Invalid access of peer GPU memory over nvlink or a hardware error"
LAUNCHED = "W0512 03:15:00.1 7 run.py:982] Setting OMP_NUM_THREADS environment variable for each process to be 1\n"


@pytest.mark.parametrize(
    ("time", "code", "nodes"),
    [("02:30:00", "job.hang", ("n2",)), ("03:04:00", "xid.79", ("n1",)), ("03:20:00", "job.hang", ("n2",))],
)
def test_a_fault_on_a_waiting_node_is_the_cause_only_if_it_came_when_the_steps_stopped(time, code, nodes):
    trained = "".join(f"2026-05-12 {at}:00 step {n} loss 2.5\n" for n, at in enumerate(("02:00", "02:40", "03:03")))
    log = communicator(["n1", "n2"]) + trained + timeouts([0, 1, 2, 3, 4, 5, 7])
    syslog = f"May 12 {time} n1 kernel: NVRM: Xid (PCI:0000:1b:00): 79, pid=1, GPU has fallen off the bus.\n"
    result = explained({"log": log, "syslog": syslog})
    assert (result.jobs[0].code, result.jobs[0].nodes) == (code, nodes)
    assert {finding.node for finding in result.findings if finding.status == "fail"} == {"n1"}


def test_the_ranks_that_read_a_killed_ranks_memory_are_victims():
    log = raised(1, PEER_MEMORY) + raised(2, PEER_MEMORY) + torchrun("n1", 3, -9)
    assert answer(log) == ("job.rank-killed", (3,), ("n1",))


def test_nccls_unhandled_cuda_error_gives_way_to_the_error_itself():
    error = "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled cuda error"
    rest = ("ncclUnhandledCudaError: Call to CUDA function failed.", "Last error:", "Cuda failure 2 'out of memory'")
    log = raised(5, error) + "".join(f"[rank5]: {line}\n" for line in rest)
    assert answer(log)[:2] == ("cuda.out-of-memory", (5,))


@pytest.mark.parametrize(
    ("second_step", "expected"),
    [
        (raised(0, "FileNotFoundError: final/model.pt"), ("cuda.out-of-memory", (5,))),
        (steps(30) + raised(0, "FileNotFoundError: shard-7.bin"), ("job.exception", (0,))),
        (raised(0, "KeyError: 'x'"), ("job.exception", (0,))),
    ],
)
def test_a_later_step_that_misses_a_file_follows_from_the_crash(second_step, expected):
    crash = steps(30) + raised(5, OUT_OF_MEMORY) + torchrun("n2", 5, 1)
    assert answer(crash + LAUNCHED + second_step + torchrun("n1", 0, 1))[:2] == expected


def test_a_note_about_another_jobs_ecc_error_is_not_this_jobs_cause():
    note = "Excluding n7 (job 6: CUDA error: uncorrectable ECC error encountered)\n"
    assert diagnosis(note + steps(30) + raised(5, "KeyError: 'x'") + torchrun("n2", 5, 1)).code == "job.exception"


def test_a_ranks_ecc_error_counts_although_buffered_steps_follow_it():
    log = raised(6, ECC) + steps(30) + raised(5, "KeyError: 'x'") + torchrun("n2", 6, 1)
    assert diagnosis(log).code == "cuda.ecc-uncorrectable"
