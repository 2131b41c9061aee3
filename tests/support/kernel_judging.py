"""Judges lines of a kernel log as a saved log, as history before a run, and as news under load."""

import msgspec
from machine import address
from saved import findings

from gpu_probe._checks.health import kernel_log as check
from gpu_probe._model.config import Config
from gpu_probe._model.gpu_inventory import BusGpu, GpuInventory
from gpu_probe._model.records import Gpu
from gpu_probe._model.task import Evidence
from gpu_probe._parsers import kernel_log

DAY = 86400
GPUS = tuple(Gpu(index, f"GPU-{index}", address(index)) for index in range(2))
BUS = tuple(BusGpu(gpu.pci_address, responds=True) for gpu in GPUS)
WHOLE_NODE, CONFINED = GpuInventory(GPUS, bus=BUS), GpuInventory(GPUS[:1], bus=BUS, confined=True)


def timed(*pairs):
    return "".join(f"[{seconds:12.6f}] {line}\n" for seconds, line in pairs)


def alarms(text):
    return [finding for finding in findings(text) if finding.is_alarm]


def codes(found):
    return [finding.code.removeprefix("kernel-log.") for finding in found]


def statuses(found):
    return [finding.status for finding in found]


def stored(lines, uptime):
    events = kernel_log.parse(f"3,1,{int(uptime * 1e6)},-;{line}" for line in lines).events()
    return msgspec.json.decode(msgspec.json.encode(events), type=list[kernel_log.Event])


def before_the_run(*lines, gpu_inventory=WHOLE_NODE, at=DAY, age=60):
    history = check.History(stored(lines, at), len(lines), at + age)
    return list(check.judge(Evidence([history], Config(), gpu_inventory=gpu_inventory)))


def under_load(*lines, gpu_inventory=WHOLE_NODE):
    return [finding for _, finding in check.judge_events(stored(lines, DAY), gpu_inventory) if finding.is_alarm]
