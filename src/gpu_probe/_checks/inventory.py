"""The GPUs that should be here are here, and answer. Every stage starts with this, to learn what to test."""

from collections.abc import Iterator

import msgspec

from gpu_probe._checks.causes import from_error
from gpu_probe._checks.spec import Check, Evidence, Task
from gpu_probe._errors import NotApplicable
from gpu_probe._records import Finding
from gpu_probe._system import nvml, slurm

_GET_A_GPU = "Ask for GPUs (srun --gpus-per-node, docker --gpus all), or rehearse with --device cpu."
_COMPARE = "Compare `nvidia-smi -L` on the host and in the job. If the host lacks the GPU too, have the node serviced."


class Inventory(msgspec.Struct, frozen=True):
    survey: nvml.Survey
    granted: int | None = None


def measure(task: Task) -> Iterator[Inventory]:
    if task.config.rehearsal:
        raise NotApplicable("a rehearsal uses no NVIDIA GPU")
    yield Inventory(nvml.survey(), slurm.granted_gpus())


def judge(evidence: Evidence[Inventory]) -> Iterator[Finding]:
    survey = evidence.readings[0].survey
    if not survey.gpus and not survey.silent:
        yield from_error(f"No NVIDIA GPU can be used: {_why_none(survey)}.", _GET_A_GPU)
        return
    for silent in survey.silent:
        if silent.lost:
            action = "Exclude and reboot the node. If the GPU is lost again, have it serviced."
            yield Finding("fail", f"The driver has lost the GPU ({silent.error}).", action, gpu=silent.gpu)
        else:
            yield Finding("error", f"The GPU does not answer NVML ({silent.error}).", _COMPARE, gpu=silent.gpu)

    found = len(survey.gpus) + len(survey.silent)
    granted = evidence.granted_gpus or evidence.readings[0].granted
    expected, source = (granted, "Slurm's grant") if granted else (evidence.config.gpus_per_node, "gpus_per_node")
    counted = {"value": found, "unit": "GPUs", "limit": expected, "source": source if expected else None}
    if expected and found < expected:
        finding = Finding("error", f"Only {found} of {expected} GPUs can be seen.", _COMPARE)
    elif survey.unmatched:
        finding = Finding("error", f"CUDA_VISIBLE_DEVICES names no GPU with {','.join(survey.unmatched)}.", _COMPARE)
    elif not survey.silent:
        models = " and ".join(sorted({str(gpu.name) for gpu in survey.gpus}))
        others = f", of {survey.total} on the node" if survey.total != found else ""
        finding = Finding("pass", f"{found} x {models}{others}, driver {survey.driver}.")
    else:
        return
    yield msgspec.structs.replace(finding, **counted)


def _why_none(survey: nvml.Survey) -> str:
    if survey.error:
        return f"the driver does not answer ({survey.error})"
    if not survey.total or survey.selection is None:
        return "the driver shows none to this process"
    return f"CUDA_VISIBLE_DEVICES={survey.selection!r} selects none of the {survey.total} here"


CHECK = Check(
    name="inventory",
    proves="Every expected GPU is there and answers the driver.",
    level="passive",
    scope="node",
    reading=Inventory,
    measure=measure,
    judge=judge,
    loads_gpus=False,
)
