"""Writes run folders of made-up nodes with 8 GPUs and 8 ports each, as a default job would leave them.

The node stage is one real H100's, with noise on every speed and sample. The rest is made to match.
"""

import copy
import itertools
import json
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec

from gpu_probe._checks import CHECKS
from gpu_probe._config import Config
from gpu_probe._engine import planning
from gpu_probe._engine.run_folder import RunFolder

Line = dict[str, Any]
Change = Callable[[str, list[Line]], object]
"""Edits one node's records of one stage in place, given the node's name."""

GPUS, MODEL = 8, "NVIDIA H100 80GB HBM3"
_REAL_FILE = next((Path(__file__).parent.parent / "tests/data/schema-1/h100-quick").glob("*/node.*.jsonl"))
_REAL = [json.loads(line) for line in _REAL_FILE.read_text().splitlines()]
_SAMPLES = {
    "node": {"environment": 10, "matmul": 6, "arithmetic": 5, "transfer": 2, "memory": 2, "burn": 21}
    | {"packages": 1, "nccl-tests": 25, "gpu-burn": 45},
    "fabric": {"peer-copies": 8, "collectives": 20, "node-bandwidth": 4, "framework": 6, "links": 10}
    | {"all-nodes": 12, "parallel-groups": 4},
    "train": {"train": 50},
}
_PORT_COUNTS = "link_downed link_error_recovery symbol_error port_rcv_errors local_link_integrity_errors"


def names(count: int) -> list[str]:
    return [f"gpu{number:04}" for number in range(1, count + 1)]


def write_run(
    folder: Path,
    nodes: Sequence[str],
    change: Change = lambda node, lines: None,
    config: Config = Config(),  # noqa: B008
    began: float | None = None,
) -> Path:
    began = began or time.time()
    manifest = planning.make_manifest(config, f"made-up-{began:.3f}", nodes)
    created = datetime.fromtimestamp(began, timezone.utc).isoformat(timespec="seconds")
    attempt = RunFolder(folder).publish(msgspec.structs.replace(manifest, created=created))
    for name, stage in itertools.product(nodes, manifest.stages):
        node = _Node(name, nodes, began, manifest.checks, seed=folder.name)
        lines = [
            line for line in node.stage(stage) if line.get("check", "inventory") in (*manifest.checks, "inventory")
        ]
        change(name, lines)
        stamp = {"attempt": manifest.attempt, "node": name, "stage": stage, "time": round(began + 100.001, 3)}
        lines.append({"kind": "ended", "lines": len(lines)})
        stamped = [{"kind": line["kind"], **stamp, **line} for line in lines]
        attempt.record_path(stage, name).write_bytes(msgspec.json.Encoder().encode_lines(stamped))
    return folder


def readings(lines: Sequence[Line], check: str, slot: int | None = None) -> list[Line]:
    found = (line for line in lines if line["kind"] == "reading" and line["check"] == check)
    return [line["data"] for line in found if slot in (None, line.get("slot"))]


def slowed(shares: Mapping[tuple[str, int], float]) -> Change:
    """The burn's speed, by node and GPU."""

    def change(node: str, lines: list[Line]) -> None:
        for slot in range(GPUS):
            for reading in readings(lines, "burn", slot) if (node, slot) in shares else ():
                reading["tflops"] = round(reading["tflops"] * shares[node, slot], 2)
                lines.append({"kind": "reading", "check": "burn", "slot": slot, "data": {**reading, "number": -1}})

    return change


def uuid(node: str, index: int) -> str:
    return f"GPU-{int(node[3:7]):08x}-{index:04x}-4000-8000-00000000beef"


def _real(check: str) -> list[Line]:
    return readings(_REAL, check)


def _reading(check: str, data: object, **place: int) -> Line:
    return {"kind": "reading", "check": check, **place, "data": data}


def _done(check: str, **place: int) -> Line:
    return {"kind": "outcome", "check": check, **place, "state": "done", "seconds": 1.234}


class _Node:
    def __init__(self, name: str, everyone: Sequence[str], began: float, checks: Sequence[str], seed: str) -> None:
        self.name, self.everyone, self.clock, self.checks = name, everyone, began, checks
        self.random = random.Random(f"{name} {seed}")
        self.gpus = [
            {"index": at, "uuid": uuid(name, at), "pci_address": f"0000:{0x1B + 16 * at:02x}:00.0", "name": MODEL}
            for at in range(GPUS)
        ]
        counts = dict.fromkeys(_PORT_COUNTS.split(), 0)
        port = {"kind": "InfiniBand", "adapter": "MT4129", "state": "ACTIVE", "physical_state": "LinkUp", "gbps": 400}
        self.ports = [{"name": f"mlx5_{at}:1", **port, "lanes": 4, "counts": counts} for at in range(GPUS)]

    def noisy(self, value: float, share: float = 0.005, digits: int = 2) -> float:
        return round(value * self.random.gauss(1, share), digits)

    def stage(self, stage: str) -> Iterator[Line]:
        [stock] = copy.deepcopy(_real("inventory"))
        bus = [{"address": gpu["pci_address"], "responds": True} for gpu in self.gpus]
        stock["survey"] |= {"gpus": self.gpus, "total": GPUS, "bus": bus}
        stock["cards"] = dict.fromkeys((gpu["uuid"] for gpu in self.gpus), next(iter(stock["cards"].values())))
        yield {"kind": "began", "hostname": self.name, "version": "0.1.0", "cpus": 96}
        yield from (_reading("inventory", stock), _done("inventory"))
        yield {"kind": "devices", "gpus": self.gpus, "slots": GPUS}
        yield from {"node": self.own_checks, "fabric": self.fabric, "train": self.training}[stage]()
        if "telemetry" in self.checks:
            yield from (_reading("telemetry", window) for window in self.windows(_SAMPLES[stage]))
            yield _done("telemetry")
        yield from [{"kind": "alive"}] * 5

    def sections(self, check: str) -> list[Line]:
        on_a_board = {"up": list(range(18)), "counts": {"replay": 0, "recovery": 0, "crc": 0}}
        more = {**on_a_board, "fabric_state": "Completed", "fabric_status": "Success"} if check == "nvlink" else {}
        return [{**_real(check)[0], "gpu": gpu, **more} for gpu in self.gpus]

    def own_checks(self) -> Iterator[Line]:
        whole = {check: self.sections(check) for check in ("memory-health", "thermal", "pcie", "nvlink")}
        whole |= {check: copy.deepcopy(_real(check)) for check in ("kernel-log", "host", "drift", "packages")}
        whole["drift"][0]["serials"] = {gpu["uuid"]: f"165{self.name[3:7]}0000{gpu['index']}" for gpu in self.gpus}
        whole["network"] = [{"ports": self.ports}]
        rows = [
            {"size_bytes": 2**power, "busbw": self.noisy(_busbw(2**power, 478)), "wrong": 0, "checked": True}
            for power in range(3, 31)
        ]
        table = {"hosts": [self.name] * GPUS, "least_ranks": GPUS, "rows": rows, "expected_rows": len(rows)}
        ending = {"out_of_bounds": 0, "average_busbw": 110.0, "models": [MODEL], "all_reduce": True}
        whole["nccl-tests"] = [{"output": table | ending}]
        progress = {"products": 1400, "batches": 25, "first_batch_percent": 4, "last_batch_percent": 100}
        burned = [{**progress, "reported": "OK", "rates": [self.noisy(51900) for _ in range(24)]} for _ in self.gpus]
        whole["gpu-burn"] = [{"output": {"gpus": burned, "seconds": 30, "copies": 14, "tested": GPUS}}]
        for check, found in whole.items():
            yield from (*(_reading(check, data) for data in found), _done(check))
        for check, slot in itertools.product((c.name for c in CHECKS.values() if c.scope == "gpu"), range(GPUS)):
            for data in _real(check):
                speeds = {key: self.noisy(data[key]) for key in ("gbps", "tflops") if key in data}
                yield _reading(check, data | speeds, slot=slot)
            yield _done(check, slot=slot)

    def timed(self, ranks: int, gbps: float, powers: int, with_timings: bool = True) -> Line:
        sizes = [*(8 * 4**power for power in range(powers)), 8 * 4 ** (powers - 1) * 2]
        timings = [
            [size, size * 2 * (ranks - 1) / ranks / self.noisy(_busbw(size, gbps), digits=9) / 1e9]
            for size in (*sizes, sizes[-1])
        ]
        return {"ranks": ranks, "results": len(timings), "timings": timings if with_timings else []}

    def fabric(self) -> Iterator[Line]:
        for source, target in itertools.permutations(range(GPUS), 2):
            yield _reading("peer-copies", {"copies": [[source, target, [self.noisy(370), self.noisy(370)], True]]})
        yield _done("peer-copies")
        features = ("SyncBatchNorm", "sparse gradients", "DDP", "forked data loaders")
        for slot in range(GPUS):
            own = {
                "collectives": [{"ranks": size, "results": 144} for size in range(slot + 1, GPUS + 1)],
                "node-bandwidth": [self.timed(GPUS, 478, 15, not slot), {"route": {"network": "IB", "nvls": True}}],
                "framework": [{"subject": name, "ranks": GPUS, "results": 3} for name in features],
            }
            for check, found in own.items():
                yield from (*(_reading(check, data, slot=slot) for data in found), _done(check, slot=slot))
        adapters = [{"name": port["name"], "kind": "InfiniBand", "gbps": 400} for port in self.ports]
        yield {"kind": "arrival", "fit": True, "timed": True, "hardware": MODEL, "adapters": adapters}
        yield from self.rounds()
        yield from (_done(check) for check in ("links", "all-nodes", "parallel-groups"))

    def rounds(self) -> Iterator[Line]:
        """As among healthy nodes: one round of pairs, three among few, and then all together."""
        position, count = self.everyone.index(self.name), len(self.everyone)
        for number in range(1, 4 if count < 8 else 2):
            if (other := position ^ number) < count:
                for slot in range(GPUS):
                    route = {"route": {"network": "IB", "ports": [f"mlx5_{slot}:1"], "gpudirect": True}}
                    for data in (self.timed(2, 48, 14), {"ranks": 2, "results": 18}, route):
                        yield _reading("links", data, slot=slot, round=number)
                    yield _done("links", slot=slot, round=number)
                partner = self.everyone[other]
                yield {
                    "kind": "turn",
                    "round": number,
                    "purpose": "adapters",
                    "fit": True,
                    "nodes": 2,
                    "partner": partner,
                }
        ranks = GPUS * count
        for slot in range(GPUS):
            groups = (("tensor", 1), ("data", ranks), ("pipeline", 1))
            shared = {
                "all-nodes": [self.timed(ranks, 340, 15, not position + slot), {"ranks": ranks, "results": 144}],
                "parallel-groups": [{"subject": name, "ranks": size, "results": 2} for name, size in groups],
            }
            for check, found in shared.items():
                yield from (_reading(check, data, slot=slot, round=4) for data in found)
                yield _done(check, slot=slot, round=4)
        yield {"kind": "turn", "round": 4, "purpose": "all", "fit": True, "nodes": count, "first_rank": GPUS * position}

    def training(self) -> Iterator[Line]:
        first, world = GPUS * self.everyone.index(self.name), GPUS * len(self.everyone)
        facts = {"planned": 400, "stride": 8, "batch_size": 1024, "world": world, "lr": 0.01, "device": "cuda"}
        facts |= {"number_type": "bf16", "data": "cifar10", "first_loss": 2.4}
        setting = {"card": _real("burn")[0]["setting"]["card"], "sm_clock_mhz": 1980, "power_w": 389.4, "processes": 1}
        writer = {"node": self.everyone[0], "size_bytes": 188440872, "seconds": 0.19, "digest": "ab" * 32}
        writer["next_losses"] = [1.375, 1.5]
        ends = [writer, writer | {"node": self.everyone[-1], "resumed_losses": writer["next_losses"]}]
        for slot in range(GPUS):
            losses = [round(1.35 + 0.95 * 0.94**point + 0.02 * self.random.random(), 4) for point in range(50)]
            times = {"mean": 0.0097, "median": 0.0096, "p99": 0.0101, "alone": 0.0089}
            times["compute"] = [self.noisy(0.008, digits=6) for _ in range(4)]
            ending = {"times": times, "setting": setting, "replica": ["0af0e2d90531", "7f3750384b66"]}
            own = {
                "train": [dict(facts), *({"losses": losses[at : at + 7]} for at in range(0, 50, 7))],
                "replay": [
                    {"steps": 50, "conditions": "5b1c0e77aa02", "fingerprint": "91d4c2e07f35"} for _ in range(3)
                ],
                "checkpoint": [{}, *[{"ends": copy.deepcopy(ends)}] * (not slot)],
            }
            own["train"][-1] |= ending
            for check, found in own.items():
                yield from (_reading(check, data, slot=slot, rank=first + slot) for data in found)
                yield _done(check, slot=slot, rank=first + slot)

    def counts(self) -> Line:
        parts = {"memory": "memory-health", "pcie": "pcie", "nvlinks": "nvlink"}
        return {"time": self.clock, **{key: self.sections(check) for key, check in parts.items()}, "ports": self.ports}

    def windows(self, loads: Mapping[str, int]) -> Iterator[Line]:
        real = _real("telemetry")
        thresholds = [{**real[0]["thresholds"][0], "gpu": gpu} for gpu in self.gpus]
        yield {"hears_xids": True, "counts": self.counts(), "thresholds": thresholds}
        burn = [window for window in real if window.get("load") == "burn" and len(window.get("times", ())) == 10]
        warmth = [self.random.randint(-4, 4) for _ in self.gpus]
        for load, samples in loads.items():
            for start in range(0, samples + 1, 10) if load in self.checks else ():
                length, model = min(10, samples - start), burn[bool(start) * -1]
                window = {"load": load, "hears_xids": True}
                if length:
                    window["times"] = [round(self.clock + 0.51 * step, 2) for step in range(length)]
                    window["host"] = {name: values[:length] for name, values in model["host"].items()}
                    window["gpus"] = [self.columns(model["gpus"][0], length, degrees) for degrees in warmth]
                self.clock += 0.51 * length
                yield window if length == 10 else {**window, "counts": {"time": self.clock}}

    def columns(self, real: Line, length: int, warmer: int) -> Line:
        columns, draw = {name: values[:length] for name, values in real.items()}, self.random.random
        columns["temperature_c"] = [degrees + warmer for degrees in columns["temperature_c"]]
        columns["power_w"] = [round(watts - 8 * draw(), 1) for watts in columns["power_w"]]
        columns["sm_clock_mhz"] = [clock + 15 * int(4 * draw()) for clock in columns["sm_clock_mhz"]]
        return columns


def _busbw(size: int, top: float) -> float:
    """With a latency of some 25 us."""
    return top * size / (size + top * 25e3)
