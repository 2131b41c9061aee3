"""Opens a manifest that a later release wrote, without the settings that this release does not know."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
from msgspec import inspect
from msgspec.structs import replace

from gpu_probe._model.config import Config, Waiver
from gpu_probe._model.records import Manifest


class StoredSettings(msgspec.Struct):
    """A manifest's config as it was stored, with all its keys."""

    config: dict[str, Any] = {}


def noted(manifest: Manifest, stored: StoredSettings) -> Manifest:
    """Lists the unknown settings in the manifest. Drops any waiver that has one, as it may restrict the waiver."""
    if not (unknown := tuple(dict.fromkeys(_unknown_keys(stored.config, inspect.type_info(Config), "")))):
        return manifest
    as_stored = zip(manifest.config.waivers, stored.config.get("waivers", ()), strict=True)
    waivers = tuple(waiver for waiver, keys in as_stored if not any(_unknown_keys(keys, inspect.type_info(Waiver), "")))
    return replace(manifest, unknown_settings=unknown, config=replace(manifest.config, waivers=waivers))


def _unknown_keys(stored: Any, layout: inspect.Type, prefix: str) -> Iterator[str]:
    """Yields the unknown keys, except those that are null or empty and so were not in use."""
    if isinstance(layout, inspect.VarTupleType):
        for item in stored:
            yield from _unknown_keys(item, layout.item_type, prefix)
    elif isinstance(layout, inspect.StructType):
        known: Mapping[str, inspect.Type] = {field.encode_name: field.type for field in layout.fields}
        for key, value in stored.items():
            if key in known:
                yield from _unknown_keys(value, known[key], f"{prefix}{key}.")
            elif value not in (None, "", [], {}):
                yield prefix + key
