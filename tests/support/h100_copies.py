"""Stored runs of many GPUs, made from the records of one real H100."""

import json

import msgspec
from helpers import DATA, uuid

from gpu_probe._judge import judge
from gpu_probe._model.gpu_inventory import Inventory
from gpu_probe._model.records import Devices, Ended, Outcome, Reading, Run
from gpu_probe._store.run_folder import RunFolder

replace = msgspec.structs.replace
REAL = RunFolder(DATA / "schema-1/h100-quick").current().load()
[RECORDS] = REAL.records.values()
CHECKS = ("matmul", "arithmetic", "transfer", "memory", "burn")


def fleet(change, nodes=1, gpus=8, **config):
    """`change(node, gpu, check, readings)` edits one GPU's readings in place."""
    [card] = next(record for record in RECORDS if isinstance(record, Devices)).gpus
    began, stock, stock_taken = RECORDS[:3]
    stored = {}
    for node in range(nodes):
        own = tuple(replace(card, index=gpu, uuid=uuid(gpu, node)) for gpu in range(gpus))
        found = stock.decoded(Inventory)
        gpu_inventory, cards = (
            replace(found.gpu_inventory, gpus=own, total=gpus),
            {gpu.uuid: found.cards[card.uuid] for gpu in own},
        )
        inventory = Reading.of(replace(found, gpu_inventory=gpu_inventory, cards=cards), check="inventory")
        records = [began, inventory, stock_taken, Devices(gpus=own, local_size=gpus)]
        for check in CHECKS:
            real = json.dumps([r.decoded(dict) for r in RECORDS if isinstance(r, Reading) and r.check == check])
            for gpu in range(gpus):
                change(node, gpu, check, readings := json.loads(real))
                records += (Reading.of(data, check=check, local_rank=gpu) for data in readings)
                records.append(Outcome(check=check, local_rank=gpu, state="done"))
        records = [*records, Ended(lines=len(records))]
        stamp = {"node": f"n{node}", "stage": "node", "attempt": REAL.manifest.attempt}
        stored["node", f"n{node}"] = [replace(record, **stamp) for record in records]
    names = tuple(name for _, name in stored)
    return Run(
        replace(REAL.manifest, nodes=names, checks=CHECKS, config=replace(REAL.manifest.config, **config)), stored
    )


def alarms(run):
    return [finding for finding in judge(run).findings if finding.status not in ("pass", "skip")]


def named(run):
    return [(f.status, f.check, f.node or f.suspects, f.gpu and f.gpu.index) for f in alarms(run)]
