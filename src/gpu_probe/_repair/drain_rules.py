"""Chooses, by the `[drain]` settings, the findings that take a node out of service."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._checks.health import inventory, kernel_log
from gpu_probe._judge import catalogue
from gpu_probe._model.config import Config
from gpu_probe._model.records import Finding
from gpu_probe._model.report import Report
from gpu_probe._repair import reasons
from gpu_probe._repair.memory import Memory, NodeMemory
from gpu_probe._report.problems import problems
from gpu_probe._rules.node_records import NodeRecords
from gpu_probe._store.run_folder import Attempt

RECENT_SECONDS = 15 * 60
"""With no earlier look to go by, an older event may have been dealt with already."""


class Choice(NamedTuple):
    reason: str
    lacks_only_gpus: bool
    """Whether all that is wrong is that no GPU can be used, which is right for a node that has none."""


class DrainRules:
    def __init__(self, attempt: Attempt, report: Report, config: Config, memory: Memory) -> None:
        self._attempt, self._report, self._config, self._memory = attempt, report, config, memory
        self._alarms: dict[str, list[Finding]] = defaultdict(list)
        for f in report.findings:
            if f.is_alarm and f.node and not f.suspects and not catalogue.code_of(f).is_of_the_job:
                self._alarms[f.node].append(f)
        # Between two runs of any other kind, a node may have been repaired.
        self._is_a_hook = report.level == "passive" and len(report.nodes) == 1
        self._chosen_events: list[kernel_log.PastEvent] = []

    def choose(self) -> dict[str, Choice]:
        """Returns the nodes to drain, and counts this run's errors."""
        for node in self._report.nodes:
            self._count_errors(node)
        chosen = {node: list(self._chosen(node, alarms)) for node, alarms in self._alarms.items()}
        return {node: self._choice(findings) for node, findings in chosen.items() if findings}

    def remember(self, is_dealt_with: Callable[[kernel_log.PastEvent], bool]) -> None:
        """An event that selected its node stays new until it is dealt with, so that the next look tries again."""
        for node in self._report.nodes if self._is_a_hook else ():
            if (events := self._events(node)) is not None:
                pending = {event.key for event in self._chosen_events if not is_dealt_with(event)}
                seen = frozenset(event.key for event in events) - pending
                self._memory.nodes[node] = replace(self._memory.nodes[node], events=seen)
        self._memory.save()

    def _count_errors(self, node: str) -> None:
        known, attempt = self._memory.nodes.get(node, NodeMemory()), self._report.attempt
        if known.attempt != attempt:
            errors = {_identity(finding) for finding in self._alarms.get(node, ()) if finding.status == "error"}
            known = replace(known, attempt=attempt, errors={error: known.errors.get(error, 0) + 1 for error in errors})
        self._memory.nodes[node] = known

    def _chosen(self, node: str, alarms: Sequence[Finding]) -> Iterator[Finding]:
        rules, repeats = self._config.drain, self._memory.nodes[node].errors
        logged = [f for f in alarms if f.check == kernel_log.CHECK.name and f.status == "warn"]
        new = self._new_events(node) if logged and (rules.fatal_events or rules.codes) else []
        for f in alarms:
            if f in logged:
                events = [event for event in new if _identity(event.finding) == _identity(f)]
                is_fatal = any(event.finding.status == "fail" for event in events)
                if (rules.fatal_events and is_fatal) or (events and f.code in rules.codes):
                    self._chosen_events += events
                    yield f
            elif (
                (rules.failures and f.status == "fail")
                or (rules.unusable and f.status == "error" and self._is_unusable(node, f))
                or (rules.repeats and f.status == "error" and repeats.get(_identity(f), 0) >= rules.repeats)
                or f.code in rules.codes
            ):
                yield f

    def _is_unusable(self, node: str, finding: Finding) -> bool:
        if finding.code not in (inventory.NO_GPU.name, inventory.GPU_HIDDEN.name):
            return catalogue.code_of(finding).is_unusable
        # A job that asked for no GPU, or for only some, says nothing about the others.
        seen = self._records(node).inventory
        is_granted = self._attempt.manifest.granted_gpus.get(node) or (seen and seen.granted)
        return bool(is_granted or (seen and not seen.as_configured(self._config).confined))

    def _new_events(self, node: str) -> list[kernel_log.PastEvent]:
        known = self._memory.nodes[node].events if self._is_a_hook else None
        events = self._events(node) or ()
        return [event for event in events if (event.age <= RECENT_SECONDS if known is None else event.key not in known)]

    def _events(self, node: str) -> list[kernel_log.PastEvent] | None:
        """Returns None if the run did not read the node's kernel log."""
        for _, evidence in self._records(node).evidence_by_rank(self._attempt.manifest, kernel_log.CHECK):
            return list(kernel_log.past_events(evidence))
        return None

    def _records(self, node: str) -> NodeRecords:
        return NodeRecords(node, self._attempt.load(node).records.get(("node", node), []))

    def _choice(self, findings: Sequence[Finding]) -> Choice:
        checks = (_checks.find(finding.check, self._config) for finding in findings)
        under_load = any(check.level != "passive" if check else self._config.level != "passive" for check in checks)
        reason = reasons.for_finding(problems(findings)[0].findings[0], self._config, under_load)
        return Choice(reason, all(finding.code == inventory.NO_GPU.name for finding in findings))


def _identity(finding: Finding) -> str:
    gpu = (finding.gpu.pci_address or finding.gpu.label) if finding.gpu else ""
    return " ".join((finding.check, finding.code, gpu, *finding.parts))
