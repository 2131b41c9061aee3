"""Collects what a vendor needs to know about one node, from a run and its retests."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec.structs import replace

from gpu_probe import _checks
from gpu_probe._checks.health import drift, kernel_log, spec, telemetry
from gpu_probe._judge import verdicts
from gpu_probe._model import config_text
from gpu_probe._model.config import Config
from gpu_probe._model.records import Began, Finding, Gpu, NodeReady, Reading, Record
from gpu_probe._model.report import Report, verdict_of
from gpu_probe._parsers.host_names import short_name
from gpu_probe._parsers.kernel_log import Event
from gpu_probe._platform.hardware import GpuPlace, Hardware
from gpu_probe._report import repeat, words
from gpu_probe._report.as_csv import Row
from gpu_probe._report.bundle.redaction import Redactor
from gpu_probe._rules import node_groups
from gpu_probe._store.run_folder import Attempt

T = TypeVar("T")

_NOT_READ = "not read"
_NO_CHASSIS_SERIAL = "not read, as that needs root: run `dmidecode -s system-serial-number` on the node"
_OF_THE_FLEET = ("groups", "expected_nodes", "waivers", "drain.", "train.master_")


class Case(NamedTuple):
    """What the page of a bundle has beyond an ordinary report."""

    node: str
    state: str
    chassis_serial: str
    gpus: list[tuple[str, ...]]
    nics: list[tuple[str, ...]]
    commands: str


def own_report(report: Report, node: str, settings: dict[str, Any]) -> Report:
    """Returns the report with only this node, and with the findings about it or about the whole job."""

    def is_relevant(finding: Finding) -> bool:
        return not finding.named or node in finding.named

    findings = tuple(filter(is_relevant, report.findings))
    machines = tuple(machine for machine in report.machines if machine.node == node)
    retests = (
        replace(r, cleared=tuple(filter(is_relevant, r.cleared)), found_again=tuple(filter(is_relevant, r.found_again)))
        for r in report.retests
        if node in r.nodes
    )
    return replace(
        report,
        verdict=verdict_of(findings),
        stages={stage: verdict_of(f for f in findings if f.stage == stage) for stage in report.stages},
        nodes=(node,),
        gpus=sum(len(machine.gpus) for machine in machines),
        settings=settings,
        waivers=(),
        retests=tuple(replace(retest, nodes=(node,)) for retest in retests),
        findings=findings,
        machines=machines,
        links=tuple(
            replace(link, nodes=(node, *set(link.nodes) - {node})) for link in report.links if node in link.nodes
        ),
        coverage=(),
    )


def redactor_for(report: Report, attempts: Sequence[Attempt], node: str) -> Redactor:
    """Slurm's name for a node, its host name and the addresses that it gave its peers can all differ."""
    names: dict[str, set[str]] = {name: {name} for name in report.nodes}
    serials: set[str] = set()
    for attempt in attempts:
        for (stage, owner), files in attempt.record_files().items():
            if stage == "fabric" or stage == attempt.manifest.stages[0]:
                records = attempt.read(stage, owner, files)
                known = names.setdefault(owner, {owner})
                known.update(_names_in(records))
                for traits in _readings(records, drift.CHECK.name, drift.Traits):
                    if owner == node:
                        known.update(traits.serials.keys(), _serials_in(traits))
                    else:
                        serials.update(_serials_in(traits))
    others = {form: owner for owner, known in names.items() if owner != node for name in known for form in _forms(name)}
    own = {form for name in names[node] for form in _forms(name)}
    own |= {f.gpu.uuid for f in _all_findings(report) if f.node == node and f.gpu and f.gpu.uuid}
    own |= {gpu.uuid for machine in report.machines if machine.node == node for gpu in machine.gpus if gpu.uuid}
    return Redactor(own, others, {serial for serial in serials if serial.strip("0")})


def _all_findings(report: Report) -> Iterator[Finding]:
    yield from report.findings
    yield from (finding for retest in report.retests for finding in retest.cleared)


def _names_in(records: Sequence[Record]) -> Iterator[str]:
    for record in records:
        if isinstance(record, Began):
            yield record.hostname
        elif isinstance(record, NodeReady):
            yield from record.hosts


def _serials_in(traits: drift.Traits) -> Iterator[str]:
    yield from filter(None, (*traits.serials.values(), traits.hardware and traits.hardware.chassis_serial))


def _forms(name: str) -> set[str]:
    return {name, short_name(name)}


def _readings(records: Sequence[Record], check: str, layout: type[T]) -> Iterator[T]:
    for record in records:
        if isinstance(record, Reading) and record.check == check:
            with contextlib.suppress(msgspec.ValidationError):  # The findings report an impossible reading.
                yield record.decoded(layout)


def described(report: Report, own: Report, attempts: Sequence[Attempt]) -> Case:
    [node], gpus, hardware = own.nodes, dict[str, tuple[str | None, GpuPlace | None]](), Hardware()
    for attempt in attempts:  # A GPU that was replaced before a retest is still part of the case.
        records = attempt.load(node).records.get(("node", node), ())
        for traits in _readings(records, drift.CHECK.name, drift.Traits):
            hardware = traits.hardware or hardware
            gpus |= {uuid: (serial, hardware.gpu_places.get(uuid)) for uuid, serial in traits.serials.items()}
            gpus |= {uuid: (None, place) for uuid, place in hardware.gpu_places.items() if uuid not in gpus}
    known = [gpu for machine in own.machines for gpu in machine.gpus]
    known += (f.gpu for f in _all_findings(own) if f.node == node and f.gpu and (f.gpu.uuid or f.is_alarm))
    at_fault = {f.gpu.uuid or f.gpu.label for f in _all_findings(own) if f.is_alarm and f.node == node and f.gpu}
    rows = []
    for identity, gpu in {gpu.uuid or gpu.label: gpu for gpu in known}.items():
        serial, place = gpus.get(identity, (None, None))
        numbers = serial, *msgspec.structs.astuple(place or GpuPlace()), gpu.pci_address, gpu.uuid
        label = gpu.label + " (named in a finding)" * (identity in at_fault)
        rows.append((label, *(_NOT_READ if number is None else str(number) for number in numbers)))
    nics = [
        (hca.name, *(text or _NOT_READ for text in (hca.model, hca.firmware, hca.board_id, hca.pci_address)))
        for hca in hardware.hcas
    ]
    state, serial = verdicts.node_states(report)[node], hardware.chassis_serial or _NO_CHASSIS_SERIAL
    return Case(node, state, serial, rows, nics, _reproduction(own, attempts[0]))


def settings_for(config: Config, node: str) -> dict[str, Any]:
    """Returns the settings as they apply to this node, without those that describe the rest of the cluster."""
    changed = config_text.changes(node_groups.config_of(config, node))
    return {name: value for name, value in changed.items() if not name.startswith(_OF_THE_FLEET)}


def _reproduction(own: Report, first: Attempt) -> str:
    """Runs the checks that found a problem. One that telemetry found needs the load during which it appeared."""
    [node], manifest = own.nodes, first.manifest
    alarms = [finding for finding in _all_findings(own) if finding.is_alarm]
    names = {name for finding in alarms for name in (finding.check, finding.during)}
    checks = [check for check in _checks.known(manifest.config).values() if check.name in names]
    settings = dict(own.settings)
    is_enough = checks and {finding.check for finding in alarms} <= {check.name for check in checks}
    if is_enough and (telemetry.CHECK not in checks or any(check.loads_gpus for check in checks)):
        unused = ("skip", "require", *["spec."] * (spec.CHECK not in checks))
        settings = {name: value for name, value in settings.items() if not name.startswith(unused)}
        settings["only"] = [check.name for check in checks]
    needs_peers = any(check.is_multi_node or check.stage == "train" for check in checks) and len(manifest.nodes) > 1
    nodes = (node, "GOOD_NODE_1", "GOOD_NODE_2") if needs_peers else (node,)
    grants = {node: manifest.granted_gpus.get(node) or own.gpus} if needs_peers else {}
    lines = [
        "# Name two good nodes as partners, in place of GOOD_NODE_[1-2]." if needs_peers else f"# Run this on {node}."
    ]
    lines.append(repeat.commands(replace(manifest, nodes=nodes, granted_gpus=grants), settings))
    if not needs_peers and any(finding.speed and finding.limit for finding in alarms):
        lines.append("# Alone, a speed has no peers. Compare the new figure with the limit in the report.")
    return "\n".join(lines)


def kernel_lines(records: Sequence[Record]) -> Iterator[str]:
    """Yields the kernel's events from before the run and from under load. gpu-probe keeps one line of each."""
    for stored in _readings(records, kernel_log.CHECK.name, kernel_log.CHECK.reading):
        yield from (_line("before the run", event) for event in stored.events)
    for window in _readings(records, telemetry.CHECK.name, telemetry.Window):
        yield from (_line(f"during {window.load or 'start-up'}", event) for event in window.events)


def _line(when: str, event: Event) -> str:
    """An older run has only the fields of an Xid, and not its line."""
    uptime = "" if event.uptime is None else f", last at {event.uptime:,.0f} s after the boot"
    text = event.text or f"{event.kind} {event.code} on {event.address or event.uuid or 'an unknown device'}"
    return f"[{when}, {words.count(event.lines, 'line')}{uptime}] {text}"


def telemetry_rows(records: Sequence[Record]) -> Iterator[Row]:
    fields = (
        "temperature_c",
        "memory_temperature_c",
        "power_w",
        "sm_clock_mhz",
        "utilization_percent",
        "throttle_reasons",
    )
    yield "time", "load", "gpu", "uuid", *fields
    gpus: list[Gpu] = []
    for window in _readings(records, telemetry.CHECK.name, telemetry.Window):
        gpus = [section.gpu for section in window.thresholds] or gpus
        for gpu, table in zip(gpus, msgspec.json.decode(msgspec.json.encode(window.gpus)), strict=False):
            columns = (table.get(field) or [None] * len(window.times) for field in fields)
            for moment, *values in zip(window.times, *columns, strict=False):
                cells = (" ".join(value) if isinstance(value, list) else value for value in values)
                yield moment, window.load, gpu.index, gpu.uuid, *cells
