"""Writes settings as TOML that `overrides` reads back."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from gpu_probe._model.config import Config


def changes(config: Config) -> dict[str, Any]:
    """Returns the settings that differ from their defaults, under their dotted TOML keys."""
    return dict(_changes(msgspec.json.decode(msgspec.json.encode(config))))


def _changes(values: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    defaults = msgspec.json.decode(msgspec.json.encode(Config()))
    for name, value in values.items():
        if name == "checks":
            for check, section in value.items():
                yield from ((f"checks.{_key(check)}.{_key(key)}", section[key]) for key in section)
                yield from [(f"checks.{_key(check)}", {})] * (not section)  # An empty section can switch a check on.
        elif name == "groups" and value:
            yield name, [group | _changed_limits(group, defaults["limits"]) for group in value]
        elif isinstance(value, dict):
            yield from ((f"{name}.{key}", item) for key, item in value.items() if item != defaults[name].get(key))
        elif value != defaults[name]:
            yield name, value


def _changed_limits(group: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    limits = {key: value for key, value in group.get("limits", {}).items() if value != defaults[key]}
    return {"limits": limits or None}


def lines(settings: Mapping[str, Any]) -> list[str]:
    return [f"{name} = {as_toml(value)}" for name, value in settings.items()]


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else as_toml(name)


def as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{" + ", ".join(f"{_key(key)} = {as_toml(item)}" for key, item in value.items() if item is not None) + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(as_toml, value)) + "]"
    # JSON's escapes for characters beyond U+FFFF are not valid in TOML.
    text = json.dumps(value, ensure_ascii=False)
    return "".join(character if " " <= character <= "~" else f"\\U{ord(character):08x}" for character in text)
