"""Lines of other ranks, steps, attempts and jobs must not lead to a healthy node, nor hide the cause."""

import pytest
from crashes import (
    ECC,
    ILLEGAL,
    addresses,
    answer,
    communicator,
    completion,
    diagnosis,
    labelled,
    nccl,
    raised,
    slurm_ends,
    steps,
    timeouts,
    torchrun,
)
from saved import explained, smi

HOSTS = communicator(["n1", "n2", "n3"])
LAUNCHED = "W0512 03:00:00.1 7 run.py:982] Setting OMP_NUM_THREADS environment variable for each process to be 1\n"
BUG = raised(9, "KeyError: 'mask'") + torchrun("n3", 9, 1)
CAUGHT = raised(None, "PIL.UnidentifiedImageError: cannot identify a.jpg")
PORT_ERROR = "transport/net_ib.cc:1 NCCL WARN NET/IB : mlx5_4:1 Got async error event: port error"
XID = "May 12 00:10:40 {} kernel: NVRM: Xid (PCI:0000:1b:00): 79, pid=1, GPU has fallen off the bus.\n"


def failed(files):
    return {f.node for f in explained(files).findings if f.status == "fail"}


def dated(time, count=30):
    return "".join(f"[{time}] {line}\n" for line in steps(count).splitlines())


def starts(task, host):
    return labelled(task, nccl(host, f"NCCL INFO Bootstrap : Using ib0:10.0.0.{host[1:]}<0>"))


@pytest.mark.parametrize(
    "unfinished",
    ["[rank0]: Saving...", "[rank2]:     work.wait()", nccl("n1", "NCCL INFO Connected all rings", 7001).rstrip()],
)
@pytest.mark.parametrize(
    "error",
    [f"[rank9]: {ECC}\n", nccl("n3", "a.cc:1 NCCL WARN Cuda failure 'uncorrectable ECC error encountered'", 7009)],
)
def test_an_error_belongs_to_its_own_prefix_and_not_to_the_start_of_the_line(unfinished, error):
    assert answer(HOSTS + unfinished + error) == ("cuda.ecc-uncorrectable", (9,), ("n3",))


def test_timeouts_on_one_line_all_count():
    assert answer(timeouts([0, 1, 3]).replace("\n", "") + "\n")[:2] == ("job.hang", (2,))


def test_a_prefix_inside_a_quotation_starts_no_message():
    assert failed({"log": f'{HOSTS}[rank0]: prompt: "[rank9]: {ECC}"\n'}) == set()


@pytest.mark.parametrize("earlier", ["", dated("2026-03-03 03:09:00")], ids=["undated", "dated"])
def test_the_log_of_an_earlier_run_blames_no_node_of_this_one(earlier):
    files = {"slurm-7.out": HOSTS + BUG, "logs/old.log": earlier + raised(1, ECC)}
    assert failed(files) == {None}
    assert (explained(files).jobs[0].code, explained(files).jobs[0].ranks) == ("job.exception", (9,))


def test_the_log_of_a_rank_belongs_to_a_job_that_ran_for_days():
    log = dated("2026-05-02 03:09:00", 5000) + dated("2026-05-12 03:09:00", 5000) + raised(9, ECC)
    assert failed({"slurm-7.out": HOSTS + torchrun("n3", 9, 1), "logs/9.log": log}) == {"n3"}


def test_a_task_runs_on_another_host_in_a_later_step():
    log = (
        starts(0, "n1")
        + steps(30)
        + labelled(0, raised(None, ECC))
        + "srun: error: n4: task 0: Exited with exit code 1\n"
    )
    assert failed({"log": log}) == {"n4"}


@pytest.mark.parametrize(("start", "node"), [("", None), (starts(2, "n8"), "n8")])
def test_a_task_runs_on_another_host_after_a_requeue(start, node):
    log = starts(2, "n3") + steps(30) + slurm_ends(" DUE TO PREEMPTION") + start + steps(30)
    assert failed({"log": log + labelled(2, raised(9, ECC))}) == {node}


@pytest.mark.parametrize("count", [0, 5, 30])
@pytest.mark.parametrize(
    "end",
    [
        slurm_ends(" DUE TO TIME LIMIT").replace("JOB 7", "STEP 7.0"),
        labelled(0, raised(None, "OSError: x")) + "srun: error: n1: task 0: Exited with exit code 1\n",
    ],
)
def test_the_end_of_an_earlier_step_does_not_hide_the_crash(end, count):
    log = end + starts(0, "n1") + steps(count) + labelled(2, BUG)
    assert answer(log) == ("job.exception", (9,), ("n3",))
    assert "job.earlier-attempt" in {f.code for f in explained({"log": log}).findings}


def test_a_slow_rank_that_starts_during_the_teardown_is_no_new_step():
    log = labelled(2, BUG) + slurm_ends().replace("JOB 7", "STEP 7.0") + starts(0, "n1")
    assert answer(log) == ("job.exception", (9,), ("n3",))


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        (raised(9, "torch.OutOfMemoryError: CUDA out of memory") + torchrun("n3", 9, 1), ("cuda.out-of-memory", (9,))),
        (timeouts([0, 1, 3]), ("job.hang", (2,))),
        (slurm_ends(" DUE TO TIME LIMIT"), ("job.time-limit", ())),
        (torchrun("n3", 9, 1) + timeouts([0, 1, 3]), ("job.exception", (9,))),
    ],
)
def test_an_exception_with_no_steps_beside_it_counts_only_if_it_ended_a_process(end, expected):
    [job] = explained({"slurm-7.out": steps(30), "slurm-7.err": CAUGHT + end}).jobs
    assert (job.code, job.ranks) == expected


@pytest.mark.parametrize(
    ("between", "errors", "blamed"),
    [
        ("", completion("n2", 3), {"n2"}),
        (steps(10), completion("n2", 3), set()),
        ("", completion("n1", 3) + completion("n2", 3) + completion("n4", 3), set()),
    ],
)
def test_a_port_fails_only_for_the_errors_that_it_can_have_caused(between, errors, blamed):
    assert failed({"log": addresses(4) + nccl("n2", PORT_ERROR) + between + errors}) == blamed


@pytest.mark.parametrize(("lead", "verdict"), [("", "fail"), ("The previous job ended with: ", "incomplete")])
def test_a_sentence_about_an_error_fails_no_job_that_goes_on(lead, verdict):
    assert explained({"log": f"{lead}{ECC}\n{steps(30)}Training complete\n"}).verdict == verdict


@pytest.mark.parametrize(("host", "code"), [("n1.rack2", "cuda.error"), ("n1.rack1.site", "xid.79"), ("n1", "xid.79")])
def test_a_namesake_in_another_domain_is_another_host(host, code):
    log = dated("2026-05-12 00:10:00") + raised(1, ILLEGAL) + torchrun("n1.rack1", 1, 1)
    assert diagnosis(log, kernel=XID.format(host)).code == code


@pytest.mark.parametrize(("latest_step", "code"), [("00:10:00", "xid.79"), ("03:20:00", "job.time-limit")])
def test_a_fault_explains_the_time_limit_if_the_steps_stopped(latest_step, code):
    log = HOSTS + dated("2026-05-12 00:01:00") + dated(f"2026-05-12 {latest_step}") + slurm_ends(" DUE TO TIME LIMIT")
    assert diagnosis(log, kernel=XID.format("n3")).code == code


@pytest.mark.parametrize(("first", "jobs"), [(4711, 2), (999, 1)])
def test_files_are_numbered_by_job_or_by_rank(first, jobs):
    assert len(explained({f"fit-{first}.err": BUG, f"fit-{first + 1}.err": BUG}).jobs) == jobs


@pytest.mark.parametrize(
    ("end", "alarms"),
    [
        (steps(30), ["job.end-not-shown"]),
        (steps(1), ["job.end-not-shown"]),
        ("***** Running training *****\n", ["job.end-not-shown"]),
        ("> initializing torch distributed ...\n", ["job.end-not-shown"]),
        ("Initializing distributed: GLOBAL_RANK: 3, MEMBER: 4/8\n", ["job.end-not-shown"]),
        ("srun: Job 7 step creation still disabled, retrying (Requested nodes are busy)\n", ["job.end-not-shown"]),
        ("".join(f"[batch={number}/500]:\n" for number in range(9)), ["job.end-not-shown"]),
        (steps(30) + "Finished training epoch 3\n", ["job.end-not-shown"]),
        (steps(30) + "Epoch 3: training completed in 61 s\n", ["job.end-not-shown"]),
        (steps(30) + "Training finished, running evaluation\n", ["job.end-not-shown"]),
        (steps(30) + "Training finished after 3 epochs\n", []),
        (steps(30) + "Detected KeyboardInterrupt, attempting graceful shutdown ...\nDone\n", ["job.signalled"]),
        (steps(5) + "step 6 loss nan\n" * 30 + "Training complete\n", ["job.nan"]),
        ("python: can't open file 'fit.py': [Errno 2] No such file or directory\nDone\n", ["job.module-missing"]),
        ("/var/spool/slurm_script: line 9: MASTER_ADDR: unbound variable\n", ["job.not-started"]),
        (LAUNCHED, ["job.end-not-shown"]),
        (LAUNCHED + "Training complete\n", []),
        (steps(30) + "Training complete\n" + LAUNCHED, ["job.end-not-shown"]),
        ("step 2: 4 received, 0% packet loss, 3004ms\n", []),
        (steps(30) + "Training complete\n", []),
        (steps(30) + "{'train_runtime': 12.5, 'epoch': 3.0}\n", []),
        (steps(30) + "`Trainer.fit` stopped: `max_epochs=3` reached.\n", []),
        (steps(30) + "Training complete\n" + steps(30), ["job.end-not-shown"]),
        ("".join(f"=== iteration {number} ===\n" for number in range(30)), []),
        ("python: can't open file 'fit.py': [Errno 2] No such file or directory\n", ["job.module-missing"]),
        ("/var/spool/slurm_script: line 9: torchrun: command not found\n", ["job.not-started"]),
        ("/var/spool/slurm_script: line 9: ./run.sh: Permission denied\n", ["job.not-started"]),
        ("/var/spool/slurm_script: line 9: ibstat: command not found\n", []),
        ("step 1: load modules\nstep 2: check\nstep 3: report\n", []),
        ("DMA zone: 3998 pages, LIFO batch:0\n" * 3, []),
        ("salloc: Job 7 has exceeded its time limit and its allocation has been revoked.\n", ["job.time-limit"]),
        ("srun: Force Terminated job 7\n", ["explain.trouble-not-understood"]),
        ("2026-05-12 03:14:00: F xla/rendezvous.cc:77] Exiting\n", ["explain.trouble-not-understood"]),
    ],
)
def test_healthy_gpus_do_not_pass_a_job_whose_log_just_stops(end, alarms):
    assert [f.code for f in explained({"log": smi("q.txt") + end}).findings if f.status in ("error", "fail")] == alarms


def test_an_exception_behind_a_loggers_prefix_is_read():
    log = "03:14:00,123 ERROR train: torch.OutOfMemoryError: CUDA out of memory\n" + torchrun("n3", 9, 1)
    assert answer(log) == ("cuda.out-of-memory", (9,), ("n3",))


@pytest.mark.parametrize("retry", [addresses(3) + steps(3), dated("2026-05-12 03:30:00", 3)], ids=["start-up", "times"])
def test_a_retry_without_labels_is_a_new_attempt(retry):
    first = steps(5) + raised(5, "MemoryError") + torchrun("n2", 5, 1)
    assert answer(first + retry + BUG) == ("job.exception", (9,), ("n3",))


def test_steps_that_are_flushed_after_the_crash_are_no_new_attempt():
    assert answer(BUG + dated("2026-05-12 03:14:00")) == ("job.exception", (9,), ("n3",))


SIGNALLED = "W0512 {} 1 api.py:704] Received 15 death signal, shutting down workers\n"
CLOSED = "W0512 {} 1 api.py:897] Sending process 7001 closing signal SIGTERM\n"


@pytest.mark.parametrize("clock", ["01:20:41", "02:20:41"])
def test_a_crash_after_a_requeue_needs_no_steps_in_its_file(clock):
    end = slurm_ends(" DUE TO JOB REQUEUE").replace("03:20", "01:20") + SIGNALLED.format(clock) + CLOSED.format(clock)
    assert answer(end + "srun: forcing job termination\n" + BUG) == ("job.exception", (9,), ("n3",))


def test_a_teardown_in_another_time_zone_is_no_new_attempt():
    log = slurm_ends(" DUE TO PREEMPTION") + SIGNALLED.format("11:20:41") + CLOSED.format("11:20:41")
    assert diagnosis(log).code == "job.preempted"


def test_a_fault_on_a_node_that_the_job_has_left_is_not_its_cause():
    moved = slurm_ends(" DUE TO PREEMPTION").replace("05-12", "05-11") + starts(0, "n1") + dated("2026-05-12 00:10:00")
    log = starts(0, "n3") + steps(3) + moved + timeouts([0, 1, 3])
    assert diagnosis(log, kernel=XID.format("n3")).code == "job.hang"
    assert diagnosis(log, kernel=XID.format("n1")).code == "xid.79"


def test_a_fault_that_the_job_outlived_by_days_is_not_its_cause():
    log = dated("2026-05-12 00:01:00") + dated("2026-05-15 03:14:00") + raised(9, ILLEGAL)
    assert (
        diagnosis(log + torchrun("n3", 9, 1, time="2026-05-15_03:14:09"), kernel=XID.format("n3")).code == "cuda.error"
    )


def test_the_only_node_that_failed_is_a_suspect_for_an_ecc_error_from_an_unknown_node():
    job = diagnosis(raised(9, ECC) + "srun: error: n3: task 2: Exited with exit code 1\n")
    assert (job.nodes, job.suspects) == ((), ("n3",))


def test_files_of_single_ranks_are_one_job_whatever_their_numbers():
    [job] = explained({f"worker-{41000 + rank}.out": timeouts([rank]) for rank in (0, 1, 3)}).jobs
    assert job.ranks == (2,)
