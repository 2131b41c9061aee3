"""What the training stage's checks would read on a simulated rank."""

import math

import made_up_llm

from simulator.node_readings import digest

_OPERATORS = ("attention", "mlp-norm", "swiglu", "optimizer")
_LOSSES = [2.1, 1.7, 1.5, 1.42, 1.39]
_SECONDS_AT_ONE_TFLOPS = 5.4


_LAYER_SHARE_OF_THE_BURN = made_up_llm.LAYER_TFLOPS / 679


def _layer_tflops(device):
    return _LAYER_SHARE_OF_THE_BURN * device.gpu.model.tflops * device.gpu.pace["compute"]


def of_llm(cluster, devices_by_node):
    """Returns the readings of each rank."""
    devices = [device for own in devices_by_node for device in own]
    shards, slowest = math.gcd(*map(len, devices_by_node)), min(map(_layer_tflops, devices), default=0)
    for rank, device in enumerate(devices):
        speeds, model = (_layer_tflops(device), slowest), device.gpu.model.name
        stored = made_up_llm.readings(rank, len(devices), shards, device.setting, cluster.measured, *speeds, model)
        if "llm" in device.gpu.defects:
            stored.insert(2, made_up_llm.dissent(operator=cluster.chance.choice(_OPERATORS)))
            stored[-1]["end"]["is_voter"] = False
        yield stored


def of_rank(cluster, device, check, local_rank, nodes, world):
    gpu = device.gpu
    if check == "replay":
        return [{"steps": 50, "conditions": gpu.model.name, "fingerprint": digest(device, check)}] * 2
    if check == "checkpoint":
        writer = {"node": nodes[0], "size_bytes": 188440872, "seconds": 0.19, "digest": "ab", "next_losses": [1.4, 1.5]}
        reader = writer | {"node": nodes[-1], "resumed_losses": writer["next_losses"]}
        return [{} if local_rank else {"ends": [writer, reader]}]
    assert check == "train", f"the simulator has no reading of {check}"
    plan = {"planned": 400, "stride": 80, "batch_size": 1024, "world": world, "lr": 0.01, "device": "cuda"}
    compute = _SECONDS_AT_ONE_TFLOPS / gpu.model.tflops / gpu.pace["compute"]
    times = dict.fromkeys(("mean", "median", "p99", "alone"), 0.05)
    times["compute"] = [round(cluster.measured(compute), 7) for _ in range(4)]
    ending = {"times": times, "setting": device.setting, "replica": ["0af0e2d90531", gpu.model.name]}
    return [plan | {"number_type": "bf16", "data": "cifar10", "first_loss": 2.4, "losses": _LOSSES} | ending]
