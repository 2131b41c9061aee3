"""Applies the settings of a TOML file and of flags to the defaults, accepting the forms that people type."""

import codecs
import math
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import inspect

from gpu_probe._model.config import Config, Drain, Fabric, Limits, SiteCommand, Spec, Timeouts, Train
from gpu_probe._model.errors import UsageError, unknown_name

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_MAX_FILE_BYTES = 1 << 20
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION = re.compile(r"(\d+(?:\.\d+)?) *([smhd]|(?:sec|second|min|minute|hr|hour|day)s?)?")
_CHECK_NAME = re.compile(r"[a-z0-9][a-z0-9-]{0,39}")

T = TypeVar("T")
Overrides = Mapping[str, Any]
"""Settings as the user wrote them, nested like the TOML file."""
Settings = Config | Overrides
"""A whole config, or some of its settings."""


def overlay(base: Config, *layers: Settings) -> Config:
    """Returns `base` with each layer's settings applied. The last layer wins, except that `require` accumulates."""
    values = msgspec.to_builtins(base)
    for layer in layers:
        _merge(
            values, msgspec.to_builtins(layer) if isinstance(layer, Config) else layer, inspect.type_info(Config), ""
        )
    return _converted(values, Config, "")


def check_settings(name: str, section: Overrides, layout: type[T]) -> T:
    """Validates a `[checks.NAME]` section against the check's own type for it."""
    known = {field.encode_name: field.type for field in _fields(inspect.type_info(layout))}
    for key in (key for key in section if key not in known):
        raise unknown_name("setting", f"checks.{name}.{key}", [f"checks.{name}.{other}" for other in known])
    times = {
        key: seconds_in(value, f"checks.{name}.{key}")
        for key, value in section.items()
        if isinstance(value, str) and "duration" in _unwrapped(known[key])[1]
    }
    return _converted({**section, **times}, layout, f"checks.{name}.")


def _converted(values: Overrides, layout: type[T], prefix: str) -> T:
    try:
        return msgspec.convert(values, layout, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        stored_names = {field.encode_name: field.name for field in msgspec.structs.fields(Limits)}
        section, dot, key = where.rstrip("`").rpartition(".")
        name = f"{prefix}{section}{dot}{stored_names.get(key, key)}".rstrip(".")
        raise UsageError(f"bad value for {name}: {problem.replace('`', '')}") from None


def _fields(section: inspect.Type) -> tuple[inspect.Field, ...]:
    assert isinstance(section, inspect.StructType | inspect.DataclassType)
    return section.fields


def read_file(path: Path) -> Overrides:
    """Reads and validates a config file. A relative `data_path` starts from the file's folder."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MAX_FILE_BYTES + 1)
        if len(raw) > _MAX_FILE_BYTES:
            raise UsageError("it is larger than 1 MiB")
        settings: dict[str, Any] = {}
        _merge(settings, _parse(_decode(raw)), inspect.type_info(Config), "")
        if data_path := overlay(Config(), settings).train.data_path:
            settings["train"]["data_path"] = str(path.absolute().parent / Path(data_path).expanduser())
    except OSError as error:
        raise UsageError(f"cannot read config {path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"config {path}: it is not text in UTF-8 or UTF-16: save it as UTF-8") from None
    except UsageError as error:
        raise UsageError(f"config {path}: {error}") from None
    return settings


def _decode(raw: bytes) -> str:
    utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return re.sub(r"\r\n?", "\n", raw.decode("utf-16" if utf16 else "utf-8-sig"))


def _parse(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise UsageError("its brackets are nested too deeply") from None
    except ValueError as error:  # This is a TOML syntax error, or a number with thousands of digits.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1] if place else text.rpartition("\n")[2]
        shown = line.strip(" \t")[:80].encode("ascii", "backslashreplace").decode()  # This reveals non-ASCII spaces.
        hint = 'Write key = value. Put words and times in plain quotes ("quick", "30s"), but not true or false'
        raise UsageError(f"{error}: `{shown}`. {hint}") from None


def _unknown_setting(written: str, key: str, prefix: str, known: Iterable[str]) -> UsageError:
    """Names the right section for a misplaced key. A line added at the end of a file lands in its last section."""
    for section in (Config, Limits, Timeouts, Fabric, Train, Drain, Spec):
        if key not in (*section.__struct_fields__, *section.__struct_encode_fields__):
            continue
        place = "above the first [section]" if section is Config else f"under [{section.__name__.lower()}]"
        if prefix.startswith("groups.") and section in (Limits, Spec):
            place = f"under [groups.{section.__name__.lower()}]"
        return UsageError(f"unknown setting {prefix + written!r}: {key} belongs {place}")
    return unknown_name("setting", prefix + written, [prefix + name for name in known])


def _merge(into: dict[str, Any], layer: Overrides, section: inspect.Type, prefix: str) -> None:
    kinds = {field.encode_name: field.type for field in _fields(section)}
    stored_names = {field.name: field.encode_name for field in _fields(section)}
    seen = set()
    for written, value in layer.items():
        key = written.lower().replace("-", "_")
        if (key := stored_names.get(key, key)) not in kinds:
            raise _unknown_setting(written, key, prefix, stored_names)
        if key in seen:
            raise UsageError(f"{prefix}{key} is set twice")
        seen.add(key)
        if key == "checks":
            into[key] = {**into.get(key, {}), **_check_sections(value)}
        elif key == "command":
            into[key] = value
        elif isinstance(kind := kinds[key], inspect.VarTupleType) and isinstance(kind.item_type, inspect.StructType):
            into[key] = _sections(value, kind.item_type, key)
        elif not isinstance(kinds[key], inspect.StructType):
            earlier, into[key] = into.get(key, ()), _normalise(value, kinds[key], prefix + key)
            if key == "require" and isinstance(into[key], list) and all(isinstance(name, str) for name in into[key]):
                into[key] = list(dict.fromkeys([*earlier, *into[key]]))
        elif isinstance(value, Mapping):
            _merge(into.setdefault(key, {}), value, kinds[key], f"{prefix}{key}.")
        else:
            raise UsageError(f"{prefix}{key} must be a [{prefix}{key}] section")


def _check_sections(value: Any) -> dict[str, dict[str, Any]]:
    """A site's command is validated here. Another check's settings are validated once its type is loaded."""
    if not isinstance(value, Mapping) or not all(isinstance(section, Mapping) for section in value.values()):
        raise UsageError("each check needs a section of its own: [checks.NAME]")
    sections: dict[str, dict[str, Any]] = {}
    for written, section in value.items():
        if not is_check_name(name := written.lower().replace("_", "-")):
            raise UsageError(f"bad name for a check: {written[:100]!r} is not 1 to 40 letters, digits and dashes")
        if name in sections:
            raise UsageError(f"checks.{name} is set twice")
        sections[name] = {}
        if "command" in map(str.lower, section):
            _merge(sections[name], section, inspect.type_info(SiteCommand), f"checks.{name}.")
            if "\0" in "".join(check_settings(name, sections[name], SiteCommand).command):
                raise UsageError(f"bad value for checks.{name}.command: it contains a NUL character")
        else:
            _refuse_nan(section, f"checks.{name}")
            sections[name] = msgspec.json.decode(msgspec.json.encode(section))  # Match the manifest's form.
    return sections


def _refuse_nan(value: object, key: str) -> None:
    """NaN and infinity would be stored as null, which drops an optional limit."""
    if isinstance(value, float) and not math.isfinite(value):
        raise UsageError(f"bad value for {key}: {value} is not a finite number")
    items = value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list) else ()
    for name, inner in items:
        _refuse_nan(inner, f"{key}.{name}")


def is_check_name(name: str) -> bool:
    """A check's name becomes part of file names and of comma-separated lists."""
    return bool(_CHECK_NAME.fullmatch(name))


def _sections(value: Any, kind: inspect.StructType, key: str) -> list[dict[str, Any]]:
    written = [value] if isinstance(value, Mapping) else value  # A single [section] is accepted too.
    if not isinstance(written, list | tuple) or not all(isinstance(item, Mapping) for item in written):
        raise UsageError(f"each of {key} must be a [[{key}]] section")
    sections: list[dict[str, Any]] = [{} for _ in written]
    for section, item in zip(sections, written, strict=True):
        _merge(section, item, kind, f"{key}.")
    return sections


def _unwrapped(kind: inspect.Type) -> tuple[inspect.Type, Mapping[str, Any]]:
    """Returns the type of an optional or annotated setting, and the `extra` of its annotation."""
    if isinstance(kind, inspect.UnionType):
        kind = kind.types[0]
    return (kind.type, kind.extra or {}) if isinstance(kind, inspect.Metadata) else (kind, {})


def _normalise(value: Any, kind: inspect.Type, name: str) -> Any:
    """Accepts a value as people type it: "5m", "CPU", "matmul, gpu_burn"."""
    kind, extra = _unwrapped(kind)
    if "choices" in extra:
        if value == []:
            raise UsageError(f"bad value for {name}: the list is empty. Name a choice, or remove the key")
        return [_choice(item, name) for item in (value if isinstance(value, list | tuple) else [value])]
    if isinstance(kind, inspect.VarTupleType):
        items = [value] if isinstance(value, str) else value
        if isinstance(items, list | tuple) and all(isinstance(item, str) for item in items):
            names = ",".join(items)
            return re.findall(r"[^,\s]+", names if "verbatim" in extra else names.lower().replace("_", "-"))
    if "hosts" in extra and isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ",".join(value)
    if "label" in extra and isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        return value
    if re.search(r"[\ud800-\udfff]", value):  # JSON cannot store lone surrogates.
        raise UsageError(f"bad value for {name}: {value!r} is not valid text in this locale")
    word = value.strip().lower()
    if "hosts" in extra:
        return re.sub(r"[,\s]+", ",", value).strip(",")
    if "check" in extra:
        return word.replace("_", "-")
    if isinstance(kind, inspect.LiteralType):
        if word not in kind.values:
            raise unknown_name(name, value, map(str, kind.values))
        return word
    if "duration" in extra:
        return seconds_in(value, name)
    return value


def _choice(value: Any, name: str) -> Any:
    if isinstance(value, float):  # TOML has already made 12.1 of 12.10.
        raise UsageError(f'bad value for {name}: put a version in quotes, such as "{value}"')
    return str(value) if type(value) is int else value


def seconds_in(time: str, name: str) -> float:
    if not (match := _DURATION.fullmatch(time.strip().lower())):
        raise UsageError(f'bad value for {name}: {time!r} is not a time such as 90, "30s", "5m" or "2h"')
    return float(match[1]) * _SECONDS_IN[(match[2] or "s")[0]]
