"""Compares a report with the fault that was injected. These functions are pure."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec

from gpu_probe._drill.spec import Entry, Fault, Scenario
from gpu_probe._model.records import Finding, Manifest
from gpu_probe._model.report import Report


class Score(msgspec.Struct, frozen=True, kw_only=True):
    """The result of one fault. Its fields are public, because they are those of the JSON scorecard."""

    name: str
    area: str
    what: str
    enters: Entry
    scenario: Scenario = msgspec.field(name="arena")
    not_run: str | None = None
    """Says why the fault cannot be injected on this machine."""
    detected: bool = False
    right_culprit: bool = False
    nobody_else_blamed: bool = False
    right_action: bool = False
    """The finding has one of the fault's codes, and an action."""
    seconds: float | None = None
    finding: Finding | None = None
    """This is the finding that reports the fault best."""
    false_alarms: tuple[Finding, ...] = ()
    run_folder: str | None = None

    @classmethod
    def of(cls, fault: Fault) -> "Score":
        return cls(name=fault.name, area=fault.area, what=fault.what, enters=fault.enters, scenario=fault.scenario)

    @property
    def is_caught(self) -> bool:
        return self.detected and self.right_culprit and self.nobody_else_blamed and self.right_action


class Control(msgspec.Struct, frozen=True, kw_only=True):
    """The result of a run with no fault. Its fields are public, like those of `Score`."""

    scenario: Scenario = msgspec.field(name="arena")
    seconds: float
    false_alarms: tuple[Finding, ...]
    run_folder: str


class _Culprit(NamedTuple):
    node: str
    gpu: int | None
    rank: int | None

    def is_named_by(self, finding: Finding, as_a_suspect: bool) -> bool:
        if as_a_suspect:
            return finding.suspects == (self.node,)
        gpu = finding.gpu.index if finding.gpu else None
        return finding.node == self.node and self.gpu in (None, gpu) and self.rank in (None, finding.rank)

    def is_alone_in(self, finding: Finding) -> bool:
        other_gpu = finding.gpu and self.gpu not in (None, finding.gpu.index)
        other_rank = finding.rank is not None and self.rank not in (None, finding.rank)
        return set(finding.named) == {self.node} and not other_gpu and not other_rank


def score(fault: Fault, manifest: Manifest, report: Report, control_alarms: Sequence[Finding]) -> Score:
    """Scores a report. The `control_alarms` count against the control, and not for or against the fault."""
    known, culprit = set(map(_kind, control_alarms)), _culprit(fault, manifest, report)
    alarms = [finding for finding in report.findings if finding.is_alarm and _kind(finding) not in known]
    detecting = [finding for finding in alarms if finding.check in fault.checks and finding.status in fault.statuses]
    naming = [finding for finding in detecting if culprit.is_named_by(finding, fault.blames == "storage")]
    naming = [finding for finding in naming if not fault.parts or finding.parts == fault.parts]
    expected = [finding for finding in naming or detecting if _is_expected(fault, finding)]
    before = (finding for finding in control_alarms if finding.check in fault.checks and culprit.is_alone_in(finding))
    if not detecting and any(_is_expected(fault, finding) for finding in before):
        return msgspec.structs.replace(Score.of(fault), not_run="the machine has that alarm already")
    # To fail hardware for what is not its fault is a false blame too.
    false = [f for f in alarms if not culprit.is_alone_in(f) or (f.status == "fail" and "fail" not in fault.statuses)]
    return msgspec.structs.replace(
        Score.of(fault),
        detected=bool(detecting),
        right_culprit=bool(naming),
        nobody_else_blamed=not false,
        right_action=bool(expected),
        finding=next(iter(expected or naming or detecting or alarms), None),
        false_alarms=tuple(false),
        run_folder=report.run_folder,
    )


def _is_expected(fault: Fault, finding: Finding) -> bool:
    return finding.code in fault.codes and bool(finding.action.strip())


def _culprit(fault: Fault, manifest: Manifest, report: Report) -> _Culprit:
    """Returns where the engine injects a fault: in the last node's first GPU, or in training's last rank."""
    node = manifest.nodes[-1]
    if fault.blames != "gpu":
        return _Culprit(node, None, None)
    gpus = next((machine.gpus for machine in report.machines if machine.node == node), ())
    last = (manifest.config.ranks or 1) - 1
    rank = {"training": last, "llm": last, "collectives": 0}.get(fault.scenario)
    return _Culprit(node, gpus[(rank or 0) % len(gpus)].index if gpus else None, rank)


def _kind(finding: Finding) -> Hashable:
    return finding.check, finding.status, finding.named, finding.gpu, finding.rank, finding.code
