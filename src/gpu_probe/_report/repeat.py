"""Builds the commands that repeat a run."""

import json
import re
import shlex
from collections.abc import Iterator
from typing import Any

import msgspec

from gpu_probe._model.config import Config
from gpu_probe._model.records import Manifest
from gpu_probe._report import words

_FLAGS = ("level", "duration", "only", "skip", "device", "ranks")
_NOT_OF_THE_TEST = ("waivers", "drain.", "expected_nodes", "train.master_")


def commands(manifest: Manifest) -> str:
    changed = {name: value for name, value in _changes(manifest.config) if not name.startswith(_NOT_OF_THE_TEST)}
    flags = [f"--{name}={_plain(changed.pop(name))}" for name in _FLAGS if name in changed]
    lines = []
    if changed:
        settings = (f"{name} = {_as_toml(value)}" for name, value in changed.items())
        lines += ["cat >site.toml <<'END'", *settings, "END"]
        flags.append("--config=site.toml")
    nodes = f"--nodes={len(manifest.nodes)} --nodelist={shlex.quote(words.folded(manifest.nodes))}"
    if grants := set(manifest.granted_gpus.values()):
        gpus = f"--gpus-per-node={min(grants)}" + " --exclusive" * (len(grants) > 1)
        setting = f"PROBE_ARGS={shlex.quote(shlex.join(flags))} " if flags else ""
        lines += ["gpu-probe template sbatch >gpu-probe.sbatch", f"{setting}sbatch {nodes} {gpus} gpu-probe.sbatch"]
    elif len(manifest.nodes) > 1:
        srun = f"srun {nodes} --ntasks-per-node=1 --exclusive --gpus-per-node=$GPUS"
        lines += (f"{srun} {shlex.join(['gpu-probe', stage, *flags, '--out=again'])}" for stage in manifest.stages)
        lines.append("gpu-probe report again")
    else:
        lines.append(shlex.join(["gpu-probe", "run" if manifest.stages[1:] else manifest.stages[0], *flags]))
    return "\n".join(map(words.printable, lines))


def as_config_file(config: Config) -> str:
    return "".join(
        ("# The settings of a retest.\n", *(f"{name} = {_as_toml(value)}\n" for name, value in _changes(config)))
    )


def _changes(config: Config) -> Iterator[tuple[str, Any]]:
    """Yields the settings that differ from their defaults, under their dotted TOML keys."""
    defaults = msgspec.to_builtins(Config())
    for name, value in msgspec.to_builtins(config).items():
        if name == "checks":
            for check, section in value.items():
                yield from ((f"checks.{_key(check)}.{_key(key)}", section[key]) for key in section)
        elif isinstance(value, dict):
            yield from ((f"{name}.{key}", item) for key, item in value.items() if item != defaults[name].get(key))
        elif value != defaults[name]:
            yield name, value


def _key(name: str) -> str:
    return name if re.fullmatch(r"[\w-]+", name, re.ASCII) else _as_toml(name)


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return (
            "{"
            + ", ".join(f"{json.dumps(key)} = {_as_toml(item)}" for key, item in value.items() if item is not None)
            + "}"
        )
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_toml, value)) + "]"
    # JSON's escapes for characters beyond U+FFFF are not valid in TOML.
    text = json.dumps(value, ensure_ascii=False)
    return "".join(character if " " <= character <= "~" else f"\\U{ord(character):08x}" for character in text)


def _plain(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(value)
    return f"{value:.10g}" if isinstance(value, float) else str(value)
