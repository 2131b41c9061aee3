"""Lets the workloads run quickly on a machine that has no GPU.

With TEST_GPUS, the GPUs of NVML's stand-in compute on the CPU, through torch or the CUDA driver's stand-in.
TEST_SMALL_MODEL puts a small model in ResNet50's place. Its value is the seconds that a forward pass is to sleep.
TEST_LAYER_SECONDS is the same for a layer of the language model.
"""

import os
import time
from pathlib import Path

from gpu_probe import _checks
from gpu_probe._platform import cuda_driver, imports


def small_model():
    from torch import nn

    layers = nn.Conv2d(3, 8, 4, stride=4), nn.BatchNorm2d(8), nn.Tanh(), nn.Flatten(), nn.Linear(512, 10)
    model = nn.Sequential(*layers)
    model.register_forward_hook(lambda *_: time.sleep(float(os.environ["TEST_SMALL_MODEL"])))
    return model


def install(task):
    check = _checks.find(task.check, task.config)
    if "TEST_GPUS" in os.environ:
        cuda_driver.LIBRARY = str(Path(__file__).parents[1] / "cuda/build/libcuda.so.1")
    if "TEST_GPUS" in os.environ and _checks.needs_torch(check) and (check.runs_on_each_gpu or check.stage != "node"):
        imports.import_without_gc("gpu_probe._checks.workloads.group")
        from gpu_probe._checks.workloads import devices, group

        devices.open_device = group.open_device = lambda kind, *where: devices.torch.device("cpu")
    if "TEST_LAYER_SECONDS" in os.environ and check.name == "llm":
        from gpu_probe._checks.training.llm.workloads import decoder

        swiglu = decoder._swiglu
        decoder._swiglu = lambda *inputs: time.sleep(float(os.environ["TEST_LAYER_SECONDS"])) or swiglu(*inputs)
    elif "TEST_SMALL_MODEL" in os.environ and check.stage == "train" and check.name != "llm":
        imports.import_without_gc("gpu_probe._checks.training.workloads.resnet")
        from gpu_probe._checks.training.workloads import resnet

        resnet.network = small_model
