"""Looks up the tables of Xid codes and GPU models."""

import functools
import re
from pathlib import Path
from typing import Literal

import msgspec

DEFAULT_SOURCE = "gpu-probe's default"
"""The `source` of a limit that has no published origin."""
GPUS_PER_BOARD = 8


class Xid(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    kind: Literal["application", "harmless", "watch", "reset", "reboot", "inspect", "heat", "message"]
    means: str


class Model(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str = ""
    nvlinks: int | None = None
    nvlink_gbps: int | None = None
    may_be_a_card: bool = False
    mesh: bool = False
    pcie_width: int | None = None
    grace: bool = False
    ecc_optional: bool = False

    @property
    def is_module(self) -> bool:
        """Returns whether the model is certainly a module on an NVLink board."""
        return bool(self.nvlinks or self.nvlink_gbps) and not self.may_be_a_card


def xid(code: int) -> Xid:
    return _xids()["xid"].get(str(code), Xid("watch", "a code that is not in gpu-probe's table"))


def known_xids(family: str) -> dict[str, Xid]:
    """Returns the table of "xid" or of "sxid", by number."""
    return _xids()[family]


def sxid(code: int) -> Xid:
    return _xids()["sxid"].get(str(code), Xid("message", "an error"))


@functools.lru_cache(maxsize=256)
def model(name: str | None) -> Model:
    return next((entry for entry in _models() if re.search(entry.name, name or "")), Model())


def is_whole_board(name: str | None, gpus: int) -> bool:
    """Returns whether the GPUs make up a whole NVLink board, whose links are the same in every host."""
    return model(name).is_module and gpus >= GPUS_PER_BOARD


@functools.cache
def _xids() -> dict[str, dict[str, Xid]]:
    return msgspec.toml.decode(Path(__file__).with_name("xids.toml").read_bytes(), type=dict[str, dict[str, Xid]])


@functools.cache
def _models() -> list[Model]:
    return msgspec.toml.decode(Path(__file__).with_name("gpus.toml").read_bytes(), type=dict[str, list[Model]])["model"]
