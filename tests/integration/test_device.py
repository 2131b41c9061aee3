"""gpu_probe.device, with real torch. Its "meta" device shows what was moved."""

import dataclasses
import json
import re
import sys
from collections import ChainMap, Counter, OrderedDict, UserDict, defaultdict, namedtuple
from types import MappingProxyType

import pytest
import torch
from helpers import REPO, run, uuid

from gpu_probe.device import copy_data_to_device, get_cpu_stats, get_device_from_env

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Batch:
    images: torch.Tensor
    scale: dataclasses.InitVar[int]
    derived: torch.Tensor = dataclasses.field(init=False)

    def __post_init__(self, scale):
        object.__setattr__(self, "derived", self.images * scale)


@dataclasses.dataclass
class Lazy:
    unset: int = dataclasses.field(init=False)


class Rows(list):
    def __init__(self, title, rows):
        super().__init__(rows)
        self.title = title


class Attributes(dict):
    __getattr__ = dict.get


def moved(data):
    return copy_data_to_device(data, "meta")


@pytest.mark.parametrize(
    "wrap",
    [dict, OrderedDict, Counter, UserDict, ChainMap, MappingProxyType, Attributes, lambda d: defaultdict(list, d)],
)
def test_a_mapping_keeps_its_type_and_the_original_stays(wrap):
    data = wrap({"to": torch.ones(2), "name": "cat"})
    result = moved(data)
    assert (type(result), result["to"].is_meta, result["name"], data["to"].is_meta) == (type(data), True, "cat", False)
    assert not isinstance(data, defaultdict) or result["new"] == []


def test_sequences_keep_their_types_all_the_way_down():
    one = torch.ones(1)
    rows = moved(Rows("title", [(one, Pair([one], "text"), one.shape, torch.max(one, 0), b"bytes", None, Pair)]))
    [(tensor, pair, shape, largest, *others)] = rows
    assert (type(rows), rows.title, type(pair), type(shape), others) == (
        Rows,
        "title",
        Pair,
        torch.Size,
        [b"bytes", None, Pair],
    )
    assert tensor.is_meta and pair.left[0].is_meta and largest.values.is_meta and not one.is_meta


def test_a_dataclass_keeps_the_fields_that_its_constructor_does_not_take():
    assert vars(moved(Lazy())) == {}
    batch = Batch(torch.ones(2), 3)
    result = moved(batch)
    assert (type(result), result.images.is_meta, result.derived.is_meta, batch.derived.is_meta) == (
        Batch,
        True,
        True,
        False,
    )


def test_anything_with_to_gets_the_further_arguments():
    class Own(dict):
        def to(self, *arguments, **options):
            return arguments, options

    assert copy_data_to_device([Own()], "meta", 1, non_blocking=True) == [(("meta", 1), {"non_blocking": True})]
    assert copy_data_to_device(torch.ones(1), "cpu", torch.float16).dtype == torch.float16
    packed = moved(torch.nn.utils.rnn.pack_sequence([torch.ones(2)]))
    assert (packed.data.is_meta, packed.batch_sizes.is_meta) == (True, False)


@pytest.mark.parametrize(
    ("gpus", "mps", "rank", "expected"),
    [
        (0, False, "5", "cpu"),
        (0, True, None, "mps"),
        (2, False, None, "cuda:0"),
        (2, False, "1", "cuda:1"),
        (2, False, "2", "LOCAL_RANK is 2, but this process sees 2 GPUs"),
        (2, False, "-1", "not a GPU's number"),
    ],
)
def test_the_device_from_the_environment(monkeypatch, gpus, mps, rank, expected):
    current = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(gpus))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)
    monkeypatch.setenv("LOCAL_RANK", rank) if rank else monkeypatch.delenv("LOCAL_RANK", raising=False)
    if " " in expected:
        with pytest.raises(RuntimeError, match=expected):
            get_device_from_env()
    else:
        assert (get_device_from_env(), current) == (torch.device(expected), [torch.device(expected)] * bool(gpus))


def stats(*devices):
    program = f"import json, gpu_probe.device as d; print(json.dumps([d.get_gpu_stats(x) for x in {devices}]))"
    return json.loads(run(sys.executable, "-c", program, check=True).stdout)


def test_gpu_stats_are_those_of_the_gpu_that_cuda_means(node, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"5,{uuid(2)}")
    node.set(0, {"state": "lost"})
    for gpu in range(8):
        node.set(gpu, {"Temperature 0": [40 + gpu]})
    found = stats("cuda", 1, "cuda:1", uuid(7), 2, "cpu")
    assert [one["temperature_c"] for one in found] == [45, 42, 42, 47, None, None]
    assert [bool(one["errors"]) for one in found] == [False] * 4 + [True] * 2
    assert found[0]["fan_percent"] is None


def test_without_nvml_nvidia_smi_is_asked(tools):
    tools.gpus("no-driver")
    header = "name, utilization.gpu [%], fan.speed [%], temperature.gpu, power.draw [W], clocks_event_reasons.active\n"
    tools.install("nvidia-smi", header + "NVIDIA H200, 0 %, [N/A], 41, [Unknown Error], 0x0000000000000004\n")
    [found] = stats(3)
    known = {name: value for name, value in found.items() if value is not None}
    assert known == {
        "utilization_percent": 0,
        "temperature_c": 41,
        "throttle_reasons": ["power_cap"],
        "errors": {"power": "Unknown Error"},
    }
    assert "--id=3 " in tools.call("nvidia-smi")[0]
    tools.install("nvidia-smi", "NVIDIA-SMI has failed\n", then="exit 9")
    [found] = stats(0)
    assert [name for name, value in found.items() if value is not None] == ["errors"]


def test_cpu_stats_are_real_from_the_first_call_and_the_manual_lists_every_key(tools):
    found = get_cpu_stats()
    assert 0 < found["ram_percent"] < 100 and 0 <= found["cpu_percent"] <= 100
    assert set(found) | set(stats(0)[0]) <= set(re.findall(r"`(\w+)`", (REPO / "docs/python-api.md").read_text()))
