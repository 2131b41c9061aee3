"""The settings of a run, and how a TOML file and flags are laid over the defaults."""

import codecs
import re
import sys
from collections.abc import Iterable, Mapping
from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, inspect

from gpu_probe._errors import UsageError, unknown_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Level = Literal["passive", "quick", "standard", "deep"]
Device = Literal["cuda", "cpu", "mps"]
Backend = Literal["nccl", "gloo"]
DataChoice = Literal["auto", "cifar10", "synthetic"]
LEVELS: tuple[Level, ...] = get_args(Level)

# The upper bounds also keep out inf and nan, which JSON cannot store.
Count = Annotated[int, Meta(ge=1, le=10**9)]
Positive = Annotated[float, Meta(gt=0, le=1e9)]
Seconds = Annotated[float, Meta(ge=1, le=30 * 86400, extra={"duration": True})]
Names = Annotated[tuple[str, ...], Meta(extra={"verbatim": True})]
Hosts = Annotated[str, Meta(min_length=1, extra={"hosts": True})]

_MAX_FILE_BYTES = 1 << 20
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *([smhd]|(?:sec|second|min|minute|hr|hour|day)s?)?")


class _Section(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class Limits(_Section, frozen=True):
    nccl_min_busbw: Positive | None = None
    """GB/s that the peak bus bandwidth of nccl-tests must reach."""
    burn_min_tflops: Positive | None = None
    """Like the next two, a floor that takes the place of the table's figure."""
    memory_min_gbps: Positive | None = None
    transfer_min_gbps: Positive | None = None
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
    rail_min_gbps: Positive | None = None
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
    def patience(self) -> float:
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
    check: Annotated[str, Meta(extra={"check": True})]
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


Overrides = Mapping[str, Any]
"""Settings as the user wrote them, nested like the TOML file."""


def overlay(base: Config, *layers: Overrides) -> Config:
    """Returns `base` with each layer's settings laid over it, the last winning. Only `require` adds up."""
    values = msgspec.to_builtins(base)
    for layer in layers:
        _merge(values, layer, inspect.type_info(Config), "")
    try:
        return msgspec.convert(values, Config, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        raise UsageError(f"bad value for {where.rstrip('`')}: {problem.replace('`', '')}") from None


def read_file(path: Path) -> Overrides:
    """Reads and validates a config file. A relative `data_path` starts from the file's folder."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
        if len(raw) > _MAX_FILE_BYTES:
            raise UsageError("it is larger than 1 MiB")
        settings: dict[str, Any] = {}
        _merge(settings, _parse(_decode(raw)), inspect.type_info(Config), "")
        if data_path := overlay(Config(), settings).train.data_path:
            settings["train"]["data_path"] = str(path.absolute().parent / Path(data_path).expanduser())
    except OSError as error:
        raise UsageError(f"cannot read config {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"config {path}: it is not text in UTF-8 or UTF-16: save it as UTF-8") from None
    except UsageError as error:
        raise UsageError(f"config {path}: {error}") from None
    return settings


def _decode(raw: bytes) -> str:
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\r\n?", "\n", raw.decode("utf-16" if utf16 else "utf-8-sig"))


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UsageError("its brackets are nested too deeply") from None
    except ValueError as error:  # Its own error, or a number of thousands of digits.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rpartition("\n")[2]
        shown = line.strip(" \t")[:80].encode("ascii", "backslashreplace").decode()  # Some blanks only look like one.
        hint = 'TOML wants key = value, with words and times in plain quotes: "quick", "30s", but true'
        raise UsageError(f"{error}: `{shown}`. {hint}") from None


def _unknown_setting(written: str, key: str, prefix: str, known: Iterable[str]) -> UsageError:
    """A line that is added at the end of a file lands in its last section."""
    for home in (home for home in (Config, Limits, Timeouts, Fabric, Train) if key in home.__struct_fields__):
        place = "above the first [section]" if home is Config else f"under [{home.__name__.lower()}]"
        return UsageError(f"unknown setting {prefix + written!r}: {key} belongs {place}")
    return unknown_name("setting", prefix + written, [prefix + name for name in known])


def _merge(into: dict[str, Any], layer: Overrides, section: inspect.Type, prefix: str) -> None:
    assert isinstance(section, inspect.StructType)
    kinds = {field.name: field.type for field in section.fields}
    seen = set()
    for written, value in layer.items():
        key = written.lower().replace("-", "_")
        if key not in kinds:
            raise _unknown_setting(written, key, prefix, kinds)
        if key in seen:
            raise UsageError(f"{prefix}{key} is set twice")
        seen.add(key)
        if isinstance(kind := kinds[key], inspect.VarTupleType) and isinstance(kind.item_type, inspect.StructType):
            into[key] = _sections(value, kind.item_type, key)
        elif not isinstance(kinds[key], inspect.StructType):
            earlier, into[key] = into.get(key, ()), _normalise(value, kinds[key], prefix + key)
            if key == "require" and isinstance(into[key], list) and all(isinstance(name, str) for name in into[key]):
                into[key] = list(dict.fromkeys([*earlier, *into[key]]))
        elif isinstance(value, Mapping):
            _merge(into.setdefault(key, {}), value, kinds[key], f"{key}.")
        else:
            raise UsageError(f"{key} must be a [{key}] section")


def _sections(value: Any, kind: inspect.StructType, key: str) -> list[dict[str, Any]]:
    written = [value] if isinstance(value, Mapping) else value  # With single brackets.
    if not isinstance(written, list | tuple) or not all(isinstance(each, Mapping) for each in written):
        raise UsageError(f"each of {key} must be a [[{key}]] section")
    sections: list[dict[str, Any]] = [{} for _ in written]
    for section, each in zip(sections, written, strict=True):
        _merge(section, each, kind, f"{key}.")
    return sections


def _normalise(value: Any, kind: inspect.Type, name: str) -> Any:
    """Accepts a value as people type it: "5m", "CPU", "matmul, gpu_burn"."""
    if isinstance(kind, inspect.UnionType):
        kind = kind.types[0]
    extra = {}
    if isinstance(kind, inspect.Metadata):
        extra, kind = kind.extra or {}, kind.type
    if isinstance(kind, inspect.VarTupleType):
        items = [value] if isinstance(value, str) else value
        if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
            names = ",".join(items)
            return re.findall(r"[^,\s]+", names if "verbatim" in extra else names.lower().replace("_", "-"))
    if "hosts" in extra and isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    if "label" in extra and isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        return value
    if re.search(r"[\ud800-\udfff]", value):  # It could not be stored.
        raise UsageError(f"bad value for {name}: {value!r} is not text in this locale")
    word = value.strip().lower()
    if "hosts" in extra:
        return re.sub(r"[,\s]+", ",", value).strip(",")
    if "check" in extra:
        return word.replace("_", "-")
    if isinstance(kind, inspect.LiteralType):
        if word not in kind.values:
            raise unknown_name(name, value, map(str, kind.values))
        return word
    if "duration" in extra:
        if not (match := _DURATION.fullmatch(word)):
            raise UsageError(f'bad value for {name}: {value!r} is not a time such as 90, "30s", "5m" or "2h"')
        return float(match[1]) * _SECONDS_IN[(match[2] or "s")[0]]
    return value
