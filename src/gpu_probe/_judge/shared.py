"""Rules for what several nodes have in common, although each of them seems to have it alone."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from gpu_probe._checks import CHECKS, inventory
from gpu_probe._checks.causes import ECC_UNCORRECTABLE, NVLINK_UNCORRECTABLE
from gpu_probe._codes import Code
from gpu_probe._conclusions import Machine
from gpu_probe._limits import is_most
from gpu_probe._records import Finding, Stage

_SAME_UUID = Code(
    "inventory.uuid-repeated",
    "One GPU UUID appears more than once, so not all of these GPUs were really tested.",
    "Check that each node name stands for a machine of its own, and that no records were copied. Then run again.",
)
_FIND_THE_SOURCE = (
    "Read these nodes' kernel logs for the first Xid or SXid, and check the NVLink switches. Then test each node alone."
)


def with_suspects(findings: Sequence[Finding], nodes: int, ranks: int) -> list[Finding]:
    """Folds a CUDA error that many nodes report alike into one finding, which has them as suspects.

    An uncorrectable NVLink error reaches every rank that was using the link, and so does not show its source.
    """
    alike = defaultdict(list)
    for finding in findings:
        if finding.status == "fail" and finding.code in (ECC_UNCORRECTABLE.name, NVLINK_UNCORRECTABLE.name):
            alike[finding.code, finding.check].append(finding)
    folded = {key: one for key, same in alike.items() if (one := _folded(same, nodes, ranks))}
    if not folded:
        return list(findings)
    return [*(f for f in findings if f.status != "fail" or (f.code, f.check) not in folded), *folded.values()]


def _folded(same: Sequence[Finding], nodes: int, ranks: int) -> Finding | None:
    first, reporting = same[0], tuple(dict.fromkeys(node for finding in same for node in finding.named))
    together = CHECKS[first.check].meets_other_nodes or CHECKS[first.check].scope == "rank"
    if first.code == NVLINK_UNCORRECTABLE.name:
        has_spread = together or is_most(len(reporting), nodes)
    else:
        has_spread = together and is_most(len(same), ranks)
    if len(reporting) < 2 or not has_spread:
        return None
    message = f"{len(same):,} ranks on {len(reporting):,} nodes report the same error. {first.message}"
    return replace(first, message=message, action=_FIND_THE_SOURCE, node=None, gpu=None, rank=None, suspects=reporting)


def repeated_uuids(machines: Iterable[Machine], stage: Stage) -> Iterator[Finding]:
    owners, alike = defaultdict(list), defaultdict(list)
    for machine in machines:
        for gpu in machine.gpus:
            owners[gpu.uuid].append(machine.node)
    for uuid, nodes in owners.items():
        if uuid and len(nodes) > 1:
            alike[tuple(dict.fromkeys(nodes))].append(uuid)
    for suspects, uuids in alike.items():
        message = f"{uuids[0]} appears {len(owners[uuids[0]]):,} times" + f", as do {len(uuids) - 1} more" * (
            len(uuids) > 1
        )
        yield _SAME_UUID("error", f"{message}.", check=inventory.CHECK.name, stage=stage, suspects=suspects)
