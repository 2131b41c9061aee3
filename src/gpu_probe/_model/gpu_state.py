"""The state that a GPU reports, through NVML or in saved nvidia-smi output. None means unknown, and never zero."""

import re

import msgspec

from gpu_probe._model.quantities import Celsius, Lanes, LinkSetting, Megahertz, PowerLimit, Tally, Watts
from gpu_probe._model.records import Gpu

THROTTLE_REASONS = {
    0x1: "idle",
    0x2: "clock_setting",
    0x4: "power_cap",
    0x8: "hw_slowdown",
    0x10: "sync_boost",
    0x20: "sw_thermal",
    0x40: "hw_thermal",
    0x80: "power_brake",
    0x100: "display_clock",
}
_NEARLY = 0.9
LOWERED_CLOCK = 0.75  # This is a share of the maximum clock. Some models default to only 78% of it.


class Section(msgspec.Struct, kw_only=True, omit_defaults=True):
    gpu: Gpu
    errors: dict[str, str] = {}
    """The driver's message for each reading that failed. Readings that the GPU does not support are not listed."""


class MemoryHealth(Section, kw_only=True):
    ecc: bool | None = None
    ecc_after_reboot: bool | None = None
    corrected: Tally | None = None
    uncorrected: Tally | None = None
    """This and `corrected` count ECC errors since the driver was loaded or the GPU was reset."""
    uncorrected_ever: Tally | None = None
    sram_worn_out: bool | None = None
    remapped_correctable: Tally | None = None
    remapped_uncorrectable: Tally | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    repair_pending: bool | None = None
    unrepairable: bool | None = None
    retired_pages: Tally | None = None
    retirement_pending: bool | None = None
    recovery_action: str | None = None
    inforom_valid: bool | None = None
    old_binding: bool = False


class Sample(msgspec.Struct, omit_defaults=True):
    """A GPU's sensor values at one moment. The field names are public, as the keys of `get_gpu_stats`."""

    utilization_percent: float | None = None
    memory_utilization_percent: float | None = None
    fan_percent: float | None = None
    memory_used_mib: float | None = None
    memory_free_mib: float | None = None
    temperature_c: Celsius | None = None
    memory_temperature_c: Celsius | None = None
    power_w: Watts | None = None
    sm_clock_mhz: Megahertz | None = None
    memory_clock_mhz: Megahertz | None = None
    pcie_generation: LinkSetting | None = None
    throttle_reasons: list[str] | None = None
    errors: dict[str, str] = {}


class Thermal(Section, kw_only=True):
    samples: list[Sample] = []
    max_operating_c: Celsius | None = None
    slowdown_c: Celsius | None = None
    memory_max_c: Celsius | None = None
    power_limit_w: PowerLimit | None = None
    default_power_limit_w: Watts | None = None
    clock_setting_mhz: Megahertz | None = None
    default_clock_mhz: Megahertz | None = None
    max_clock_mhz: Megahertz | None = None

    def take_margins(self, temperature: float | None, margin: float | None, slowdown_margin: float | None) -> None:
        """Derives the thresholds from "T.Limit", which Hopper and later report: degrees left to the operating limit."""
        if self.max_operating_c is None and temperature is not None and margin is not None:
            self.max_operating_c = temperature + margin
            if self.slowdown_c is None and slowdown_margin is not None:
                self.slowdown_c = self.max_operating_c - slowdown_margin


class Pcie(Section, kw_only=True):
    width: Lanes | None = None
    max_width: LinkSetting | None = None
    max_generation: LinkSetting | None = None
    """The highest generation that both the GPU and the host support."""
    replays: Tally | None = None
    c2c: bool | None = None
    """Whether the GPU is attached to a Grace CPU by NVLink-C2C."""


class NvLinks(Section, kw_only=True):
    up: list[Tally] | None = None
    down: list[int] = []
    counts: dict[str, Tally] = {}
    """The numbers of "replay", "recovery" and "crc" errors, summed over all links."""
    fabric_state: str | None = None
    fabric_status: str | None = None
    fabric_health: str | None = None


class Card(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The properties of a GPU that determine its expected speeds."""

    model: str | None = None
    is_slice: bool = False
    sms: int | None = None
    capability: str | None = None
    power_limit_w: float | None = None
    default_power_limit_w: float | None = None
    clock_setting_mhz: float | None = None
    default_clock_mhz: float | None = None
    max_clock_mhz: float | None = None
    memory_peak_gbps: float | None = None
    pcie_generation: LinkSetting | None = None
    pcie_width: int | None = None
    c2c: bool | None = None

    @property
    def lowered_clock_mhz(self) -> float | None:
        default_mhz = self.default_clock_mhz or LOWERED_CLOCK * (self.max_clock_mhz or 0)
        return self.clock_setting_mhz if (self.clock_setting_mhz or default_mhz) < 0.99 * default_mhz else None

    @property
    def settings(self) -> tuple[float | None, float | None]:
        """The power limit and the lowered clock. A limit near the default has little effect, and counts as default."""
        watts, default_w = self.power_limit_w, self.default_power_limit_w
        return (
            default_w if watts and default_w and _NEARLY * default_w <= watts <= default_w else watts,
            self.lowered_clock_mhz,
        )


class GpuState(msgspec.Struct):
    memory: MemoryHealth
    thermal: Thermal
    pcie: Pcie
    nvlinks: NvLinks
    mig: bool | None = None


def throttle_reasons(mask: int) -> list[str]:
    return [name for bit, name in THROTTLE_REASONS.items() if mask & bit]


def pci_address(bus_id: str) -> str:
    """Converts NVML's 00000000:1B:00.0, or an Xid line's 0000:1b:00, to the form that lspci and sysfs use."""
    address = re.sub(r"^0000(?=[0-9a-f]{4}:)", "", bus_id.lower())
    return address if "." in address else f"{address}.0"
