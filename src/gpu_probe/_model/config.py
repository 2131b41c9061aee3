"""The settings of a run."""

from datetime import date
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta

Level = Literal["passive", "quick", "standard", "deep"]
Device = Literal["cuda", "cpu", "mps"]
Backend = Literal["nccl", "gloo"]
DataChoice = Literal["auto", "cifar10", "synthetic"]
T = TypeVar("T")

LEVELS: tuple[Level, ...] = get_args(Level)

# The upper bounds also keep out inf and nan, which JSON cannot store.
Count = Annotated[int, Meta(ge=1, le=10**9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Seconds = Annotated[float, Meta(ge=1, le=30 * 86400, extra={"duration": True})]
Names = Annotated[tuple[str, ...], Meta(extra={"verbatim": True})]
Hosts = Annotated[str, Meta(min_length=1, extra={"hosts": True})]


class _Section(msgspec.Struct, frozen=True, kw_only=True):
    """A manifest may hold keys of a later release. In a config file, `overrides` refuses unknown keys."""


class Limits(_Section, frozen=True):
    """A limit with a stored name of its own can be written under either name."""

    nccl_min_busbw: Positive | None = None
    """GB/s that the peak bus bandwidth of nccl-tests must reach."""
    burn_min_tflops: Positive | None = None
    """Like the next two, a floor that takes the place of the table's figure."""
    memory_min_gbytes_per_s: Positive | None = msgspec.field(default=None, name="memory_min_gbps")
    transfer_min_gbytes_per_s: Positive | None = msgspec.field(default=None, name="transfer_min_gbps")
    ecc: bool | None = None
    """Whether ECC must be on. By default it is a warning for it to be off on a data-centre GPU."""
    power_limit_w: Positive | None = None
    """The site's own power cap. Like the next three, a floor that takes the place of the card's figure."""
    sm_clock_mhz: Positive | None = None
    pcie_width: Annotated[int, Meta(ge=1, le=32)] | None = None
    nvlinks: Annotated[int, Meta(ge=0, le=256)] | None = None
    ports: Names = ()
    """RDMA ports that must be active: "mlx5_0:1", or "mlx5_0" for all of an adapter's."""
    port_gbps: Positive | None = None
    """The rate of those ports or, if none is named, of every active one."""
    rail_min_gbytes_per_s: Positive | None = msgspec.field(default=None, name="rail_min_gbps")
    """GB/s between two nodes for each GPU, in place of what its port's rate allows."""
    all_nodes_min_busbw: Positive | None = None
    """GB/s that an all-reduce across all nodes must reach."""
    xid_history: Seconds = 7 * 86400
    """How far back an event from before the run is worth a warning."""


class Timeouts(_Section, frozen=True):
    check: Seconds = 120
    """One check, beyond the load that it was asked to hold. Includes importing torch."""
    build: Seconds = 900
    """Cloning and building one upstream tool."""
    start: Seconds = 300
    """From starting torchrun to the first training step, a download aside."""
    step: Seconds = 60
    """One training step."""
    silence: Seconds = 60
    """How long the batch job waits for nodes that have stopped writing records."""


class Fabric(_Section, frozen=True):
    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    use_tp_pp_dp_mapping: bool = False
    """Rank order tensor, pipeline, data in place of tensor, data, pipeline."""
    distributed_backend: Backend | None = None
    distributed_timeout_minutes: Annotated[float, Meta(ge=0.05, le=1000)] = 1
    """For a group to get on, and for a node that is silent or has not arrived."""
    pairs_budget: Seconds = 600
    """For trying every pair of nodes."""
    hold: Seconds | None = None
    """Of the load across all nodes. By default a sixth of the burn-in."""

    @property
    def timeout_seconds(self) -> float:
        return 60 * self.distributed_timeout_minutes


class Train(_Section, frozen=True):
    """Sizes left at None depend on the device: a rehearsal uses small ones."""

    epochs: Count | None = None
    batches_per_epoch: Count | None = None
    batch_size: Annotated[int, Meta(ge=2, le=10**6)] | None = None
    """For each rank. BatchNorm needs two images."""
    lr: Positive = 0.01
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    data: DataChoice = "auto"
    data_path: str | None = None
    master_addr: str | None = None
    master_port: Annotated[int, Meta(ge=1024, le=65535)] | None = None


class Waiver(_Section, frozen=True, kw_only=True):
    check: Annotated[str, Meta(extra={"check": True})] = ""
    code: Annotated[str, Meta(min_length=1, extra={"check": True})] | None = None
    """A waiver names a check, a code or both."""
    nodes: Hosts | None = None
    gpu: Annotated[str, Meta(min_length=1, extra={"label": True})] | None = None
    """Its number, UUID or PCI address."""
    reason: Annotated[str, Meta(pattern=r"\S")]
    expires: date
    """The last day on which it holds, in UTC."""


class Config(_Section, frozen=True):
    level: Level = "standard"
    duration: Seconds | None = None
    """Of the burn and, below `deep`, of gpu-burn."""
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    device: Device = "cuda"
    ranks: Annotated[int, Meta(ge=1, le=256)] | None = None
    strict: bool = False
    gpus_per_node: Count | None = None
    """How many GPUs a node must have on its bus and, where Slurm has not granted a number, show."""
    share_gpus: bool = False
    """Other processes on a GPU are expected, and do not keep it from being loaded."""
    packages: Names = ("torch", "torchvision", "numpy")
    """Python modules that must import."""
    expected_nodes: Hosts | None = None
    """A run that lacks one of these is incomplete."""
    waivers: tuple[Waiver, ...] = ()
    checks: dict[str, dict[str, Any]] = {}
    """The `[checks.NAME]` sections. Each check has its own type for them."""
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    fabric: Fabric = Fabric()
    train: Train = Train()

    @property
    def rehearsal(self) -> bool:
        return self.device != "cuda"

    @property
    def backend(self) -> Backend:
        """The fabric stage's."""
        return self.fabric.distributed_backend or ("gloo" if self.rehearsal else "nccl")

    @property
    def burn_in_seconds(self) -> float:
        """How long the burn loads each GPU."""
        return self.duration or (1800 if self.level == "deep" else 0.3 if self.rehearsal else 10)

    @property
    def training_size(self) -> tuple[int, int]:
        """The number of training steps, and each rank's images in a step."""
        epochs, batches, batch_size = (1, 12, 8) if self.rehearsal else (8, 50, 1024)
        train = self.train
        return (train.epochs or epochs) * (train.batches_per_epoch or batches), train.batch_size or batch_size

    def settings_of(self, check: str, layout: type[T]) -> T:
        return msgspec.convert(self.checks.get(check, {}), layout, strict=False)


class SiteCommand(_Section, frozen=True):
    """A `[checks.NAME]` section that makes a check of a site's own command."""

    command: Annotated[str, Meta(pattern=r"\S")] | Annotated[tuple[str, ...], Meta(min_length=1)]
    """A string is run by /bin/sh. A list is a program and its arguments."""
    level: Level = "passive"
    per: Literal["node", "gpu"] = "node"
    timeout: Seconds | None = None
    action: str = ""
    exit_codes: Literal["plain", "nagios"] = "plain"
