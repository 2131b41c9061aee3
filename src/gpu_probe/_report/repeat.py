"""Builds the commands that repeat a run. Their files have the run's id in their names, so they overwrite nothing."""

import re
import shlex
from collections.abc import Mapping
from typing import Any

from gpu_probe._model import config_text
from gpu_probe._model.config import Config
from gpu_probe._model.records import Manifest
from gpu_probe._report import words

_FLAGS = ("level", "duration", "only", "skip", "device", "ranks")
_NOT_OF_THE_TEST = ("waivers", "drain.", "train.master_")


def commands(manifest: Manifest, settings: Mapping[str, Any]) -> str:
    """`settings` are those by which the run was judged, as `config_text.changes` gives them."""
    changed = {name: value for name, value in settings.items() if not name.startswith(_NOT_OF_THE_TEST)}
    flags = [f"--{name}={_plain(changed.pop(name))}" for name in _FLAGS if name in changed]
    lines, name = [], "repeat-" + re.sub(r"[^\w.-]", "_", manifest.attempt, flags=re.ASCII)
    if changed:
        lines += [f"cat >{name}.toml <<'END'", *config_text.lines(changed), "END"]
        flags.append(f"--config={name}.toml")
    nodes = f"--nodes={len(manifest.nodes)} --nodelist={shlex.quote(words.folded(manifest.nodes))}"
    if grants := set(manifest.granted_gpus.values()):
        gpus = f"--gpus-per-node={min(grants)}" + " --exclusive" * (len(grants) > 1)
        variables = {
            "CONTAINER_RUNTIME": manifest.runtime,
            "DOCKER_IMAGE": manifest.image,
            "PROBE_ARGS": shlex.join(flags),
        }
        setting = "".join(f"{variable}={shlex.quote(value)} " for variable, value in variables.items() if value)
        lines += (
            []
            if manifest.runtime
            else ["# The run did not record its image. Set DOCKER_IMAGE, or CONTAINER_RUNTIME=none."]
        )
        lines += [f"gpu-probe template sbatch >{name}.sbatch", f"{setting}sbatch {nodes} {gpus} {name}.sbatch"]
    else:
        lines += [f"# The run used the image {manifest.image}."] * bool(manifest.image)
        if len(manifest.nodes) > 1:
            srun = f"srun {nodes} --ntasks-per-node=1 --exclusive --gpus-per-node=$GPUS"
            lines += (
                f"{srun} {shlex.join(['gpu-probe', stage, *flags, f'--out={name}'])}" for stage in manifest.stages
            )
            lines.append(f"gpu-probe report {name}")
        else:
            lines.append(shlex.join(["gpu-probe", "run" if manifest.stages[1:] else manifest.stages[0], *flags]))
    return "\n".join(map(words.printable, lines))


def as_config_file(config: Config) -> str:
    return "\n".join(("# The settings of a retest.", *config_text.lines(config_text.changes(config)), ""))


def _plain(value: Any) -> str:
    if isinstance(value, list | tuple):
        return ",".join(value)
    return f"{value:.10g}" if isinstance(value, float) else str(value)
