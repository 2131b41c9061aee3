"""How a node agrees on the fabric's rounds. The test writes the other nodes' records, by a fake clock."""

import contextlib
import signal

import pytest
from fake_transport import supervising

from gpu_probe._engine.round_coordinator import RoundCoordinator
from gpu_probe._model.records import Alive, Devices, NodeReady, Round, RoundDone
from gpu_probe._store.journal import Journal

SILENCE_SECONDS = 60


class Cluster:
    """Nodes n0, n1 and so on, of which one runs the coordinator that is tested."""

    def __init__(self, supervisor):
        self.supervisor, self.clock, self.attempt = supervisor, supervisor.clock, supervisor.plan.attempt
        self.coordinator = RoundCoordinator(supervisor)
        self.journals = {
            node: supervisor.journal if node == supervisor.journal.node else Journal(self.attempt, "fabric", node)
            for node in supervisor.plan.node_list.nodes
        }

    def get_ready(self, *nodes):
        for node in nodes or self.journals:
            self.journals[node].write(Devices(gpus=(), local_size=1))
            self.journals[node].write(NodeReady(fit=True))

    def finish(self, current, *nodes):
        for node in nodes:
            self.journals[node].write(RoundDone(round=current.number, purpose=current.purpose, fit=True, nodes=2))

    def send_heartbeats(self, node, until):
        for time in range(10, until, 10):
            self.clock.call_at(time, lambda: self.journals[node].write(Alive()))


@pytest.fixture
def cluster(monkeypatch):
    def make(size, this_node="n0"):
        monkeypatch.setenv("SLURMD_NODENAME", this_node)
        nodes = [f"n{number}" for number in range(size)]
        return Cluster(cleanup.enter_context(supervising(lambda task: [], "fabric", nodes=nodes, only=["links"])))

    with contextlib.ExitStack() as cleanup:
        yield make


def members(current):
    return sorted(node for rendezvous in current.groups for node in rendezvous.nodes)


def test_ready_nodes_are_paired_without_a_wait(cluster):
    nodes = cluster(4)
    nodes.get_ready()
    first = nodes.coordinator.next_round()
    assert members(first) == ["n0", "n1", "n2", "n3"]
    assert nodes.clock.now == 0
    assert nodes.attempt.round(1) == first


def test_a_node_that_never_arrives_is_given_up_after_the_silence_limit(cluster):
    nodes = cluster(3)
    nodes.get_ready("n0", "n1")
    first = nodes.coordinator.next_round()
    assert first.gone == ("n2",)
    assert members(first) == ["n0", "n1"]
    assert nodes.clock.now == pytest.approx(SILENCE_SECONDS, abs=1)


def test_a_slow_node_is_awaited_for_as_long_as_it_sends_heartbeats(cluster):
    nodes = cluster(2)
    nodes.get_ready("n0")
    nodes.send_heartbeats("n1", until=500)
    nodes.clock.call_at(500, lambda: nodes.get_ready("n1"))
    first = nodes.coordinator.next_round()
    assert first.gone == ()
    assert members(first) == ["n0", "n1"]


def test_a_node_whose_stage_has_ended_is_not_awaited(cluster):
    nodes = cluster(3)
    nodes.get_ready("n0", "n1")
    nodes.journals["n2"].end()
    assert nodes.coordinator.next_round().gone == ("n2",)
    assert nodes.clock.now == 0


def test_a_node_that_falls_silent_in_a_round_is_in_no_later_round(cluster):
    nodes = cluster(4)
    nodes.get_ready()
    nodes.finish(nodes.coordinator.next_round(), "n0", "n1", "n2")
    second = nodes.coordinator.next_round()
    assert second.number == 2
    assert second.gone == ("n3",)
    assert "n3" not in members(second)
    assert nodes.clock.now == pytest.approx(SILENCE_SECONDS, abs=1)


def test_the_round_that_another_node_wrote_first_stands(cluster):
    nodes, decided = cluster(2), Round(number=1, gone=("n0",))
    nodes.clock.call_at(5, lambda: nodes.attempt.agree_on_round(decided))
    assert nodes.coordinator.next_round() == decided
    assert nodes.clock.now == 5


@pytest.mark.parametrize(("this_node", "seconds"), [("n0", 0), ("n6", 0), ("n1", 180), ("n4", 300)])
def test_in_a_large_run_other_nodes_plan_only_once_the_planners_seem_lost(cluster, this_node, seconds):
    nodes = cluster(18, this_node)
    nodes.get_ready()
    assert len(members(nodes.coordinator.next_round())) == 18
    assert nodes.clock.now == seconds


def test_a_signal_ends_the_wait(cluster):
    nodes = cluster(2)
    nodes.clock.call_at(5, lambda: nodes.supervisor.on_signal(signal.SIGTERM, None))
    assert nodes.coordinator.next_round() is None
    assert nodes.attempt.round(1) is None
