"""When one rank fails, all fail. This keeps the victims from being named with the culprit."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpu_probe._checks.spec import HELD_UP
from gpu_probe._codes import Code
from gpu_probe._records import Finding, Outcome

_STALLED = Code(
    "train.stalled",
    "Training stopped, and the records do not show which rank is the cause.",
    "Read the train logs in the run folder, check that the nodes reach each other, and train on fewer nodes.",
)


def is_stranded(outcome: Outcome) -> bool:
    """Whether the rank shows only that it lost, or waited for, some other rank."""
    return outcome.cause == "peer-lost" or outcome.state in ("timeout", "cancelled")


def judge_stranded(stranded: Sequence[Outcome], cause_known: bool) -> Iterator[Finding]:
    if not stranded:
        return
    nodes = tuple(dict.fromkeys(outcome.node for outcome in stranded))
    first = next((outcome for outcome in stranded if outcome.state != "cancelled"), stranded[0])
    for node, check in dict.fromkeys((outcome.node, outcome.check) for outcome in stranded):
        if cause_known or check != first.check:
            yield HELD_UP("skip", check=check, node=node)
    if not cause_known:
        message = f"Training stopped, and the records do not show which rank is the cause: {first.description}."
        finding = _STALLED("error", message, check=first.check)
        yield replace(finding, node=nodes[0]) if len(nodes) == 1 else replace(finding, suspects=nodes)
