"""Stands in for libnvidia-ml.so. pynvml.py beside it says how it is set."""

import ctypes
import functools
import json
import os
import time
from pathlib import Path

import nvml_calls

INVALID, NOT_SUPPORTED, NOT_FOUND, TOO_SMALL, TIMEOUT = 2, 3, 6, 7, 10
ERRORS = {"lost": 15, "denied": 4, "unknown": 999, "no-driver": 9, "mismatch": 18}
RECORDED = json.loads(Path(__file__).with_name("h200.json").read_text())
FIRST_HANDLE, A_SLICE = 0x1000, 0x100


@functools.lru_cache(maxsize=1)
def _changes(path, _inode, _time):
    return json.loads(Path(path).read_text())


def changes(gpu):
    path = os.environ.get("TEST_NVML")
    return _changes(path, Path(path).stat().st_ino, Path(path).stat().st_mtime_ns).get(str(gpu), {}) if path else {}


def uuid(gpu, part=0):
    node = int("".join(filter(str.isdigit, os.environ.get("SLURMD_NODENAME", ""))) or 1) - 1
    return f"{'MIG' if part else 'GPU'}-{gpu:08x}-{part:04x}-0000-0000-{node:012x}"


def point(output, gpu, part=0):
    ctypes.c_void_p.from_buffer(output).value = FIRST_HANDLE + gpu + part * A_SLICE


class Library:
    def __init__(self):
        self.states = [state for state in os.environ["TEST_GPUS"].split(",") if state]
        self.listening, self.told = [], set()

    def __getattr__(self, function):
        return lambda *arguments: self.call(function, arguments)

    def call(self, function, arguments):
        key, outputs = nvml_calls.describe(function, arguments), nvml_calls.outputs(arguments)
        name, *inputs = key.split()
        if name == "ErrorString":
            return f"Error {inputs[0]}".encode()
        if name == "InitWithFlags":
            return ERRORS[self.states[0]] if self.states in (["no-driver"], ["mismatch"]) else 0
        if name == "Count":
            return self.give([len(self.states)], outputs)
        if name == "HandleByIndex":
            point(outputs[0], gpu := int(inputs[0]))
            return self.trouble(gpu) if gpu < len(self.states) else INVALID
        if name == "HandleByUUID":
            _, gpu, part, *_ = arguments[0].value.decode().split("-")
            point(outputs[0], int(gpu, 16), int(part, 16))
            return 0
        if name.startswith("EventSet"):
            return self.next_event(outputs[0]) if name == "EventSetWait" else point(outputs[0], 0) or 0
        if not function.startswith("nvmlDevice"):
            return self.give(RECORDED[key], outputs)
        part, gpu = divmod(ctypes.cast(arguments[0], ctypes.c_void_p).value - FIRST_HANDLE, A_SLICE)
        return self.trouble(gpu) or self.ask(gpu, part, key, outputs)

    def trouble(self, gpu):
        state = changes(gpu).get("state", self.states[gpu])
        if state == "hang":
            time.sleep(600)
        return ERRORS.get(state, 0)

    def ask(self, gpu, part, key, outputs):
        name, *inputs = key.split()
        own = {"UUID": [uuid(gpu, part)], "PciInfo": [{"busId": f"00000000:{0x1B + gpu:02X}:00.0"}]}
        answers = RECORDED | own | changes(gpu) | ({"Name": ["NVIDIA H200 MIG 3g.71gb"]} if part else {})
        answer = answers.get(key, NOT_SUPPORTED)
        if answer == "hang":
            time.sleep(600)
        if name == "FieldValues":
            for field in outputs[0]:
                value = answers.get(f"Field {field.fieldId} {field.scopeId}", NOT_SUPPORTED)
                field.nvmlReturn, (field.valueType, field.value.ullVal) = (
                    (0, value) if value != NOT_SUPPORTED else (3, (0, 0))
                )
            return 0
        if name == "MigDeviceHandleByIndex":
            point(outputs[0], gpu, int(inputs[0]) + 1)
            return 0 if int(inputs[0]) < answers.get("slices", 0) else NOT_FOUND
        if name == "RegisterEvents" and answer == []:
            self.listening.append(gpu)
        if name.endswith(("RunningProcesses", "RetiredPages")) and isinstance(answer, list):
            return self.give_many(answer, *outputs)
        return self.give(answer, outputs)

    def give(self, answer, outputs):
        if isinstance(answer, int):
            return answer
        for output, value in zip(outputs, answer, strict=True):
            nvml_calls.write(output, value)
        return 0

    def give_many(self, answer, count, array=None):
        """The first call asks only how many there are."""
        count.value, *items = answer
        if array is None:
            return TOO_SMALL if count.value else 0
        for output, item in zip(array, items, strict=False):
            nvml_calls.write(output, item)
        return 0

    def next_event(self, event):
        for gpu in self.listening:
            for code in set(changes(gpu).get("xids", ())) - {code for told, code in self.told if told == gpu}:
                self.told.add((gpu, code))
                point(event, gpu)  # The device is the first field.
                event.eventType, event.eventData = 8, code
                return 0
        return TIMEOUT
