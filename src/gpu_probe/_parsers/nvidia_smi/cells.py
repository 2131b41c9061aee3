"""Collects one GPU's values as nvidia-smi prints them, and converts them to a `GpuState`."""

import re
from collections.abc import Iterator

from gpu_probe._model.gpu_state import (
    GpuState,
    MemoryHealth,
    NvLinks,
    Pcie,
    Sample,
    Thermal,
    pci_address,
    throttle_reasons,
)
from gpu_probe._model.records import Gpu

ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}\.\d"
MAX_GPUS = 64
_MAX_NAMES_PER_FIELD = 64
_FAILED = re.compile(r"ERR!|unknown error|gpu requires|is lost|fallen off", re.IGNORECASE)
_ABSENT = re.compile(r"n/a|not (?:supported|found|available)|insufficient perm|deprecated|unknown$", re.IGNORECASE)
_NUMBER = re.compile(r"(-?\d{1,20}(?:[.,]\d{1,9})?) ?(?:x|C|W|%|MHz|MiB)?\*?")
_FLAGS = {
    "yes": True,
    "active": True,
    "enabled": True,
    "1": True,
    "no": False,
    "0": False,
    "not active": False,
    "disabled": False,
}
# Every driver prints the fields of a group together, so a missing one was lost from the file.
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


def is_value(text: str) -> bool:
    """Returns whether nvidia-smi could have printed this text for a number or a flag."""
    placeholder = text in ("N/A", "ERR!") or (text.startswith("[") and (_ABSENT.search(text) or _FAILED.search(text)))
    return bool(placeholder or _NUMBER.fullmatch(text) or text.lower() in _FLAGS)


class Cells:
    def __init__(self, index: int | None = None, address: str | None = None) -> None:
        self.index, self.address = index, address
        self.unreadable: list[str] = []
        self._values: dict[str, dict[str, str]] = {}
        self._errors: dict[str, str] = {}

    def set(self, field: str, name: str, text: str) -> None:
        """Stores a value. `name` is the layout's name for it. Values of one field under several names are combined."""
        text = text.strip().strip("[]")
        values = self._values.setdefault(field, {})
        # If a heading is missing, two values can get the same name. The harmless one must not hide the other.
        hides = text in ("0", "No", "Not Active") and values.get(name)
        if len(values) < _MAX_NAMES_PER_FIELD and not hides:
            values[name] = "" if _FAILED.search(text) or _ABSENT.search(text) else text or "?"
        if _FAILED.search(text):
            self._errors[field.replace("_", " ")] = text[:80]

    def has(self, field: str, name: str) -> bool:
        return name in self._values.get(field, ())

    def note_loss(self, text: str) -> None:
        """Records a lost GPU if the text reports one. It is for cells that are not otherwise read."""
        if match := re.search("GPU (?:requires reset|is lost)", text):
            self._errors["the GPU"] = match[0]

    def absent_fields(self) -> Iterator[str]:
        """Yields the fields that should be present but are not. It suits only layouts with one value per line."""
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
        if field not in self._values:
            return []
        matches = [_NUMBER.fullmatch(text) for text in self._known(field)]
        if not all(matches):
            self.unreadable.append(field)
        return [float(match[1].replace(",", ".")) for match in matches if match]

    def _minimum(self, field: str) -> float | None:
        return min(self._numbers(field), default=None)

    def _flag(self, field: str) -> bool | None:
        flags = [_FLAGS.get(text.lower()) for text in self._known(field)]
        if None in flags:
            self.unreadable.append(field)
        return True if True in flags else False if False in flags else None

    def _ecc(self, field: str) -> int | None:
        """Returns the largest ECC count, not the sum, because totals overlap with each other and with their parts."""
        counts = [*map(int, self._numbers(f"{field} total")), self.count(field)]
        return max((count for count in counts if count is not None), default=None)

    def _memory(self, gpu: Gpu) -> MemoryHealth:
        requested = (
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
            recovery_action=requested if requested and action in (None, "None") else action,
            inforom_valid=inforom.lower() == "valid" if inforom else None,
        )

    def _thermal(self, gpu: Gpu) -> Thermal:
        sample = Sample(
            utilization_percent=self._minimum("utilization"),
            memory_utilization_percent=self._minimum("memory_utilization"),
            fan_percent=self._minimum("fan"),
            memory_used_mib=self._minimum("memory_used"),
            memory_free_mib=self._minimum("memory_free"),
            temperature_c=self._minimum("temperature"),
            memory_temperature_c=self._minimum("memory_temperature"),
            power_w=self._minimum("power"),
            sm_clock_mhz=self._minimum("sm_clock"),
            memory_clock_mhz=self._minimum("memory_clock"),
            pcie_generation=int(generation) if (generation := self._minimum("generation")) else None,
            throttle_reasons=self._reasons(),
        )
        section = Thermal(
            gpu=gpu,
            samples=[sample],
            max_operating_c=self._minimum("max_operating"),
            slowdown_c=self._minimum("slowdown"),
            memory_max_c=self._minimum("memory_max"),
            power_limit_w=self._minimum("power_limit"),
            default_power_limit_w=self._minimum("default_power_limit"),
            clock_setting_mhz=self._minimum("clock_setting"),
            default_clock_mhz=self._minimum("default_clock"),
            max_clock_mhz=self._minimum("max_clock"),
            errors=self._errors,  # All errors go here, so that a GPU that answers nothing is reported once.
        )
        section.take_margins(sample.temperature_c, self._minimum("margin"), self._minimum("slowdown_margin"))
        return section

    def _reasons(self) -> list[str] | None:
        flags = {field.partition(" ")[2]: self._flag(field) for field in self._values if field.startswith("reason ")}
        active = [reason for reason, flag in flags.items() if flag]
        if (mask := self.text("reasons")) and re.fullmatch(r"0x[0-9a-fA-F]{16}", mask):
            return list(dict.fromkeys([*throttle_reasons(int(mask, 16)), *active]))
        if mask:
            self.unreadable.append("throttle reasons")
        # Without the hw_slowdown flag, the other flags cannot rule out a hardware slowdown.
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
        health = "Unhealthy" if self.text("fabric_route") == "True" else self.text("fabric_health")
        if self.text("fabric_bandwidth") == "Degraded" and health != "Unhealthy":
            health = "Limited Capacity"
        return NvLinks(
            gpu=gpu,
            fabric_state=self.text("fabric_state"),
            fabric_status=self.text("fabric_status"),
            fabric_health=health,
        )


def lost_lines(gpus: list[Cells]) -> Iterator[str]:
    for cells in gpus:
        if lost := list(cells.absent_fields()):
            yield f"GPU {cells.gpu().label} has no line for {', '.join(lost)}"
