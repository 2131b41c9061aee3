"""Holds each speed against its expected figure, and against the median of its peers."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from gpu_probe._model.check import Check, GpuCheck, TrainingCheck
from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.comparisons import Cause, Reference, Speed, Speeds
from gpu_probe._model.config import Config
from gpu_probe._model.records import Finding, Gpu, Manifest, Stage, Status
from gpu_probe._model.task import Evidence
from gpu_probe._rules import validity
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.outcomes import disturbed
from gpu_probe._rules.votes import FEWEST_PEERS

_PEER_WARN, _PEER_FAIL = 0.95, 0.9
_FAR_UNDER_THE_FASTEST = 0.85
_MARGIN = 0.05

_OK = Code("speed.ok", "A speed reaches its reference.")
_LOW = Code("speed.low", "A speed is under its reference: the table's figure, the site's floor or the peers.", RETEST)
_NOT_JUDGED = Code("speed.not-judged", "A speed was measured, but has no reference to be compared with.")
_FALLBACK = Code(
    "speed.software-fallback",
    "A speed is low because the software took a slower way.",
    "Fix the setting that the finding names.",
)
_MAJORITY_LOW = Code(
    "speed.majority-low",
    "Most peers are far slower than three or more others, so their median is no reference.",
    "Look for what the slow ones share: power, cooling, firmware or settings. To accept it, set a floor in [limits].",
)
_OTHER_HOST = Code(
    "speed.low-on-other-host",
    "A speed that depends on the host is low, but the only peers have another mainboard or CPU.",
    "Test it with two more nodes of its own model. If the host is built so, set a floor in [limits].",
)


class Timed(msgspec.Struct, frozen=True, gc=False):
    """A speed, and whose it is."""

    terms: Speed
    """Without the fields below, so that a fleet's GPUs share one, and what follows from it is worked out once."""
    figure: float
    values: Sequence[float]
    causes: Sequence[Cause]
    times: Sequence[str]
    gpu: Gpu | None
    node: str | None
    rank: int | None
    is_done: bool
    impossible: tuple[float, ...] = ()
    """Measurements that cannot be true. They are not among `values`, which may then be empty."""

    @classmethod
    def of(
        cls, speed: Speed, gpu: Gpu | None = None, node: str | None = None, rank: int | None = None, done: bool = True
    ) -> "Timed":
        impossible = tuple(value for value in speed.values if not validity.is_possible(value, speed.ceiling))
        if impossible:
            speed = _without(speed, impossible)
        terms = replace(speed, values=(), causes=(), times=(), gpu=None, confounders=tuple(speed.confounders))
        values, causes, times = tuple(speed.values), tuple(speed.causes), tuple(speed.times)
        figure = values[_counted(values, terms) if len(values) > 1 else 0] if values else 0
        return cls(terms, figure, values, causes, times, speed.gpu or gpu, node, rank, done, impossible)


def _without(speed: Speed, impossible: Sequence[float]) -> Speed:
    kept, fields = [value not in impossible for value in speed.values], ("values", "causes", "confounders", "times")
    return replace(speed, **{name: tuple(itertools.compress(getattr(speed, name), kept)) for name in fields})


def timed(check: Check[Any], records: NodeRecords, local_rank: int | None, evidence: Evidence[Any]) -> list[Timed]:
    gpu = records.gpu(local_rank) if isinstance(check, GpuCheck | TrainingCheck) else None
    whose = gpu, records.node, records.rank(check, local_rank), records.is_done(check, local_rank)
    return [Timed.of(speed, *whose) for speed in rule.of(evidence)] if (rule := check.rule(Speeds)) else []


def untimed(manifest: Manifest, check: Check[Any], records: NodeRecords, local_rank: int | None) -> Iterator[Finding]:
    """For a slot with no speed: an error, if it should have one."""
    if records.is_done(check, local_rank) and isinstance(check, GpuCheck) and not manifest.config.rehearsal:
        gpu = records.gpu(local_rank)
        yield validity.MISSING("error", "No speed is recorded.", check=check.name, node=records.node, gpu=gpu)


def is_in_doubt(manifest: Manifest, check: Check[Any], records: NodeRecords) -> bool:
    """Whether a GPU's last figure is low enough that it, or its peers on other nodes, could get it blamed."""
    found = [each for pair in records.each_evidence(manifest, check) for each in timed(check, records, *pair)]
    found = [each for each in found if each.values]
    peers = _peer_references(found)
    for each in found:
        own = each.terms.reference
        # With no figure that healthy GPUs come close to, a node cannot tell how it will stand among the others.
        blind = len(manifest.nodes) > 1 and len(each.values) == 1 and not (own and own.is_measured)
        references = filter(None, (own, *peers[each.terms]))
        lines = [reference.value * _PEER_WARN if reference.is_measured else reference.warn for reference in references]
        if not manifest.config.rehearsal and (blind or each.values[-1] < max(lines, default=0)):
            return True
    return False


def judge_speeds(
    config: Config, check: Check[Any], stage: Stage | None, found: Sequence[Timed], strangers: Set[str] = frozenset()
) -> Iterator[Finding]:
    """`found` are of one class of hardware. `strangers` are in it although they are of another machine model."""
    for each in (each for each in found if each.impossible):
        finding = validity.impossible_speed(each.terms.name, each.impossible[0], each.terms.unit)
        yield replace(finding, check=check.name, stage=stage, node=each.node, gpu=each.gpu, rank=each.rank)
    found, scales = [each for each in found if each.values], {}
    for terms, peers in _peer_references(found).items():
        if peers or not terms.has_own_floor:  # Else there is nothing to add to what its check says.
            references = [] if config.rehearsal or terms.unjudged else [*filter(None, (terms.reference, *peers))]
            line = max(
                (max(reference.warn, reference.fail or reference.warn) for reference in references), default=-math.inf
            )
            scales[terms] = (
                references,
                line,
                replace(_unless_low(terms, references, config), check=check.name, stage=stage),
            )
    for each in found:
        if not (scale := scales.get(terms := each.terms)):
            continue
        (references, line, finding), value = scale, each.figure
        if value < line:
            finding = _low(
                each, _for_a_stranger(terms, references) if each.node in strangers else references, finding, config
            )
        # A check that broke off can fail a GPU, but not pass it.
        if finding.status != "pass" or (each.is_done and not each.impossible):
            message = f"{terms.name} at {rounded(value)} {terms.unit}{finding.message}"
            yield replace(finding, message=message, value=value, node=each.node, gpu=each.gpu, rank=each.rank)


def _counted(values: Sequence[float], terms: Speed) -> int:
    """Which measurement stands for all: the lowest that another bears out."""
    every = range(len(values))
    fair = [at for at in every if not terms.confounders[at]] if any(terms.confounders) else every
    return sorted(fair if len(fair) > 1 else every, key=values.__getitem__)[:2][-1]


def _confounder(terms: Speed) -> str:
    """None is needed where two measurements were undisturbed."""
    return max(terms.confounders, default="") if terms.confounders.count("") < 2 else ""


def _peer_references(found: Sequence[Timed]) -> dict[Speed, list[Reference]]:
    """By terms. GPUs that are set alike are each other's peers. One or two that are set otherwise go with the most."""
    figures = defaultdict(list)
    for each in found:
        figures[each.terms].append(each.figure)
    fair = Counter[object]()
    for terms, own in figures.items():
        fair[terms.name, terms.peers] += 0 if _confounder(terms) else len(own)
    groups: dict[object, dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    for terms, own in figures.items():
        if terms.peers is not None and (not _confounder(terms) or fair[terms.name, terms.peers] < FEWEST_PEERS):
            groups[terms.name, terms.peers][terms.settings] += own
    among = {}
    for key, by_settings in groups.items():
        few = [value for values in by_settings.values() if len(values) < FEWEST_PEERS for value in values]
        most = max(by_settings.values(), key=len)
        for settings, values in by_settings.items():
            peers = values if len(values) >= FEWEST_PEERS else most if len(most) >= FEWEST_PEERS else few
            if len(peers) >= FEWEST_PEERS:
                among[key, settings] = _Peers.of(peers)
    return {
        terms: group.references(terms) if (group := among.get(((terms.name, terms.peers), terms.settings))) else []
        for terms in figures
    }


class _Peers(NamedTuple):
    number: int
    median: float
    fastest: list[float]
    """Those for which the median would be a failing figure."""

    @classmethod
    def of(cls, figures: Sequence[float]) -> "_Peers":
        median = statistics.median(figures)
        return cls(len(figures), median, [figure for figure in figures if median < _PEER_FAIL * figure])

    def references(self, terms: Speed) -> list[Reference]:
        median, own = self.median, terms.reference
        reference = Reference(median, f"the median of {self.number:,} peers", _PEER_WARN * median)
        if not terms.peers_can_fail:
            return [reference]
        reference = replace(reference, fail=_PEER_FAIL * median)
        # Where the table or the site says that the median is healthy, the fastest are merely fast.
        accepted = (
            own.value * (_PEER_WARN if own.is_measured else 1) if own and (own.is_measured or own.is_floor) else None
        )
        if len(self.fastest) < FEWEST_PEERS or terms.has_own_floor or median >= (accepted or math.inf):
            return [reference]
        top, source = statistics.median(self.fastest), f"the {len(self.fastest):,} fastest of {self.number:,} peers"
        return [reference, Reference(top, source, _PEER_FAIL * top, _FAR_UNDER_THE_FASTEST * top, doubt=_MAJORITY_LOW)]


def _for_a_stranger(terms: Speed, references: Sequence[Reference]) -> list[Reference]:
    """Peers in other hosts cannot fail it, and give way to a floor that the site has set."""
    if terms.has_own_floor or (terms.reference and terms.reference.is_floor):
        return [reference for reference in references if reference is terms.reference]
    return [
        reference if reference is terms.reference else replace(reference, doubt=_OTHER_HOST) for reference in references
    ]


def _unless_low(terms: Speed, references: Sequence[Reference], config: Config) -> Finding:
    """Its message, like `_low`'s, follows the figure."""
    finding = _NOT_JUDGED("skip", speed=terms.name, unit=terms.unit)
    if not references:
        why = "in a rehearsal" if config.rehearsal else terms.unjudged or "with no known figure and too few peers"
        return replace(finding, message=f"; not judged {why}.")
    finding = replace(
        finding, status="pass", code=_OK.name, message=f"; {_expected(references[0])} ({references[0].source})."
    )
    return _held_to(finding, references[0], references[0].warn)


def _low(timed: Timed, references: Sequence[Reference], finding: Finding, config: Config) -> Finding:
    terms, value = timed.terms, timed.figure
    failed = [(reference, reference.fail) for reference in references if reference.fail and value < reference.fail]
    if not (missed := failed or [(reference, reference.warn) for reference in references if value < reference.warn]):
        return finding
    reference, limit = min(missed, key=lambda pair: bool(pair[0].doubt))
    finding = _held_to(replace(finding, status="fail" if failed else "warn", code=_LOW.name), reference, limit)
    under = f", {1 - value / reference.value:.0%} slow; {_expected(reference)}"
    softened: Status = "error" if failed else "warn"
    if confounder := _confounder(terms):
        return disturbed(replace(finding, message=f"{under}."), confounder, config)
    if terms.fallback:
        why, action = terms.fallback
        return replace(finding, status=softened, code=_FALLBACK.name, message=f"{under}. {why}", action=action)
    if doubt := reference.doubt:
        message = f"{under}. {doubt.meaning}"
        return replace(finding, status=softened, code=doubt.name, message=message, action=doubt.action)
    cause, action, code = timed.causes[_counted(timed.values, terms)] if timed.causes else Cause("", terms.action)
    onset = next(position for position, each in enumerate(timed.values) if each < limit)
    since = f" It first slowed {timed.times[onset]}." if onset and timed.times else ""
    if failed and len(timed.values) < 2 and value >= limit - _MARGIN * reference.value:
        finding, action = replace(finding, status="warn"), "It is near the limit, and was measured once: run again."
    elif not failed:
        first = "Compare it with others of its kind" if reference == terms.reference else "Test it again"
        action = f"{first}. If it stays slow: {action[0].lower()}{action[1:]}"
    return replace(finding, message=f"{under}.{since} {cause}".rstrip(), action=action, code=code or _LOW.name)


def _expected(reference: Reference) -> str:
    return f"{'at least' if reference.is_floor else 'expected'} {rounded(reference.value)}"


def _held_to(finding: Finding, reference: Reference, limit: float) -> Finding:
    return replace(finding, expected=round(reference.value, 2), limit=round(limit, 2), source=reference.source)


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
