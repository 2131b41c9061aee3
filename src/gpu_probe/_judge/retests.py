"""Lays a retest over a run. An earlier finding goes only where the retest has answered the same question as well."""

import operator
from collections import defaultdict
from collections.abc import Collection

from msgspec.structs import replace

from gpu_probe._checks import CHECKS, burn, links, of_stage, replicas, telemetry, training
from gpu_probe._conclusions import Machine, Report, Retest
from gpu_probe._config import LEVELS, Config
from gpu_probe._judge import fingerprints, standing
from gpu_probe._judge.renaming import renamed
from gpu_probe._records import STAGES, Finding, Gpu, Manifest, Stage


def merged(report: Report, first: Manifest, retest: Report, manifest: Manifest) -> Report:
    """`report` is of the `first` run and the retests so far. `retest` and `manifest` are the next one's."""
    retest = renamed(retest, report.nodes)
    known, answers = set(report.nodes), _Answers(first, report, manifest, retest)
    newcomers = [node for node in retest.nodes if node not in known]
    owed = [Finding("skip", standing.LEFT_OUT, "", stage, stage, node) for stage in first.stages for node in newcomers]
    kept, cleared = list[Finding](), list[Finding]()
    for finding in (*report.findings, *owed):
        (cleared if answers.settle(finding) else kept).append(finding)

    told = {(finding.node, finding.check) for finding in kept if finding.node in answers.machines}

    def is_news(finding: Finding) -> bool:
        if not finding.named:  # What the retest left out is no gap in the run.
            return finding.is_alarm and (finding.check in manifest.checks or finding.check not in CHECKS)
        if finding.is_alarm or finding.waived or finding.message == standing.LEFT_OUT:
            return True
        return (finding.node, finding.check) not in told or (finding.status == "pass" and answers.settle(finding))

    problems = tuple(finding for finding in cleared if finding.is_alarm)
    summary = Retest(
        run_folder=retest.run_folder, created=retest.created, nodes=retest.nodes, cleared=problems, note=answers.note
    )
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
    return standing.concluded(report, [*kept, *filter(is_news, retest.findings)])


def weight(config: Config) -> tuple[int, float]:
    """A run that has less of either can miss what another has found."""
    return LEVELS.index(config.level), burn.seconds(config)


def loads_behind(finding: Finding, planned: Collection[str]) -> list[str]:
    """What has to run for a watcher's problem to show again."""
    if finding.check != telemetry.CHECK.name or not finding.is_alarm:
        return []
    return [load for load in [telemetry.load_of(finding) or burn.CHECK.name] if load in planned]


def pair_behind(finding: Finding) -> frozenset[str] | None:
    """The two that have to meet for a problem to show again. Each may do well with any other."""
    return frozenset(finding.suspects) if finding.check == links.CHECK.name and len(finding.suspects) == 2 else None


class _Answers:
    """What a retest has measured."""

    def __init__(self, first: Manifest, report: Report, manifest: Manifest, retest: Report) -> None:
        self._first, self._manifest, self._nodes = first, manifest, report.nodes
        self._gpus_before = {machine.node: len(machine.gpus) for machine in report.machines}
        self.machines: dict[str, Machine] = {machine.node: machine for machine in retest.machines}
        self._measured: dict[tuple[str, str, str | None], list[Gpu | None]] = defaultdict(list)
        self._unsettled: set[tuple[str, str | None]] = set()
        """Node, and check or stage."""
        self._stages: set[tuple[str, Stage | None]] = set()
        for finding in retest.findings:
            for node in finding.named:
                self._stages.add((node, finding.stage))
                if finding.status == "error" or standing.is_unfinished(finding):
                    self._unsettled |= {(node, finding.check), (node, finding.stage)}
                elif finding.status != "skip" or finding.waived:
                    for speed in {None, finding.speed}:
                        self._measured[node, finding.check, speed].append(finding.gpu)

        self._met = {frozenset(link.nodes) for link in retest.links}
        self._is_lighter = any(map(operator.lt, weight(manifest.config), weight(first.config)))
        self._trains_less = any(map(operator.lt, training.sizes(manifest.config), training.sizes(first.config)))
        self._has_replicas = any(finding.rank for finding in retest.findings if finding.stage == "train")
        self._has_learnt = any((finding.status, finding.unit) == ("pass", "loss") for finding in retest.findings)
        unseen = fingerprints.ALONE, fingerprints.ONLY_IN_ITS_NODE
        self._not_compared = {(f.node, f.check) for f in retest.findings if f.message in unseen}
        self.note = ""
        if self._is_lighter:
            self.note = "Its level or duration is under the run's, so it counts for passive checks only."
        elif self._trains_less and "train" in manifest.stages:
            self.note = "It trained less than the run, so it does not count for training."
        elif not all(map(self.is_whole, self.machines)):
            self.note = "Where it had fewer of a node's GPUs than the run, it does not count."

    def is_whole(self, node: str) -> bool:
        return node in self.machines and len(self.machines[node].gpus) >= self._gpus_before.get(node, 0)

    def settle(self, finding: Finding) -> bool:
        if finding.named and finding.named[0] not in self.machines:
            return False
        if (pair := pair_behind(finding)) and pair not in self._met:
            return False
        nodes = finding.named or (self._nodes if finding.is_alarm else ())
        return bool(nodes) and all(self.is_whole(node) and self._settle_for(node, finding) for node in nodes)

    def _settle_for(self, node: str, finding: Finding) -> bool:
        if not self._could_show_it(node, finding):
            return False
        is_gap = finding.check in (*STAGES, "run") and (finding.status == "error" or standing.is_unfinished(finding))
        if is_gap and finding.stage:
            return self._went_through(node, finding.stage)
        if not self._counts_for(finding.check) or (node, finding.check) in self._unsettled:
            return False
        if not all((node, load, None) in self._measured for load in loads_behind(finding, self._first.checks)):
            return False
        measured, present = self._measured.get((node, finding.check, finding.speed), ()), self.machines[node].gpus
        if finding.unit == "GPUs" and len(present) < (finding.limit or 0):
            return False
        if not (gpu := finding.gpu):
            return bool(measured)
        # By its place, since the GPU may have been replaced.
        return any(_is_in_place_of(each, gpu) for each in (present if None in measured else measured))

    def _could_show_it(self, node: str, finding: Finding) -> bool:
        """A check can pass without the comparison, or the length of run, that the problem came from."""
        if finding.unit == replicas.UNIT:
            return self._has_replicas
        if finding.unit == "loss":
            return self._has_learnt
        return not fingerprints.is_from_a_vote(finding) or (node, finding.check) not in self._not_compared

    def _went_through(self, node: str, stage: Stage) -> bool:
        checks = of_stage(self._first.checks, stage)
        meetings = (check for check in checks if check.meets_other_nodes and len(self._first.nodes) > 1)
        return (
            (node, stage) in self._stages
            and (node, stage) not in self._unsettled
            and all(check.name in self._manifest.checks and self._counts_for(check.name) for check in checks)
            and all((node, check.name, None) in self._measured for check in meetings)
        )

    def _counts_for(self, check: str) -> bool:
        if self._trains_less and check in CHECKS and CHECKS[check].stage == "train":
            return False
        return not self._is_lighter or (check in CHECKS and CHECKS[check].level == "passive")


def _is_in_place_of(now: Gpu | None, before: Gpu) -> bool:
    return bool(now and (now.pci_address == before.pci_address if before.pci_address else now.index == before.index))
