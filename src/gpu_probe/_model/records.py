"""The vocabulary: what is stored (manifest, rosters, records) and the findings that are drawn from it.

Stored types may gain fields that have defaults. Any other change needs a new schema and a migration.
"""

import functools
from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from gpu_probe._model.config import Config

T = TypeVar("T")

SCHEMA = 1
CONTROL = "control"
"""A drill's run with no fault."""
INVENTORY = "inventory"
"""The name under which every stage stores the GPUs that it found."""
BASELINE = "baseline"
"""Stands as the check in the findings of a comparison with an accepted run."""

Stage = Literal["node", "fabric", "train"]
STAGES: tuple[Stage, ...] = ("node", "fabric", "train")
Purpose = Literal["adapters", "nvlink", "all"]
"""Of a round of the fabric stage: pairs of nodes by either path, or all nodes in one group."""
Status = Literal["pass", "warn", "fail", "error", "skip"]
Transport = Literal["rdma", "socket", "nvlink", "gloo"]


class Gpu(msgspec.Struct, frozen=True, gc=False):
    index: int | None
    """NVML's number, which nvidia-smi shows. CUDA's may differ, and a kernel log has none."""
    uuid: str | None = None
    pci_address: str | None = None
    name: str | None = None

    @property
    def label(self) -> str:
        return str(self.pci_address or self.uuid or "?") if self.index is None else str(self.index)

    @property
    def is_slice(self) -> bool:
        """A MIG slice has its card's index and address."""
        return (self.uuid or "").startswith("MIG-")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """What a run set out to do. Completeness is judged against it."""

    schema: int
    version: str
    attempt: str
    created: str
    nodes: tuple[str, ...]
    granted_gpus: dict[str, int] = {}
    stages: tuple[Stage, ...]
    checks: tuple[str, ...]
    config: Config
    drill: str | None = None
    """The fault that is put in on purpose, or `CONTROL`."""
    unknown_settings: tuple[str, ...] = ()
    """The settings that a later release stored, and that this release left out when it read the manifest."""

    def __post_init__(self) -> None:
        if not datetime.fromisoformat(self.created).tzinfo:
            raise ValueError("`created` has no time zone")
        if not self.nodes or not self.stages:
            raise ValueError("it plans no node or no stage")

    def fault_on(self, node: str) -> str | None:
        """The other nodes are the bystanders."""
        return self.drill if self.drill != CONTROL and node == self.nodes[-1] else None


class NodeList(msgspec.Struct, frozen=True, kw_only=True):
    """Who takes part in a stage, in rank order. Written once, so that all nodes agree."""

    nodes: tuple[str, ...]
    launch: str | None = None
    """The Slurm job or step that may run the stage; None for any."""
    master_addr: str | None = None
    config: Config
    """As the stage was started: training's settings may differ from the plan's."""


class Record(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False, tag_field="kind", tag=str.lower):
    """One line of a record file. The file's writer fills in these four fields."""

    attempt: str = ""
    node: str = ""
    stage: str = ""
    time: float = 0


class Began(Record, frozen=True, kw_only=True):
    hostname: str
    version: str
    cpus: float
    variables: dict[str, str] = {}


class Devices(Record, frozen=True, kw_only=True):
    """What the stage works on. A slot is one worker or local rank; slot k uses GPU k modulo their number."""

    gpus: tuple[Gpu, ...] = ()
    local_size: Annotated[int, msgspec.Meta(ge=0, le=4096)] = msgspec.field(name="slots")


class Result(Record, frozen=True, kw_only=True):
    check: str
    local_rank: int | None = msgspec.field(default=None, name="slot")
    """None for a check of the whole node."""
    rank: int | None = None
    round: int | None = None
    """Of the fabric stage, for a check that meets other nodes. Such a check's own outcome has none."""


class Reading(Result, frozen=True, kw_only=True):
    """What a check measured, in the check's own layout. NaN and infinity are stored as null."""

    data: msgspec.Raw
    """Left as JSON until a judge asks, which saves a large run much of its time and memory."""

    @classmethod
    def of(cls, data: object, **place: Any) -> "Reading":
        return cls(data=msgspec.Raw(msgspec.json.encode(data)), **place)

    def decoded(self, layout: type[T]) -> T:
        return decoded(self.data, layout)


def decoded(data: bytes | msgspec.Raw, layout: type[T]) -> T:
    """Raises ValidationError if the data has another layout."""
    try:
        return _decoder(layout).decode(data)  # type: ignore[arg-type, no-any-return]
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise msgspec.ValidationError(str(error)) from None


def all_decoded(readings: Iterable[Reading], layout: type[T]) -> list[T]:
    decode = _decoder(layout).decode  # type: ignore[arg-type]
    try:
        return [decode(reading.data) for reading in readings]
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise msgspec.ValidationError(str(error)) from None


_decoder = functools.cache(msgspec.json.Decoder)

State = Literal[
    "done",
    "skipped",  # It does not apply here, or an optional source is absent.
    "blocked",  # Something known, and not the hardware, was in the way.
    "raised",  # An exception.
    "crashed",  # Its process died or froze without a word.
    "timeout",
    "hung",  # A rank that did not get on, although it waited for no other.
    "interrupted",  # The supervisor got a signal.
    "cancelled",  # A rank, ended because another rank had failed.
]


class Outcome(Result, frozen=True, kw_only=True):
    """How a check ended. Readings without a `done` can fail a node, but never pass it."""

    state: State
    detail: str = ""
    action: str = ""
    trace: str = ""
    seconds: float | None = None
    cause: str | None = None
    """Why it is not `done`: a `Cause` of `_formats/errors.py`. The judge decides on this, and never on `detail`."""
    exception: str | None = None
    cuda_error: str | None = None
    nccl_result: str | None = None
    nccl_warning: str | None = None

    @property
    def description(self) -> str:
        """What happened, for a message. It has no full stop."""
        said = f". NCCL said: {self.nccl_warning.rstrip('.')}" if self.nccl_warning else ""
        return self.detail.rstrip(".") + said


class Nic(msgspec.Struct, frozen=True):
    """An active port or network interface."""

    name: str
    kind: str
    gbps: float | None = None


class NodeReady(Record, frozen=True, kw_only=True, tag="arrival"):
    """The node has done its own part of the fabric stage, and waits for the others."""

    fit: bool
    hosts: tuple[str, ...] = ()
    port: int = 0
    """Of its store."""
    timed: bool = False
    hardware: str = ""
    switch: str | None = None
    nvlink_domain: str | None = None
    adapters: tuple[Nic, ...] = ()


class RoundDone(Record, frozen=True, kw_only=True, tag="turn"):
    """The node has done its part of a round."""

    round: int
    purpose: Purpose
    fit: bool
    """For another."""
    nodes: int
    partner: str | None = None
    first_rank: int = 0
    check: str = "links"
    """The check of a round of pairs. Version 0.1 had only this one, and did not store its name."""


class Alive(Record, frozen=True):
    """A heartbeat, by which the batch job tells a long check from a stopped task."""


class Lost(Record, frozen=True, kw_only=True):
    """Written by the batch job about a node that it lost touch with."""

    reason: str


class Ended(Record, frozen=True, kw_only=True):
    lines: int
    """How many lines came before this one, so that a missing line is noticed."""
    abandoned: int = 0
    """Processes that outlived KILL."""


class Damaged(Record, frozen=True, kw_only=True):
    """Never stored: the reader's stand-in for what it could not read."""

    reason: str


StoredRecord = Began | Devices | Reading | Outcome | NodeReady | RoundDone | Alive | Lost | Ended


class Run(msgspec.Struct, frozen=True):
    """One attempt, as read back from its run folder."""

    manifest: Manifest
    records: dict[tuple[str, str], list[Record]]
    """By stage and node."""


class Finding(msgspec.Struct, frozen=True, gc=False):
    status: Status
    message: str
    action: str = ""
    check: str = ""
    stage: Stage | None = None
    node: str | None = None
    gpu: Gpu | None = None
    rank: int | None = None
    value: float | None = None
    unit: str | None = None
    limit: float | None = None
    source: str | None = None
    suspects: tuple[str, ...] = ()
    origin: str | None = None
    """FILE:LINE, for saved output."""
    speed: str | None = None
    """Which one, if `value` is a speed."""
    expected: float | None = None
    waived: Status | None = None
    """What it would be, but for a waiver."""
    code: str = ""
    """The name of a `Code`."""
    parts: tuple[str, ...] = ()
    """What it speaks of besides `gpu`, such as "rail:3" or "port:mlx5_0:1"."""
    transport: Transport | None = None
    """For traffic between two nodes."""
    during: str | None = None
    """The check whose load was running, for a problem that the telemetry saw."""

    @property
    def is_alarm(self) -> bool:
        return self.status not in ("pass", "skip")

    @property
    def named(self) -> tuple[str, ...]:
        return (self.node, *self.suspects) if self.node else self.suspects


class Rendezvous(msgspec.Struct, frozen=True, array_like=True):
    """Nodes that form a group, at the store of the first."""

    nodes: tuple[str, ...]
    local_size: tuple[int, ...]
    hosts: tuple[str, ...]
    port: int
    timed: bool


class Round(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What all nodes do next in the fabric stage. Written once, so that all agree."""

    number: int
    purpose: Purpose | None = None
    """None ends the stage."""
    meetings: tuple[Rendezvous, ...] = ()
    check: str | None = None
    """The check of a round of pairs."""
    sweep: bool = False
    """Part of trying every pair."""
    gone: tuple[str, ...] = ()
    problems: tuple[Finding, ...] = ()
    """At the end, for the nodes' exit codes. The report judges the records anew."""
