"""The settings of a run."""

from datetime import date
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta

from gpu_probe._model import versions

Level = Literal["passive", "instant", "quick", "standard", "deep"]
Device = Literal["cuda", "cpu", "mps"]
Backend = Literal["nccl", "gloo"]
DataChoice = Literal["auto", "cifar10", "synthetic"]
T = TypeVar("T")

LEVELS: tuple[Level, ...] = get_args(Level)

# The upper bounds also keep out inf and nan, which JSON cannot store.
Count = Annotated[int, Meta(ge=1, le=10**9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Seconds = Annotated[float, Meta(ge=1, le=30 * 86400, extra={"duration": True})]
Percent = Annotated[float, Meta(gt=1, le=100)]  # 0.45 is refused, because it would let every run pass.
Names = Annotated[tuple[str, ...], Meta(extra={"verbatim": True})]
Choices = Annotated[tuple[Annotated[str, Meta(pattern=r"\S")], ...], Meta(extra={"choices": True})]
Hosts = Annotated[str, Meta(min_length=1, extra={"hosts": True})]
_PERCENT = "min_percent_of_reference"
LIMITS_OF_CHECKS = {
    "memory-health": ("ecc",),
    "thermal": ("power_limit_w", "sm_clock_mhz"),
    "pcie": ("pcie_width",),
    "nvlink": ("nvlinks",),
    "network": ("ports", "port_gbps"),
    "burn": ("burn_min_tflops", _PERCENT),
    "memory": ("memory_min_gbytes_per_s", _PERCENT),
    "transfer": ("transfer_min_gbytes_per_s", _PERCENT),
    "nccl-tests": ("nccl_min_busbw",),
    "links": ("rail_min_gbytes_per_s",),
    "rdma": ("ports",),
    "all-nodes": ("all_nodes_min_busbw",),
}
_LIMITS_OF_THE_JOB = ("all_nodes_min_busbw", "llm_min_tokens_per_s", "llm_min_mfu", "llm_min_scaling")


class _Section(msgspec.Struct, frozen=True, kw_only=True):
    """A manifest may hold keys of a later release. In a config file, `overrides` refuses unknown keys."""


class Limits(_Section, frozen=True):
    """The site's limits. A limit that is stored under another name can be set under either name."""

    nccl_min_busbw: Positive | None = None
    """The peak bus bandwidth, in GB/s, that nccl-tests must reach."""
    burn_min_tflops: Positive | None = None
    """This and the next two are minimums that replace the values in the built-in table."""
    memory_min_gbytes_per_s: Positive | None = msgspec.field(default=None, name="memory_min_gbps")
    transfer_min_gbytes_per_s: Positive | None = msgspec.field(default=None, name="transfer_min_gbps")
    min_percent_of_reference: Percent | None = None
    """A speed that has a measured or published value in the built-in table must reach this percentage of it."""
    ecc: bool | None = None
    """Whether ECC must be on. By default, a data-centre GPU with ECC off gets a warning."""
    power_limit_w: Positive | None = None
    """The site's power cap. This and the next three are minimums that replace the GPU's defaults."""
    sm_clock_mhz: Positive | None = None
    pcie_width: Annotated[int, Meta(ge=1, le=32)] | None = None
    nvlinks: Annotated[int, Meta(ge=0, le=256)] | None = None
    ports: Names = ()
    """The RDMA ports that must be active: "mlx5_0:1", or "mlx5_0" for all ports of that NIC."""
    port_gbps: Positive | None = None
    """The required rate in Gb/s of those ports or, if `ports` is empty, of every active port."""
    rail_min_gbytes_per_s: Positive | None = msgspec.field(default=None, name="rail_min_gbps")
    """The GB/s that each GPU must reach between two nodes. It replaces the limit derived from the port's rate."""
    all_nodes_min_busbw: Positive | None = None
    """The bus bandwidth, in GB/s, that an all-reduce across all nodes must reach."""
    llm_min_tokens_per_s: Positive | None = None
    """The tokens per second that each GPU must reach in the `llm` check, with its standard model."""
    llm_min_mfu: Percent | None = None
    llm_min_scaling: Percent | None = None
    """The speed of the `llm` check across all nodes, as a percentage of its speed within one node."""
    xid_history: Seconds = 7 * 86400
    """A kernel event from before the run gives a warning if it is no older than this."""


class Spec(_Section, frozen=True, omit_defaults=True):
    """What was ordered. Of a name or a version, there can be several choices."""

    gpu_model: Choices = ()
    gpu_count: Count | None = None
    gpu_memory_gib: Positive | None = None
    pcie_generation: Annotated[int, Meta(ge=1, le=9)] | None = None
    """The highest generation that both a GPU and its slot support."""
    driver: Choices = ()
    vbios: Choices = ()
    cuda: Choices = ()
    """The CUDA version of the driver, which nvidia-smi shows."""
    cuda_runtime: Choices = ()
    nccl: Choices = ()
    cpu_model: Choices = ()
    cpu_cores: Count | None = None
    ram_gib: Annotated[float, Meta(ge=8, le=1e9)] | None = None  # Less would be a size in terabytes.
    nic_model: Choices = ()
    nic_count: Count | None = None
    nic_firmware: Choices = ()

    def __post_init__(self) -> None:
        for name in ("driver", "vbios", "cuda", "cuda_runtime", "nccl", "nic_firmware"):
            try:
                versions.validate(getattr(self, name))
            except ValueError as error:
                raise ValueError(f"its {name} {error}") from None


class Group(_Section, frozen=True, kw_only=True, omit_defaults=True):
    """Nodes with a spec and limits of their own. What a group does not set comes from the rest of the config."""

    name: str = ""
    nodes: Hosts
    gpus_per_node: Count | None = None
    spec: Spec = Spec()
    limits: Limits = Limits()

    def __post_init__(self) -> None:
        for name in (name for name in _LIMITS_OF_THE_JOB if getattr(self.limits, name)):
            raise ValueError(f"{name} is a limit for all nodes together, so it belongs under [limits]")


class Timeouts(_Section, frozen=True):
    check: Seconds = 120
    """The time for one check, beyond the planned duration of its load. It includes importing torch."""
    build: Seconds = 900
    """The time to clone and build one upstream tool."""
    start: Seconds = 300
    """The time from starting torchrun to the first training step, not counting a download."""
    step: Seconds = 60
    """The time for one training step."""
    silence: Seconds = 60
    """How long the batch job waits for nodes that have stopped writing records, and a stage for its storage."""


class Fabric(_Section, frozen=True):
    tensor_model_parallel_size: Count = 1
    pipeline_model_parallel_size: Count = 1
    use_tp_pp_dp_mapping: bool = False
    """Orders the ranks as tensor, pipeline, data instead of tensor, data, pipeline."""
    distributed_backend: Backend | None = None
    transport: Literal["auto", "tcp"] = "auto"
    """With "tcp", the cluster's jobs use TCP, even if its NICs can do RDMA."""
    distributed_timeout_minutes: Annotated[float, Meta(ge=0.05, le=1000)] = 1
    """How long to wait for a process group to make progress, and for a node that is silent or has not arrived."""
    pairs_budget: Seconds = 600
    """The most time to spend on testing every pair of nodes."""
    hold: Seconds | None = None
    """The duration of the load across all nodes. The default is a sixth of the burn-in."""

    @property
    def timeout_seconds(self) -> float:
        return 60 * self.distributed_timeout_minutes


class Train(_Section, frozen=True):
    """The training settings. A size that is None depends on the device: a rehearsal uses small sizes."""

    epochs: Count | None = None
    batches_per_epoch: Count | None = None
    batch_size: Annotated[int, Meta(ge=2, le=10**6)] | None = None
    """The number of images for each rank. BatchNorm needs at least two."""
    lr: Positive = 0.01
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    data: DataChoice = "auto"
    data_path: str | None = None
    master_addr: str | None = None
    master_port: Annotated[int, Meta(ge=1024, le=65535)] | None = None


class Drain(_Section, frozen=True, omit_defaults=True):
    """What takes a node out of service when `drain` is run."""

    failures: bool = True
    unusable: bool = False
    """Nodes that cannot run GPU jobs, although no hardware is blamed."""
    fatal_events: bool = False
    """Fatal events in the kernel log since the hook last looked."""
    repeats: Annotated[int, Meta(ge=1, le=10**6)] | None = None
    """The same error in this many runs in a row."""
    codes: tuple[str, ...] = ()


class Waiver(_Section, frozen=True, kw_only=True):
    check: Annotated[str, Meta(extra={"check": True})] = ""
    code: Annotated[str, Meta(min_length=1, extra={"check": True})] | None = None
    """A waiver names a check, a code or both."""
    nodes: Hosts | None = None
    gpu: Annotated[str, Meta(min_length=1, extra={"label": True})] | None = None
    """The GPU's index, UUID or PCI address."""
    reason: Annotated[str, Meta(pattern=r"\S")]
    expires: date
    """The last day on which the waiver applies, in UTC."""


class Config(_Section, frozen=True):
    level: Level = "standard"
    duration: Seconds | None = None
    """The duration of the burn-in and, at levels below `deep`, of gpu-burn."""
    only: tuple[str, ...] = ()
    skip: tuple[str, ...] = ()
    require: tuple[str, ...] = ()
    device: Device = "cuda"
    ranks: Annotated[int, Meta(ge=1, le=256)] | None = None
    strict: bool = False
    gpus_per_node: Count | None = None
    """How many GPUs a node must have on its PCI bus. As many must be visible, unless Slurm has granted a number."""
    share_gpus: bool = False
    """Whether other processes on a GPU are expected. If so, the checks load a busy GPU too."""
    packages: Names = ("torch", "torchvision", "numpy")
    """The Python modules that must be importable."""
    expected_nodes: Hosts | None = None
    """A run that lacks one of these nodes is incomplete."""
    waivers: tuple[Waiver, ...] = ()
    checks: dict[str, dict[str, Any]] = {}
    """The `[checks.NAME]` sections. Each check has its own type for them."""
    spec: Spec = Spec()
    groups: tuple[Group, ...] = ()
    limits: Limits = Limits()
    timeouts: Timeouts = Timeouts()
    fabric: Fabric = Fabric()
    train: Train = Train()
    drain: Drain = Drain()

    @property
    def rehearsal(self) -> bool:
        return self.device != "cuda"

    @property
    def has_a_spec(self) -> bool:
        return any(spec != Spec() for spec in (self.spec, *(group.spec for group in self.groups)))

    @property
    def backend(self) -> Backend:
        """The torch.distributed backend of the fabric stage."""
        return self.fabric.distributed_backend or ("gloo" if self.rehearsal else "nccl")

    def reaches(self, level: Level) -> bool:
        return LEVELS.index(self.level) >= LEVELS.index(level)

    @property
    def uses_tcp(self) -> bool:
        return self.fabric.transport == "tcp"

    @property
    def burn_in_seconds(self) -> float:
        """How long the burn-in loads each GPU."""
        if self.level == "instant":
            return 0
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
    """A `[checks.NAME]` section that runs a site's own command as a check."""

    command: Annotated[str, Meta(pattern=r"\S")] | Annotated[tuple[str, ...], Meta(min_length=1)]
    """A string is run by /bin/sh. A list is a program and its arguments."""
    level: Level = "passive"
    per: Literal["node", "gpu"] = "node"
    timeout: Seconds | None = None
    action: str = ""
    exit_codes: Literal["plain", "nagios"] = "plain"
    vote: bool = False
    """Whether the GPUs vote on what the command prints."""

    def __post_init__(self) -> None:
        if self.vote and self.per != "gpu":
            raise ValueError('vote = true needs per = "gpu"')
