"""One GPU's values, under whichever names a layout of nvidia-smi gives them, and the state that they add up to."""

import re
from collections.abc import Iterator

from gpu_probe._gpu_state import GpuState, MemoryHealth, NvLinks, Pcie, Sample, Thermal, pci_address, throttle_reasons
from gpu_probe._records import Gpu

# Ours: the names in --query-gpu; in -q, as SECTION/KEY or KEY; and in -q -x, as PARENT/TAG or TAG. All in lower case.
_NAMES = {
    "index": "index",
    "count": "count",
    "name": "name; product name; product_name",
    "uuid": "uuid; gpu uuid; gpu/uuid",
    "address": "pci.bus_id; bus id; pci_bus_id",
    "mig": "mig.mode.current; mig mode/current; current_mig",
    "ecc": "ecc.mode.current; ecc mode/current; current_ecc",
    "ecc_after_reboot": "ecc.mode.pending; ecc mode/pending; pending_ecc",
    "sram_worn_out": "ecc.errors.uncorrected.aggregate.sram.thresholdexceeded; sram threshold exceeded; "
    "sram_threshold_exceeded",
    "remapped_correctable": "remapped_rows.correctable; correctable error; remapped_row_corr",
    "remapped_uncorrectable": "remapped_rows.uncorrectable; uncorrectable error; remapped_row_unc",
    "remap_pending": "remapped_rows.pending; remapped rows/pending; remapped_row_pending",
    "remap_failed": "remapped_rows.failure; remapping failure occurred; remapped_row_failure",
    "repair_pending": "channel repair pending; tpc repair pending; channel_repair_pending; tpc_repair_pending",
    "unrepairable": "unrepairable memory; unrepairable_memory",
    "retired_pages": "retired_pages.single_bit_ecc.count; retired_pages.double_bit.count; single bit ecc; "
    "double bit ecc; multiple_single_bit_retirement/retired_count; double_bit_retirement/retired_count",
    "retirement_pending": "retired_pages.pending; pending page blacklist; retired pages/pending; pending_retirement; "
    "pending_blacklist",
    "recovery_action": "gpu_recovery_action; gpu recovery action",
    "reset_required": "reset_status.reset_required; reset required; reset_required",
    "drain_recommended": "reset_status.drain_and_reset_recommended; drain and reset recommended; "
    "drain_and_reset_recommended",
    "inforom": "inforom.checksum_validation",
    "utilization": "utilization.gpu; utilization/gpu; gpu_util",
    "memory_utilization": "utilization.memory; utilization/memory; memory_util",
    "fan": "fan.speed; fan speed; fan_speed",
    "memory_used": "memory.used; fb memory usage/used; fb_memory_usage/used",
    "memory_free": "memory.free; fb memory usage/free; fb_memory_usage/free",
    "temperature": "temperature.gpu; gpu current temp; gpu_temp",
    "margin": "temperature.gpu.tlimit; gpu t.limit temp; gpu_temp_tlimit",
    "slowdown_margin": "gpu slowdown t.limit temp; gpu_temp_slow_tlimit_threshold",
    "slowdown": "gpu slowdown temp; gpu_temp_slow_threshold",
    "max_operating": "gpu max operating temp; gpu_temp_max_gpu_threshold",
    "memory_temperature": "temperature.memory; memory current temp; memory_temp",
    "memory_max": "memory max operating temp; gpu_temp_max_mem_threshold",
    "power": "power.draw; power readings/power draw; power readings/average power draw; power_readings/power_draw; "
    "power_readings/average_power_draw",
    "power_limit": "power.limit; enforced.power.limit; power readings/current power limit; power readings/power limit; "
    "power readings/enforced power limit; power_readings/current_power_limit; power_readings/power_limit; "
    "power_readings/enforced_power_limit",
    "default_power_limit": "power.default_limit; power readings/default power limit; "
    "power_readings/default_power_limit",
    "sm_clock": "clocks.current.sm; clocks/sm; clocks/sm_clock",
    "memory_clock": "clocks.current.memory; clocks/memory; clocks/mem_clock",
    "clock_setting": "clocks.applications.graphics; applications clocks/graphics; applications_clocks/graphics_clock",
    "default_clock": "clocks.default_applications.graphics; default applications clocks/graphics; "
    "default_applications_clocks/graphics_clock",
    "max_clock": "clocks.max.sm; max clocks/sm; max_clocks/sm_clock",
    "reasons": "reasons.active",
    "reason idle": "reasons.gpu_idle; idle; reason_gpu_idle",
    "reason clock_setting": "reasons.applications_clocks_setting; applications clocks setting; "
    "reason_applications_clocks_setting",
    "reason power_cap": "reasons.sw_power_cap; sw power cap; reason_sw_power_cap",
    "reason hw_slowdown": "reasons.hw_slowdown; hw slowdown; reason_hw_slowdown",
    "reason hw_thermal": "reasons.hw_thermal_slowdown; hw thermal slowdown; reason_hw_thermal_slowdown",
    "reason power_brake": "reasons.hw_power_brake_slowdown; hw power brake slowdown; reason_hw_power_brake_slowdown",
    "reason sw_thermal": "reasons.sw_thermal_slowdown; sw thermal slowdown; reason_sw_thermal_slowdown",
    "generation": "pcie.link.gen.current; pcie.link.gen.gpucurrent; pcie generation/current; current_link_gen",
    "max_generation": "pcie.link.gen.max; pcie generation/max; max_link_gen",
    "width": "pcie.link.width.current; link width/current; current_link_width",
    "max_width": "pcie.link.width.max; link width/max; max_link_width",
    "replays": "replays since reset; replay_counter",
    "c2c": "c2c.mode; gpu c2c mode; c2c_mode",
    "fabric_state": "fabric.state; fabric/state",
    "fabric_status": "fabric.status; fabric/status",
    "fabric_health": "fabric.health.summary; health/summary",
    "fabric_bandwidth": "fabric.health.bandwidth; health/bandwidth",
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names.split("; ")}
# There are dozens of ECC counters, named in too many ways to list.
_CSV_ECC = re.compile(r"ecc\.errors\.(?P<kind>(?:un)?corrected)\.(?P<period>volatile|aggregate)\.(?P<part>[a-z0-9_]+)$")
_TREE_ECC = re.compile(
    r"(?P<period>volatile|aggregate)/(?:[sd]ram[ _](?P<kind>(?:un)?correct)able.*"
    r"|(?P<bits>single|double)[ _]bit/total)$"
)
_FAILED = re.compile(r"ERR!|unknown error|gpu requires|is lost|fallen off", re.IGNORECASE)
_ABSENT = re.compile(r"n/a|not (?:supported|found|available)|insufficient perm|deprecated|unknown$", re.IGNORECASE)
_NUMBER = re.compile(r"(-?\d{1,20}(?:[.,]\d{1,9})?) ?(?:x|C|W|%|MHz|MiB)?\*?")
_FLAGS = {"yes": True, "active": True, "enabled": True, "no": False, "not active": False, "disabled": False}
# Each comes with the others in every driver's dump, so a missing one was lost from the file.
_COMPANIONS = (
    ("corrected", "uncorrected"),
    ("remapped_uncorrectable", "remap_pending", "remap_failed"),
    ("reason hw_thermal", "reason power_brake"),
    ("reason hw_slowdown", "reason power_cap"),
    ("width", "max_width"),
    ("ecc", "ecc_after_reboot"),
    ("fabric_state", "fabric_status"),
)
_IN_A_FULL_DUMP = ("ecc", "temperature", "reason hw_slowdown", "width", "power_limit")


def field_of(name: str) -> str | None:
    name = re.sub(r"clocks_(?:event|throttle)_|(?<![a-z])gpu[ _](?=power[ _]readings)", "", name)
    if name in _FIELDS:
        return _FIELDS[name]
    if not (match := _CSV_ECC.match(name) or _TREE_ECC.match(name)):
        return None
    parts = match.groupdict()
    uncorrected = (parts["kind"] or "").startswith("un") or parts.get("bits") == "double"
    if parts["period"] == "aggregate" and not uncorrected:
        return None
    field = "uncorrected_ever" if parts["period"] == "aggregate" else "uncorrected" if uncorrected else "corrected"
    return None if parts.get("part") == "device_memory" else f"{field} total" if parts.get("part") == "total" else field


def is_value(text: str) -> bool:
    """Whether nvidia-smi could have printed this for a number or a flag."""
    return bool(_NUMBER.fullmatch(text) or text.lower() in _FLAGS or _ABSENT.search(text) or _FAILED.search(text))


class Cells:
    def __init__(self, index: int | None = None, address: str | None = None) -> None:
        self.index, self.address = index, address
        self.unreadable: list[str] = []
        self._values: dict[str, dict[str, str]] = {}
        self._errors: dict[str, str] = {}

    def __bool__(self) -> bool:
        return bool(self._values or self._errors or self.address)

    def set(self, field: str, name: str, text: str) -> None:
        """`name` is the layout's own. Values of one field under several names add up."""
        text = text.strip().strip("[]")
        values = self._values.setdefault(field, {})
        # With a heading lost, two values can get one name. The harmless one must not hide the other.
        hides = text in ("0", "No", "Not Active") and values.get(name)
        if len(values) < len(_NAMES) and not hides:
            values[name] = "" if _FAILED.search(text) or _ABSENT.search(text) else text or "?"
        if _FAILED.search(text):
            self._errors[field.replace("_", " ")] = text[:80]

    def lost_lines(self) -> Iterator[str]:
        """For the layouts that have a line a value."""
        expected = [field for group in _COMPANIONS if self._values.keys() & group for field in group]
        expected += _IN_A_FULL_DUMP if "name" in self._values else ()
        return (field.replace("_", " ") for field in dict.fromkeys(expected) if field not in self._values)

    def gpu(self) -> Gpu:
        address = self.text("address") or self.address
        index = self.count("index") if "index" in self._values else self.index
        return Gpu(index, self.text("uuid"), address and pci_address(address), self.text("name"))

    def state(self) -> GpuState:
        gpu = self.gpu()
        return GpuState(self._memory(gpu), self._thermal(gpu), self._pcie(gpu), self._nvlinks(gpu), self._flag("mig"))

    def text(self, field: str) -> str | None:
        return next((text[:100] for text in self._known(field)), None)

    def count(self, field: str) -> int | None:
        numbers = self._numbers(field)
        return int(sum(numbers)) if numbers else None

    def _known(self, field: str) -> list[str]:
        return [text for text in self._values.get(field, {}).values() if text]

    def _numbers(self, field: str) -> list[float]:
        matches = [_NUMBER.fullmatch(text) for text in self._known(field)]
        if not all(matches):
            self.unreadable.append(field)
        return [float(match[1].replace(",", ".")) for match in matches if match]

    def _least(self, field: str) -> float | None:
        return min(self._numbers(field), default=None)

    def _flag(self, field: str) -> bool | None:
        flags = [_FLAGS.get(text.lower()) for text in self._known(field)]
        if None in flags:
            self.unreadable.append(field)
        return True if True in flags else False if False in flags else None

    def _ecc(self, field: str) -> int | None:
        return max((n for n in (self.count(field), self.count(f"{field} total")) if n is not None), default=None)

    def _memory(self, gpu: Gpu) -> MemoryHealth:
        asked = (
            "Reset" if self._flag("reset_required") else "Drain and Reset" if self._flag("drain_recommended") else ""
        )
        action, inforom = self.text("recovery_action"), self.text("inforom")
        if action and "None".startswith(action) and action != "None":
            action = None
            self.unreadable.append("recovery_action")
        return MemoryHealth(
            gpu=gpu,
            ecc=self._flag("ecc"),
            ecc_after_reboot=self._flag("ecc_after_reboot"),
            corrected=self._ecc("corrected"),
            uncorrected=self._ecc("uncorrected"),
            uncorrected_ever=self._ecc("uncorrected_ever"),
            sram_worn_out=self._flag("sram_worn_out"),
            remapped_correctable=self.count("remapped_correctable"),
            remapped_uncorrectable=self.count("remapped_uncorrectable"),
            remap_pending=self._flag("remap_pending"),
            remap_failed=self._flag("remap_failed"),
            repair_pending=self._flag("repair_pending"),
            unrepairable=self._flag("unrepairable"),
            retired_pages=self.count("retired_pages"),
            retirement_pending=self._flag("retirement_pending"),
            recovery_action=asked if asked and action in (None, "None") else action,
            inforom_valid=inforom.lower() == "valid" if inforom else None,
        )

    def _thermal(self, gpu: Gpu) -> Thermal:
        sample = Sample(
            utilization_percent=self._least("utilization"),
            memory_utilization_percent=self._least("memory_utilization"),
            fan_percent=self._least("fan"),
            memory_used_mib=self._least("memory_used"),
            memory_free_mib=self._least("memory_free"),
            temperature_c=self._least("temperature"),
            memory_temperature_c=self._least("memory_temperature"),
            power_w=self._least("power"),
            sm_clock_mhz=self._least("sm_clock"),
            memory_clock_mhz=self._least("memory_clock"),
            pcie_generation=int(generation) if (generation := self._least("generation")) else None,
            throttle_reasons=self._reasons(),
        )
        section = Thermal(
            gpu=gpu,
            samples=[sample],
            max_operating_c=self._least("max_operating"),
            slowdown_c=self._least("slowdown"),
            memory_max_c=self._least("memory_max"),
            power_limit_w=self._least("power_limit"),
            default_power_limit_w=self._least("default_power_limit"),
            clock_setting_mhz=self._least("clock_setting"),
            default_clock_mhz=self._least("default_clock"),
            max_clock_mhz=self._least("max_clock"),
            errors=self._errors,  # All of them, so that a GPU that answers nothing is told of once.
        )
        section.take_margins(sample.temperature_c, self._least("margin"), self._least("slowdown_margin"))
        return section

    def _reasons(self) -> list[str] | None:
        flags = {field.partition(" ")[2]: self._flag(field) for field in self._values if field.startswith("reason ")}
        active = [reason for reason, flag in flags.items() if flag]
        if (mask := self.text("reasons")) and re.fullmatch(r"0x[0-9a-fA-F]{16}", mask):
            return list(dict.fromkeys([*throttle_reasons(int(mask, 16)), *active]))
        if mask:
            self.unreadable.append("throttle reasons")
        # The other flags alone do not show that the hardware has not slowed down.
        return active if active or flags.get("hw_slowdown") is not None else None

    def _pcie(self, gpu: Gpu) -> Pcie:
        return Pcie(
            gpu=gpu,
            width=self.count("width"),
            max_width=self.count("max_width"),
            max_generation=self.count("max_generation"),
            replays=self.count("replays"),
            c2c=self._flag("c2c"),
        )

    def _nvlinks(self, gpu: Gpu) -> NvLinks:
        health = self.text("fabric_health")
        if self.text("fabric_bandwidth") == "Degraded" and health != "Unhealthy":
            health = "Limited Capacity"
        return NvLinks(
            gpu=gpu,
            fabric_state=self.text("fabric_state"),
            fabric_status=self.text("fabric_status"),
            fabric_health=health,
        )
