"""Which model a GPU gets."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpu_probe._checks.training.llm import readings, sizing
from gpu_probe._checks.training.llm.sizing import MAX_LAYERS, STANDARD, Room
from gpu_probe._model.config import Config
from gpu_probe._model.overrides import overlay

GIB, SAVED_BY_TORCH_2_11 = 2**30, 37.6


def chosen(gib, deep=False, max_width=4096, max_layers=MAX_LAYERS, **room):
    return sizing.choose(Room(gib * GIB, saved_bytes=SAVED_BY_TORCH_2_11, **room), deep, max_width, max_layers)


def test_the_operations_are_counted_as_for_llama_2_7b():
    llama = sizing.Shape(width=4096, layers=32, length=4096, batch=1, vocabulary=32000)
    assert llama.parameters == 6_738_415_616
    without_embedding = llama.parameters - 32000 * 4096
    assert llama.flop_per_token == pytest.approx(6 * without_embedding + 12 * 32 * 4096 * 4096, rel=1e-6)


@pytest.mark.parametrize("gib", [78, 139, 280])
@pytest.mark.parametrize("shards", [1, 8])
def test_all_large_gpus_get_the_same_model_at_standard(gib, shards):
    assert chosen(gib, shards=shards) == (STANDARD, "")


@pytest.mark.parametrize(("gib", "width", "layers"), [(38, 4096, 5), (22, 4096, 2), (14, 2048, 4), (3, 1024, 2)])
def test_a_small_gpu_loses_layers_and_then_width(gib, width, layers):
    shape, limit = chosen(gib)
    assert (shape.width, shape.layers, limit) == (width, layers, "memory")


def test_a_gpu_with_almost_no_memory_gets_no_model():
    assert sizing.widest(Room(GIB)) is None
    assert sizing.widest(Room(2 * GIB)).width == 512


@given(st.integers(2, 400), st.integers(1, 72), st.floats(30, 56))
def test_at_deep_the_model_fits_and_one_more_layer_would_not(gib, shards, saved_bytes):
    room = Room(gib * GIB, shards, saved_bytes)
    shape, _ = sizing.choose(room, True, 4096, MAX_LAYERS)
    assert room.holds(shape)
    assert not room.holds(sizing.replace(shape, layers=shape.layers + 1))


@pytest.mark.parametrize("gigabits", [0.1, 1, 10])
def test_a_slow_network_gets_a_model_whose_step_does_not_look_like_a_hang(gigabits):
    per_parameter = 2 * 32 / (gigabits * 1e9)
    shape, limit = chosen(78, shards=8, seconds_per_parameter=per_parameter)
    assert limit == "network"
    assert shape.parameters * per_parameter < Config().timeouts.step / 4


def test_the_settings_are_upper_limits():
    shape, limit = chosen(78, deep=True, max_width=3000, max_layers=3)
    assert (shape.width, shape.layers, limit) == (2048, 3, "settings")
    assert chosen(78, max_layers=20) == (STANDARD, "")


@pytest.mark.parametrize(
    ("settings", "seconds"),
    [
        ({}, 12),
        ({"duration": "1h"}, 12),
        ({"level": "deep"}, 600),
        ({"level": "deep", "duration": 9}, 12),
        ({"level": "deep", "checks": {"llm": {"seconds": "2m"}}}, 120),
        ({"device": "cpu"}, 0),
    ],
)
def test_how_long_it_trains(settings, seconds):
    assert readings.planned_seconds(overlay(Config(), settings)) == pytest.approx(seconds)
