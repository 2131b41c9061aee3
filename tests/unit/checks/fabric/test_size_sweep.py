"""The steps by which a rank times all-reduce, with answers made up by the test."""

import pytest

from gpu_probe._checks.fabric.size_sweep import BATCHES, RAIL_WAIT_SECONDS, Arrive, Highest, Time, Verify, steps


def play(bytes_per_s, rails, arrived=lambda step, taken: step.wait_for or 8, largest=2**30):
    """Returns the steps and the timings."""
    sweep, taken, answer = steps(largest, rails), [], None
    try:
        while True:
            taken.append(step := sweep.send(answer))
            size = next(earlier.size_bytes for earlier in reversed(taken) if isinstance(earlier, Verify))
            answers = {Time: lambda size=size: 1e-5 + size / bytes_per_s, Arrive: lambda: arrived(step, taken)}
            answer = step.value if isinstance(step, Highest) else answers.get(type(step), lambda: None)()
    except StopIteration as end:
        return taken, end.value


@pytest.mark.parametrize("rails", [1, 8])
@pytest.mark.parametrize(("bytes_per_s", "top"), [(48e9, 2**30), (4e8, 2**26), (10, 8)])
def test_the_size_grows_while_the_time_allows_and_the_last_is_timed_twice(bytes_per_s, top, rails):
    sizes = [timing.size_bytes for timing in play(bytes_per_s, rails)[1]]
    assert sizes == [*(size for size in (8, *(1024 * 4**power for power in range(11))) if size <= top), top]


@pytest.mark.parametrize("bytes_per_s", [48e9, 4e8])
def test_both_last_timings_come_after_the_rails_have_met(bytes_per_s):
    taken, _ = play(bytes_per_s, 8)
    assert [type(step) for step in taken[taken.index(Arrive("sized", 8)) + 1 :]] == [Time, Time, Arrive, Highest]


def test_a_single_rail_waits_for_nobody():
    assert not any(isinstance(step, Arrive) for step in play(4e8, 1)[0])


def test_a_rail_that_never_connected_is_awaited_once():
    taken, _ = play(48e9, 8, arrived=lambda step, taken: 7)
    assert [step.wait_for for step in taken if isinstance(step, Arrive)] == [8, 7, 0]


def test_a_rail_keeps_sending_for_a_late_one_but_not_for_ever():
    taken, timings = play(4e8, 8, arrived=lambda step, taken: 7 if step.point == "timed" else 8)
    extra = sum(isinstance(step, Time) for step in taken[taken.index(Arrive("timed", 0)) :])
    assert extra * BATCHES * timings[-1].seconds == pytest.approx(RAIL_WAIT_SECONDS, rel=0.1)
