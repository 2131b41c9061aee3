"""Applies a site's waivers. They can waive a fail or a warning, but never an error."""

import difflib
from collections.abc import Sequence
from datetime import date, datetime, timezone

from msgspec.structs import asdict, replace

from gpu_probe import _checks
from gpu_probe._judge import catalogue
from gpu_probe._model.config import Config, Waiver
from gpu_probe._model.errors import UsageError, unknown_name
from gpu_probe._model.gpu_state import pci_address
from gpu_probe._model.records import BASELINE, Finding
from gpu_probe._model.report import WaiverUse
from gpu_probe._parsers.host_names import as_known_names
from gpu_probe._slurm.hostlists import expand_hosts


def validate(config: Config, also_known: Sequence[str] = ()) -> None:
    """Raises UsageError for a bad waiver, code to drain or list of expected nodes, before the run has started.

    `also_known` are the checks of a stored run, which may come from another config or from a missing plug-in.
    """
    names = [*_checks.known(config), *also_known, BASELINE] if config.waivers else []
    for waiver in config.waivers:
        if not waiver.check and not waiver.code:
            raise UsageError("a waiver must name a `check`, a `code` or both")
        if waiver.check and waiver.check not in names:
            raise unknown_name("check in a waiver", waiver.check, names)
        is_of_a_missing_plugin = waiver.check in also_known and waiver.check not in _checks.known(config)
        if waiver.code and not is_of_a_missing_plugin:
            _refuse_unknown_code(waiver.code, "a waiver")
    for code in config.drain.codes:
        _refuse_unknown_code(code, "drain.codes")
    for nodes in filter(None, (config.expected_nodes, *(waiver.nodes for waiver in config.waivers))):
        expand_hosts(nodes)


def _refuse_unknown_code(code: str, place: str) -> None:
    if code not in catalogue.of_a_run():
        close = difflib.get_close_matches(code[:100], catalogue.of_a_run(), n=1)
        hint = f"did you mean {close[0]!r}?" if close else "`gpu-probe checks --codes` lists them"
        raise UsageError(f"unknown code in {place} {code[:100]!r}: {hint}")


def applied(config: Config, findings: list[Finding], day: date, nodes: Sequence[str]) -> list[Finding]:
    valid = [(waiver, _hosts(waiver, nodes)) for waiver in config.waivers if day <= waiver.expires]

    def waive(finding: Finding) -> Finding:
        if waiver := next((waiver for waiver, hosts in valid if _covers(waiver, hosts, finding)), None):
            action = f"Waived until {waiver.expires}: {waiver.reason}"
            return replace(finding, status="skip", waived=finding.status, action=action)
        return finding

    return [waive(f) if f.status in ("fail", "warn") else f for f in findings] if valid else findings


def listed(config: Config, day: date) -> tuple[WaiverUse, ...]:
    return tuple(WaiverUse(**asdict(waiver), expired=day > waiver.expires) for waiver in config.waivers)


def counted(uses: Sequence[WaiverUse], findings: Sequence[Finding], nodes: Sequence[str]) -> tuple[WaiverUse, ...]:
    waived = [finding for finding in findings if finding.waived] if uses else []

    def count(use: WaiverUse) -> int:
        hosts = _hosts(use, nodes)
        return sum(_covers(use, hosts, finding) for finding in waived)

    return tuple(replace(use, findings=count(use) if waived and not use.expired else 0) for use in uses)


def today() -> date:
    return datetime.now(timezone.utc).date()


def _covers(waiver: Waiver | WaiverUse, hosts: frozenset[str], finding: Finding) -> bool:
    if waiver.check not in ("", finding.check) or waiver.code not in (None, finding.code):
        return False
    if waiver.nodes and not (finding.named and hosts.issuperset(finding.named)):
        return False
    names = (finding.gpu.index, finding.gpu.uuid, finding.gpu.pci_address) if finding.gpu else ()
    written = waiver.gpu and (pci_address(waiver.gpu) if ":" in waiver.gpu else waiver.gpu.lower())
    return written is None or written in (str(name).lower() for name in names if name is not None)


def _hosts(waiver: Waiver | WaiverUse, nodes: Sequence[str]) -> frozenset[str]:
    return frozenset(as_known_names(expand_hosts(waiver.nodes), nodes) if waiver.nodes else ())
