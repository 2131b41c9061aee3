"""Maps the names of readings in each layout of nvidia-smi to gpu-probe's field names."""

import functools
import re

# Each field lists its lower-case names in --query-gpu, in -q (SECTION/KEY or KEY) and in -q -x (PARENT/TAG or TAG).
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
    "retired_pages": "retired_pages.single_bit_ecc.count; retired_pages.double_bit.count; retired_pages.sbe; "
    "retired_pages.dbe; single bit ecc; "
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
    "fabric_route": "fabric.health.route_unhealthy; route unhealthy; route_unhealthy",
    "fabric_bandwidth": "fabric.health.bandwidth; health/bandwidth",
}
_FIELDS = {name: field for field, names in _NAMES.items() for name in names.split("; ")}
# There are dozens of ECC counters, named in too many ways to list.
_CSV_ECC = re.compile(r"ecc\.errors\.(?P<kind>(?:un)?corrected)\.(?P<period>volatile|aggregate)\.(?P<part>[a-z0-9_]+)$")
_TREE_ECC = re.compile(
    r"(?P<period>volatile|aggregate)/(?:[sd]ram[ _](?P<kind>(?:un)?correct)able.*"
    r"|(?P<bits>single|double)[ _]bit/total)$"
)


@functools.lru_cache(maxsize=4096)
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
    return f"{field} total" if parts.get("part") in ("total", "device_memory") else field
