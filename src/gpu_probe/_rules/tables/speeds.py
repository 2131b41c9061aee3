"""Gives the expected speeds: the site's floor, else the model's value in speeds.toml, else a derived value."""

import functools
import math
import re
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec.structs import replace

from gpu_probe._model.comparisons import Reference
from gpu_probe._model.config import Limits
from gpu_probe._model.gpu_state import Card
from gpu_probe._model.quantities import MAX_HOST_LINK_GBPS, MAX_MEMORY_GBPS, MAX_NVLINK_GBPS, MAX_TFLOPS
from gpu_probe._rules import tables

_WARN, _FAIL = 0.85, 0.7
_WARN_IF_DERIVED = 0.5  # Low-power cards sustain a far smaller share of their datasheet than the measured ones.
_WARN_IF_GUESSED = 0.25  # No field shows cut-down tensor cores. An H20 has under a quarter of what its SMs suggest.
_MAX_RATIO_IN_MODE = 1.3
_GEN5_GBPS = 64
_MAX_GBPS_PER_NVLINK = 100  # This is twice what a Blackwell link carries in each direction.
_MAX_DATASHEET_RATIO = 1.5  # Boost clocks can take a GPU somewhat beyond its datasheet.
# A ring all-reduce reaches this on V100, A100 and H200, without NVLS. Blackwell's links are faster.
_GBPS_PER_NVLINK = 20
_DATASHEET_GBPS_PER_NVLINK = 50  # A datasheet adds up both directions.
_USUAL_LATENCY_SECONDS, _LONGEST_LATENCY_SECONDS = 35e-6, 200e-6
_WARN_UNDER_NVLINK, _FAIL_UNDER_NVLINK = 1 / 3, 1 / 5  # A fifth is still more than PCIe carries.
_NEIGHBOURS_WITHOUT_A_SWITCH = 3
BANDWIDTH_BOUND_BYTES = 16 * 2**20
"""From this size up, the links decide a collective's time. For smaller messages the host's latency matters as much."""


class _Figure(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    value: float
    source: str
    least: float | None = None


class _GpuBurn(_Figure, frozen=True):
    mode: str
    size: int = 8192


class _AllReduce(_Figure, frozen=True):
    ranks: int
    mib: tuple[int, int]
    without_nvls: float | None = None


class _Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str = ""
    datasheet_tflops: float | None = None
    datasheet_gbps: float | None = None
    watts: float | None = None
    burn: _Figure | None = None
    llm_layer: _Figure | None = None
    llm_step: _Figure | None = None
    memory: _Figure | None = None
    host_link: _Figure | None = None
    gpu_burn: tuple[_GpuBurn, ...] = ()
    all_reduce: tuple[_AllReduce, ...] = ()


class _Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    sources: dict[str, str]
    flop_per_clock: dict[str, int]
    pcie: dict[int, _Figure]
    model: list[_Model]


@functools.lru_cache(maxsize=256)
def burn(card: Card, limits: Limits) -> Reference | None:
    model = _model(card)
    if limits.burn_min_tflops and not card.is_slice:
        return _floor(limits.burn_min_tflops, "burn_min_tflops")
    if model.burn:
        return _adjusted_for_caps(_measured(model.burn), card, limits)
    share = min(m.burn.value / m.datasheet_tflops for m in _table().model if m.burn and m.datasheet_tflops)
    per_clock = _table().flop_per_clock.get(card.capability or "")
    if model.datasheet_tflops:
        reference = _derived(share * model.datasheet_tflops, "the datasheet")
    elif per_clock and card.sms and card.max_clock_mhz:
        reference = _derived(
            share * per_clock * card.sms * card.max_clock_mhz / 1e6, "its SMs and clock", _WARN_IF_GUESSED
        )
    else:
        return None
    return _adjusted_for_caps(reference, card, limits)


@functools.lru_cache(maxsize=256)
def llm_layer(card: Card, limits: Limits) -> Reference | None:
    return _adjusted_for_caps(_measured(figure), card, limits) if (figure := _model(card).llm_layer) else None


@functools.lru_cache(maxsize=256)
def llm_step(card: Card, limits: Limits) -> Reference | None:
    return _adjusted_for_caps(_measured(figure), card, limits) if (figure := _model(card).llm_step) else None


def peak_tflops(card: Card) -> float | None:
    return _model(card).datasheet_tflops


@functools.lru_cache(maxsize=256)
def memory(card: Card, limits: Limits) -> Reference | None:
    model = _model(card)
    if limits.memory_min_gbytes_per_s and not card.is_slice:
        return _floor(limits.memory_min_gbytes_per_s, "memory_min_gbytes_per_s")
    if model.memory:
        return _adjusted_for_caps(_measured(model.memory), card, limits, proportional=False)
    share = min(m.memory.value / m.datasheet_gbps for m in _table().model if m.memory and m.datasheet_gbps)
    if card.is_slice or not (peak := model.datasheet_gbps or card.memory_peak_gbps):
        return None
    basis = "the datasheet" if model.datasheet_gbps else "its bus width and clock"
    return _adjusted_for_caps(_derived(share * peak, basis, warn=_FAIL), card, limits, proportional=False)


@functools.lru_cache(maxsize=256)
def host_link(card: Card, limits: Limits) -> Reference | None:
    """Returns the host link's reference. The speed depends on the host too, so only the site's floor can fail it."""
    if limits.transfer_min_gbytes_per_s:
        return _floor(limits.transfer_min_gbytes_per_s, "transfer_min_gbytes_per_s")
    if figure := _model(card).host_link:
        return _warning_only(figure)
    if card.c2c or tables.model(card.model).grace or not card.pcie_generation or not card.pcie_width:
        return None
    if card.pcie_width == 16 and (figure := _table().pcie.get(card.pcie_generation)):
        return _warning_only(figure)
    newest = max(_table().pcie)
    gbps = _table().pcie[newest].value * 2.0 ** (card.pcie_generation - newest) * card.pcie_width / 16
    return _derived(gbps, f"its Gen{card.pcie_generation} x{card.pcie_width} link")


def max_tflops(card: Card) -> float:
    return _MAX_DATASHEET_RATIO * (_model(card).datasheet_tflops or 0) or MAX_TFLOPS


def max_memory_gbps(card: Card) -> float:
    return _MAX_DATASHEET_RATIO * (_model(card).datasheet_gbps or 0) or MAX_MEMORY_GBPS


def max_host_link_gbps(card: Card) -> float:
    """Returns the ceiling: twice the rate of x16 at Gen5 or later, since a virtual machine may understate its link."""
    if card.c2c or tables.model(card.model).grace or not card.pcie_generation:
        return MAX_HOST_LINK_GBPS
    return 2 * _GEN5_GBPS * 2.0 ** max(0, card.pcie_generation - 5)


def max_all_reduce_gbps(model: str | None) -> float:
    return _MAX_GBPS_PER_NVLINK * (tables.model(model).nvlinks or 0) or MAX_NVLINK_GBPS


def gpu_burn(card: Card, limits: Limits, mode: str | None, size: int | None, gflops: float) -> Reference | None:
    """Returns gpu-burn's reference. If the log shows no mode, assumes the slowest mode that could reach `gflops`."""
    figures = [figure for figure in _model(card).gpu_burn if figure.size == (size or 8192)]
    if mode:
        return next((_adjusted_for_caps(_measured(f), card, limits) for f in figures if f.mode == mode), None)
    possible = [figure for figure in figures if gflops <= _MAX_RATIO_IN_MODE * figure.value]
    if not (figure := min(possible, key=lambda figure: figure.value, default=None)):
        return None
    source = f"{_table().sources[figure.source]}, if the mode was {figure.mode}"
    return _adjusted_for_caps(Reference(figure.value, source, _WARN * figure.value), card, limits)


def all_reduce(model: str, ranks: int, sizes: Iterable[int]) -> tuple[int, Reference] | None:
    """Returns the largest of `sizes`, in bytes, that the table has a value for, and that value as a reference."""
    for size in sorted(sizes, reverse=True):
        for figure in _model(Card(model=model)).all_reduce:
            if figure.ranks == ranks and figure.mib[0] <= size / 2**20 <= figure.mib[1]:
                reference = _measured(figure)
                if figure.without_nvls:
                    source = f"{reference.source}; {figure.without_nvls:g} without NVLS"
                    reference = replace(reference, source=source, is_typical=False)
                return size, reference
    return None


def over_nvlink(name: str, ranks: int, size: int, limits: Limits, is_all_reduce: bool = True) -> Reference | None:
    """Derives a generous bus bandwidth for a collective within one node, for sizes that the table lacks.

    Only an all-reduce on a whole board can fail: a virtual machine with a part of a board may have no NVLink.
    """
    model = tables.model(name)
    most = model.nvlinks or (model.nvlink_gbps or 0) // _DATASHEET_GBPS_PER_NVLINK
    links = min(most, math.inf if limits.nvlinks is None else limits.nvlinks)
    whole_board = ranks == tables.GPUS_PER_BOARD
    # In a mesh some pairs of healthy GPUs have no link between them.
    if not links or ranks < 2 or size <= 0 or (model.mesh and not (whole_board and is_all_reduce)):
        return None
    # A board of four GPUs has no NVSwitch, and divides each GPU's links among the other three.
    gbps = _GBPS_PER_NVLINK * links * min(1, (ranks - 1) / _NEIGHBOURS_WITHOUT_A_SWITCH)
    gigabytes = size / 1e9 * (ranks - 1) / ranks * (2 if is_all_reduce else 1)

    def rate(latency: float, share: float) -> float:
        return gigabytes / (latency + gigabytes / (share * gbps))

    can_fail = model.is_module and whole_board and is_all_reduce and size >= BANDWIDTH_BOUND_BYTES
    basis = f"{links} NVLinks" if model.nvlinks else f"{links * _DATASHEET_GBPS_PER_NVLINK} GB/s of NVLink"
    return Reference(
        rate(_USUAL_LATENCY_SECONDS, 1),
        f"derived from {basis} a GPU",
        rate(_LONGEST_LATENCY_SECONDS, _WARN_UNDER_NVLINK),
        rate(_LONGEST_LATENCY_SECONDS, _FAIL_UNDER_NVLINK) if can_fail else None,
    )


def configured_all_reduce(limits: Limits) -> Reference | None:
    return _floor(limits.nccl_min_busbw, "nccl_min_busbw") if limits.nccl_min_busbw else None


@functools.lru_cache(maxsize=256)
def held_closely(reference: Reference | None, limits: Limits) -> Reference | None:
    """Turns a measured or published value into a floor, if the site asks for a percentage of it."""
    if not reference or not reference.is_typical or not (percent := limits.min_percent_of_reference):
        return reference
    floor = max(percent / 100 * reference.value, reference.fail or 0)
    source = f"limits.min_percent_of_reference = {percent:g}, of {reference.source}"
    return replace(reference, source=source, warn=max(floor, reference.warn), fail=floor)


def _floor(value: float, setting: str) -> Reference:
    return Reference(value, f"limits.{setting}", value, value, is_floor=True)


def _measured(figure: _Figure) -> Reference:
    value = figure.value
    return Reference(
        value, _table().sources[figure.source], _WARN * value, _FAIL * value, is_measured=True, is_typical=True
    )


def _warning_only(figure: _Figure) -> Reference:
    source = _table().sources[figure.source] + (
        f"; some healthy hosts reach only {figure.least:g}" if figure.least else ""
    )
    return Reference(figure.value, source, _WARN * (figure.least or figure.value), is_typical=True)


def _derived(value: float, basis: str, warn: float = _WARN_IF_DERIVED) -> Reference:
    return Reference(value, f"derived from {basis}", warn * value)


def _adjusted_for_caps(reference: Reference, card: Card, limits: Limits, proportional: bool = True) -> Reference:
    """Lowers a reference for a power or clock cap.

    Compute speed falls at most in proportion to the cap, so scaling by it is lenient. Memory bandwidth falls less.
    """
    watts, full_watts = card.power_limit_w or limits.power_limit_w, _model(card).watts or card.default_power_limit_w
    megahertz = card.lowered_clock_mhz or limits.sm_clock_mhz
    shares = {}
    if watts and (not full_watts or watts < 0.99 * full_watts):
        shares[f"{watts:g} W"] = watts / (full_watts or watts)
    if megahertz and (not card.max_clock_mhz or megahertz < 0.99 * card.max_clock_mhz):
        shares[f"{megahertz:g} MHz"] = megahertz / (card.max_clock_mhz or megahertz)
    if not shares:
        return reference
    setting, share = min(shares.items(), key=lambda item: item[1])
    fail = _FAIL * share * reference.fail if reference.fail and share < 1 else None
    if not proportional:
        return Reference(
            reference.value, f"{reference.source}; this GPU is held to {setting}", _FAIL * reference.value, fail
        )
    source = f"derived for {setting} from {reference.value:,.0f}, {reference.source}"
    return Reference(share * reference.value, source, share * reference.warn, fail, is_typical=reference.is_typical)


def _model(card: Card) -> _Model:
    return _Model() if card.is_slice else _named(card.model)


@functools.lru_cache(maxsize=256)
def _named(name: str | None) -> _Model:
    return next((entry for entry in _table().model if re.search(entry.name, name or "")), _Model())


@functools.cache
def _table() -> _Table:
    return msgspec.toml.decode(Path(__file__).with_name("speeds.toml").read_bytes(), type=_Table, strict=False)
