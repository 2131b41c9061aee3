"""Finds new problems, recoveries, repeated failures and slowdowns in run summaries. It does no I/O."""

import itertools
import operator
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec

from gpu_probe._history.index import Place, RunSummary
from gpu_probe._judge.baseline import is_steady
from gpu_probe._judge.retests import loads_behind, pair_behind
from gpu_probe._model.records import INVENTORY, SCHEMA, Finding
from gpu_probe._slurm.hostlists import fold_hosts

_MIN_STEADY_DECLINE, _MIN_OTHER_DECLINE = 0.03, 0.1
_MIN_RUNS, _FIRST_RUNS, _LAST_RUNS = 6, 10, 5
_NOISE_RUNS, _NOISE_FACTOR = 30, 4


class Change(msgspec.Struct, kw_only=True):
    """One check's problem on one GPU or node."""

    state: Literal["new", "still", "recovered", "removed"]
    node: str
    suspects: bool
    """If true, `node` is the host list of the suspects."""
    gpu: str | None
    uuid: str | None
    check: str
    status: str
    message: str
    first_seen: str
    last_seen: str


class Offender(msgspec.Struct, kw_only=True):
    uuid: str | None
    """The GPU's UUID, or null if the offender is a node."""
    nodes: list[str]
    """The nodes on which it has failed, or the suspects."""
    suspects: bool
    checks: list[str]
    failed_runs: int
    runs: int
    last_failed: str


class Decline(msgspec.Struct, kw_only=True):
    node: str
    gpu: str | None
    uuid: str | None
    check: str
    speed: str
    unit: str
    before: float
    now: float
    runs: int


class Repair(msgspec.Struct, kw_only=True):
    node: str
    reason: str
    since: str
    """The first run that found the node out of service."""


class History(msgspec.Struct, kw_only=True):
    schema: int = SCHEMA
    rehearsal: bool
    runs: int
    first: str
    last: str
    last_verdict: str
    changes: list[Change]
    repeat_offenders: list[Offender]
    declines: list[Decline]
    last_tested: dict[str, dict[str, str]]
    """The time of the last test, by node and level. It is empty for a node that was expected but never tested."""
    left_out: list[str]
    awaiting_repair: list[Repair]


class _RetestNeeds(NamedTuple):
    """What a later run must include to show that a problem is gone."""

    weight: tuple[int, float]
    checks: list[str]
    suspects: tuple[str, ...]
    pair: tuple[str, str] | None
    settings: dict[str, Any] | None

    def is_covered_by(self, run: RunSummary, node: str) -> bool:
        if run.settings.get(self.checks[0]) != self.settings:
            return False
        indices = [run.nodes.index(name) if name in run.nodes else None for name in self.suspects or [node]]
        measured = all(set(run.measured.get(check, ())).issuperset(indices) for check in self.checks)
        return measured and (not self.pair or run.met.includes(self.checks[0], self.pair))


class Trends:
    """Collects trends from runs that are added oldest first, so that no run has to stay in memory."""

    def __init__(self) -> None:
        self._runs: list[tuple[str, str]] = []
        self._places: dict[str, Place] = {}
        self._uuid_by_address: dict[tuple[str, str | None], str] = {}
        """The GPU last seen at each node and PCI address, since a lost GPU cannot report its UUID."""
        self._open: dict[tuple[str, str], Change] = {}
        self._closed: dict[str, list[Change]] = defaultdict(list)
        self._retest_needs: dict[tuple[str, str], _RetestNeeds] = {}
        self._failures: dict[str, list[tuple[int, Finding]]] = defaultdict(list)
        self._seen: dict[str, int] = defaultdict(int)
        self._repairs: dict[str, Repair] = {}
        self._tested: dict[str, dict[str, str]] = {}
        self._series: dict[tuple[str, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, run: RunSummary) -> None:
        self._runs.append((run.created, run.verdict))
        present = {place.uuid: place for place in run.gpus}
        self._places |= present
        self._uuid_by_address |= {(place.node, place.pci_address): place.uuid for place in run.gpus}
        for node in run.nodes:
            self._tested.setdefault(node, {})
        for node in run.tested:
            self._tested[node][run.level] = run.created
            self._closed.pop(node, None)
        self._follow_repairs(run)
        failed = [finding for finding in run.causes if finding.status == "fail"]
        for finding in failed:
            for owner in {self._owner(finding), _where(finding)}:
                self._failures[owner].append((len(self._runs), finding))
        for owner in {*run.tested, *present, *map(self._owner, failed)}:
            self._seen[owner] += 1
        self._follow_problems(run, present)
        for series in run.speeds:
            by_owner = self._series[series.check, series.speed, series.unit, run.level]
            for owner, value in zip(series.owners, series.values, strict=True):
                by_owner[owner].append(value)

    def history(self, rehearsal: bool, left_out: list[str]) -> History:
        return History(
            rehearsal=rehearsal,
            runs=len(self._runs),
            first=self._runs[0][0],
            last=self._runs[-1][0],
            last_verdict=self._runs[-1][1],
            changes=[*self._open.values(), *itertools.chain(*self._closed.values())],
            repeat_offenders=sorted(
                self._offenders(), key=lambda entry: (-entry.failed_runs, entry.nodes, entry.uuid or "")
            ),
            declines=sorted(self._declines(), key=lambda entry: entry.now / entry.before),
            last_tested=dict(sorted(self._tested.items())),
            left_out=left_out,
            awaiting_repair=sorted(self._repairs.values(), key=lambda repair: (repair.since, repair.node)),
        )

    def _follow_repairs(self, run: RunSummary) -> None:
        for node in self._repairs.keys() & run.good:
            del self._repairs[node]
        for node, reason in run.drained.items():
            self._repairs.setdefault(node, Repair(node=node, reason=reason, since=run.created)).reason = reason

    def _owner(self, finding: Finding) -> str:
        node, gpu = _where(finding), finding.gpu
        return (gpu and (gpu.uuid or self._uuid_by_address.get((node, gpu.pci_address)))) or node

    def _follow_problems(self, run: RunSummary, present: dict[str, Place]) -> None:
        current = {(self._owner(f), f.check) for f in (*run.causes, *run.effects)}
        for key, change in list(self._open.items()):
            place = present.get(change.uuid or "")
            node = place.node if place else change.node
            if key in current:
                change.state, change.last_seen = "still", run.created
            elif (needs := self._retest_needs[key]).is_covered_by(run, node):
                gone = self._places.get(change.uuid or "")
                successor = gone and self._uuid_by_address.get((gone.node, gone.pci_address)) != gone.uuid
                # A lighter run, or one without this GPU, does not show that the problem is fixed.
                is_as_heavy = all(map(operator.ge, run.weight, needs.weight))
                if (not place and successor) or ((place or not change.uuid) and is_as_heavy):
                    change.state = "recovered" if place or not change.uuid else "removed"
                    self._closed[needs.suspects[0] if needs.suspects else node].append(self._open.pop(key))
        for finding in reversed(run.causes):  # The worst finding is first, so it is applied last and wins.
            owner, node = self._owner(finding), _where(finding)
            earlier = self._open.get(key := (owner, finding.check))
            is_new = not earlier or (earlier.state == "new" and earlier.first_seen == run.created)
            is_passive = finding.check in run.passive_checks or finding.check == INVENTORY
            checks = [finding.check, *loads_behind(finding, run.checks)]
            weight = (0, 0) if is_passive else run.weight
            self._retest_needs[key] = _RetestNeeds(
                weight, checks, finding.suspects, pair_behind(finding), run.settings.get(finding.check)
            )
            self._open[key] = Change(
                state="new" if is_new else "still",
                node=node,
                suspects=bool(finding.suspects),
                gpu=finding.gpu.label if finding.gpu else None,
                uuid=None if owner == node else owner,
                check=finding.check,
                status=finding.status,
                message=finding.message,
                first_seen=earlier.first_seen if earlier else run.created,
                last_seen=run.created,
            )

    def _offenders(self) -> Iterator[Offender]:
        for owner, failures in self._failures.items():
            if (runs := len({number for number, _ in failures})) > 1:
                nodes = list(dict.fromkeys(_where(finding) for _, finding in failures))
                suspects = failures[0][1].suspects
                yield Offender(
                    uuid=None if owner in nodes else owner,
                    nodes=list(suspects) or nodes,
                    suspects=bool(suspects),
                    checks=list(dict.fromkeys(finding.check for _, finding in failures)),
                    failed_runs=runs,
                    runs=max(runs, min(self._seen[name] for name in suspects or [owner])),
                    last_failed=self._runs[failures[-1][0] - 1][0],
                )

    def _declines(self) -> Iterator[Decline]:
        """Compares only runs of the same level, since a long burn-in runs hotter than a short one."""
        for (check, speed, unit, _), by_owner in self._series.items():
            for owner, values in by_owner.items():
                if decline := _decline(values, _MIN_STEADY_DECLINE if is_steady(check) else _MIN_OTHER_DECLINE):
                    place = self._places.get(owner)
                    if not place or self._uuid_by_address[place.node, place.pci_address] == owner:
                        yield Decline(
                            node=place.node if place else owner,
                            gpu=place.label if place else None,
                            uuid=place.uuid if place else None,
                            check=check,
                            speed=speed,
                            unit=unit,
                            before=decline[0],
                            now=decline[1],
                            runs=len(values),
                        )


def _where(finding: Finding) -> str:
    return fold_hosts(sorted(finding.suspects)) if finding.suspects else finding.node or ""


def _decline(values: Sequence[float], least: float) -> tuple[float, float] | None:
    """Returns the medians of the first and of the last runs, if the drop between them is larger than the noise."""
    if len(values) < _MIN_RUNS:
        return None
    half = len(values) // 2
    before, now = (
        statistics.median(values[: min(half, _FIRST_RUNS)]),
        statistics.median(values[-min(half, _LAST_RUNS) :]),
    )
    if now > (1 - least) * before:
        return None
    noise = statistics.median(abs(a - b) for a, b in itertools.pairwise(values[-_NOISE_RUNS:]))
    return (round(before, 2), round(now, 2)) if before - now > _NOISE_FACTOR * noise else None
