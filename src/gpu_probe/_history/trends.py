"""From runs in brief to what is new, what has recovered, who fails again and again, and what is slowing. Pure."""

import itertools
import operator
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import msgspec

from gpu_probe._history.index import Brief, Place
from gpu_probe._judge.baseline import is_steady
from gpu_probe._judge.retests import loads_behind, pair_behind
from gpu_probe._model.records import INVENTORY, SCHEMA, Finding
from gpu_probe._slurm.hostlists import fold_hosts

_LEAST_DECLINE, _LEAST_ELSEWHERE = 0.03, 0.1
_FEWEST_RUNS, _FIRST_RUNS, _LAST_RUNS = 6, 10, 5
_NOISE_RUNS, _TIMES_THE_NOISE = 30, 4


class Change(msgspec.Struct, kw_only=True):
    """One check's problem on one GPU or node."""

    state: Literal["new", "still", "recovered", "removed"]
    node: str
    suspects: bool
    """Then `node` is their host list."""
    gpu: str | None
    uuid: str | None
    check: str
    status: str
    message: str
    first_seen: str
    last_seen: str


class Offender(msgspec.Struct, kw_only=True):
    uuid: str | None
    """Null for a node."""
    nodes: list[str]
    """Where it has failed, or the suspects."""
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
    """By node and level. Empty for a node that was expected and never tested."""
    left_out: list[str]


class _Proof(NamedTuple):
    """What a run must have had for a problem's absence to mean anything."""

    weight: tuple[int, float]
    checks: list[str]
    suspects: tuple[str, ...]
    pair: tuple[str, str] | None

    def is_looked_for(self, run: Brief, node: str) -> bool:
        at = [run.nodes.index(each) if each in run.nodes else None for each in self.suspects or [node]]
        measured = all(set(run.measured.get(check, ())).issuperset(at) for check in self.checks)
        return measured and (not self.pair or run.met.includes(self.checks[0], self.pair))


class Trends:
    """Takes the runs oldest first, so that none need stay in memory."""

    def __init__(self) -> None:
        self._runs: list[tuple[str, str]] = []
        self._places: dict[str, Place] = {}
        self._sockets: dict[tuple[str, str | None], str] = {}
        """The GPU last seen at a node's PCI address, since one that is lost cannot say its UUID."""
        self._open: dict[tuple[str, str], Change] = {}
        self._closed: dict[str, list[Change]] = defaultdict(list)
        self._proofs: dict[tuple[str, str], _Proof] = {}
        self._failures: dict[str, list[tuple[int, Finding]]] = defaultdict(list)
        self._seen: dict[str, int] = defaultdict(int)
        self._tested: dict[str, dict[str, str]] = {}
        self._series: dict[tuple[str, ...], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    def add(self, run: Brief) -> None:
        self._runs.append((run.created, run.verdict))
        here = {place.uuid: place for place in run.gpus}
        self._places |= here
        self._sockets |= {(place.node, place.pci_address): place.uuid for place in run.gpus}
        for node in run.nodes:
            self._tested.setdefault(node, {})
        for node in run.tested:
            self._tested[node][run.level] = run.created
            self._closed.pop(node, None)
        failed = [finding for finding in run.causes if finding.status == "fail"]
        for finding in failed:
            for whose in {self._whose(finding), _where(finding)}:
                self._failures[whose].append((len(self._runs), finding))
        for whose in {*run.tested, *here, *map(self._whose, failed)}:
            self._seen[whose] += 1
        self._follow_problems(run, here)
        for each in run.speeds:
            by_owner = self._series[each.check, each.speed, each.unit, run.level]
            for whose, value in zip(each.whose, each.values, strict=True):
                by_owner[whose].append(value)

    def history(self, rehearsal: bool, left_out: list[str]) -> History:
        return History(
            rehearsal=rehearsal,
            runs=len(self._runs),
            first=self._runs[0][0],
            last=self._runs[-1][0],
            last_verdict=self._runs[-1][1],
            changes=[*self._open.values(), *itertools.chain(*self._closed.values())],
            repeat_offenders=sorted(
                self._offenders(), key=lambda each: (-each.failed_runs, each.nodes, each.uuid or "")
            ),
            declines=sorted(self._declines(), key=lambda each: each.now / each.before),
            last_tested=dict(sorted(self._tested.items())),
            left_out=left_out,
        )

    def _whose(self, finding: Finding) -> str:
        node, gpu = _where(finding), finding.gpu
        return (gpu and (gpu.uuid or self._sockets.get((node, gpu.pci_address)))) or node

    def _follow_problems(self, run: Brief, here: dict[str, Place]) -> None:
        showing = {(self._whose(f), f.check) for f in (*run.causes, *run.effects)}
        for key, change in list(self._open.items()):
            place = here.get(change.uuid or "")
            node = place.node if place else change.node
            if key in showing:
                change.state, change.last_seen = "still", run.created
            elif (proof := self._proofs[key]).is_looked_for(run, node):
                gone = self._places.get(change.uuid or "")
                successor = gone and self._sockets.get((gone.node, gone.pci_address)) != gone.uuid
                # A lighter run, or one that did not have this GPU, has not shown that it is mended.
                is_as_heavy = all(map(operator.ge, run.weight, proof.weight))
                if (not place and successor) or ((place or not change.uuid) and is_as_heavy):
                    change.state = "recovered" if place or not change.uuid else "removed"
                    self._closed[proof.suspects[0] if proof.suspects else node].append(self._open.pop(key))
        for finding in reversed(run.causes):  # The worst is first, and has the last word.
            whose, node = self._whose(finding), _where(finding)
            earlier = self._open.get(key := (whose, finding.check))
            is_new = not earlier or (earlier.state == "new" and earlier.first_seen == run.created)
            is_passive = finding.check in run.passive_checks or finding.check == INVENTORY
            checks = [finding.check, *loads_behind(finding, run.checks)]
            weight = (0, 0) if is_passive else run.weight
            self._proofs[key] = _Proof(weight, checks, finding.suspects, pair_behind(finding))
            self._open[key] = Change(
                state="new" if is_new else "still",
                node=node,
                suspects=bool(finding.suspects),
                gpu=finding.gpu.label if finding.gpu else None,
                uuid=None if whose == node else whose,
                check=finding.check,
                status=finding.status,
                message=finding.message,
                first_seen=earlier.first_seen if earlier else run.created,
                last_seen=run.created,
            )

    def _offenders(self) -> Iterator[Offender]:
        for whose, failures in self._failures.items():
            if (runs := len({number for number, _ in failures})) > 1:
                nodes = list(dict.fromkeys(_where(finding) for _, finding in failures))
                suspects = failures[0][1].suspects
                yield Offender(
                    uuid=None if whose in nodes else whose,
                    nodes=list(suspects) or nodes,
                    suspects=bool(suspects),
                    checks=list(dict.fromkeys(finding.check for _, finding in failures)),
                    failed_runs=runs,
                    runs=max(runs, min(self._seen[each] for each in suspects or [whose])),
                    last_failed=self._runs[failures[-1][0] - 1][0],
                )

    def _declines(self) -> Iterator[Decline]:
        """Runs of one level are compared, since a long burn runs hotter than a short one."""
        for (check, speed, unit, _), by_owner in self._series.items():
            for whose, values in by_owner.items():
                if fall := _fall(values, _LEAST_DECLINE if is_steady(check) else _LEAST_ELSEWHERE):
                    place = self._places.get(whose)
                    if not place or self._sockets[place.node, place.pci_address] == whose:
                        yield Decline(
                            node=place.node if place else whose,
                            gpu=place.label if place else None,
                            uuid=place.uuid if place else None,
                            check=check,
                            speed=speed,
                            unit=unit,
                            before=fall[0],
                            now=fall[1],
                            runs=len(values),
                        )


def _where(finding: Finding) -> str:
    return fold_hosts(sorted(finding.suspects)) if finding.suspects else finding.node or ""


def _fall(values: Sequence[float], least: float) -> tuple[float, float] | None:
    """The medians of the first and of the last runs, if they are further apart than the figure's own noise."""
    if len(values) < _FEWEST_RUNS:
        return None
    half = len(values) // 2
    before, now = (
        statistics.median(values[: min(half, _FIRST_RUNS)]),
        statistics.median(values[-min(half, _LAST_RUNS) :]),
    )
    if now > (1 - least) * before:
        return None
    noise = statistics.median(abs(a - b) for a, b in itertools.pairwise(values[-_NOISE_RUNS:]))
    return (round(before, 2), round(now, 2)) if before - now > _TIMES_THE_NOISE * noise else None
