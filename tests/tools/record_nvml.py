"""Prints what the real libnvidia-ml answers to every call that the product makes about the first GPU.

Its output is stand_ins/nvml/h200.json. With the stand-in on PYTHONPATH it prints the stand-in's answers instead.
"""

import json
import sys
from pathlib import Path

import pynvml

from gpu_probe._checks.health import discovery, drift
from gpu_probe._model.config import Config
from gpu_probe._model.task import Task
from gpu_probe._platform import gpu_readings, nvml

sys.path.append(str(Path(__file__).parent.parent / "support/stand_ins/nvml"))
import nvml_calls

LEFT_OUT = ("Handle", "Count", "Init", "EventSet", "UUID", "PciInfo", "ErrorString")
answers = {}
find = pynvml._nvmlGetFunctionPointer


def recording(function):
    real = find(function)

    def call(*arguments):
        code = real(*arguments)
        key, outputs = nvml_calls.describe(function, arguments), nvml_calls.outputs(arguments)
        if key.startswith("FieldValues"):
            for field in outputs[0]:
                value = field.value.ullVal & 0xFFFFFFFF
                answers[f"Field {field.fieldId} {field.scopeId}"] = field.nvmlReturn or [field.valueType, value]
        else:
            answers[key] = code or [nvml_calls.read(output) for output in outputs]
        return code

    return real if function.endswith("ErrorString") else call


pynvml._nvmlGetFunctionPointer = recording
gpu = discovery.gpu_inventory().cards[0]
for read in (gpu_readings.memory_health, gpu_readings.thermal, gpu_readings.pcie, gpu_readings.nvlinks):
    read(gpu)
gpu_readings.sample(gpu)
gpu_readings.card(gpu)
list(drift.measure(Task(check="drift", config=Config(), gpus=(gpu,))))
list(nvml.XidListener([gpu]).poll())
kept = {key: answer for key, answer in sorted(answers.items()) if not key.startswith(LEFT_OUT)}
print("{\n" + ",\n".join(f"  {json.dumps(key)}: {json.dumps(answer)}" for key, answer in kept.items()) + "\n}")
