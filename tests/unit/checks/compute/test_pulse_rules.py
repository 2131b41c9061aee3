import itertools
import random
from collections import Counter

import pytest
from made_up_runs import readings
from stored_runs import A, alarms, codes, report, store

from gpu_probe._checks.compute import pulse
from gpu_probe._model.config import Config
from gpu_probe._model.overrides import overlay


def judged(only_period=None, **fields):
    def change(node, lines):
        for reading in readings(lines, "pulse"):
            if reading["gpu"]["index"] == 5 and only_period in (None, reading["period"]):
                reading.update(fields)

    return report(store("run", change, nodes=(A,), level="instant", only="inventory,pulse"))


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"only_period": 0.1, "wrong": 1}, ("fail", "pulse.wrong-values")),
        ({"only_period": 2, "fingerprints": ["changed"]}, ("fail", "pulse.wrong-values")),
        ({"fingerprints": ["its own"]}, ("fail", "pulse.wrong-values")),
        ({"fingerprints": []}, ("error", "pulse.unverified")),
        ({"only_period": 2, "power_brakes": 1}, ("fail", "thermal.power-brake")),
        ({"slowdowns": 1}, ("warn", "pulse.hw-slowdown")),
        ({"only_period": 0.5, "pulses": 0}, ("error", "pulse.unverified")),
        ({"least_w": 600, "most_w": 700}, ("warn", "pulse.swing-small")),
    ],
)
def test_a_problem_names_its_gpu(fields, expected):
    result = judged(**fields)
    assert codes(result) == {expected}
    assert alarms(result) == [(expected[0], "pulse", A, 5)]


@pytest.mark.parametrize("fields", [{}, {"only_period": 2, "slowdowns": 2}, {"least_w": None, "most_w": None}])
def test_a_healthy_gpu_passes(fields):
    assert judged(**fields).verdict == "pass"


def test_of_two_gpus_with_different_results_neither_is_named():
    def change(node, lines):
        for reading in readings(lines, "pulse"):
            reading["fingerprints"] = [reading["gpu"]["uuid"]]

    result = report(store("run", change, nodes=(A,), gpus=2, level="instant", only="inventory,pulse"))
    assert alarms(result) == [("fail", "pulse", A, None)]


@pytest.mark.parametrize("seconds", [1, 6, 30])
def test_every_period_gets_its_third_of_the_time(seconds):
    spent = Counter()
    for each in pulse.schedule(seconds, random.Random(1)):
        spent[each.period] += each.idle_seconds + each.load_seconds
    assert spent.keys() == set(pulse.PERIODS)
    assert min(spent.values()) >= seconds / 3
    assert spent.total() <= seconds + 2 + 1.25 * sum(pulse.PERIODS)


def test_nodes_that_start_together_do_not_pulse_in_step():
    nodes, switches = 500, Counter()
    for node in range(nodes):
        now = 0
        for each in pulse.schedule(30, random.Random(node)):
            switches[round(100 * (now := now + each.idle_seconds))] += 1
            switches[round(100 * (now := now + each.load_seconds))] -= 1
    under_load = list(itertools.accumulate(switches[tick] for tick in range(max(switches) + 1)))
    assert max(under_load) < 0.65 * nodes
    assert max(abs(now - before) for now, before in zip(under_load[5:], under_load, strict=False)) < 0.15 * nodes


@pytest.mark.parametrize(("written", "seconds"), [(90, 90), ("90", 90), ("2m", 120)])
def test_its_duration_is_written_like_any_other_time(written, seconds):
    assert pulse.seconds(overlay(Config(), {"checks": {"pulse": {"seconds": written}}})) == seconds
