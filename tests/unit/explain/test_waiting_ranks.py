"""What the ranks that only waited print, in the forms that real gloo and NCCL jobs have shown."""

import pytest
from crashes import GLOO, answer, diagnosis, dump, entry, labelled, timeouts, torchrun
from saved import explained

from gpu_probe._parsers import flight_recorder

TIMED_OUT = "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 10000ms for recv operation"
REMOTE_ERROR = (
    "NCCL error: remote process exited or there was a network error, NCCL version 2.28.9\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.\n"
)


def waited(rank, line, error=TIMED_OUT, folder="/home/a"):
    lines = (
        "Traceback (most recent call last):",
        f'  File "{folder}/fit.py", line 7, in <module>',
        "    main()",
        f'  File "{folder}/fit.py", line {line}, in main',
        "    step()",
        f'  File "/venv/lib/torch/distributed/distributed_c10d.py", line {3000 + rank}, in barrier',
        "    work.wait()",
        error,
    )
    return "".join(f"[rank{rank}]: {line}\n" for line in lines)


def waited_at(*lines):
    return "".join(waited(rank, line, folder=f"/scratch/{rank}") for rank, line in enumerate(lines))


@pytest.mark.parametrize(
    ("lines", "ranks"),
    [
        ((40, 40, 30, 40), (2,)),
        ((50, 40, 40, 40, 40, 50), (0, 5)),
        ((40, 40, 40, 40), ()),
        ((30, 30, 40, 40), ()),
        ((30, 40, 40, 40, 40, 50), ()),  # As the stages of a pipeline do.
        ((30,) * 6 + (40,) * 10, ()),
    ],
)
def test_the_few_ranks_that_waited_at_another_line_come_first(lines, ranks):
    assert answer(waited_at(*lines))[:2] == ("job.hang", ranks)


def test_waiting_at_another_line_blames_nothing():
    job = diagnosis(waited_at(40, 40, 30, 40))
    assert (job.blame, job.confidence) == ("unknown", "possible")


def test_a_rank_that_did_not_wait_comes_before_one_that_waited_elsewhere():
    assert diagnosis("world_size=5\n" + waited_at(40, 40, 30, 40)).ranks == (4,)


def test_the_lines_are_not_compared_if_many_ranks_have_no_traceback():
    assert diagnosis("world_size=64\n" + waited_at(40, 40, 30, 40)).ranks == ()


def test_the_lines_are_not_compared_if_no_rank_timed_out():
    assert diagnosis("".join(waited(rank, line, GLOO) for rank, line in enumerate((40, 40, 30, 40)))).ranks == ()


def test_a_mismatch_in_the_default_group_shows_although_the_rank_first_timed_out_in_another():
    def in_group(rank, group, size):
        state = f"[PG ID {group} PG GUID {group} Rank {rank}]  failure detected by watchdog: last enqueued work: 88"
        return f"{timeouts([rank], size=size)}[rank{rank}]:[E512 03:14:00.2 ProcessGroupNCCL.cpp:2303] {state}\n"

    log = in_group(0, 1, 4) + in_group(0, 0, 17) + "".join(in_group(rank, 0, 1) for rank in (1, 2, 3))
    assert answer(log)[:2] == ("job.collective-mismatch", (0,))


def test_an_exception_of_the_watchdog_is_not_the_programs():
    aborted = (
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        "  what():  [PG ID 0 PG GUID 0(default_pg) Rank 1] Process group watchdog thread terminated with exception: "
        "std::future_error: Broken promise\n"
    )
    assert answer(aborted + torchrun("n1", 0, -9) + torchrun("n1", 1, -6)) == ("job.rank-killed", (0,), ("n1",))


@pytest.mark.parametrize("label", [str, lambda text: labelled(1, text)])
def test_the_second_line_of_nccls_error_does_not_excuse_another_ranks_abort(label):
    victim = (
        "[rank6]:[E512 03:14:01.1 ProcessGroupNCCL.cpp:612] [Rank 6] Collective WorkNCCL(SeqNum=15, OpType=ALLREDUCE, "
        f"NumelIn=17, NumelOut=17, Timeout(ms)=12000) raised the following async exception: {REMOTE_ERROR}"
    )
    assert answer(label(victim) + torchrun("n1", 1, -6)) == ("job.rank-crashed", (1,), ("n1",))


def test_a_gloo_rank_that_timed_out_in_a_subgroup_is_a_victim_of_the_rank_without_a_dump():
    def gloo(group, number):
        return {**entry(group, number, "completed"), "profiling_name": "gloo:all_reduce"}

    ahead = flight_recorder.parse(dump({"": []}, gloo("0", 8), gloo("2", 5), gloo("0", 9)))
    behind = flight_recorder.parse(dump({"": []}, gloo("0", 8), gloo("1", 5)))
    dumps = [("trace_1", 1, ahead), ("trace_2", 2, behind), ("trace_3", 3, ahead)]
    log = waited(1, 40) + waited(2, 30) + waited(3, 40)
    assert explained({"log": log}, dumps=dumps).jobs[0].ranks == (0,)
