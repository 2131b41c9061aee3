"""Merges a retest into a run. An earlier finding is cleared only if the retest repeated the same test as strictly."""

import math
import operator
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Set
from typing import Any

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._checks.fabric.across_nodes import MetPairs
from gpu_probe._checks.fabric.nic_test import NicTest
from gpu_probe._judge import catalogue, coverage, shared, verdicts
from gpu_probe._judge.node import FEWER_RANKS
from gpu_probe._judge.renaming import renamed
from gpu_probe._model import part_names
from gpu_probe._model.check import GpuCheck, Monitor, PairCheck
from gpu_probe._model.config import LEVELS, Config, SiteCommand
from gpu_probe._model.records import INVENTORY, STAGES, Finding, Gpu, Manifest, Stage, Transport
from gpu_probe._model.report import Machine, Report, Retest

_NAMED_IN_A_PASS: tuple[part_names.Kind, ...] = ("gpu-pair", "rail", "port")
_STILL_COUNT = "still count: the retest did not test the same part, on the same transport, with as strict a limit."


def _checked_parts(finding: Finding) -> list[tuple[object, ...]]:
    part = finding.gpu.pci_address if finding.gpu else finding.parts
    return [(finding.check, node, part) for node in finding.named or [""]]


def _is_figure_of_the_job(finding: Finding) -> bool:
    """Such a figure, like the MFU, depends on the job's size. So only a retest of all nodes can replace it."""
    return not finding.named and not finding.is_alarm and finding.value is not None


def merged(report: Report, first: Manifest, retest: Report, manifest: Manifest, changed: Set[str]) -> Report:
    """Returns `report`, which covers the `first` run and earlier retests, merged with the next retest.

    The retest does not count for the `changed` checks, which it ran with another command or other settings.
    """
    retest = renamed(retest, report.nodes)
    known, results = set(report.nodes), _RetestResults(first, report, manifest, retest, changed)
    known_checks = _checks.known(manifest.config)
    new_nodes = [node for node in retest.nodes if node not in known]
    owed = [verdicts.LEFT_OUT("skip", check=s, stage=s, node=node) for s in first.stages for node in new_nodes]
    kept, cleared = list[Finding](), list[Finding]()
    for finding in (*report.findings, *owed):
        (cleared if results.clears(finding) else kept).append(finding)

    of_the_whole_job = {f.check for f in filter(_is_figure_of_the_job, retest.findings) if results.ran_on_all(f.check)}
    kept = [finding for finding in kept if not (finding.check in of_the_whole_job and _is_figure_of_the_job(finding))]
    reported = {(finding.node, finding.check) for finding in kept if finding.node in results.machines}

    def is_new(finding: Finding) -> bool:
        if _is_figure_of_the_job(finding):
            return finding.check in of_the_whole_job
        if not finding.named:  # A check that the retest left out is not a gap in the run.
            return finding.is_alarm and (finding.check in manifest.checks or finding.check not in known_checks)
        if finding.is_alarm or finding.waived or finding.code == verdicts.LEFT_OUT.name:
            return True
        return (finding.node, finding.check) not in reported or (finding.status == "pass" and results.clears(finding))

    problems = tuple(finding for finding in cleared if finding.is_alarm)
    remaining = sum(
        f.status in ("fail", "error") and bool(f.named) and set(f.named) <= results.machines.keys() for f in kept
    )
    note = results.note or f"Earlier problems of these nodes ({remaining:,}) {_STILL_COUNT}" * bool(remaining)
    with_problems = {place for f in retest.findings if f.is_alarm or f.waived for place in _checked_parts(f)}
    summary = Retest(
        run_folder=retest.run_folder,
        created=retest.created,
        nodes=retest.nodes,
        cleared=problems,
        found_again=tuple(finding for finding in problems if not with_problems.isdisjoint(_checked_parts(finding))),
        note=note,
    )
    kept += shared.moved_gpus(report.machines, results.machines, first.stages[0])
    machines = {machine.node: machine for machine in report.machines}
    machines |= {node: machine for node, machine in results.machines.items() if results.has_all_gpus(node)}
    report = replace(
        report,
        nodes=(*report.nodes, *new_nodes),
        stages={stage: "incomplete" for stage in STAGES if stage in (*report.stages, *retest.stages)},
        retests=(*report.retests, summary),
        machines=tuple(machines.values()),
        links=tuple({(link.nodes, link.path): link for link in (*report.links, *retest.links)}.values()),
    )
    return coverage.accounted(report, first, [*kept, *filter(is_new, retest.findings)])


def changed_checks(before: Config, after: Config) -> set[str]:
    """Returns the checks whose `[checks.NAME]` sections differ in a way that could change what they measure."""
    old, new = what_runs(before), what_runs(after)
    return {name for name in (*old, *new) if old.get(name) != new.get(name)}


def what_runs(config: Config) -> dict[str, dict[str, Any]]:
    """Returns, for each check that has any, the settings that a retest must repeat."""
    return {name: _what_runs(section) for name, section in config.checks.items() if section}


def _what_runs(section: dict[str, Any]) -> dict[str, Any]:
    if "command" not in section:
        return section  # A plug-in's limits cannot be told from its other settings.
    return {key: section.get(key, getattr(SiteCommand(""), key)) for key in ("command", "per", "exit_codes", "vote")}


def weight(config: Config) -> tuple[int, float]:
    """Returns the level and the burn-in time. A run with less of either can miss what another run found."""
    return LEVELS.index(config.level), config.burn_in_seconds


def loads_behind(finding: Finding, planned: Collection[str]) -> list[str]:
    """Returns the checks that must run for a monitor's problem to show again. By default that is the burn-in."""
    if not _is_a(Monitor, finding.check) or not finding.is_alarm:
        return []
    if finding.during:
        return [finding.during] if finding.during in planned else []
    return [name for name in planned if isinstance(check := _checks.find(name), GpuCheck) and check.duration][:1]


def pair_behind(finding: Finding) -> tuple[str, str] | None:
    """Returns the two nodes that must be paired to reproduce a problem. Each may work well with any other node."""
    check = _checks.find(finding.check)
    is_of_a_pair = len(finding.suspects) == 2 and isinstance(check, PairCheck) and not check.has_rule(NicTest)
    return (finding.suspects[0], finding.suspects[1]) if is_of_a_pair else None


def _is_a(kind: type, name: str) -> bool:
    return isinstance(_checks.find(name), kind)


class _RetestResults:
    """An index of what a retest measured, which decides which earlier findings it clears."""

    def __init__(self, first: Manifest, report: Report, manifest: Manifest, retest: Report, changed: Set[str]) -> None:
        self._first, self._manifest, self._nodes = first, manifest, report.nodes
        self._gpus_before = {machine.node: len(machine.gpus) for machine in report.machines}
        self.machines: dict[str, Machine] = {machine.node: machine for machine in retest.machines}
        self._measured: dict[tuple[str, str, str | None], list[Finding]] = defaultdict(list)
        """The key is node, check and speed. All findings of a check are also listed under the speed None."""
        self._unjudged: dict[tuple[str, str, str], list[Finding]] = defaultdict(list)
        """Speeds that had no reference in the retest. They can still be compared with an earlier finding's limit."""
        self._parts: dict[tuple[str, str | None], set[str]] = defaultdict(set)
        """The key is node and check. The parts of all checks are also listed under the check None."""
        self._codes: set[tuple[str | None, str, str]] = set()
        """Each entry has the node, the check and the code."""
        self._not_applicable: set[tuple[str, str]] = set()
        self._incomplete: set[tuple[str, str | None]] = set()
        """Each entry has a node, and a check or a stage that did not finish on it."""
        self._stages: set[tuple[str, Stage | None]] = set()
        for finding in retest.findings:
            self._codes.add((finding.node, finding.check, finding.code))
            for node in finding.named:
                self._stages.add((node, finding.stage))
                if finding.status == "error" or verdicts.is_unfinished(finding):
                    self._incomplete |= {(node, finding.check), (node, finding.stage)}
                elif finding.status != "skip" or finding.waived:
                    for speed in {None, finding.speed}:
                        self._measured[node, finding.check, speed].append(finding)
                    for check in (None, finding.check) if finding.status in ("pass", "fail") else ():
                        self._parts[node, check].update(finding.parts)
                elif finding.speed:
                    self._unjudged[node, finding.check, finding.speed].append(finding)
                elif catalogue.code_of(finding).gap == "not-applicable":
                    self._not_applicable.add((node, finding.check))

        hidden = _unavailable_readings(retest.findings) - _unavailable_readings(
            f for f in report.findings if f.node in self.machines
        )
        self._lost_readings = {(node, check) for node, check, _ in hidden}
        self._tested_pairs = MetPairs.of(retest)
        self._checks = {check.name: check for check in _checks.planned(first)}
        has_unknown_level = "level" in (*first.unknown_settings, *manifest.unknown_settings)
        self._is_lighter = has_unknown_level or any(map(operator.lt, weight(manifest.config), weight(first.config)))
        self._trains_less = any(map(operator.lt, manifest.config.training_size, first.config.training_size))
        transports = Counter(f.transport for f in report.findings if f.transport and f.transport != "nvlink")
        self._main_transport = max(transports, key=transports.__getitem__, default=None)
        ranks, ranks_before = manifest.config.ranks or 0, first.config.ranks or math.inf
        idle = ((node, check) for node, check, code in self._codes if code == FEWER_RANKS.name)
        self._has_fewer_ranks = set(idle if ranks < ranks_before else ())
        self._has_other_backend = manifest.config.backend != first.config.backend
        self._changed = changed & set(first.checks) & set(manifest.checks)
        self.note = ""
        if self._is_lighter:
            self.note = "It had a lower level or duration than the run, so it counts for passive checks only."
        elif self._trains_less and "train" in manifest.stages:
            self.note = "It trained less than the run, so it does not count for training."
        elif self._has_fewer_ranks:
            self.note = "It had fewer ranks than the run, so it does not count for the fabric or for training."
        elif self._has_other_backend and "fabric" in manifest.stages:
            self.note = f"It used {manifest.config.backend}, unlike the run, so it does not count for the collectives."
        elif self._changed:
            self.note = f"It does not count for {', '.join(sorted(self._changed))}, whose command or settings differed."
        elif not all(map(self.has_all_gpus, self.machines)):
            self.note = "It does not count for a node on which it had fewer GPUs than the run."

    def has_all_gpus(self, node: str) -> bool:
        return node in self.machines and len(self.machines[node].gpus) >= self._gpus_before.get(node, 0)

    def ran_on_all(self, check: str) -> bool:
        return all(
            self.has_all_gpus(node) and self._counts_for(node, check) and (node, check, None) in self._measured
            for node in self._nodes
        )

    def clears(self, finding: Finding) -> bool:
        if finding.named and finding.named[0] not in self.machines:
            return False
        if (pair := pair_behind(finding)) and not self._tested_pairs.includes(finding.check, pair):
            return False
        nodes = finding.named or (self._nodes if finding.is_alarm else ())
        return bool(nodes) and all(self.has_all_gpus(node) and self._clears_for(node, finding) for node in nodes)

    def _clears_for(self, node: str, finding: Finding) -> bool:
        if not self._could_reproduce(node, finding):
            return False
        is_gap = finding.check in (*STAGES, "run") and (finding.status == "error" or verdicts.is_unfinished(finding))
        if is_gap and finding.stage:
            return self._completed_stage(node, finding.stage)
        if not self._counts_for(node, finding.check) or (node, finding.check) in self._incomplete:
            return False
        loads = loads_behind(finding, self._first.checks)
        if not all((node, load, None) in self._measured and self._counts_for(node, load) for load in loads):
            return False
        if verdicts.is_unfinished(finding) and self._does_not_apply(node, finding.check):
            return True
        if (node, finding.check) in self._lost_readings:
            return False
        present = self.machines[node].gpus
        if finding.check == INVENTORY and len(present) < (finding.limit or 0):
            return False
        results = self._over_the_same_transport(node, finding.check, finding.speed, finding.transport)
        if finding.speed and finding.is_alarm:
            unjudged = self._unjudged.get((node, finding.check, finding.speed), ())
            results += (result for result in unjudged if result.transport == finding.transport and finding.limit)
        if _is_a(Monitor, finding.check):  # A monitor has a separate result in each stage.
            results = [result for result in results if result.stage == finding.stage]
        if gpu := finding.gpu:
            with_gpus = [
                (result, tested_gpu) for result in results for tested_gpu in ([result.gpu] if result.gpu else present)
            ]
            results = [result for result, tested_gpu in with_gpus if _is_same_or_replacement(tested_gpu, gpu)]
        if any(_still_falls_short(result, finding) for result in results):
            return False
        return self._has_the_parts(node, finding) and any(_is_as_strict(result, finding) for result in results)

    def _could_reproduce(self, node: str, finding: Finding) -> bool:
        """Returns whether the retest made the comparison, and ran long enough, to show the problem again."""
        code = catalogue.code_of(finding)
        if code.cleared_by and (None, finding.check, code.cleared_by.name) not in self._codes:
            return False
        return not any((node, finding.check, note.name) in self._codes for note in code.not_cleared_with)

    def _has_the_parts(self, node: str, finding: Finding) -> bool:
        """Returns whether the retest covered the finding's parts. For a monitor's port, any check may show it is up."""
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
        """Returns the retest's results on this transport. For a pair check, the default is the run's main transport."""
        if not transport and _is_a(PairCheck, check):
            transport = self._main_transport
        return [
            result for result in self._measured.get((node, check, speed), ()) if transport in (None, result.transport)
        ]

    def _does_not_apply(self, node: str, check: str) -> bool:
        """Returns whether the check does not apply to the node. The lack of a second node is not a valid reason."""
        needs_others = check in self._checks and self._checks[check].is_multi_node and len(self._first.nodes) > 1
        return (node, check) in self._not_applicable and not needs_others

    def _completed_stage(self, node: str, stage: Stage) -> bool:
        checks = _checks.planned(self._first, stage)
        multi_node_checks = (check for check in checks if check.is_multi_node and len(self._first.nodes) > 1)
        return (
            (node, stage) in self._stages
            and (node, stage) not in self._incomplete
            and all(check.name in self._manifest.checks and self._counts_for(node, check.name) for check in checks)
            and all(self._over_the_same_transport(node, check.name) for check in multi_node_checks)
        )

    def _counts_for(self, node: str, name: str) -> bool:
        if name in self._changed:
            return False
        if not (check := self._checks.get(name) or _checks.find(name)):
            return not self._is_lighter
        if (node, name) in self._has_fewer_ranks or (self._trains_less and check.stage == "train"):
            return False
        if self._has_other_backend and check.stage == "fabric" and check.runs_on_ranks:
            return False
        return not self._is_lighter or check.level == "passive"


def _is_as_strict(result: Finding, finding: Finding) -> bool:
    """Returns whether the retest reached the limit that the speed missed, or has a new failure that replaces it."""
    if not finding.speed or finding.limit is None or finding.status in ("pass", "skip"):
        return True
    return (result.value or 0) >= finding.limit or (result.waived or result.status) in ("fail", finding.status)


def _still_falls_short(result: Finding, finding: Finding) -> bool:
    """Detects a link that is as narrow as before, but now passes or only warns as the other links are narrow too."""
    passed = catalogue.code_of(finding).reached_in
    if not passed or result.code not in (finding.code, passed.name) or result.status in ("fail", finding.status):
        return False
    return (result.value or 0) < (finding.limit or 0)


def _unavailable_readings(findings: Iterable[Finding]) -> set[tuple[str | None, str, str]]:
    notable = (finding for finding in findings if finding.status != "pass")
    return {(f.node, f.check, f.code) for f in notable if catalogue.code_of(f).is_unavailable}


def _is_same_or_replacement(now: Gpu | None, before: Gpu) -> bool:
    """Returns whether this is the same GPU, which a new mainboard may have moved, or a replacement in its place."""
    if now and now.uuid and now.uuid == before.uuid:
        return True
    return bool(now and (now.pci_address == before.pci_address if before.pci_address else now.index == before.index))
