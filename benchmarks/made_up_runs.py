"""Writes run folders of made-up nodes with 8 GPUs and 8 ports each, as a default job would leave them.

The node stage is one real H100's, with noise on every speed and sample. The rest is made to match.
The product's own code decides which nodes go on to each stage, and who meets whom. tests/test_builders.py compares
the result with a real job's records.
"""

import copy
import itertools
import json
import random
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from datetime import datetime, timezone
from pathlib import Path

import made_up_fabric
import made_up_llm
import made_up_platform
import msgspec
from made_up_fabric import Line, busbw, done, reading

from gpu_probe._checks import CHECKS, ON_REQUEST, planned
from gpu_probe._checks.fabric import scheduler
from gpu_probe._drill import h100
from gpu_probe._engine import planning
from gpu_probe._model.check import GpuCheck, NodeCheck
from gpu_probe._model.config import Config
from gpu_probe._model.records import Outcome, Round, Stage, StoredRecord
from gpu_probe._parsers.error_text import classified
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._store.run_folder import Attempt, RunFolder

Change = Callable[[str, list[Line]], object]
"""Edits a part of one node's records in place, given the node's name. Each round of the fabric stage is a part."""

GPUS, MODEL, NIC_FIRMWARE = 8, "NVIDIA H100 80GB HBM3", "28.43.1014"
_REAL_FILE = next((Path(__file__).parent.parent / "tests/data/schema-1/h100-quick").glob("*/node.*.jsonl"))
_REAL = [json.loads(line) for line in _REAL_FILE.read_text().splitlines()]
_REAL += (line for line in map(json.loads, h100.RECORDS.read_text().splitlines()) if line.get("check") == "sm")
_RECORDS = msgspec.json.Decoder(StoredRecord)
_SAMPLES = {
    "node": {"environment": 10, "matmul": 6, "arithmetic": 5, "transfer": 2, "memory": 2, "burn": 21, "sm": 2}
    | {"packages": 1, "nccl-tests": 25, "gpu-burn": 45},
    "fabric": {"peer-copies": 8, "collectives": 20, "node-bandwidth": 4, "framework": 6, "links": 10}
    | {"all-nodes": 12, "parallel-groups": 4},
    "train": {"train": 50, "llm": 28},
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
    silent: Set[str] = frozenset(),
    gpus: int = GPUS,
) -> Path:
    """The `silent` nodes die in their first round of the fabric stage."""
    began = began or time.time()
    manifest = planning.make_manifest(config, f"made-up-{began:.3f}", nodes)
    created = datetime.fromtimestamp(began, timezone.utc).isoformat(timespec="seconds")
    attempt = RunFolder(folder).publish(msgspec.structs.replace(manifest, created=created))
    for stage in manifest.stages:
        node_list = planning.settle_node_list(attempt, stage, config, None, None).nodes
        members = [_Node(name, node_list, attempt, stage, change, began, gpus) for name in node_list]
        gone = _meet(attempt, members, silent) if stage == "fabric" else set()
        for node in (node for node in members if node.name not in gone):
            node.write(node.ending())
            node.write([{"kind": "ended", "lines": node.lines}])
    return folder


def _meet(attempt: Attempt, members: Sequence["_Node"], silent: Set[str]) -> set[str]:
    """Plays the rounds, and returns the nodes that were lost."""
    manifest, by_name, rounds, gone = attempt.manifest, {node.name: node for node in members}, list[Round](), set[str]()
    while True:
        records = [NodeRecords(node.name, node.fabric_records) for node in members]
        rounds.append(
            current := scheduler.next_round(
                manifest, planned(manifest, "fabric"), manifest.config, records, rounds, gone, may_sweep=True
            )
        )
        if not current.purpose:
            return gone
        for rendezvous in current.groups:
            gone |= (dead := set(rendezvous.nodes) & set(silent))
            for position, node in enumerate(by_name[name] for name in rendezvous.nodes):
                if node.name not in dead:
                    node.write(
                        made_up_fabric.round_records(current, rendezvous, position, node.noisy, is_stalled=bool(dead))
                    )


def readings(lines: Sequence[Line], check: str, local_rank: int | None = None) -> list[Line]:
    found = (line for line in lines if line["kind"] == "reading" and line["check"] == check)
    return [line["data"] for line in found if local_rank in (None, line.get("slot"))]


def slowed(shares: Mapping[tuple[str, int], float]) -> Change:
    """The burn's speed, by node and GPU."""

    def change(node: str, lines: list[Line]) -> None:
        for local_rank in range(GPUS):
            for data in readings(lines, "burn", local_rank) if (node, local_rank) in shares else ():
                data["tflops"] = round(data["tflops"] * shares[node, local_rank], 2)
                lines.append(reading("burn", {**data, "number": -1}, slot=local_rank))

    return change


def uuid(node: str, index: int) -> str:
    return f"GPU-{int(node[3:7]):08x}-{index:04x}-4000-8000-00000000beef"


def _real(check: str) -> list[Line]:
    return readings(_REAL, check)


class _Node:
    """One node in one stage. Making it writes the records up to where it would meet other nodes."""

    def __init__(
        self,
        name: str,
        everyone: Sequence[str],
        attempt: Attempt,
        stage: Stage,
        change: Change,
        began: float,
        gpus: int,
    ) -> None:
        manifest = attempt.manifest
        self.name, self.everyone, self.stage, self.change = name, everyone, stage, change
        self.clock, self.checks, self.path = began, manifest.checks, attempt.record_path(stage, name)
        self.local_size = manifest.config.ranks if manifest.config.ranks and stage != "node" else gpus
        self.stamp = {"attempt": manifest.attempt, "node": name, "stage": stage, "time": round(began + 100.001, 3)}
        self.lines, self.fabric_records = 0, list[StoredRecord]()
        self.random = random.Random(f"{name} {attempt.folder.path.name}")
        self.gpus = [
            {"index": at, "uuid": uuid(name, at), "pci_address": f"0000:{0x1B + 16 * at:02x}:00.0", "name": MODEL}
            for at in range(gpus)
        ]
        counts = dict.fromkeys(_PORT_COUNTS.split(), 0)
        port = {"kind": "InfiniBand", "adapter": "MT4129", "state": "ACTIVE", "physical_state": "LinkUp", "gbps": 400}
        self.ports = [{"name": f"mlx5_{at}:1", **port, "lanes": 4, "counts": counts} for at in range(gpus)]
        self.platform = made_up_platform.reading([gpu["pci_address"] for gpu in self.gpus], self.ports)
        self.write(self.beginning())

    def write(self, made: Iterable[Line]) -> None:
        lines = [line for line in made if line.get("check", "inventory") in (*self.checks, "inventory")]
        self.change(self.name, lines := msgspec.json.decode(msgspec.json.encode(lines)))  # A copy that shares nothing.
        encoded = msgspec.json.Encoder().encode_lines([{"kind": line["kind"], **self.stamp, **line} for line in lines])
        with self.path.open("ab") as file:
            file.write(encoded)
        self.lines += len(lines)
        for record in _RECORDS.decode_lines(encoded) if self.stage == "fabric" else ():
            self.fabric_records.append(classified(record) if isinstance(record, Outcome) else record)

    def noisy(self, value: float, share: float = 0.005, digits: int = 2) -> float:
        return round(value * self.random.gauss(1, share), digits)

    def beginning(self) -> Iterator[Line]:
        [stock] = copy.deepcopy(_real("inventory"))
        bus = [{"address": gpu["pci_address"], "responds": True} for gpu in self.gpus]
        stock["survey"] |= {"gpus": self.gpus, "total": len(self.gpus), "bus": bus}
        stock["cards"] = dict.fromkeys((gpu["uuid"] for gpu in self.gpus), next(iter(stock["cards"].values())))
        yield {"kind": "began", "hostname": self.name, "version": "0.1.0", "cpus": 96}
        yield from (reading("inventory", stock), done("inventory"))
        yield {"kind": "devices", "gpus": self.gpus, "slots": self.local_size}
        yield from {"node": self.own_checks, "fabric": self.fabric, "train": self.training}[self.stage]()

    def ending(self) -> Iterator[Line]:
        if self.stage == "fabric":
            yield from (done(check.name) for check in CHECKS.values() if check.is_multi_node)
        if "telemetry" in self.checks:
            yield from (reading("telemetry", window) for window in self.windows(_SAMPLES[self.stage]))
            yield done("telemetry")
        yield from [{"kind": "alive"}] * 5

    def sections(self, check: str) -> list[Line]:
        on_a_board = {"up": list(range(18)), "counts": {"replay": 0, "recovery": 0, "crc": 0}}
        more = {**on_a_board, "fabric_state": "Completed", "fabric_status": "Success"} if check == "nvlink" else {}
        return [{**_real(check)[0], "gpu": gpu, **more} for gpu in self.gpus]

    def own_checks(self) -> Iterator[Line]:
        whole = {check: self.sections(check) for check in ("memory-health", "thermal", "pcie", "nvlink")}
        whole |= {check: copy.deepcopy(_real(check)) for check in ("kernel-log", "host", "drift", "packages")}
        whole["drift"][0]["hardware"] = self.hardware()
        whole["drift"][0]["traits"]["MT4129 firmware"] = NIC_FIRMWARE
        whole["spec"] = whole["drift"]
        whole["drift"][0]["serials"] = {gpu["uuid"]: f"165{self.name[3:7]}0000{gpu['index']}" for gpu in self.gpus}
        pulses = {"pulses": 20, "fingerprints": ["5b1c0e77aa02"], "least_w": 120, "most_w": 900}
        whole["pulse"] = [{"gpu": gpu, "period": period, **pulses} for period in (2, 0.5, 0.1) for gpu in self.gpus]
        whole["storage"] = [self.storage()]
        whole["network"] = [{"ports": self.ports}]
        whole["platform"] = [self.platform]
        rows = [
            {"size_bytes": 2**power, "busbw": self.noisy(busbw(2**power, 478)), "wrong": 0, "checked": True}
            for power in range(3, 31)
        ]
        table = {
            "hosts": [self.name] * self.local_size,
            "least_ranks": self.local_size,
            "rows": rows,
            "expected_rows": len(rows),
        }
        ending = {"out_of_bounds": 0, "average_busbw": 110.0, "models": [MODEL], "all_reduce": True}
        whole["nccl-tests"] = [{"output": table | ending}]
        progress = {
            "products": 1400,
            "gflops": 51900,
            "batches": 25,
            "first_batch_percent": 4,
            "last_batch_percent": 100,
        }
        burned = [{**progress, "reported": "OK", "rates": [self.noisy(51900) for _ in range(24)]} for _ in self.gpus]
        whole["gpu-burn"] = [{"output": {"gpus": burned, "seconds": 30, "copies": 14, "tested": self.local_size}}]
        for name in (c.name for c in CHECKS.values() if isinstance(c, NodeCheck) and c.stage == "node"):
            assert name in (*whole, "inventory", *ON_REQUEST), (
                f"add a healthy reading of {name} to `whole` in {__file__}"
            )
        for check, found in whole.items():
            yield from (*(reading(check, data) for data in found), done(check))
        for check, local_rank in itertools.product(
            (c.name for c in CHECKS.values() if isinstance(c, GpuCheck)), range(self.local_size)
        ):
            for data in _real(check):
                speeds = {key: self.noisy(data[key]) for key in ("gbps", "tflops") if key in data}
                place = {"near": True} if check == "transfer" else {}  # The real one was in a virtual machine.
                yield reading(check, data | speeds | place, slot=local_rank)
            yield done(check, slot=local_rank)

    def hardware(self) -> Line:
        places = {
            gpu["uuid"]: {"module": (gpu["index"] + 2) % 8 + 1, "part_number": "692-2G520-0200-000"}
            for gpu in self.gpus
        }
        hcas = [
            {
                "name": port["name"].partition(":")[0],
                "model": "MT4129",
                "firmware": NIC_FIRMWARE,
                "board_id": "MT_0000000838",
            }
            for port in self.ports
        ]
        host = {"cpu_model": _real("inventory")[0]["machine"], "cpu_cores": 112, "ram_bytes": 2015 << 30}
        serial = {"chassis_serial": f"SYS{self.name[3:7]}X", "gpu_places": places}
        of_gpus = {"gpu_memory_mib": [81559] * len(self.gpus), "pcie_generations": [5] * len(self.gpus)}
        return host | serial | of_gpus | {"hcas": hcas}

    def storage(self) -> Line:
        """The light test of the results folder, in which a node reads the checkpoints of the next two."""
        at, count = self.everyone.index(self.name), len(self.everyone)
        ring = [self.everyone[(at + step) % count] for step in range(min(3, count))]
        speeds = {"checkpoint-write": 0.4, "checkpoint-read": 0.9, "creates": 3000, "stats": 90_000, "deletes": 4000}
        test = {"path": "", "run": self.stamp["attempt"], "nodes": count, "files": 2, "trials": [speeds]}
        test |= {"size_bytes": 1 << 22, "written_bytes": 1 << 22, "write_seconds": 0.01, "verified_by": ring[1:]}
        backs = [{"writer": node, "result": "intact"} for node in ring]
        return test | {"read_backs": backs, "has_fio": True, "is_finished": True}

    def fabric(self) -> Iterator[Line]:
        yield from made_up_fabric.own_checks(len(self.gpus), self.local_size, self.noisy)
        adapters = [{"name": port["name"], "kind": "InfiniBand", "gbps": 400} for port in self.ports]
        hardware = f"{_real('inventory')[0]['machine']}, {MODEL}, {self.local_size} ranks"
        address = {"hosts": [self.name], "port": 44241}
        yield {"kind": "arrival", "fit": True, **address, "timed": True, "hardware": hardware, "adapters": adapters}

    def training(self) -> Iterator[Line]:
        first, world = self.local_size * self.everyone.index(self.name), self.local_size * len(self.everyone)
        facts = {"planned": 400, "stride": 8, "batch_size": 1024, "world": world, "lr": 0.01, "device": "cuda"}
        facts |= {"number_type": "bf16", "data": "cifar10", "first_loss": 2.4}
        setting = {"card": _real("burn")[0]["setting"]["card"], "sm_clock_mhz": 1980, "power_w": 389.4, "processes": 1}
        writer = {"node": self.everyone[0], "size_bytes": 188440872, "seconds": 0.19, "digest": "ab" * 32}
        writer["next_losses"] = [1.375, 1.5]
        ends = [writer, writer | {"node": self.everyone[-1], "resumed_losses": writer["next_losses"]}]
        for local_rank in range(self.local_size):
            losses = [round(1.35 + 0.95 * 0.94**point + 0.02 * self.random.random(), 4) for point in range(50)]
            times = {"mean": 0.0097, "median": 0.0096, "p99": 0.0101, "alone": 0.0089}
            times["compute"] = [self.noisy(0.008, digits=6) for _ in range(4)]
            ending = {"times": times, "setting": setting, "replica": ["0af0e2d90531", "7f3750384b66"]}
            own = {
                "train": [dict(facts), *({"losses": losses[at : at + 7]} for at in range(0, 50, 7))],
                "replay": [
                    {"steps": 50, "conditions": "5b1c0e77aa02", "fingerprint": "91d4c2e07f35"} for _ in range(3)
                ],
                "checkpoint": [{}, *[{"ends": copy.deepcopy(ends)}] * (not local_rank)],
                "llm": made_up_llm.readings(first + local_rank, world, self.local_size, setting, self.noisy),
            }
            own["train"][-1] |= ending
            for check, found in own.items():
                yield from (reading(check, data, slot=local_rank, rank=first + local_rank) for data in found)
                yield done(check, slot=local_rank, rank=first + local_rank)

    def counts(self) -> Line:
        parts = {"memory": "memory-health", "pcie": "pcie", "nvlinks": "nvlink"}
        others = {"time": self.clock, "ports": self.ports, "host": made_up_platform.counts(self.platform)}
        return {key: self.sections(check) for key, check in parts.items()} | others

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
