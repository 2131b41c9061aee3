"""The stored types (manifest, node lists, records) and the findings that the judge derives from them.

Stored types may gain fields that have defaults. Any other change needs a new schema and a migration.
"""

import functools
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Annotated, Any, Literal, TypeVar

import msgspec

from gpu_probe._model.config import Config

T = TypeVar("T")

SCHEMA = 1
CONTROL = "control"
"""The name of a drill run in which no fault is injected."""
INVENTORY = "inventory"
"""The name under which every stage stores the GPUs that it found."""
BASELINE = "baseline"
"""The check name in findings that come from a comparison with an accepted run."""

Stage = Literal["node", "fabric", "train"]
STAGES: tuple[Stage, ...] = ("node", "fabric", "train")
Purpose = Literal["adapters", "nvlink", "all"]
"""What a round of the fabric stage tests: pairs of nodes over NICs or over NVLink, or all nodes in one group."""
Status = Literal["pass", "warn", "fail", "error", "skip"]
Transport = Literal["rdma", "socket", "nvlink", "gloo"]


class Gpu(msgspec.Struct, frozen=True, gc=False):
    index: int | None
    """NVML's index, which nvidia-smi shows. CUDA's index may differ, and a kernel log has none."""
    uuid: str | None = None
    pci_address: str | None = None
    name: str | None = None

    @property
    def label(self) -> str:
        return str(self.pci_address or self.uuid or "?") if self.index is None else str(self.index)

    @property
    def is_slice(self) -> bool:
        """Whether this is a MIG slice. A slice has the index and the PCI address of its physical GPU."""
        return (self.uuid or "").startswith("MIG-")


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    """The plan of a run. The judge compares the records with it to see whether the run is complete."""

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
    """The fault that a drill injects, or `CONTROL`."""
    tools_in_image: tuple[str, ...] = ()
    """The checks whose tool is built into the image. If one is skipped, except under MIG, the image is broken."""
    image: str = ""
    """The container image, if the batch file or the container's runtime has named it."""
    runtime: str = ""
    """The batch file's CONTAINER_RUNTIME."""
    unknown_settings: tuple[str, ...] = ()
    """The settings that a later release stored, and that this release left out when it read the manifest."""

    def __post_init__(self) -> None:
        if not datetime.fromisoformat(self.created).tzinfo:
            raise ValueError("`created` has no time zone")
        if not self.nodes or not self.stages:
            raise ValueError("it plans no node or no stage")

    def fault_on(self, node: str) -> str | None:
        """Returns the fault to inject on this node. Only the last node gets it, and the others stay healthy."""
        return self.drill if self.drill != CONTROL and node == self.nodes[-1] else None


class NodeList(msgspec.Struct, frozen=True, kw_only=True):
    """The nodes of a stage, in rank order. The list is written once, so that all nodes agree."""

    nodes: tuple[str, ...]
    launch: str | None = None
    """The Slurm job or step that may run the stage; None for any."""
    master_addr: str | None = None
    config: Config
    """The config with which the stage was started. Its training settings may differ from the manifest's."""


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
    pid: int = 0

    @property
    def asks_for_sockets(self) -> bool:
        return asks_for_sockets(self.variables)


def asks_for_sockets(variables: Mapping[str, str]) -> bool:
    """Returns whether NCCL's variables switch RDMA off."""
    is_disabled = re.match(r"\s*0*[1-9]", variables.get("NCCL_IB_DISABLE", ""))
    return bool(is_disabled) or variables.get("NCCL_NET", "").lower() == "socket"


class Devices(Record, frozen=True, kw_only=True):
    """The GPUs and the number of local ranks (or workers) of a stage. Local rank k uses GPU k modulo the GPU count."""

    gpus: tuple[Gpu, ...] = ()
    local_size: Annotated[int, msgspec.Meta(ge=0, le=4096)] = msgspec.field(name="slots")


class Result(Record, frozen=True, kw_only=True):
    check: str
    local_rank: int | None = msgspec.field(default=None, name="slot")
    """It is None for a check of the whole node."""
    rank: int | None = None
    round: int | None = None
    """The fabric round, for a check between nodes. The final outcome of such a check has no round."""


class Reading(Result, frozen=True, kw_only=True):
    """What a check measured, in the check's own layout. NaN and infinity are stored as null."""

    data: msgspec.Raw
    """The data stays JSON until a judge needs it, which saves much time and memory in a large run."""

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
    "skipped",  # The check does not apply here, or an optional data source is absent.
    "blocked",  # A known problem other than the hardware prevented the check.
    "raised",  # The check raised an exception.
    "crashed",  # The process died or froze without reporting an error.
    "timeout",
    "hung",  # A rank made no progress, although it was not waiting for another rank.
    "interrupted",  # The supervisor got a signal.
    "cancelled",  # The rank was terminated because another rank had failed.
]


class NvmlCall(msgspec.Struct, frozen=True):
    """A call to the driver that failed or hung. NVML's names lack their prefix, and CUDA's start with "cu"."""

    name: str
    gpu: Gpu | None = None
    seconds: float = 0


class Outcome(Result, frozen=True, kw_only=True):
    """How a check ended. Readings without a `done` can fail a node, but never pass it."""

    state: State
    detail: str = ""
    action: str = ""
    trace: str = ""
    seconds: float | None = None
    cause: str | None = None
    """Why the state is not `done`: a `Cause` from `_parsers/error_text.py`. The judge uses this, never `detail`."""
    exception: str | None = None
    cuda_error: str | None = None
    nccl_result: str | None = None
    nccl_warning: str | None = None
    nvml_call: NvmlCall | None = None
    """The call that failed, or in which the worker was when it was given up."""

    @property
    def description(self) -> str:
        """Describes what happened, for use in a message. The text has no final full stop."""
        warning = f". NCCL said: {self.nccl_warning.rstrip('.')}" if self.nccl_warning else ""
        return self.detail.rstrip(".") + warning


class Nic(msgspec.Struct, frozen=True, omit_defaults=True):
    """An active port or network interface."""

    name: str
    kind: str
    gbps: float | None = None
    function_of: str | None = None
    """For an SR-IOV virtual function, a name for the physical port whose rate it shares."""

    @property
    def physical_port(self) -> str:
        return self.function_of or self.name


class NodeReady(Record, frozen=True, kw_only=True, tag="arrival"):
    """The node has finished its single-node fabric checks, and waits for the other nodes."""

    fit: bool
    hosts: tuple[str, ...] = ()
    port: int = 0
    """The port of the node's TCPStore."""
    timed: bool = False
    hardware: str = ""
    switch: str | None = None
    nvlink_domain: str | None = None
    adapters: tuple[Nic, ...] = ()
    skips: tuple[str, ...] = ()
    """The pair checks that do not apply to the node."""


class RoundDone(Record, frozen=True, kw_only=True, tag="turn"):
    """The node has finished its part of a round."""

    round: int
    purpose: Purpose
    fit: bool
    """Whether the node can take part in another round."""
    nodes: int
    partner: str | None = None
    first_rank: int = 0
    check: str = "links"
    """The check of a round of pairs. Version 0.1 had only this one, and did not store its name."""
    also: tuple[str, ...] = ()
    """The other pair checks that the node ran with the same partner."""


class Alive(Record, frozen=True):
    """A heartbeat, which lets the batch job distinguish a long check from a stopped task."""

    paused: float = 0
    """The seconds for which the supervisor has just been stopped, as in a suspended job."""
    during: str = ""
    """The check that was running then."""


class Lost(Record, frozen=True, kw_only=True):
    """The batch job writes this record about a node with which it lost contact."""

    reason: str


class Ended(Record, frozen=True, kw_only=True):
    lines: int
    """How many lines came before this one, so that a missing line is noticed."""
    abandoned: int = 0
    """The number of processes that survived SIGKILL."""


class Damaged(Record, frozen=True, kw_only=True):
    """Stands for records that could not be read. The reader creates it, and it is never stored."""

    reason: str


StoredRecord = Began | Devices | Reading | Outcome | NodeReady | RoundDone | Alive | Lost | Ended


class Run(msgspec.Struct, frozen=True):
    """One attempt, as read back from its run folder."""

    manifest: Manifest
    records: dict[tuple[str, str], list[Record]]
    """The records, keyed by stage and node."""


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
    """FILE:LINE, if the finding comes from saved output of another tool."""
    speed: str | None = None
    """The name of the speed, if `value` is a speed."""
    expected: float | None = None
    waived: Status | None = None
    """The status that the finding would have without its waiver."""
    code: str = ""
    """The name of a `Code`."""
    parts: tuple[str, ...] = ()
    """The parts that the finding is about besides `gpu`, such as "rail:3" or "port:mlx5_0:1"."""
    transport: Transport | None = None
    """The transport, if the finding is about traffic between two nodes."""
    during: str | None = None
    """The check whose load was running, if the telemetry saw the problem."""

    @property
    def is_alarm(self) -> bool:
        return self.status not in ("pass", "skip")

    @property
    def named(self) -> tuple[str, ...]:
        return (self.node, *self.suspects) if self.node else self.suspects


class Rendezvous(msgspec.Struct, frozen=True, array_like=True):
    """The nodes that form one process group, through the TCPStore of the first node."""

    nodes: tuple[str, ...]
    local_size: tuple[int, ...]
    hosts: tuple[str, ...]
    port: int
    timed: bool
    also: tuple[str, ...] = ()
    """The pair checks that these nodes run after the round's own."""


class Round(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What all nodes do next in the fabric stage. Each round is written once, so that all nodes agree."""

    number: int
    purpose: Purpose | None = None
    """None ends the stage."""
    groups: tuple[Rendezvous, ...] = msgspec.field(default=(), name="meetings")
    check: str | None = None
    """The check of a round of pairs."""
    sweep: bool = False
    """Whether the round is part of testing every pair of nodes."""
    gone: tuple[str, ...] = ()
    problems: tuple[Finding, ...] = ()
    """The last round lists the problems, for the nodes' exit codes. The report judges the records again."""
