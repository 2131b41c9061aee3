"""Python runs this at start-up. It hands the tests' faults and stand-ins to gpu-probe's fault hook."""

import importlib.util
import os

if {"TEST_FAULT", "TEST_SMALL_MODEL"} & os.environ.keys() and importlib.util.find_spec("gpu_probe"):
    import injected_faults
    import torch_stand_ins

    from gpu_probe._checks.workloads import fault_hook

    def before_check(task):
        torch_stand_ins.install(task)
        injected_faults.arm(task)

    fault_hook.before_check = before_check
    injected_faults.at_start_up()
