"""The pure parts of the fabric stage: layouts, pairing, and who is blamed."""

import itertools
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_probe._checks.fabric.grading import FAILED, JUDGED, Place, Trial
from gpu_probe._checks.fabric.layout import layout
from gpu_probe._checks.fabric.pair_diagnosis import diagnose
from gpu_probe._checks.fabric.pairing import next_pairs, unmet_pairs
from gpu_probe._checks.fabric.peer_copies import batches
from gpu_probe._checks.fabric.senders import faulty_ranks


def names_the_slow_tenth(nodes, seed):
    """A pair runs as fast as its slower node, with 3% of noise."""
    chance, places, trials = random.Random(f"{nodes} {seed}"), {f"n{number}": Place() for number in range(nodes)}, []
    slow, found = set(chance.sample(list(places), max(1, nodes // 10))), diagnose(places, trials, JUDGED)
    for number in range(3):
        pairs = next_pairs(places, trials, found, places.keys())
        trials += (
            Trial(number, pair, 0, chance.gauss(1, 0.03) / (1 if slow.isdisjoint(pair) else 2)) for pair in pairs
        )
        found = diagnose(places, trials, JUDGED)
    return slow == {fault.nodes[0] for fault in found.faults if fault.kind in ("node", "shared") and fault.is_confirmed}


@pytest.mark.parametrize(
    ("nodes", "seeds"),
    [(4, 300), (5, 300), (6, 300), (11, 200), (64, 100), (4096, 3), pytest.param(4096, 200, marks=pytest.mark.long)],
)
def test_a_tenth_at_half_speed_is_named_exactly_within_three_rounds(nodes, seeds):
    assert sum(names_the_slow_tenth(nodes, seed) for seed in range(seeds)) >= 0.99 * seeds


@pytest.mark.parametrize("nodes", range(4, 13))
def test_after_three_rounds_two_fast_nodes_have_met_if_half_are_fast(nodes):
    places = {f"n{number}": Place() for number in range(nodes)}
    met = {frozenset(trial.pair) for trial in rounds_until_settled(places, lambda pair: (1,))[0] if trial.round < 3}
    halves = map(set, itertools.combinations(places, (nodes + 1) // 2))
    assert [fast for fast in halves if not any(pair <= fast for pair in met)] == []


def test_rank_orders():
    assert layout(8, 2, 2, False) == (
        [[0, 1], [2, 3], [4, 5], [6, 7]],
        [[0, 2], [1, 3], [4, 6], [5, 7]],
        [[0, 4], [1, 5], [2, 6], [3, 7]],
    )
    assert layout(12, 2, 3, True).pipeline == [[0, 2, 4], [1, 3, 5], [6, 8, 10], [7, 9, 11]]
    assert layout(12, 2, 3, True).data[:2] == [[0, 6], [1, 7]]


@given(st.integers(1, 4), st.integers(1, 4), st.integers(1, 4), st.booleans())
def test_each_rank_is_in_one_group_of_each_kind_and_no_two_kinds_share_two(tensor, pipeline, data, order):
    kinds = layout(world := tensor * pipeline * data, tensor, pipeline, order)
    assert all(sorted(itertools.chain(*groups)) == list(range(world)) for groups in kinds)
    assert [len(groups[0]) for groups in kinds] == [tensor, data, pipeline]
    assert all(len({*a} & {*b}) <= 1 for x, y in itertools.combinations(kinds, 2) for a in x for b in y)


@pytest.mark.parametrize(
    ("wrong", "named", "suspects"),
    [
        ({(1, 1), (1, 0), (1, 2)}, {1}, set()),
        ({(1, 0), (1, 2)}, {1}, set()),
        ({(0, 3), (1, 3)}, {3}, set()),
        ({(0, 1)}, set(), {0, 1}),
        ({(0, 1), (1, 0)}, set(), {0, 1}),
        # A ring's link from 1 to 2 spoils what rank 0 sent too, and as often.
        ({(1, 2), (0, 2), (1, 3), (0, 3), (1, 0), (3, 2)}, set(), {0, 1, 2, 3}),
        ({(1, 1), (2, 3)}, {1}, {2, 3}),
    ],
)
def test_who_is_behind_wrong_values(wrong, named, suspects):
    assert faulty_ranks(wrong) == (named, suspects)


@pytest.mark.parametrize("gpus", [2, 8, 9, 10, 16])
def test_every_two_gpus_meet_with_no_more_than_eight_in_a_process(gpus):
    met = {pair for batch in batches(gpus) for pair in itertools.combinations(batch, 2)}
    assert (met, max(map(len, batches(gpus))) <= 8) == (set(itertools.combinations(range(gpus), 2)), True)


@pytest.mark.parametrize("nodes", [2, 3, 4, 5, 16, 17])
def test_the_tournament_takes_no_more_rounds_than_there_are_nodes(nodes):
    places, trials, rounds = {f"n{number}": Place() for number in range(nodes)}, [], 0
    while pairs := unmet_pairs(places, trials, places.keys()):
        trials, rounds = trials + [Trial(rounds, pair, 0, 1) for pair in pairs], rounds + 1
    assert (len({frozenset(t.pair) for t in trials}), len(trials)) == (nodes * (nodes - 1) // 2,) * 2
    assert rounds == nodes - 1 + nodes % 2


PLACES = st.lists(
    st.builds(Place, st.sampled_from("ab"), st.sampled_from([None, "s", "t", "u"]), st.just("")),
    min_size=2,
    max_size=12,
)


def rounds_until_settled(places, result):
    trials = []
    for number in range(100):
        found = diagnose(places, trials, JUDGED)
        if not (pairs := next_pairs(places, trials, found, places.keys())):
            return trials, found
        assert len({*itertools.chain(*pairs)}) == 2 * len(pairs)
        trials += (Trial(number, pair, 0, *result(pair)) for pair in pairs)
    raise AssertionError("it does not end")


@given(PLACES, st.randoms(use_true_random=False))
def test_whatever_happens_it_ends_and_no_wrong_value_or_stall_goes_untold(kinds, chance):
    places = {f"n{number}": place for number, place in enumerate(kinds)}
    results = [(1,), (1,), (1,), (0.93,), (0.5,), (None,), (1, True)]
    trials, found = rounds_until_settled(places, lambda pair: chance.choice(results))
    told = {node for fault in found.faults for node in fault.nodes}
    assert {node for trial in trials for node in trial.pair} == set(places)
    assert all(told & set(trial.pair) for trial in trials if trial.wrong or trial.gbps is None)


@given(PLACES, st.sets(st.integers(0, 11), max_size=3), st.sampled_from([(0.4,), (None,), (1, True)]))
def test_a_good_node_is_never_blamed_for_a_bad_one(kinds, numbers, symptom):
    places, bad = {f"n{number}": place for number, place in enumerate(kinds)}, {f"n{number}" for number in numbers}
    _, found = rounds_until_settled(places, lambda pair: symptom if bad & set(pair) else (1,))
    assert found.blamed <= bad


def random_fabric(seed):
    """Has tiers, noise, and nodes that are slow, stall or corrupt, always or at times."""
    chance = random.Random(seed)
    nodes, size, has_topology = chance.randint(2, 24), chance.randint(1, 8), chance.random() < 0.5
    leaf = {f"n{number}": number // size for number in range(nodes)}
    places = {node: Place(chance.choice("aaab"), f"s{leaf[node]}" if has_topology else None) for node in leaf}
    across, symptoms = chance.choice([1, 0.85, 0.5, 0.2]), [(0.9,), (0.7,), (0.3,), (None,), (1, True), (0.5, True)]
    bad = {node: (chance.choice(symptoms), chance.choice([1, 0.5])) for node in chance.sample(list(leaf), nodes // 3)}

    def result(pair):
        healthy = chance.gauss(1, 0.03) * (1 if leaf[pair[0]] == leaf[pair[1]] else across)
        return next((bad[node][0] for node in pair if node in bad and chance.random() < bad[node][1]), (healthy,))

    return places, result


@pytest.mark.parametrize("seeds", [60, pytest.param(3000, marks=pytest.mark.long)])
def test_no_slow_tier_hides_a_wrong_value_or_a_stall(seeds):
    for seed in range(seeds):
        trials, found = rounds_until_settled(*random_fabric(seed))
        told = {node for fault in found.faults if fault.evidence.grade in FAILED for node in fault.nodes}
        assert [t for t in trials if (t.wrong or not t.gbps) and told.isdisjoint(t.pair)] == [], seed
