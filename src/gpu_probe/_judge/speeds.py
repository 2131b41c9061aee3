"""Holds each speed against its expected figure, and against the median of its peers."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe._checks.spec import Check, Speed
from gpu_probe._config import Config
from gpu_probe._judge.records import NodeRecords
from gpu_probe._limits import FEWEST_PEERS
from gpu_probe._limits.speeds import Norm
from gpu_probe._records import Finding, Gpu, Manifest, Status

_PEER_WARN, _PEER_FAIL = 0.95, 0.9
_MARGIN = 0.05


class Timed(msgspec.Struct, frozen=True):
    """A speed, and whose it is."""

    speed: Speed
    node: str
    gpu: Gpu | None
    is_done: bool
    rank: int | None = None


def timed(manifest: Manifest, check: Check[Any], records: NodeRecords) -> Iterator[Timed | Finding]:
    """A node's speeds, and an error for each GPU that should have one."""
    for slot, evidence in records.each_evidence(manifest, check) if check.speeds else ():
        assert check.speeds
        speeds, is_done = list(check.speeds(evidence)), records.is_done(check, slot)
        gpu = records.gpu(slot) if check.scope in ("gpu", "rank") else None
        rank = records.rank(check, slot) if check.scope == "rank" else None
        yield from (Timed(speed, records.node, speed.gpu or gpu, is_done, rank) for speed in speeds)
        if not speeds and is_done and check.scope == "gpu" and not manifest.config.rehearsal:
            yield Finding("error", "No speed is recorded.", "Run again.", check.name, node=records.node, gpu=gpu)


def judge_speeds(config: Config, check: Check[Any], found: Sequence[Timed]) -> Iterator[Finding]:
    """Of one class of hardware."""
    for each, finding in zip(found, judge_together([each.speed for each in found], config), strict=True):
        # A check that broke off can fail a GPU, but not pass it.
        if finding and (finding.status != "pass" or each.is_done):
            yield replace(finding, check=check.name, stage=check.stage, node=each.node, gpu=each.gpu, rank=each.rank)


def is_in_doubt(manifest: Manifest, check: Check[Any], records: NodeRecords) -> bool:
    """Whether a GPU's last figure is low enough that it, or its peers on other nodes, could get it blamed."""
    speeds = [each.speed for each in timed(manifest, check, records) if isinstance(each, Timed)]
    for speed, peers in zip(speeds, _peer_norms(speeds, list(map(_figure, speeds))), strict=True):
        # With no figure that healthy GPUs come close to, a node cannot tell how it will stand among the others.
        blind = len(manifest.nodes) > 1 and len(speed.values) == 1 and not (speed.norm and speed.norm.is_measured)
        lines = [norm.value * _PEER_WARN if norm.is_measured else norm.warn for norm in (speed.norm, peers) if norm]
        if not manifest.config.rehearsal and (blind or speed.values[-1] < max(lines, default=0)):
            return True
    return False


def judge_together(speeds: Sequence[Speed], config: Config) -> Iterator[Finding | None]:
    """One for each. None where there is nothing to add to what its check says."""
    figures, rehearsal = list(map(_figure, speeds)), config.rehearsal
    for speed, value, peers in zip(speeds, figures, _peer_norms(speeds, figures), strict=True):
        norms = [] if rehearsal or speed.unjudged else [*filter(None, (speed.norm, peers))]
        finding = replace(
            _judge(speed, value, norms, config), speed=speed.name, value=value, unit=speed.unit, gpu=speed.gpu
        )
        yield None if speed.has_own_floor and not peers else finding


def _counted(speed: Speed) -> int:
    """Which measurement stands for all: the lowest that another bears out."""
    every = range(len(speed.values))
    fair = [at for at in every if not (speed.excuses and speed.excuses[at])]
    return sorted(fair if len(fair) > 1 else every, key=speed.values.__getitem__)[:2][-1]


def _figure(speed: Speed) -> float:
    return speed.values[_counted(speed) if len(speed.values) > 1 else 0]


def _excuse(speed: Speed) -> str:
    """None is needed where two measurements were undisturbed."""
    return max(speed.excuses, default="") if any(speed.excuses) and speed.excuses.count("") < 2 else ""


def _peer_norms(speeds: Sequence[Speed], figures: Sequence[float]) -> Iterator[Norm | None]:
    """GPUs that are set alike are each other's peers. One or two that are set otherwise go with the most."""
    groups: dict[object, dict[object, list[float]]] = defaultdict(lambda: defaultdict(list))
    excuses = list(map(_excuse, speeds))
    fair = Counter((speed.name, speed.peers) for speed in speeds if not _excuse(speed)) if any(excuses) else Counter()
    for speed, figure, excuse in zip(speeds, figures, excuses, strict=True):
        if speed.peers is not None and (not excuse or fair[speed.name, speed.peers] < FEWEST_PEERS):
            groups[speed.name, speed.peers][speed.settings].append(figure)
    norms = {}
    for key, by_settings in groups.items():
        few = [value for values in by_settings.values() if len(values) < FEWEST_PEERS for value in values]
        most = max(by_settings.values(), key=len)
        for settings, values in by_settings.items():
            peers = values if len(values) >= FEWEST_PEERS else most if len(most) >= FEWEST_PEERS else few
            if len(peers) >= FEWEST_PEERS:
                median = statistics.median(peers)
                norm = Norm(median, f"the median of {len(peers):,} peers", _PEER_WARN * median)
                norms[key, settings, False], norms[key, settings, True] = norm, replace(norm, fail=_PEER_FAIL * median)
    return (norms.get(((speed.name, speed.peers), speed.settings, speed.peers_can_fail)) for speed in speeds)


def _judge(speed: Speed, value: float, norms: Sequence[Norm], config: Config) -> Finding:
    told = f"{speed.name} at {rounded(value)} {speed.unit}"
    if not norms:
        why = "in a rehearsal" if config.rehearsal else speed.unjudged or "with no known figure and too few peers"
        return Finding("skip", f"{told}; not judged {why}.")

    failed = [(norm, norm.fail) for norm in norms if norm.fail and value < norm.fail]
    warned = [(norm, norm.warn) for norm in norms if value < norm.warn]
    norm, limit = (failed or warned or [(norms[0], norms[0].warn)])[0]
    status: Status = "fail" if failed else "warn" if warned else "pass"
    expected = f"{'at least' if norm.is_floor else 'expected'} {rounded(norm.value)}"
    message = f"{told}; {expected} ({norm.source})."
    finding = Finding(status, message, expected=round(norm.value, 2), limit=round(limit, 2), source=norm.source)
    if status == "pass":
        return finding

    at, under = _counted(speed), f"{told}, {1 - value / norm.value:.0%} slow; {expected}"
    if excuse := _excuse(speed):
        action = "Run again with the GPU to itself and --cpus-per-gpu=4."
        message = f"{under}. Not judged, because of {excuse}."
        return replace(finding, status="skip" if config.share_gpus else "error", message=message, action=action)
    if speed.fallback:
        softened: Status = "error" if finding.status == "fail" else "warn"
        return replace(finding, status=softened, message=f"{under}. {speed.fallback[0]}", action=speed.fallback[1])
    cause, action = speed.causes[at] if speed.causes else ("", speed.action)
    onset = next(position for position, each in enumerate(speed.values) if each < limit)
    since = f" It first slowed {speed.times[onset]}." if onset and speed.times else ""
    if finding.status == "fail" and len(speed.values) < 2 and value >= limit - _MARGIN * norm.value:
        finding, action = replace(finding, status="warn"), "It is near the limit, and was measured once: run again."
    elif finding.status == "warn":
        first = "Compare it with others of its kind" if norm is speed.norm else "Test it again"
        action = f"{first}. If it stays slow: {action[0].lower()}{action[1:]}"
    return replace(finding, message=f"{under}.{since} {cause}".strip(), action=action)


def rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
