"""The contents of a report. The fields are public in the JSON report: new ones may be added, but none may change."""

from collections.abc import Iterable
from datetime import date
from typing import Any, Literal

import msgspec

from gpu_probe._model.config import Level
from gpu_probe._model.records import SCHEMA, Finding, Gpu, Purpose, Stage

Verdict = Literal["pass", "warn", "fail", "incomplete"]
Blame = Literal["machine", "setup", "program", "scheduler", "unknown"]
Confidence = Literal["certain", "likely", "possible"]
CoverageState = Literal["covered", "not-applicable", "left-out", "owed"]


class Machine(msgspec.Struct, frozen=True, kw_only=True):
    """A node's hardware and software, as far as the run saw them."""

    node: str
    tested: str
    """The start time of the run that tested the node."""
    model: str = ""
    gpus: tuple[Gpu, ...] = ()
    serials: dict[str, str] = {}
    """The serial numbers, keyed by GPU UUID."""
    versions: dict[str, str] = {}


class Link(msgspec.Struct, frozen=True, kw_only=True):
    """The latest result between two nodes."""

    nodes: tuple[str, str]
    path: Purpose
    gbps: float | None
    """The GB/s of the slowest rail. It is null if a rail did not finish, or carried wrong values."""


class WaiverUse(msgspec.Struct, frozen=True, kw_only=True):
    check: str
    """It is empty for a waiver that names only a code."""
    code: str | None = None
    nodes: str | None
    gpu: str | None
    reason: str
    expires: date
    expired: bool
    findings: int = 0
    """How many findings the waiver applied to."""


class Retest(msgspec.Struct, frozen=True, kw_only=True):
    run_folder: str
    created: str
    nodes: tuple[str, ...]
    cleared: tuple[Finding, ...]
    """The earlier problems that no longer count, because the retest's own results replace them."""
    found_again: tuple[Finding, ...] = ()
    """Those of `cleared` for which the retest has a problem of the same check on the same part."""
    note: str = ""
    """Why the retest could not clear more problems."""


class Coverage(msgspec.Struct, frozen=True, kw_only=True):
    """One check's state on the same parts of some nodes."""

    check: str
    stage: Stage | None
    """It is null for a check that is not part of the run."""
    state: CoverageState
    nodes: str
    """A Slurm host list."""
    parts: tuple[str, ...]
    """The parts that have this state on each of the nodes."""
    code: str | None = None
    """The code of the finding that explains why the parts are not covered."""
    reason: str = ""


class Report(msgspec.Struct, frozen=True, kw_only=True):
    schema: int = SCHEMA
    verdict: Verdict
    rehearsal: bool
    drill: str | None = None
    attempt: str
    created: str
    level: Level
    strict: bool
    stages: dict[Stage, Verdict]
    nodes: tuple[str, ...]
    gpus: int
    run_folder: str = ""
    image: str = ""
    settings: dict[str, Any] = {}
    """The settings by which the run was judged, without those that have their default. The keys are dotted."""
    waivers: tuple[WaiverUse, ...] = ()
    retests: tuple[Retest, ...] = ()
    findings: tuple[Finding, ...]
    machines: tuple[Machine, ...] = ()
    links: tuple[Link, ...] = ()
    coverage: tuple[Coverage, ...] = ()


class Quote(msgspec.Struct, frozen=True):
    origin: str
    text: str


class Diagnosis(msgspec.Struct, frozen=True, kw_only=True):
    """Why one job ended."""

    job: str
    """Slurm's job id if it is known, or else the name of the job's first file."""
    code: str
    blame: Blame
    confidence: Confidence
    message: str
    action: str
    ranks: tuple[int, ...] = ()
    """The ranks that went wrong first."""
    nodes: tuple[str, ...] = ()
    """The nodes on which the job went wrong first. That alone does not blame their hardware."""
    suspects: tuple[str, ...] = ()
    """The nodes that are worth a test."""
    evidence: tuple[Quote, ...] = ()
    waiting_ranks: int = 0
    """The number of other ranks that reported only a timeout or a lost peer."""
    all_nodes: tuple[str, ...] = ()
    """The nodes that are known to have taken part."""


class Explanation(msgspec.Struct, frozen=True, kw_only=True):
    """The result of judging saved output of other tools."""

    schema: int = SCHEMA
    verdict: Verdict
    rehearsal: bool = False
    strict: bool
    files: tuple[str, ...]
    jobs: tuple[Diagnosis, ...] = ()
    findings: tuple[Finding, ...]


def verdict_of(findings: Iterable[Finding]) -> Verdict:
    statuses = {finding.status for finding in findings}
    if "fail" in statuses:
        return "fail"
    if "error" in statuses:
        return "incomplete"
    return "warn" if "warn" in statuses else "pass"


def exit_code(verdict: Verdict, strict: bool) -> int:
    return {"pass": 0, "warn": int(strict), "fail": 1, "incomplete": 3}[verdict]


SpeedKind = tuple[str, str, str | None]
"""The check, the name of the speed, and the GPU model."""


def speeds_by_kind(report: Report) -> dict[SpeedKind, list[Finding]]:
    models = {machine.node: machine.gpus[0].name for machine in report.machines if machine.gpus}
    by_kind: dict[SpeedKind, list[Finding]] = {}
    for f in report.findings:
        if f.speed and f.value:
            by_kind.setdefault((f.check, f.speed, f.gpu.name if f.gpu else models.get(f.node or "")), []).append(f)
    return by_kind
