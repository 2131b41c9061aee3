"""Summarizes each run. Summaries are cached beside the runs to avoid judging again, and rebuilt when stale."""

import contextlib
import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from gpu_probe import __version__, _checks
from gpu_probe._checks.fabric.across_nodes import MetPairs
from gpu_probe._engine import judging
from gpu_probe._judge.renaming import renamed_finding, renamed_pair
from gpu_probe._judge.retests import weight, what_runs
from gpu_probe._judge.verdicts import AWAITING_REPAIR, node_states
from gpu_probe._model.config import Level
from gpu_probe._model.records import Finding
from gpu_probe._platform.files import write_atomic
from gpu_probe._report.problems import problems
from gpu_probe._store.run_folder import DRAINED, Attempt

log = logging.getLogger(__name__)

_FOLDER = ".history-index"


class Place(msgspec.Struct, frozen=True, array_like=True, gc=False):
    uuid: str
    node: str
    label: str
    pci_address: str | None


class Series(msgspec.Struct, frozen=True, array_like=True):
    """The values of one judged speed in one run."""

    check: str
    speed: str
    unit: str
    owners: list[str]
    """For each value, the GPU's UUID or the node's name."""
    values: list[float]


class RunSummary(msgspec.Struct, frozen=True, kw_only=True):
    stamp: str
    created: str
    level: Level
    """The run's level, or "passive" for any run that loaded no GPU."""
    weight: tuple[int, float]
    checks: list[str]
    settings: dict[str, dict[str, Any]]
    """The commands and plug-in settings with which the checks ran."""
    verdict: str
    nodes: list[str]
    """All nodes that were expected."""
    tested: list[str]
    """The nodes that were judged, which are those whose state is not "incomplete"."""
    measured: dict[str, list[int]]
    """For each check, the indices in `nodes` of the nodes on which it gave a result."""
    met: MetPairs
    passive_checks: list[str]
    gpus: list[Place]
    causes: list[Finding]
    """The failures and warnings that name a node, waived or not. Those that follow from another are in `effects`."""
    effects: list[Finding]
    speeds: list[Series]
    drained: dict[str, str]
    """Slurm's reason for each node that was out of service."""
    good: list[str]


def summarize(attempt: Attempt) -> RunSummary:
    stamp, path = _stamp(attempt), attempt.folder.path.parent / _FOLDER / attempt.folder.path.name
    with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeError):
        if (cached := msgspec.msgpack.decode(path.read_bytes(), type=RunSummary)).stamp == stamp:
            return cached
    log.info("reading %s", attempt.folder.path, extra={"activity": True})
    summary = _summarize(attempt, stamp)
    with contextlib.suppress(OSError):  # Without write permission this still works, only more slowly.
        path.parent.mkdir(exist_ok=True)
        write_atomic(path, msgspec.msgpack.encode(summary))
    return summary


def renamed(run: RunSummary, new_names: Mapping[str, str]) -> RunSummary:
    if new_names.keys().isdisjoint(run.nodes):
        return run

    def rename_all(names: list[str]) -> list[str]:
        return [new_names.get(name, name) for name in names]

    return replace(
        run,
        nodes=rename_all(run.nodes),
        tested=rename_all(run.tested),
        good=rename_all(run.good),
        drained=dict(zip(rename_all(list(run.drained)), run.drained.values(), strict=True)),
        met=replace(run.met, of_links=[renamed_pair(pair, new_names) for pair in run.met.of_links]),
        gpus=[replace(place, node=new_names.get(place.node, place.node)) for place in run.gpus],
        causes=[renamed_finding(finding, new_names) for finding in run.causes],
        effects=[renamed_finding(finding, new_names) for finding in run.effects],
        speeds=[replace(series, owners=rename_all(series.owners)) for series in run.speeds],
    )


def forget_removed_runs(results: Path) -> None:
    with contextlib.suppress(OSError):
        for path in (results / _FOLDER).iterdir():
            if not (results / path.name).exists() and not path.name.startswith("."):
                path.unlink()


def _stamp(attempt: Attempt) -> str:
    """Returns a cache key that changes with the records, the manifest, and the rules by which they are judged."""
    files = []
    with contextlib.suppress(OSError), os.scandir(attempt.path) as entries:
        for entry in (entry for entry in entries if entry.name.endswith((".jsonl", DRAINED))):
            files.append((entry.name, (status := entry.stat()).st_size, status.st_mtime_ns))
    known = [check.name for check in _checks.planned(attempt.manifest)]  # A plug-in may have been installed since.
    return hashlib.sha256(
        msgspec.msgpack.encode([__version__, known, attempt.manifest, repr(sorted(files))])
    ).hexdigest()


def _summarize(attempt: Attempt, stamp: str) -> RunSummary:
    manifest = attempt.manifest
    report = judging.judge(attempt, today=datetime.fromisoformat(manifest.created).date())
    has_load = any(check.loads_gpus for check in _checks.planned(manifest))
    positions = {node: index for index, node in enumerate(report.nodes)}
    measured, inconclusive, series = defaultdict(set), set(), dict[tuple[str, str], Series]()
    findings = [
        replace(f, status=f.waived) if f.waived else f for f in report.findings if f.code != AWAITING_REPAIR.name
    ]
    for f in (f for f in findings if f.status != "skip"):
        if f.status == "error" or f.suspects:
            inconclusive |= {(f.check, node) for node in f.named}
        elif f.node:
            measured[f.check].add(f.node)
            if f.speed and f.value:
                entry = series.setdefault((f.check, f.speed), Series(f.check, f.speed, f.unit or "", [], []))
                entry.owners.append((f.gpu and f.gpu.uuid) or f.node)
                entry.values.append(f.value)
    folded = problems(f for f in findings if f.named and f.status in ("fail", "warn"))
    states = node_states(report)
    return RunSummary(
        stamp=stamp,
        created=report.created,
        level=report.level if has_load else "passive",
        weight=weight(manifest.config),
        checks=list(manifest.checks),
        settings=what_runs(manifest.config),
        verdict=report.verdict,
        nodes=list(report.nodes),
        tested=[node for node, state in states.items() if state not in ("incomplete", "awaiting-repair")],
        good=[node for node, state in states.items() if state in ("pass", "warn")],
        drained=attempt.drained(),
        measured={
            c: [positions[node] for node in nodes if (c, node) not in inconclusive] for c, nodes in measured.items()
        },
        met=MetPairs.of(report),
        passive_checks=[check.name for check in _checks.planned(manifest) if check.level == "passive"],
        gpus=[Place(g.uuid, m.node, g.label, g.pci_address) for m in report.machines for g in m.gpus if g.uuid],
        causes=[finding for problem in folded for finding in problem.findings],
        effects=[finding for problem in folded for finding in problem.effects],
        speeds=list(series.values()),
    )
