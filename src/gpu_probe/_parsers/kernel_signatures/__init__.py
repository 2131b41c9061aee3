"""Loads the signatures of kernel errors that have no Xid, from the TOML files in this folder."""

import functools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec

PCI_ADDRESS = r"[0-9a-fA-F]{4,8}:[0-9a-fA-F]{2}:[0-9a-fA-F]{2}(?:\.\d)?"
NAMED_DEVICES = ("disk", "dimm", "cpu", "net", "server")
"""A pattern's group with one of these names becomes an entry in a finding's `parts`, such as "disk:nvme0"."""
NOT_UNDERSTOOD = "not-understood"

_FILES = ("gpu", "nic", "pcie", "host", "storage", "other")
_PLACEHOLDERS = {
    "@address": f"(?P<address>{PCI_ADDRESS})",
    "@bridge": f"(?P<bridge>{PCI_ADDRESS})",
    # Training needs the devices of these drivers.
    "@driver": r"(?:nvidia(?:-nvswitch)?|mlx[45]_core|bnxt_en|ice|i40e|ixgbe|ena|efa|hfi1|nvme|megaraid_sas|mpt3sas)",
    # Empty drives and container images give I/O errors on healthy nodes.
    "@disk": r"(?!(?:fd|sr|loop|nbd|z?ram)\d)(?P<disk>dm-\d{1,6}|\w{1,32})",
}


class Signature(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One kind of kernel message. A line belongs to the first signature in the table that matches it."""

    role: Literal["fault", "noise", "not understood"] = "fault"
    words: tuple[str, ...]
    """Keywords, one of which is in every matching line. They save running the patterns on most lines."""
    patterns: tuple[str, ...] = ()
    """Patterns that are unambiguous even without a timestamp, in the order of the lines of one report."""
    stamped_patterns: tuple[str, ...] = ()
    """Patterns that other programs print too, so they count only in a line with a kernel timestamp."""
    after: dict[str, str] = {}
    """More patterns, each of which counts only in a report that the named signature began."""
    ended_by: str | None = None
    """The pattern of the line that reports the end of the fault."""
    explains: str = r"Call [Tt]race"
    """The pattern of the report's other lines, which keeps them from being listed as not understood."""

    means: str = ""
    action: str = ""
    status: Literal["pass", "warn", "fail", "error"] = "warn"
    """The status for an event under load or in a saved log."""
    before_the_run: Literal["pass", "warn", "fail"] = "warn"
    """The worst status for an event from before the run."""
    at_boot: Literal["pass", "warn", "fail"] = "fail"
    """The worst status for an event that was last logged in the first minute after boot."""
    affects: Literal["gpu", "device", "node"] = "node"
    """What the fault affects. This matters because a GPU or another device may belong to another job."""
    only_on_a_gpu: bool = False
    """Whether the event counts only if the log shows that the device is a GPU."""
    storm: tuple[int, int] | None = None
    """The number of reports in a minute, and in total. The event counts only if it reaches one of the two."""
    superseded_by: tuple[str, ...] = ()
    """The signatures that give more detail about the same incident."""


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
    """Returns a pattern for any of the words. It merges common prefixes, which makes it several times faster."""
    if "" in words:
        return ""
    firsts = sorted({word[0] for word in words})
    choices = [re.escape(first) + any_of({word[1:] for word in words if word[0] == first}) for first in firsts]
    return choices[0] if len(choices) == 1 else f"(?:{'|'.join(choices)})"


def candidates(line: str) -> Iterator[tuple[str, Signature]]:
    """Yields the signatures that have a keyword in the line, in the order of the table."""
    names = dict.fromkeys(name for word, name in _WORDS if word in line)
    return ((name, SIGNATURES[name]) for name in names)


_WORDS = [(word, name) for name, signature in SIGNATURES.items() for word in signature.words]
