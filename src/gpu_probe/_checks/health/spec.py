"""Compares each node with what was ordered. Peers cannot show a mistake that all nodes share."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from gpu_probe._checks.health import delivered, drift
from gpu_probe._checks.health.delivered import CRITERIA, Value
from gpu_probe._checks.health.drift import Traits
from gpu_probe._model.check import NodeCheck
from gpu_probe._model.codes import Code
from gpu_probe._model.comparisons import FromOtherChecks
from gpu_probe._model.records import Finding
from gpu_probe._model.task import Evidence

_OF_GPUS = ("gpu_model", "gpu_count", "gpu_memory_gib", "pcie_generation", "driver", "vbios", "cuda")

_MET = Code("spec.met", "The node has what the spec asks for.")
# Each key has its own code, so that a waiver for an old firmware does not also hide missing RAM.
_DIFFERS = {
    key: Code(
        f"spec.wrong-{key.removesuffix('_gib').replace('_', '-')}",
        f"The node's {criterion.label} is not what the spec asks for.",
        "Have the node brought in line with the order. If the order has changed, correct [spec].",
    )
    for key, criterion in CRITERIA.items()
}
_UNREADABLE = Code(
    "spec.unreadable",
    "A value that the spec asks for could not be read.",
    "Check that the part is there, and that the job or its container can see it. For a stored run, run again.",
)
_AMBIGUOUS = Code(
    "spec.ambiguous",
    "The spec may mean this model, but it does not have the model's whole name.",
    'If this model is right, copy its whole name into [spec], or use a pattern such as "H100 *".',
)
_NO_GROUP = Code(
    "spec.no-group",
    "Other nodes have a spec, but this node is in no group that has one.",
    "Add the node to one of the [[groups]], or give all nodes a [spec].",
)
_NONE_GIVEN = Code("spec.none-given", "The config has no [spec] for this node.", gap="not-applicable")
_IN_A_REHEARSAL = Code("spec.rehearsal", "A rehearsal does not compare the GPUs with the spec.", gap="not-applicable")


def judge(evidence: Evidence[Traits]) -> Iterator[Finding]:
    config = evidence.config
    if not (required := {key: wanted for key, wanted in asdict(config.spec).items() if wanted}):
        yield _NO_GROUP("error") if config.has_a_spec else _NONE_GIVEN("skip")
        return
    own = delivered.values(evidence.readings[0], evidence.gpu_inventory, config.spec.nic_model, config.limits.ports)
    if config.rehearsal and required.keys() & _OF_GPUS:
        yield _IN_A_REHEARSAL("skip")
    for key, wanted in required.items():
        if not (config.rehearsal and key in _OF_GPUS):
            finding = _compared(key, own[key], wanted)
            yield replace(finding, parts=(f"spec:{key}",), source=f"spec.{key} = {_written(wanted)}")


def _written(wanted: Any) -> str:
    if isinstance(wanted, tuple):
        return json.dumps(wanted[0] if len(wanted) == 1 else wanted, ensure_ascii=False)
    return f"{wanted:g}"


def _compared(key: str, found: Sequence[Value], wanted: Any) -> Finding:
    criterion = CRITERIA[key]
    known, unit = [value for value in found if value is not None], " GiB" * (criterion.kind == "size")
    has = f"Its {criterion.label} is {' and '.join(map(str, known))}{unit}"
    wrong = [value for value in known if not delivered.meets(criterion, value, wanted)]
    if criterion.kind == "name" and wrong and all(_may_be_meant(str(name), wanted) for name in wrong):
        return _AMBIGUOUS("error", f"{has}, and the spec says {_written(wanted)}.")
    if wrong:
        return _DIFFERS[key]("fail", f"{has}, but the spec asks for {_written(wanted)}{unit}.")
    if len(known) < len(found):
        return _UNREADABLE("error", f"Its {criterion.label} could not be read.")
    return _MET("pass", f"{has}.")


def _may_be_meant(name: str, wanted: Sequence[str]) -> bool:
    return any(delivered.is_partly_named(name, choice) for choice in wanted)


CHECK = NodeCheck(
    name="spec",
    proves="The node's GPUs, CPUs, RAM, NICs and versions are those that the config's [spec] asks for.",
    level="passive",
    reading=Traits,
    measure=drift.measure,
    judge=judge,
    rules=[FromOtherChecks(delivered.from_other_checks)],
)
