"""Runs the healthy controls, then each fault in a run of its own, and scores them."""

import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

from msgspec.structs import replace

from gpu_probe import _report
from gpu_probe._checks import CHECKS, ON_REQUEST
from gpu_probe._checks.compute import burn, sm, sm_votes
from gpu_probe._checks.rdma import measuring
from gpu_probe._drill import h100, runs, scorecard, scoring
from gpu_probe._drill.edits import EDITS, Node
from gpu_probe._drill.scenarios import Planner, site_command
from gpu_probe._drill.scoring import Control, Score
from gpu_probe._drill.spec import SLICES_VARY, CannotInject, Fault, Scenario
from gpu_probe._engine import judging, parallel_sizes
from gpu_probe._model.comparisons import FromOtherChecks
from gpu_probe._model.config import Config
from gpu_probe._model.errors import SetupError
from gpu_probe._model.gpu_state import Card
from gpu_probe._model.records import Manifest
from gpu_probe._model.report import Report
from gpu_probe._report import words
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._rules.tables import speeds
from gpu_probe._rules.votes import MIN_PEERS
from gpu_probe._store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Drill:
    def __init__(self, site: Config, folder: Path) -> None:
        self._site, self._folder, self._began = site, folder, time.monotonic()
        self._gpus = 0 if site.rehearsal else parallel_sizes.count_gpus(site.timeouts.check)
        if not self._gpus and not site.rehearsal:
            action = "`gpu-probe run --level passive` says why. With --device cpu the drill is a rehearsal."
            raise SetupError("no NVIDIA GPU can be used", action)
        self._planner = Planner(site, self._gpus)
        self._controls: list[Control] = []
        self._healthy = h100.RECORDS if site.rehearsal else None
        self._card: Card | None = None
        self._sm_parts: set[str] = set()
        self._unusable: dict[Scenario, str] = {}
        self._hardware = "On the CPU, with the recorded readings of an H100"

    def run(self, faults: Sequence[Fault], all_controls: bool, repeats: int) -> scorecard.Scorecard:
        wanted = {fault.scenario for fault in faults if not self._why_not(fault)}
        if "copies" in wanted and not self._healthy:
            wanted.add("node")
        scenarios = [
            scenario for scenario in get_args(Scenario) if scenario in wanted or (all_controls and scenario != "copies")
        ]
        for number in range(1, repeats + 1):
            for scenario in (scenario for scenario in scenarios if number == 1 or scenario != "copies"):
                self._control(scenario, number)
        scores = tuple(map(self._score, faults))
        everything: list[Control | Score] = [*self._controls, *scores]
        return scorecard.Scorecard(
            verdict=scorecard.verdict_of(scores, self._controls),
            rehearsal=self._site.rehearsal,
            hardware=self._hardware,
            seconds=round(time.monotonic() - self._began, 1),
            folder=words.printable(str(self._folder)),
            findings=tuple(finding for result in everything for finding in result.false_alarms),
            faults=scores,
            controls=tuple(self._controls),
        )

    def _why_not(self, fault: Fault) -> str | None:
        if all(name in CHECKS and CHECKS[name].has_rule(FromOtherChecks) for name in fault.checks):
            return None
        if fault.scenario == "rdma" and (why := measuring.why_no_floor(self._site)):
            return why
        if self._site.rehearsal:
            if fault.scenario == "copies" and CHECKS.keys() - h100.checks() >= set(fault.checks):
                return "the recorded H100 has no reading of this check"
            if fault.scenario in ("kernels", "pulse", "vote"):
                return "it takes an NVIDIA GPU"
            return "a rehearsal does not judge speed" if fault.is_timed else None
        if ON_REQUEST.issuperset(fault.checks) and self._site.checks.keys().isdisjoint(fault.checks):
            return f"the config has no section [checks.{fault.checks[0]}]"
        if fault.needs_majority and self._gpus < MIN_PEERS:
            return f"it takes {MIN_PEERS} GPUs"
        if self._sm_parts and not self._sm_parts.issuperset(part for part in fault.parts if part.startswith("unit:")):
            return "the kernels reach no such unit on this GPU"
        return self._unusable.get(fault.scenario) or (self._why_no_speed_fails() if fault.is_timed else None)

    def _why_no_speed_fails(self) -> str | None:
        if not self._card or self._card.is_slice:
            return SLICES_VARY if self._card else None
        reference = speeds.burn(self._card, self._site.limits)
        if self._gpus < MIN_PEERS and not (reference and reference.fail):
            return f"it takes {MIN_PEERS} GPUs or limits.burn_min_tflops to fail this model's speed"
        return None

    def _control(self, scenario: Scenario, number: int) -> None:
        if not (manifest := self._planner.plan(scenario, None)):
            return
        report, seconds = self._run(f"control-{scenario}-{number}", scenario, manifest)
        alarms = tuple(finding for finding in report.findings if finding.is_alarm)
        needs_whole_gpus = "node" not in manifest.stages or scenario == "pulse"
        if needs_whole_gpus and any(gpu.is_slice for node in report.machines for gpu in node.gpus):
            self._unusable[scenario] = "it takes whole GPUs, and MIG is on"
            return
        if report.verdict == "incomplete" and number == 1:
            error = next(finding for finding in alarms if finding.status == "error")
            raise SetupError(
                f"the drill needs a healthy run, and {report.run_folder} is incomplete: {error.message.rstrip('.')}",
                error.action,
            )
        log.info("healthy %s run: %s", scenario, report.verdict)
        self._controls.append(
            Control(scenario=scenario, seconds=seconds, false_alarms=alarms, run_folder=report.run_folder)
        )
        if scenario != "copies" and (gpus := report.machines[0].gpus if report.machines else ()):
            self._hardware = f"On {len(gpus)} x {gpus[0].name}"
        if scenario == "kernels":
            records = RunFolder(Path(report.run_folder)).current().load().records["node", manifest.nodes[0]]
            for reading in NodeRecords(manifest.nodes[0], records).readings[sm.CHECK.name, 0]:
                self._sm_parts = set(sm_votes.parts(units=reading.decoded(sm.Votes).digests))
        if scenario == "node" and not self._healthy:
            attempt, [node] = RunFolder(Path(report.run_folder)).current(), manifest.nodes
            self._healthy = attempt.record_path("node", node)
            self._card = next(
                iter(NodeRecords(node, attempt.load().records["node", node], [burn.CHECK]).cards.values()), None
            )

    def _score(self, fault: Fault) -> Score:
        score = replace(Score.of(fault), not_run=self._why_not(fault))
        control = next((control for control in self._controls if control.scenario == fault.scenario), None)
        if control and not score.not_run and (manifest := self._planner.plan(fault.scenario, fault, control.seconds)):
            try:
                report, seconds = self._run(fault.name, fault.scenario, manifest, fault)
                score = replace(scoring.score(fault, manifest, report, control.false_alarms), seconds=seconds)
            except CannotInject as error:
                score = replace(score, not_run=str(error))
        log.info("%s: %s", fault.name, scorecard.outcome(score))
        return score

    def _run(
        self, name: str, scenario: Scenario, manifest: Manifest, fault: Fault | None = None
    ) -> tuple[Report, float]:
        log.info("%s: running", name, extra={"activity": True})
        began = time.monotonic()
        copies = self._copies(manifest, fault) if scenario == "copies" else None
        attempt = RunFolder(self._folder / name).publish(manifest)
        if copies:
            runs.write(attempt, copies)
        else:
            runs.live(attempt, site_command(scenario, fault))
        report = judging.judge(attempt)
        _report.store(report, _report.BRIEF_FORMATS)
        return report, round(time.monotonic() - began, 1)

    def _copies(self, manifest: Manifest, fault: Fault | None) -> dict[str, Node]:
        assert self._healthy
        nodes = runs.copies(manifest, self._healthy)
        try:
            if fault:
                EDITS[fault.name](nodes[manifest.nodes[-1]])
        except CannotInject:
            # A check that is turned off has left no reading to edit, and then the fault is missed.
            if fault and not all(check in CHECKS and check not in manifest.checks for check in fault.checks):
                raise
        return nodes
