"""Turns the votes that ranks have lost into findings. One GPU is blamed only if its wrong bits are its own."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from gpu_probe._checks.training.llm.readings import Dissent
from gpu_probe._checks.training.llm.summary import RankRun
from gpu_probe._model.codes import RETEST, Code, with_limit
from gpu_probe._model.comparisons import Rank
from gpu_probe._model.part_names import name_ranks
from gpu_probe._model.records import Finding, Status
from gpu_probe._rules.outcomes import blamed_on_software
from gpu_probe._rules.votes import is_most

_COLLECTIVES = ("all-gather", "gradient-reduction")
_CHECK_LINKS = "Exclude the node. Run `gpu-probe fabric --level deep` on it, and read its NVLink and NIC error counts."

AGREES = Code("llm.agrees", "In every training step, the GPU's bits were those of the other GPUs.")
REPEATS = Code("llm.repeats", "No other GPU could vote with this one. The steps that it repeated gave the same bits.")
_LASTING = Code(
    "llm.lasting-fault",
    "A GPU gives wrong bits in a training step, also when it tries again (silent data corruption).",
    RETEST,
    not_cleared_with=(REPEATS,),
)
PASSING = Code(
    "llm.passing-fault",
    "A GPU gave wrong bits in a training step, and right bits in another try (silent data corruption).",
    "Exclude the node and test it with --level deep. Such a fault is rare, so a short test that passes proves little.",
)
_REPLICA_DIFFERS = Code(
    "llm.replica-differs",
    "After a step, a rank's weights differ from the other replicas'.",
    RETEST,
    not_cleared_with=(REPEATS,),
)
_SHARED = Code(
    "llm.shared-fault",
    "Several ranks have the same wrong bits, so the cause is a sender, a link or something else that they share.",
    "Run `gpu-probe fabric --level deep` on these nodes, and compare their drivers and libraries with the others'.",
    not_cleared_with=(REPEATS,),
)
_WRONG_AVERAGE = Code(
    "llm.wrong-average",
    "The reduction of the gradients gave wrong values. A link, or any GPU that took part, can be the cause.",
    "Run `gpu-probe fabric --level deep` on these nodes, and read their NVLink and NIC error counts.",
    not_cleared_with=(REPEATS,),
)
_TIE = Code(
    "llm.tie",
    "Ranks give different bits in a training step, and there is no majority.",
    "Train on these nodes again together with more GPUs of the same model, so that a majority can decide.",
    not_cleared_with=(REPEATS,),
)
_NOT_REPEATABLE = Code(
    "llm.not-repeatable",
    "No rank of a vote could repeat its own result, so the software may not be deterministic.",
    "Try another build of torch. If other GPUs repeat their results with this build, exclude the node.",
)
_MIXED = Code(
    "llm.mixed-replicas",
    "Replicas with different hardware or software have different weights after a step.",
    "Use nodes of one type, with the same image, in a job.",
)

_Dissenters = Sequence[tuple[Rank[RankRun], Dissent]]


def judge(ranks: Sequence[Rank[RankRun]]) -> Iterator[Finding]:
    together, alone = defaultdict(list), []
    for rank in ranks:
        if not (dissent := rank.summary.dissent):
            continue
        if code := _code_of_a_group(dissent):
            together[code, dissent.step, dissent.operator].append((rank, dissent))
        else:
            alone.append((rank, dissent))
    yield from (_of_a_group(code, dissenters) for (code, *_), dissenters in together.items())
    in_operator = Counter(dissent.operator for _, dissent in alone if dissent.operator not in _COLLECTIVES)
    for rank, dissent in alone:
        finding = rank.attribute(_of_one_gpu(dissent))
        world = rank.summary.plan.world if rank.summary.plan else len(ranks)
        yield blamed_on_software(finding) if is_most(in_operator[dissent.operator], world) else finding


def _code_of_a_group(dissent: Dissent) -> Code | None:
    """Returns None if the dissent is the rank's own fault."""
    if dissent.is_odd_kind:
        return _MIXED
    if dissent.subject in ("shard", "average"):  # A rank sends its own shard, but it only receives the average.
        return _WRONG_AVERAGE if dissent.subject == "average" else None
    if dissent.is_decided:
        return _SHARED if dissent.alike else None
    if dissent.is_steady:
        return _TIE
    # A lone GPU has repeated its first step, so its software can.
    return None if dissent.voters == 1 and dissent.step > 1 else _NOT_REPEATABLE


def _where(dissent: Dissent) -> str:
    return f"in step {dissent.step:,}, first in the operator {dissent.operator}, in {dissent.place}"


def _of_a_group(code: Code, dissenters: _Dissenters) -> Finding:
    (first, dissent), nodes = dissenters[0], tuple(dict.fromkeys(rank.node for rank, _ in dissenters))
    who = name_ranks(rank.number or 0 for rank, _ in dissenters)
    message = f"{code.meaning} This concerns {who}, {_where(dissent)}."
    status: Status = "error" if code in (_MIXED, _NOT_REPEATABLE) else "fail"
    finding, plan = code(status, message, parts=(f"operator:{dissent.operator}",)), first.summary.plan
    is_within_a_node = code is _WRONG_AVERAGE and plan and plan.world == plan.shards
    return replace(finding, node=first.node) if is_within_a_node else replace(finding, suspects=nodes)


def _of_one_gpu(dissent: Dissent) -> Finding:
    others = f"{dissent.agreeing:,} other rank{'s' * (dissent.agreeing != 1)}"
    if dissent.subject == "shard":
        source, difference = "its own data", "Its own shard of the weights was changed on the way"
    elif dissent.agreeing:
        source, difference = "the other ranks", f"Its bits differ from those of {others}"
    else:
        source, difference = "its own repeats", "Its repeats of the same work give different bits"
    if dissent.subject == "replica":
        code, again = _REPLICA_DIFFERS, "Its weights no longer equal the other replicas'."
    elif dissent.wrong_tries > 1:
        code, again = _LASTING, f"{dissent.wrong_tries} of {dissent.tries} tries were wrong, so the fault lasts."
    else:
        code, again = PASSING, f"Only one of {dissent.tries} tries was wrong, so it is a passing fault."
    finding = code("fail", f"{difference} {_where(dissent)}. {again}", parts=(f"operator:{dissent.operator}",))
    if dissent.operator in _COLLECTIVES:
        finding = replace(finding, action=_CHECK_LINKS)
    return with_limit(finding, dissent.wrong_tries, "wrong tries", 0, source)
