"""The table of what the kernel prints about trouble that has no Xid. The TOML files of this folder hold it."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

PCI_ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.\d)?"
NAMED_DEVICES = ("disk", "dimm", "cpu", "net", "server")
"""A pattern's group of one of these names becomes a finding's part, such as "disk:nvme0"."""
NOT_UNDERSTOOD = "not-understood"

_FILES = ("gpu", "nic", "pcie", "host", "storage", "other")
_PLACEHOLDERS = {
    "@address": f"(?P<address>{PCI_ADDRESS})",
    "@bridge": f"(?P<bridge>{PCI_ADDRESS})",
    # Training needs the devices of these drivers.
    "@driver": r"(?:nvidia(?:-nvswitch)?|mlx[45]_core|bnxt_en|ice|i40e|ixgbe|ena|efa|hfi1|nvme|megaraid_sas|mpt3sas)",
    # Empty drives and images of containers give I/O errors on healthy nodes.
    "@disk": r"(?!(?:fd|sr|loop|nbd|z?ram)\d)(?P<disk>dm-\d{1,6}|\w{1,32})",
}


class Signature(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One kind of line. The first signature of the table that matches a line takes it."""

    role: Literal["fault", "noise", "not understood"] = "fault"
    words: tuple[str, ...]
    """Every line that matches holds one of these. They keep the patterns away from most lines."""
    patterns: tuple[str, ...] = ()
    """They are in the order in which the lines of one report come, and need no time stamp to be unmistakable."""
    stamped_patterns: tuple[str, ...] = ()
    """Other programs print these too, so they count only in a line that is stamped as the kernel's."""
    after: dict[str, str] = {}
    """More patterns, each of which counts only in a report that the named signature began."""
    ended_by: str | None = None
    """The pattern of the line which says that the fault is over."""
    explains: str = r"Call [Tt]race"
    """The pattern of the further lines of its report, which are then not listed as not understood."""

    means: str = ""
    action: str = ""
    status: Literal["pass", "warn", "fail", "error"] = "warn"
    """It holds under load and in a saved log."""
    before_the_run: Literal["pass", "warn", "fail"] = "warn"
    """The worst status for an event from before the run."""
    at_boot: Literal["pass", "warn", "fail"] = "fail"
    """The worst status for an event that was last logged in the first minute after boot."""
    affects: Literal["gpu", "device", "node"] = "node"
    """A GPU or another device may be another job's."""
    only_on_a_gpu: bool = False
    """It counts only if the log shows that the device is a GPU."""
    storm: tuple[int, int] | None = None
    """It counts only from this many in a minute, or this many in all."""
    superseded_by: tuple[str, ...] = ()
    """These signatures say more about the same incident."""


def _load() -> dict[str, Signature]:
    files = (Path(__file__).with_name(f"{name}.toml").read_bytes() for name in _FILES)
    tables = (msgspec.toml.decode(file, type=dict[str, Signature]) for file in files)
    return {name: signature for table in tables for name, signature in table.items()}


SIGNATURES = _load()


@functools.cache
def compiled(pattern: str) -> re.Pattern[str]:
    for placeholder, group in _PLACEHOLDERS.items():
        pattern = pattern.replace(placeholder, group)
    return re.compile(pattern)


def any_of(words: set[str]) -> str:
    """Returns a pattern in which words share their beginnings, which is several times faster than a plain choice."""
    if "" in words:
        return ""
    firsts = sorted({word[0] for word in words})
    choices = [re.escape(first) + any_of({word[1:] for word in words if word[0] == first}) for first in firsts]
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"


def candidates(line: str) -> Iterator[tuple[str, Signature]]:
    """Yields the signatures whose words the line holds, in the order of the table."""
    names = dict.fromkeys(name for word, name in _WORDS if word in line)
    return ((name, SIGNATURES[name]) for name in names)


_WORDS = [(word, name) for name, signature in SIGNATURES.items() for word in signature.words]
