"""Builds the commands that repeat a run."""

import json
import shlex
from collections.abc import Iterator
from typing import Any

import msgspec

from gpu_probe._model.config import Config
from gpu_probe._model.records import Manifest
from gpu_probe._report import words

_FLAGS = ("level", "duration", "only", "skip", "device", "ranks")
_NOT_OF_THE_TEST = ("waivers", "expected_nodes", "master_addr", "master_port")


def commands(manifest: Manifest) -> str:
    changed = dict(_changes(msgspec.to_builtins(manifest.config), msgspec.to_builtins(Config()), ""))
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


def _changes(given: dict[str, Any], defaults: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in given.items():
        if name == "checks":
            yield from (
                (f"checks.{check}.{json.dumps(key)}", section[key])
                for check, section in value.items()
                for key in section
            )
        elif isinstance(value, dict):
            yield from _changes(value, defaults[name], f"{name}.")
        elif value != defaults[name] and name not in _NOT_OF_THE_TEST:
            yield prefix + name, value


def _as_toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_as_toml(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(_as_toml, value)) + "]" if isinstance(value, list | tuple) else json.dumps(value)


def _plain(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(value)
    return f"{value:.10g}" if isinstance(value, float) else str(value)
