"""Compares each speed with its expected value, and with the median of its peers."""

import math
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from msgspec.structs import replace

from gpu_probe._model.check import Check, GpuCheck, TrainingCheck
from gpu_probe._model.codes import RETEST, Code
from gpu_probe._model.comparisons import Cause, Reference, Speed, Speeds
from gpu_probe._model.config import Config
from gpu_probe._model.records import Finding, Manifest, Stage, Status
from gpu_probe._model.task import Evidence
from gpu_probe._rules import host_speeds, peer_speeds, tables, validity
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.outcomes import disturbed
from gpu_probe._rules.peer_speeds import Peers
from gpu_probe._rules.tables.speeds import held_closely
from gpu_probe._rules.timed import Timed, representative_index
from gpu_probe._rules.votes import MIN_PEERS

_FAIL_BELOW_FASTEST = 0.85
_MARGIN = 0.05
_CLOSE = 0.8

_OK = Code("speed.ok", "A speed reaches its reference.")
_LOW = Code("speed.low", "A speed is under its reference: the built-in value, the site's floor or the peers.", RETEST)
_NOT_JUDGED = Code("speed.not-judged", "A speed was measured, but has no reference to be compared with.")
_LOOSELY_JUDGED = Code(
    "speed.loosely-judged",
    "The speed has no close reference and too few peers, so a loss of a quarter would not show.",
    "Test it together with more nodes of the same kind, or set a floor in [limits].",
)
_FALLBACK = Code(
    "speed.software-fallback",
    "A speed is low because the software fell back to a slower path.",
    "Fix the setting that the finding names.",
)
_MAJORITY_LOW = Code(
    "speed.majority-low",
    "Most peers are far slower than some others, so their median cannot be the reference.",
    "Look for what the slow GPUs share: power, cooling, firmware or settings. To accept it, set a floor in [limits].",
)
_SLOW_SLOT = Code(
    "speed.low-in-same-slot",
    "The GPU in this slot is slow on nearly all nodes, so the mainboard's design or settings are the likely cause.",
    "Compare the slot's PCIe switch, NUMA node and BIOS settings with the other slots. If this is by design, waive it.",
)
_OTHER_HOST = Code(
    "speed.low-on-other-host",
    "A speed that depends on the host is low, but the only peers have another mainboard or CPU.",
    "Test it with two more nodes of the same model. If this is normal for the host, set a floor in [limits].",
)


def timed(check: Check[Any], records: NodeRecords, local_rank: int | None, evidence: Evidence[Any]) -> list[Timed]:
    gpu = records.gpu(local_rank) if isinstance(check, GpuCheck | TrainingCheck) else None
    origin = gpu, records.node, records.rank(check, local_rank), records.is_done(check, local_rank)
    measured, limits = rule.of(evidence) if (rule := check.rule(Speeds)) else (), evidence.config.limits
    if limits.min_percent_of_reference:
        measured = (replace(speed, reference=held_closely(speed.reference, limits)) for speed in measured)
    return [Timed.of(speed, *origin) for speed in measured]


def untimed(manifest: Manifest, check: Check[Any], records: NodeRecords, local_rank: int | None) -> Iterator[Finding]:
    """Yields an error for a local rank that has no speed, if it should have one."""
    if records.is_done(check, local_rank) and isinstance(check, GpuCheck) and not manifest.config.rehearsal:
        gpu = records.gpu(local_rank)
        yield validity.MISSING("error", "No speed is recorded.", check=check.name, node=records.node, gpu=gpu)


def needs_remeasuring(manifest: Manifest, check: Check[Any], records: NodeRecords) -> bool:
    """Returns whether a GPU's last speed could get it blamed, against its reference or its peers on other nodes."""
    measurements = [
        entry for pair in records.evidence_by_rank(manifest, check) for entry in timed(check, records, *pair)
    ]
    measurements = [entry for entry in measurements if entry.values]
    peers = _peer_references(measurements)
    for entry in measurements:
        expected = entry.terms.reference
        # Without a measured reference, a node cannot know how it will compare with the other nodes.
        lacks_reference = len(manifest.nodes) > 1 and len(entry.values) == 1 and not (expected and expected.is_measured)
        references = filter(None, (expected, *peers[entry.terms]))
        thresholds = [ref.value * peer_speeds.WARN if ref.is_measured else ref.warn for ref in references]
        if not manifest.config.rehearsal and (lacks_reference or entry.values[-1] < max(thresholds, default=0)):
            return True
    return False


def judge_speeds(
    config: Config,
    check: Check[Any],
    stage: Stage | None,
    measurements: Sequence[Timed],
    other_hosts: Mapping[str, str] = MappingProxyType({}),
) -> Iterator[Finding]:
    """Judges the speeds of one hardware class. `other_hosts` holds the machine model of nodes that have a rare one."""
    for entry in (entry for entry in measurements if entry.impossible):
        finding = validity.impossible_speed(entry.terms.name, entry.impossible[0], entry.terms.unit)
        yield replace(finding, check=check.name, stage=stage, node=entry.node, gpu=entry.gpu, rank=entry.rank)
    measurements, scales = host_speeds.apart_by_host([entry for entry in measurements if entry.values], other_hosts), {}
    rule, loosely_judged = check.rule(Speeds), set()
    for terms, peers in _peer_references(measurements, bool(rule and rule.is_steady)).items():
        if peers or not terms.has_own_floor:  # Otherwise the check has already judged the speed.
            references = [] if config.rehearsal or terms.unjudged else [*filter(None, (terms.reference, *peers))]
            threshold = max(
                (max(reference.warn, reference.fail or reference.warn) for reference in references), default=-math.inf
            )
            if references and stage and not peers and not _is_close(references[0]):
                loosely_judged.add(terms)
            scales[terms] = (
                references,
                threshold,
                replace(_default_finding(terms, references, config), check=check.name, stage=stage),
            )
    slow_slots = host_speeds.slow_slots(measurements)
    for entry in measurements:
        if not (scale := scales.get(terms := entry.terms)):
            continue
        (references, threshold, finding), value = scale, entry.figure
        if value < threshold:
            finding = _low(
                entry,
                _for_other_host(terms, references)
                if entry.node in other_hosts and terms.depends_on_host
                else references,
                finding,
                config,
            )
            if finding.status == "fail" and (terms.name, entry.gpu and entry.gpu.pci_address) in slow_slots:
                finding = _in_a_slow_slot(finding, terms)
        # A check that did not finish can fail a GPU, but cannot pass it.
        if finding.status != "pass" or (entry.is_done and not entry.impossible):
            message = sys.intern(f"{terms.name} at {rounded(value)} {terms.unit}{finding.message}")
            yield replace(finding, message=message, value=value, node=entry.node, gpu=entry.gpu, rank=entry.rank)
        if loosely_judged and finding.status == "pass" and terms in loosely_judged:
            yield _LOOSELY_JUDGED("skip", check=check.name, stage=stage, node=entry.node, gpu=entry.gpu)


def _in_a_slow_slot(failure: Finding, terms: Speed) -> Finding:
    if terms.reference and terms.reference.is_floor and failure.limit == round(terms.reference.warn, 2):
        return failure
    message = f"{failure.message} {_SLOW_SLOT.meaning}"
    return replace(failure, status="warn", code=_SLOW_SLOT.name, message=message, action=_SLOW_SLOT.action)


def _is_close(reference: Reference) -> bool:
    return reference.warn >= _CLOSE * reference.value


def _confounder(terms: Speed) -> str:
    """Returns what may have disturbed the speed, or "" if at least two measurements were undisturbed."""
    return max(terms.confounders, default="") if terms.confounders.count("") < 2 else ""


def _peer_references(measurements: Sequence[Timed], is_steady: bool = False) -> dict[Speed, list[Reference]]:
    """Returns each speed's peer references. Peers have equal settings. One or two odd GPUs join the largest group."""
    figures = defaultdict(list)
    for entry in measurements:
        figures[entry.terms].append(entry.figure)
    undisturbed = Counter[object]()
    for terms, speed_figures in figures.items():
        undisturbed[terms.name, terms.peers] += 0 if _confounder(terms) else len(speed_figures)
    groups: dict[object, dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    for terms, speed_figures in figures.items():
        if terms.peers is not None and (not _confounder(terms) or undisturbed[terms.name, terms.peers] < MIN_PEERS):
            groups[terms.name, terms.peers][terms.settings] += speed_figures
    by_group = {}
    for key, by_settings in groups.items():
        few = [value for values in by_settings.values() if len(values) < MIN_PEERS for value in values]
        largest = max(by_settings.values(), key=len)
        for settings, values in by_settings.items():
            peers = values if len(values) >= MIN_PEERS else largest if len(largest) >= MIN_PEERS else few
            if len(peers) >= MIN_PEERS:
                by_group[key, settings] = Peers.of(peers)
    return {
        terms: _references_of(group, terms, is_steady)
        if (group := by_group.get(((terms.name, terms.peers), terms.settings)))
        else []
        for terms in figures
    }


def _references_of(peers: Peers, terms: Speed, is_steady: bool) -> list[Reference]:
    median, expected = peers.median, terms.reference
    reference = Reference(
        median, f"the median of {peers.number:,} peers", peers.warn_share(is_steady, terms.assumed_spread) * median
    )
    if terms.peers_can_fail:
        reference = replace(reference, fail=peers.fail_share(terms.assumed_spread) * median)
    elif not terms.has_only_peers:
        return [reference]
    # If the table or the site's floor shows that the median is healthy, the fastest GPUs are not a reference.
    accepted = (
        expected.value * (peer_speeds.WARN if expected.is_measured else 1)
        if expected and (expected.is_measured or expected.is_floor)
        else None
    )
    if not peers.fastest or terms.has_own_floor or median >= (accepted or math.inf):
        return [reference]
    top, source = statistics.median(peers.fastest), f"the {len(peers.fastest):,} fastest of {peers.number:,} peers"
    if (are_few := len(peers.fastest) < MIN_PEERS) or not terms.peers_can_fail:
        # These can only warn, and only if they stand out. One or two also need a small group.
        is_small = peers.number <= tables.GPUS_PER_BOARD * len(peers.fastest)
        stand_out = (is_small or not are_few) and median < _CLOSE * top
        return [reference, Reference(top, source, _CLOSE * top, doubt=_MAJORITY_LOW)] if stand_out else [reference]
    return [reference, Reference(top, source, peer_speeds.FAIL * top, _FAIL_BELOW_FASTEST * top, doubt=_MAJORITY_LOW)]


def _for_other_host(terms: Speed, references: Sequence[Reference]) -> list[Reference]:
    """Returns the references for a node of another model. Peers cannot fail it, and a site's floor replaces them."""
    if terms.has_own_floor or (terms.reference and terms.reference.is_floor):
        return [reference for reference in references if reference is terms.reference]
    return [
        reference if reference is terms.reference else replace(reference, doubt=_OTHER_HOST) for reference in references
    ]


def _default_finding(terms: Speed, references: Sequence[Reference], config: Config) -> Finding:
    """Returns the finding for a speed that is not low. As in `_low`, the caller puts the speed before the message."""
    finding = _NOT_JUDGED("skip", speed=terms.name, unit=terms.unit)
    if not references:
        why = "in a rehearsal" if config.rehearsal else terms.unjudged or "with no reference value and too few peers"
        return replace(finding, message=f"; not judged {why}.")
    finding = replace(
        finding, status="pass", code=_OK.name, message=f"; {_expected(references[0])} ({references[0].source})."
    )
    return _with_reference(finding, references[0], references[0].warn)


def _low(timed: Timed, references: Sequence[Reference], finding: Finding, config: Config) -> Finding:
    terms, value = timed.terms, timed.figure
    failed = [(reference, reference.fail) for reference in references if reference.fail and value < reference.fail]
    if not (missed := failed or [(reference, reference.warn) for reference in references if value < reference.warn]):
        return finding
    reference, limit = min(missed, key=lambda pair: bool(pair[0].doubt))
    finding = _with_reference(replace(finding, status="fail" if failed else "warn", code=_LOW.name), reference, limit)
    shortfall = f", {1 - value / reference.value:.0%} slow; {_expected(reference)}"
    softened: Status = "error" if failed else "warn"
    if confounder := _confounder(terms):
        return disturbed(replace(finding, message=f"{shortfall}."), confounder, config)
    if terms.fallback:
        why, action = terms.fallback
        return replace(finding, status=softened, code=_FALLBACK.name, message=f"{shortfall}. {why}", action=action)
    if doubt := reference.doubt:
        message = f"{shortfall}. {doubt.meaning}"
        return replace(finding, status=softened, code=doubt.name, message=message, action=doubt.action)
    cause, action, code = (
        timed.causes[representative_index(timed.values, terms)] if timed.causes else Cause("", terms.action)
    )
    onset = next(position for position, measured in enumerate(timed.values) if measured < limit)
    since = f" It first slowed {timed.times[onset]}." if onset and timed.times else ""
    if failed and len(timed.values) < 2 and value >= limit - _MARGIN * reference.value:
        finding, action = replace(finding, status="warn"), "It is near the limit, and was measured once: run again."
    elif not failed:
        first = "Compare it with others of the same model" if reference == terms.reference else "Test it again"
        action = f"{first}. If it stays slow: {action[0].lower()}{action[1:]}"
    return replace(finding, message=f"{shortfall}.{since} {cause}".rstrip(), action=action, code=code or _LOW.name)


def _expected(reference: Reference) -> str:
    return f"{'at least' if reference.is_floor else 'expected'} {rounded(reference.value)}"


def _with_reference(finding: Finding, reference: Reference, limit: float) -> Finding:
    return replace(finding, expected=round(reference.value, 2), limit=round(limit, 2), source=reference.source)


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
