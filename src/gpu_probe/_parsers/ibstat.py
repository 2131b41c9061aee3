"""Reads the output of `ibstat`."""

import re
from typing import NamedTuple

_CA = re.compile(r"\s*CA:? '([\w.-]{1,64})'$")
_PORT = re.compile(r"\s*Port (\d{1,3}):$")
_FIELD = re.compile(
    r"\s*(CA type|Number of ports|(?:Firmware|Hardware) version|(?:Node|System image|Port) GUID|State|Physical state"
    r"|Rate|Base lid|LMC|SM lid|Capability mask|Link layer):\s*(.{0,64})$"
)
_MAX_PORTS = 512


class Ibstat(NamedTuple):
    ports: dict[str, dict[str, str]]
    """The fields of each port and of its CA, by the port's name, such as mlx5_0:1."""
    is_whole: bool


class Parser:
    def __init__(self) -> None:
        self._cas: dict[str, dict[str, str]] = {}
        self._ports: dict[str, dict[str, str]] = {}
        self._ca, self._fields = "", dict[str, str]()

    @staticmethod
    def starts(line: str) -> bool:
        return "CA" in line and bool(_CA.match(line.rstrip()))

    def is_over(self, line: str) -> bool:
        if ca := _CA.match(line := line.rstrip()):
            return ca[1] in self._cas or len(self._cas) >= _MAX_PORTS
        return bool(line) and not _PORT.match(line) and not _FIELD.match(line)

    def feed(self, line: str) -> bool:
        if ca := _CA.match(line := line.rstrip()):
            self._ca = ca[1]
            self._fields = self._cas[self._ca] = {}
        elif port := _PORT.match(line):
            self._fields = self._ports[f"{self._ca}:{port[1]}"] = dict(self._cas[self._ca])
        elif field := _FIELD.match(line):
            self._fields[field[1]] = field[2]
        return bool(line)

    def finish(self) -> Ibstat:
        whole = {name: fields for name, fields in self._ports.items() if {"State", "Link layer"} <= fields.keys()}
        counts = (fields.get("Number of ports", "1") for fields in self._cas.values())
        return Ibstat(whole, len(whole) == sum(int(count) if count.isdecimal() else 1 for count in counts))
