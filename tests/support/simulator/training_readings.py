"""What the training stage's checks would read on a simulated rank."""

from simulator.node_readings import digest

_LOSSES = [2.1, 1.7, 1.5, 1.42, 1.39]
_SECONDS_AT_ONE_TFLOPS = 5.4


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
