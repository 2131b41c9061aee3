"""A pair check from a plug-in gets the pairing and the diagnosis that `links` has."""

import dataclasses

import pytest
from simulated_fabric import WRONG, Fabric

from gpu_probe._checks import plugins
from gpu_probe._model.records import RoundDone
from gpu_probe.api import Code, PairCheck

OK, BAD = Code("mine.ok", "Fine."), Code("mine.bad", "Bad.", "Fix it.")


@dataclasses.dataclass
class Sent:
    wrong: bool
    gbytes_per_s: float | None


def judge(evidence):
    return [BAD("fail") if evidence.readings[0].wrong else OK("pass")]


CHECK = PairCheck(
    name="mine",
    proves="Little.",
    reading=Sent,
    measure=list,
    judge=judge,
    bandwidth=lambda evidence: evidence.readings[0].gbytes_per_s,
)


class WithMine(Fabric):
    """`links` finds nothing, and `mine(ends, rail)` says what the second check measures."""

    def __init__(self, mine):
        super().__init__(8, lambda ends, rail, purpose: 48, only=["links", "mine", "all-nodes"])
        self.mine = mine

    def pair(self, current, ends):
        if current.check != "mine":
            super().pair(current, ends)
            return
        for node, partner in (ends, ends[::-1]):
            for rail in range(self.rails):
                if (result := self.mine(set(ends), rail)) is not None:
                    self.read(
                        node, "mine", rail, current.number, Sent(result == WRONG, 40 if result == WRONG else result)
                    )
                self.end(node, "mine", rail, current.number, result is not None)
            done = RoundDone(
                round=current.number, purpose=current.purpose, fit=True, nodes=2, partner=partner, check="mine"
            )
            self.write(node, done)


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setattr(plugins, "checks", lambda: {"mine": CHECK})


def test_a_healthy_fabric_passes_in_three_rounds_of_each_check():
    fabric = WithMine(lambda ends, rail: 40).run()
    assert fabric.alarms == []
    assert [each.check for each in fabric.rounds if each.purpose == "adapters"] == ["links"] * 3 + ["mine"] * 3


@pytest.mark.parametrize("result", [WRONG, 10, None], ids=["wrong values", "slow", "stalled"])
def test_the_bad_node_is_named_alone_with_its_rail(result):
    fabric = WithMine(lambda ends, rail: result if "n5" in ends and rail == 1 else 40).run()
    [alarm] = fabric.alarms
    assert (alarm.status, alarm.check, alarm.node) == ("fail", "mine", "n5")
    assert alarm.gpu.index == 1


def test_a_fault_between_two_nodes_blames_neither():
    pair = set(WithMine(lambda ends, rail: 40).run().rounds[1].groups[0].nodes)
    [alarm] = WithMine(lambda ends, rail: WRONG if ends == pair else 40).run().alarms
    assert alarm.node is None
    assert set(alarm.suspects) == pair


@pytest.mark.parametrize("figure", [0, -1, 1e12])
def test_an_impossible_bandwidth_is_no_pass(figure):
    fabric = WithMine(lambda ends, rail: figure).run()
    assert fabric.report.verdict == "incomplete"
