"""Who computes which batch, and who is found when the bits differ."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_probe._checks.training.llm.voting import Electorate

RIGHT, WRONG, OTHER = (1, 2, 3), (1, 9, 8), (1, 2, 7)


def vote(size, tries, shards=1):
    electorate = Electorate(["h100"] * size, shards)
    return electorate.compare([tries.get(rank, [RIGHT] * 3) for rank in range(size)], is_common=True), electorate


@given(st.lists(st.sampled_from("abc"), min_size=1, max_size=80))
def test_a_team_has_one_kind_and_at_least_four_members_if_the_kind_has_as_many(kinds):
    electorate = Electorate(kinds, 1)
    teams = [electorate.team(rank, False) for rank in range(len(kinds))]
    for rank, (team, kind) in enumerate(zip(teams, kinds, strict=True)):
        members = [other for other, its_team in enumerate(teams) if its_team == team]
        assert {(kinds[other], electorate.stream(other, False)) for other in members} == {
            (kind, electorate.stream(rank, False))
        }
        assert len(members) >= min(4, kinds.count(kind))
        assert (rank in electorate.lone) == (kinds.count(kind) == 1)
        assert 0 <= team < electorate.team_count


@pytest.mark.parametrize("nodes", [2, 3, 4, 5, 64])
def test_no_node_has_a_majority_in_a_team(nodes):
    electorate = Electorate(["h100"] * 8 * nodes, 8)
    teams = Counter(electorate.team(rank, False) for rank in range(8 * nodes))
    seats = Counter((electorate.team(rank, False), rank // 8) for rank in range(8 * nodes))
    assert len(teams) >= 4
    assert all(2 * count <= teams[team] for (team, _), count in seats.items())


@given(st.integers(3, 9), st.data(), st.lists(st.sampled_from([RIGHT, WRONG, OTHER]), min_size=3, max_size=3))
def test_one_faulty_rank_among_three_or_more_is_always_found_and_nobody_else(size, data, tries):
    faulty = data.draw(st.integers(0, size - 1))
    found, electorate = vote(size, {faulty: tries})
    assert set(found) == set(range(size)) - electorate.voters == ({faulty} if set(tries) != {RIGHT} else set())
    for difference in found.values():
        assert difference.is_decided
        assert difference.position == (1 if WRONG in tries else 2)
        assert (difference.wrong_tries, difference.agreeing, difference.alike) == (3 - tries.count(RIGHT), size - 1, 0)


def test_of_two_ranks_the_one_that_cannot_repeat_itself_is_found():
    assert set(vote(2, {1: [WRONG, OTHER, (0, 0, 0)]})[0]) == {1}
    assert set(vote(2, {0: [WRONG, RIGHT, RIGHT]})[0]) == {0}


def test_two_steady_ranks_tie():
    found, _ = vote(2, {1: [WRONG] * 3})
    assert [(d.is_decided, d.is_steady, d.position) for d in found.values()] == [(False, True, 1)] * 2


def test_a_lone_rank_is_judged_by_its_own_tries():
    assert vote(1, {0: [WRONG, RIGHT, RIGHT]})[0][0].wrong_tries == 1
    assert not vote(1, {0: [WRONG, RIGHT, OTHER]})[0][0].is_decided
    assert not vote(1, {})[0]


def test_the_same_wrong_bits_are_seen_across_teams():
    electorate = Electorate(["h100"] * 32, 8)
    found = electorate.compare([[WRONG if rank >= 24 else RIGHT] * 3 for rank in range(32)], is_common=False)
    assert {rank: difference.alike for rank, difference in found.items()} == dict.fromkeys(range(24, 32), 7)


def test_a_known_answer_outweighs_all_ranks():
    found = Electorate(["h100"] * 3, 1).compare([[(0, 1)] * 3] * 3, True, right=(0, 0))
    assert [difference.alike for difference in found.values()] == [2, 2, 2]


def test_an_outvoted_rank_is_left_out_of_later_votes_and_its_last_peer_becomes_lone():
    _, electorate = vote(2, {1: [WRONG, RIGHT, RIGHT]})
    assert (electorate.team(1, True), electorate.lone, electorate.is_uniform) == (None, {0}, False)
    assert not electorate.compare([[RIGHT] * 3, [WRONG] * 3], True)


def test_a_drifting_shard_takes_its_whole_replica_out_of_the_vote():
    electorate = Electorate(["h100"] * 6, 2)
    found = electorate.compare_replicas([[(rank % 2, 9 * (rank == 3))] for rank in range(6)])
    assert (set(found), found[3].is_odd_kind, electorate.voters) == ({3}, False, {0, 1, 4, 5})


def test_a_rank_that_was_outvoted_does_not_tie_with_a_healthy_replica():
    _, electorate = vote(4, {3: [WRONG] * 3}, shards=2)
    assert not electorate.compare_replicas([[(rank % 2, 9 * (rank == 3))] for rank in range(4)])
    assert electorate.voters == {0, 1}


@pytest.mark.parametrize(("kinds", "is_odd"), [("aab", True), ("aabb", False)])
def test_a_replica_of_another_kind_is_excused_unless_its_own_kind_disagrees_with_it(kinds, is_odd):
    weights = [[RIGHT]] * (len(kinds) - 1) + [[WRONG]]
    [difference] = Electorate(kinds, 1).compare_replicas(weights).values()
    assert difference.is_odd_kind == is_odd
