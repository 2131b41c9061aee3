"""Opens the config that a later release stored, without the settings that this release does not know."""

from typing import Any

from msgspec import inspect

from gpu_probe._model.config import Config, SiteCommand

_NO_DEFAULT_WILL_DO = ("device",)  # Whether a run tested real GPUs must not be guessed.
_NOT_IN_USE: tuple[object, ...] = (None, "", [], {})


def drop_unknown(stored_config: Any) -> tuple[str, ...]:
    """Removes the unknown keys and choices from a decoded config, and returns the names of those that were in use."""
    return tuple(dict.fromkeys([*_drop(stored_config, inspect.type_info(Config), ""), *_of_commands(stored_config)]))


def _of_commands(stored_config: Any) -> list[str]:
    """A site command's unknown choice stays, because no default can say what its exit code means."""
    sections = stored_config.get("checks") if isinstance(stored_config, dict) else None
    return [
        f"checks.{name}.{key}"
        for name, section in (sections.items() if isinstance(sections, dict) else ())
        if isinstance(section, dict) and "command" in section
        for key in list(section)
        if key not in SiteCommand.__struct_fields__ and section.pop(key) not in _NOT_IN_USE
    ]


def _drop(stored: Any, layout: inspect.Type, prefix: str) -> list[str]:
    unknown: list[str] = []
    if isinstance(layout, inspect.VarTupleType) and isinstance(stored, list):
        by_item = [_drop(item, layout.item_type, prefix) for item in stored]
        # A waiver goes as a whole, because its unknown setting may restrict it.
        stored[:] = [item for item, names in zip(stored, by_item, strict=True) if not names]
        unknown += (name for names in by_item for name in names)
    elif isinstance(layout, inspect.StructType) and isinstance(stored, dict):
        known = {field.encode_name: field.type for field in layout.fields}
        for key, value in list(stored.items()):
            if key in known and not _is_unknown_choice(key, value, known[key]):
                unknown += _drop(value, known[key], f"{prefix}{key}.")
            elif stored.pop(key) not in _NOT_IN_USE:
                unknown.append(prefix + key)
    return unknown


def _is_unknown_choice(key: str, value: Any, layout: inspect.Type) -> bool:
    is_choice = isinstance(value, str) and key not in _NO_DEFAULT_WILL_DO
    return is_choice and isinstance(layout, inspect.LiteralType) and value not in layout.values
