"""The deadlines of a TrainingCheck, with a fake torchrun and a fake clock."""

import msgspec
import pytest
from fake_transport import EXIT, FREEZE, HANG, READING, states, supervising

from gpu_probe._checks.training import replay, train
from gpu_probe._checks.training.llm import check as llm
from gpu_probe._engine import stages
from gpu_probe._engine.deadline import GRACE_SECONDS
from gpu_probe._model.records import Devices, Outcome
from gpu_probe._platform.processes import SIGNAL_LAG_SECONDS
from gpu_probe._platform.progress_marker import Progress

START_SECONDS, STEP_SECONDS = 300, 60


def trained(script, prepare=lambda supervisor: None, second=replay.CHECK, phase_file=None, **settings):
    with supervising(script, "train", train={"data": "synthetic"}, **settings) as supervisor:
        supervisor.log_findings = lambda check: None  # The fake readings cannot be judged.
        prepare(supervisor)
        stages.train.run(supervisor, [train.CHECK, second], Devices(gpus=(), local_size=2), phase_file)
    return supervisor


def test_ranks_may_take_the_start_timeout_and_then_the_step_timeout_for_every_step():
    def script(task):
        return [START_SECONDS - 1, READING] * (task.check == "train") + [STEP_SECONDS - 1, READING] * 20

    supervisor = trained(script)
    assert states(supervisor, "train") == {0: "done", 1: "done"}
    assert states(supervisor, "replay") == {0: "done", 1: "done"}


@pytest.mark.parametrize(("steps", "seconds"), [([HANG], START_SECONDS), ([10, READING, HANG], 10 + STEP_SECONDS)])
def test_ranks_that_stall_time_out_and_their_later_checks_are_cancelled(steps, seconds):
    supervisor = trained(lambda task: steps)
    assert states(supervisor, "train") == {0: "timeout", 1: "timeout"}
    assert states(supervisor, "replay") == {0: "cancelled", 1: "cancelled"}
    assert supervisor.clock.now == pytest.approx(seconds, abs=1)


def test_a_later_check_has_the_step_timeout():
    supervisor = trained(lambda task: [READING] if task.check == "train" else [HANG])
    assert states(supervisor, "replay") == {0: "timeout", 1: "timeout"}
    assert supervisor.clock.now == pytest.approx(STEP_SECONDS, abs=1)


@pytest.mark.parametrize(("steps", "seconds"), [([HANG], START_SECONDS), ([200, READING, HANG], 200 + STEP_SECONDS)])
def test_a_check_with_its_own_model_has_the_start_timeout_again_whatever_its_duration(steps, seconds, tmp_path):
    def script(task):
        return [READING] if task.check == "train" else steps

    supervisor = trained(script, second=llm.CHECK, phase_file=tmp_path / "phase", level="deep")
    assert states(supervisor, "llm") == {0: "timeout", 1: "timeout"}
    assert supervisor.clock.now == pytest.approx(seconds, abs=1)
    assert (tmp_path / "phase").read_text() == "llm"


def test_the_rank_that_hangs_in_its_own_work_is_told_from_the_one_that_waits():
    def mark_progress(supervisor):
        for local_rank, is_waiting in enumerate([True, False]):
            marker = Progress("step 2", is_waiting, since=0)
            (supervisor.scratch / f"progress-{local_rank}").write_bytes(msgspec.json.encode(marker))

    assert states(trained(lambda task: [READING, HANG], mark_progress), "train") == {0: "timeout", 1: "hung"}


def test_a_frozen_rank_is_named():
    supervisor = trained(lambda task: [READING, FREEZE if task.local_rank else HANG])
    assert states(supervisor, "train") == {0: "timeout", 1: "crashed"}


@pytest.mark.parametrize(("step", "state"), [(EXIT, "crashed"), (Outcome(check="", state="raised"), "raised")])
def test_a_rank_that_fails_calls_training_off_at_once(step, state):
    supervisor = trained(lambda task: [5, step] if task.local_rank else [HANG])
    assert states(supervisor, "train") == {0: "cancelled", 1: state}
    assert supervisor.clock.now == 5 + SIGNAL_LAG_SECONDS * (step == EXIT) + GRACE_SECONDS
    assert supervisor.plan.attempt.training_is_called_off()


def test_a_failure_on_another_node_cancels_the_ranks_long_before_their_deadline():
    def fail_elsewhere(supervisor):
        supervisor.clock.call_at(20, supervisor.plan.attempt.cancel_training)

    supervisor = trained(lambda task: [HANG], fail_elsewhere)
    assert states(supervisor, "train") == {0: "cancelled", 1: "cancelled"}
    assert supervisor.clock.now < 40


def test_a_drills_fault_goes_to_the_last_rank_only():
    supervisor = trained(lambda task: [], drill="hung-rank")
    assert [rank.requests[0].fault for rank in supervisor.transport.running("train")] == [None, "hung-rank"]
