"""Lays a retest over a run. An earlier finding goes only where the retest has answered the same question as well."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._checks.fabric.across_nodes import MetPairs
from gpu_probe._checks.tools import site_commands
from gpu_probe._judge import catalogue, coverage, shared, verdicts
from gpu_probe._judge.node import FEWER_RANKS
from gpu_probe._judge.renaming import renamed
from gpu_probe._model import part_names
from gpu_probe._model.check import GpuCheck, Monitor, PairCheck
from gpu_probe._model.config import LEVELS, Config
from gpu_probe._model.records import INVENTORY, STAGES, Finding, Gpu, Manifest, Stage, Transport
from gpu_probe._model.report import Machine, Report, Retest

_NAMED_IN_A_PASS: tuple[part_names.Kind, ...] = ("gpu-pair", "rail", "port")
_STILL_COUNT = "still count: it did not test the same part, over the same transport, against as strict a reference."


def merged(report: Report, first: Manifest, retest: Report, manifest: Manifest) -> Report:
    """`report` is of the `first` run and the retests so far. `retest` and `manifest` are the next one's."""
    retest = renamed(retest, report.nodes)
    known, answers = set(report.nodes), _Answers(first, report, manifest, retest)
    known_checks = _checks.known(manifest.config)
    newcomers = [node for node in retest.nodes if node not in known]
    owed = [verdicts.LEFT_OUT("skip", check=s, stage=s, node=node) for s in first.stages for node in newcomers]
    kept, cleared = list[Finding](), list[Finding]()
    for finding in (*report.findings, *owed):
        (cleared if answers.settle(finding) else kept).append(finding)

    told = {(finding.node, finding.check) for finding in kept if finding.node in answers.machines}

    def is_news(finding: Finding) -> bool:
        if not finding.named:  # What the retest left out is no gap in the run.
            return finding.is_alarm and (finding.check in manifest.checks or finding.check not in known_checks)
        if finding.is_alarm or finding.waived or finding.code == verdicts.LEFT_OUT.name:
            return True
        return (finding.node, finding.check) not in told or (finding.status == "pass" and answers.settle(finding))

    problems = tuple(finding for finding in cleared if finding.is_alarm)
    left = sum(
        f.status in ("fail", "error") and bool(f.named) and set(f.named) <= answers.machines.keys() for f in kept
    )
    note = answers.note or f"{left:,} of its nodes' earlier problems {_STILL_COUNT}" * bool(left)
    summary = Retest(
        run_folder=retest.run_folder, created=retest.created, nodes=retest.nodes, cleared=problems, note=note
    )
    kept += shared.moved_gpus(report.machines, answers.machines, first.stages[0])
    machines = {machine.node: machine for machine in report.machines}
    machines |= {node: machine for node, machine in answers.machines.items() if answers.is_whole(node)}
    report = replace(
        report,
        nodes=(*report.nodes, *newcomers),
        stages={stage: "incomplete" for stage in STAGES if stage in (*report.stages, *retest.stages)},
        retests=(*report.retests, summary),
        machines=tuple(machines.values()),
        links=tuple({(link.nodes, link.path): link for link in (*report.links, *retest.links)}.values()),
    )
    return coverage.accounted(report, first, [*kept, *filter(is_news, retest.findings)])


def weight(config: Config) -> tuple[int, float]:
    """A run that has less of either can miss what another has found."""
    return LEVELS.index(config.level), config.burn_in_seconds


def loads_behind(finding: Finding, planned: Collection[str]) -> list[str]:
    """Returns the checks that must run for a monitor's problem to show again. By default that is the burn-in."""
    if not _is_a(Monitor, finding.check) or not finding.is_alarm:
        return []
    if finding.during:
        return [finding.during] if finding.during in planned else []
    return [name for name in planned if isinstance(check := _checks.find(name), GpuCheck) and check.duration][:1]


def pair_behind(finding: Finding) -> tuple[str, str] | None:
    """Returns the two nodes that must meet for a problem to show again. Each may do well with any other node."""
    is_of_a_pair = len(finding.suspects) == 2 and _is_a(PairCheck, finding.check)
    return (finding.suspects[0], finding.suspects[1]) if is_of_a_pair else None


def _is_a(kind: type, name: str) -> bool:
    return isinstance(_checks.find(name), kind)


class _Answers:
    """What a retest has measured."""

    def __init__(self, first: Manifest, report: Report, manifest: Manifest, retest: Report) -> None:
        self._first, self._manifest, self._nodes = first, manifest, report.nodes
        self._gpus_before = {machine.node: len(machine.gpus) for machine in report.machines}
        self.machines: dict[str, Machine] = {machine.node: machine for machine in retest.machines}
        self._measured: dict[tuple[str, str, str | None], list[Finding]] = defaultdict(list)
        """By node, check and speed. All of a check's are under None too."""
        self._unjudged: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
        """Speeds that had no reference in the retest. They can still be compared with an earlier finding's limit."""
        self._parts: dict[tuple[str, str | None], set[str]] = defaultdict(set)
        """By node and check. All checks' are under None too."""
        self._codes: set[tuple[str | None, str, str]] = set()
        """Node, check and code."""
        self._not_applicable: set[tuple[str, str]] = set()
        self._unsettled: set[tuple[str, str | None]] = set()
        """Node, and check or stage."""
        self._stages: set[tuple[str, Stage | None]] = set()
        for finding in retest.findings:
            self._codes.add((finding.node, finding.check, finding.code))
            for node in finding.named:
                self._stages.add((node, finding.stage))
                if finding.status == "error" or verdicts.is_unfinished(finding):
                    self._unsettled |= {(node, finding.check), (node, finding.stage)}
                elif finding.status != "skip" or finding.waived:
                    for speed in {None, finding.speed}:
                        self._measured[node, finding.check, speed].append(finding)
                    for check in (None, finding.check) if finding.status in ("pass", "fail") else ():
                        self._parts[node, check].update(finding.parts)
                elif finding.speed:
                    self._unjudged[node, finding.check, finding.speed].append(finding)
                elif catalogue.code_of(finding).gap == "not-applicable":
                    self._not_applicable.add((node, finding.check))

        hidden = _unseen(retest.findings) - _unseen(f for f in report.findings if f.node in self.machines)
        self._sees_less = {(node, check) for node, check, _ in hidden}
        self._met = MetPairs.of(retest)
        self._checks = {check.name: check for check in _checks.planned(first)}
        self._is_lighter = any(map(operator.lt, weight(manifest.config), weight(first.config)))
        self._trains_less = any(map(operator.lt, manifest.config.training_size, first.config.training_size))
        transports = Counter(f.transport for f in report.findings if f.transport and f.transport != "nvlink")
        self._usual_transport = max(transports, key=transports.__getitem__, default=None)
        ranks, ranks_before = manifest.config.ranks or 0, first.config.ranks or math.inf
        idle = ((node, check) for node, check, code in self._codes if code == FEWER_RANKS.name)
        self._has_fewer_ranks = set(idle if ranks < ranks_before else ())
        self._has_other_backend = manifest.config.backend != first.config.backend
        self._other_commands = site_commands.changed(first.config, manifest.config) & set(manifest.checks)
        self.note = ""
        if self._is_lighter:
            self.note = "Its level or duration is under the run's, so it counts for passive checks only."
        elif self._trains_less and "train" in manifest.stages:
            self.note = "It trained less than the run, so it does not count for training."
        elif self._has_fewer_ranks:
            self.note = "It had fewer ranks than the run, so it does not count for the fabric or for training."
        elif self._has_other_backend and "fabric" in manifest.stages:
            self.note = f"It used {manifest.config.backend}, unlike the run, so it does not count for the collectives."
        elif self._other_commands:
            self.note = f"It ran another command for {', '.join(sorted(self._other_commands))}, which does not count."
        elif not all(map(self.is_whole, self.machines)):
            self.note = "Where it had fewer of a node's GPUs than the run, it does not count."

    def is_whole(self, node: str) -> bool:
        return node in self.machines and len(self.machines[node].gpus) >= self._gpus_before.get(node, 0)

    def settle(self, finding: Finding) -> bool:
        if finding.named and finding.named[0] not in self.machines:
            return False
        if (pair := pair_behind(finding)) and not self._met.includes(finding.check, pair):
            return False
        nodes = finding.named or (self._nodes if finding.is_alarm else ())
        return bool(nodes) and all(self.is_whole(node) and self._settle_for(node, finding) for node in nodes)

    def _settle_for(self, node: str, finding: Finding) -> bool:
        if not self._could_show_it(node, finding):
            return False
        is_gap = finding.check in (*STAGES, "run") and (finding.status == "error" or verdicts.is_unfinished(finding))
        if is_gap and finding.stage:
            return self._went_through(node, finding.stage)
        if not self._counts_for(node, finding.check) or (node, finding.check) in self._unsettled:
            return False
        loads = loads_behind(finding, self._first.checks)
        if not all((node, load, None) in self._measured and self._counts_for(node, load) for load in loads):
            return False
        if verdicts.is_unfinished(finding) and self._does_not_apply(node, finding.check):
            return True
        if (node, finding.check) in self._sees_less:
            return False
        present = self.machines[node].gpus
        if finding.check == INVENTORY and len(present) < (finding.limit or 0):
            return False
        answers = self._over_the_same_transport(node, finding.check, finding.speed, finding.transport)
        if finding.speed and finding.is_alarm:
            unjudged = self._unjudged.get((node, finding.check, finding.speed), ())
            answers += (each for each in unjudged if each.transport == finding.transport and finding.limit)
        if _is_a(Monitor, finding.check):  # It has a result of its own in each stage.
            answers = [each for each in answers if each.stage == finding.stage]
        if gpu := finding.gpu:
            places = [(each, own) for each in answers for own in ([each.gpu] if each.gpu else present)]
            answers = [each for each, own in places if _is_in_place_of(own, gpu)]
        if any(_still_falls_short(each, finding) for each in answers):
            return False
        return self._has_the_parts(node, finding) and any(_is_as_strict(each, finding) for each in answers)

    def _could_show_it(self, node: str, finding: Finding) -> bool:
        """A check can pass without the comparison, or the length of run, that the problem came from."""
        code = catalogue.code_of(finding)
        if code.cleared_by and (None, finding.check, code.cleared_by.name) not in self._codes:
            return False
        return not any((node, finding.check, note.name) in self._codes for note in code.not_cleared_with)

    def _has_the_parts(self, node: str, finding: Finding) -> bool:
        """The telemetry names no port in its pass, so for its findings the run's other checks show that one is up."""
        if finding.status == "skip" and not finding.waived and not verdicts.is_unfinished(finding):
            return True
        if _is_a(Monitor, finding.check):
            kinds = {check.part_kind for check in self._checks.values()}
            due = (part for part in finding.parts if any(part_names.is_a(kind, part) for kind in kinds))
            return self._parts[node, None].issuperset(due)
        due = (part for part in finding.parts if any(part_names.is_a(kind, part) for kind in _NAMED_IN_A_PASS))
        return self._parts[node, finding.check].issuperset(due)

    def _over_the_same_transport(
        self, node: str, check: str, speed: str | None = None, transport: Transport | None = None
    ) -> list[Finding]:
        """A gap in the links must be filled over the transport that the run's other nodes used."""
        if not transport and _is_a(PairCheck, check):
            transport = self._usual_transport
        return [each for each in self._measured.get((node, check, speed), ()) if transport in (None, each.transport)]

    def _does_not_apply(self, node: str, check: str) -> bool:
        """That a retest had no other node is no reason."""
        needs_others = check in self._checks and self._checks[check].meets_other_nodes and len(self._first.nodes) > 1
        return (node, check) in self._not_applicable and not needs_others

    def _went_through(self, node: str, stage: Stage) -> bool:
        checks = _checks.planned(self._first, stage)
        meetings = (check for check in checks if check.meets_other_nodes and len(self._first.nodes) > 1)
        return (
            (node, stage) in self._stages
            and (node, stage) not in self._unsettled
            and all(check.name in self._manifest.checks and self._counts_for(node, check.name) for check in checks)
            and all(self._over_the_same_transport(node, check.name) for check in meetings)
        )

    def _counts_for(self, node: str, name: str) -> bool:
        if name in self._other_commands:
            return False
        if not (check := self._checks.get(name) or _checks.find(name)):
            return not self._is_lighter
        if (node, name) in self._has_fewer_ranks or (self._trains_less and check.stage == "train"):
            return False
        if self._has_other_backend and check.stage == "fabric" and check.runs_on_ranks:
            return False
        return not self._is_lighter or check.level == "passive"


def _is_as_strict(answer: Finding, finding: Finding) -> bool:
    """A speed must reach the limit that it missed, whatever the retest was compared with. A new failure replaces it."""
    if not finding.speed or finding.limit is None or finding.status in ("pass", "skip"):
        return True
    return (answer.value or 0) >= finding.limit or (answer.waived or answer.status) in ("fail", finding.status)


def _still_falls_short(answer: Finding, finding: Finding) -> bool:
    """A link that is as narrow as before may now pass or only warn, because the node's other links are narrow too."""
    passed = catalogue.code_of(finding).reached_in
    if not passed or answer.code not in (finding.code, passed.name) or answer.status in ("fail", finding.status):
        return False
    return (answer.value or 0) < (finding.limit or 0)


def _unseen(findings: Iterable[Finding]) -> set[tuple[str | None, str, str]]:
    notable = (finding for finding in findings if finding.status != "pass")
    return {(f.node, f.check, f.code) for f in notable if catalogue.code_of(f).is_unseen}


def _is_in_place_of(now: Gpu | None, before: Gpu) -> bool:
    """The GPU may have been replaced, or a new mainboard may have given it another address."""
    if now and now.uuid and now.uuid == before.uuid:
        return True
    return bool(now and (now.pci_address == before.pci_address if before.pci_address else now.index == before.index))
